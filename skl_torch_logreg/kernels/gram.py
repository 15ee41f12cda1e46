"""Weighted Gram matrices of a subset of the columns, stored as `columns` describes."""

from typing import Any

import numpy as np

from ..objective.tuning import TUNING
from .columns import by_storage
from .linalg import TILE, Array, add_panel, fill

CHUNK_ROWS = 256  # of a column-major tile that stays in cache


def _add_dense(columns: Array, positions: Array, scales: Array, factor: float, out: Array) -> None:
    """Add the lower triangle of factor * Z.T @ Z, where Z has the columns scales[k] * X[:, j]."""
    chunk = np.empty((len(out), CHUNK_ROWS + 8))  # padded against cache conflicts
    for index in range(len(positions), len(out)):
        fill(chunk[index], 0.0)
    for start in range(0, scales.shape[1], CHUNK_ROWS):
        length = min(CHUNK_ROWS, scales.shape[1] - start)
        for index in range(len(positions)):
            k = positions[index] // len(columns)
            values = columns[positions[index] - k * len(columns)][start:]
            row_scales, target = scales[k][start:], chunk[index]
            for i in range(length):
                target[i] = row_scales[i] * values[i]
        for first in range(0, len(out), TILE):
            add_panel(chunk, first, length, factor, out)


def _add_sparse(columns: Any, positions: Array, scales: Array, factor: float, out: Array) -> None:
    """Z is transposed one column at a time, and each entry meets the earlier ones of its row."""
    indptr, indices, values = columns
    width, row_count = len(indptr) - 1, scales.shape[1]
    starts, stops = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    for row in range(row_count):
        stops[row] = 0
    for index in range(len(positions)):
        column = positions[index] % width
        for entry in range(indptr[column], indptr[column + 1]):
            stops[indices[entry]] += 1
    entry_count = 0
    for row in range(row_count):
        starts[row] = entry_count
        entry_count += stops[row]
        stops[row] = starts[row]
    row_indices, row_values = np.empty(entry_count, np.uint32), np.empty(entry_count)
    for index in range(len(positions)):
        column, row_scales = positions[index] % width, scales[positions[index] // width]
        target = out[index]
        for entry in range(indptr[column], indptr[column + 1]):
            row = indices[entry]
            value = row_scales[row] * values[entry]
            row_indices[stops[row]] = index
            row_values[stops[row]] = value
            stops[row] += 1
            value *= factor
            for other in range(np.uint64(starts[row]), np.uint64(stops[row])):
                target[row_indices[other]] += value * row_values[other]


def _estimate_dense_cost(columns: Array, read_cost: float, row_count: int) -> float:
    """`read_cost` is the sum of `estimate_column_cost` over the columns."""
    return read_cost * (1 + read_cost / row_count / 2 / TUNING.gram_speedup)


def _estimate_sparse_cost(columns: Any, read_cost: float, row_count: int) -> float:
    return read_cost * (5 + read_cost / row_count / 2 / TUNING.sparse_entry_cost)


add_gram = by_storage(_add_dense, _add_sparse)
estimate_gram_cost = by_storage(_estimate_dense_cost, _estimate_sparse_cost)
