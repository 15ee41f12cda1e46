"""The proximal Newton loop that every kernel runs (Lee, Sun and Saunders, 2014).

Each iteration minimises a quadratic model of the loss plus the penalty, and backtracks along the
result. The model's Hessian is reused for as long as that is faster. Only the gap ends a fit.
"""

import math
from typing import Any, NamedTuple

from ..objective.formulas import VALUE_ERROR, update_damping
from ..objective.result import NEWTON_CD, NEWTON_CG, NEWTON_CHOLESKY
from ..objective.tuning import TUNING
from . import group_step, lasso_step, smooth_step
from .certificate import compute_dual_point, compute_gap
from .decorators import dispatch, leaf, subroutine
from .linalg import Array
from .model import Problem, State, Subset, clear, correlate, damp_curvature, evaluate, multiply
from .norms import compute_norm_change
from .working_set import update_working_set

_MAX_BACKTRACKS = 12
_MAX_HESSIAN_REUSES = 15  # so that the iteration limit is not reached
_SEPARATED_FRACTION = 1e-4  # of the initial objective; only the torch solver reports separation
_MAX_PASSES_PER_ITERATION = 3  # a certificate without a direction, one with it, and the step


class Workspace(NamedTuple):
    """One problem, and the arrays that its iterations overwrite."""

    problem: Problem
    state: State
    all_parameters: Subset
    free: Subset  # the unpenalised parameters
    direction: Array
    origin: Array
    full_gradient: Array  # the latest one that covers all the parameters
    changes: Array  # these two have an entry for each logit
    dual_residuals: Array
    is_cancelled: Array  # of length one


class Tolerances(NamedTuple):
    relative: float
    absolute: float
    polish: float  # the relative decrease that the iterations continue to, if that is smaller


def _keep_working_set(
    solver: Any, problem: Problem, params: Array, gradient: Array, subset: Subset
) -> tuple[Subset, bool]:
    return subset, False


def _report_no_ties(solver: Any, *arguments: Any) -> bool:
    return False


def dispatch_by_solver(smooth: Any, lasso: Any, group: Any) -> Any:
    solver_types = smooth_step.SmoothSolver, lasso_step.LassoSolver, group_step.GroupSolver
    return dispatch(lambda solver: solver_types.index(solver.instance_class), smooth, lasso, group)


_update = dispatch_by_solver(smooth_step.update, lasso_step.update, group_step.update)
_compute_direction = dispatch_by_solver(
    smooth_step.compute_direction, lasso_step.compute_direction, group_step.compute_direction
)
has_ties = dispatch_by_solver(_report_no_ties, lasso_step.has_ties, _report_no_ties)
_update_working_set = dispatch_by_solver(_keep_working_set, update_working_set, update_working_set)


