"""The iteration loop shared by all methods. It alone decides when a fit terminates."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..objective.errors import OutOfRangeError
from ..objective.formulas import VALUE_ERROR
from ..objective.result import Status
from ..objective.tolerance import POLISH_TOLERANCE, Tolerance
from ..operators.dense import EXTENDED_EPSILON_RATIO
from .certifier import GapCertifier, StopProposal
from .continuation import follow_ridge_path, is_nearly_separable
from .line_search import compute_slope, search_line
from .objective import Objective, State
from .precision import FLOAT64, Float64RequiredError, select_precision
from .rounding import RoundingEvaluator
from .selector import MethodSelector
from .separation import SeparationTest
from .starts import solve_in_row_space, solve_on_sample
from .stationarity import is_stationary

_LOGGER = logging.getLogger(__name__)
_MAX_STALLED_ITERATIONS = 3  # consecutive iterations without progress
_MAX_EXTENDED_ENTRIES = 2**22
# Nearly separable classes can need hundreds of damped Newton steps, within the default max_iter.
_SINGLE_STEP_ITERATIONS = 30
_LATE_ITERATION_STEPS = 20


class Solver:
    """Minimises an objective, one call of `iterate` at a time.

    `round_params` maps parameters to those returned to the user, if rounding changes them.

    With a problem axis, the penalty must be a ridge, and the problems advance in lockstep. They
    stall where a single problem would fall back to a more robust method.
    """

    def __init__(
        self,
        objective: Objective,
        tolerance: Tolerance,
        warm_start: Tensor | None = None,
        round_params: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.tolerance, self.status, self._warm_start = tolerance, Status.RUNNING, warm_start
        self._is_batch = bool(objective.data.problem_shape)
        self._precision = select_precision(objective, tolerance)
        self.objective = objective.with_dtype(self._precision.logits)
        self._float64_objective = float64_objective = objective.with_dtype(torch.float64)
        self.selector = MethodSelector(self.objective, self._precision)
        self._certifier = GapCertifier(float64_objective)
        self._rounding = RoundingEvaluator(float64_objective, round_params)
        self.separation = SeparationTest(float64_objective)
        self._should_polish = (
            tolerance.is_strict
            and not self._is_batch
            and objective.costs.has_negligible_hessian_cost
        )
        self._state: State | None = None
        self._min_value = math.inf
        self._round_params, self._value_at_last_stall = round_params, math.inf
        self._should_certify_start = warm_start is not None and tolerance.requires_certificate
        self._min_predicted_decrease, self._stalled_iteration_count = math.inf, 0
        self.allows_continuation = True  # which skips the early iterates
        self.values: list[Any] = []  # the objective after each iteration

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = self._compute_initial_state()
            if is_nearly_separable(self.objective, self._state):
                self.selector.select_for_separable_classes()
        return self._state

    def set_initial_params(self, params: Tensor) -> None:
        """Start at `params`. Unlike `warm_start`, they are kept if the null model is better."""
        state = self.objective.evaluate(params)
        self._state = state if math.isfinite(state.value) else None

    def run(self, max_iterations: int) -> int:
        """Iterate until termination or `max_iterations`, and return the iteration count."""
        while self.status is Status.RUNNING and len(self.values) < max_iterations:
            self.iterate()
        return len(self.values)

    def iterate(self) -> None:
        """Take one accepted step, or late in a fit several, unless the fit terminates first."""
        is_late = len(self.values) >= _SINGLE_STEP_ITERATIONS
        remaining_steps = _LATE_ITERATION_STEPS if is_late else 1
        while self.status is Status.RUNNING and remaining_steps:
            try:
                remaining_steps -= 1 if self._take_step() else 0
            except Float64RequiredError:
                self._switch_to_float64()
            except OutOfRangeError:
                # A sampled or rounded Hessian can be singular where the exact one is not.
                if self._state is None or not self._select_fallback_method():
                    raise
        self.values.append(self.state.value)
        _LOGGER.debug(
            "iteration %d, %s: %s", len(self.values), self.selector.methods[-1], self.values[-1]
        )

    def certify_result(self, returned_params: Tensor | None = None) -> Any:
        """Set the final status and return the certified bound on (value - minimum) / value.

        The bound applies to `returned_params`, by default the last iterate. It is NaN if no
        certificate is available.
        """
        state = self.state
        if self.status is Status.RUNNING:
            self._check_convergence(
                self.tolerance.compute_gap_tolerance(state.value),
                StopProposal(self.selector.total_cost),
            )
        if self.status in (Status.RUNNING, Status.STALLED):
            self.separation.check_recession_direction(state.params)
        if self.separation.features is not None:
            self.status = Status.SEPARATED
        if self.status is Status.SEPARATED or not self._certifier.can_certify(state.params):
            return math.nan
        rounding, is_terminated = self._rounding, self.status is not Status.RUNNING
        is_terminated &= not self._is_batch
        has_rounding_loss = is_terminated and rounding.exceeds_tolerance(
            state, self._certifier.lower_bound, self.tolerance
        )
        # Without a penalty, the optimum can depend on the least significant bits of X.
        if has_rounding_loss or (
            self.status is Status.STALLED and self._float64_objective.may_separate
        ):
            self.status = Status.ROUNDED if rounding.is_float32 else Status.STALLED
        value = rounding.compute_returned_value(state, returned_params)
        return self._certifier.compute_relative_gap(rounding.evaluate_in_float64(state), value)

    def _take_step(self) -> bool:
        """Returns whether the line search accepted a step."""
        before = self.state  # first, because initialisation may change the precision
        objective, step = self.objective, self.selector.step
        unpolished_gap = self.tolerance.compute_target_gap(before.value)
        target_gap = (
            min(unpolished_gap, POLISH_TOLERANCE * before.value)
            if self._should_polish
            else unpolished_gap
        )
        if self._certify_initial_state(target_gap):
            self._reduce_rounding_error()
            return False
        direction = step.compute_direction(before, target_gap)
        slope = compute_slope(objective.penalty, before, direction)
        max_step_size = self.separation.max_step_size
        search_result = search_line(
            objective, before, direction, slope, step.wolfe_curvature_coefficient, max_step_size
        )
        cost = self.selector.record_step(
            1 if search_result is None else search_result.evaluation_count
        )
        if search_result is None:
            self._handle_stall()
            return False
        self._state, predicted_decrease = search_result.state, -slope.total / 2
        self.separation.update(
            before, search_result.state, predicted_decrease, search_result.step_size
        )
        estimated_gap = step.estimate_gap(before, search_result.state, predicted_decrease)
        is_proposed = np.all(estimated_gap <= target_gap) or self.separation.features is not None
        proposal = StopProposal(
            cost, np.sum(estimated_gap), np.sum(estimated_gap) / np.sum(predicted_decrease)
        )
        if is_proposed and self._check_convergence(
            self.tolerance.compute_target_gap(search_result.state.value), proposal
        ):
            self._reduce_rounding_error()
        elif self._has_stalled(np.sum(search_result.state.value), np.sum(predicted_decrease)):
            self._handle_stall()
        elif (
            is_proposed and self._certifier.has_exact_certificate_failed
        ) or self.selector.exceeds_limits():
            self._select_fallback_method()
        return True

    def _certify_initial_state(self, target_gap: float) -> bool:
        """Certify before the first step, only with a penalty, which makes the attempt cheap."""
        is_cheap = self.objective.is_convex and not self.objective.may_separate
        should_certify, self._should_certify_start = self._should_certify_start and is_cheap, False
        return should_certify and self._check_convergence(target_gap, StopProposal(0.0))

    def _check_convergence(self, target_gap: float, proposal: StopProposal) -> bool:
        """Run the convergence test, and set `status` if it passes."""
        state, evaluate_in_float64 = self.state, self._rounding.evaluate_in_float64
        if not self.tolerance.requires_certificate:
            has_converged = True
        elif self.separation.features is not None or not self._certifier.can_certify(state.params):
            has_converged = is_stationary(
                self._float64_objective, evaluate_in_float64(state), self.tolerance.relative
            )
        else:
            has_converged = self._certifier.certify_gap(
                state, evaluate_in_float64, target_gap, proposal
            )
            if has_converged:
                self.separation.check_optimum(
                    evaluate_in_float64(state), self._certifier.has_relaxed_rows
                )
        if has_converged:
            is_separated = self.separation.features is not None
            self.status = Status.SEPARATED if is_separated else Status.CONVERGED
        return has_converged

    def _reduce_rounding_error(self) -> None:
        rounding, is_terminated = self._rounding, self.status in (Status.CONVERGED, Status.STALLED)
        if (
            is_terminated
            and rounding.is_float32
            and self.tolerance.requires_certificate
            and not self._is_batch
        ):
            self._state = rounding.reduce_rounding_error(
                self.state, self._certifier.lower_bound, self.tolerance, _minimize
            )

    def _has_stalled(self, value: float, predicted_decrease: float) -> bool:
        """Record an iteration. True after `_MAX_STALLED_ITERATIONS` of them without progress."""
        min_relative_decrease = max(VALUE_ERROR, torch.finfo(self._precision.logits).eps / 10)
        has_progressed = (
            value < self._min_value * (1 - min_relative_decrease)
            or predicted_decrease < self._min_predicted_decrease / 2
        )
        self._min_predicted_decrease = min(self._min_predicted_decrease, predicted_decrease)
        self._min_value = min(self._min_value, value)
        self._stalled_iteration_count = 0 if has_progressed else self._stalled_iteration_count + 1
        return self._stalled_iteration_count >= _MAX_STALLED_ITERATIONS

    def _handle_stall(self) -> None:
        """A stall does not imply convergence. Try a certificate, float64, then another method."""
        tolerance, value = self.tolerance, self.state.value
        if not self._check_convergence(
            tolerance.compute_target_gap(value), StopProposal(self.selector.total_cost)
        ):
            if self._precision != FLOAT64:
                return self._switch_to_float64()
            if self._select_fallback_method() or self._has_progressed_since_stall():
                return None
            if not self._check_convergence(
                tolerance.compute_gap_tolerance(value), StopProposal(math.inf)
            ):
                if self._switch_to_extended():
                    return None
                self.status = Status.STALLED
        return self._reduce_rounding_error()

    def _has_progressed_since_stall(self) -> bool:
        """If so, the restarted method is retried, since its basis may have been stale."""
        previous, self._value_at_last_stall = self._value_at_last_stall, np.sum(self.state.value)
        return bool(self._value_at_last_stall < 0.99 * previous)

    def _switch_to_extended(self) -> bool:
        data = self._float64_objective.data
        is_small = data.statistics.row_count * data.layout.feature_count <= _MAX_EXTENDED_ENTRIES
        is_applicable = is_small and not (self._rounding.is_float32 or self._is_batch)
        if data.rounding_scale == EXTENDED_EPSILON_RATIO or not is_applicable:
            return False
        self._float64_objective = replace(
            self._float64_objective, data=data.with_extended_precision()
        )
        self._certifier = GapCertifier(self._float64_objective)
        self._rounding = RoundingEvaluator(self._float64_objective, self._round_params)
        self._state = self._float64_objective.evaluate(self.state.params)
        self._switch_to_float64()
        return True

    def _select_fallback_method(self) -> bool:
        has_changed = self.selector.select_next_method()
        if has_changed:
            self._stalled_iteration_count = 0
        return has_changed

    def _switch_to_float64(self) -> None:
        if self._state is not None and self._precision.logits == torch.float32:
            self._state = self._float64_objective.evaluate(self._state.params)
        self.objective = self._float64_objective
        self._precision = FLOAT64
        self._stalled_iteration_count = 0
        self._min_value = math.inf
        self.selector.restart(self.objective, self._precision)

    def _compute_initial_state(self) -> State:
        objective = self.objective
        initial_params = self._solve_subproblem() if self._warm_start is None else self._warm_start
        states = [] if initial_params is None else [objective.evaluate(initial_params)]
        if not (states and np.sum(states[0].value) <= np.sum(objective.null_value)):
            states.insert(0, objective.evaluate(objective.compute_null_params()))
        # A non-finite entry of X propagates to the gradient, so X needs no separate check.
        if not math.isfinite(np.sum(states[0].value) + states[0].gradient.sum().item()):
            if self._precision.logits == torch.float64:
                raise OutOfRangeError
            self._switch_to_float64()
            return self._compute_initial_state()
        return min(states, key=lambda state: np.sum(state.value))

    def _solve_subproblem(self) -> Tensor | None:
        if self._is_batch:
            return None
        objective = self.objective
        start = solve_on_sample(objective, _minimize)
        start = start or solve_in_row_space(objective, self.tolerance, _minimize)
        if start is None:
            return follow_ridge_path(objective, _minimize) if self.allows_continuation else None
        params, start_tolerance = start
        is_accurate = start_tolerance.relative < self.tolerance.relative
        self._should_certify_start = self.tolerance.requires_certificate and is_accurate
        return params


def _minimize(
    objective: Objective, tolerance: Tolerance, max_iterations: int, start: Tensor | None
) -> State:
    solver = Solver(objective, tolerance, start)
    solver.run(max_iterations)
    return solver.state
