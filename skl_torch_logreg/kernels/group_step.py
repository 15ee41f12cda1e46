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
from .linalg import Array, add_scaled, allocate_square, factorize, fill, solve
from .model import (
    Problem,
    State,
    Subset,
    compute_symmetric_hessian,
    estimate_hessian_cost,
    multiply_hessian,
)
from .norms import compute_norm_change, dot_group, get_member_range, project_onto_orthant

_MAX_ROUNDS = TUNING.max_rounds
_MAX_CG_ITERATIONS = TUNING.max_cg_iterations
_PRODUCTS_PER_STEP = TUNING.sweeps_per_step
_MAX_EXPLICIT_PARAMETERS = TUNING.max_kernel_parameters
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


class _Model(NamedTuple):
    """The quadratic model at one iterate."""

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
def create_group_solver(tolerance: float, allows_torch_fallback: bool) -> GroupSolver:
    empty = np.empty((0, 0))
    return GroupSolver(empty, empty, empty, np.empty(0, np.int64), tolerance, 0, NEWTON_CG, 0.0)


def update(solver: GroupSolver, problem: Problem, state: State, subset: Subset) -> GroupSolver:
    """Compute the diagonal at `state`, and the Hessian unless products with X would be faster."""
    diagonal = np.empty((2, len(state.params)))
    compute_centered_diagonal(problem, state, subset, diagonal[0], diagonal[1])
    cost = estimate_hessian_cost(problem, subset, 1, 3.0)  # the free set changes
    hessian, method = np.empty((0, 0)), NEWTON_CG
    is_large = len(subset.positions) > _MAX_EXPLICIT_PARAMETERS
    if is_large or cost > _PRODUCTS_PER_STEP + 2 * solver.product_count:
        cost = _PRODUCTS_PER_STEP
    else:
        hessian, method = compute_symmetric_hessian(problem, state, subset), NEWTON_CHOLESKY
    _, _, factor, positions, tolerance, count, _, _ = solver
    return GroupSolver(hessian, diagonal, factor, positions, tolerance, count, method, cost)


def compute_direction(
    solver: GroupSolver, problem: Problem, state: State, subset: Subset, value: float, out: Array
) -> GroupSolver:
    """It ends once the largest relative violation is about the square of the first one."""
    positions, rows = subset.positions, np.empty((8, len(out)))
    model = _Model(rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7], out)
    for index in range(len(positions)):
        model.params[positions[index]] = state.params[positions[index]]
        model.gradient[positions[index]] = state.gradient[positions[index]]
    free = Subset(np.empty(len(positions), np.int64), np.empty(len(subset.indptr), np.int64))
    violation, free_norm, entering_norm = _compute_residual(solver, problem, subset, model)
    forcing = min(max(violation / 10, solver.tolerance / 5 / violation), 0.1)
    target_norm = forcing * forcing * (free_norm + entering_norm)
    hessian, diagonal, factor, factorized_positions, tolerance, _, method, refresh_cost = solver
    product_count, has_left, is_majorized = 0, False, False
    for _ in range(_MAX_ROUNDS):
        # After a group has left, the others must move first, or it would enter again at once.
        if entering_norm > 0.0 and (is_majorized or not (has_left and free_norm > target_norm)):
            _compute_entering_step(solver, problem, subset, model)
            product_count += _take_step(solver, problem, state, subset, model, False)[0]
            _compute_residual(solver, problem, subset, model)
        free_set = Subset(free.positions[: _select_free_set(problem, subset, model, free)], free[1])
        if is_majorized:  # curvature along the axes too makes each norm's model an upper bound
            fill(model.axes, 0.0)
            factorized_positions = factorized_positions[:0]
        if method == NEWTON_CHOLESKY and not _is_equal(free_set.positions, factorized_positions):
            factor = _factorize(solver, problem, subset, model)
            factorized_positions = free_set.positions.copy()
        iteration_count = _solve_free_set(
            solver, factor, problem, state, subset, free_set, model, target_norm / 2
        )
        if is_majorized or iteration_count > 1 + len(factor) / _SIZE_PER_ITERATION:
            factorized_positions = factorized_positions[:0]
        trial_count, has_moved, has_left = _take_step(
            solver, problem, state, subset, model, not is_majorized
        )
        product_count += iteration_count + trial_count
        if is_majorized and _compute_leaving_step(solver, problem, subset, model):
            product_count += _take_step(solver, problem, state, subset, model, False)[0]
        is_majorized = trial_count > 2 and not is_majorized
        _, free_norm, entering_norm = _compute_residual(solver, problem, subset, model)
        if not (has_moved and free_norm + entering_norm > target_norm):
            break
    for index in range(len(positions)):
        out[positions[index]] = model.params[positions[index]] - state.params[positions[index]]
    if method == NEWTON_CHOLESKY:
        product_count = solver.product_count
    else:
        refresh_cost -= product_count
    factorization = factor, factorized_positions
    return GroupSolver(
        hessian, diagonal, *factorization, tolerance, product_count, method, refresh_cost
    )


