"""Operators whose operands and results have a leading problem axis."""

from dataclasses import dataclass

from torch import Tensor

from .blocked import BlockedOperator
from .design import MatrixStatistics, Operator, compute_dense_grams
from .hardware import get_throughput


class SharedOperator(BlockedOperator):
    """One matrix for all the problems, which each product reads once."""

    def multiply(self, coef: Tensor) -> Tensor:
        merged = _merge_problems(coef).T.contiguous().T  # as oneDNN requires
        return _split_problems(super().multiply(merged), len(coef))

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        return _split_problems(super().multiply_transposed(_merge_problems(per_row)), len(per_row))

    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        return _split_problems(super().compute_squared_sums(_merge_problems(weights)), len(weights))


def _merge_problems(stack: Tensor) -> Tensor:
    """From shape (problems, length, outputs) to (length, problems * outputs)."""
    return stack.mT.flatten(0, 1).T


def _split_problems(merged: Tensor, problem_count: int) -> Tensor:
    return merged.T.contiguous().view(problem_count, -1, len(merged)).mT


@dataclass
class StackedOperator(Operator):
    """A small dense matrix for each problem."""

    values: Tensor  # (problems, n, d)

    def __post_init__(self) -> None:
        self.shape = (self.values.shape[1], self.values.shape[2])
        self.device = self.values.device

    @property
    def statistics(self) -> MatrixStatistics:
        entry_count = self.values[0].numel()
        return MatrixStatistics(
            self.shape[0],
            entry_count,
            8 * entry_count,
            False,
            throughput=get_throughput(self.device),
        )

    def multiply(self, coef: Tensor) -> Tensor:
        return (coef.mT @ self.values.to(coef.dtype).mT).mT

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        return (per_row.mT @ self.values.to(per_row.dtype)).mT

    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        return (weights.mT @ self.values.to(weights.dtype).square()).mT

    def compute_grams(self, weights: Tensor) -> Tensor:
        return compute_dense_grams(self.values.to(weights.dtype), weights)
