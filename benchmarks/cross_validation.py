"""TorchLogisticClassifierCV against LogisticRegressionCV's fastest solver, at equal accuracy.

Both try ten values of C on five folds. A result is accurate if the mean validation loss at every
C is within 0.1% of its converged value, and the refitted model's objective is within 1e-6 of its
minimum (1e-5 in float32). Each of scikit-learn's solvers gets the loosest tolerance that does it.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import problems
from accuracy import Optimum, fastest
from harness import command_line, duration, print_setting, print_table, size_of, warm_seconds
from sklearn.linear_model import LogisticRegressionCV

from skl_torch_logreg import TorchLogisticClassifierCV

TABLES = {
    name: partial(problems.bundled, name) for name in ("iris", "wine", "breast_cancer", "digits")
} | {"one_hot": partial(problems.one_hot, 30_000)}
SEARCH = {"alphas": 10, "l1_ratios": (0.0,), "cv": 5, "scoring": "neg_log_loss"}
_CURVE_ERROR = 1e-3
_MAX_HESSIAN_PARAMS = 1000  # there are fifty fits to make


class Truth:
    def __init__(self, X, y):
        exact = TorchLogisticClassifierCV(**SEARCH, tol=1e-6, max_iter=1000).fit(X, y)
        self._curve = exact.scores_.mean(0)
        self._optimum_at = cache(partial(Optimum, X, y))

    def curve_error(self, model):
        return abs(model.scores_.mean(0) / self._curve - 1).max()

    def is_met_by(self, model):
        is_close = self.curve_error(model) <= _CURVE_ERROR
        return is_close and self._optimum_at(1 / model.alpha_).is_reached_by(model)


def fit_scikit_learn(solver, X, y, tol):
    return LogisticRegressionCV(
        **SEARCH, solver=solver, tol=tol, max_iter=10_000, use_legacy_attributes=False
    ).fit(X, y)


def race(name, X, y, limit):
    truth, model = Truth(X, y), TorchLogisticClassifierCV(**SEARCH, device="cpu")
    ours, _ = warm_seconds(partial(model.fit, X, y))
    solvers = ["newton-cholesky"] * (np.size(model.coef_) <= _MAX_HESSIAN_PARAMS)
    baselines = {s: partial(fit_scikit_learn, s, X, y) for s in [*solvers, "newton-cg", "lbfgs"]}
    best = fastest(baselines, truth.is_met_by, limit)
    error = f"{truth.curve_error(model):.0e}" + ("" if truth.is_met_by(model) else " (missed)")
    return name, size_of(X, y), duration(ours), error, best, best.against(ours)


def main():
    parser = command_line(__doc__, TABLES)
    parser.add_argument("--csv", type=Path, help="a table whose last column is the target")
    parser.add_argument("--npz", type=Path, help="arrays named X and y, such as embeddings")
    parser.add_argument("--limit", type=float, default=60, help="seconds until a solver gives up")
    args = parser.parse_args()
    files = ((args.csv, problems.from_csv), (args.npz, problems.from_npz))
    own = {path.name: partial(read, path) for path, read in files if path}
    tables = ({name: TABLES[name] for name in args.rows} | own) or TABLES
    print_setting()
    print_table(
        ["Data", "Size", "Ours", "Error of our curve", "LogisticRegressionCV", "Speed-up"],
        (race(name, *load(), args.limit) for name, load in tables.items()),
    )


if __name__ == "__main__":
    main()
