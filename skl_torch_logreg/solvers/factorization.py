"""Cholesky factorisations of symmetric matrices that may be singular."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import lapack
from torch import Tensor
from torch.linalg import solve_triangular

from ..objective.errors import OutOfRangeError
from ..operators.tensors import read_scalars

# A relative pivot is the fraction of a column's squared norm that is orthogonal to the preceding
# columns. Below these values, rounding error in the matrix is a large part of it.
MIN_PIVOT = {torch.float32: 1e-4, torch.float64: 1e-10}
DAMPING = 1e-15  # relative to the diagonal; exceeds float64 rounding error
MIN_DIAGONAL = 1e-250  # for an empty column
_MAX_COPIED_FACTOR_ENTRIES = 80**2


def try_cholesky(matrix: Tensor, product_dtype: torch.dtype) -> tuple[Tensor, Any]:
    """The lower factor, and whether the matrix is far enough from singular for it to be accurate.

    `product_dtype` is that of the products that formed it. A leading axis indexes problems.
    """
    cholesky_factor, info = torch.linalg.cholesky_ex(matrix.mT)  # column-major, as LAPACK expects
    error_code, pivot = read_scalars(info, compute_min_pivot(cholesky_factor, matrix))
    return cholesky_factor, (pivot > MIN_PIVOT[product_dtype]) & (error_code == 0)


def compute_min_pivot(cholesky_factor: Tensor, matrix: Tensor) -> Tensor:
    return cholesky_factor.diagonal(0, -2, -1).square().div_(matrix.diagonal(0, -2, -1)).amin(-1)


def compute_damped_cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, after increasing the diagonal in place until factorisation succeeds."""
    diagonal, damping = matrix.diagonal(0, -2, -1), DAMPING
    diagonal.clamp_min_(MIN_DIAGONAL)
    while damping < 1 / DAMPING:  # a difference of large terms can be indefinite by any factor
        diagonal *= 1 + damping
        cholesky_factor: Tensor
        cholesky_factor, info = torch.linalg.cholesky_ex(matrix.mT)
        if not info.any():
            return cholesky_factor
        damping *= 10
    raise OutOfRangeError  # only reached with non-finite entries


def solve(cholesky_factor: Tensor, vector: Tensor) -> Tensor:
    """Solve `cholesky_factor @ cholesky_factor.T @ x = vector`."""
    column = vector.unsqueeze(-1)
    if cholesky_factor.numel() <= _MAX_COPIED_FACTOR_ENTRIES:  # one call, but it copies the factor
        return torch.cholesky_solve(column, cholesky_factor).squeeze(-1)
    column = solve_triangular(cholesky_factor, column, upper=False)
    return solve_triangular(cholesky_factor.mT, column, upper=True).squeeze(-1)


def invert(cholesky_factors: Tensor) -> Tensor:
    """The inverses of a stack of matrices."""
    identity = cholesky_factors.new_ones(cholesky_factors.shape[-1]).diag()
    inverse_factors = solve_triangular(cholesky_factors, identity, upper=False)
    return torch.bmm(inverse_factors.mT, inverse_factors)


def compute_pivoted_cholesky(
    matrix: NDArray[Any], min_pivot: float
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Rank-revealing Cholesky of `matrix`, whose diagonal is at most about 1. Overwrites it.

    Return a permutation with the pivots above `min_pivot` first, a matrix whose upper triangle is
    the factor of those columns, and the least-squares coefficients of the other columns on them.
    """
    if not (matrix.diagonal() > min_pivot).any():  # LAPACK takes its first pivot without testing it
        return np.arange(len(matrix)), matrix[:0, :0], matrix[:0]
    cholesky_factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=min_pivot, overwrite_a=True)
    upper, remainder = cholesky_factor[:rank, :rank], cholesky_factor[:rank, rank:]
    return (
        pivots.astype(np.int64) - 1,
        upper,
        lapack.dtrtrs(upper, remainder)[0] if remainder.size else remainder,
    )
