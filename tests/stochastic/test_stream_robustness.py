"""Mini-batch descent with outliers and offsets, and parameter changes within a stream."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from skorch.callbacks import EpochTimer, Freezer

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier

COEF = np.array([1.5, -1.0, 0.8])
parametrize_formats = pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])


def create_classifier(**params):
    return TorchLogisticClassifier(random_state=0, **params)


def simulate_rows(row_count=3000, class_count=2, density=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3)) * (rng.random((row_count, 3)) < density)
    latent = X @ COEF + rng.logistic(size=row_count)
    return X, np.digitize(latent, [0] if class_count == 2 else [-1, 1])


def fit_in_chunks(model, X, y, chunk_size=200):
    for start in range(0, len(y), chunk_size):
        rows = slice(start, start + chunk_size)
        model.partial_fit(X[rows], y[rows], classes=np.unique(y))
    return model


def fit_reference(X, y):
    return LogisticRegression(solver="newton-cholesky", tol=1e-8).fit(X, y)


@parametrize_formats
@pytest.mark.parametrize(
    ("value", "row", "label"),
    [(300, 0, 1), (9999, 0, 1), (-1e30, 1500, 0), (9999, 0, 0), (1e9, 1500, 0)],
)
def test_stream_with_one_outlier_learns_the_other_rows(convert_input, value, row, label):
    X, y = simulate_rows()
    expected = fit_reference(X, y).coef_
    X[row, 0], y[row] = value, label
    model = fit_in_chunks(create_classifier(), convert_input(X), y)
    assert_allclose(model.coef_, expected, atol=0.15)


@pytest.mark.parametrize("offset", [10, 40, 1e6])
def test_sparse_stream_with_an_offset_matches_the_exact_fit(offset):
    X, y = simulate_rows()
    expected, shifted = fit_reference(X, y), sp.csr_array(X + np.array([offset, 0, 0]))
    model = fit_in_chunks(create_classifier(), shifted, y)
    assert_allclose(model.coef_, expected.coef_, atol=0.1)
    assert_allclose(model.predict_proba(shifted), expected.predict_proba(X), atol=0.04)


@parametrize_formats
@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (create_classifier(solver="sgd"), 2),
        (create_classifier(alpha=10, l1_ratio=1), 2),
        (create_classifier(alpha=10, l1_ratio=1, feature_groups=[0, 0, 1]), 2),
        (create_classifier(), 3),
        (TorchOrdinalClassifier(random_state=0), 3),
    ],
)
def test_outliers_and_offsets_in_several_columns(convert_input, model, class_count):
    X, y = simulate_rows(class_count=class_count)
    X[0, 0], y[0] = 9999, class_count - 1
    X[700, 1], y[700] = 1e5, 0
    X += [40, 10, 1e6]
    expected = clone(model).set_params(solver="auto").fit(X, y).predict_proba(X)
    streamed = fit_in_chunks(clone(model), convert_input(X), y)
    assert abs(streamed.predict_proba(X) - expected).mean() < 0.02


@parametrize_formats
def test_stream_of_single_rows_that_starts_with_an_outlier(convert_input):
    X, y = simulate_rows(800)
    expected = fit_reference(X, y).coef_
    X[0, 0], y[0] = 1e9, 1
    model = fit_in_chunks(create_classifier(), convert_input(X + 40), y, chunk_size=1)
    assert_allclose(model.coef_, expected, atol=0.3)


def test_outlier_in_a_rare_column():
    X, y = simulate_rows(6000, density=0.05)
    expected = fit_reference(X, y).coef_
    X[0, 0], y[0] = 9999, 1
    model = fit_in_chunks(create_classifier(), sp.csr_array(X), y)
    assert_allclose(model.coef_, expected, atol=0.25)


@parametrize_formats
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize(("value", "label"), [(9999, 1), (200, 0), (9999, 0)])
def test_minibatch_fit_matches_the_exact_fit_for_either_label(convert_input, solver, value, label):
    X, y = simulate_rows()
    X[0, 0], y[0] = value, label
    X[:, 1] += 40
    expected = TorchLogisticClassifier().fit(X, y)
    model = create_classifier(solver=solver, max_iter=15).fit(convert_input(X), y)
    assert_allclose(model.coef_, expected.coef_, atol=0.07)


@parametrize_formats
def test_code_for_missing_values_sets_the_scale_as_in_the_exact_fit(convert_input):
    X, y = simulate_rows()
    X[::100, 0] = 9999
    model = fit_in_chunks(create_classifier(), convert_input(X), y)
    min_loss = log_loss(y, fit_reference(X, y).predict_proba(X))
    assert log_loss(y, model.predict_proba(X)) < 1.01 * min_loss


def test_centered_chunk_allocates_less_than_one_byte_per_column():
    X, y = simulate_rows(200)
    X = sp.csr_array(X + 40)
    X = sp.csr_array((X.data, X.indices, X.indptr), (200, 2**20))
    model = create_classifier().partial_fit(X, y, classes=[0, 1])
    X.data[0] = 9999
    tracemalloc.start()
    model.partial_fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20


@parametrize_formats
def test_origins_survive_pickling_and_a_failed_chunk(convert_input):
    X, y = simulate_rows(200)
    X[::40, 0] = 9999
    model = create_classifier().partial_fit(convert_input(X + 40), y, classes=[0, 1])
    restored = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="diverged at lr"):
        model.set_params(lr=1e308).partial_fit(convert_input(np.tile(X, (6, 1))), np.tile(y, 6))
    for stream in (model.set_params(lr="auto"), restored):
        stream.partial_fit(convert_input(X + 40), y)
    assert_array_equal(model.coef_, restored.coef_)
    assert_array_equal(model.intercept_, restored.intercept_)


def test_frozen_intercept_does_not_absorb_an_offset():
    X, y = simulate_rows(500)
    X += 5
    params = {"solver": "adam", "max_iter": 60, "batch_size": 64}
    frozen = create_classifier(callbacks=[Freezer("bias")], **params).fit(sp.csr_array(X), y)
    expected = create_classifier(fit_intercept=False, **params).fit(sp.csr_array(X), y)
    assert frozen.intercept_[0] == 0
    assert_allclose(frozen.coef_, expected.coef_, atol=0.01)


@parametrize_formats
@pytest.mark.parametrize(
    ("initial_params", "changed_params"),
    [
        ({"fit_intercept": False}, {"fit_intercept": True}),
        ({"fit_intercept": False, "callbacks": [EpochTimer()]}, {"fit_intercept": True}),
        ({}, {"fit_intercept": False}),
        ({"solver": "sgd"}, {"solver": "adam"}),
        ({}, {"alpha": 200, "l1_ratio": 1}),
        ({}, {"penalty_factor": [300, 1, 1]}),
        ({}, {"bounds": (-0.5, 0.5)}),
        ({"alpha": 300}, {"prior_coef": [3, 0, 0]}),
        ({"alpha": 200, "l1_ratio": 1}, {"feature_groups": [0, 0, 0]}),
        ({}, {"class_weight": {0: 4}}),
    ],
)
def test_parameter_change_within_a_stream_is_applied(convert_input, initial_params, changed_params):
    X, y = simulate_rows()
    X[:, 0] += 0.7
    model = fit_in_chunks(create_classifier(**initial_params), convert_input(X[:200]), y[:200])
    fit_in_chunks(model.set_params(**changed_params), convert_input(X[200:]), y[200:])
    expected = fit_in_chunks(clone(model), convert_input(X), y)
    assert_allclose(model.coef_, expected.coef_, atol=0.1)
    assert_allclose(model.intercept_, expected.intercept_, atol=0.1)


@parametrize_formats
def test_new_bounds_on_a_column_with_an_offset(convert_input):
    X, y = simulate_rows(1000)
    X += 1e6
    model = fit_in_chunks(create_classifier(), convert_input(X[:200]), y[:200])
    fit_in_chunks(model.set_params(bounds=(-0.5, 0.5)), convert_input(X[200:]), y[200:])
    assert abs(model.predict_proba(X) - clone(model).fit(X, y).predict_proba(X)).mean() < 0.02


def test_changed_penalty_reaches_a_column_that_does_not_recur():
    X, y = simulate_rows(600)
    model = fit_in_chunks(create_classifier(), sp.csr_array(X), y)
    model.set_params(alpha=1e4, l1_ratio=1).partial_fit(sp.csr_array(X * [0, 1, 1]), y)
    assert not model.coef_.any()


@pytest.mark.parametrize("formats", [(np.asarray, sp.csr_array), (sp.csr_array, np.asarray)])
def test_stream_continues_in_the_other_format(formats):
    X, y = simulate_rows()
    expected, model = fit_reference(X, y).predict_proba(X), create_classifier()
    for convert_input, rows in zip(formats, (slice(600), slice(600, None)), strict=True):
        fit_in_chunks(model, convert_input(X[rows] + 1e6), y[rows])
    assert abs(model.predict_proba(X + 1e6) - expected).mean() < 0.015


def test_changed_order_of_levels_raises():
    X, y = simulate_rows(200, class_count=3)
    model = fit_in_chunks(TorchOrdinalClassifier(), X, y)
    with pytest.raises(ValueError, match=r"order=\[2, 1, 0\] is not the same"):
        model.set_params(order=[2, 1, 0]).partial_fit(X, y)
    assert_array_equal(model.order_, [0, 1, 2])


def test_groups_without_a_lasso_give_the_ridge_stream():
    X, y = simulate_rows(400)
    grouped, expected = (
        fit_in_chunks(create_classifier(feature_groups=groups), sp.csr_array(X), y)
        for groups in ([0, 0, 1], None)
    )
    assert_array_equal(grouped.coef_, expected.coef_)
