"""Harrell's bootstrap estimate of the optimism of a model's performance on its training rows."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from ...type_aliases import DataFrame, Features


def validate_bootstrap(
    model: BaseEstimator,
    X: Features,
    y: ArrayLike,
    *,
    n_resamples: int = 200,
    random_state: int | np.random.Generator | None = 0,
) -> DataFrame:
    """Estimate the optimism-corrected AUC, Brier score and calibration slope of a binary model.

    A clone of `model` is fitted to each bootstrap resample, and scored on that resample and on all
    the rows. The mean difference is subtracted from the score of a clone fitted to all the rows.

    Parameters
    ----------
    model : estimator or Pipeline
        An estimator of this package, or a Pipeline that ends in one. It need not be fitted, and is
        not modified. Steps that learn from the data are refitted on each resample. If there are
        none, the resamples are fitted together by `fit_many`.
    X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
        The features, as for `model.fit`.
    y : array-like of shape (n_samples,)
        Labels of two classes. The rows must be independent and have equal weights.
    n_resamples : int, default=200
        The number of bootstrap resamples.
    random_state : int, numpy.random.Generator or None, default=0
        The seed of `numpy.random.default_rng`. Each resample is one call of its
        `integers(n_samples, size=n_samples)`. It does not seed the steps of `model`.

    Returns
    -------
    DataFrame of shape (3, 6)
        The rows are `auc`, `brier_score` and `calibration_slope`. The columns are `apparent`, the
        means `training` and `test`, their difference `optimism`, `corrected`, and the `n_resamples`
        in those means. A resample that fails or has no finite slope is omitted, with a warning.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import LogisticRegression, validate_bootstrap
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> table = validate_bootstrap(LogisticRegression(), X[:, :2], y, n_resamples=50)
    >>> table.loc["auc", ["apparent", "corrected"]].round(2).tolist()
    [0.95, 0.95]
    """
    if isinstance(n_resamples, bool) or not isinstance(n_resamples, Integral) or n_resamples < 1:
        raise ValueError(f"n_resamples must be a positive integer. Got {n_resamples!r}.")
    from .optimism import estimate_optimism  # it imports pandas and much of scikit-learn

    return estimate_optimism(model, X, y, int(n_resamples), random_state)
