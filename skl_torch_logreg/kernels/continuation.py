"""The start of a group lasso fit that has no earlier solution to start from."""

import math
from typing import Any

import numpy as np

from .linalg import Array
from .model import correlate, evaluate, set_penalty
from .newton import Tolerances, Workspace, dispatch_by_solver, minimize
from .norms import compute_priorities

_STAGE_FACTOR = 4.0
_STAGE_TOLERANCE = 0.03
_MAX_STAGE_ITERATIONS = 20


def _skip_stages(solver: Any, workspace: Workspace, penalty: Array, alpha: float) -> Any:
    return solver


def _run_stages(solver: Any, workspace: Workspace, penalty: Array, alpha: float) -> Any:
    """Rough fits under penalties that fall to `alpha`, from one at which a group first enters.

    From the null model, a weak penalty would admit far more groups than the optimum has.
    """
    problem = workspace.problem
    state = workspace.state
    subset, priorities = workspace.all_parameters, workspace.direction
    evaluate(problem, state, workspace.free)
    correlate(problem, subset, state.residuals, state.params, state.gradient)
    compute_priorities(problem.groups, problem.lasso, state.params, state.gradient, priorities)
    factor = 0.0
    for priority in priorities:
        factor = max(factor, priority) if priority < math.inf else factor
    is_continuation, losses = False, np.empty(_MAX_STAGE_ITERATIONS)
    tolerances = Tolerances(_STAGE_TOLERANCE, math.inf, 1.0)
    while (factor := factor / _STAGE_FACTOR) > _STAGE_FACTOR:
        set_penalty(problem, penalty, alpha * factor, workspace.origin)
        solver, subset, is_continuation, _, _, _ = minimize(
            workspace, solver, subset, is_continuation, tolerances, losses
        )
    set_penalty(problem, penalty, alpha, workspace.origin)
    return solver


run_stages = dispatch_by_solver(_skip_stages, _skip_stages, _run_stages)
