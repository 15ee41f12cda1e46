"""Splitting a Pipeline into transformers and an estimator, and validating and applying them."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import check_is_fitted

from ...estimators.base import LogisticEstimator, format_type_error
from ...formula.blocks import to_matrix
from ...formula.transformer import Formula
from ...grouped.base import GroupedEstimator
from ...problem.columns import Columns
from .target_leakage import learns_from_target

CONTAINERS = (Pipeline, FeatureUnion, ColumnTransformer)


def split_pipeline(
    model: Any, caller: str = "summarize", requires_fit: bool = True, accepts_grouped: bool = False
) -> tuple[list[Any], Any]:
    """Return the transformers in order, and the estimator. Errors name the function `caller`."""
    transformers = []
    while isinstance(model, Pipeline):
        *earlier_steps, model = (step for _, step in model.steps)
        transformers += [step for step in earlier_steps if step not in (None, "passthrough")]
    if not isinstance(model, LogisticEstimator) and not (
        accepts_grouped and isinstance(model, GroupedEstimator)
    ):
        raise ValueError(format_type_error(model, caller))
    if requires_fit:
        check_is_fitted(model)
    return transformers, model


def validate_steps(transformers: list[Any], X: Any, y: Any) -> None:
    """Raise ValueError for a step that resamples the rows or learns from `y`.

    Standard errors treat the rows and the columns as fixed.
    """
    reject_resampling(transformers)
    for step, get_input in iterate_steps(transformers, X):
        if not isinstance(step, FrozenEstimator) and _is_supervised(step, get_input, y):
            raise ValueError(
                f"The step {type(step).__name__} learns from y, so standard errors that treat its "
                "output as fixed would be too small. Refit without it, or fit it on other rows and "
                "freeze it with FrozenEstimator."
            )


def reject_resampling(transformers: list[Any]) -> None:
    for step, _ in iterate_steps(transformers, None):
        if hasattr(step, "fit_resample"):
            raise ValueError(
                f"The step {type(step).__name__} resamples the rows, so the model was not fitted "
                "to the rows of X. Refit without it. To favour a rare class, adjust the decision "
                "threshold instead."
            )


def _is_supervised(step: Any, get_input: Callable[[], Any], y: Any) -> bool:
    """Only scikit-learn's own classes are known to declare their use of y. Others are refitted."""
    if isinstance(step, BaseEstimator) and get_tags(step).target_tags.required:
        return True
    if type(step) is Formula:
        return False
    if type(step).__module__.startswith("sklearn."):
        if isinstance(step, SelectorMixin):
            return not isinstance(step, VarianceThreshold)
        if not any(hasattr(value, "fit") for value in step.get_params(deep=False).values()):
            return False
    return learns_from_target(step, get_input(), y)


# Each step is paired with a function that computes its input lazily, since few steps need it.
_StepsWithInputs = Iterator[tuple[Any, Callable[[], Any]]]


def iterate_steps(steps: list[Any], X: Any) -> _StepsWithInputs:
    """Yield the transformers in `steps`, at any depth. A FrozenEstimator is one transformer."""
    return (pair for pair in walk_steps(steps, lambda: X) if not isinstance(pair[0], CONTAINERS))


def walk_steps(steps: list[Any], get_input: Callable[[], Any]) -> _StepsWithInputs:
    """Yield each of `steps`, and after each of the `CONTAINERS` the steps in it."""
    for step in steps:
        if step is None or isinstance(step, str):
            continue
        yield step, get_input
        if isinstance(step, Pipeline):
            yield from walk_steps([part for _, part in step.steps], get_input)
        elif isinstance(step, FeatureUnion):
            for _, part in step.transformer_list:
                yield from walk_steps([part], get_input)
        elif isinstance(step, ColumnTransformer):
            for name, part, columns in step.transformers_:
                if step.output_indices_[name].stop > step.output_indices_[name].start:
                    yield from walk_steps([part], partial(_select_columns, columns, get_input))
        get_input = cache(partial(_transform_input, step, get_input))


def _transform_input(step: Any, get_input: Callable[[], Any]) -> Any:
    return step.transform(get_input())


def _select_columns(columns: Any, get_input: Callable[[], Any]) -> Any:
    X = get_input()
    return _safe_indexing(X if hasattr(X, "shape") else np.array(X, object), columns, axis=1)


def transform_features(transformers: list[Any], X: Any, columns: Columns) -> Any:
    """Return the estimator's input. A formula's output may stay sparse, unless names are needed."""
    for step in transformers:
        is_last_formula = step is transformers[-1] and isinstance(step, Formula)
        if is_last_formula and columns.names is None:
            return to_matrix(step._create_block(X))
        X = step.transform(X)
    return X
