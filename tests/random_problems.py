"""Ill-conditioned random problems. Tests select them by seed, so the draws must never change."""

import numpy as np
import scipy.sparse as sp


def make_random_features(rng, n_rows, n_features):
    X = rng.standard_t(rng.choice([2, 5, 100]), (n_rows, n_features))
    kind = rng.choice(["plain", "correlated", "indicators", "counts", "near copy", "copy"])
    if kind == "correlated":
        decay = np.logspace(0, -rng.uniform(0, 4), min(n_features, 300))
        X = (X[:, : len(decay)] * decay) @ rng.normal(size=(len(decay), n_features))
    elif kind == "indicators":
        X[:, 1:] = rng.random((n_rows, n_features - 1)) < rng.uniform(0, 1, n_features - 1) ** 6
    elif kind == "counts":
        X = np.abs(X) * (rng.random((n_rows, n_features)) < 1 / (1 + np.arange(n_features)) ** 0.7)
    signal = X / (X.std(0) + 1e-9) @ rng.normal(size=(n_features, 12))
    if kind == "near copy":  # the signal is in X[:, 1] - X[:, 0]
        X[:, 1] = X[:, 0] + 10 ** -rng.uniform(1, 6) * X[:, 1]
    elif kind == "copy":
        X[:, 1] = X[:, 0]
    return X, (signal - signal.mean(0)) / signal.std(0), kind


def make_random_problem(seed):
    rng = np.random.default_rng(seed)
    n_rows = int(10 ** rng.uniform(1.3, 5))
    n_classes = rng.choice([2, 2, 2, 3, 5, 12])
    n_features = int(np.clip(10 ** rng.uniform(0.3, 3.3), 2, max(2, 6e6 / n_rows / n_classes)))
    X, signal, kind = make_random_features(rng, n_rows, n_features)
    logits = signal[:, :n_classes] * 10 ** rng.uniform(-1, 0.8)
    logits += rng.normal(size=n_classes) * rng.choice([0, 1, 3])
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    y[:n_classes] = range(n_classes)
    dtype = rng.choice([np.float64, np.float64, np.float32])
    is_sparse = kind in ("indicators", "counts") and rng.random() < 0.7
    if rng.random() < 0.3:
        is_shifted = rng.random(n_features) < (2 / n_features if is_sparse else 0.5)
        X += (
            is_shifted
            * X.std(0)
            * 10 ** rng.uniform(0, 6 if dtype == np.float64 else 2.5, n_features)
        )
    if rng.random() < 0.4:
        X *= 10 ** rng.uniform(-4, 5, n_features)
    if rng.random() < 0.2:
        order = y.argsort()
        X, y = X[order], y[order]
    sample_weight = rng.lognormal(rng.normal(), 1.5, n_rows) if rng.random() < 0.3 else None
    params = {
        "C": np.inf if rng.random() < 0.2 else 10 ** rng.uniform(-3, 3),
        "l1_ratio": rng.choice([0, 0, 0, 0.5, 1]),
        "fit_intercept": rng.random() < 0.9,
    }
    X = X.astype(dtype)
    description = (
        f"{n_rows}x{n_features} K={n_classes} {kind} {X.dtype}{' sparse' * is_sparse} {params}"
    )
    return sp.csr_array(X) if is_sparse else X, y, sample_weight, params, description
