"""Changes to the data that must not change the model."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from reference_data import simulate
from sklearn.base import clone

from skl_torch_logreg import TorchLogisticClassifier, TorchOrdinalClassifier


@pytest.fixture(params=range(12))
def case(request):
    rng = np.random.default_rng(request.param)
    X, y = simulate(rng.integers(150, 400), rng.integers(2, 9), rng.integers(2, 5), request.param)
    X[rng.random(X.shape) < 0.3] = 0
    estimator_class = TorchOrdinalClassifier if request.param % 4 == 3 else TorchLogisticClassifier
    model = estimator_class(C=10 ** rng.uniform(-1.5, 1.5), l1_ratio=[0, 0.5, 1][request.param % 3])
    return model, X, y, rng


def fit_predict_proba(model, X, y, sample_weight=None, X_test=None):
    return clone(model).fit(X, y, sample_weight).predict_proba(X if X_test is None else X_test)


def assert_probabilities_close(actual, expected):
    assert_allclose(actual, expected, atol=2e-6)


def test_row_order(case):
    model, X, y, rng = case
    order = rng.permutation(len(y))
    assert_probabilities_close(
        fit_predict_proba(model, X[order], y[order], X_test=X), fit_predict_proba(model, X, y)
    )


def test_column_order(case):
    model, X, y, rng = case
    assert_probabilities_close(
        fit_predict_proba(model, rng.permutation(X, axis=1), y), fit_predict_proba(model, X, y)
    )


def test_column_offsets(case):
    model, X, y, rng = case
    assert_probabilities_close(
        fit_predict_proba(model, X + 10 ** rng.uniform(0, 7, X.shape[1]), y),
        fit_predict_proba(model, X, y),
    )


def test_rescaling_without_a_penalty(case):
    model, X, y, rng = case
    model.set_params(C=np.inf)
    assert_probabilities_close(
        fit_predict_proba(model, X * 10 ** rng.uniform(-9, 9, X.shape[1]), y),
        fit_predict_proba(model, X, y),
    )


def test_sample_weight_matches_repeated_rows(case):
    model, X, y, rng = case
    counts = rng.integers(0, 4, len(y))
    model.set_params(class_weight="balanced")
    assert_probabilities_close(
        fit_predict_proba(model, X, y, counts),
        fit_predict_proba(model, X.repeat(counts, 0), y.repeat(counts), X_test=X),
    )


def test_scaling_sample_weight_matches_scaling_C(case):
    model, X, y, _ = case
    rescaled_model = clone(model).set_params(C=model.C * 1e40)
    assert_probabilities_close(
        fit_predict_proba(rescaled_model, X, y, np.full(len(y), 1e-40)),
        fit_predict_proba(model, X, y),
    )


def test_sparse_matches_dense(case):
    model, X, y, _ = case
    assert_probabilities_close(
        fit_predict_proba(model, sp.csr_array(X), y), fit_predict_proba(model, X, y)
    )


def test_relabelling(case):
    model, X, y, _ = case
    assert_probabilities_close(
        fit_predict_proba(model, X, -10 * y)[:, ::-1], fit_predict_proba(model, X, y)
    )
