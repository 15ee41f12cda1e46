"""Minimisation of a quadratic model plus a group lasso term, with an explicit Hessian."""

import torch
from torch import Tensor

from ..factorization import solve
from ..newton_system import FreeSetSystem
from ..objective import Objective, State
from .implicit import ImplicitQuadratic


class FactorizedQuadratic(ImplicitQuadratic):
    """The Hessian of `system` replaces the products with X, and a factorisation replaces CG."""

    def __init__(
        self,
        objective: Objective,
        state: State,
        system: FreeSetSystem,
        start: Tensor,
        gradient: Tensor,
    ) -> None:
        """`gradient` is the model's at `start`."""
        super().__init__(objective, State(state.point, state.value, gradient))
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
        penalty, params = self._penalty, self._params
        free_set = penalty.compute_free_set_mask(params).nonzero()[:, 0]
        gradient = self._centering.to_uncentered_gradient(self._gradient.clone())
        cholesky_factor = self._system.factorize(free_set, penalty.compute_norm_hessian(params))
        step = solve(cholesky_factor, -penalty.compute_violation(params, gradient)[free_set])
        step = torch.zeros_like(params).index_copy_(0, free_set, step)
        return self._centering.to_centered_params(step)
