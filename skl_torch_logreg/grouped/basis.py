"""Well-conditioned columns that span the same models as the columns of X."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

_MIN_UNCHANGED_RESIDUAL = 1e-4  # of a column on the preceding ones, relative to its norm
_ROUNDING_ULPS = 30


class Basis(NamedTuple):
    """The coefficients of X are `matrix @ params`. Its logits are constant along `null_space`."""

    matrix: NDArray[Any]
    null_space: NDArray[Any]
    is_identity: bool = False

    def transform(self, columns: Tensor) -> Tensor:
        """The columns of X are the first axis."""
        if self.is_identity:
            return columns
        return torch.tensordot(columns.new_tensor(self.matrix.T), columns, 1)


def compute_basis(
    blocks: list[Tensor],
    gram: NDArray[Any],
    norms: NDArray[Any],
    ridge: NDArray[Any],
    resolution: float,
) -> Basis:
    """Drop each redundant column, and replace each nearly collinear one by its residual.

    `blocks` hold the transposed, centred rows, and `gram` is proportional to their Gram matrix in
    some weights of at most 1. `norms` are those of the columns before centring, which determine the
    rounding errors at the relative `resolution`.
    """
    scale = np.hypot(np.where(norms > 0, norms, 1.0), np.sqrt(ridge))
    identity = np.eye(len(scale))
    factor, info = linalg.lapack.dpotrf((gram + np.diag(ridge)) / np.outer(scale, scale))
    if not info and (factor.diagonal() > _MIN_UNCHANGED_RESIDUAL).all():
        return Basis(identity, identity[:, :0], is_identity=True)
    factor = np.diag(np.sqrt(ridge))
    for block in blocks:  # a QR factorisation of X itself does not square its condition number
        rows = torch.cat((block.new_tensor(factor), block.flatten(1).T))
        factor = torch.linalg.qr(rows, mode="r")[1].numpy(force=True)
    factor, order = linalg.qr(factor / scale, mode="r", pivoting=True)
    residuals = abs(factor.diagonal())
    rank = np.count_nonzero(residuals > (0.0 if ridge.any() else _ROUNDING_ULPS * resolution))
    vectors = identity.copy()
    for index in np.flatnonzero(residuals <= _MIN_UNCHANGED_RESIDUAL):
        count = min(index, rank)
        vectors[:count, index] = -linalg.solve_triangular(
            factor[:count, :count], factor[:count, index]
        )
    vectors = vectors[order.argsort()] / scale[:, None]
    return Basis(vectors[:, :rank], vectors[:, rank:])
