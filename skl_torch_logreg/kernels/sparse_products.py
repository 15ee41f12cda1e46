"""Passes over a range of rows of a CSR matrix, which need no stored transpose."""

from itertools import product

import numpy as np

from .bundles import Bundle
from .columns import dot_compressed
from .decorators import leaf
from .gram import CHUNK_ROWS
from .linalg import Array, Range

type CsrArrays = tuple[Array, Array, Array]  # indptr, indices, values

SPARSE_PRODUCTS = Bundle("sparse_products", 2, tuple(product(("f8", "f4"), ("u4", "u8"))))
COMPRESSION = Bundle("compression", 2, (("f8",), ("f4",)))
CSR_ROWS = "Tuple((const({1}[::1]), const({1}[::1]), const({0}[::1]))), UniTuple(i8, 2)"
_DENSE_ROWS = [
    f"{{0}}[{axes}], UniTuple(i8, 2), {{0}}[::1]" for axes in (":, ::1", "::1, :", ":, :")
]


@leaf
def add_product(X: CsrArrays, rows: Range, operand: Array, transposed: bool, out: Array) -> None:
    """As `dense_products.add_product`, for an `operand` with one row."""
    indptr, indices, values = X
    vector, total = operand[0], out[0]
    for i in range(rows[0], rows[1]):
        if transposed:
            weight = vector[i]
            for entry in range(indptr[i], indptr[i + 1]):
                total[indices[entry]] += values[entry] * weight
        else:
            total[i] += dot_compressed(X, i, vector)


multiply = SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, f8[:, ::1], b1, f8[:, ::1]")(add_product)


@SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, f8[:, ::1], f8[:, ::1]")
def multiply_matrix(X: CsrArrays, rows: Range, coef: Array, out: Array) -> None:
    """Unrolled by four entries, to reduce the loads and stores of each row of `out`."""
    indptr, indices, values = X
    for i in range(rows[0], rows[1]):
        out_row, entry, entry_stop = out[i], np.int64(indptr[i]), np.int64(indptr[i + 1])
        out_row[:] = 0
        while entry + 4 <= entry_stop:
            a, b = coef[indices[entry]], coef[indices[entry + 1]]
            c, d = coef[indices[entry + 2]], coef[indices[entry + 3]]
            x_a = values[entry]
            x_b = values[entry + 1]
            x_c = values[entry + 2]
            x_d = values[entry + 3]
            for k in range(len(out_row)):
                out_row[k] += a[k] * x_a + b[k] * x_b + c[k] * x_c + d[k] * x_d
            entry += 4
        for tail_entry in range(entry, entry_stop):
            a, x_a = coef[indices[tail_entry]], values[tail_entry]
            for k in range(len(out_row)):
                out_row[k] += a[k] * x_a


@SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, f8[::1], f8[::1], f8[::1]")
def multiply_gram(X: CsrArrays, rows: Range, row_weights: Array, vector: Array, out: Array) -> None:
    """Z' diag(row_weights) Z @ vector for Z = [X, 1], reading each row from memory once."""
    indptr, indices, values = X
    intercept, intercept_sum = vector[len(out) - 1], 0.0
    for i in range(rows[0], rows[1]):
        weighted_logit = (intercept + dot_compressed(X, i, vector)) * row_weights[i]
        intercept_sum += weighted_logit
        for entry in range(indptr[i], indptr[i + 1]):
            out[indices[entry]] += values[entry] * weighted_logit
    out[len(out) - 1] += intercept_sum


@SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, f8[::1], f8[:, ::1]")
def add_moments(X: CsrArrays, rows: Range, row_weights: Array, out: Array) -> None:
    indptr, indices, values = X
    for i in range(rows[0], rows[1]):
        weight = row_weights[i]
        for entry in range(indptr[i], indptr[i + 1]):
            column, weighted = indices[entry], values[entry] * weight
            out[column, 0] += weighted
            out[column, 1] += weighted * values[entry]


@SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, f8[::1], f8[:, ::1]")
def add_half_gram(X: CsrArrays, rows: Range, row_weights: Array, out: Array) -> None:
    """Visits each pair of a row's entries once. The Gram matrix is out + out.T."""
    indptr, indices, values = X
    intercept_row = out[len(out) - 1]
    for i in range(rows[0], rows[1]):
        intercept_row[len(out) - 1] += 0.5 * row_weights[i]
        for entry in range(indptr[i], indptr[i + 1]):
            out_row, weighted = out[indices[entry]], values[entry] * row_weights[i]
            intercept_row[indices[entry]] += weighted
            out_row[indices[entry]] += 0.5 * weighted * values[entry]
            for other_entry in range(indptr[i], entry):
                out_row[indices[other_entry]] += weighted * values[other_entry]


@COMPRESSION.add_kernel(*(f"{rows}, i8[::1]" for rows in _DENSE_ROWS))
def count_nonzero(X: Array, rows: Range, center: Array, counts: Array) -> None:
    """Count each row's entries that differ from `center`, traversing X in memory order."""
    if X.strides[0] < X.strides[1]:
        for j in range(len(center)):
            column, range_counts = X[rows[0] : rows[1], j], counts[rows[0] : rows[1]]
            for i in range(len(range_counts)):
                range_counts[i] += column[i] != center[j]
        return
    for i in range(rows[0], rows[1]):
        count = 0
        for j in range(len(center)):
            count += X[i, j] != center[j]
        counts[i] = count


@COMPRESSION.add_kernel(*(f"{rows}, Tuple((i4[::1], i4[::1], {{0}}[::1]))" for rows in _DENSE_ROWS))
def copy_nonzero(X: Array, rows: Range, center: Array, out: CsrArrays) -> None:
    """Column-major rows are first gathered a tile at a time, so that memory is read in order."""
    indptr, indices, values = out
    is_column_major = X.strides[0] < X.strides[1]
    padded_length = min(CHUNK_ROWS, rows[1] - rows[0]) + 8 if is_column_major else 0
    tile = np.empty((len(center), padded_length), X.dtype)
    for tile_start in range(rows[0], rows[1], CHUNK_ROWS):
        tile_stop = min(tile_start + CHUNK_ROWS, rows[1])
        if is_column_major:
            for j in range(len(center)):
                column, tile_row = X[tile_start:tile_stop, j], tile[j]
                for i in range(len(column)):
                    tile_row[i] = column[i]
        for i in range(tile_start, tile_stop):
            row = tile[:, i - tile_start] if is_column_major else X[i]
            entry, entry_stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
            for j in range(len(center)):
                if entry == entry_stop:
                    break
                indices[entry], values[entry] = j, row[j] - center[j]  # branchless store
                entry += np.uint64(row[j] != center[j])
