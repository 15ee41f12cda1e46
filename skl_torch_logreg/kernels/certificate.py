"""The duality gap of `objective.formulas`, for one problem in a kernel.

It proves only well-conditioned problems. Collinear or separating columns without a penalty give an
infinite gap, and the torch solver takes over.
"""

import math

from ..objective.formulas import DIVERGENCE_FACTOR, MAX_LOGIT_CHANGE, bound_shrunk_divergence
from . import scalar_math as xp
from .decorators import leaf, subroutine
from .linalg import Array, add_scaled, allocate_square, dot, factorize, solve_subset
from .model import Problem, State, Subset, apply_curvature, compute_hessian, correlate, multiply
from .norms import compute_penalty_gap

_MIN_PIVOT = 1e-8  # so far above rounding error that no column is collinear, even in float32


@leaf
def compute_gap(
    problem: Problem, state: State, gradient: Array, subset: Subset, loss: float, divergence: float
) -> float:
    """The gap in `subset`, at a dual point that has this `gradient` and this `divergence`."""
    gap, shrinkage = compute_penalty_gap(
        problem.groups, problem, state.params, gradient, subset.positions
    )
    pearson = _compute_pearson_statistic(problem, state) if shrinkage > 0.0 else 0.0
    return gap + bound_shrunk_divergence(xp, divergence, shrinkage, loss, pearson)


@leaf
def _compute_pearson_statistic(problem: Problem, state: State) -> float:
    """The weighted sum of the odds against each row's label."""
    weights, errors = problem.weights, state.residuals[0]
    total = 0.0
    if len(state.residuals) > 1:
        for i in range(len(weights)):
            error = abs(state.residuals[problem.labels[i], i])
            total += weights[i] * error / xp.clip(weights[i] - error, 1e-300, math.inf)
        return total
    for i in range(len(weights)):
        error = abs(errors[i])
        total += weights[i] * error / xp.clip(weights[i] - error, 1e-300, math.inf)
    return total


@subroutine
def compute_dual_point(
    problem: Problem, state: State, free: Subset, changes: Array, residuals: Array, scratch: Array
) -> float:
    """Write sample_weight * (q - y) to `residuals`, and return a bound on the divergence.

    q is p after the logit `changes`, to which the Newton step in the `free` parameters is added.
    """
    size = len(free.positions)
    if size > 0:
        _linearize(problem, state, changes, residuals)
        correlate(problem, free, residuals, state.params, scratch)
        factor = allocate_square(size)
        compute_hessian(problem, state, free, factor)
        if not factorize(factor, size, 0.0) > _MIN_PIVOT:
            return math.inf
        solve_subset(factor, free.positions, scratch, -1.0, scratch)
        multiply(problem, free, scratch, changes)
    squared_norm = _linearize(problem, state, changes, residuals)
    excess_count = 0
    for k in range(len(changes)):
        class_changes, weights = changes[k], problem.weights
        for i in range(len(class_changes)):
            is_bounded = (abs(class_changes[i]) <= MAX_LOGIT_CHANGE) | (weights[i] == 0.0)
            excess_count += 0 if is_bounded else 1
    return math.inf if excess_count > 0 else DIVERGENCE_FACTOR * abs(squared_norm)


@leaf
def _linearize(problem: Problem, state: State, changes: Array, residuals: Array) -> float:
    """The residuals after `changes`, to first order. Returns the changes' squared Hessian norm."""
    apply_curvature(problem, state, changes, residuals)
    squared_norm = 0.0
    for k in range(len(changes)):
        squared_norm += dot(changes[k], residuals[k])
        add_scaled(residuals[k], 1.0, state.residuals[k])
    return squared_norm
