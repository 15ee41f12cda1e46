"""Cold fits from strong to weak ridges on nearly separable classes, alone and in a grid search.

scikit-learn runs at its default tolerance, with max_iter raised, and so stops short of the optimum.
Its excess is its objective divided by ours.
"""

from functools import partial
from pathlib import Path

import problems
from harness import command_line, print_setting, print_table, size_of
from interfaces import both_models, compare
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

ALPHAS = [100, 1, 1e-2, 1e-4]
TABLES = {
    "digits": partial(problems.bundled, "digits"),
    "hidden_layer": partial(problems.hidden_layer, 4000, 512, 20),
}


def compute_objective(model, X, y):
    loss = log_loss(y, model.predict_proba(X.astype(float)), normalize=False)
    return loss + model.alpha / 2 * (model.coef_.astype(float) ** 2).sum()


def time_table(name, X, y):
    standardized = StandardScaler().fit_transform(X)
    for alpha in ALPHAS:
        models = [model.set_params(alpha=alpha) for model in both_models()]
        cells = compare(f"`alpha={alpha:g}`", *(partial(m.fit, standardized, y) for m in models))
        ours, theirs = (compute_objective(model, standardized, y) for model in models)
        yield f"`{name}`, {size_of(X, y)}", *cells, f"{theirs / ours:.3g}"
    grid = {"logisticregression__alpha": ALPHAS}
    searches = (GridSearchCV(make_pipeline(StandardScaler(), m), grid, cv=3) for m in both_models())
    yield f"`{name}`", *compare("Grid search", *(partial(s.fit, X, y) for s in searches)), ""


def main():
    parser = command_line(__doc__, TABLES)
    parser.add_argument("--npz", type=Path, help="your own arrays, named X and y")
    args = parser.parse_args()
    tables = {name: TABLES[name] for name in args.rows or TABLES}
    if args.npz:
        tables = {args.npz.name: partial(problems.from_npz, args.npz)}
    print_setting()
    print_table(
        ["Data", "Call", "Ours", "scikit-learn", "Speed-up", "Its excess"],
        (row for name, load in tables.items() for row in time_table(name, *load())),
    )


if __name__ == "__main__":
    main()
