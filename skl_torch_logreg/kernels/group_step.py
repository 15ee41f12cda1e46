"""Proximal Newton directions for a group lasso, by an active-set method on the working set.

The penalty is smooth in the groups that are not zero, so those take Newton steps. A group leaves
when a step would take it through zero, and enters by a gradient step. Every step needs only
products with the Hessian, which is explicit if that is faster.

A Newton step overshoots where a small group has to turn. The next step then minimises an upper
bound of the norms, as in iteratively reweighted least squares, and so always has its full length.

Vectors have an entry for each parameter, but are valid only on the working set.
"""

import math
from typing import NamedTuple

import numpy as np

from ..objective.result import NEWTON_CG, NEWTON_CHOLESKY
from ..objective.tuning import TUNING
from .decorators import leaf, subroutine
from .diagonal import compute_centered_diagonal, shift_gradient, shift_step
from .linalg import Array, add_scaled, extract_submatrix, factorize, fill, is_equal, solve_subset
from .model import (
    Problem,
    State,
    Subset,
    compute_symmetric_hessian,
    estimate_hessian_cost,
    multiply_hessian,
)
from .norms import Groups, compute_norm_change, dot_group, get_member_range, project_onto_orthant

_MAX_BACKTRACKS = 20
_SIZE_PER_ITERATION = 40  # a factorisation of this size costs about one iteration with the factor


class GroupSolver(NamedTuple):
    hessian: Array  # on the working set, or empty
    diagonal: Array  # the rows (column means, inverse diagonal)
    factor: Array  # of an earlier system on `factorized_positions`, which preconditions later ones
    factorized_positions: Array
    tolerance: float
    product_count: int  # in the latest direction without an explicit Hessian
    method: int
    refresh_cost: float  # of `update`, in passes over the working set


class _Hessian(NamedTuple):
    """Of the smooth part. It is explicit in `solver`, or else defined by `problem` and `state`."""

    solver: GroupSolver
    problem: Problem
    state: State


class _Model(NamedTuple):
    """The quadratic model at one iterate, and the groups' norms."""

    groups: Groups
    lasso: Array
    subset: Subset  # the working set
    diagonal: Array  # as in `GroupSolver`
    params: Array
    gradient: Array  # without the groups' norms
    residual: Array  # the negative subgradient of least norm
    curvatures: Array  # lasso / norm, for a nonzero group
    axes: Array  # the unit vector of a nonzero group, along which its norm has no curvature
    step: Array
    search: Array  # scratch space, as are the next
    product: Array
    preconditioned: Array


@subroutine
def create_group_solver(tolerance: float) -> GroupSolver:
    empty = np.empty((0, 0))
    return GroupSolver(empty, empty, empty, np.empty(0, np.int64), tolerance, 0, NEWTON_CG, 0.0)


def update(solver: GroupSolver, problem: Problem, state: State, subset: Subset) -> GroupSolver:
    """Compute the diagonal at `state`, and the Hessian unless products with X would be faster."""
    diagonal = np.empty((2, len(state.params)))
    compute_centered_diagonal(problem, state, subset, diagonal[0], diagonal[1])
    cost = estimate_hessian_cost(problem, subset, 1, 3.0)  # the free set changes
    hessian, method = np.empty((0, 0)), NEWTON_CG
    is_large = len(subset.positions) > TUNING.max_kernel_parameters
    if is_large or cost > TUNING.sweeps_per_step + 2 * solver.product_count:
        cost = TUNING.sweeps_per_step
    else:
        hessian, method = compute_symmetric_hessian(problem, state, subset), NEWTON_CHOLESKY
    _, _, factor, positions, tolerance, count, _, _ = solver
    return GroupSolver(hessian, diagonal, factor, positions, tolerance, count, method, cost)


