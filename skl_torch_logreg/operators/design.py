"""The interface of a feature matrix, independent of the loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .hardware import CPU_THROUGHPUT, Throughput, get_scratch_entry_count
from .tensors import matmul, split_range

_CPU_SCRATCH_ENTRIES = 2**19  # entries of a temporary that should stay in cache
_GPU_SCRATCH_ENTRIES = 2**25


@dataclass(frozen=True)
class MatrixStatistics:
    """The inputs of the cost model."""

    row_count: int
    stored_count: int
    byte_count: int
    is_sparse: bool
    latency: float = 0.0  # fixed overhead of any sum over the rows, in nanoseconds
    throughput: Throughput = CPU_THROUGHPUT

    def estimate_gram_row_times(self, feature_count: int) -> tuple[float, float]:
        """Nanoseconds per row of a Gram matrix: by a dense product, and by the sparse kernel.

        The sparse kernel runs on the CPU, which holds a sparse X regardless of the device.
        """
        width, throughput = feature_count + 1, self.throughput
        dense_time = (
            2 * width**2 / throughput.float64 + width * CPU_THROUGHPUT.bytes / throughput.bytes
        )
        sparse_time = (
            0.2 * (self.stored_count / self.row_count) ** 2 + 5 if self.is_sparse else math.inf
        )
        return dense_time, sparse_time


class Products(ABC):
    """Products with an (n, d) matrix. Each is computed in its operand's dtype, on `device`."""

    shape: tuple[int, int]
    device: torch.device

    @abstractmethod
    def multiply(self, coef: Tensor) -> Tensor:
        """X @ coef, as a new tensor."""

    @abstractmethod
    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        """X.T @ per_row."""

    def multiply_affine(self, coefficient_matrix: Tensor) -> Tensor:
        """[X, 1] @ coefficient_matrix, as a new tensor."""
        return self.multiply(coefficient_matrix[..., :-1, :]).add_(coefficient_matrix[..., -1:, :])

    def multiply_affine_transposed(self, per_row: Tensor) -> Tensor:
        """[X, 1].T @ per_row."""
        return torch.cat((self.multiply_transposed(per_row), per_row.sum(-2, keepdim=True)), -2)

    def multiply_gram(self, weights: Tensor, vector: Tensor) -> Tensor:
        """Z' diag(weights) Z @ vector for Z = [X, 1] and one column of weights."""
        return self.multiply_affine_transposed(
            self.multiply_affine(vector[..., None]).mul_(weights)
        )[..., 0]


class Operator(Products):
    """A matrix that the solvers' sums can use."""

    @property
    @abstractmethod
    def statistics(self) -> MatrixStatistics: ...

    @abstractmethod
    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        """(X ** 2).T @ weights, of shape (d, k)."""

    def load(self, dtype: torch.dtype) -> Any:
        """This matrix, materialised for several consecutive products in `dtype`."""
        return self

    def compute_moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sums of x and of x ** 2."""
        return self.multiply_transposed(weights), self.compute_squared_sums(weights)


class Design(Operator):
    """A single problem's matrix, which also provides subsets and Gram matrices."""

    @abstractmethod
    def select_rows(self, index: slice | Tensor) -> Self: ...

    @abstractmethod
    def select_columns(self, index: slice | Tensor) -> Self: ...

    @abstractmethod
    def replace_columns(self, index: Tensor, columns: Tensor) -> "Design":
        """A float64 copy with the columns at `index` replaced. Call only on a row block."""

    @abstractmethod
    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """The entries as a read-only tensor. Call only on a row block.

        Like the results of `power` and `load`, it is valid only until the next block's call.
        """

    @abstractmethod
    def compute_abs_power(self, exponent: int, dtype: torch.dtype) -> "Design":
        """The design of |X| ** exponent, for 1 or 2. Call only on a row block."""

    @abstractmethod
    def standardize(self, mean: Tensor, scale: Tensor, dtype: torch.dtype) -> Self:
        """The design of (X - mean) * scale, for a block of rows. A mean fills a sparse column."""

    def split(self, minibatch_size: int) -> list[Self]:
        """Consecutive minibatches."""
        return [
            self.select_rows(slice(start, start + minibatch_size))
            for start in range(0, self.shape[0], minibatch_size)
        ]

    def request_kernels(self) -> bool:
        """Whether the compiled products apply and are ready, for one pass over the matrix."""
        return False

    def get_kernel_matrix(self) -> Any:
        """The matrix as the compiled products read it."""
        raise NotImplementedError

    def get_row_major_values(self) -> Tensor | None:
        """The matrix itself, if it is dense and row-major, and the kernels can read it."""
        return None

    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        """(X ** 2).T @ weights, of shape (d, k)."""
        return self.compute_abs_power(2, weights.dtype).multiply_transposed(weights)

    def compute_grams(self, weights: Tensor) -> Tensor:
        """Z' diag(w) Z for Z = [X, 1] and each of k columns w: shape (k, d + 1, d + 1), float64.

        `weights` must be non-negative.
        """
        (row_count, gram_count), width = weights.shape, self.shape[1] + 1
        scratch_entries = _CPU_SCRATCH_ENTRIES
        if self.device.type != "cpu":
            scratch_entries = get_scratch_entry_count(self.device, _GPU_SCRATCH_ENTRIES)
        max_block_rows = max(scratch_entries // (gram_count * width), 4 * width)
        if row_count <= max_block_rows:
            return compute_dense_grams(self.to_dense(weights.dtype), weights)
        total = weights.new_zeros((gram_count, width, width), dtype=torch.float64)
        for rows in split_range(row_count, max_block_rows):
            total += compute_dense_grams(
                self.select_rows(rows).to_dense(weights.dtype), weights[rows]
            )
        return total


def compute_dense_grams(values: Tensor, weights: Tensor) -> Tensor:
    """`Design.compute_grams` for a small dense X. Leading axes index problems."""
    augmented = torch.nn.functional.pad(values, (0, 1), value=1.0)
    if weights.shape[-1] == 1:
        return matmul(augmented.mul_(weights.sqrt()).mT, augmented).double().unsqueeze(-3)
    if weights.shape[-1] > (width := augmented.shape[-1]):  # this temporary is then the smaller one
        products = (augmented[..., None] * augmented[..., None, :]).flatten(-2)
        return matmul(weights.mT, products).unflatten(-1, (width, width)).double()
    weighted = (weights[..., None] * augmented[..., None, :]).flatten(-2)
    grams = matmul(augmented.mT, weighted).unflatten(-1, (-1, width))
    return grams.transpose(-3, -2).double()
