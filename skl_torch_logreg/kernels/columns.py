"""Operations on the columns of X, for dense and for sparse storage.

Dense columns are the rows of an array of shape (width, row_count). Sparse columns are the arrays
(indptr, indices, values) of a CSC matrix with sorted indices. With an intercept, the last column
holds ones. `positions` are flat indices `class * width + column`, all of one class.
"""

from functools import partial
from typing import Any

import numpy as np

from ..objective.tuning import TUNING
from .decorators import dispatch, inlined
from .linalg import Array, dot

type Columns = Any

by_storage = partial(dispatch, lambda columns: 0 if hasattr(columns, "layout") else 1)


@inlined
def dot_compressed(compressed: Any, line: int, vector: Array) -> float:
    """Two independent sums. Left to itself, the compiler uses slow gather instructions."""
    indptr, indices, values = compressed
    entry, stop, one = np.uint64(indptr[line]), np.uint64(indptr[line + 1]), np.uint64(1)
    even = odd = 0.0
    while entry + one < stop:
        even += values[entry] * vector[indices[entry]]
        odd += values[entry + one] * vector[indices[entry + one]]
        entry += one + one
    return even + odd + (values[entry] * vector[indices[entry]] if entry < stop else 0.0)


@inlined
def _get_tile(positions: Array, index: int, offset: int) -> tuple[int, int, int, int]:
    """Four consecutive columns. Past the end, the last one repeats."""
    last = len(positions) - 1
    return (
        positions[index] - offset,
        positions[min(index + 1, last)] - offset,
        positions[min(index + 2, last)] - offset,
        positions[min(index + 3, last)] - offset,
    )


@inlined
def _get_coefs(params: Array, offset: int, tile: tuple[int, ...]) -> tuple[float, ...]:
    """A repeated column counts once."""
    return (
        params[offset + tile[0]],
        params[offset + tile[1]] if tile[1] > tile[0] else 0.0,
        params[offset + tile[2]] if tile[2] > tile[1] else 0.0,
        params[offset + tile[3]] if tile[3] > tile[2] else 0.0,
    )


def _multiply_dense(columns: Array, positions: Array, k: int, params: Array, out: Array) -> None:
    """Add X @ params to `out`, which holds the logits of class k and perhaps of class k + 1."""
    width = len(columns)
    first, second = out[0], out[len(out) - 1]
    for index in range(0, len(positions), 4):
        tile = _get_tile(positions, index, k * width)
        a, b, c, d = columns[tile[0]], columns[tile[1]], columns[tile[2]], columns[tile[3]]
        u = _get_coefs(params, k * width, tile)
        if len(out) == 1:
            for i in range(len(first)):
                first[i] += u[0] * a[i] + u[1] * b[i] + u[2] * c[i] + u[3] * d[i]
        else:
            v = _get_coefs(params, (k + 1) * width, tile)
            for i in range(len(first)):
                a_i, b_i, c_i, d_i = a[i], b[i], c[i], d[i]
                first[i] += u[0] * a_i + u[1] * b_i + u[2] * c_i + u[3] * d_i
                second[i] += v[0] * a_i + v[1] * b_i + v[2] * c_i + v[3] * d_i


def _multiply_sparse(columns: Any, positions: Array, k: int, params: Array, out: Array) -> None:
    indptr, indices, values = columns
    width = len(indptr) - 1
    for extra in range(len(out)):
        logits = out[extra]
        for index in range(len(positions)):
            column = positions[index] - k * width
            coef = params[positions[index] + extra * width]
            if coef != 0.0:
                for entry in range(indptr[column], indptr[column + 1]):
                    logits[indices[entry]] += coef * values[entry]


def _correlate_dense(columns: Array, positions: Array, k: int, vectors: Array, out: Array) -> None:
    """Write X.T @ vectors to `out`, for class k and perhaps for class k + 1."""
    width = len(columns)
    u, v = vectors[0], vectors[len(vectors) - 1]
    for index in range(0, len(positions), 4):
        tile = _get_tile(positions, index, k * width)
        a, b, c, d = columns[tile[0]], columns[tile[1]], columns[tile[2]], columns[tile[3]]
        au = bu = cu = du = av = bv = cv = dv = 0.0
        if len(vectors) == 1:
            for i in range(len(u)):
                u_i = u[i]
                au, bu, cu, du = au + a[i] * u_i, bu + b[i] * u_i, cu + c[i] * u_i, du + d[i] * u_i
        else:
            for i in range(len(u)):
                a_i, b_i, c_i, d_i, u_i, v_i = a[i], b[i], c[i], d[i], u[i], v[i]
                au, bu, cu, du = au + a_i * u_i, bu + b_i * u_i, cu + c_i * u_i, du + d_i * u_i
                av, bv, cv, dv = av + a_i * v_i, bv + b_i * v_i, cv + c_i * v_i, dv + d_i * v_i
        sums = (au, bu, cu, du, av, bv, cv, dv)
        for entry in range(4 * len(vectors)):
            out[(k + entry // 4) * width + tile[entry % 4]] = sums[entry]


def _correlate_sparse(columns: Any, positions: Array, k: int, vectors: Array, out: Array) -> None:
    indptr, _, _ = columns
    width = len(indptr) - 1
    for extra in range(len(vectors)):
        vector = vectors[extra]
        for index in range(len(positions)):
            position = positions[index]
            out[position + extra * width] = dot_compressed(columns, position - k * width, vector)


def _dot_dense(columns: Array, column: int, vector: Array) -> float:
    return dot(columns[column], vector)


def _add_dense(columns: Array, column: int, factor: float, weights: Array, out: Array) -> None:
    """out += factor * weights * X[:, column]."""
    values = columns[column]
    for i in range(len(values)):
        out[i] += factor * weights[i] * values[i]


def _add_sparse(columns: Any, column: int, factor: float, weights: Array, out: Array) -> None:
    indptr, indices, values = columns
    for entry in range(indptr[column], indptr[column + 1]):
        out[indices[entry]] += factor * weights[indices[entry]] * values[entry]


def _compute_dense_moments(columns: Array, column: int, weights: Array) -> tuple[float, float]:
    """The weighted sums of x and of x**2."""
    values = columns[column]
    first = second = 0.0
    for i in range(len(values)):
        first += weights[i] * values[i]
        second += weights[i] * values[i] * values[i]
    return first, second


def _compute_sparse_moments(columns: Any, column: int, weights: Array) -> tuple[float, float]:
    indptr, indices, values = columns
    first = second = 0.0
    for entry in range(indptr[column], indptr[column + 1]):
        weighted = weights[indices[entry]] * values[entry]
        first += weighted
        second += weighted * values[entry]
    return first, second


def _estimate_dense_cost(columns: Array, column: int) -> float:
    """The time to read a column, in units of a dense entry."""
    return 1.0 * columns.shape[1]


def _estimate_sparse_cost(columns: Any, column: int) -> float:
    indptr, _, _ = columns
    return TUNING.sparse_entry_cost * (indptr[column + 1] - indptr[column] + 4)


multiply_columns = by_storage(_multiply_dense, _multiply_sparse)
correlate_columns = by_storage(_correlate_dense, _correlate_sparse)
dot_column = by_storage(_dot_dense, dot_compressed)
add_weighted_column = by_storage(_add_dense, _add_sparse)
compute_column_moments = by_storage(_compute_dense_moments, _compute_sparse_moments)
estimate_column_cost = by_storage(_estimate_dense_cost, _estimate_sparse_cost)
