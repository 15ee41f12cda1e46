"""Memory-bound float64 products of a range of rows of a dense matrix with a few vectors.

A matrix is a flat array, the stride between its contiguous vectors, its column count and whether it
is row-major. The vectors are its rows or its columns, so two loops cover both orders and their
slices. Each is unrolled over four distant vectors, which gives four concurrent memory streams.
"""

import numpy as np

from .bundles import Bundle
from .decorators import leaf
from .gram import CHUNK_ROWS
from .linalg import TILE, Array, Range, add_panel, copy, fill

type DenseMatrix = tuple[Array, int, int, bool]

DENSE_PRODUCTS = Bundle("dense_products", 4, (("f8",), ("f4",)))
DENSE_ROWS = "Tuple(({0}[::1], i8, i8, b1)), UniTuple(i8, 2)"
_COLUMN_MAJOR_TILE_ROWS = 2048  # so that a tile's logits stay in cache across all columns


@leaf
def _dot_vectors(
    X: DenseMatrix, vectors: Range, entries: Range, operand: Array, out: Array
) -> None:
    """out[k, i] += dot(vector i, operand[k]), over `entries` and for each i in `vectors`."""
    (flat, stride, _, _), (first, last), (start, stop) = X, vectors, entries
    quarter = (last - first) // 4
    for i in range(first, first + quarter):
        a = flat[i * stride + start :]
        b, c, d = a[quarter * stride :], a[2 * quarter * stride :], a[3 * quarter * stride :]
        for k in range(len(operand)):
            operand_row = operand[k][start:stop]
            sum_a = sum_b = sum_c = sum_d = 0.0
            for j in range(len(operand_row)):
                sum_a += a[j] * operand_row[j]
                sum_b += b[j] * operand_row[j]
                sum_c += c[j] * operand_row[j]
                sum_d += d[j] * operand_row[j]
            out[k, i] += sum_a
            out[k, i + quarter] += sum_b
            out[k, i + 2 * quarter] += sum_c
            out[k, i + 3 * quarter] += sum_d
    for i in range(first + 4 * quarter, last):
        a = flat[i * stride + start :]
        for k in range(len(operand)):
            operand_row = operand[k][start:stop]
            sum_a = 0.0
            for j in range(len(operand_row)):
                sum_a += a[j] * operand_row[j]
            out[k, i] += sum_a


@leaf
def _add_vectors(
    X: DenseMatrix, vectors: Range, entries: Range, operand: Array, out: Array
) -> None:
    """out[k] += operand[k, i] * vector i, over `entries` and for each i in `vectors`."""
    (flat, stride, _, _), (first, last), (start, stop) = X, vectors, entries
    quarter = (last - first) // 4
    for i in range(first, first + quarter):
        a = flat[i * stride + start :]
        b, c, d = a[quarter * stride :], a[2 * quarter * stride :], a[3 * quarter * stride :]
        for k in range(len(operand)):
            total = out[k][start:stop]
            scale_a, scale_b = operand[k, i], operand[k, i + quarter]
            scale_c, scale_d = operand[k, i + 2 * quarter], operand[k, i + 3 * quarter]
            for j in range(len(total)):
                total[j] += a[j] * scale_a + b[j] * scale_b + c[j] * scale_c + d[j] * scale_d
    for i in range(first + 4 * quarter, last):
        a = flat[i * stride + start :]
        for k in range(len(operand)):
            total, scale_a = out[k][start:stop], operand[k, i]
            for j in range(len(total)):
                total[j] += a[j] * scale_a


@leaf
def add_product(X: DenseMatrix, rows: Range, operand: Array, transposed: bool, out: Array) -> None:
    """Add X[rows] @ operand[k] to out[k, rows], or X[rows].T @ operand[k, rows] to out[k]."""
    _, _, column_count, is_row_major = X
    columns = 0, column_count
    vectors, entries = (rows, columns) if is_row_major else (columns, rows)
    if transposed == is_row_major:
        _add_vectors(X, vectors, entries, operand, out)
    else:
        _dot_vectors(X, vectors, entries, operand, out)


@DENSE_PRODUCTS.add_kernel(f"{DENSE_ROWS}, f8[:, ::1], b1, f8[:, ::1]")
def multiply(X: DenseMatrix, rows: Range, operand: Array, transposed: bool, out: Array) -> None:
    for start in range(rows[0], rows[1], _COLUMN_MAJOR_TILE_ROWS):
        tile = start, min(start + _COLUMN_MAJOR_TILE_ROWS, rows[1])
        add_product(X, tile, operand, transposed, out)


@DENSE_PRODUCTS.add_kernel("{0}[:, :], UniTuple(i8, 2), f8[::1], f8[:, ::1]")
def add_gram(X: Array, rows: Range, scales: Array, out: Array) -> None:
    """Add the lower triangle of Z.T @ Z for Z = scales * [X, 1]. `out` has whole tiles."""
    column_count = X.shape[1]
    chunk = np.empty((len(out), CHUNK_ROWS + 8))
    for index in range(column_count, len(out)):
        fill(chunk[index], 0.0)
    for start in range(rows[0], rows[1], CHUNK_ROWS):
        row_scales = scales[start : min(start + CHUNK_ROWS, rows[1])]
        for j in range(column_count):
            values, target = X[start:, j], chunk[j]
            for i in range(len(row_scales)):
                target[i] = row_scales[i] * values[i]
        copy(row_scales, chunk[column_count])
        for first in range(0, len(out), TILE):
            add_panel(chunk, first, len(row_scales), 1.0, out)
