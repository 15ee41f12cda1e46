"""Runs the compiled passes over a large dense or CSR matrix on several threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..kernels import binary_gradient, dense_products, sparse_products
from ..kernels.bundles import Bundle
from ..kernels.gram import CHUNK_ROWS
from ..kernels.linalg import TILE, Array
from ..objective.losses import BinaryLoss
from .design import Design
from .threads import MIN_ENTRIES_PER_THREAD, map_ranges

_TILE_BYTES = 2**18  # of X, which stay in a core's own cache between the two products
_SAVED_SECONDS_PER_ENTRY = 4e-10  # in a pass over a dense X


def request_kernels(bundle: Bundle, entry_count: int, values: Any, indices: Any = None) -> bool:
    """Whether `bundle` is ready for the dtypes of `values` and of any sparse `indices`."""
    index_types = () if indices is None else (f"u{indices.itemsize}",)
    saved_seconds = _SAVED_SECONDS_PER_ENTRY * entry_count
    return bundle.request_or_record(saved_seconds, f"f{values.dtype.itemsize}", *index_types)


def _run_over_rows(
    kernel: Callable[..., None], X: Any, row_count: int, work: int, *arguments: Any
) -> None:
    map_ranges(lambda start, stop: kernel(X, start, stop, *arguments), row_count, work)


def _sum_over_rows(
    add_rows: Callable[[int, int, Array], Any], row_count: int, work: int, shape: tuple[int, ...]
) -> Tensor:
    """Call `add_rows(start, stop, out)` with an accumulator for each thread, and sum those."""

    def sum_rows(start: int, stop: int) -> Array:
        out = np.zeros(shape)
        add_rows(start, stop, out)
        return out

    # Each thread needs enough work to amortise zeroing and summing its accumulator.
    work //= max(1, 2 * math.prod(shape) // MIN_ENTRIES_PER_THREAD)
    partial_sums = map_ranges(sum_rows, row_count, work)
    return torch.from_numpy(sum(partial_sums[1:], partial_sums[0]))


def evaluate_binary(design: Design, loss: BinaryLoss, params: Tensor) -> tuple[Tensor, ...]:
    """The logits, the summed loss and its gradient. `params` may lack an intercept."""
    X, statistics, width = design.get_kernel_matrix(), design.statistics, design.shape[1] + 1
    tile_size = max(_TILE_BYTES * statistics.row_count // (statistics.byte_count + 1), 32)
    if not (statistics.is_sparse or X[3]):  # a column-major tile needs long contiguous runs
        tile_size = max(tile_size, CHUNK_ROWS)
    padded_params = np.zeros((1, width))
    padded_params[0, : len(params)] = params.numpy()
    weights = np.empty(0) if loss.weights is None else loss.weights.contiguous().numpy()
    targets = loss.signs.numpy().ravel(), weights
    per_row = np.empty((2, statistics.row_count))
    evaluate_rows = (
        binary_gradient.evaluate_sparse if statistics.is_sparse else binary_gradient.evaluate_dense
    )

    def add_rows(start: int, stop: int, out: Array) -> None:
        gradient = out[None, :width]
        out[width] = evaluate_rows(
            X, start, stop, tile_size, padded_params, targets, per_row, gradient
        )

    sums = _sum_over_rows(add_rows, statistics.row_count, 2 * statistics.stored_count, (width + 1,))
    return torch.from_numpy(per_row[0, :, None].copy()), sums[width], sums[: len(params)]


def multiply_dense(design: Design, coef: Tensor) -> Tensor:
    """The result is column-major."""
    (row_count, column_count), operand = design.shape, coef.T.contiguous().numpy()
    out = np.zeros((len(operand), row_count))
    X, work = design.get_kernel_matrix(), out.size * column_count
    _run_over_rows(dense_products.multiply, X, row_count, work, operand, out, False)
    return torch.from_numpy(out).T


def multiply_dense_transposed(design: Design, per_row: Tensor) -> Tensor:
    X, operand = design.get_kernel_matrix(), per_row.T.contiguous().numpy()
    return _sum_over_rows(
        lambda start, stop, out: dense_products.multiply(X, start, stop, operand, out, True),
        len(per_row),
        operand.size * design.shape[1],
        (len(operand), design.shape[1]),
    ).T


def compute_dense_gram(X: Tensor, weights: Tensor) -> Tensor:
    """Z' diag(weights) Z for Z = [X, 1]."""
    values, scales, width = X.numpy(), weights.double().sqrt().numpy().ravel(), X.shape[1] + 1
    lower = _sum_over_rows(
        lambda start, stop, out: dense_products.add_gram(values, start, stop, scales, out),
        len(X),
        X.numel() * width,
        (math.ceil(width / TILE) * TILE,) * 2,
    )[:width, :width]
    return lower.tril() + lower.tril(-1).T


