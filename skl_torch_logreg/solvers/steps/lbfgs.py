"""L-BFGS with a preconditioner as the initial inverse Hessian."""

from collections import deque

from torch import Tensor

from ...operators.tensors import read_scalars
from ..objective import Objective, State
from ..preconditioners.base import Preconditioner
from .base import Step

_HISTORY_SIZE = 5


class LBFGS(Step):
    wolfe_curvature_coefficient = 0.6

    def __init__(self, objective: Objective, preconditioner: Preconditioner) -> None:
        super().__init__(objective)
        self.preconditioner = preconditioner
        self._pairs: deque[tuple[Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)
        self._predicted_decrease, self._damping = float("inf"), 1.0
        self._scale: Tensor | float = 1.0
        self._cached_direction: Tensor | None = None

    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        if self.preconditioner.update(state, self._predicted_decrease, 1):
            self._pairs.clear()
            self._cached_direction, self._scale = None, self._damping
        direction, self._cached_direction = self._cached_direction, None
        return self._apply_two_loop_recursion(state.gradient) if direction is None else direction

    def estimate_gap(self, before: State, after: State, predicted_decrease: float) -> float:
        self._update_history(before, after, predicted_decrease)
        self._cached_direction = self._apply_two_loop_recursion(after.gradient)
        self._predicted_decrease = -after.gradient.dot(self._cached_direction).item() / 2
        return self._predicted_decrease

    def _update_history(self, before: State, after: State, predicted_decrease: float) -> None:
        step, gradient_change = after.params - before.params, after.gradient - before.gradient
        curvature, slope = read_scalars(gradient_change.dot(step), before.gradient.dot(step))
        if not curvature > 0:
            return
        # Scaled so that each pair's dot product is one.
        self._pairs.append((step.mul_(curvature**-0.5), gradient_change.mul_(curvature**-0.5)))
        if self.preconditioner.is_well_scaled:
            squared_norm = gradient_change.dot(self.preconditioner.solve(gradient_change))
            self._scale = squared_norm.reciprocal_().nan_to_num_(1.0, 1.0)
        else:
            # The minimiser along the last direction.
            optimal_step_size = slope**2 / curvature / (2 * predicted_decrease)
            self._scale = self._damping = min(
                max(self._damping * optimal_step_size**0.25, 0.05), 1.0
            )

    def _apply_two_loop_recursion(self, gradient: Tensor) -> Tensor:
        vector, alphas = gradient.neg(), []
        for step, gradient_change in reversed(self._pairs):
            alphas.append(step.dot(vector))
            vector.addcmul_(gradient_change, alphas[-1], value=-1)
        vector = self.objective.layout.center_class_coefficients(self.preconditioner.solve(vector))
        vector *= self._scale
        for step, gradient_change in self._pairs:
            vector.addcmul_(step, alphas.pop().sub_(gradient_change.dot(vector)))
        return vector
