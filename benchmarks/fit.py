"""A default fit, against the fastest solver of each installed baseline at equal accuracy.

Each baseline gets the loosest tolerance that brings the objective within 1e-6 of its minimum (1e-5
in float32). glum and skglm take part if they are installed.
"""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import problems
from accuracy import Optimum, fastest
from harness import (
    command_line,
    duration,
    format_ratios,
    print_setting,
    print_table,
    size_of,
    warm_seconds,
)
from sklearn.linear_model import LogisticRegression

from skl_torch_logreg import TorchLogisticClassifier

HEADER = ["Workload", "Size", "Ours", "Gap", "Best of scikit-learn", "Faster library", "Speed-up"]
_MAX_HESSIAN_PARAMS = 3000  # beyond this, one step with a full Hessian is too slow


@dataclass
class Case:
    load: Any
    C: float = 1.0
    l1_ratio: float = 0.0


LOCAL = {
    "breast_cancer": Case(partial(problems.bundled, "breast_cancer")),
    "digits": Case(partial(problems.bundled, "digits")),
    "tall": Case(partial(problems.correlated, 300_000, 100)),
    "one_hot": Case(partial(problems.one_hot, 50_000)),
    "many_columns": Case(partial(problems.correlated, 20_000, 800, 2, np.float32)),
    "independent": Case(partial(problems.independent, 5000, 300)),
    "many_classes": Case(partial(problems.correlated, 20_000, 200, 30, np.float32)),
    "wide": Case(partial(problems.correlated, 200, 10_000)),
    "text": Case(partial(problems.text_like, 20_000, 50_000), C=10),
    "text_classes": Case(partial(problems.text_like, 8000, 20_000, 10), C=10),
    "l1_small": Case(partial(problems.bundled, "breast_cancer"), l1_ratio=1.0),
    "l1": Case(partial(problems.correlated, 20_000, 300, useful_fraction=0.1), 0.01, 1.0),
    "l1_text": Case(partial(problems.text_like, 20_000, 50_000), l1_ratio=1.0),
    "elastic_net": Case(partial(problems.correlated, 500, 5000, useful_fraction=0.01), 0.1, 0.5),
}
DOWNLOADED = {
    "adult": Case(problems.adult),
    "adult_l1": Case(problems.adult, 0.1, 1.0),
    "fashion": Case(problems.fashion, C=0.1),
    "newsgroups": Case(problems.newsgroups, C=10),
}


def scikit_learn_baselines(case, X, y):
    n_classes = len(np.unique(y))
    n_params = X.shape[1] * (1 if n_classes == 2 else n_classes)
    is_ridge = case.l1_ratio == 0
    is_able = {
        "newton-cholesky": is_ridge and n_params <= _MAX_HESSIAN_PARAMS,
        "newton-cg": is_ridge,
        "lbfgs": is_ridge,
        "liblinear": n_classes == 2 and case.l1_ratio in (0, 1),
        "newton-cd-gram": not is_ridge and n_params <= _MAX_HESSIAN_PARAMS,
        "newton-cd": not is_ridge and n_classes == 2,
        "saga": True,
    }
    return {
        solver: partial(fit_scikit_learn, solver, case, X, y)
        for solver in filter(is_able.get, is_able)
    }


def other_baselines(case, X, y):
    is_binary, baselines = len(np.unique(y)) == 2, {}
    mean_loss = {"alpha": 1 / (case.C * len(y)), "l1_ratio": case.l1_ratio}
    if find_spec("skglm") and is_binary and case.l1_ratio > 0:
        skglm = partial(import_module("skglm").SparseLogisticRegression, **mean_loss)
        baselines["skglm"] = lambda tol: skglm(tol=tol).fit(X, y)
    if find_spec("glum") and is_binary and X.shape[1] <= _MAX_HESSIAN_PARAMS:
        glum = partial(import_module("glum").GeneralizedLinearRegressor, **mean_loss)
        baselines["glum"] = lambda tol: glum(family="binomial", gradient_tol=tol).fit(X, y)
    return baselines


def fit_scikit_learn(solver, case, X, y, tol):
    model = LogisticRegression(
        alpha=1 / case.C,
        l1_ratio=case.l1_ratio,
        solver=solver,
        tol=tol,
        max_iter=10_000,
        random_state=0,
    )
    if solver == "liblinear":  # so that its penalty on the intercept is too small to matter
        model.set_params(intercept_scaling=100)
    return model.fit(X, y)


def compare_fit(name, case, limit, ratios):
    limit = limit or (60 if name in DOWNLOADED else 3)
    X, y = case.load()
    optimum = Optimum(X, y, case.C, case.l1_ratio)
    model = TorchLogisticClassifier(C=case.C, l1_ratio=case.l1_ratio, device="cpu")
    ours, _ = warm_seconds(partial(model.fit, X, y))
    sklearn = fastest(scikit_learn_baselines(case, X, y), optimum.is_reached_by, limit)
    best = fastest(other_baselines(case, X, y), optimum.is_reached_by, limit, sklearn)
    ratios.append(best.seconds / ours)
    gap, other = optimum.describe_gap(model), "none" if best is sklearn else best
    return name, size_of(X, y), duration(ours), gap, sklearn, other, best.against(ours)


def main():
    cases = LOCAL | DOWNLOADED
    parser = command_line(__doc__, cases)
    parser.add_argument("--fetch", action="store_true", help="add the downloaded public data")
    parser.add_argument(
        "--limit", type=float, help="seconds until a baseline gives up (3; 60 on downloads)"
    )
    args = parser.parse_args()
    names, ratios = args.rows or (cases if args.fetch else LOCAL), []
    print_setting()
    print_table(
        HEADER,
        (compare_fit(name, cases[name], args.limit, ratios) for name in names),
    )
    print(f"\n{format_ratios(ratios)}")


if __name__ == "__main__":
    main()
