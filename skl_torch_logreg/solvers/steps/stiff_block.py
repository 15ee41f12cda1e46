"""An exact Newton step in a few columns, for problems too large for a full factorisation."""

import torch
from torch import Tensor

from ...operators.shard import Point
from ..newton_system import SmoothSystem
from ..objective import Objective, State
from ..preconditioners.diagonal import find_stiff_features
from ..proximal.explicit import minimize_exactly
from .newton_cg import NewtonCG


class StiffBlockStep(NewtonCG):
    """Corrects each direction by an exact minimisation over the stiff columns.

    Iterative methods do not resolve the difference between nearly collinear columns, such as two
    timestamps or raw powers, because it is tiny relative to their norms.
    """

    max_forcing_term = 0.01  # a fit that reaches this method has few iterations left

    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        direction = super().compute_direction(state, target_gap)
        return apply_stiff_block_correction(self.objective, state, direction)


def apply_stiff_block_correction(objective: Objective, state: State, direction: Tensor) -> Tensor:
    """Minimise the quadratic model over the stiff columns, from `state.params + direction`."""
    features = find_stiff_features(objective, state)
    if not len(features):
        return direction
    indices = objective.layout.get_parameter_indices(features)
    restricted = objective.restrict_to_features(features, state.params)
    product = objective.multiply_hessian(state.point, direction.to(objective.data.dtype))
    gradient, new_params = (state.gradient + product)[indices], (state.params + direction)[indices]
    restricted_state = State(Point(state.params[indices]), state.value, gradient)
    if restricted.penalty.is_smooth:
        system = SmoothSystem.from_state(restricted, restricted_state, torch.float64)
        correction = system.solve(gradient, restricted.penalty.ridge * new_params).neg_()
    else:
        correction = minimize_exactly(restricted, restricted_state, new_params)
    return direction.index_add(0, indices, correction)