def compute_direction(
    solver: GroupSolver, problem: Problem, state: State, subset: Subset, value: float, out: Array
) -> GroupSolver:
    """It ends once the largest relative violation is about the square of the first one."""
    positions, rows = subset.positions, np.empty((8, len(out)))
    vectors = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7], out
    model = _Model(problem.groups, problem.lasso, subset, solver.diagonal, *vectors)
    operator = _Hessian(solver, problem, state)
    for j in positions:
        model.params[j] = state.params[j]
        model.gradient[j] = state.gradient[j]
    free = Subset(np.empty(len(positions), np.int64), np.empty(len(subset.indptr), np.int64))
    violation, free_norm, entering_norm = _compute_residual(model)
    forcing = min(max(violation / 10, solver.tolerance / 5 / violation), 0.1)
    target_norm = forcing * forcing * (free_norm + entering_norm)
    hessian, diagonal, factor, factorized_positions, tolerance, _, method, refresh_cost = solver
    product_count, has_left, is_majorized = 0, False, False
    for _ in range(TUNING.max_rounds):
        # After a group has left, the others must move first, or it would enter again at once.
        if entering_norm > 0.0 and (is_majorized or not (has_left and free_norm > target_norm)):
            _compute_entering_step(model)
            product_count += _take_step(operator, model, False)[0]
            _compute_residual(model)
        free_set = Subset(free.positions[: _select_free_set(model, free)], free[1])
        if is_majorized:  # curvature along the axes too makes each norm's model an upper bound
            fill(model.axes, 0.0)
            factorized_positions = factorized_positions[:0]
        if method == NEWTON_CHOLESKY and not is_equal(free_set.positions, factorized_positions):
            factor = _factorize(hessian, model)
            factorized_positions = free_set.positions.copy()
        iteration_count = _solve_free_set(operator, model, factor, free_set, target_norm / 2)
        if is_majorized or iteration_count > 1 + len(factor) / _SIZE_PER_ITERATION:
            factorized_positions = factorized_positions[:0]
        trial_count, has_moved, has_left = _take_step(operator, model, not is_majorized)
        product_count += iteration_count + trial_count
        if is_majorized and _compute_leaving_step(model):
            product_count += _take_step(operator, model, False)[0]
        is_majorized = trial_count > 2 and not is_majorized
        _, free_norm, entering_norm = _compute_residual(model)
        if not (has_moved and free_norm + entering_norm > target_norm):
            break
    for j in positions:
        out[j] = model.params[j] - state.params[j]
    if method == NEWTON_CHOLESKY:
        product_count = solver.product_count
    else:
        refresh_cost -= product_count
    factorization = factor, factorized_positions
    return GroupSolver(
        hessian, diagonal, *factorization, tolerance, product_count, method, refresh_cost
    )


@leaf
def _compute_residual(model: _Model) -> tuple[float, float, float]:
    """Set `residual` and `curvatures`, which is infinite for a group at zero.

    Returns the largest violation relative to its lasso weight, and the squared norms of the
    residual in the free groups and in the others.
    """
    groups = model.groups
    params, gradient, inverse = model.params, model.gradient, model.diagonal[1]
    max_violation = free_norm = entering_norm = 0.0
    for first in model.subset.positions:
        entries = get_member_range(groups, first)
        if len(entries) == 0:
            continue
        lasso, norm = model.lasso[first], math.sqrt(dot_group(groups, first, params, params))
        is_free = norm > 0.0 or lasso == 0.0
        curvature = lasso / norm if lasso > 0.0 else 0.0
        factor = 1.0
        if not is_free:
            factor = max(1.0 - lasso / math.sqrt(dot_group(groups, first, gradient, gradient)), 0.0)
        square = scaled_square = 0.0
        for entry in entries:
            j = groups[1][entry]
            residual = -factor * gradient[j] - (curvature * params[j] if is_free else 0.0)
            model.residual[j], model.curvatures[j] = residual, curvature
            model.axes[j] = params[j] / norm if norm > 0.0 else 0.0
            square += residual * residual
            scaled_square += residual * residual * inverse[j]
        free_norm += scaled_square if is_free else 0.0
        entering_norm += 0.0 if is_free else scaled_square
        max_violation = max(max_violation, math.sqrt(square) / lasso if lasso > 0.0 else 0.0)
    return max_violation, free_norm, entering_norm


@leaf
def _select_free_set(model: _Model, out: Subset) -> int:
    subset = model.subset
    count = out.indptr[0] = 0
    for k in range(len(subset.indptr) - 1):
        for index in range(subset.indptr[k], subset.indptr[k + 1]):
            out.positions[count] = subset.positions[index]
            count += 1 if model.curvatures[subset.positions[index]] < math.inf else 0
        out.indptr[k + 1] = count
    return count


