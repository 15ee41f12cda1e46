"""Runs the compiled passes over a large dense or CSR matrix on several threads."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from ..kernels import dense_products, sparse_products
from ..kernels.binary_gradient import evaluate_dense, evaluate_sparse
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


def _run_over_rows(kernel: Any, X: Any, row_count: int, work: int, *arguments: Any) -> None:
    map_ranges(lambda *rows: kernel(X, rows, *arguments), row_count, work)


def _sum_over_rows(
    kernel: Any, X: Any, row_count: int, work: int, shape: tuple[int, ...], *arguments: Any
) -> Tensor:
    """Call `kernel(X, rows, *arguments, out)` with an `out` for each thread, and sum those."""

    def sum_rows(*rows: int) -> Array:
        out = np.zeros(shape)
        kernel(X, rows, *arguments, out)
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
    kernel = evaluate_sparse if statistics.is_sparse else evaluate_dense
    arguments = tile_size, padded_params, targets, per_row
    work = 2 * statistics.stored_count
    (sums,) = _sum_over_rows(kernel, X, statistics.row_count, work, (1, width + 1), *arguments)
    return torch.from_numpy(per_row[0, :, None].copy()), sums[width], sums[: len(params)]


def multiply_dense(design: Design, coef: Tensor) -> Tensor:
    """The result is column-major."""
    (row_count, column_count), operand = design.shape, coef.T.contiguous().numpy()
    out = np.zeros((len(operand), row_count))
    X, work = design.get_kernel_matrix(), out.size * column_count
    _run_over_rows(dense_products.multiply, X, row_count, work, operand, False, out)
    return torch.from_numpy(out).T


def multiply_dense_transposed(design: Design, per_row: Tensor) -> Tensor:
    X, operand = design.get_kernel_matrix(), per_row.T.contiguous().numpy()
    shape = len(operand), design.shape[1]
    work = operand.size * design.shape[1]
    return _sum_over_rows(dense_products.multiply, X, len(per_row), work, shape, operand, True).T


def compute_dense_gram(X: Tensor, weights: Tensor) -> Tensor:
    """Z' diag(weights) Z for Z = [X, 1]."""
    values, scales, width = X.numpy(), weights.double().sqrt().numpy().ravel(), X.shape[1] + 1
    shape = (math.ceil(width / TILE) * TILE,) * 2
    work = X.numel() * width
    padded = _sum_over_rows(dense_products.add_gram, values, len(X), work, shape, scales)
    lower = padded[:width, :width]
    return lower.tril() + lower.tril(-1).T


def get_csr_arrays(X: csr_array) -> sparse_products.CsrArrays:
    # Unsigned indices avoid numba's negative-index check.
    unsigned = f"u{X.indices.itemsize}"
    return X.indptr.view(unsigned), X.indices.view(unsigned), X.data


def multiply_sparse(X: csr_array, coef: Tensor) -> Tensor:
    row_count, output_count = X.shape[0], coef.shape[1]
    operand = coef.contiguous().numpy()
    common = get_csr_arrays(X), row_count, X.nnz * output_count
    if output_count == 1:
        out = np.zeros((row_count, 1))
        _run_over_rows(sparse_products.multiply, *common, operand.T, False, out.T)
    else:
        out = np.empty((row_count, output_count))
        _run_over_rows(sparse_products.multiply_matrix, *common, operand, out)
    return torch.from_numpy(out)


def _sum_sparse_rows(
    kernel: Any, X: csr_array, work: int, shape: tuple[int, ...], *vectors: Tensor
) -> Tensor:
    arrays = (vector.reshape(-1).contiguous().numpy() for vector in vectors)
    return _sum_over_rows(kernel, get_csr_arrays(X), X.shape[0], work, shape, *arrays)


def multiply_sparse_transposed(X: csr_array, per_row: Tensor) -> Tensor:
    operand = per_row.reshape(1, -1).contiguous().numpy()
    common = get_csr_arrays(X), X.shape[0], X.nnz, (1, X.shape[1])
    return _sum_over_rows(sparse_products.multiply, *common, operand, True)[0, :, None]


def multiply_gram(X: csr_array, weights: Tensor, vector: Tensor) -> Tensor:
    kernel = sparse_products.multiply_gram
    return _sum_sparse_rows(kernel, X, 2 * X.nnz, vector.shape, weights, vector)


def compute_moments(X: csr_array, weights: Tensor) -> tuple[Tensor, Tensor]:
    moments = _sum_sparse_rows(sparse_products.add_moments, X, X.nnz, (X.shape[1], 2), weights)
    return moments[:, :1].contiguous(), moments[:, 1:].contiguous()


def compute_gram(X: csr_array, weights: Tensor) -> Tensor:
    shape, work = (X.shape[1] + 1,) * 2, X.nnz**2 // X.shape[0]
    half_gram = _sum_sparse_rows(sparse_products.add_half_gram, X, work, shape, weights)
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
