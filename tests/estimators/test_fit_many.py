"""`fit_many` matches sequential fits, and the reference solver verifies each result."""

import pickle
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pairwise import parametrize_pairs
from reference_data import simulate, simulate_ordinal
from reference_solver import estimate_relative_gap
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.pipeline import make_pipeline

from skl_torch_logreg import (
    SeparationWarning,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
    summarize,
)
from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.problem import stacks

LASSO_PARAMS = {"l1_ratio": 1, "C": 0.3}
CASES = {
    "small": ({"n": 150, "d": 6}, {}),
    "no penalty": ({"n": 400, "d": 4, "n_classes": 3}, {"C": np.inf}),
    "no intercept": ({"n": 150, "d": 6, "n_classes": 3}, {"fit_intercept": False}),
    "conjugate gradients": ({"n": 500, "d": 150, "decay": 0.3}, {"C": 0.01}),
    "many classes": ({"n": 400, "d": 30, "n_classes": 8}, {}),
    "wide": ({"n": 40, "d": 200}, {}),
    "lasso": ({"n": 200, "d": 20, "decay": 0.5}, LASSO_PARAMS),
    "elastic net, classes": ({"n": 200, "d": 8, "n_classes": 3}, {"l1_ratio": 0.5}),
    "wide lasso": ({"n": 60, "d": 400}, LASSO_PARAMS),
    "sparse": ({"n": 700, "d": 500, "density": 0.02}, {}),
    "sparse lasso": ({"n": 700, "d": 500, "density": 0.02}, {"l1_ratio": 1, "C": 2}),
    "long sparse rows": ({"n": 600, "d": 600, "density": 0.08}, {"l1_ratio": 0.8, "C": 0.5}),
}


def make_bootstrap_weights(n_rows, problem_count=7):
    return (
        np.random.default_rng(0).multinomial(n_rows, np.full(n_rows, 1 / n_rows), problem_count)
        * 1.3
    )


def assert_gap_certified(model, X, y, sample_weight=None):
    assert model.optimality_gap_ <= (1e-5 if X.dtype == np.float32 else 1e-6)
    assert estimate_relative_gap(model, X, y, sample_weight) <= model.optimality_gap_ + 1e-10


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("two_threads")
def test_bootstraps_are_batched_and_certified(case, dtype, get_results):
    shape, params = CASES[case]
    X, y = simulate(**shape)
    X, sample_weight = X.astype(dtype), make_bootstrap_weights(len(y))
    models = fit_many(Classifier(**params), X, y, sample_weight)
    assert [result.methods[0].executor for result in get_results()] == ["kernel"] * 7
    for index in (0, 6):
        assert models[index].coef_.dtype == dtype
        assert_gap_certified(models[index], X, y, sample_weight[index])


@pytest.mark.parametrize("case", ["small", "wide", "many classes", "lasso", "wide lasso"])
@pytest.mark.usefixtures("two_threads")
def test_each_problem_has_its_own_rows_and_classes(case, get_results):
    shape, params = CASES[case]
    X, y = map(np.stack, zip(*(simulate(**shape, seed=seed) for seed in range(6)), strict=True))
    y = y * 3 + np.arange(6)[:, None]
    models = fit_many(Classifier(**params), X, y)
    assert {result.methods[0].executor for result in get_results()} == {"kernel"}
    for index in (0, 5):
        assert_array_equal(models[index].classes_, np.unique(y[index]))
        assert_gap_certified(models[index], X[index], y[index])


@parametrize_pairs(
    case=["conjugate gradients", "many classes", "wide", "sparse", "stack"],
    fit_intercept=[True, False],
    dtype=[np.float64, np.float32],
)
@pytest.mark.usefixtures("torch_batch")
def test_problem_axis_of_the_torch_solver(
    case, fit_intercept, dtype, monkeypatch, set_options, get_results
):
    set_options(max_cpu_chunk_size=3)
    monkeypatch.setattr(stacks, "MAX_SCRATCH_ENTRIES", 4000)
    shape, params = CASES.get(case, CASES["many classes"])
    X, y = simulate(**shape)
    X, sample_weight = X.astype(dtype), make_bootstrap_weights(len(y))
    stack = np.stack([X * scale for scale in range(7, 0, -1)]) if case == "stack" else X
    models = fit_many(Classifier(**params, fit_intercept=fit_intercept), stack, y, sample_weight)
    assert {result.methods[-1][:2] for result in get_results()} == {("torch", "newton-cg")}
    assert "dur" not in models[-1].history_[-1]
    assert_gap_certified(models[-1], X, y, sample_weight[-1])


