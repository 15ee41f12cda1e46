"""Approximate multinomial Hessian-vector products that omit most (row, class) pairs.

Near the optimum of a model with many classes, each row has two or three probable classes. A product
over only those pairs reads X once and needs a small fraction of the arithmetic.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.linalg import Array
from ..kernels.pruning import multiply_pairs, select_pairs
from ..objective.curvature import MultinomialCurvature
from .threads import map_ranges


@dataclass
class PrunedCurvature:
    """Each row's retained classes and their weights, in CSR format."""

    indptr: Array
    classes: Array
    weights: Array

    @classmethod
    def from_curvature(
        cls, curvature: MultinomialCurvature, threshold: float, max_pair_count: int
    ) -> "PrunedCurvature | None":
        """Sparsify at weighted probability `threshold`. None if over `max_pair_count` remain."""
        weighted = curvature.weighted.contiguous().numpy()
        indptr = np.zeros(len(weighted) + 1, np.int64)
        classes = np.empty(max_pair_count + weighted.shape[1], np.int32)
        weights = np.empty(len(classes), weighted.dtype)
        pair_count = select_pairs(weighted, threshold, max_pair_count, indptr, classes, weights)
        if pair_count > max_pair_count:
            return None
        return cls(indptr, classes[:pair_count].copy(), weights[:pair_count].copy())

    def multiply_hessian(self, X: Tensor, coefficient_matrix: Tensor) -> Tensor:
        """The Hessian times `coefficient_matrix`, which has a row for each column of [X, 1]."""
        rows, class_coef = X.numpy(), coefficient_matrix.T.contiguous().numpy()
        pairs = self.indptr, self.classes, self.weights.astype(class_coef.dtype, copy=False)

        def process_rows(row_start: int, row_stop: int) -> Array:
            out = np.zeros_like(class_coef)
            multiply_pairs(rows, row_start, row_stop, *pairs, class_coef, out)
            return out

        partial_sums = map_ranges(process_rows, len(rows), len(self.classes) * rows.shape[1])
        return torch.from_numpy(sum(partial_sums[1:], partial_sums[0])).T
