"""Nearly separable fits, which follow a path of ridges, reach the optimum in few iterations."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import logsumexp, softmax, xlogy

from skl_torch_logreg import TorchLogisticClassifier


def simulate_features(row_count, column_count, class_count):
    """Rectified projections of overlapping clusters, as a network's hidden layer has."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    latent = 0.6 * rng.normal(size=(class_count, 20))[y] + rng.normal(size=(row_count, 20))
    noise = rng.normal(size=(row_count, column_count))
    return np.maximum(latent @ rng.normal(size=(20, column_count)) + 2 * noise, 0), y


def compute_relative_duality_gap(model, X, y, weights, alpha):
    """Without an intercept, the model's own probabilities are a feasible dual point."""
    coef = model.coef_.astype(float)
    logits = X.astype(float) @ coef.T
    logits = np.c_[np.zeros(len(y)), logits] if len(coef) == 1 else logits
    probabilities, one_hot = softmax(logits, 1), np.eye(logits.shape[1])[y]
    losses = logsumexp(logits, 1) - logits[np.arange(len(y)), y]
    primal = weights @ losses + alpha / 2 * (coef**2).sum()
    correlations = (X.T @ (weights[:, None] * (probabilities - one_hot)))[:, -len(coef) :]
    dual = -weights @ xlogy(probabilities, probabilities).sum(1)
    return 1 - (dual - (correlations**2).sum() / 2 / alpha) / primal


@pytest.mark.parametrize(
    ("shape", "convert", "alpha"),
    [
        ((1500, 300, 12), np.asarray, 1e-3),
        ((1500, 300, 12), np.asfortranarray, 1.0),
        ((1000, 200, 40), np.asarray, 1e-3),
        ((1200, 600, 2), np.asarray, 1e-3),
        ((600, 900, 8), csr_array, 0.1),
    ],
)
def test_a_nearly_separable_fit_reaches_the_optimum(shape, convert, alpha):
    X, y = simulate_features(*shape)
    weights = np.random.default_rng(1).choice([0.0, 0.5, 3.0], len(y), p=[0.1, 0.6, 0.3])
    model = TorchLogisticClassifier(alpha=alpha, fit_intercept=False, tol=1e-6)
    model.fit(convert(X), y, weights)
    assert model.score(X, y, weights) > 0.99
    assert compute_relative_duality_gap(model, X, y, weights, alpha) < 1e-6
    assert model.n_iter_[0] <= 25


@pytest.mark.parametrize("column_scale", [1.0, 1e4])
def test_float32_with_an_intercept_agrees_with_float64(column_scale):
    X, y = simulate_features(1500, 300, 12)
    X[:, :3] *= column_scale
    X = X.astype(np.float32)
    actual = TorchLogisticClassifier(C=1000).fit(X, y)
    expected = TorchLogisticClassifier(C=1000, tol=1e-6).fit(X.astype(float), y)
    excess = 1 - expected.history_[-1, "train_loss"] / actual.history_[-1, "train_loss"]
    assert abs(excess) <= 1e-5
    assert actual.optimality_gap_ <= 1e-5
