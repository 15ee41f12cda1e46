"""The columns and categorical dtypes of pandas, polars and pyarrow data, without importing them."""

from typing import Any, NamedTuple


class CategoricalType(NamedTuple):
    levels: list[Any]
    is_ordered: bool


def get_column_names(X: Any) -> list[Any] | None:
    """The column labels of a data frame, or None for any other X."""
    if not hasattr(X, "columns"):
        return None
    names = X.column_names if _is_pyarrow(X) else X.columns
    return names.tolist() if hasattr(names, "tolist") else list(names)  # pandas iterates slowly


def get_arrow_array(column: Any) -> Any:
    """The pyarrow array of a pyarrow column or of a pandas `ArrowDtype`, and otherwise None."""
    if _is_pyarrow(column):
        return column
    array = getattr(column, "array", column)
    return array.__arrow_array__() if type(array).__name__ == "ArrowExtensionArray" else None


def get_categorical_type(values: Any) -> CategoricalType | None:
    """The levels that the dtype of a column, or of a frame's first column, declares.

    An unordered Arrow dictionary lists its levels in order of appearance, so they are sorted.
    """
    if getattr(values, "ndim", 2) == 2 and (names := get_column_names(values)):
        values = values[names[0]]
    if (array := get_arrow_array(values)) is not None and hasattr(array.type, "ordered"):
        array = array.combine_chunks() if hasattr(array, "chunks") else array
        levels = array.dictionary.drop_null().to_pylist()
        return CategoricalType(levels if array.type.ordered else sorted(levels), array.type.ordered)
    dtype: Any = getattr(values, "dtype", None)
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return None
    return CategoricalType(list(dtype.categories), getattr(dtype, "ordered", True))


def select_levels(y: Any, labels: list[Any]) -> list[Any]:
    """The levels of a categorical y that are in `labels`, in its order. Any other y has none."""
    levels = y_type.levels if (y_type := get_categorical_type(y)) else []
    return [level for level in levels if level in labels]


def _is_pyarrow(value: Any) -> bool:
    return type(value).__module__.startswith("pyarrow.")
