"""Detecting Pipeline steps that a refit on a resample of the rows would leave unchanged."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
)

from ...formula.transformer import Formula
from .pipelines import walk_steps

# For each categorical column, the index of each row's level.
type LevelCodes = list[NDArray[Any]]

_STATELESS_TYPES = (Binarizer, Normalizer, PolynomialFeatures, FrozenEstimator)
_STATELESS_CONTAINERS = (Pipeline, FeatureUnion)


def find_level_codes(steps: list[Any], X: Any) -> LevelCodes | None:
    """The categories that the fitted `steps` encode, or None if they may learn anything else.

    A refit of such steps on a resample that contains every level gives the same transformation.
    Types are compared exactly, because a subclass may override `fit`.
    """
    level_codes: LevelCodes = []
    for step, get_input in walk_steps(steps, lambda: X):
        if (step_codes := _find_step_codes(step, get_input)) is None:
            return None
        level_codes += step_codes
    return level_codes


def _find_step_codes(step: Any, get_input: Callable[[], Any]) -> LevelCodes | None:
    """For a container, this excludes the steps in it."""
    step_type = type(step)
    if step_type in _STATELESS_TYPES or step_type in _STATELESS_CONTAINERS:
        return []
    if step_type is FunctionTransformer:  # any other function may compute statistics of the rows
        return [] if step.func is None or isinstance(step.func, np.ufunc) else None
    if step_type is Formula:
        return _find_formula_codes(step, get_input())
    if step_type is OneHotEncoder and step.min_frequency is None and step.max_categories is None:
        columns = np.asarray(get_input(), dtype=object).T
        return [pd.factorize(column, use_na_sentinel=False)[0] for column in columns]
    return [] if step_type is ColumnTransformer and _has_fixed_columns(step) else None


def _has_fixed_columns(step: ColumnTransformer) -> bool:
    """A part that has inputs but no outputs is not walked, and could have some after a refit."""
    selector_types = {type(columns) for _, _, columns in step.transformers if callable(columns)}
    return selector_types <= {make_column_selector} and all(
        step.output_indices_[name].stop > step.output_indices_[name].start
        for name, part, columns in step.transformers_
        if np.size(columns) and not isinstance(part, str)
    )


def _find_formula_codes(formula: Formula, X: Any) -> LevelCodes | None:
    design = formula._design
    if any(any(factor.state.values()) for factor in design.factors.values()):
        return None
    values = design.read_values(formula._create_table(X), formula.handle_unknown)
    return [values[key] for key, factor in design.factors.items() if factor.levels is not None]
