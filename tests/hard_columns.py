"""Ill-conditioned, unscaled data sets. Each `make_*` function returns X and y."""

import numpy as np
import scipy.sparse as sp


def sample_labels(rng, signal, n_classes):
    logits = signal[:, None] * np.linspace(-1, 1, n_classes)
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def make_timestamps(seed, n_other_features, n_classes=2, duration=30, n_levels=0, n_rows=20_000):
    """Start and end timestamps of an event. y depends on their difference."""
    rng = np.random.default_rng(seed)
    start = 1.7e9 + rng.uniform(0, 3e7, n_rows)
    end = start + rng.exponential(duration, n_rows)
    X = np.c_[start, end, rng.normal(size=(n_rows, n_other_features))]
    y = sample_labels(rng, (end - start) / duration - 1 + X[:, 2:5].sum(1) / 3, n_classes)
    if n_levels:
        one_hot = sp.csr_array(
            (np.ones(n_rows), (np.arange(n_rows), rng.integers(n_levels, size=n_rows)))
        )
        X = sp.hstack([X, one_hot], format="csr")
    return X, y


def make_missing_value_codes(seed, code, n_classes=2, n_rows=10_000, n_features=100):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    y = sample_labels(rng, X @ rng.normal(size=n_features) / n_features**0.5, n_classes)
    X[rng.random((n_rows, n_features)) < 3 / n_rows] = code
    return X, y


def make_calendar_features(seed, n_rows=10_000):
    """One date in six encodings, in float32."""
    rng = np.random.default_rng(seed)
    days = np.datetime64("2015-01-01") + rng.integers(3000, size=n_rows)
    year = days.astype("M8[Y]").astype(int) + 1970
    month = days.astype("M8[M]").astype(int) % 12 + 1
    day = (days - days.astype("M8[M]")).astype(int) + 1
    encodings = (
        year,
        month,
        day,
        year * 1e4 + month * 100 + day,
        days.astype(int) * 86400.0,
        year**2,
    )
    X = np.c_[*encodings, rng.normal(size=(n_rows, 44))].astype(np.float32)
    return X, sample_labels(rng, X[:, 6:9].sum(1) / 2 + np.sin(month) + (year - 2019) ** 2 / 16, 6)


def make_raw_powers(seed, n_classes=2, n_rows=3000):
    rng = np.random.default_rng(seed)
    year, income = rng.uniform(1990, 2020, n_rows), rng.lognormal(10, 0.7, n_rows)
    X = np.c_[year, year**2, year**3, income, income**2, income**3, year * income]
    return X, sample_labels(rng, np.sin((year - 1990) / 5) + np.log(income) - 10, n_classes)


def make_mixed_units(seed, n_classes=2, n_rows=4000, n_features=60):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) @ (np.eye(n_features) + 0.5)
    y = sample_labels(rng, X @ rng.normal(size=n_features) / n_features**0.5 / 2, n_classes)
    return (X + rng.normal(size=n_features) * 50) * np.logspace(-6, 9, n_features), y


def make_rare_end_levels(seed, n_rows=30_000, n_features=2000):
    """A sparse ordinal problem whose lowest and highest levels have very few rows."""
    rng = np.random.default_rng(seed)
    X = sp.random_array(
        (n_rows, n_features), density=10 / n_features, format="csr", random_state=rng
    )
    latent = X @ rng.normal(size=n_features) + rng.logistic(size=n_rows)
    return X, np.digitize(latent, np.quantile(latent, [1e-4, 0.3, 0.7, 1 - 1e-4]))
