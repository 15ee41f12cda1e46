"""Linear systems in the Hessian of a ridge objective, with or without a problem axis.

A softmax Hessian is singular along a common shift of the intercepts. Every right-hand side must
therefore have zero mean over the classes, and so has every solution.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..objective.tolerance import Tolerance
from ..operators.tensors import read_scalars
from ..options import get_options
from ..solvers.conjugate_gradients import CGState, LinearMap, run_conjugate_gradients
from ..solvers.newton_system import SmoothSystem
from ..solvers.objective import Objective
from ..solvers.precision import FLOAT64, Float64RequiredError, Precision, select_precision
from ..solvers.selector import MethodSelector
from ..solvers.steps.lbfgs import LBFGS
from ..solvers.steps.newton_cg import NewtonCG

_MIN_ITERATION_LIMIT, MAX_BATCH_ITERATIONS = 20, 200
_MIN_RELATIVE_ERROR = 1e-24  # in the squared energy norm; about what float64 can resolve


def solve_hessian_system(
    objective: Objective, params: Tensor, rhs: Tensor, tolerance: Tolerance
) -> tuple[Tensor, Any]:
    """Return the solution, and whether each problem's met `tolerance`.

    The tolerance is relative, and applies to the quadratic that the solution minimises.
    """
    solve = partial(_solve_iteratively, objective, params, rhs, tolerance)
    if objective.data.problem_shape:
        return solve(FLOAT64, MAX_BATCH_ITERATIONS)
    costs = objective.costs
    max_iterations = limit = get_options().max_adjoint_iterations
    if costs.can_factorize:  # stop iterating at the cost of the exact Hessian
        pass_count = costs.estimate_hessian_cost() / costs.evaluation_cost
        max_iterations = min(max(int(pass_count), _MIN_ITERATION_LIMIT), limit)
    with suppress(Float64RequiredError):
        solution, has_converged = solve(select_precision(objective, tolerance), max_iterations)
        if has_converged:
            return solution, True
    return solve(FLOAT64, limit, is_exact=costs.can_factorize)


def _solve_iteratively(
    objective: Objective,
    params: Tensor,
    rhs: Tensor,
    tolerance: Tolerance,
    precision: Precision,
    max_iterations: int,
    is_exact: bool = False,
) -> tuple[Tensor, Any]:
    """Unless `is_exact`, the preconditioner is that of the method with which a fit would start."""
    objective = objective.with_dtype(precision.logits)
    state, center = objective.evaluate(params), objective.layout.center_class_coefficients
    step = MethodSelector(objective, precision).step
    dtype = precision.hessian_products
    precondition: LinearMap
    if isinstance(step, LBFGS | NewtonCG) and not is_exact:
        step.preconditioner.update(state, 0.0, 0)
        precondition = step.preconditioner.solve
    else:
        precondition = SmoothSystem.from_state(objective, state, torch.float64).solve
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
    has_converged = np.equal(host_scale, 0) | ~np.isfinite(host_scale)
    scale.clamp_min_(torch.finfo(rhs.dtype).tiny)
    relative_error = max(tolerance.relative, _MIN_RELATIVE_ERROR)

    def should_stop(cg_state: CGState) -> Any:
        nonlocal has_converged
        has_converged |= cg_state.estimate_error() <= relative_error * cg_state.decrease
        return np.all(has_converged)

    cg_state = run_conjugate_gradients(
        multiply, precondition, rhs / scale, max_iterations, should_stop
    )
    return cg_state.solution * scale, has_converged
