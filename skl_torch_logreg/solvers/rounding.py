"""Rounding of the solver's parameters to the dtype that is returned to the user."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..objective.tolerance import Tolerance
from ..operators.shard import Block, Point
from .newton_system import FreeSetSystem
from .objective import Objective, State
from .starts import Solve


class RoundingEvaluator:
    """Evaluates the float64 `objective` before and after rounding, and caches the results."""

    def __init__(
        self, objective: Objective, round_params: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._objective, self._round_params = objective, round_params
        self.is_float32 = objective.data.resolution > torch.finfo(torch.float64).eps
        self._cached_state: State | None = None
        self._float64_state: State | None = None
        self._returned_value: float | None = None

    def evaluate_in_float64(self, state: State) -> State:
        """Return `state` in float64. A float32 state is re-evaluated at its rounded parameters."""
        if state is not self._cached_state or self._float64_state is None:
            self._cached_state, self._float64_state, self._returned_value = state, state, None
            if state.dtype == torch.float32:
                self._float64_state = self._objective.evaluate(self._apply_rounding(state.params))
            if state.dtype == torch.float32 or self._round_params is None:
                self._returned_value = self._float64_state.value
        return self._float64_state

    def compute_returned_value(self, state: State, returned_params: Tensor | None = None) -> float:
        self.evaluate_in_float64(state)
        if returned_params is not None:
            return self._objective.compute_value(returned_params)
        if self._returned_value is None:
            self._returned_value = self._objective.compute_value(self._apply_rounding(state.params))
        return self._returned_value

    def exceeds_tolerance(self, state: State, lower_bound: float, tolerance: Tolerance) -> bool:
        """Whether the gap of `state` after rounding exceeds `tolerance`."""
        value = self.compute_returned_value(state)
        gap_tolerance = tolerance.get_relative_tolerance(self.is_float32) * value
        float64_value = self.evaluate_in_float64(state).value
        return (
            value - (lower_bound if float64_value - lower_bound <= gap_tolerance else float64_value)
            > gap_tolerance
        )

    def reduce_rounding_error(
        self, state: State, lower_bound: float, tolerance: Tolerance, solve: Solve
    ) -> State:
        """If rounding `state` to float32 exceeds `tolerance`, look for one with a lower value."""
        if (
            self.exceeds_tolerance(state, lower_bound, tolerance)
            and self._objective.costs.can_factorize
        ):
            state = self._round_if_better(state, self._objective, self.evaluate_in_float64(state))
        if self.exceeds_tolerance(state, lower_bound, tolerance):
            regularized_objective = _add_rounding_ridge(self._objective)
            solution = solve(
                regularized_objective, replace(tolerance, requires_certificate=False), 100, None
            )
            state = self._round_if_better(
                state, regularized_objective, regularized_objective.evaluate(solution.params)
            )
        return state

    def _round_if_better(self, state: State, objective: Objective, optimum: State) -> State:
        can_factorize = objective.costs.can_factorize
        params = round_to_float32(objective, optimum) if can_factorize else optimum.params
        rounded = self._objective.evaluate(self._apply_rounding(params))
        if not rounded.value < self.compute_returned_value(state):
            return state
        self._cached_state, self._returned_value = rounded, rounded.value  # keep `_float64_state`
        return rounded

    def _apply_rounding(self, params: Tensor) -> Tensor:
        return params if self._round_params is None else self._round_params(params)


def _add_rounding_ridge(objective: Objective) -> Objective:
    """Add a ridge equal to the expected loss increase from rounding the coefficients.

    The resulting optimum does not depend on digits that rounding removes.
    """
    data, ridge = objective.data, objective.penalty.ridge.clone()
    hessian_diagonal = data.sum_blocks(
        Block.compute_hessian_diagonal, Point(objective.compute_null_params())
    )
    if data.center is not None:
        hessian_diagonal += data.center[:, None].square() * data.total_weight / 4
    variance = data.resolution**2 / 12  # of a rounding error, relative to the number
    objective.layout.split(ridge)[0].add_(hessian_diagonal.mean(1, keepdim=True), alpha=variance)
    return Objective(data, replace(objective.penalty, ridge=ridge))


def round_to_float32(objective: Objective, state: State) -> Tensor:
    """Babai's nearest-plane algorithm: round sequentially and compensate in the other parameters.

    It helps where large terms cancel, such as those of a year and its square. The parameters whose
    rounding error changes the logits most are rounded first.
    """
    layout = objective.layout
    centering = objective.data.centering
    raw = centering.to_original_params(state.params.clone())
    if layout.output_count > 1 and objective.has_free_intercepts:
        raw[layout.coef_count :] -= raw[layout.coef_count :].mean()
    free_set = objective.penalty.compute_free_set_mask(state.params).nonzero()[:, 0]
    # A square root of the Hessian in the raw parameters, since those are rounded.
    root = raw.new_zeros(len(free_set), len(raw))
    norm_hessian = objective.penalty.compute_norm_hessian(state.params)
    system = FreeSetSystem.from_state(objective, state)
    root[:, free_set] = system.factorize(free_set, norm_hessian).T
    centering.to_uncentered_gradient(root)
    order = free_set[(raw.abs() * root.norm(dim=0))[free_set].argsort()]
    upper = torch.linalg.qr(root[:, order], mode="r").R.numpy(force=True)
    unrounded = raw[order].numpy(force=True)
    rounded = unrounded.copy()
    for i in reversed(range(len(order))):
        errors = rounded[i + 1 :] - unrounded[i + 1 :]
        rounded[i] = np.float32(unrounded[i] - upper[i, i + 1 :] @ errors / upper[i, i])
    raw[order] = torch.from_numpy(rounded).to(raw.device)
    return objective.penalty.clip(centering.to_centered_params(raw))