def test_ordered_categoricals_keep_their_order():
    X, y = simulate_ordinal(200, 3, 3)
    levels = ["low", "medium", "high"]
    targets = [pd.Categorical.from_codes(codes, levels, ordered=True) for codes in (y, y[::-1])]
    model = fit_many(TorchOrdinalClassifier(), X, targets)[0]
    assert model.order_.tolist() == levels
    assert_allclose(model.coef_, TorchOrdinalClassifier().fit(X, y).coef_, atol=1e-6)


def test_threads_leave_the_warning_filters_unchanged():
    X, y = simulate(100, 3)
    state = list(warnings.filters), warnings._showwarnmsg_impl
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: fit_many(Classifier(bounds=(0, 1)), X, [y] * 5), range(12)))
    assert (warnings.filters, warnings._showwarnmsg_impl) == state


def test_sparse_multilabel_targets_are_never_fully_densified(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_SCRATCH_ENTRIES", 2**17)
    X, _ = simulate(4000, 2)
    model = Classifier(target_type="multilabel").fit(X[:9], np.eye(9))
    tracemalloc.start()
    model.fit(X, sp.eye_array(4000, format="csr"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.optimality_gap_ <= 1e-6
    assert peak_bytes < 4000 * 4000 * 2  # a quarter of a dense float64 y


@pytest.mark.parametrize(
    "estimator",
    [
        Classifier(class_weight="balanced"),
        Classifier(class_weight={"a": 3.0}, solver="liblinear", penalty_factor={"x": 0}),
        Classifier(bounds=(0, None)),
        Classifier(solver="adam", max_iter=3, random_state=0),
        Classifier(multi_class="ovr"),
        TorchLogisticClassifierCV(Cs=3, cv=2),
    ],
)
def test_matches_sequential_fits_on_frames_and_string_labels(estimator):
    X, y = simulate(120, 3, 3)
    X, rng = pd.DataFrame(X, columns=list("xyz")), np.random.default_rng(0)
    Y = np.array(list("abc"))[[y, rng.permutation(y), y.clip(0, 1), y.clip(0, 1)[::-1]]]
    sample_weight = rng.uniform(0.5, 3, 120)
    for model, target in zip(fit_many(estimator, X, Y, sample_weight), Y, strict=True):
        expected = clone(estimator).fit(X, target, sample_weight)
        assert vars(model).keys() == vars(expected).keys()
        assert model.get_params() == expected.get_params()
        assert_array_equal(model.classes_, expected.classes_)
        assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert not hasattr(estimator, "coef_")


def test_other_families_and_targets():
    (X, y), sample_weight = simulate_ordinal(200, 3), make_bootstrap_weights(200, 3)
    for estimator, target in (
        (TorchOrdinalClassifier(), y),
        (Classifier(C=np.inf, firth=True), y > 1),
        (Classifier(target_type="proportions"), y / 3),
        (Classifier(target_type="proportions"), np.eye(4)[y] * 0.6 + 0.1),
        (Classifier(target_type="multilabel"), np.eye(4)[y]),
    ):
        expected = clone(estimator).fit(X, target, sample_weight[2])
        assert_allclose(
            fit_many(estimator, X, target, sample_weight)[2].coef_, expected.coef_, atol=1e-5
        )


def test_models_support_the_estimator_api_and_share_no_memory():
    X, y = simulate(200, 3)
    sample_weight = make_bootstrap_weights(200).round()
    first, second, *_ = fit_many(Classifier(C=np.inf), torch.tensor(X), y, sample_weight)
    single_model = Classifier(C=np.inf).fit(X, y, sample_weight[0])
    options = {"sample_weight": sample_weight[0], "weight_type": "frequency"}
    summaries = (summarize(model, X, y, **options) for model in (first, single_model))
    assert_allclose(*(summary.std_err for summary in summaries), rtol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(first)).predict_proba(X), first.predict_proba(X))
    assert_allclose(first.net_.predict_proba(X), first.predict_proba(X))
    assert first.coef_.base is None or first.coef_.base.size == first.coef_.size
    assert not np.shares_memory(first.classes_, second.classes_)
    assert len(first.partial_fit(X, y).history_) == first.n_iter_[0]


def test_results_are_reproducible_with_a_progress_bar(capsys):
    (X, y), sample_weight = simulate(100, 3), make_bootstrap_weights(100)
    verbose_models, silent_models = (
        fit_many(Classifier(), X, y, sample_weight, verbose=verbose) for verbose in (1, 0)
    )
    assert "7/7" in capsys.readouterr().err
    assert_array_equal(
        [model.coef_ for model in verbose_models], [model.coef_ for model in silent_models]
    )
    assert len(fit_many(Classifier(), sp.csr_array(X), y)) == 1
    double_weight_model = fit_many(Classifier(), X, [y, y, y], sample_weight=2.0)[2]
    assert_allclose(double_weight_model.coef_, Classifier(C=2).fit(X, y).coef_, atol=1e-7)


def test_separation_does_not_affect_other_problems():
    X, y = simulate(100, 3)
    Y = np.stack([y, X[:, 1] > 0, y[::-1], X[:, 1] < 0])
    with pytest.warns(SeparationWarning, match="In problem 1, 3: Separation.*x1") as caught:
        models = fit_many(Classifier(C=np.inf), X, Y)
    assert len(caught) == 1
    assert_gap_certified(models[2], X, Y[2])


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        ("NaN", "X contains NaN"),
        ("class", "one class"),
        ("label", "y contains NaN"),
        ("weight", "sample_weight contains NaN"),
        ("class_weight", "not in class_weight"),
    ],
)
def test_failure_does_not_affect_other_problems(invalid_input, message):
    X, y = map(np.stack, zip(*(simulate(50, 3, seed=seed) for seed in range(4)), strict=True))
    y, sample_weight = y.astype(float), np.ones(y.shape)
    if invalid_input == "class":
        y[2] = 0
    elif invalid_input == "class_weight":
        y[2] *= 2
    else:
        {"NaN": X, "label": y, "weight": sample_weight}[invalid_input][2, 0] = np.nan
    with pytest.warns(FitFailedWarning, match=f"In problem 2: .*{message}"):
        models = fit_many(Classifier(class_weight={0: 1, 1: 1}), X, y, sample_weight)
    with pytest.raises(NotFittedError):
        models[2].predict(X[0])
    assert_gap_certified(models[3], X[3], y[3])