@leaf
def _is_equal(left: Array, right: Array) -> bool:
    difference_count = abs(len(left) - len(right))
    for index in range(min(len(left), len(right))):
        difference_count += 0 if left[index] == right[index] else 1
    return difference_count == 0


@leaf
def _compute_residual(
    solver: GroupSolver, problem: Problem, subset: Subset, model: _Model
) -> tuple[float, float, float]:
    """Set `residual` and `curvatures`, which is infinite for a group at zero.

    Returns the largest violation relative to its lasso weight, and the squared norms of the
    residual in the free groups and in the others.
    """
    groups, positions = problem.groups, subset.positions
    params, gradient, inverse = model.params, model.gradient, solver.diagonal[1]
    max_violation = free_norm = entering_norm = 0.0
    for index in range(len(positions)):
        first = positions[index]
        start, stop = get_member_range(groups, first)
        if start == stop:
            continue
        lasso, norm = problem.lasso[first], math.sqrt(dot_group(groups, first, params, params))
        is_free = norm > 0.0 or lasso == 0.0
        curvature = lasso / norm if lasso > 0.0 else 0.0
        factor = 1.0
        if not is_free:
            factor = max(1.0 - lasso / math.sqrt(dot_group(groups, first, gradient, gradient)), 0.0)
        square = scaled_square = 0.0
        for entry in range(start, stop):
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
def _select_free_set(problem: Problem, subset: Subset, model: _Model, out: Subset) -> int:
    count = out.indptr[0] = 0
    for k in range(len(subset.indptr) - 1):
        for index in range(subset.indptr[k], subset.indptr[k + 1]):
            out.positions[count] = subset.positions[index]
            count += 1 if model.curvatures[subset.positions[index]] < math.inf else 0
        out.indptr[k + 1] = count
    return count


@leaf
def _compute_entering_step(
    solver: GroupSolver, problem: Problem, subset: Subset, model: _Model
) -> None:
    """For each group at zero, the minimiser along its residual if the Hessian were diagonal."""
    groups, positions, residual = problem.groups, subset.positions, model.residual
    for index in range(len(positions)):
        start, stop = get_member_range(groups, positions[index])
        square = curvature = 0.0
        for entry in range(start, stop):
            j = groups[1][entry]
            square += residual[j] * residual[j]
            curvature += residual[j] * residual[j] / solver.diagonal[1, j]
        is_entering = square > 0.0 and model.curvatures[positions[index]] == math.inf
        for entry in range(start, stop):
            j = groups[1][entry]
            model.step[j] = residual[j] * square / curvature if is_entering else 0.0
    shift_step(subset, solver.diagonal[0], model.step)


@leaf
def _compute_leaving_step(
    solver: GroupSolver, problem: Problem, subset: Subset, model: _Model
) -> bool:
    """Zero each group that would be optimal at zero if the Hessian were diagonal. True if any."""
    groups, positions, has_step = problem.groups, subset.positions, False
    for index in range(len(positions)):
        start, stop = get_member_range(groups, positions[index])
        square = 0.0
        for entry in range(start, stop):
            j = groups[1][entry]
            gradient_at_zero = model.gradient[j] - model.params[j] / solver.diagonal[1, j]
            square += gradient_at_zero * gradient_at_zero
        is_leaving = math.sqrt(square) < problem.lasso[positions[index]]
        for entry in range(start, stop):
            j = groups[1][entry]
            model.step[j] = -model.params[j] if is_leaving else 0.0
            has_step |= model.step[j] != 0.0
    return has_step


