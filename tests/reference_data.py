"""Test data and optimality checks that are independent of the package."""

import warnings
from fractions import Fraction

import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp, softmax
from sklearn.linear_model import LogisticRegression

# At x = 0, one row of four is positive. At x = 1, three are.
TWO_BY_TWO_X = np.repeat([[0.0], [1.0]], 4, axis=0)
TWO_BY_TWO_Y = np.array([1, 0, 0, 0, 1, 1, 1, 0])
LN9 = np.log(9)


def simulate(n, d, n_classes=2, seed=0, density=None, decay=0.0):
    rng = np.random.default_rng(seed)
    if density is None:
        X = rng.normal(size=(n, d))
        if decay:
            X = (X * np.arange(1, d + 1) ** -decay) @ rng.normal(size=(d, d))
    else:
        X = sp.random_array((n, d), density=density, format="csr", random_state=rng)
    logits = X @ rng.normal(size=(d, n_classes))
    y = (1.5 * (logits - logits.mean(0)) / logits.std(0) + rng.gumbel(size=logits.shape)).argmax(1)
    return X, y


def simulate_ordinal(n, d, n_levels=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    latent = X @ rng.normal(size=d) * 2 / d**0.5 + rng.logistic(size=n)
    return X, np.digitize(latent, np.linspace(-2, 2, n_levels - 1))


def compute_exact_logits(model, X):
    """A binary model's logits in rational arithmetic, which is exact on every platform."""
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    logits = to_fractions(X) @ to_fractions(model.coef_[0]) + Fraction(model.intercept_[0])
    return logits.astype(float)


def _compute_logits(model, X):
    logits = X.astype(float) @ model.coef_.T.astype(float) + model.intercept_
    return np.c_[np.zeros(len(logits)), logits] if logits.shape[1] == 1 else logits


def objective(model, X, y, C=1.0, l1_ratio=0.0, weights=None):
    logits, coef = _compute_logits(model, X), model.coef_.astype(float)
    losses = logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    penalty = l1_ratio * abs(coef).sum() + (1 - l1_ratio) / 2 * (coef**2).sum()
    return (losses if weights is None else losses * weights).sum() + penalty / C


def compute_loss_gradient(model, X, y, sample_weight=None):
    """Gradient of the summed loss with respect to `coef_` and to `intercept_`."""
    residual = softmax(_compute_logits(model, X), axis=1)
    residual[np.arange(len(y)), y] -= 1
    residual = residual[:, -len(model.coef_) :] * (
        1 if sample_weight is None else sample_weight[:, None]
    )
    return (X.T @ residual).T, residual.sum(0)


def fit_sklearn_reference(X, y, sample_weight=None, solver="newton-cholesky", **params):
    """Fit scikit-learn's LogisticRegression with tol=1e-12."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if "C" in params:
            params["alpha"] = 1 / params.pop("C")
        model = LogisticRegression(solver=solver, tol=1e-12, max_iter=1000, **params)
        return model.fit(X.astype(float), y, sample_weight)


def assert_optimal(model, X, y, C=1.0, l1_ratio=0.0, sample_weight=None, factor=1.0, bounds=None):
    """Assert the KKT conditions of the objective scaled by `C`, to within 5e-3."""
    gradient, intercept_gradient = compute_loss_gradient(model, X, y, sample_weight)
    coef, (lower, upper) = model.coef_, bounds or (-np.inf, np.inf)
    assert np.all((lower <= coef) & (coef <= upper))
    smooth_gradient, l1_strength = C * gradient + factor * (1 - l1_ratio) * coef, factor * l1_ratio
    derivative_up = smooth_gradient + l1_strength * np.where(coef >= 0, 1, -1)  # along +coef
    derivative_down = -smooth_gradient + l1_strength * np.where(coef <= 0, 1, -1)
    assert np.min(derivative_up, where=coef < upper, initial=0) > -5e-3
    assert np.min(derivative_down, where=coef > lower, initial=0) > -5e-3
    assert abs(C * intercept_gradient).max() < 5e-3
