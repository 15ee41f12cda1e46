"""Everything around a plain fit: prediction, searches, other kinds of input, and the first call.

scikit-learn runs at its defaults here, with max_iter raised so that it finishes.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import problems
from harness import command_line, duration, print_setting, print_table, speed_up, warm_seconds
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from skl_torch_logreg import LogisticRegression

FIRST_FITS = {
    "import and a small ridge fit": ("problems.bundled('breast_cancer')", "Classifier()"),
    "a large dense fit": ("problems.correlated(100_000, 50)", "Classifier()"),
    "a large sparse fit": ("problems.text_like(20_000, 50_000)", "Classifier()"),
    "a small lasso fit": ("problems.bundled('breast_cancer')", "Classifier(l1_ratio=1)"),
    "a ridge path": ("problems.bundled('breast_cancer')", "ClassifierCV()"),
    "a lasso path": ("problems.bundled('breast_cancer')", "ClassifierCV(l1_ratios=[1])"),
}
FIRST_FIT_PROGRAM = """
import time, problems, sklearn.linear_model, torch
X, y = {data}
for _ in range(2):
    started = time.perf_counter()
    import skl_torch_logreg
    skl_torch_logreg.TorchLogistic{model}.set_params(device="cpu").fit(X, y)
    print(time.perf_counter() - started)
"""
SERVING_PROGRAM = """
import time
started = time.perf_counter()
import pickle, numpy
with open({path!r}, "rb") as file:
    pickle.load(file).predict_proba(numpy.ones((1, 30)))
seconds = time.perf_counter() - started
import psutil
print(seconds, psutil.Process().memory_info().rss / 1e6)
"""


def both_models():
    return LogisticRegression(device="cpu"), linear_model.LogisticRegression(max_iter=1000)


def compare(label, ours, theirs):
    """scikit-learn gets the faster of one BLAS thread and all of them."""
    times = [warm_seconds(action)[0] for action in (ours, theirs)]
    with threadpool_limits(1, "blas"):
        times[1] = min(times[1], warm_seconds(theirs)[0])
    return label, *map(duration, times), speed_up(*times)


def prediction_rows(layout, load, sizes):
    for n_classes in (2, 10):
        X, y = load(max(*sizes, 5000), n_classes=n_classes)
        models = [model.fit(X[:5000], y[:5000]) for model in both_models()]
        for n_rows in sizes:
            rows = X[:n_rows]
            for method in ["predict"] * (n_rows > 1) + ["predict_proba"]:
                label = f"`{method}`, {n_rows:,} x {X.shape[1]:,} {layout}, {n_classes} classes"
                yield compare(label, *(partial(getattr(model, method), rows) for model in models))


def grid_search(pipeline, X, y, n_jobs):
    grid = {"logisticregression__alpha": [0.01, 0.1, 1, 10, 100]}
    GridSearchCV(pipeline, grid, n_jobs=n_jobs, error_score="raise").fit(X, y)


def search_rows(name, search, tables):
    pipelines = [make_pipeline(StandardScaler(), model) for model in both_models()]
    for table, load in tables.items():
        X, y = load()
        for n_jobs in (1, 2):
            label = f"`{name}`, {table}, {X.shape[0]:,} x {X.shape[1]:,}, n_jobs={n_jobs}"
            yield compare(label, *(partial(search, p, X, y, n_jobs=n_jobs) for p in pipelines))


def input_rows(tables):
    def fit_seconds(*arguments):
        return warm_seconds(partial(LogisticRegression(device="cpu").fit, *arguments))[0]

    for table, load in tables.items():
        X, y = load()
        clean = fit_seconds(X, y)
        for form, arguments in {
            "a DataFrame": (pd.DataFrame(X).add_prefix("x"), pd.Series(y)),
            "a column-major array": (np.asfortranarray(X), y),
            "string labels": (X, np.char.add("class ", y.astype(str))),
            "a Series of strings": (X, "class " + pd.Series(y).astype(str)),
            "weights": (X, y, np.random.default_rng(0).uniform(0.5, 2, len(y))),
        }.items():
            time = fit_seconds(*arguments)
            yield f"{table}, {form}", duration(time), duration(clean), f"{time / clean:.2f}"


def first_fit_rows():
    for label, (data, model) in FIRST_FITS.items():
        program = FIRST_FIT_PROGRAM.format(data=data, model=model)
        with tempfile.TemporaryDirectory() as cache:
            cold, _ = in_new_process(
                program, NUMBA_CACHE_DIR=cache, SKL_TORCH_LOGREG_KERNELS="auto"
            )
        in_new_process(program)  # fills the usual cache
        cached, again = in_new_process(program)
        yield label, duration(cold), duration(cached), duration(again)


def serving_rows():
    for model in both_models():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.pickle")
            path.write_bytes(pickle.dumps(model.fit(*problems.bundled("breast_cancer"))))
            program = SERVING_PROGRAM.format(path=str(path))
            seconds, megabytes = np.median([in_new_process(program) for _ in range(5)], 0)
        yield type(model).__module__.partition(".")[0], duration(seconds), f"{megabytes:.0f} MB"


def in_new_process(program, **variables):
    environment = os.environ | variables
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parent)
    return [float(line) for line in output.split()]


def sections(tables):
    """Each name's header and rows. The rows are measured only when they are asked for."""
    versus = ["Call", "Ours", "scikit-learn", "Speed-up"]
    dense = partial(problems.correlated, n_features=100)
    sparse = partial(problems.text_like, n_words=50_000, length=30)
    return {
        "predict_few": (versus, prediction_rows("dense", dense, (1, 1000))),
        "predict_dense": (versus, prediction_rows("dense", dense, (1_000_000,))),
        "predict_sparse": (versus, prediction_rows("sparse", sparse, (1000, 1_000_000))),
        "grid_search": (versus, search_rows("GridSearchCV", grid_search, tables)),
        "cross_val_score": (versus, search_rows("cross_val_score", cross_val_score, tables)),
        "inputs": (["Fit on", "Time", "On a clean array", "Ratio"], input_rows(tables)),
        "serving": (["Import, load and predict", "Time", "Memory"], serving_rows()),
        "first_fit": (
            ["After importing torch and scikit-learn", "Empty cache", "Full cache", "Second fit"],
            first_fit_rows(),
        ),
    }


def main():
    parser = command_line(__doc__, sections({}))
    parser.add_argument(
        "--csv", type=Path, action="append", help="a table whose last column is the target"
    )
    args = parser.parse_args()
    tables = {path.name: partial(problems.from_csv, path) for path in args.csv or ()} or {
        "simulated one-hot": partial(problems.one_hot, 50_000),
        "simulated correlated": partial(problems.correlated, 20_000, 50, 5),
    }
    available = sections(tables)
    print_setting()
    for name in args.rows or available:
        print_table(*available[name])


if __name__ == "__main__":
    main()
