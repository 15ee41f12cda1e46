"""Jacobi preconditioners on centred columns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...objective.centering import Centering
from ...objective.errors import OutOfRangeError
from ...operators.shard import Block, Point
from ...operators.tensors import read_scalars
from ..costs import MAX_EXPLICIT_PARAMS
from ..objective import Objective, State
from ..precision import Float64RequiredError
from .base import Preconditioner

_MAX_FLOAT32_ENTRY = 1e20
# Per row, relative to the mean loss. Otherwise a column whose few rows are all saturated has no
# curvature and dominates each step.
MIN_CURVATURE = 3e-3
_STIFFNESS_RATIO = 1e4  # a column's curvature-to-penalty ratio, relative to the median


class CenteredDiagonal:
    """The Hessian's diagonal after centring the columns through each output's intercept."""

    def __init__(
        self, objective: Objective, point: Point, dtype: torch.dtype, loss_scale: float = 1.0
    ) -> None:
        """The diagonal is `ridge + loss_scale * curvature`."""
        layout, means = objective.layout, None
        totals, sums, squares = objective.data.sum_blocks(Block.compute_moments, point, dtype)
        has_underflowed = (
            (squares == 0) & (sums != 0) & layout.split(objective.penalty.is_unpenalized)[0]
        )
        if objective.has_free_intercepts:
            means = sums.div(totals.unsqueeze(-2)).nan_to_num_(0.0)
            floors = squares * (1000 * torch.finfo(dtype).eps)  # above the rounding error
            squares.addcmul_(sums, means, value=-1).clamp_min_(floors)
        curvature = layout.join(squares, totals.tile(layout.intercept_count // layout.output_count))
        diagonal = objective.penalty.ridge.add(curvature, alpha=loss_scale)
        inverse = diagonal.reciprocal().nan_to_num_(0.0, 0.0)
        max_entry, is_underflow = read_scalars(
            torch.maximum(diagonal.max(), inverse.max()), has_underflowed.any()
        )
        if dtype == torch.float32 and (is_underflow or not max_entry < _MAX_FLOAT32_ENTRY):
            raise Float64RequiredError
        if not max_entry < float("inf") or is_underflow:
            raise OutOfRangeError
        self.centering = Centering(layout, None if means is None else means.to(dtype))
        self.inverse = inverse.to(dtype)


@dataclass
class DiagonalPreconditioner(Preconditioner):
    """A `CenteredDiagonal` that is computed again after `max_age` iterations."""

    objective: Objective
    dtype: torch.dtype = torch.float64
    loss_scale: float = 1.0
    max_age: float = math.inf
    _age: float = math.inf

    def update(self, state: State, predicted_decrease: float, solve_count: int) -> bool:
        self._age += solve_count
        if self._age < self.max_age:
            return False
        point = self.objective.apply_curvature_floor(state, MIN_CURVATURE)
        self._diagonal = CenteredDiagonal(self.objective, point, self.dtype, self.loss_scale)
        self._age = 0
        return True

    def solve(self, vector: Tensor) -> Tensor:
        centering = self._diagonal.centering
        gradient = centering.to_centered_gradient(vector.clone())
        return centering.to_original_params(gradient.mul_(self._diagonal.inverse))


def find_stiff_features(objective: Objective, state: State) -> Tensor:
    """The features whose penalty is negligible relative to their curvature.

    These are unpenalised or have a very large scale. `MAX_EXPLICIT_PARAMS` limits their count.
    """
    layout, penalty = objective.layout, objective.penalty
    curvature = objective.data.sum_blocks(Block.compute_hessian_diagonal, state.point).sum(1)
    penalty_strength = penalty.ridge if penalty.lasso is None else penalty.ridge + penalty.lasso**2
    stiffness = curvature / layout.reduce_to_columns(penalty_strength)[:-1]
    is_penalized = stiffness.isfinite()
    if not is_penalized.any():
        stiffness, is_penalized = curvature, ~is_penalized
    stiff_count = int((stiffness > _STIFFNESS_RATIO * stiffness[is_penalized].median()).sum())
    max_count = (MAX_EXPLICIT_PARAMS - layout.intercept_count) // layout.output_count
    indices = stiffness.nan_to_num_(0.0).topk(max(min(stiff_count, max_count), 0)).indices
    is_stiff = torch.zeros_like(is_penalized).index_fill_(0, indices, True)
    features = objective.complete_groups(is_stiff).nonzero()[:, 0]
    return features if len(features) <= max_count else features[:0]