@subroutine
def _multiply(
    solver: GroupSolver,
    problem: Problem,
    state: State,
    subset: Subset,
    scope: Subset,
    vector: Array,
    out: Array,
) -> None:
    """The Hessian of the smooth part, on `scope`. Elsewhere in `subset`, `vector` must be zero."""
    if solver.method == NEWTON_CG:
        multiply_hessian(problem, state, scope, vector, out)
        return
    positions = subset.positions
    product = np.empty(len(positions))
    fill(product, 0.0)
    for index in range(len(positions)):
        if vector[positions[index]] != 0.0:
            add_scaled(product, vector[positions[index]], solver.hessian[index])
    for index in range(len(positions)):
        out[positions[index]] = product[index]


@subroutine
def _solve_free_set(
    solver: GroupSolver,
    factor: Array,
    problem: Problem,
    state: State,
    subset: Subset,
    free_set: Subset,
    model: _Model,
    target_norm: float,
) -> int:
    """Set `step` to the Newton step in `free_set`, and return the number of products."""
    positions, step, residual = free_set.positions, model.step, model.residual
    search, product, preconditioned = model.search, model.product, model.preconditioned
    for index in range(len(subset.positions)):
        step[subset.positions[index]] = search[subset.positions[index]] = 0.0
    squared_norm, iteration_count = 1.0, 0
    while iteration_count < _MAX_CG_ITERATIONS:
        iteration_count += 1
        previous_norm = squared_norm
        if solver.method == NEWTON_CHOLESKY:
            squared_norm = _solve_factorized(factor, positions, model)
        else:
            squared_norm = _precondition(solver, problem, free_set, model)
        for index in range(len(positions)):
            j = positions[index]
            search[j] = squared_norm / previous_norm * search[j] + preconditioned[j]
        _multiply(solver, problem, state, subset, free_set, search, product)
        step_size = squared_norm / _add_norm_curvature(problem, positions, model)
        if not 0.0 < step_size < math.inf:
            break
        residual_norm = 0.0
        for index in range(len(positions)):
            j = positions[index]
            step[j] += step_size * search[j]
            residual[j] -= step_size * product[j]
            residual_norm += residual[j] * residual[j] * solver.diagonal[1, j]
        if not residual_norm > target_norm:
            break
    return iteration_count


@subroutine
def _solve_factorized(factor: Array, positions: Array, model: _Model) -> float:
    solution = np.empty(len(positions))
    for index in range(len(positions)):
        solution[index] = model.residual[positions[index]]
    squared_norm = solve(factor, solution)
    for index in range(len(positions)):
        model.preconditioned[positions[index]] = solution[index]
    return squared_norm


@leaf
def _add_norm_curvature(problem: Problem, positions: Array, model: _Model) -> float:
    """Add the norms' Hessian times `search` to `product`. Returns their dot product afterwards.

    A norm's Hessian is `curvature` times the projection orthogonal to the group's parameters.
    """
    groups, axes, search = problem.groups, model.axes, model.search
    total = 0.0
    for index in range(len(positions)):
        start, stop = get_member_range(groups, positions[index])
        radial = dot_group(groups, positions[index], axes, search)
        for entry in range(start, stop):
            j = groups[1][entry]
            model.product[j] += model.curvatures[j] * (search[j] - radial * axes[j])
            total += model.product[j] * search[j]
    return total


