"""Sparse feature matrices."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..kernels.sparse_products import SPARSE_PRODUCTS
from ..lazy_imports import to_host
from . import compiled
from .design import Design, MatrixStatistics
from .hardware import get_throughput
from .tensors import as_tensor

with warnings.catch_warnings():
    # Trigger torch's one-time CSR beta warning at import, where suppressing it is thread-safe.
    warnings.simplefilter("ignore", UserWarning)
    torch.zeros((1, 1), device="cpu").to_sparse_csr()


def center_columns(X: csr_array, origins: dict[int, float]) -> csr_array:
    """Subtract `origins` from their columns, at a cost independent of the number of columns."""
    if not origins:
        return X
    if not X.has_canonical_format:  # SciPy would allocate a dense row
        X = X.copy()
        X.sum_duplicates()
    row_count = X.shape[0]
    columns, values = zip(*sorted(origins.items()), strict=True)
    indices = np.tile(np.array(columns, X.indices.dtype), row_count)
    indptr = np.arange(row_count + 1, dtype=X.indptr.dtype) * len(columns)
    return X - csr_array((np.tile(values, row_count), indices, indptr), X.shape)


def subtract_center(X: csr_array, center: NDArray[Any]) -> csr_array:
    """`center_columns`, for a vector with an entry for every column."""
    return center_columns(X, {column: center[column] for column in np.flatnonzero(center).tolist()})


@dataclass
class SparseDesign(Design):
    """A CSR matrix. SciPy slices it and torch multiplies it."""

    matrix: csr_array
    device: torch.device
    uses_kernels: bool = False
    _tensors: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.shape = self.matrix.shape

    @property
    def statistics(self) -> MatrixStatistics:
        byte_count = self.matrix.data.nbytes + self.matrix.indices.nbytes
        return MatrixStatistics(
            self.shape[0], self.matrix.nnz, byte_count, True, throughput=get_throughput(self.device)
        )

    def select_rows(self, index: slice | Tensor) -> Self:
        if not isinstance(index, slice) or index.step is not None:
            return replace(self, matrix=self.matrix[to_host(index)])
        # SciPy would copy consecutive rows, both when slicing and when given views.
        row_start, row_stop, _ = index.indices(self.shape[0])
        source = self.matrix
        view = csr_array((row_stop - row_start, self.shape[1]), dtype=source.dtype)
        entries = slice(source.indptr[row_start], source.indptr[row_stop])
        view.data, view.indices = source.data[entries], source.indices[entries]
        view.indptr = source.indptr[row_start : row_stop + 1] - entries.start
        return replace(self, matrix=view)

    def select_columns(self, index: slice | Tensor) -> Self:
        return replace(self, matrix=self.matrix[:, to_host(index)])

    def replace_columns(self, index: Tensor, columns: Tensor) -> Self:
        column_order = np.arange(self.shape[1])
        column_order[to_host(index)] = self.shape[1] + np.arange(len(index))
        stacked = hstack((self.matrix, csr_array(columns.numpy(force=True))), format="csr")
        return replace(self, matrix=stacked[:, column_order])

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        return self._get_csr_tensor(dtype).to_dense()

    def compute_abs_power(self, exponent: int, dtype: torch.dtype) -> Self:
        return self._with_values(abs(self.matrix.data.astype(float, copy=False)) ** exponent)

    def standardize(self, mean: Tensor, scale: Tensor, dtype: torch.dtype) -> Self:
        centered = replace(self, matrix=subtract_center(self.matrix, to_host(mean)))
        return centered._with_values(centered.matrix.data * to_host(scale)[centered.matrix.indices])

    def _with_values(self, values: Any) -> Self:
        pattern = self.matrix.indices, self.matrix.indptr
        return replace(self, matrix=csr_array((values, *pattern), self.shape))

    def request_kernels(self) -> bool:
        return self.uses_kernels and self._request_products(2 * self.matrix.nnz)

    def _request_products(self, work: int) -> bool:
        return compiled.request_kernels(
            SPARSE_PRODUCTS, work, self.matrix.data, self.matrix.indices
        )

    def get_kernel_matrix(self) -> Any:
        return compiled.get_csr_arrays(self.matrix)

    def multiply(self, coef: Tensor) -> Tensor:
        if coef.dtype == torch.float64 and self.request_kernels():
            return compiled.multiply_sparse(self.matrix, coef)
        if self.uses_kernels and coef.dtype == torch.float32:
            # A weighted embedding_bag computes the same product, and is better optimised.
            X = self._get_csr_tensor(coef.dtype)
            return embedding_bag(
                X.col_indices(),
                coef.contiguous(),
                X.crow_indices(),
                mode="sum",
                per_sample_weights=X.values(),
                include_last_offset=True,
            )
        return self._get_csr_tensor(coef.dtype) @ coef.contiguous()

    def multiply_gram(self, weights: Tensor, vector: Tensor) -> Tensor:
        if self._uses_kernel(weights):
            return compiled.multiply_gram(self.matrix, weights, vector)
        return super().multiply_gram(weights, vector)

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        if self._uses_kernel(per_row):
            return compiled.multiply_sparse_transposed(self.matrix, per_row)
        return self.transposed.multiply(per_row)

    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        if self._uses_kernel(weights):
            return self.compute_moments(weights)[1]
        return self._transposed_squares.multiply(weights)

    def compute_moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self._uses_kernel(weights):
            return compiled.compute_moments(self.matrix, weights)
        return super().compute_moments(weights)

    def compute_grams(self, weights: Tensor) -> Tensor:
        row_count, column_count = self.shape
        # Dense blocks cost n * d ** 2 regardless of nnz, but are faster at high density.
        if self.device.type == "cpu":
            is_kernel_faster = self.matrix.nnz <= (0.2 * column_count + 20) * row_count
        else:
            dense_time, sparse_time = self.statistics.estimate_gram_row_times(column_count)
            is_kernel_faster = sparse_time < dense_time
        work = row_count * column_count * column_count
        is_large = self.uses_kernels or work > 1e8
        if not (is_kernel_faster and is_large and self._request_products(work // 10)):
            return super().compute_grams(weights)
        grams = [compiled.compute_gram(self.matrix, column) for column in weights.double().cpu().T]
        return torch.stack(grams).to(self.device)

    def _uses_kernel(self, operand: Tensor) -> bool:
        return operand.shape[1] == 1 and operand.dtype == torch.float64 and self.request_kernels()

    @cached_property
    def transposed(self) -> Self:
        # Multiplying by a CSR tensor's transposed view is about a hundred times slower.
        return replace(self, matrix=self.matrix.T.tocsr())

    @cached_property
    def _transposed_squares(self) -> Self:
        return self.transposed.compute_abs_power(2, torch.float64)

    def _get_csr_tensor(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._tensors:
            matrix = self.matrix
            if not matrix.has_canonical_format:  # torch needs sorted, unique indices
                matrix = matrix.T.tocsr().T.tocsr()
                matrix.sum_duplicates()
            self._tensors[dtype] = torch.sparse_csr_tensor(
                as_tensor(matrix.indptr),
                as_tensor(matrix.indices),
                as_tensor(matrix.data).to(dtype),
                self.shape,
                device=self.device,
                check_invariants=False,
            )
        return self._tensors[dtype]
