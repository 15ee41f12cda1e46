"""The factors of a formula: their fitted state, and their columns of the design matrix."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .blocks import EllpackBlock, MatrixBlock, create_dense_block, gather_rows
from .columns import (
    Table,
    convert_to_numeric,
    suggest_match,
    validate_implicit_category,
    validate_rows,
)
from .expressions import evaluate_expression, find_input_columns
from .functions import Categories, split_columns
from .parser import Variable
from .row_independence import validate_row_independence


@dataclass(kw_only=True)
class Factor:
    """A reduced factor omits one column, because the intercept or another term spans it."""

    expression: str
    is_column: bool
    state: dict[str, Any] = field(default_factory=dict)
    input_columns: list[str]  # the columns of X that it reads
    name: str
    suffixes: list[str] = field(default_factory=list)  # appended to `name`, for each output column
    reduced_suffixes: list[str] | None = None  # None if it is never reduced
    is_boolean: bool = False  # as in R, it has an indicator for False unless it is reduced
    # The remaining fields apply to categorical factors only.
    levels: list[Any] | None = None
    unobserved_levels: list[Any] = field(default_factory=list)  # declared, but in no training row
    contrast_matrix: csr_array | None = None  # each level's values in the reduced columns
    most_common_index: int = 0  # into `levels`

    @property
    def reference_index(self) -> int | None:
        """The index of the level whose reduced columns are all zero, if there is one."""
        if self.contrast_matrix is None:
            return None
        zero_row_indices = np.flatnonzero(np.diff(self.contrast_matrix.indptr) == 0)
        return int(zero_row_indices[0]) if len(zero_row_indices) else None

    def list_levels(self) -> list[Any]:
        """Return the levels, with the reference first."""
        levels = self.levels or []
        index = self.reference_index or 0
        return [levels[index], *levels[:index], *levels[index + 1 :]]

    def get_suffixes(self, is_reduced: bool) -> list[str]:
        return (self.reduced_suffixes or []) if is_reduced else self.suffixes

    def get_column_names(self, is_reduced: bool) -> list[str]:
        return [self.name + suffix for suffix in self.get_suffixes(is_reduced)]

    def evaluate(self, table: Table) -> Any:
        if self.is_column:
            return table[self.expression]
        return evaluate_expression(self.expression, self.input_columns, table, self.state)

    def read_values(self, table: Table, handle_unknown: str) -> NDArray[Any]:
        """Return each row's numeric values, or the index of its level."""
        if self.levels is None:
            return _read_numeric_values(self.evaluate(table), self, table)[1]
        column = self.read_labels(table)
        codes, unique_values = pd.factorize(column)
        return self.encode_levels(column, codes, unique_values, handle_unknown)

    def read_labels(self, table: Table) -> Any:
        """Return each row's level, as a Series."""
        value = self.evaluate(table)
        return value if self.is_column else _read_labels(value, self.name, table)

    def create_block(self, values: NDArray[Any], is_reduced: bool) -> MatrixBlock:
        if self.levels is not None:
            if is_reduced:
                return gather_rows(self.contrast_matrix, values)
            return EllpackBlock(values[None], np.ones((1, len(values))), len(self.levels))
        if self.is_boolean:
            values = values if is_reduced else np.vstack((1 - values, values))
        elif is_reduced:
            values = values[list(map(self.suffixes.index, self.get_suffixes(True)))]
        return create_dense_block(values)

    def encode_levels(
        self, column: Any, codes: NDArray[Any], unique_values: Any, handle_unknown: str
    ) -> NDArray[Any]:
        """Return each row's index in `levels`, given the result of `pd.factorize(column)`."""
        level_indices = {level: index for index, level in enumerate(self.levels or ())}
        if handle_unknown == "auto":
            level_indices |= dict.fromkeys(self.unobserved_levels, self.most_common_index)
        indices = np.array(
            [level_indices.get(level, -1) for level in unique_values.tolist()], np.int32
        )
        if indices.min() < 0:
            _validate_no_blanks(column, codes, unique_values)
            if handle_unknown != "most_common":
                is_unknown = indices[codes] < 0
                unknown_level = unique_values[codes[is_unknown.argmax()]]
                hint = (
                    f"{suggest_match(unknown_level, level_indices)} To encode a valid but rare "
                    "level as the most common one, declare it in a categorical dtype before fit "
                    "and use handle_unknown='auto', or pass handle_unknown='most_common'."
                )
                validate_rows(column, is_unknown, "a level not seen in fit", hint.lstrip())
            indices[indices < 0] = self.most_common_index
        return indices[codes]


