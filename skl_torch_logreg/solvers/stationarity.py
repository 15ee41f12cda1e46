"""First-order stopping test for exact fits that have no duality gap certificate."""

import torch

from ..operators.shard import Point
from .objective import Objective, State
from .preconditioners.diagonal import CenteredDiagonal

_TOLERANCE_FACTOR = 1e-6  # scales `relative_gap`: the diagonal ignores column correlations
_MIN_RELATIVE_DECREASE = 1e-20


def is_stationary(objective: Objective, state: State, relative_gap: float) -> bool:
    """Whether the Newton decrement under a diagonal Hessian is within the tolerance.

    The diagonal is evaluated at the intercept-only model. At `state`, the curvature of separated
    rows vanishes as fast as their residuals, so the test would never pass.
    """
    null_point = Point(objective.compute_null_params())
    null_point.params[: objective.layout.coef_count] = 0  # even if the bounds exclude zero
    diagonal = CenteredDiagonal(objective, null_point, torch.float64)
    gradient = diagonal.centering.to_centered_gradient(state.gradient.clone())
    violation = objective.penalty.compute_violation(state.params, gradient)
    predicted_decrease = violation.square().dot(diagonal.inverse).item() / 2
    return (
        predicted_decrease
        <= max(_TOLERANCE_FACTOR * relative_gap, _MIN_RELATIVE_DECREASE) * objective.null_value
    )
