"""Many fits at once: lasso paths against R's glmnet, and resampling against a scikit-learn loop.

glmnet takes part if `Rscript` is on the PATH and has that package. It gets our penalties and
folds, and `thresh=1e-9`, at which it is about as accurate as our default. The loops use
scikit-learn's default solver and tolerance, which stop short of our accuracy.
"""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import problems
from harness import command_line, duration, print_setting, print_table, size_of, speed_up
from harness import warm_seconds as timed
from scipy.io import mmwrite
from scipy.sparse import issparse
from sklearn import linear_model
from sklearn.model_selection import PredefinedSplit
from sklearn.multiclass import OneVsRestClassifier
from threadpoolctl import threadpool_limits

from skl_torch_logreg import LogisticRegression, TorchLogisticClassifierCV, fit_many

_LOOPED = 30  # fits of a loop that are timed, and then scaled up


def glmnet_seconds(X, y, penalties, folds):
    """None if R or glmnet is missing."""
    if shutil.which("Rscript") is None:
        return None
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "rows.txt"), np.c_[y, folds + 1])
        np.savetxt(Path(directory, "penalties.txt"), penalties)
        if issparse(X):
            mmwrite(Path(directory, "X.mtx"), X)
        else:
            X.astype(float).T.tofile(Path(directory, "X.bin"))
        script = Path(__file__).resolve().with_name("glmnet.R")
        printed = subprocess.check_output(["Rscript", script], cwd=directory, text=True)
    return float(printed) if printed else None


def lasso_path(X, y):
    folds = np.random.default_rng(0).permutation(len(y)) % 5
    search = TorchLogisticClassifierCV(Cs="auto", l1_ratios=[1], cv=PredefinedSplit(folds))
    ours = timed(partial(search.fit, X, y))[0]
    # glmnet's penalty is for the mean loss, here over the training rows of a fold.
    return ours, glmnet_seconds(X, y, 1 / (search.Cs_ * 0.8 * len(y)), folds)


def loop_seconds(arguments, count):
    model = linear_model.LogisticRegression(max_iter=1000)
    with threadpool_limits(1, "blas"):
        return timed(lambda: [model.fit(*each) for each in arguments])[0] * count / len(arguments)


def bootstraps(X, y, count=500):
    counts = np.random.default_rng(0).multinomial(len(y), np.full(len(y), 1 / len(y)), count)
    ours = timed(partial(fit_many, LogisticRegression(), X, y, counts))[0]
    return ours, loop_seconds([(X, y, weights) for weights in counts[:_LOOPED]], count)


def episodes(X, y, count=500, n_shots=5):
    rng, classes = np.random.default_rng(0), [np.flatnonzero(y == k) for k in np.unique(y)]
    rows = np.hstack([rng.choice(own, (count, n_shots)) for own in classes])
    ours = timed(partial(fit_many, LogisticRegression(), X[rows], y[rows]))[0]
    return ours, loop_seconds([(X[own], y[own]) for own in rows[:_LOOPED]], count)


def multilabel(X, y):
    Y = np.eye(y.max() + 1, dtype=int)[y]
    theirs = OneVsRestClassifier(linear_model.LogisticRegression(max_iter=1000))
    ours = timed(partial(LogisticRegression(target_type="multilabel").fit, X, Y))[0]
    with threadpool_limits(1, "blas"):
        return ours, timed(partial(theirs.fit, X, Y))[0]


JOBS = {
    "path_wine": (lasso_path, partial(problems.bundled, "wine")),
    "path_dense": (lasso_path, partial(problems.correlated, 2000, 100, useful_fraction=0.2)),
    "path_wide": (lasso_path, partial(problems.correlated, 200, 3000, useful_fraction=0.01)),
    "path_text": (lasso_path, partial(problems.text_like, 4000, 20_000)),
    "bootstraps_wine": (bootstraps, partial(problems.bundled, "wine")),
    "bootstraps_dense": (bootstraps, partial(problems.correlated, 5000, 50)),
    "episodes": (episodes, partial(problems.correlated, 3000, 256, 8, np.float32)),
    "multilabel_dense": (multilabel, partial(problems.correlated, 30_000, 300, 40, np.float32)),
    "multilabel_text": (multilabel, partial(problems.text_like, 8000, 20_000, 30)),
}


def row(name):
    job, load = JOBS[name]
    X, y = load()
    ours, baseline = job(X, y)
    against = (
        ("not installed", "")
        if baseline is None
        else (duration(baseline), speed_up(ours, baseline))
    )
    return name, size_of(X, y), duration(ours), *against


def main():
    names = command_line(__doc__, JOBS).parse_args().rows or JOBS
    print_setting()
    print_table(["Job", "Size", "Ours", "Baseline", "Speed-up"], map(row, names))


if __name__ == "__main__":
    main()
