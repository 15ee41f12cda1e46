"""Unwrapping scikit-learn's meta-estimators."""

from collections.abc import Iterator
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

THRESHOLD_CLASSIFIERS = (FixedThresholdClassifier, TunedThresholdClassifierCV)


def iterate_nested_estimators(estimator: BaseEstimator) -> Iterator[Any]:
    """Yield `estimator` and then each estimator that it wraps, from outermost to innermost."""
    yield estimator
    if isinstance(estimator, Pipeline):
        yield from iterate_nested_estimators(estimator[-1])
    elif isinstance(estimator, (FrozenEstimator, *THRESHOLD_CLASSIFIERS)):
        yield from iterate_nested_estimators(getattr(estimator, "estimator_", estimator.estimator))
    elif hasattr(estimator, "best_estimator_"):
        yield from iterate_nested_estimators(estimator.best_estimator_)


def unwrap_fitted_model(estimator: BaseEstimator, attribute: str, expected_description: str) -> Any:
    """Return the innermost estimator, which must be fitted and have `attribute`."""
    *_, model = iterate_nested_estimators(estimator)
    check_is_fitted(model)
    if not hasattr(model, attribute):
        raise ValueError(f"{type(model).__name__} has no {attribute}. Pass {expected_description}.")
    return model