def fit_factor(
    variable: Variable, table: Table, references: dict[str, Any], handle_unknown: str
) -> tuple[Factor, NDArray[Any]]:
    """Return the fitted factor, and the result of its `read_values` for `table`."""
    expression, is_column, _ = variable
    input_columns = [expression] if is_column else find_input_columns(expression, table)
    if not input_columns:
        raise ValueError(f"{expression} uses no column of X.")
    factor = Factor(
        expression=expression, is_column=is_column, input_columns=input_columns, name=expression
    )
    value = factor.evaluate(table)
    if not is_column:
        validate_row_independence(expression, input_columns, table, factor.state, value)
    kind = value.dtype.kind if hasattr(value, "dtype") and value.ndim == 1 else None
    if isinstance(value, Categories):
        if len(input_columns) == 1 and value.data is table[input_columns[0]]:
            factor.name = input_columns[0]
    elif kind in ("O", "U", "S"):
        validate_implicit_category(_read_labels(value, expression, table))
        value = Categories(value)
    elif kind == "b":
        factor.is_boolean = True
        factor.suffixes = ["[False]", "[True]"]
        factor.reduced_suffixes = [""]
        return factor, _read_numeric_values(value, factor, table)[1]
    else:
        return factor, _fit_numeric_factor(factor, value, table)
    indices, labels, reference = _fit_levels(factor, value, table)
    contrasts = _create_contrasts(value.contrasts, reference)
    if factor.name in references:
        if type(contrasts) is not TreatmentContrasts:
            raise ValueError(
                f"reference has a level for {factor.name!r}, but {expression} uses a coding "
                "without a reference level. Remove the entry from reference, or the coding from "
                "the formula."
            )
        contrasts = TreatmentContrasts(references[factor.name])
    _fit_contrasts(factor, labels, contrasts, handle_unknown)
    return factor, indices


def _fit_numeric_factor(factor: Factor, value: Any, table: Table) -> NDArray[Any]:
    keys, numeric_values = _read_numeric_values(value, factor, table)
    factor.suffixes = ["" if key is None else f"[{key}]" for key in keys]
    metadata = getattr(value, "__formulaic_metadata__", None)
    if metadata is not None and metadata.spans_intercept:
        factor.reduced_suffixes = [f"[{key}]" for key in keys if key != metadata.drop_field]
    return numeric_values


def _read_numeric_values(
    value: Any, factor: Factor, table: Table
) -> tuple[list[Any], NDArray[Any]]:
    """Return the keys of the columns, and their values with shape (column_count, row_count)."""
    columns = split_columns(value)
    numeric_values = np.empty((len(columns), table.row_count))
    for output, values in zip(numeric_values, columns.values(), strict=True):
        column = _convert_to_series(values, factor.name, table)
        is_numeric = column.dtype.kind in "biuf"
        output[:] = column.to_numpy() if is_numeric else convert_to_numeric(column)
    if not (is_finite := np.isfinite(numeric_values)).all():
        description = (
            "an infinite value" if factor.is_column else f"a value with non-finite {factor.name}"
        )
        hint = "Correct it, or drop these rows."
        validate_rows(table[factor.input_columns[0]], ~is_finite.all(0), description, hint)
    return list(columns), numeric_values


def _read_labels(value: Any, name: str, table: Table) -> Any:
    column = _convert_to_series(value.data if isinstance(value, Categories) else value, name, table)
    validate_rows(column, pd.isna(column.array), "a missing value", "Assign a level to every row.")
    return column


def _convert_to_series(value: Any, name: str, table: Table) -> Any:
    value = getattr(value, "__wrapped__", value)  # formulaic's proxy
    if np.shape(value) != (table.row_count,):
        raise ValueError(f"{name} does not return one value for each row of X.")
    return pd.Series(value, name=name, copy=False)


