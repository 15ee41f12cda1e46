"""The parameters on which a fit with a lasso term iterates. The others stay at zero."""

import math

import numpy as np

from ..objective.tuning import TUNING
from .decorators import leaf
from .linalg import Array
from .model import Problem, Subset, select_parameters
from .norms import compute_priorities


def update_working_set(
    solver: object, problem: Problem, params: Array, gradient: Array, subset: Subset
) -> tuple[Subset, bool]:
    """If a parameter outside `subset` is nonzero or violates optimality, select a new subset.

    It holds the nonzero parameters, and at most as many again of those closest to entering.
    """
    priorities = np.empty(len(params))
    compute_priorities(problem.groups, problem.lasso, params, gradient, priorities)
    nonzero_count = required_count = 0
    for position in range(len(params)):
        nonzero_count += 1 if priorities[position] == math.inf else 0
        required_count += 1 if priorities[position] > 1.0 else 0
    for index in range(len(subset.positions)):
        required_count -= 1 if priorities[subset.positions[index]] > 1.0 else 0
    min_size = TUNING.min_working_set + len(params) // 256  # each growth reads all of X
    is_oversized = len(subset.positions) > 3 * nonzero_count + min_size
    if required_count == 0 and not is_oversized:
        return subset, False
    max_count = nonzero_count + max(nonzero_count, min_size)
    threshold = _find_threshold(priorities, max_count)
    return select_parameters(priorities, threshold, problem.width), True


@leaf
def _find_threshold(priorities: Array, max_count: int) -> float:
    """By bisection, a threshold of at least the margin that about `max_count` priorities reach."""
    lower = threshold = TUNING.working_set_margin
    upper = math.inf
    for _ in range(40):
        count = 0
        for index in range(len(priorities)):
            count += 1 if priorities[index] >= threshold else 0
        if count > max_count:
            lower = threshold
        elif threshold == TUNING.working_set_margin or count > 0.9 * max_count:
            return threshold
        else:
            upper = threshold
        threshold = min(math.sqrt(lower * upper), 4 * lower)
    return lower
