"""Reading a label for each row, such as its cluster or its stratum."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..lazy_imports import to_host


@dataclass
class Grouping:
    """A partition of the rows."""

    codes: NDArray[Any]  # each row's index in `labels`
    labels: NDArray[Any]  # sorted

    @classmethod
    def read(cls, raw_labels: Any, parameter: str, row_count: int) -> Self:
        values = np.asarray(to_host(raw_labels))
        if values.shape != (row_count,):
            raise ValueError(
                f"{parameter} needs one label for each of the {row_count} rows, but has shape "
                f"{values.shape}."
            )
        try:
            labels, codes = _find_unique(values)
            has_missing = (labels != labels).any() or labels[0] is None
            has_missing |= labels.dtype.kind == "f" and np.isinf(labels).any()
        except TypeError as error:
            if "unhashable" in str(error):
                message = "Each label in this argument must be a string, a number or a date"
                raise TypeError(f"{parameter}: {error}. {message}.") from None
            has_missing = True
        if has_missing:
            raise ValueError(
                f"{parameter} has missing values (NaN), infinity, or labels of mixed types."
            )
        return cls(codes, labels)

    def intersect(self, other: Self) -> Self:
        pairs, codes = np.unique(self.codes * len(other.labels) + other.codes, return_inverse=True)
        return type(self)(codes, pairs)


def _find_unique(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """As `np.unique` with its inverse. Objects and small integers need no sort of all the rows."""
    if values.dtype == object:
        ranks = {label: rank for rank, label in enumerate(sorted(set(values)))}
        return np.fromiter(ranks, object), np.fromiter(map(ranks.get, values), np.intp)
    if values.dtype.kind == "i" and values.min() >= 0 and values.max() < 8 * len(values):
        is_used = np.bincount(values) > 0
        return np.flatnonzero(is_used), (is_used.cumsum() - 1)[values]
    return np.unique(values, return_inverse=True)
