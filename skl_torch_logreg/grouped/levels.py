"""The indicator matrix Z of the grouping columns' levels, and the Hessian of their effects."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from ..kernels.grouped import GROUPED, evaluate_levels
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range, sum_results

_SAVED_SECONDS_PER_ROW = 1.5e-7  # by the kernel, in a fit
_OVERHEAD_ROWS = 10_000


class Levels:
    """Levels are numbered through all the grouping columns. The first column has the most."""

    def __init__(self, codes: list[NDArray[Any]], device: torch.device) -> None:
        self.counts = [int(column.max()) + 1 for column in codes]
        self.indices = np.stack(codes) + np.cumsum([0, *self.counts[:-1]])[:, None]
        self._indices = torch.from_numpy(self.indices).to(device).unbind()
        saved_seconds = _SAVED_SECONDS_PER_ROW * (len(codes[0]) + _OVERHEAD_ROWS)
        self._uses_kernel = device.type == "cpu" and GROUPED.request_or_record(saved_seconds)

    def evaluate(self, effects: Tensor, fixed_logits: Tensor, weights: Tensor) -> tuple[Any, Any]:
        """Each row's logit, probability and curvature; each level's mean count and curvature."""
        if self._uses_kernel:
            outputs = np.empty((3, len(weights))), np.zeros((2, len(effects)))
            evaluate_levels(
                self.indices, fixed_logits.numpy(), weights.numpy(), effects.numpy(), *outputs
            )
            return tuple([*map(torch.from_numpy, output)] for output in outputs)  # type: ignore[return-value]
        logits = self.expand(effects).add_(fixed_logits)
        probabilities = logits.sigmoid()
        expected = weights * probabilities
        curvatures = torch.addcmul(expected, expected, probabilities, value=-1)
        return (logits, probabilities, curvatures), map(self.sum_rows, (expected, curvatures))

    def expand(self, effects: Tensor) -> Tensor:
        """effects @ Z.T."""
        if effects.ndim == 1:
            return sum_results(effects.index_select(0, indices) for indices in self._indices)
        shape = len(effects), -1
        return sum_results(effects.gather(1, indices.expand(shape)) for indices in self._indices)

    def sum_rows(self, values: Tensor) -> Tensor:
        """values @ Z."""
        sums = values.new_zeros(*values.shape[:-1], sum(self.counts))
        for indices in self._indices:
            sums.scatter_add_(-1, indices.expand_as(values), values)
        return sums

    def factorize(self, curvatures: Tensor, diagonal: Tensor) -> "LevelHessian":
        if len(self.counts) == 1:
            return LevelHessian(self, diagonal)
        return CrossedHessian(self, diagonal, curvatures)

    @cached_property
    def matrices(self) -> tuple[csr_array, csr_array]:
        """Z.T, and the part of Z that is not for the first grouping column."""
        indptr = np.arange(0, self.indices.size + 1, len(self.indices))
        matrix = csr_array((np.ones(self.indices.size), self.indices.T.ravel(), indptr))
        return matrix.T.tocsr(), matrix[:, self.counts[0] :]


class LevelHessian:
    """`Z.T @ diag(curvatures) @ Z + diag(precisions)`, which for one column is diagonal."""

    def __init__(self, levels: Levels, diagonal: Tensor) -> None:
        self._levels = levels
        self._diagonal = diagonal

    def solve(self, vectors: Tensor) -> Tensor:
        """The levels are the last axis."""
        return vectors / self._diagonal

    def compute_log_determinant(self) -> Tensor:
        return self._diagonal.log().sum()

    def compute_variances(self) -> tuple[Tensor, Tensor]:
        """The diagonals of the inverse and of `Z @ inverse @ Z.T`."""
        variances = self._diagonal.reciprocal()
        return variances, self._levels.expand(variances)


class CrossedHessian(LevelHessian):
    """The first column is eliminated, which leaves a dense Schur complement for the others."""

    def __init__(self, levels: Levels, diagonal: Tensor, curvatures: Tensor) -> None:
        count = levels.counts[0]
        super().__init__(levels, diagonal[:count])
        transpose, others = levels.matrices
        products = transpose @ (diags_array(curvatures.numpy(force=True)) @ others)
        self._multipliers = diags_array(1 / self._diagonal.numpy(force=True)) @ products[:count]
        complement = diagonal.new_tensor(products[count:].toarray())
        complement.diagonal().copy_(diagonal[count:])
        complement -= diagonal.new_tensor((products[:count].T @ self._multipliers).toarray())
        self._cholesky_factor = torch.linalg.cholesky(complement)

    def solve(self, vectors: Tensor) -> Tensor:
        first, rest = vectors.tensor_split([len(self._diagonal)], -1)
        rest = rest - rest.new_tensor(first.numpy(force=True) @ self._multipliers)
        rest = torch.cholesky_solve(torch.atleast_2d(rest).T, self._cholesky_factor).T.view_as(rest)
        changes = rest.new_tensor(rest.numpy(force=True) @ self._multipliers.T)
        return torch.cat((super().solve(first) - changes, rest), -1)

    def compute_log_determinant(self) -> Tensor:
        return super().compute_log_determinant() + 2 * self._cholesky_factor.diagonal().log().sum()

    def compute_variances(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._cholesky_factor).contiguous().numpy(force=True)
        variances = 1 / self._diagonal.numpy(force=True)
        first, rest = self._levels.indices[0], self._levels.indices[1:] - len(variances)
        row_variances = inverse[rest[:, None], rest].sum((0, 1))
        for part in split_range(len(variances), MAX_SCRATCH_ENTRIES // len(inverse)):
            products = self._multipliers[part] @ inverse
            variances[part] += self._multipliers[part].multiply(products).sum(1)
            rows = np.flatnonzero((first >= part.start) & (first < part.stop))
            row_variances[rows] -= 2 * products[first[rows] - part.start, rest[:, rows]].sum(0)
        to_tensor = self._diagonal.new_tensor
        row_variances += variances[first]
        return to_tensor(np.append(variances, inverse.diagonal())), to_tensor(row_variances)
