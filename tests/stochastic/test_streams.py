"""Sparse mini-batches and streams, and concept drift."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from skorch.callbacks import Checkpoint, Freezer, LoadInitState

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchOrdinalClassifier


def simulate_sparse(row_count=3000, column_count=30, class_count=3):
    """The classes are ordered levels, so that every model family can fit them."""
    rng = np.random.default_rng(0)
    X = sp.csr_array(
        rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.15)
    )
    latent = X @ rng.normal(size=column_count) + rng.logistic(size=row_count)
    return X, np.digitize(latent, np.quantile(latent, np.arange(1, class_count) / class_count))


def fit_in_chunks(model, X, y, sample_weight=None, chunk_size=250):
    classes = np.unique(y) if y.dtype.kind == "i" else None
    for start in range(0, len(y), chunk_size):
        rows = slice(start, start + chunk_size)
        weights = None if sample_weight is None else sample_weight[rows]
        model.partial_fit(X[rows], y[rows], classes=classes, sample_weight=weights)
    return model


@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (Classifier(alpha=30), 2),
        (Classifier(alpha=15, l1_ratio=1), 2),
        (Classifier(alpha=30, l1_ratio=0.5, class_weight={0: 2}), 3),
        (Classifier(alpha=100, penalty_factor=np.arange(30) % 3, fit_intercept=False), 3),
        (Classifier(bounds=(0.1, 0.5)), 2),
        (Classifier(alpha=30, target_type="proportions"), 3),
        (TorchOrdinalClassifier(alpha=30, order=[3, 2, 1, 0]), 4),
    ],
)
def test_sparse_descent_approaches_the_exact_fit(model, class_count):
    X, y = simulate_sparse(class_count=class_count)
    if getattr(model, "target_type", None) == "proportions":
        y = 0.7 * np.eye(3)[y] + 0.1
    weights = np.random.default_rng(1).uniform(0, 2, len(y))
    model = clone(model).set_params(random_state=0)
    expected = clone(model).fit(X, y, weights).predict_proba(X)
    fitted = clone(model).set_params(solver="adam", max_iter=40).fit(X, y, weights)
    streamed = fit_in_chunks(clone(model), X, y, weights)
    assert abs(fitted.predict_proba(X) - expected).mean() < 0.004
    assert abs(streamed.predict_proba(X) - expected).mean() < 0.05
    if model.bounds is not None:
        assert 0.1 <= streamed.coef_.min() <= streamed.coef_.max() <= 0.5


def test_explicit_lr_matches_gradient_descent_on_scaled_columns():
    X, y = simulate_sparse(200, 5, 2)
    X = sp.csr_array(X / np.sqrt(X.power(2).mean(0)))
    model = Classifier(alpha=0, solver="sgd", lr=0.3, batch_size=-1, max_iter=5).fit(X, y)
    Z, params = np.c_[X.toarray(), np.ones(200)], np.zeros(6)
    for _ in range(5):
        params -= 0.3 * Z.T @ (expit(Z @ params) - y) / 200
    assert_allclose(np.r_[model.coef_[0], model.intercept_], params)


def test_absent_column_still_receives_its_penalty():
    X, y = simulate_sparse(class_count=2)
    model = fit_in_chunks(Classifier(alpha=5, l1_ratio=1, random_state=0), X[:500], y[:500])
    column = abs(model.coef_).argmax()
    initial_magnitude = abs(model.coef_[0, column])
    X = sp.csr_array(X.toarray() * (np.arange(30) != column))
    assert abs(fit_in_chunks(model, X, y).coef_[0, column]) < 0.9 * initial_magnitude


def test_chunk_and_prediction_allocate_less_than_one_value_per_column():
    X, y = simulate_sparse(200)
    X = sp.csr_array((X.data, X.indices, X.indptr), (200, 2**20))
    model = Classifier().partial_fit(X, y, classes=range(3))
    model.predict(X)
    tracemalloc.start()
    probabilities = model.partial_fit(X, y).predict_proba(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20
    assert_allclose(probabilities, model.to_sklearn().predict_proba(X))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_and_earlier_coefficients_are_independent_of_later_chunks(duplicate):
    X, y = simulate_sparse(500)
    model = fit_in_chunks(Classifier(random_state=0), X, y)
    other = duplicate(model)
    coef = model.coef_
    expected = coef.copy()
    model.partial_fit(X, y)
    assert_array_equal(coef, expected)
    assert_array_equal(other.coef_, expected)
    assert_array_equal(other.partial_fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize(
    ("factor", "lr", "message"), [(np.nan, "auto", "NaN"), (1, 1e308, "diverged at lr")]
)
def test_failed_chunk_leaves_the_stream_unchanged(factor, lr, message):
    X, y = simulate_sparse(500)
    model, reference = (
        Classifier(random_state=0).partial_fit(X[:4], y[:4], classes=range(3)) for _ in range(2)
    )
    with pytest.raises(ValueError, match=message):
        model.set_params(lr=lr).partial_fit(X * factor, y)
    model.set_params(lr="auto")
    assert_array_equal(model.partial_fit(X, y).coef_, reference.partial_fit(X, y).coef_)
    assert len(model.history_) == 2


def test_stream_continues_from_edited_coefficients():
    X, y = simulate_sparse(class_count=2)
    model = fit_in_chunks(Classifier(random_state=0), X, y)
    model.coef_[0, 0] = 7.0
    assert model.partial_fit(X[:20], y[:20]).coef_[0, 0] == pytest.approx(7, abs=0.3)
    model.partial_fit(X[:20], y[:20]).intercept_[0] = -5.0
    assert model.partial_fit(X[:20].toarray(), y[:20]).intercept_[0] == pytest.approx(-5, abs=0.3)


def test_sparse_fit_supports_freezing_and_checkpoints(tmp_path):
    X, y = simulate_sparse(200)
    model = Classifier(solver="adam", lr=0.02, max_iter=2, random_state=0)
    frozen = clone(model).set_params(callbacks=[Freezer("weight")]).fit(X, y)
    assert not frozen.coef_.any()
    assert frozen.intercept_.any()
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path)
    resumed = clone(model).set_params(callbacks=[LoadInitState(checkpoint), checkpoint])
    expected = model.set_params(max_iter=4).fit(X, y).coef_
    assert_allclose(resumed.fit(X, y).fit(X, y).coef_, expected, atol=0.01)


def simulate_chunk(rng, coef, row_count=200):
    X = rng.normal(size=(row_count, len(coef)))
    return X, (X @ coef + rng.logistic(size=row_count) > 0).astype(int)


@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])
def test_stream_converges_and_then_recovers_from_drift(convert_input):
    rng = np.random.default_rng(0)
    old_coef, new_coef = rng.normal(size=(2, 20))
    model, baseline = Classifier(random_state=0), SGDClassifier("log_loss", random_state=0)

    def train_both(coef, chunk_count):
        for _ in range(chunk_count):
            X, y = simulate_chunk(rng, coef)
            model.partial_fit(convert_input(X), y, classes=[0, 1])
            baseline.partial_fit(X, y, classes=[0, 1])

    train_both(old_coef, 500)
    X, y = simulate_chunk(rng, old_coef, 20_000)
    assert log_loss(y, model.predict_proba(X)) < 1.01 * log_loss(y, expit(X @ old_coef))
    X, y = simulate_chunk(rng, new_coef, 20_000)
    for chunk_count in (10, 10, 30):
        train_both(new_coef, chunk_count)
        assert model.score(X, y) >= baseline.score(X, y)
