"""The binary loss and its gradient over a range of rows, which reads X from memory once."""

from typing import Any

import numpy as np

from ..objective.formulas import compute_binary_loss
from . import scalar_math as xp
from .columns import dot_compressed
from .decorators import dispatch
from .dense_products import DENSE_MATRIX, DENSE_PRODUCTS, DenseMatrix, Range, add_product
from .linalg import Array, fill
from .sparse_products import CSR_ROWS, SPARSE_PRODUCTS, CsrArrays

_OPERANDS = "i8, f8[:, ::1], UniTuple(f8[::1], 2), f8[:, ::1], f8[:, ::1]"


def _add_dense(X: DenseMatrix, rows: Range, operand: Array, out: Array, transposed: bool) -> None:
    add_product(X, rows, operand, out, transposed)


def _add_sparse(X: CsrArrays, rows: Range, operand: Array, out: Array, transposed: bool) -> None:
    (indptr, indices, values), vector, total = X, operand[0], out[0]
    for i in range(rows[0], rows[1]):
        if transposed:
            weight = vector[i]
            for entry in range(indptr[i], indptr[i + 1]):
                total[indices[entry]] += values[entry] * weight
        else:
            total[i] += dot_compressed(X, i, vector)


_add_product = dispatch(lambda X: 0 if len(X) == 4 else 1, _add_dense, _add_sparse)


def _evaluate_rows(
    X: Any,
    row_start: int,
    row_stop: int,
    tile_size: int,
    params: Array,
    targets: tuple[Array, Array],
    per_row: Array,
    gradient: Array,
) -> float:
    """Return the loss, add to `gradient`, and write the logits and residuals to `per_row`.

    `params` and `gradient` have shape (1, column_count + 1). `targets` holds each row's sign, and
    the sample weights, which are empty if they are all one.
    """
    (signs, weights), last = targets, params.shape[1] - 1
    loss = residual_sum = 0.0
    for start in range(row_start, row_stop, tile_size):
        stop = min(start + tile_size, row_stop)
        logits, residuals = per_row[0][start:stop], per_row[1][start:stop]
        fill(logits, params[0, last])
        _add_product(X, (start, stop), params, per_row[:1], np.bool_(False))
        tile_signs, problem_weights = signs[start:stop], weights[start:stop]
        for i in range(len(logits)):
            weight = problem_weights[i] if len(weights) else 1.0
            row_loss, error_probability = compute_binary_loss(xp, tile_signs[i] * logits[i])
            residuals[i] = residual = weight * tile_signs[i] * error_probability
            loss += weight * row_loss
            residual_sum += residual
        _add_product(X, (start, stop), per_row[1:], gradient, np.bool_(True))
    gradient[0, last] += residual_sum
    return loss


evaluate_dense = DENSE_PRODUCTS.add_kernel(f"{DENSE_MATRIX}, i8, i8, {_OPERANDS}")(_evaluate_rows)
evaluate_sparse = SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, {_OPERANDS}")(_evaluate_rows)