@leaf
def _precondition(solver: GroupSolver, problem: Problem, free_set: Subset, model: _Model) -> float:
    """Solve the diagonal plus the norms' Hessian, by the Sherman-Morrison formula.

    Returns the dot product of `residual` and the result.
    """
    groups, positions, axes = problem.groups, free_set.positions, model.axes
    (means, inverse), out = (solver.diagonal[0], solver.diagonal[1]), model.preconditioned
    for index in range(len(positions)):
        out[positions[index]] = model.residual[positions[index]]
    shift_gradient(free_set, means, out)
    for index in range(len(positions)):
        start, stop = get_member_range(groups, positions[index])
        curvature = model.curvatures[positions[index]]
        numerator = denominator = 0.0
        for entry in range(start, stop):
            j = groups[1][entry]
            fraction = 1.0 / (1.0 + curvature * inverse[j])
            numerator += axes[j] * out[j] * fraction * inverse[j]
            denominator += axes[j] * axes[j] * fraction
        radial = curvature * numerator / denominator if denominator > 0.0 else 0.0
        for entry in range(start, stop):
            j = groups[1][entry]
            out[j] = (out[j] + radial * axes[j]) * inverse[j] / (1.0 + curvature * inverse[j])
    shift_step(free_set, means, out)
    total = 0.0
    for index in range(len(positions)):
        total += out[positions[index]] * model.residual[positions[index]]
    return total


@subroutine
def _factorize(solver: GroupSolver, problem: Problem, subset: Subset, model: _Model) -> Array:
    """The Cholesky factor of the Newton system on the free set."""
    groups, positions, axes = problem.groups, subset.positions, model.axes
    indices, rows, count = np.empty(len(positions), np.int64), np.empty(len(axes), np.int64), 0
    for index in range(len(positions)):
        indices[count], rows[positions[index]] = index, count
        count += 1 if model.curvatures[positions[index]] < math.inf else 0
    factor = allocate_square(count)
    for row in range(count):
        source, target = solver.hessian[indices[row]], factor[row]
        for column in range(row + 1):
            target[column] = source[indices[column]]
    for row in range(count):
        first = positions[indices[row]]
        start, stop = get_member_range(groups, first)
        curvature = model.curvatures[first]
        for entry in range(start, stop):
            j = groups[1][entry]
            target = factor[rows[j]]
            target[rows[j]] += curvature * (1.0 - axes[j] * axes[j])
            for other in range(start, entry):
                i = groups[1][other]
                target[rows[i]] -= curvature * axes[j] * axes[i]
    factorize(factor, count, 1e-11)  # any failure gives a step that `_take_step` rejects
    return factor


@subroutine
def _take_step(
    solver: GroupSolver,
    problem: Problem,
    state: State,
    subset: Subset,
    model: _Model,
    is_projected: bool,
) -> tuple[int, bool, bool]:
    """Backtrack along `step` until the model decreases.

    Returns the number of products, whether the model decreased, and whether a group left.
    """
    groups, positions, params = problem.groups, subset.positions, model.params
    change, product, step_size = model.search, model.product, 1.0
    max_free_step = _compute_max_step(problem, positions, model)
    for trial_count in range(1, _MAX_BACKTRACKS + 1):
        for index in range(len(positions)):
            j = positions[index]
            change[j] = params[j] + step_size * model.step[j]
        if is_projected:
            project_onto_orthant(groups, problem.lasso, positions, params, change)
        for index in range(len(positions)):
            change[positions[index]] -= params[positions[index]]
        _multiply(solver, problem, state, subset, subset, change, product)
        model_change = compute_norm_change(groups, problem.lasso, positions, params, change)
        for index in range(len(positions)):
            j = positions[index]
            model_change += change[j] * (model.gradient[j] + product[j] / 2)
        if model_change < 0.0:
            for index in range(len(positions)):
                j = positions[index]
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
def _compute_max_step(problem: Problem, positions: Array, model: _Model) -> float:
    """The step size at which the first group has no component left along its current direction."""
    groups, max_step = problem.groups, math.inf
    for index in range(len(positions)):
        j = positions[index]
        slope = dot_group(groups, j, model.params, model.step)
        if slope < 0.0 and problem.lasso[j] > 0.0:
            max_step = min(max_step, -dot_group(groups, j, model.params, model.params) / slope)
    return max_step * (1 + 1e-12)
