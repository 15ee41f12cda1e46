"""Newton directions without a lasso term: by Cholesky factorisation, or by conjugate gradients.

The solver keeps one approximation of the Hessian: its diagonal, a block for each class, or all of
it. The first two precondition conjugate gradients. It moves to the next one when the products
have cost as much as that would have.
"""

import math
from typing import NamedTuple

import numpy as np

from ..objective.result import NEWTON_CG, NEWTON_CHOLESKY
from ..objective.tuning import TUNING
from .decorators import leaf, subroutine
from .diagonal import center_classes, compute_centered_diagonal, shift_gradient, shift_step
from .linalg import TILE, Array, add_scaled, allocate_square, copy, dot, factorize, fill, solve
from .model import (
    Problem,
    State,
    Subset,
    clear,
    compute_hessian,
    estimate_hessian_cost,
    multiply_hessian,
)

_DIAGONAL, _CLASS_BLOCKS, _FULL = range(3)


class SmoothSolver(NamedTuple):
    factor: Array  # Cholesky factors, or the rows (column means, inverse diagonal)
    level: int
    product_count: int  # over all the conjugate gradients of the current fit
    method: int
    refresh_cost: float  # of `update`, in passes over X


@subroutine
def create_smooth_solver(tolerance: float) -> SmoothSolver:
    return SmoothSolver(np.empty((0, 0)), _DIAGONAL, 0, NEWTON_CHOLESKY, 0.0)


def update(solver: SmoothSolver, problem: Problem, state: State, subset: Subset) -> SmoothSolver:
    """Approximate the Hessian at `state`."""
    width, size, output_count = problem.width, len(state.params), len(state.logits)
    full_cost = estimate_hessian_cost(problem, subset, 1, 1.0)
    block_cost = estimate_hessian_cost(problem, subset, output_count, 1.0)
    budget = (
        TUNING.cg_products_per_step + solver.product_count / 3
    )  # a fit takes about three updates
    is_unpenalized = problem.ridge[0] == 0.0
    if full_cost <= budget or is_unpenalized:
        factor = allocate_square(size)
        compute_hessian(problem, state, subset, factor)
        if not factorize(factor, size, 1e-15) > 0.0:
            factor[0, 0] = math.nan
        return SmoothSolver(factor, _FULL, solver.product_count, NEWTON_CHOLESKY, full_cost)
    if block_cost <= budget:
        padded_width = (width + TILE - 1) // TILE * TILE
        factor = np.empty((output_count * padded_width, padded_width))
        clear(factor)
        compute_hessian(problem, state, subset, factor)
        for k in range(output_count):
            factorize(factor[k * padded_width : (k + 1) * padded_width], width, 1e-10)
        return SmoothSolver(factor, _CLASS_BLOCKS, solver.product_count, NEWTON_CG, block_cost)
    factor = np.empty((2, size))
    compute_centered_diagonal(problem, state, subset, factor[0], factor[1])
    return SmoothSolver(factor, _DIAGONAL, solver.product_count, NEWTON_CG, 1.0)


@leaf
def _precondition(solver: SmoothSolver, subset: Subset, width: int, vector: Array) -> None:
    """In place. The result has no component along the softmax null space."""
    if solver.level == _CLASS_BLOCKS:
        for k in range(len(vector) // width):
            solve(solver.factor[k * solver.factor.shape[1] :], vector[k * width : (k + 1) * width])
        center_classes(subset, vector)
        return
    means, inverse = solver.factor[0], solver.factor[1]
    shift_gradient(subset, means, vector)
    for position in range(len(vector)):
        vector[position] *= inverse[position]
    shift_step(subset, means, vector)


def compute_direction(
    solver: SmoothSolver, problem: Problem, state: State, subset: Subset, value: float, out: Array
) -> SmoothSolver:
    """Conjugate gradients end by Nash's test on the decrease of the quadratic model."""
    size = len(out)
    if solver.level == _FULL:
        for index in range(size):
            out[index] = -state.gradient[index]
        solve(solver.factor, out)
        return solver
    vectors = np.empty((4, size))
    residual, preconditioned, search, product = vectors[0], vectors[1], vectors[2], vectors[3]
    copy(state.gradient, residual)
    fill(out, 0.0)
    fill(search, 0.0)
    squared_norm, total_decrease, iteration = 1.0, 0.0, 0
    while iteration < TUNING.max_cg_iterations:
        iteration += 1
        copy(residual, preconditioned)
        _precondition(solver, subset, problem.width, preconditioned)
        previous_norm, squared_norm = squared_norm, dot(residual, preconditioned)
        for index in range(size):
            search[index] = squared_norm / previous_norm * search[index] - preconditioned[index]
        multiply_hessian(problem, state, subset, search, product)
        step_size = squared_norm / dot(search, product)
        if not step_size > 0.0:
            break
        add_scaled(out, step_size, search)
        add_scaled(residual, step_size, product)
        decrease = step_size * squared_norm
        total_decrease += decrease
        forcing = min(0.5, 2 * math.sqrt(math.sqrt(total_decrease / value)))
        if iteration * decrease <= forcing * total_decrease:
            break
    # The next update is due once the products since the last one have cost as much as it does.
    refresh_cost = solver.refresh_cost - iteration / 2
    product_count = solver.product_count + iteration
    return SmoothSolver(solver.factor, solver.level, product_count, NEWTON_CG, refresh_cost)