@leaf
def _compute_entering_step(model: _Model) -> None:
    """For each group at zero, the minimiser along its residual if the Hessian were diagonal."""
    groups, residual = model.groups, model.residual
    for first in model.subset.positions:
        entries = get_member_range(groups, first)
        square = curvature = 0.0
        for entry in entries:
            j = groups[1][entry]
            square += residual[j] * residual[j]
            curvature += residual[j] * residual[j] / model.diagonal[1, j]
        is_entering = square > 0.0 and model.curvatures[first] == math.inf
        for entry in entries:
            j = groups[1][entry]
            model.step[j] = residual[j] * square / curvature if is_entering else 0.0
    shift_step(model.subset, model.diagonal[0], model.step)


@leaf
def _compute_leaving_step(model: _Model) -> bool:
    """Zero each group that would be optimal at zero if the Hessian were diagonal. True if any."""
    groups = model.groups
    has_step = False
    for first in model.subset.positions:
        entries = get_member_range(groups, first)
        square = 0.0
        for entry in entries:
            j = groups[1][entry]
            gradient_at_zero = model.gradient[j] - model.params[j] / model.diagonal[1, j]
            square += gradient_at_zero * gradient_at_zero
        is_leaving = math.sqrt(square) < model.lasso[first]
        for entry in entries:
            j = groups[1][entry]
            model.step[j] = -model.params[j] if is_leaving else 0.0
            has_step |= model.step[j] != 0.0
    return has_step


@subroutine
def _multiply(hessian: _Hessian, model: _Model, scope: Subset) -> None:
    """Set `product` to `hessian` times `search` on `scope`, outside which `search` must be zero."""
    if hessian.solver.method == NEWTON_CG:
        multiply_hessian(hessian.problem, hessian.state, scope, model.search, model.product)
        return
    positions = model.subset.positions
    product = np.empty(len(positions))
    fill(product, 0.0)
    for index in range(len(positions)):
        if model.search[positions[index]] != 0.0:
            add_scaled(product, model.search[positions[index]], hessian.solver.hessian[index])
    for index in range(len(positions)):
        model.product[positions[index]] = product[index]


@subroutine
def _solve_free_set(
    hessian: _Hessian, model: _Model, factor: Array, free_set: Subset, target_norm: float
) -> int:
    """Set `step` to the Newton step in `free_set`, and return the number of products."""
    positions, step, residual = free_set.positions, model.step, model.residual
    search, product, preconditioned = model.search, model.product, model.preconditioned
    for j in model.subset.positions:
        step[j] = search[j] = 0.0
    squared_norm, iteration_count = 1.0, 0
    while iteration_count < TUNING.max_cg_iterations:
        iteration_count += 1
        previous_norm = squared_norm
        if hessian.solver.method == NEWTON_CHOLESKY:
            squared_norm = solve_subset(factor, positions, residual, 1.0, preconditioned)
        else:
            squared_norm = _precondition(model, free_set)
        for j in positions:
            search[j] = squared_norm / previous_norm * search[j] + preconditioned[j]
        _multiply(hessian, model, free_set)
        step_size = squared_norm / _add_norm_curvature(model, positions)
        if not 0.0 < step_size < math.inf:
            break
        residual_norm = 0.0
        for j in positions:
            step[j] += step_size * search[j]
            residual[j] -= step_size * product[j]
            residual_norm += residual[j] * residual[j] * model.diagonal[1, j]
        if not residual_norm > target_norm:
            break
    return iteration_count


@leaf
def _add_norm_curvature(model: _Model, positions: Array) -> float:
    """Add the norms' Hessian times `search` to `product`. Returns their dot product afterwards.

    A norm's Hessian is `curvature` times the projection orthogonal to the group's parameters.
    """
    groups, axes, search = model.groups, model.axes, model.search
    total = 0.0
    for first in positions:
        radial = dot_group(groups, first, axes, search)
        for entry in get_member_range(groups, first):
            j = groups[1][entry]
            model.product[j] += model.curvatures[j] * (search[j] - radial * axes[j])
            total += model.product[j] * search[j]
    return total


