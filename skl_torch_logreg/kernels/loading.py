"""From a kernel's arguments to one problem's columns, labels and weights.

A nonzero entry of `centers` marks a column that may be centred. On return, `centers` holds what
was subtracted from each column.
"""

from typing import Any

import numpy as np

from .decorators import subroutine
from .linalg import Array, copy, fill

_ROW_ALIGNMENT = 8  # so that loops over the rows have no scalar remainder
_TRANSPOSE_TILE = 64


@subroutine
def load_dense(
    X: Any, index: int, labels: Array, weights: Array, centers: Array, has_intercept: bool
) -> tuple[Array, Array, Array]:
    """Copy the rows that have weight to columns, and centre those that allow it exactly.

    By Sterbenz's lemma, x - center is exact if it is at most half of abs(center).
    """
    flat, problem_stride, row_stride, column_stride = X
    offsets, count = np.empty(len(labels), np.int64), 0
    problem_labels = np.empty(len(labels) + _ROW_ALIGNMENT, np.int64)
    problem_weights = np.empty(len(problem_labels))
    for i in range(len(labels)):
        offsets[count] = index * problem_stride + i * row_stride
        problem_labels[count] = labels[i]
        problem_weights[count] = weights[i]
        count += 1 if weights[i] > 0.0 else 0
    padded_count = (count + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    for i in range(count, padded_count):
        problem_labels[i] = 0
        problem_weights[i] = 0.0
    columns = np.empty((len(centers), padded_count))
    feature_count = len(centers) - (1 if has_intercept else 0)
    for start in range(0, count, _TRANSPOSE_TILE):
        tile = offsets[start : min(start + _TRANSPOSE_TILE, count)]
        for j in range(feature_count):
            source, target = flat[j * column_stride :], columns[j][start:]
            for i in range(len(tile)):
                target[i] = source[np.uint64(tile[i])]
    for j in range(len(centers)):
        values = columns[j][:count]
        fill(columns[j][count:], 0.0)
        if j == feature_count:
            fill(values, 1.0)
        elif centers[j] != 0.0:
            centers[j] = values[0]
            for i in range(count):
                if not abs(values[i] - values[0]) < 0.5 * abs(values[0]):
                    centers[j] = 0.0
                    break
            if centers[j] != 0.0:
                for i in range(count):
                    values[i] -= centers[j]
    return columns, problem_labels[:padded_count], problem_weights[:padded_count]


@subroutine
def load_sparse(
    X: Any, index: int, labels: Array, weights: Array, centers: Array, has_intercept: bool
) -> tuple[Any, Array, Array]:
    """All the problems read the same arrays, from which the offsets are already subtracted."""
    columns, offsets = X
    copy(offsets, centers)
    return columns, labels, weights
