"""Detecting Pipeline steps that a refit on a resample of the rows would leave unchanged."""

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
from .pipelines import select_columns

# For each categorical column, the index of each row's level.
type LevelCodes = list[NDArray[Any]]

_STATELESS_TYPES = (Binarizer, Normalizer, PolynomialFeatures, FrozenEstimator)


def find_level_codes(steps: list[Any], X: Any) -> LevelCodes | None:
    """The categories that the fitted `steps` encode, or None if they may learn anything else.

    A refit of such steps on a resample that contains every level gives the same transformation.
    Types are compared exactly, because a subclass may override `fit`.
    """
    level_codes: LevelCodes = []
    steps = [step for step in steps if not (step is None or isinstance(step, str))]
    for index, step in enumerate(steps):
        if (step_codes := _find_step_codes(step, X)) is None:
            return None
        level_codes += step_codes
        if index + 1 < len(steps):
            X = step.transform(X)
    return level_codes


def _find_step_codes(step: Any, X: Any) -> LevelCodes | None:
    step_type = type(step)
    if step_type in _STATELESS_TYPES:
        return []
    if step_type is FunctionTransformer:  # any other function may compute statistics of the rows
        return [] if step.func is None or isinstance(step.func, np.ufunc) else None
    if step_type is Formula:
        return _find_formula_codes(step, X)
    if step_type is OneHotEncoder and step.min_frequency is None and step.max_categories is None:
        columns = np.asarray(X, dtype=object).T
        return [pd.factorize(column, use_na_sentinel=False)[0] for column in columns]
    if step_type is Pipeline:
        return find_level_codes([part for _, part in step.steps], X)
    if step_type is FeatureUnion:
        return _join_codes([find_level_codes([part], X) for _, part in step.transformer_list])
    if step_type is ColumnTransformer:
        return _find_column_codes(step, X)
    return None


def _find_formula_codes(formula: Formula, X: Any) -> LevelCodes | None:
    design = formula._design
    if any(any(factor.state.values()) for factor in design.factors.values()):
        return None
    values = design.read_values(formula._create_table(X), formula.handle_unknown)
    return [values[key] for key, factor in design.factors.items() if factor.levels is not None]


def _find_column_codes(step: ColumnTransformer, X: Any) -> LevelCodes | None:
    selectors = [columns for _, _, columns in step.transformers if callable(columns)]
    if any(type(selector) is not make_column_selector for selector in selectors):
        return None
    return _join_codes(
        [
            find_level_codes([part], select_columns(columns, lambda: X))
            for _, part, columns in step.transformers_
            if np.size(columns)
        ]
    )


def _join_codes(parts: list[LevelCodes | None]) -> LevelCodes | None:
    if any(part is None for part in parts):
        return None
    return [codes for part in parts for codes in part or ()]
