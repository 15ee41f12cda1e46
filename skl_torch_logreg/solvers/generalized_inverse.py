"""Inverting an information matrix on its identified subspace."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.sparse import csr_array

from .factorization import MIN_PIVOT, compute_pivoted_cholesky

# For a small, well-conditioned matrix, pivoting and scaling cost far more than the factorisation.
_MAX_UNPIVOTED_SIZE = 100
_SAFE_PIVOT = 1e-3


class GeneralizedInverse:
    """A generalised inverse, `root @ root.T`, from a Cholesky factorisation with pivoting.

    All generalised inverses give the same variance to an identified combination of parameters.
    Parameters where `is_free` is False are treated as fixed.
    """

    def __init__(self, matrix: NDArray[Any], is_free: NDArray[Any]) -> None:
        self.diagonal = matrix.diagonal().copy()
        self._has_zero_diagonal = is_free & ~(self.diagonal > 0)
        if 0 < len(matrix) <= _MAX_UNPIVOTED_SIZE and is_free.all():
            factor, info = lapack.dpotrf(matrix)
            if not info and (factor.diagonal() ** 2 > _SAFE_PIVOT * self.diagonal).all():
                self.rank = len(matrix)
                self.root = lapack.dtrtri(factor)[0]
                self._null_basis = self.root[:, :0]
                return
        used_indices = np.flatnonzero(is_free & ~self._has_zero_diagonal)
        scale = self.diagonal[used_indices] ** -0.5  # makes the pivots invariant to column scaling
        scaled = matrix[np.ix_(used_indices, used_indices)]
        scaled *= scale
        scaled *= scale[:, None]
        pivot_order, cholesky_factor, combinations = compute_pivoted_cholesky(
            scaled, MIN_PIVOT[torch.float64]
        )
        root = (
            np.triu(lapack.dtrtri(cholesky_factor)[0]) if cholesky_factor.size else cholesky_factor
        )
        null_basis = np.vstack((-combinations, np.eye(len(used_indices) - len(root))))
        null_basis /= np.linalg.norm(null_basis, axis=0)
        used_indices = used_indices[pivot_order]
        scale = scale[pivot_order, None]
        self.rank = len(root)
        self.root = np.zeros((len(matrix), self.rank))
        self.root[used_indices[: self.rank]] = root * scale[: self.rank]
        self._null_basis = np.zeros((len(matrix), null_basis.shape[1]))
        self._null_basis[used_indices] = null_basis * scale

    def solve(self, vector: NDArray[Any]) -> NDArray[Any]:
        return self.root @ (vector @ self.root)

    def estimate_gap(self, gradient: NDArray[Any]) -> float:
        """The decrease in the objective that a Newton step predicts."""
        return float(np.square(gradient @ self.root).sum() / 2)

    def compute_null_space(self, reference_diagonal: NDArray[Any]) -> NDArray[Any]:
        """Directions without information, each scaled to about one standard error."""
        zero_indices = np.flatnonzero(self._has_zero_diagonal)
        unit_vectors = np.zeros((len(self.diagonal), len(zero_indices)))
        diagonal = reference_diagonal[zero_indices]
        unit_vectors[zero_indices, np.arange(len(zero_indices))] = (
            np.where(diagonal > 0, diagonal, 1.0) ** -0.5
        )
        return np.hstack((self._null_basis, unit_vectors))

    def compute_variances(self, contrasts: csr_array) -> NDArray[Any]:
        return compute_squared_row_norms(contrasts @ self.root)

    def find_undetermined(self, contrasts: csr_array) -> NDArray[Any]:
        """Return a mask of the `contrasts` that can change without changing the likelihood."""
        is_undetermined = abs(contrasts) @ self._has_zero_diagonal.astype(float) > 0
        if self._null_basis.size:
            # Rounding gives every contrast a small loading on the null space, which is below
            # MIN_PIVOT times its variance.
            loadings = compute_squared_row_norms(contrasts @ self._null_basis)
            variances = self.compute_variances(contrasts)
            is_undetermined |= loadings > MIN_PIVOT[torch.float64] * variances
        return is_undetermined


def compute_squared_row_norms(matrix: NDArray[Any]) -> NDArray[Any]:
    return np.einsum("...j,...j->...", matrix, matrix)
