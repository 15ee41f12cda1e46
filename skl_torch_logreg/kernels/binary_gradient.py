"""The binary loss and its gradient over a range of rows, which reads X from memory once."""

from typing import Any

import numpy as np

from ..objective.formulas import compute_binary_loss
from . import dense_products, sparse_products
from . import scalar_math as xp
from .decorators import dispatch
from .dense_products import DENSE_PRODUCTS, DENSE_ROWS
from .linalg import Array, Range, fill
from .sparse_products import CSR_ROWS, SPARSE_PRODUCTS

_OPERANDS = "i8, f8[:, ::1], UniTuple(f8[::1], 2), f8[:, ::1], f8[:, ::1]"
_add_product = dispatch(
    lambda X: 0 if len(X) == 4 else 1, dense_products.add_product, sparse_products.add_product
)


def _evaluate_rows(
    X: Any, rows: Range, tile_size: int, params: Array, targets: Any, per_row: Array, out: Array
) -> None:
    """Add the gradient and then the loss to `out`. Write the logits and residuals to `per_row`.

    `params` has shape (1, column_count + 1), and `out` has one more column. `targets` holds each
    row's sign, and the sample weights, which are empty if they are all one.
    """
    (signs, weights), last = targets, params.shape[1] - 1
    loss = residual_sum = 0.0
    for start in range(rows[0], rows[1], tile_size):
        stop = min(start + tile_size, rows[1])
        logits, residuals = per_row[0][start:stop], per_row[1][start:stop]
        fill(logits, params[0, last])
        _add_product(X, (start, stop), params, np.bool_(False), per_row[:1])
        tile_signs, problem_weights = signs[start:stop], weights[start:stop]
        for i in range(len(logits)):
            weight = problem_weights[i] if len(weights) else 1.0
            row_loss, error_probability = compute_binary_loss(xp, tile_signs[i] * logits[i])
            residuals[i] = residual = weight * tile_signs[i] * error_probability
            loss += weight * row_loss
            residual_sum += residual
        _add_product(X, (start, stop), per_row[1:], np.bool_(True), out)
    out[0, last] += residual_sum
    out[0, last + 1] += loss


evaluate_dense = DENSE_PRODUCTS.add_kernel(f"{DENSE_ROWS}, {_OPERANDS}")(_evaluate_rows)
evaluate_sparse = SPARSE_PRODUCTS.add_kernel(f"{CSR_ROWS}, {_OPERANDS}")(_evaluate_rows)
