"""Reducing a wide ridge problem to a square one with the same optimum.

Under a ridge the coefficients lie in the row space of X. With R the ridge and
X inv(R) X' = L L', the same fit has the features L and a ridge of one. The product squares the
condition number of X, so a solution is only a starting point until it is certified on X itself.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .design import Design
from .sparse import SparseDesign
from .tensors import MAX_SCRATCH_ENTRIES, split_range


def factorize_rows(scaled_blocks: Iterable[Tensor]) -> Tensor:
    """L, from blocks of the columns of X / sqrt(R). Leading axes index problems."""
    return _factorize_row_gram(sum(block @ block.mT for block in scaled_blocks))


def factorize_design(design: Design, scales: Tensor) -> Tensor:
    """L for X with each column multiplied by its entry of `scales`, in bounded memory."""
    row_count, feature_count = design.shape
    if isinstance(design, SparseDesign):
        scaled = design.standardize(scales * 0, scales, torch.float64).matrix
        return _factorize_row_gram(torch.from_numpy((scaled @ scaled.T).toarray()))
    return factorize_rows(
        design.select_columns(part).to_dense(torch.float64) * scales[part]
        for part in split_range(feature_count, MAX_SCRATCH_ENTRIES // 2 // row_count)
    )


def _factorize_row_gram(row_gram: Any) -> Tensor:
    row_gram.diagonal(0, -2, -1).mul_(1 + 1e-12).add_(1e-300)  # rows may repeat, or be zero
    cholesky_factor: Tensor = torch.linalg.cholesky_ex(row_gram)[0]
    return cholesky_factor


def compute_dual_coef(cholesky_factor: Tensor, reduced_coef: Tensor) -> Tensor:
    """The dual coefficients w for which the original problem's coefficients are inv(R) X' w."""
    dual_coef: Tensor = torch.linalg.solve_triangular(cholesky_factor.mT, reduced_coef, upper=True)
    return dual_coef
