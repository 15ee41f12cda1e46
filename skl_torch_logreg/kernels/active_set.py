"""Minimising a quadratic with an explicit Hessian, plus a lasso term, within bounds.

Coordinate descent finds which parameters are at zero or at a bound, but converges slowly on
correlated columns. Newton steps on the other parameters, the free set, do not. The rows of `limits`
hold each parameter's lasso weight, lower bound and upper bound.
"""

import math

import numpy as np

from ..objective.formulas import soft_threshold
from . import scalar_math as xp
from .bundles import Bundle
from .decorators import leaf, subroutine
from .linalg import Array, add_scaled, copy, find_minimum, rotate, solve

ACTIVE_SET = Bundle("active_set", 1)


@leaf
def sweep(hessian: Array, limits: Array, params: Array, gradient: Array) -> float:
    """One cycle of coordinate descent, in place. Returns the decrease of the model."""
    decrease = 0.0
    for j in range(len(params)):
        curvature, lasso, old = hessian[j, j], limits[0, j], params[j]
        if curvature > 0.0:
            new = soft_threshold(xp, old - gradient[j] / curvature, lasso / curvature)
        else:  # an empty column, which only the lasso can move
            new = 0.0 if abs(gradient[j]) < lasso else old
        new = xp.clip(new, limits[1, j], limits[2, j])
        change = new - old
        if change != 0.0:
            decrease -= change * (gradient[j] + 0.5 * curvature * change)
            decrease -= lasso * (abs(new) - abs(old))
            params[j] = new
            add_scaled(gradient, change, hessian[j])
    return decrease


@subroutine
def minimize_on_free_set(
    factor: Array, limits: Array, params: Array, negative_slope: Array, direction: Array
) -> int:
    """Take Newton steps, and fix each parameter that stops at zero or at a bound.

    `factor` is the upper Cholesky factor of the Hessian. All but `limits` are overwritten. Returns
    the number of parameters that were fixed, each of which costs a quadratic update of `factor`.
    """
    fixed_count, zero_steps = 0, np.empty(len(params))
    for _ in range(3 * len(params)):
        copy(negative_slope, direction)
        curvature = solve(factor, direction)
        if not curvature > 0.0:
            break
        step_size, blocking, end_value = _search_line(
            limits, params, direction, curvature, zero_steps
        )
        for j in range(len(params)):
            old = params[j]
            params[j] += step_size * direction[j]
            negative_slope[j] *= 1.0 - step_size
            if (old > 0.0) != (params[j] > 0.0):
                negative_slope[j] += limits[0, j] * (2.0 if old > 0.0 else -2.0)
        if blocking >= 0:
            params[blocking] = end_value
            negative_slope[blocking] = 0.0
            _decouple(factor, blocking, len(params))
            fixed_count += 1
        elif step_size == 1.0:
            break
    return fixed_count


@leaf
def _search_line(
    limits: Array, params: Array, direction: Array, curvature: float, zero_steps: Array
) -> tuple[float, int, float]:
    """The exact step size, the parameter that blocks the step (or -1), and its value there.

    Each parameter that crosses zero raises the slope, which brings the minimum nearer.
    """
    bound_step, bound_index, bound_value = math.inf, -1, 0.0
    for j in range(len(params)):
        slope, zero_steps[j] = direction[j], math.inf
        if slope == 0.0:
            continue
        bound = limits[2 if slope > 0.0 else 1, j]
        if (bound - params[j]) / slope < bound_step:
            bound_step, bound_index, bound_value = (bound - params[j]) / slope, j, bound
        if limits[0, j] > 0.0 and (params[j] > 0.0) == (slope < 0.0):
            zero_steps[j] = -params[j] / slope
    minimizer = 1.0
    for _ in range(len(params)):
        j = find_minimum(zero_steps)
        if not zero_steps[j] < min(minimizer, bound_step):
            break
        minimizer -= 2.0 * limits[0, j] * abs(direction[j]) / curvature
        if minimizer <= zero_steps[j]:
            return zero_steps[j], j, 0.0
        zero_steps[j] = math.inf
    if bound_step <= minimizer:
        return max(bound_step, 0.0), bound_index, bound_value
    return minimizer, -1, 0.0


@leaf
def _decouple(factor: Array, index: int, size: int) -> None:
    """Remove one parameter from the factor, by Givens rotations of its row into those below."""
    removed = factor[index]
    for i in range(index + 1, size):
        if removed[i] != 0.0:
            norm = math.hypot(factor[i, i], removed[i])
            rotate(factor[i][i:size], removed[i:size], factor[i, i] / norm, removed[i] / norm)
            removed[i] = 0.0
    for i in range(index):
        factor[i, index] = 0.0


@ACTIVE_SET.add_kernel("f8[:, ::1], f8[:, ::1], f8[::1], f8[::1], i8, f8")
def run_sweeps(
    hessian: Array, limits: Array, params: Array, gradient: Array, max_sweeps: int, tolerance: float
) -> tuple[float, int]:
    """Sweep until the relative decrease is below `tolerance`. Returns the total and the count."""
    total_decrease = 0.0
    for count in range(1, max_sweeps + 1):
        decrease = sweep(hessian, limits, params, gradient)
        total_decrease += decrease
        if decrease * count <= tolerance * total_decrease:
            return total_decrease, count
    return total_decrease, max_sweeps


run_newton_steps = ACTIVE_SET.add_kernel("f8[:, ::1], f8[:, ::1], f8[::1], f8[::1], f8[::1]")(
    minimize_on_free_set
)
