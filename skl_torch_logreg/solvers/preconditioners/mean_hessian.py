"""A preconditioner for problems that share X: each output's Hessian block, averaged over them."""

import numpy as np
import torch
from torch import Tensor

from ...objective.centering import Centering
from ...operators.problem_axis import SharedOperator
from ...operators.shard import Block, Point
from ..objective import Objective, State
from ..precision import Precision
from .base import Preconditioner

_REBUILD_RATIO = 0.7  # of the objective to its value at the last build
_DAMPING = 1e-5  # relative to the diagonal; exceeds float32 rounding error


class MeanHessian(Preconditioner):
    def __init__(self, objective: Objective, precision: Precision) -> None:
        self._objective = objective
        self._dtype = precision.hessian_products
        self._value_at_last_build = np.inf

    def update(self, state: State, predicted_decrease: float, solve_count: int) -> bool:
        layout, value = self._objective.layout, np.mean(state.value)
        if value > _REBUILD_RATIO * self._value_at_last_build:
            return False
        self._value_at_last_build = value
        totals, sums, grams = self._objective.data.sum_blocks(
            _compute_moments, state.point, self._dtype
        )
        ridge, intercept_ridge = layout.split(self._objective.penalty.ridge)
        blocks, self._centering = grams[:, :-1, :-1], Centering(layout, None)
        blocks.diagonal(0, 1, 2).mul_(1 + _DAMPING).add_(ridge.T)
        if layout.intercept_count:  # each problem is centred at its own curvature-weighted mean
            totals = totals + intercept_ridge
            means = (sums / totals[:, None]).nan_to_num_(0.0, 0.0, 0.0)
            blocks -= sums.permute(2, 1, 0) @ means.permute(2, 0, 1) / len(sums)
            self._centering = Centering(layout, means.to(self._dtype))
        self._inverse_totals = totals.reciprocal().to(self._dtype)[:, : layout.intercept_count]
        self._inverses = torch.linalg.inv_ex(blocks)[0].to(self._dtype)
        return True

    def solve(self, vectors: Tensor) -> Tensor:
        layout = self._objective.layout
        coef, intercept = layout.split(self._centering.to_centered_gradient(vectors.clone()))
        coef = (coef.permute(2, 0, 1) @ self._inverses).permute(1, 2, 0)
        step = layout.join(coef, intercept * self._inverse_totals).contiguous()
        return layout.center_class_coefficients(self._centering.to_original_params(step))


def _compute_moments(block: Block, point: Point, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Each problem's curvature-weighted sums of 1 and of x, and the mean Gram matrices."""
    operator: SharedOperator = block.design  # type: ignore[assignment]
    weights = block.compute_curvature(point).compute_output_curvature().to(dtype)
    sums = operator.multiply_transposed(weights)
    return weights.sum(1).double(), sums.double(), operator.design.compute_grams(weights.mean(0))
