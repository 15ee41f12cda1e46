"""Coordinate descent on the quadratic model of a binary lasso problem, without a Hessian.

`row_changes` holds each row's curvature times the change in its logit so far, followed by their
sum, so a coordinate's slope takes one pass over its column. The columns are centred implicitly,
which leaves the intercept to be solved for at the end. Anderson extrapolation accelerates the
sweeps (Bertrand and Massias, 2021).
"""

import math
from typing import NamedTuple

import numpy as np

from ..objective.formulas import soft_threshold
from ..objective.tuning import TUNING
from . import scalar_math as xp
from .columns import add_weighted_column, compute_column_moments, dot_column
from .decorators import leaf, subroutine
from .linalg import Array, add_scaled, allocate_square, copy, factorize, fill, solve
from .model import Problem, State

_ANDERSON_DEPTH = 5
_MIN_CURVATURE = 1e-3  # relative to the row's residual
# The rows of `table`, which has an entry for each coefficient of the working set.
_START, _SLOPE, _RIDGE, _LASSO, _MEAN, _DIAGONAL, _IS_SKIPPED = range(7)


class _Model(NamedTuple):
    positions: Array  # of the working set
    table: Array
    curvatures: Array  # of each row
    total: float  # of `curvatures`, or infinity without an intercept


@subroutine
def run_coordinate_descent(
    problem: Problem, state: State, positions: Array, min_violation: float, out: Array
) -> int:
    """Write the step to `out`, and return the number of sweeps.

    It ends once the largest violation, relative to its lasso weight, is about the square of the
    first one, or below `min_violation`. Far from the optimum, a small decrease ends it too.
    """
    curvatures, intercept = state.logits[0], problem.width - 1
    for i in range(len(curvatures)):  # a badly misclassified row would have an unbounded step
        curvatures[i] = max(state.curvatures[0, i], _MIN_CURVATURE * abs(state.residuals[0, i]))
    size = len(positions) - (1 if problem.has_intercept else 0)
    total, intercept_slope = math.inf, 0.0
    if problem.has_intercept:
        total = compute_column_moments(problem.columns, intercept, curvatures)[0]
        intercept_slope = state.gradient[intercept]
    table = np.empty((7, size))
    # Each iterate is the coefficients followed by `row_changes`.
    iterates = np.empty((_ANDERSON_DEPTH + 2, size + len(curvatures) + 1))
    current = iterates[_ANDERSON_DEPTH + 1]
    fill(current, 0.0)
    for index in range(size):
        j = positions[index]
        first, second = compute_column_moments(problem.columns, j, curvatures)
        current[index] = table[_START, index] = state.params[j]
        table[_RIDGE, index] = problem.ridge[j]
        table[_LASSO, index] = problem.lasso[j]
        table[_MEAN, index] = first / total
        variance = max(second - first * first / total, 1e-12 * second)
        table[_DIAGONAL, index] = variance + problem.ridge[j] + 1e-300
        table[_SLOPE, index] = state.gradient[j] - first / total * intercept_slope
        table[_IS_SKIPPED, index] = 0.0
    copy(current, iterates[0])
    model = _Model(positions, table, curvatures, total)
    target_violation = min_decrease = 0.0
    for count in range(TUNING.max_sweeps):
        violation, decrease = _sweep(problem, model, current)
        if count == 0:
            target_violation = max(min(violation, 1.0) * violation / 10, min_violation)
            min_decrease = decrease * min(violation, 1.0) ** 2 / 20 if violation > 0.1 else 0.0
        if not (violation > target_violation and decrease > min_decrease):
            break
        copy(current, iterates[count % _ANDERSON_DEPTH + 1])
        if count % _ANDERSON_DEPTH == _ANDERSON_DEPTH - 1:
            _extrapolate(problem, model, iterates)
    for index in range(size):
        out[positions[index]] = current[index] - table[_START, index]
    if problem.has_intercept:
        out[intercept] = -(intercept_slope + current[len(current) - 1]) / total
    return count + 1


@leaf
def _sweep(problem: Problem, model: _Model, iterate: Array) -> tuple[float, float]:
    """Returns the largest relative violation, and about twice the decrease."""
    positions, table, curvatures, total = model
    size = table.shape[1]
    row_changes = iterate[size:]
    row_sum = row_changes[len(curvatures)]
    violation = decrease = 0.0
    for index in range(size):
        if table[_IS_SKIPPED, index] != 0.0:
            continue
        old, lasso, diagonal = iterate[index], table[_LASSO, index], table[_DIAGONAL, index]
        slope = table[_SLOPE, index] + table[_RIDGE, index] * (old - table[_START, index])
        slope += dot_column(problem.columns, positions[index], row_changes)
        slope -= table[_MEAN, index] * row_sum
        new = soft_threshold(xp, old * diagonal - slope, lasso) / diagonal
        if new != old:
            change = new - old
            add_weighted_column(problem.columns, positions[index], change, curvatures, row_changes)
            if problem.has_intercept:
                row_sum += change * table[_MEAN, index] * total
            iterate[index] = new
            violation = max(violation, abs(change) * diagonal / lasso)
            decrease += change * change * diagonal
        elif new == 0.0 and abs(slope) < 0.7 * lasso:
            table[_IS_SKIPPED, index] = 1.0
    row_changes[len(curvatures)] = row_sum
    return violation, decrease


@subroutine
def _extrapolate(problem: Problem, model: _Model, iterates: Array) -> None:
    """Take the affine combination of the last iterates whose steps cancel most, if it is lower."""
    positions, table, curvatures, total = model
    size = table.shape[1]
    products = allocate_square(_ANDERSON_DEPTH)
    for a in range(_ANDERSON_DEPTH):
        for b in range(a + 1):
            product = 0.0
            for index in range(size):
                left = iterates[a + 1, index] - iterates[a, index]
                right = iterates[b + 1, index] - iterates[b, index]
                product += left * right * table[_DIAGONAL, index]
            products[a, b] = product
    factorize(products, _ANDERSON_DEPTH, 1e-11)
    mixture = np.empty(_ANDERSON_DEPTH)
    fill(mixture, 1.0)
    mixture_sum = solve(products, mixture)
    mixed, current = iterates[0], iterates[_ANDERSON_DEPTH + 1]
    fill(mixed, 0.0)
    for a in range(_ANDERSON_DEPTH):
        add_scaled(mixed, mixture[a] / mixture_sum, iterates[a + 1])
    last = len(mixed) - 1
    change = 0.0  # of the model, summed term by term so that no digits are lost
    for index in range(size):
        new, old = mixed[index], current[index]
        if new != 0.0 and not new * old > 0.0:  # it may not cross zero
            add_weighted_column(problem.columns, positions[index], -new, curvatures, mixed[size:])
            if problem.has_intercept:
                mixed[last] -= new * table[_MEAN, index] * total
            new = mixed[index] = 0.0
        midpoint = (new + old) / 2 - table[_START, index]
        change += (new - old) * (table[_SLOPE, index] + table[_RIDGE, index] * midpoint)
        change += table[_LASSO, index] * (abs(new) - abs(old))
    new_rows, old_rows = mixed[size:], current[size:]
    for i in range(len(curvatures)):
        squares = (new_rows[i] - old_rows[i]) * (new_rows[i] + old_rows[i])
        change += squares / (2 * curvatures[i] + 1e-300)
    change -= (mixed[last] - current[last]) * (mixed[last] + current[last]) / (2 * total)
    if change < 0.0:
        copy(mixed, current)
    else:
        copy(current, mixed)
