"""Minimisation of a penalised quadratic model with an explicit Hessian."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.active_set import ACTIVE_SET, run_newton_steps, run_sweeps
from ...objective.errors import OutOfRangeError
from ...objective.group_penalty import GroupPenalty
from ...objective.penalty import Penalty
from ...objective.tuning import TUNING
from ..factorization import DAMPING
from ..newton_system import FreeSetSystem
from ..objective import Objective, State
from .factorized import FactorizedQuadratic

_MAX_INTERPRETED_SWEEPS = 2  # Newton steps then take less time, since NumPy vectorises them
_INTERPRETED_SECONDS_PER_ENTRY = 1.5e-6  # of the Hessian


def minimize_exactly(objective: Objective, state: State, start: Tensor) -> Tensor:
    """The step from `start`, where the model's gradient is `state.gradient`, to its minimiser."""
    system = FreeSetSystem.from_state(objective, state)
    if (basis := system.basis) is not None:
        gradient = basis.remove_null_space_noise(state.gradient, objective.penalty.ridge * start)
        state = State(state.point, state.value, gradient)
    if system.root is None:
        system.hessian.diagonal().mul_(1 + DAMPING)
    return minimize_explicit_model(objective, state, system, start, 1e-3, is_final=True)


def minimize_explicit_model(
    objective: Objective,
    state: State,
    system: FreeSetSystem,
    start: Tensor,
    relative_decrease: float,
    is_final: bool,
) -> Tensor:
    """Coordinate descent needs a separable penalty, so groups take proximal gradient steps."""
    if isinstance(objective.penalty, GroupPenalty):
        model = FactorizedQuadratic(objective, state, system, start)
        return model.minimize(relative_decrease, is_final=True, max_gradient_steps=2)
    return ActiveSet(objective.penalty, system, start, state.gradient).minimize(
        relative_decrease, is_final
    )


class ActiveSet:
    """Alternates coordinate descent with Newton steps on the free set, on the host.

    Coordinate descent identifies the parameters at zero or at a bound, but converges slowly on
    correlated columns. Newton steps are unaffected by correlation.
    """

    def __init__(
        self, penalty: Penalty, system: FreeSetSystem, params: Tensor, gradient: Tensor
    ) -> None:
        zeros, self._device = torch.zeros_like(params), params.device
        lasso = zeros if penalty.lasso is None else penalty.lasso
        bounds = penalty.bounds or (zeros - torch.inf, zeros + torch.inf)
        vectors = torch.stack((params, params, gradient, lasso, *bounds)).numpy(force=True)
        self._start, self._params, self._gradient = vectors[:3]
        self._lasso_and_bounds = vectors[3:]
        self._system = system.move_to_host()
        self._hessian = self._system.hessian.numpy()
        if not np.isfinite(self._hessian.diagonal()).all():
            raise OutOfRangeError

    def minimize(self, relative_decrease: float, is_final: bool) -> Tensor:
        """Minimise until an outer iteration adds less than `relative_decrease` of the total."""
        saved_seconds = _INTERPRETED_SECONDS_PER_ENTRY * self._hessian.size
        is_compiled = ACTIVE_SET.request_or_record(saved_seconds)
        max_sweeps = TUNING.max_sweeps if is_compiled else _MAX_INTERPRETED_SWEEPS
        total_decrease, previous_signs = 0.0, np.zeros(len(self._params))
        for _ in range(TUNING.max_rounds):
            decrease, sweep_count = run_sweeps(
                self._hessian,
                self._lasso_and_bounds,
                self._params,
                self._gradient,
                max_sweeps,
                relative_decrease,
            )
            if sweep_count < max_sweeps and not is_final:
                break
            signs = self._compute_free_signs()
            if not signs.any() or (signs == previous_signs).all():
                break
            decrease += self._minimize_on_free_set(np.flatnonzero(signs))
            total_decrease, previous_signs = total_decrease + decrease, self._compute_free_signs()
            if decrease <= relative_decrease * total_decrease:
                break
        return torch.from_numpy(self._params - self._start).to(self._device)

    def _compute_free_signs(self) -> NDArray[np.float64]:
        """Each parameter's sign, or zero if a bound or the lasso fixes it."""
        params, (lasso, lower, upper) = self._params, self._lasso_and_bounds
        is_free = (lower < params) & (params < upper) & ((params != 0) | (lasso == 0))
        signs = np.where(lasso > 0, np.sign(params), 1.0)
        return signs * (is_free & (self._hessian.diagonal() > 0))

    def _minimize_on_free_set(self, free_set: NDArray[np.intp]) -> float:
        """Take Newton steps in the `free_set` parameters, and return the model's decrease."""
        cholesky_factor = self._system.factorize(torch.from_numpy(free_set)).T.contiguous().numpy()
        lasso_and_bounds = self._lasso_and_bounds.take(free_set, 1)
        free_params = self._params[free_set]
        new_params = self._params.copy()
        negative_gradient = -self._gradient[free_set] - lasso_and_bounds[0] * np.sign(free_params)
        run_newton_steps(
            cholesky_factor,
            lasso_and_bounds,
            free_params,
            negative_gradient,
            np.empty_like(negative_gradient),
        )
        new_params[free_set] = free_params.clip(lasso_and_bounds[1], lasso_and_bounds[2])
        step = new_params - self._params
        gradient_change = self._system.multiply(torch.from_numpy(step)).numpy()
        lasso_change = self._lasso_and_bounds[0] * (abs(new_params) - abs(self._params))
        decrease = -float((step * (self._gradient + gradient_change / 2) + lasso_change).sum())
        if not decrease > 0:
            return 0.0
        self._params[:] = new_params
        self._gradient += gradient_change
        return decrease