def _fit_levels(
    factor: Factor, value: Categories, table: Table
) -> tuple[NDArray[Any], list[Any], Any]:
    """Return each row's index in `factor.levels`, their labels, and `relevel`'s reference."""
    column = _read_labels(value, factor.name, table)
    codes, unique_values = pd.factorize(column)
    _validate_no_blanks(column, codes, unique_values)
    if value.levels is not None:
        factor.levels = list(value.levels)
    elif isinstance(column.dtype, pd.CategoricalDtype):
        factor.levels = unique_values.sort_values().tolist()
        observed_levels = set(factor.levels)
        declared_levels = column.dtype.categories.tolist()
        factor.unobserved_levels = [
            level for level in declared_levels if level not in observed_levels
        ]
    else:
        levels = sorted(unique_values.tolist(), key=lambda level: (isinstance(level, str), level))
        factor.levels = [
            int(level) if isinstance(level, float) and level.is_integer() else level
            for level in levels
        ]
    labels = factor.levels if value.labels is None else _read_level_labels(value.labels, factor)
    reference = _resolve_reference(value.reference, labels, factor)
    order = sorted(range(len(labels)), key=lambda index: labels[index] != reference)
    factor.levels = [factor.levels[index] for index in order]
    indices = factor.encode_levels(column, codes, unique_values, "error")
    factor.most_common_index = int(np.bincount(indices).argmax())
    return indices, [labels[index] for index in order], reference


def _read_level_labels(labels: Any, factor: Factor) -> list[Any]:
    levels = factor.levels or []
    if np.ndim(labels) == 0:  # a prefix
        return [f"{labels}{index + 1}" for index in range(len(levels))]
    if not len(set(labels)) == len(labels) == len(levels):
        raise ValueError(
            f"{factor.expression} needs one distinct label for each of its {len(levels)} levels, "
            f"which start with {levels[:10]}. Pass levels=c(...) if some may be absent from the "
            "rows. To merge levels, use ifelse(x %in% c(...), ...)."
        )
    return list(labels)


def _resolve_reference(reference: Any, labels: list[Any], factor: Factor) -> Any:
    """As in R, text is matched to the text of a level, and a number is a one-based index."""
    if reference is None:
        return UNSET
    if isinstance(reference, str):
        candidates = [*labels, *factor.unobserved_levels]
        return next((label for label in candidates if str(label) == reference), reference)
    if factor.unobserved_levels or reference not in range(1, len(labels) + 1):
        raise ValueError(
            f"In {factor.expression}, a numeric ref is an index from 1 to {len(labels)}, and needs "
            f"a row for every level. To select a level by its value, quote it: ref='{reference}'."
        )
    return labels[int(reference) - 1]


def _fit_contrasts(
    factor: Factor, levels: list[Any], contrasts: Contrasts, handle_unknown: str
) -> None:
    """`levels` has the label of each of `factor.levels`."""
    if (base := getattr(contrasts, "base", UNSET)) is not UNSET and base not in levels:
        if handle_unknown == "error" or base not in factor.unobserved_levels:
            hint = suggest_match(base, levels) or f" Its first levels are {levels[:10]}."
            raise ValueError(
                f"The reference {base!r} is not a level of {factor.name!r} in the training rows."
                f"{hint} If it is valid but rare, declare it in a categorical dtype and use "
                "handle_unknown='auto'."
            )
        # `encode_levels` maps the unobserved `base` to the most common level.
        contrasts = TreatmentContrasts(levels[factor.most_common_index])
    factor.suffixes = [f"[{level}]" for level in levels]
    factor.reduced_suffixes = [f"[{key}]" for key in contrasts.get_coding_column_names(levels)]
    factor.contrast_matrix = csr_array(contrasts.get_coding_matrix(levels, sparse=True))


def _create_contrasts(specification: Any, reference: Any) -> Contrasts:
    if specification is None:
        return TreatmentContrasts(reference)
    if isinstance(specification, type):
        return specification()
    return specification if isinstance(specification, Contrasts) else CustomContrasts(specification)


def _validate_no_blanks(column: Any, codes: NDArray[Any], unique_values: Any) -> None:
    is_blank = np.array([isinstance(x, str) and not x.strip() for x in unique_values.tolist()])
    if is_blank.any():
        hint = "Assign these rows a level, such as 'unknown', or drop them from X and y."
        validate_rows(column, is_blank[codes], "a blank value", hint)
