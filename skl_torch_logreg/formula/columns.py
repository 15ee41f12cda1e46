"""Reading and validating the input columns of a formula."""

import datetime
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from difflib import get_close_matches
from typing import Any, Self

import narwhals.stable.v1 as narwhals
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..problem.frames import get_arrow_array, get_categorical_type

_MAX_EXACT_INTEGER = 2**53
_MIN_SUGGESTION_SIMILARITY = 0.75
_MAX_NUMERIC_TEXT_LEVELS = 20  # of a valid category such as "0", "1", "2" and "3 or more"
_NUMERIC_TYPE_NAMES = ("integer", "floating", "mixed-integer-float", "decimal")
_TEMPORAL_TYPES = (
    *(datetime.date, datetime.time, datetime.timedelta),
    *(np.datetime64, np.timedelta64, pd.Period),
)


class Table(Mapping[str, Any]):
    """A data frame's columns as pandas Series, keyed by `str(label)` and validated lazily."""

    def __init__(self, frame: Any) -> None:
        if not isinstance(frame, pd.DataFrame):
            frame = narwhals.from_native(frame, eager_only=True, pass_through=True)
            if not isinstance(frame, narwhals.DataFrame):
                raise ValueError(
                    f"X must be a pandas or polars data frame. Got {type(frame).__name__}. If X is "
                    "the output of a Pipeline step before the Formula, call "
                    "set_output(transform='pandas')."
                )
        if not len(frame):
            raise ValueError("X has no rows.")
        self._frame = frame
        self.row_count = len(frame)
        self.index = frame.index if isinstance(frame, pd.DataFrame) else range(len(frame))
        self._labels_by_name: dict[str, list[Any]] = {}
        for label in list(frame.columns):
            self._labels_by_name.setdefault(str(label), []).append(label)
        self._cache: dict[str, Any] = {}

    def replace_column(self, name: str, values: Any) -> Self:
        """Return a copy of the table in which the column `name` is `values`."""
        column = pd.Series(values, name=name, copy=False)
        return self._copy_with_cache(self._cache | {name: column}, len(values))

    def select_rows(self, row_indices: NDArray[Any], names: list[str]) -> Self:
        """Return the rows at `row_indices`. Only the columns in `names` may be read afterwards."""
        cache = {
            name: pd.Series(self[name].array[row_indices], name=name, copy=False) for name in names
        }
        return self._copy_with_cache(cache, len(row_indices))

    def __getitem__(self, name: str) -> Any:
        if name not in self._cache:
            self._cache[name] = _normalize_column(self.read_labels(name))
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._labels_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels_by_name)

    def __len__(self) -> int:
        return len(self._labels_by_name)

    def require_column(self, name: str) -> None:
        if name not in self:
            matches = [other for other in self if name in other.replace("-", " ").split()]
            hint = f" Quote the column name with backticks: `{matches[0]}`." if matches else ""
            raise ValueError(
                f"The formula uses {name!r}, which is not a column of X."
                f"{hint or suggest_match(name, self)}"
            )

    def coerce_numeric_columns(self, names: list[str]) -> None:
        """Convert each non-numeric column in `names` to float64, in the cache."""
        for name in names:
            if self[name].dtype.kind not in "biuf":
                self._cache[name] = convert_to_numeric(self[name])

    def _copy_with_cache(self, cache: dict[str, Any], row_count: int) -> Self:
        table = copy(self)
        table._cache = cache
        table.row_count = row_count
        return table

    def read_labels(self, name: str) -> Any:
        """Return the column `name` of the original frame, without converting integers to floats."""
        self.require_column(name)
        label, *duplicates = self._labels_by_name[name]
        if duplicates:
            raise ValueError(f"X has more than one column named {name!r}.")
        column = narwhals.to_native(self._frame[label], pass_through=True)
        column = convert_column(column).rename(name)
        hint = "Impute it, or drop these rows from X and y."
        validate_rows(column, pd.isna(column.array), "a missing value", hint)
        return column


