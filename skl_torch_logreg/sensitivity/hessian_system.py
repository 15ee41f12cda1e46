"""Linear systems in the Hessian of a ridge objective, with or without a problem axis.

A softmax Hessian is singular along a common shift of the intercepts. Every right-hand side must
therefore have zero mean over the classes, and so has every solution.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..objective.tolerance import Tolerance
from ..operators.tensors import read_scalars
from ..solvers.conjugate_gradients import LinearMap, iterate_conjugate_gradients
from ..solvers.newton_system import SmoothSystem, find_basis_at_state
from ..solvers.objective import Objective, State
from ..solvers.precision import FLOAT64, Float64RequiredError, Precision, select_precision
from ..solvers.preconditioners.class_blocks import ClassBlocks
from ..solvers.preconditioners.diagonal import CenteredDiagonal
from ..solvers.preconditioners.mean_hessian import MeanHessian
from ..solvers.preconditioners.sampled_hessian import SampledHessian
from ..solvers.selector import ProblemProperties

_MIN_ITERATION_LIMIT, MAX_BATCH_ITERATIONS, _MAX_ITERATIONS = 20, 200, 5000
_MIN_RELATIVE_ERROR = 1e-24  # in the squared energy norm; about what float64 can resolve


def solve_hessian_system(
    objective: Objective, params: Tensor, rhs: Tensor, tolerance: Tolerance
) -> tuple[Tensor, Any]:
    """Return the solution, and whether each problem's met `tolerance`.

    The tolerance is relative, and applies to the quadratic that the solution minimises.
    """
    precision = select_precision(objective, tolerance)
    solve = partial(_solve_iteratively, params=params, rhs=rhs, tolerance=tolerance)
    if objective.data.problem_shape:
        return solve(objective, FLOAT64, _create_preconditioner, MAX_BATCH_ITERATIONS)
    costs, max_iterations = ProblemProperties(objective).costs, _MAX_ITERATIONS
    if costs.can_factorize:  # stop iterating at the cost of the exact Hessian
        pass_count = costs.estimate_hessian_cost(costs.statistics.row_count) / costs.evaluation_cost
        max_iterations = min(max(int(pass_count), _MIN_ITERATION_LIMIT), _MAX_ITERATIONS)
    try:
        solution, has_converged = solve(
            objective, precision, _create_preconditioner, max_iterations
        )
        if has_converged:
            return solution, True
    except Float64RequiredError:
        pass
    create_fallback = _factorize_hessian if costs.can_factorize else _create_preconditioner
    return solve(objective, FLOAT64, create_fallback, _MAX_ITERATIONS)


def _solve_iteratively(
    objective: Objective,
    precision: Precision,
    create_preconditioner: Callable[[Objective, State, Precision], LinearMap],
    max_iterations: int,
    *,
    params: Tensor,
    rhs: Tensor,
    tolerance: Tolerance,
) -> tuple[Tensor, Any]:
    objective = objective.with_dtype(precision.logits)
    state, center = objective.evaluate(params), objective.layout.center_class_coefficients
    precondition = create_preconditioner(objective, state, precision)
    dtype = precision.hessian_products
    return solve_to_tolerance(
        lambda vector: center(objective.multiply_hessian(state.point, vector.to(dtype)).double()),
        lambda vector: center(precondition(vector)),
        center(rhs),
        tolerance,
        max_iterations,
    )


def solve_to_tolerance(
    multiply: LinearMap,
    precondition: LinearMap,
    rhs: Tensor,
    tolerance: Tolerance,
    max_iterations: int,
) -> tuple[Tensor, Any]:
    """Run conjugate gradients. Return the solution, and whether each problem's has converged."""
    scale = rhs.abs().amax(-1, keepdim=True)
    # A gradient scaler expects an overflow to propagate: that problem's solution becomes NaN.
    (host_scale,) = read_scalars(scale[..., 0])
    solution, has_converged = (
        torch.zeros_like(rhs),
        np.equal(host_scale, 0) | ~np.isfinite(host_scale),
    )
    scale.clamp_min_(torch.finfo(rhs.dtype).tiny)
    relative_error = max(tolerance.relative, _MIN_RELATIVE_ERROR)
    for cg_state in iterate_conjugate_gradients(
        multiply, precondition, rhs / scale, max_iterations
    ):
        solution, error = cg_state.solution, cg_state.estimate_error()
        has_converged = has_converged | (error <= relative_error * cg_state.decrease)
        if np.all(has_converged):
            break
    return solution * scale, has_converged


def _create_preconditioner(objective: Objective, state: State, precision: Precision) -> LinearMap:
    """Without a problem axis, the order is that of `selector.METHODS`."""
    properties = ProblemProperties(objective)
    if objective.data.problem_shape:
        if properties.has_cheap_mean_hessian:
            mean_hessian = MeanHessian(objective, precision)
            mean_hessian.update(state, 0.0, 0)
            return mean_hessian.solve
    elif properties.sampled_hessian_passes > 1 and properties.is_uncorrelated:
        pass
    elif properties.can_sample:
        sampled_hessian = SampledHessian(objective, precision)
        sampled_hessian.update(state, 0.0)
        return sampled_hessian.solve
    elif properties.prefers_class_blocks:
        class_blocks = ClassBlocks(objective, precision, is_newton=True)
        class_blocks.build(state)
        return class_blocks.solve
    return CenteredDiagonal.from_state(objective, state, torch.float64).solve


def _factorize_hessian(objective: Objective, state: State, precision: Precision) -> LinearMap:
    return SmoothSystem.from_basis(objective, state, find_basis_at_state(objective, state)).solve
