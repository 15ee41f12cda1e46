"""The group lasso against skglm on one fit, and against adelie on a path and a search.

The path has 50 penalties, down to a hundredth of the one at which the first group enters, and the
single fit is at about a twentieth of it. The search adds five folds. Each baseline gets the loosest
tolerance at which every objective is within 1e-6 of its minimum, and the faster of one thread and
all. skglm takes only dense binary problems.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import problems
from accuracy import Finish
from group_baselines import compute_objective
from harness import command_line, duration, print_setting, print_table, size_of, warm_seconds
from scipy.sparse import csc_matrix, issparse, save_npz
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import SplineTransformer, scale

from skl_torch_logreg import TorchLogisticClassifier, TorchLogisticClassifierCV, fit_many

_SINGLE_INDEX = 32
_LEVEL_COUNTS = (3, 5, 8, 12, 20, 50)


def create_categories():
    X, y = problems.one_hot(30_000, _LEVEL_COUNTS)
    return X, y, np.arange(12).repeat((1,) * 6 + _LEVEL_COUNTS)


def create_splines():
    X, y = problems.bundled("breast_cancer")
    basis = SplineTransformer(4, knots="quantile", include_bias=False).fit_transform(X)
    return scale(basis), y, np.arange(basis.shape[1]) // 5


def add_groups(load, group_size):
    X, y = load()
    return X, y, np.arange(X.shape[1]) // group_size


TABLES = {
    "categories": create_categories,
    "splines": create_splines,
    "correlated": partial(add_groups, partial(problems.correlated, 5000, 500, 2, float, 0.1), 10),
    "wide": partial(add_groups, partial(problems.correlated, 500, 5000, 2, float, 0.01), 5),
    "text": partial(add_groups, partial(problems.text_like, 5000, 20_000), 10),
    "digits": partial(add_groups, partial(problems.bundled, "digits"), 1),
}


def read_npz(path):
    with np.load(path) as arrays:
        return *problems.from_npz(path), arrays["groups"]


def compute_alphas(X, y, groups):
    indicators = np.eye(y.max() + 1)[y][:, 1 if y.max() == 1 else 0 :]
    squares = ((X.T @ (indicators - indicators.mean(0))) ** 2).sum(1)
    return np.sqrt(np.bincount(groups, squares) / np.bincount(groups)).max() * np.logspace(
        0, -2, 50
    )


def fit_path(X, y, groups, alphas, **params):
    params |= {"l1_ratio": 1, "feature_groups": groups, "device": "cpu"}
    return fit_many([TorchLogisticClassifier(alpha=alpha, **params) for alpha in alphas], X, y)


def time_baselines(interpreter, X, y, groups, alphas, splits):
    models = fit_path(X, y, groups, alphas, tol=1e-6)
    job = {
        "y": y,
        "groups": groups,
        "alphas": alphas,
        "minima": [compute_objective(X, y, groups, m.alpha, m.coef_, m.intercept_) for m in models],
        "single_index": _SINGLE_INDEX,
        "fold_weights": [np.bincount(train, minlength=len(y)) * 1.0 for train, _ in splits],
    }
    with tempfile.TemporaryDirectory() as directory:
        if issparse(X):
            save_npz(Path(directory, "X.npz"), csc_matrix(X))
        np.savez(Path(directory, "job.npz"), **job, **({} if issparse(X) else {"X": X}))
        command = [interpreter, Path(__file__).with_name("group_baselines.py"), directory]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [result and Finish(*result) for result in json.loads(output.splitlines()[-1])]


def compare(name, X, y, groups, interpreter):
    alphas, splits = compute_alphas(X, y, groups), list(StratifiedKFold(5).split(X, y))
    params = {"feature_groups": groups, "device": "cpu"}
    single = TorchLogisticClassifier(alpha=alphas[_SINGLE_INDEX], l1_ratio=1, **params)
    search = TorchLogisticClassifierCV(alphas=alphas, l1_ratios=[1], cv=splits, **params)
    baselines = time_baselines(interpreter, X, y, groups, alphas, splits)
    actions = single.fit, partial(fit_path, groups=groups, alphas=alphas), search.fit
    cells = [name, f"{size_of(X, y)}, {groups.max() + 1:,} groups"]
    for action, baseline in zip(actions, baselines, strict=True):
        seconds = warm_seconds(partial(action, X, y))[0]
        cells += [duration(seconds), f"{baseline}: {baseline.against(seconds)}" if baseline else ""]
    return cells


def main():
    parser = command_line(__doc__, TABLES)
    parser.add_argument(
        "--python", default=sys.executable, help="an interpreter with the baselines"
    )
    parser.add_argument("--npz", type=Path, nargs="*", default=(), help="X, y and sorted groups")
    args = parser.parse_args()
    own = {path.stem: partial(read_npz, path) for path in args.npz}
    tables = ({name: TABLES[name] for name in args.rows} | own) or TABLES
    print_setting()
    print_table(
        ["Data", "Size", "One fit", "skglm", "Path", "adelie", "Search", "adelie"],
        (compare(name, *load(), args.python) for name, load in tables.items()),
    )


if __name__ == "__main__":
    main()