@leaf
def _precondition(model: _Model, free_set: Subset) -> float:
    """Solve the diagonal plus the norms' Hessian, by the Sherman-Morrison formula.

    Returns the dot product of `residual` and the result.
    """
    groups, positions, axes = model.groups, free_set.positions, model.axes
    means, inverse, out = model.diagonal[0], model.diagonal[1], model.preconditioned
    for j in positions:
        out[j] = model.residual[j]
    shift_gradient(free_set, means, out)
    for first in positions:
        entries = get_member_range(groups, first)
        curvature = model.curvatures[first]
        numerator = denominator = 0.0
        for entry in entries:
            j = groups[1][entry]
            fraction = 1.0 / (1.0 + curvature * inverse[j])
            numerator += axes[j] * out[j] * fraction * inverse[j]
            denominator += axes[j] * axes[j] * fraction
        radial = curvature * numerator / denominator if denominator > 0.0 else 0.0
        for entry in entries:
            j = groups[1][entry]
            out[j] = (out[j] + radial * axes[j]) * inverse[j] / (1.0 + curvature * inverse[j])
    shift_step(free_set, means, out)
    total = 0.0
    for j in positions:
        total += out[j] * model.residual[j]
    return total


@subroutine
def _factorize(hessian: Array, model: _Model) -> Array:
    """The Cholesky factor of the Newton system on the free set."""
    groups, positions, axes = model.groups, model.subset.positions, model.axes
    indices, rows, count = np.empty(len(positions), np.int64), np.empty(len(axes), np.int64), 0
    for index in range(len(positions)):
        indices[count], rows[positions[index]] = index, count
        count += 1 if model.curvatures[positions[index]] < math.inf else 0
    factor = extract_submatrix(hessian, indices[:count])
    for row in range(count):
        first = positions[indices[row]]
        curvature = model.curvatures[first]
        for entry in get_member_range(groups, first):
            j = groups[1][entry]
            target = factor[rows[j]]
            target[rows[j]] += curvature * (1.0 - axes[j] * axes[j])
            for other in range(groups[0][first], entry):
                i = groups[1][other]
                target[rows[i]] -= curvature * axes[j] * axes[i]
    factorize(factor, count, 1e-11)  # any failure gives a step that `_take_step` rejects
    return factor


@subroutine
def _take_step(hessian: _Hessian, model: _Model, is_projected: bool) -> tuple[int, bool, bool]:
    """Backtrack along `step` until the model decreases.

    Returns the number of products, whether the model decreased, and whether a group left.
    """
    groups, positions, params = model.groups, model.subset.positions, model.params
    change, product, step_size = model.search, model.product, 1.0
    max_free_step = _compute_max_step(model)
    for trial_count in range(1, _MAX_BACKTRACKS + 1):
        for j in positions:
            change[j] = params[j] + step_size * model.step[j]
        if is_projected:
            project_onto_orthant(groups, model.lasso, positions, params, change)
        for j in positions:
            change[j] -= params[j]
        _multiply(hessian, model, model.subset)
        model_change = compute_norm_change(groups, model.lasso, positions, params, change)
        for j in positions:
            model_change += change[j] * (model.gradient[j] + product[j] / 2)
        if model_change < 0.0:
            for j in positions:
                params[j] += change[j]
                model.gradient[j] += product[j]
            return trial_count, True, step_size >= max_free_step
        if not model_change > 0.0:
            break
        # A long step can remove many groups at once. The shortest removes only the first.
        if step_size > max_free_step and (trial_count >= 3 or 0.3 * step_size < max_free_step):
            step_size = max_free_step
        else:
            step_size *= 0.3
    return trial_count, False, False


@leaf
def _compute_max_step(model: _Model) -> float:
    """The step size at which the first group has no component left along its current direction."""
    groups, max_step = model.groups, math.inf
    for j in model.subset.positions:
        slope = dot_group(groups, j, model.params, model.step)
        if slope < 0.0 and model.lasso[j] > 0.0:
            max_step = min(max_step, -dot_group(groups, j, model.params, model.params) / slope)
    return max_step * (1 + 1e-12)
