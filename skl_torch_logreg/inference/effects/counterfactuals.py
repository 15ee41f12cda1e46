"""The model's features as a function of one column of X, with the other columns constant."""

from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals.stable.v1 as narwhals
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from ...formula.blocks import to_matrix
from ...formula.columns import convert_column
from ...formula.transformer import Formula
from ...lazy_imports import to_host
from ..preprocessing.feature_lineage import get_input_names
from ..results.predictor import Predictor


class DependentFeatures(NamedTuple):
    """The features that depend on one column of X.

    `compute` evaluates them for new values of the column. A single value is broadcast to every row,
    and a result with a single row applies to every row.
    """

    column: Any  # its observed values, as a Series
    indices: NDArray[Any]
    compute: Callable[[NDArray[Any]], Any]
    is_identity: bool = False  # True if the only dependent feature is the column itself


class PipelineCounterfactuals:
    """Supports any steps, by transforming all of X again for each change of a column."""

    def __init__(self, predictor: Predictor, X: Any) -> None:
        self._predictor = predictor
        self.features = predictor.compute_features(X)
        if sparse.issparse(X):
            raise ValueError("Marginal effects through a Pipeline need a dense X or a data frame.")
        self._X = X if hasattr(X, "columns") else np.asarray(to_host(X))
        names = get_input_names(self._X, predictor.transformers)
        self._column_indices = {name: index for index, name in enumerate(names)}

    def find_dependent_features(self, name: str) -> DependentFeatures:
        X = self._X
        column_index = self._column_indices[name]
        if isinstance(X, np.ndarray):
            column = pd.Series(X[:, column_index])
        else:
            column = X.iloc[:, column_index] if isinstance(X, pd.DataFrame) else X[name]
        return DependentFeatures(
            convert_column(column),
            np.arange(self.features.shape[1]),
            lambda values: self._predictor.compute_features(self._replace_column(name, values)),
        )

    def _replace_column(self, name: str, values: Any) -> Any:
        X = self._X
        column_index = self._column_indices[name]
        values = np.resize(values, len(self._X))
        if isinstance(X, pd.DataFrame):
            X = X.copy(deep=False)
            X.isetitem(column_index, values)
        elif isinstance(X, np.ndarray):
            X = X.astype(float if X.dtype.kind in "biuf" else object)
            X[:, column_index] = values
        else:
            frame = narwhals.from_native(X, eager_only=True)
            values = values.tolist() if values.dtype == object else values
            series = narwhals.new_series(name, values, backend=frame.implementation)
            X = frame.with_columns(series).to_native()
        return X


class FormulaCounterfactuals:
    """Recomputes only the formula's terms that use the changed column."""

    def __init__(self, formula: Formula, X: Any) -> None:
        self._design = formula._design
        self._table = formula._create_table(X)
        self._values = self._design.read_values(self._table, formula.handle_unknown)
        self.features = to_matrix(self._design.create_block(self._values, self._table.row_count))

    def find_dependent_features(self, name: str) -> DependentFeatures:
        indices, design = self._design.select_dependent_columns(name)
        factors = {
            key: factor for key, factor in design.factors.items() if name in factor.input_columns
        }
        has_multiple_inputs = any(len(factor.input_columns) > 1 for factor in factors.values())

        def compute_features(values: NDArray[Any]) -> Any:
            values = np.resize(values, self._table.row_count) if has_multiple_inputs else values
            table = self._table.replace_column(name, values)
            changed = {key: factor.read_values(table, "error") for key, factor in factors.items()}
            return to_matrix(design.create_block(self._values | changed))

        is_identity = design.column_names.tolist() == [name]
        return DependentFeatures(self._table[name], indices, compute_features, is_identity)


class IdentityCounterfactuals:
    """For a model without transformers, whose features are the columns of X."""

    def __init__(self, predictor: Predictor, X: Any) -> None:
        features = predictor.compute_features(X)
        self.features = features.tocsc() if sparse.issparse(features) else features
        self._column_indices = {name: index for index, name in enumerate(predictor.used_inputs)}

    def find_dependent_features(self, name: str) -> DependentFeatures:
        indices = np.array([self._column_indices[name]])
        matrix = self.features[:, indices]
        column = pd.Series((matrix.toarray() if sparse.issparse(matrix) else matrix)[:, 0])
        return DependentFeatures(
            column, indices, lambda values: values.astype(float)[:, None], True
        )


Counterfactuals = PipelineCounterfactuals | FormulaCounterfactuals | IdentityCounterfactuals


def create_counterfactuals(predictor: Predictor, X: Any) -> Counterfactuals:
    steps = predictor.transformers
    if len(steps) == 1 and isinstance(steps[0], Formula):
        return FormulaCounterfactuals(steps[0], X)
    return PipelineCounterfactuals(predictor, X) if steps else IdentityCounterfactuals(predictor, X)
