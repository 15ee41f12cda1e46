"""A whitening basis from principal component analysis, in order of decreasing variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...objective.errors import OutOfRangeError
from ...operators.shard import Block, Point
from ..factorization import MIN_PIVOT, compute_damped_cholesky
from ..newton_system import find_basis_at_state
from ..objective import Objective, State
from ..precision import Float64RequiredError


@dataclass
class PrincipalDirections:
    directions: Tensor  # (d, d), as columns, normalised so that variance + ridge = 1
    variances: Tensor  # (d,), of X along each direction
    column_variances: Tensor


def compute_principal_directions(
    objective: Objective, state: State, dtype: torch.dtype
) -> PrincipalDirections:
    layout, point = objective.layout, state.point
    sample = objective.data.sample_by_curvature(point, max(6 * layout.feature_count, 2000))
    gram = sample.sum_blocks(_compute_pooled_gram, point, dtype, None)
    ridge = layout.reduce_to_columns(objective.penalty.ridge)[:-1] / gram[-1, -1]
    covariance = _compute_covariance(gram, bool(layout.intercept_count))
    column_variances = covariance.diagonal().clone()
    # Scaling by the ridge keeps it diagonal in the new basis. Columns with a much larger variance
    # are scaled by that instead, so that they do not dominate the spectrum.
    floor = 100 * torch.finfo(dtype).eps * gram.diagonal()[:-1] / gram[-1, -1]
    scale = (ridge + 1e-2 * covariance.diagonal() + floor).rsqrt_().nan_to_num_(0.0, 1.0)
    scaled = covariance.add_(ridge.diag()).mul_(scale).mul_(scale[:, None])
    is_in_range = scale.log().abs().max() < 0.4 * math.log(torch.finfo(dtype).max)
    if not (is_in_range and scaled.isfinite().all()):
        raise Float64RequiredError if dtype == torch.float32 else OutOfRangeError
    eigenvalues, eigenvectors = torch.linalg.eigh(scaled.to(dtype))
    if eigenvalues[0] >= 10 * MIN_PIVOT[dtype]:
        directions = eigenvectors * eigenvalues.rsqrt() * scale[:, None]
    elif dtype == torch.float32:
        raise Float64RequiredError
    else:
        directions = _compute_collinear_directions(objective, state, scale)
    directions = directions.flip(1)
    variances = (1 - ridge @ directions.square()).clamp_min_(1e-6)
    return PrincipalDirections(
        directions.to(dtype).contiguous(),
        variances.to(dtype),
        column_variances,
    )


def _compute_collinear_directions(objective: Objective, state: State, scale: Tensor) -> Tensor:
    """Whiten nearly collinear columns in an orthogonalised basis, then order them by SVD."""
    layout, basis = objective.layout, find_basis_at_state(objective, state)
    gram = objective.data.sum_blocks(
        _compute_pooled_gram, state.point, torch.float64, basis.replacement
    )
    transform, is_nonnull = basis.transform[:-1, :-1], ~basis.is_null[:-1]
    ridge = layout.reduce_to_columns(objective.penalty.ridge)[:-1, None] / gram[-1, -1]
    covariance = (
        _compute_covariance(gram, bool(layout.intercept_count)) * is_nonnull * is_nonnull[:, None]
    )
    cholesky_factor = compute_damped_cholesky(covariance + transform.T @ (ridge * transform))
    whitening = torch.linalg.solve_triangular(
        cholesky_factor, transform.T * is_nonnull[:, None], upper=False
    )
    rotation: Tensor = torch.linalg.svd(whitening / scale).U
    return whitening.T @ rotation


def _compute_covariance(gram: Tensor, is_centered: bool) -> Tensor:
    """From the Gram matrix of [X, 1]. Centring requires intercepts."""
    moments = gram / gram[-1, -1]
    mean = moments[-1, :-1] * is_centered
    return torch.addr(moments[:-1, :-1], mean, mean, alpha=-1)


def _compute_pooled_gram(
    block: Block, point: Point, dtype: torch.dtype, replacement: tuple[Tensor, Tensor] | None
) -> Tensor:
    weights = block.compute_curvature(point).compute_output_curvature().mean(1, keepdim=True)
    return block.transform_design(replacement).compute_grams(weights.to(dtype))[0]
