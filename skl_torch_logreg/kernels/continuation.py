"""The start of a group lasso fit that has no earlier solution to start from."""

import math
from typing import Any

import numpy as np

from .linalg import Array
from .model import Problem, State, correlate, evaluate, set_penalty
from .newton import Tolerances, Workspace, minimize
from .norms import Groups, by_norm, compute_priorities

_STAGE_FACTOR = 4.0
_STAGE_TOLERANCE = 0.03
_MAX_STAGE_ITERATIONS = 20


def _skip_stages(
    groups: None,
    problem: Problem,
    state: State,
    workspace: Workspace,
    solver: Any,
    penalty: Array,
    alpha: float,
) -> Any:
    return solver


def _run_stages(
    groups: Groups,
    problem: Problem,
    state: State,
    workspace: Workspace,
    solver: Any,
    penalty: Array,
    alpha: float,
) -> Any:
    """Rough fits under penalties that fall to `alpha`, from one at which a group first enters.

    From the null model, a weak penalty would admit far more groups than the optimum has.
    """
    all_parameters, priorities = workspace.all_parameters, workspace.direction
    evaluate(problem, state, workspace.free)
    correlate(problem, all_parameters, state.residuals, state.params, state.gradient)
    compute_priorities(groups, problem.lasso, state.params, state.gradient, priorities)
    factor = 0.0
    for priority in priorities:
        factor = max(factor, priority) if priority < math.inf else factor
    subset, is_continuation, losses = all_parameters, False, np.empty(_MAX_STAGE_ITERATIONS)
    tolerances = Tolerances(_STAGE_TOLERANCE, math.inf, 1.0)
    while (factor := factor / _STAGE_FACTOR) > _STAGE_FACTOR:
        set_penalty(problem, penalty, alpha * factor, workspace.origin)
        solver, subset, is_continuation, _, _, _ = minimize(
            problem,
            state,
            workspace,
            solver,
            subset if is_continuation else all_parameters,
            is_continuation,
            tolerances,
            losses,
        )
    set_penalty(problem, penalty, alpha, workspace.origin)
    return solver


run_stages = by_norm(_skip_stages, _run_stages)
