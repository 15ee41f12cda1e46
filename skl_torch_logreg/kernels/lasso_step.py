"""Proximal Newton directions on a working set, with or without an explicit Hessian."""

import math
from typing import NamedTuple

import numpy as np

from ..objective.result import NEWTON_CD, NEWTON_CD_GRAM
from ..objective.tuning import TUNING
from .active_set import minimize_on_free_set, sweep
from .coordinate_descent import run_coordinate_descent
from .decorators import subroutine
from .linalg import Array, add_scaled, allocate_square, extract_submatrix, factorize, fill, is_equal
from .model import (
    Problem,
    State,
    Subset,
    compute_hessian,
    compute_symmetric_hessian,
    estimate_hessian_cost,
    select_parameters,
)
from .norms import compute_norm_value, compute_priorities


class LassoSolver(NamedTuple):
    hessian: Array
    factor: Array  # of the Hessian on the free set
    free_set: Array  # indices into the working set
    tolerance: float
    sweep_count: int  # of coordinate descent, with each earlier direction's count halved
    method: int
    refresh_cost: float  # of `update`, in passes over the working set


@subroutine
def create_lasso_solver(tolerance: float) -> LassoSolver:
    empty = np.empty((0, 0))
    return LassoSolver(empty, empty, np.empty(0, np.int64), tolerance, 0, NEWTON_CD_GRAM, 0.0)


def update(solver: LassoSolver, problem: Problem, state: State, subset: Subset) -> LassoSolver:
    """Compute the Hessian at `state`, unless coordinate descent would be faster without it."""
    cost = estimate_hessian_cost(problem, subset, 1, 3.0)  # the free set changes
    hessian, factor, free_set, tolerance, sweep_count, _, _ = solver
    max_cost = max(TUNING.sweeps_per_step, 2 * sweep_count)
    if cost > max_cost or len(subset.positions) > TUNING.max_kernel_parameters:
        return LassoSolver(hessian, factor, free_set[:0], tolerance, sweep_count, NEWTON_CD, 0.0)
    hessian = compute_symmetric_hessian(problem, state, subset)
    return LassoSolver(hessian, factor, free_set[:0], tolerance, sweep_count, NEWTON_CD_GRAM, cost)


def has_ties(
    solver: LassoSolver,
    problem: Problem,
    state: State,
    subset: Subset,
    has_hessian: bool,
    gradient: Array,
) -> bool:
    """Whether the Hessian is singular in the tied parameters of `solvers.lasso_ties`."""
    priorities = np.empty(len(gradient))
    compute_priorities(problem.groups, problem.lasso, state.params, gradient, priorities)
    tied = select_parameters(priorities, 1.0 - TUNING.tie_margin, problem.width)
    count = len(tied.positions)
    if count > TUNING.max_tied_parameters:
        return False
    indices, found_count = np.empty(len(gradient), np.int64), 0
    for index in range(len(subset.positions)):
        indices[found_count] = index
        found_count += 1 if priorities[subset.positions[index]] >= 1.0 - TUNING.tie_margin else 0
    if has_hessian and solver.method == NEWTON_CD_GRAM and found_count == count:
        factor = extract_submatrix(solver.hessian, indices[:count])
    else:
        factor = allocate_square(count)
        compute_hessian(problem, state, tied, factor)
    return not factorize(factor, count, 1e-13) > TUNING.tie_pivot


def compute_direction(
    solver: LassoSolver, problem: Problem, state: State, subset: Subset, value: float, out: Array
) -> LassoSolver:
    """The factor of the free set is reused for as long as that set stays the same.

    If coordinate descent converges too slowly, there is no direction. The torch solver then
    continues by conjugate gradients.
    """
    positions, size = subset.positions, len(subset.positions)
    hessian, factor, free_set, tolerance, sweep_count, method, refresh_cost = solver
    if method == NEWTON_CD:
        if sweep_count > 1.5 * TUNING.max_sweeps:
            fill(out, math.nan)
            return solver
        # The gap is about the violation times the lasso term.
        norm = compute_norm_value(problem.groups, problem.lasso, positions, state.params)
        min_violation = tolerance / 3 * min(value / norm, 10.0)
        count = run_coordinate_descent(problem, state, subset, min_violation, out)
        sweep_count = count + sweep_count // 2
        return LassoSolver(hessian, factor, free_set, tolerance, sweep_count, method, refresh_cost)
    vectors, limits, free_limits = np.empty((5, size)), np.empty((3, size)), np.empty((3, size))
    params, gradient = vectors[0], vectors[1]
    for index in range(size):
        params[index] = state.params[positions[index]]
        gradient[index] = state.gradient[positions[index]]
        limits[0, index] = problem.lasso[positions[index]]
        limits[1, index] = free_limits[1, index] = -math.inf
        limits[2, index] = free_limits[2, index] = math.inf
    total_decrease = 0.0
    for round_index in range(TUNING.max_rounds):
        decrease = sweep(hessian, limits, params, gradient)
        total_decrease += decrease
        if round_index > 0 and not decrease > 1e-6 * total_decrease:
            break
        sweep(hessian, limits, params, gradient)
        candidates, count = np.empty(size, np.int64), 0
        for index in range(size):
            if params[index] != 0.0 or limits[0, index] == 0.0:
                candidates[count] = index
                count += 1
        if not is_equal(candidates[:count], free_set):
            free_set = candidates[:count]
            factor = extract_submatrix(hessian, free_set)
            if not factorize(factor, count, 1e-11) > 0.0:
                free_set = free_set[:0]
                continue
        free_params, negative_slope = vectors[2][:count], vectors[3][:count]
        for row in range(count):
            index = free_set[row]
            free_params[row] = params[index]
            free_limits[0, row] = limits[0, index]
            negative_slope[row] = -gradient[index] - math.copysign(limits[0, index], params[index])
        fixed_count = minimize_on_free_set(
            factor, free_limits, free_params, negative_slope, vectors[4][:count]
        )
        for row in range(count):
            add_scaled(gradient, free_params[row] - params[free_set[row]], hessian[free_set[row]])
            params[free_set[row]] = free_params[row]
        if fixed_count > 0:
            free_set = free_set[:0]
    for index in range(size):
        out[positions[index]] = params[index] - state.params[positions[index]]
    return LassoSolver(hessian, factor, free_set, tolerance, sweep_count, method, refresh_cost)