@pytest.mark.parametrize(
    ("X", "y", "sample_weight", "message"),
    [
        ((20,), (20,), None, r"X must have shape \(n, d\) or \(B, n, d\)"),
        ((20, 2), (20, 4), None, r"y must have shape \(20,\) or \(B, 20\)"),
        ((20, 2), (20,), (20, 4), "sample_weight must have shape"),
        ((3, 20, 2), (4, 20), None, "numbers of problems.*'X': 3, 'y': 4"),
        ((20, 2), (0, 20), None, "no problems"),
        ((20, 2), (20,), (10**11, 20), "100,000,000,000 models.*GB"),
    ],
)
def test_invalid_shapes_raise(X, y, sample_weight, message):
    X, y, sample_weight = (shape and np.broadcast_to(1.0, shape) for shape in (X, y, sample_weight))
    with pytest.raises(ValueError, match=message):
        fit_many(Classifier(), X, y, sample_weight)


def test_invalid_input_common_to_all_problems_raises():
    (X, y), sample_weight = simulate(50, 3), make_bootstrap_weights(50)
    with pytest.raises(ValueError, match="contains NaN"):
        fit_many(Classifier(), X * np.nan, y, sample_weight)
    with pytest.raises(ValueError, match="Negative"):
        fit_many(Classifier(), X, y, -sample_weight)
    with pytest.raises(ValueError, match="same shape"):
        fit_many(Classifier(), [[1.0, 2.0], [3.0]], [0, 1])
    with pytest.raises(TypeError, match="Pipeline"):
        fit_many(make_pipeline(Classifier()), X, y)


@pytest.mark.skipif(sys.platform != "linux", reason="assumes that ru_maxrss is in kB")
@pytest.mark.usefixtures("two_threads")
def test_memory_does_not_grow_with_the_number_of_problems():
    code = """
import resource, numpy as np
from skl_torch_logreg import LogisticRegression, fit_many
rng = np.random.default_rng(0)
X, y = rng.normal(size=(8000, 60)), rng.random((300, 8000)) < 0.5
fit_many(LogisticRegression(C=np.inf), X, y[:3])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
fit_many(LogisticRegression(C=np.inf), X, y)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    # A weighted copy of X for each problem would take over 1,000 MB.
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 250_000