def convert_column(column: Any) -> Any:
    """Convert a pandas, polars or pyarrow column to a Series with a NumPy or pandas dtype."""
    if (array := get_arrow_array(column)) is not None:
        series = array.to_pandas()
    elif isinstance(column, pd.Series):
        series = column.reset_index(drop=True)
    else:
        series = pd.Series(column.to_numpy())
    is_converted = array is not None or not isinstance(column, pd.Series)
    if is_converted and (categorical_type := get_categorical_type(column)):
        return pd.Series(pd.Categorical(series, categorical_type.levels))
    if series.dtype != object:
        return series
    is_numeric = pd.api.types.infer_dtype(series) in _NUMERIC_TYPE_NAMES
    return pd.to_numeric(series) if is_numeric else series.infer_objects()


def _normalize_column(column: Any) -> Any:
    if column.dtype.kind == "b":
        return column.astype(bool)
    if column.dtype.kind in "iuf":
        # Integer powers overflow silently, so convert to float64 unless that loses precision.
        numeric_values = column.to_numpy(float)
        if column.dtype.kind == "f" or abs(numeric_values).max() < _MAX_EXACT_INTEGER:
            return pd.Series(numeric_values, name=column.name, copy=False)
    return column


def validate_rows(column: Any, is_invalid: Any, description: str, hint: str) -> None:
    """Raise a ValueError that names the first row in which `is_invalid` is true, if any."""
    if (invalid_count := int(np.count_nonzero(is_invalid))) > 0:
        row_index = int(np.argmax(is_invalid))
        value = column.iloc[[row_index]].tolist()[0]
        suffix = f" and in {invalid_count - 1:,} more" if invalid_count > 1 else ""
        raise ValueError(
            f"Column {column.name!r} has {description}, {value!r}, in row {row_index} "
            f"(zero-based){suffix}. {hint}"
        )


def convert_to_numeric(column: Any) -> Any:
    _validate_value_types(column, column.unique())
    numeric_values = pd.to_numeric(column, errors="coerce").astype(float)
    hint = "Correct it, or convert the column with pd.to_numeric(errors='coerce') and impute."
    validate_rows(column, numeric_values.isna(), "a non-numeric value", hint)
    return numeric_values


def validate_implicit_category(column: Any) -> None:
    """Raise a ValueError if a non-numeric column without `C(...)` contains dates or numbers."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        unique_values = column.unique()
        _validate_value_types(column, unique_values)
        _validate_text_values(column, unique_values)


def validate_text_column(column: Any) -> None:
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype):
        _validate_text_values(column, column.unique())


def _validate_value_types(column: Any, unique_values: Any) -> None:
    type_name = None
    if column.dtype.kind in "mMc":
        type_name = str(column.dtype)
    elif not isinstance(column.dtype, pd.StringDtype):
        types = (type(x) for x in unique_values if isinstance(x, (*_TEMPORAL_TYPES, complex)))
        type_name = next((f"{t.__module__}.{t.__name__}" for t in types), None)
    if type_name is not None:
        raise ValueError(
            f"Column {column.name!r} has the type {type_name}. Convert it to a numeric type, "
            "such as the number of days since a fixed date."
        )


def _validate_text_values(column: Any, unique_values: Any) -> None:
    """Raise a ValueError for a numeric column that was parsed as text, as when a cell is blank.

    A column in which every value is an integer, such as a postal code, is a valid category.
    """
    if len(unique_values) <= _MAX_NUMERIC_TEXT_LEVELS:
        return
    numeric_values = pd.to_numeric(pd.Series(unique_values), errors="coerce").astype(float)
    if numeric_values.count() > len(unique_values) / 2 and not (numeric_values % 1 == 0).all():
        hint = (
            f"Convert it with pd.to_numeric(errors='coerce'), or write C({column.name}) if it "
            f"is categorical with {len(unique_values):,} levels."
        )
        is_invalid = column.isin(unique_values[numeric_values.isna().to_numpy()])
        validate_rows(column, is_invalid, "numeric values and a non-numeric value", hint)
        raise ValueError(f"Column {column.name!r} contains numbers stored as text. {hint}")


def suggest_match(value: Any, choices: Iterable[Any]) -> str:
    """Return a sentence that names the choice closest to `value`, or "" if none is close."""
    choices_by_text = {str(choice).casefold(): choice for choice in choices}
    matches = get_close_matches(
        str(value).casefold(), choices_by_text, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    return f" Did you mean {choices_by_text[matches[0]]!r}?" if matches else ""
