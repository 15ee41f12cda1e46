"""Continuation in the ridge, for fits whose classes may be nearly separable.

Under a weak ridge, most rows end with no curvature. Newton's method then takes many damped steps,
each blocked by rows that it did not see. Lowering the ridge in stages keeps every start close to
its optimum, where the coefficients grow almost linearly in the logarithm of the ridge.
"""

import math
from dataclasses import replace

from torch import Tensor

from ..objective.tolerance import Tolerance
from ..operators.shard import Shard
from .objective import Objective, State
from .starts import Solve

_MAX_CURVATURE = 0.25  # p * (1 - p)
_STAGE_FACTOR = 10.0
_MAX_STAGES = 12
_MAX_STAGE_ITERATIONS = 10
_STAGE_TOLERANCE = Tolerance(0.03, requires_certificate=False)
# For one output and for several. Binary fits have a cheap Hessian, and so tolerate weaker ridges.
_MIN_CURVATURE_TO_RIDGE_RATIO = (2000, 5)
_MIN_PENALTY_FRACTION = (0.02, 0.05)  # of the objective
_MAX_ROWS_PER_PARAMETER = 5  # with more, classes are seldom separable


def _estimate_curvature_to_ridge_ratio(objective: Objective) -> float | None:
    """The factor on the ridge at which it would equal one uncertain row's curvature.

    It is None unless the penalty is a weak ridge, there are few rows for each parameter, and exact
    Newton steps are costly.
    """
    data, layout = objective.data, objective.layout
    is_ridge = objective.penalty.is_smooth and objective.has_full_ridge
    is_tall = data.statistics.row_count > _MAX_ROWS_PER_PARAMETER * layout.size
    if not is_ridge or is_tall or data.problem_shape or objective.costs.has_cheap_hessian:
        return None
    if objective.cache.mean_squares is None:
        sums, _, shard_count = data.sum_shards(Shard.compute_even_moments, 100)
        objective.cache.mean_squares = sums[:, 0] / shard_count
    ratios = objective.cache.mean_squares / layout.split(objective.penalty.ridge)[0][:, 0]
    # A few columns in large units cannot separate the classes.
    limit = 100 * ratios[ratios > 0].median()
    ratio = float(_MAX_CURVATURE * ratios.clamp_max(limit).sum().nan_to_num(0.0, 0.0))
    return ratio if ratio > _MIN_CURVATURE_TO_RIDGE_RATIO[layout.output_count > 1] else None


def _is_bounded_by_ridge(objective: Objective, state: State) -> bool:
    """Whether the ridge, rather than misclassified rows, limits the size of the coefficients."""
    penalty_value = objective.penalty.compute_value(state.params).item()
    return bool(
        penalty_value > _MIN_PENALTY_FRACTION[objective.layout.output_count > 1] * state.value
    )


def is_nearly_separable(objective: Objective, state: State) -> bool:
    is_weak = _estimate_curvature_to_ridge_ratio(objective) is not None
    return is_weak and _is_bounded_by_ridge(objective, state)


def follow_ridge_path(objective: Objective, solve: Solve) -> Tensor | None:
    """A starting point from rough fits under stronger ridges, or None if the ridge is strong."""
    curvature_to_ridge_ratio = _estimate_curvature_to_ridge_ratio(objective)
    if curvature_to_ridge_ratio is None:
        return None
    stage_count = min(max(round(math.log(curvature_to_ridge_ratio, _STAGE_FACTOR)), 1), _MAX_STAGES)
    start = previous = None
    for remaining_count in range(stage_count, 0, -1):
        ridge = objective.penalty.ridge * curvature_to_ridge_ratio ** (
            remaining_count / stage_count
        )
        stage = replace(objective, penalty=replace(objective.penalty, ridge=ridge))
        state = solve(stage, _STAGE_TOLERANCE, _MAX_STAGE_ITERATIONS, start)
        if not _is_bounded_by_ridge(stage, state):
            return state.params
        start = state.params if previous is None else 2 * state.params - previous
        previous = state.params
    return start