def get_csr_arrays(X: csr_array) -> sparse_products.CsrArrays:
    # Unsigned indices avoid numba's negative-index check.
    unsigned = f"u{X.indices.itemsize}"
    return X.indptr.view(unsigned), X.indices.view(unsigned), X.data


def multiply_sparse(X: csr_array, coef: Tensor) -> Tensor:
    row_count, output_count = X.shape[0], coef.shape[1]
    operand, out = coef.contiguous().numpy(), np.empty((row_count, output_count))
    kernel, arguments = sparse_products.multiply_matrix, (operand, out)
    if output_count == 1:
        kernel, arguments = sparse_products.multiply_vector, (operand.ravel(), out.ravel())
    _run_over_rows(kernel, get_csr_arrays(X), row_count, X.nnz * output_count, *arguments)
    return torch.from_numpy(out)


def _sum_sparse_rows(
    kernel: Callable[..., None],
    X: csr_array,
    row_weights: Tensor,
    shape: tuple[int, ...],
    work: int,
    *arguments: Array,
) -> Tensor:
    arrays, per_row = get_csr_arrays(X), row_weights.reshape(-1).contiguous().numpy()
    return _sum_over_rows(
        lambda start, stop, out: kernel(arrays, start, stop, per_row, out, *arguments),
        X.shape[0],
        work,
        shape,
    )


def multiply_sparse_transposed(X: csr_array, per_row: Tensor) -> Tensor:
    kernel = sparse_products.multiply_transposed
    return _sum_sparse_rows(kernel, X, per_row, (X.shape[1],), X.nnz)[:, None]


def multiply_gram(X: csr_array, weights: Tensor, vector: Tensor) -> Tensor:
    kernel, operand = sparse_products.multiply_gram, vector.contiguous().numpy()
    return _sum_sparse_rows(kernel, X, weights, operand.shape, 2 * X.nnz, operand)


def compute_moments(X: csr_array, weights: Tensor) -> tuple[Tensor, Tensor]:
    moments = _sum_sparse_rows(sparse_products.add_moments, X, weights, (X.shape[1], 2), X.nnz)
    return moments[:, :1].contiguous(), moments[:, 1:].contiguous()


def compute_gram(X: csr_array, weights: Tensor) -> Tensor:
    shape, work = (X.shape[1] + 1,) * 2, X.nnz**2 // X.shape[0]
    half_gram = _sum_sparse_rows(sparse_products.add_half_gram, X, weights, shape, work)
    return half_gram + half_gram.T


def convert_dense_to_csr(X: Tensor, center: Tensor, max_entries: float) -> csr_array | None:
    """X - center as CSR, or None if it has more than `max_entries` nonzeros."""
    values, counts = X.numpy(), np.zeros(len(X) + 1, np.int64)
    common = values, len(X), X.numel(), center.contiguous().numpy()
    _run_over_rows(sparse_products.count_nonzero, *common, counts[1:])
    if counts.sum() > max_entries:
        return None
    indptr = counts.cumsum(dtype=np.int32)
    arrays = indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], values.dtype)
    _run_over_rows(sparse_products.copy_nonzero, *common, arrays)
    return csr_array(arrays[::-1], values.shape)