@subroutine
def minimize(
    workspace: Workspace,
    solver: Any,
    subset: Subset,
    is_continuation: bool,
    tolerances: Tolerances,
    values: Array,
) -> tuple[Any, Subset, bool, int, float, float]:
    """Minimise from `state.params`, and write the objective after each iteration to `values`.

    A continuation keeps the `solver`, the working set and `full_gradient` of a similar problem.
    Returns the first two, whether they can be continued, the iteration count, the objective and its
    gap, which may be infinite.
    """
    problem = workspace.problem
    state = workspace.state
    params, gradient, direction = state.params, state.gradient, workspace.direction
    all_parameters, full_gradient = workspace.all_parameters, workspace.full_gradient
    subset = subset if is_continuation else all_parameters
    has_free_coefs = len(workspace.free.positions) > len(state.logits)
    # The estimate of the gap ignores unpenalised parameters.
    always_uses_direction = has_free_coefs or tolerances.polish < 1
    value, loss = evaluate(problem, state, subset)
    separated_value = _SEPARATED_FRACTION * value if has_free_coefs else -1.0
    iteration, stall_count = 0, 0
    needs_full_gradient = not is_continuation
    has_hessian = is_continuation  # on the current working set
    needs_hessian, needs_selection, needs_step = False, True, False
    previous_decrease = previous_estimate = damping = 0.0
    for _ in range(_MAX_PASSES_PER_ITERATION * (len(values) + 1)):
        if workspace.is_cancelled[0] or not separated_value < value < math.inf:
            break
        if needs_full_gradient:
            correlate(problem, all_parameters, state.residuals, params, gradient)
        if needs_selection:
            latest = gradient if needs_full_gradient else full_gradient
            subset, has_changed = _update_working_set(solver, problem, params, latest, subset)
            if has_changed:
                has_hessian, previous_decrease = False, 0.0
        if not needs_full_gradient:
            correlate(problem, subset, state.residuals, params, gradient)
        needs_full_gradient = needs_selection = False
        target = min(tolerances.relative * value, tolerances.absolute)
        polished = min(target, tolerances.polish * value)
        estimate = compute_gap(problem, state, gradient, subset, loss, 0.0)
        is_last = iteration == len(values) or stall_count > 1
        is_promising = estimate <= target and stall_count == 0 and not needs_step
        uses_direction = always_uses_direction or not is_promising
        decrease = 0.0
        if damping > 0.0:
            damp_curvature(problem, state, subset, damping)
        for _ in range(2 if uses_direction else 0):
            needs_hessian = needs_hessian or not has_hessian
            if needs_hessian:
                solver, has_hessian = _update(solver, problem, state, subset), True
            solver = _compute_direction(solver, problem, state, subset, value, direction)
            decrease = _compute_decrease(problem, state, subset, direction)
            rate = decrease / previous_decrease if previous_decrease > 0.0 else 0.0
            reuse_count = min(solver.refresh_cost + 1, _MAX_HESSIAN_REUSES)
            # Keep an old Hessian if it is predicted to finish for less than a new one costs.
            if (
                needs_hessian
                or solver.method == NEWTON_CG
                or decrease * rate**reuse_count <= polished * target / value
            ):
                break
            needs_hessian = True
        if damping > 0.0:
            evaluate(problem, state, subset)
        contraction = min(estimate / previous_estimate, 1.0) if previous_estimate > 0.0 else 1.0
        is_near = decrease <= polished and estimate * contraction <= target
        if is_last or (is_near and not needs_step):
            gap, is_outside = _certify(workspace, subset, uses_direction, loss, target)
            if gap <= target:
                return solver, subset, has_hessian, iteration, value, gap
            if is_outside and not is_last:
                needs_selection, needs_hessian, needs_step = True, False, True
                previous_decrease = previous_estimate = 0.0
                continue
        if is_last or not decrease >= 0.0:
            break
        if not uses_direction:
            stall_count = 1
            continue
        # The curvature falls with the loss, so a Newton step with a large decrease is too short.
        relative_decrease = decrease / value
        is_smooth = problem.groups is None and solver.method in (NEWTON_CHOLESKY, NEWTON_CG)
        step_size = 1.0 + min(1.5 * relative_decrease, 1.0) if is_smooth else 1.0
        previous_value = value
        value, loss = _backtrack(workspace, subset, step_size, value, decrease)
        values[iteration] = value
        iteration += 1
        needs_step = False
        has_progressed = (
            value < previous_value * (1 - VALUE_ERROR) or decrease < previous_decrease / 2
        )
        stall_count = 0 if has_progressed or previous_decrease == 0.0 else stall_count + 1
        achieved_fraction = (previous_value - value) / (decrease / 2)
        previous_damping = damping
        damping = update_damping(damping, achieved_fraction, relative_decrease / 2)
        is_far = relative_decrease > TUNING.far_decrease or damping > previous_damping
        needs_hessian = is_far or solver.refresh_cost <= 1.0
        needs_full_gradient = needs_selection = is_far or solver.method == NEWTON_CD
        previous_decrease, previous_estimate = decrease, estimate
    return solver, subset, False, iteration, value, math.inf


@leaf
def _compute_decrease(problem: Problem, state: State, subset: Subset, direction: Array) -> float:
    """Minus the directional derivative, with the lasso term's chord in place of its slope."""
    positions = subset.positions
    change = compute_norm_change(problem.groups, problem.lasso, positions, state.params, direction)
    for position in positions:
        change += state.gradient[position] * direction[position]
    return abs(change)


@leaf
def _backtrack(
    workspace: Workspace, subset: Subset, step_size: float, initial_value: float, decrease: float
) -> tuple[float, float]:
    """Move to the first point that satisfies the Armijo condition, or else stay."""
    positions = subset.positions
    state = workspace.state
    for index in range(len(positions)):
        workspace.origin[index] = state.params[positions[index]]
    for trial_count in range(_MAX_BACKTRACKS + 1):
        step_size = step_size if trial_count < _MAX_BACKTRACKS else 0.0
        for index in range(len(positions)):
            step = step_size * workspace.direction[positions[index]] if step_size > 0.0 else 0.0
            state.params[positions[index]] = workspace.origin[index] + step
        value, loss = evaluate(workspace.problem, state, subset)
        if value <= initial_value * (1 + VALUE_ERROR) - 0.2 * step_size * decrease:
            break
        step_size *= 0.4
    return value, loss


@subroutine
def _certify(
    workspace: Workspace, subset: Subset, uses_direction: bool, loss: float, target: float
) -> tuple[float, bool]:
    """The duality gap, and whether only parameters outside `subset` make it exceed `target`."""
    problem, state, _, free, direction, scratch, gradient, changes, residuals, _ = workspace
    clear(changes)
    if uses_direction:
        multiply(problem, subset, direction, changes)
    divergence = compute_dual_point(problem, state, free, changes, residuals, scratch)
    is_partial = len(subset.positions) < len(gradient)
    for scope in (subset, workspace.all_parameters):
        correlate(problem, scope, residuals, state.params, gradient)
        gap = compute_gap(problem, state, gradient, scope, loss, divergence)
        if not (is_partial and gap <= target):
            break
        is_partial = False
    return gap, len(scope.positions) > len(subset.positions)
