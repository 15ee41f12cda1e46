"""Likelihoods of grouped rows by direct methods, and simulated data for them."""

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logsumexp


def simulate_groups(sizes, std=1.0, coef=(0.8, -0.5), intercept=-0.5, seed=0):
    """A shuffled frame with features x0, x1, ... and a column `group`, and y."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    X = rng.normal(size=(len(groups), len(coef)))
    logits = intercept + X @ coef + std * rng.normal(size=len(sizes))[groups]
    y = (rng.random(len(groups)) < expit(logits)).astype(int)
    return pd.DataFrame(X).add_prefix("x").assign(group=groups), y


def compute_conditional_log_likelihood(logits, strata, y):
    """By the recursion for elementary symmetric polynomials, in logarithms."""
    total = logits @ y
    for stratum in np.unique(strata):
        polynomials = np.append(0.0, np.full(y[strata == stratum].sum(), -np.inf))
        for logit in logits[strata == stratum]:
            polynomials[1:] = np.logaddexp(polynomials[1:], polynomials[:-1] + logit)
        total -= polynomials[-1]
    return total


def compute_marginal_log_likelihood(logits, groups, y, std):
    """By the trapezoid rule on a fine, fixed grid."""
    nodes = np.linspace(-9, 9, 1501)
    log_weights = -(nodes**2) / 2 - logsumexp(-(nodes**2) / 2)
    terms = log_expit((2 * y[:, None] - 1) * (logits[:, None] + std * nodes))
    return logsumexp(pd.DataFrame(terms).groupby(groups).sum() + log_weights, 1).sum()


def compute_laplace_log_likelihood(logits, indicators, y):
    """`indicators` has a column for each level, multiplied by its standard deviation."""
    effects = np.zeros(indicators.shape[1])
    for _ in range(60):
        probabilities = expit(logits + indicators @ effects)
        hessian = indicators.T * probabilities * (1 - probabilities) @ indicators
        hessian += np.eye(len(effects))
        step = np.linalg.solve(hessian, indicators.T @ (y - probabilities) - effects)
        effects += step / max(abs(indicators @ step).max(), 1)
    total = log_expit((2 * y - 1) * (logits + indicators @ effects)).sum()
    return total - effects @ effects / 2 - np.linalg.slogdet(hessian)[1] / 2


def compute_gradient(function, params, step_size=1e-5):
    steps = step_size * np.eye(len(params))
    return np.array([function(params + s) - function(params - s) for s in steps]) / (2 * step_size)
