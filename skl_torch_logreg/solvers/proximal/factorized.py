"""Minimisation of a quadratic model plus a group lasso term, with an explicit Hessian."""

from torch import Tensor

from ..newton_system import FreeSetSystem
from ..objective import Objective, State
from .implicit import ImplicitQuadratic


class FactorizedQuadratic(ImplicitQuadratic):
    """The Hessian of `system` replaces the products with X, and a factorisation replaces CG."""

    def __init__(
        self, objective: Objective, state: State, system: FreeSetSystem, start: Tensor
    ) -> None:
        """`state.gradient` is the model's at `start`."""
        super().__init__(objective, state)
        self._system, self._params, self._start = system, start, start

    def _multiply_hessian(self, vector: Tensor) -> Tensor:
        step = self._centering.to_original_params(vector.clone())
        return self._centering.to_centered_gradient(self._system.multiply(step))

    def _minimize_on_free_set(self, relative_decrease: float) -> None:
        """Repeat while groups leave. A gradient step would bring them back before the rest move."""
        free_count = len(self._params) + 1
        while (count := int(self._penalty.compute_free_set_mask(self._params).sum())) < free_count:
            free_count = count
            super()._minimize_on_free_set(relative_decrease)

    def _solve_free_set(self, relative_decrease: float) -> Tensor:
        gradient = self._centering.to_uncentered_gradient(self._gradient.clone())
        solve = self._system.create_solver(self._penalty, self._params)
        step = solve(-self._penalty.compute_violation(self._params, gradient))
        return self._centering.to_centered_params(step)
