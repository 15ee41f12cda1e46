"""Newton's method with the exact Hessian."""

from torch import Tensor

from ..basis import Basis
from ..newton_system import SmoothSystem
from ..objective import Objective, State
from ..precision import Precision
from .base import Step


class Newton(Step):
    """The iterates depend only on weighted sums, and are invariant to column scaling."""

    def __init__(self, objective: Objective, precision: Precision) -> None:
        super().__init__(objective)
        self._dtype = precision.hessians
        self._basis: Basis | None = None

    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        self._system = SmoothSystem.from_state(self.objective, state, self._dtype, self._basis)
        self._basis = None if self._system.is_damped else self._system.basis
        self.total_cost += self.costs.estimate_hessian_cost()
        return self._solve_newton_system(state)

    def estimate_gap(self, before: State, after: State, predicted_decrease: float) -> float:
        if predicted_decrease > 0.01 * after.value:
            return predicted_decrease
        return -after.gradient.dot(self._solve_newton_system(after)).item() / 2

    def _solve_newton_system(self, state: State) -> Tensor:
        ridge_gradient = (
            None if self._system.basis is None else self.objective.penalty.ridge * state.params
        )
        return self._system.solve(state.gradient, ridge_gradient).neg_()
