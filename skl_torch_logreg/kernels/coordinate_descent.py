"""Coordinate descent on the quadratic model of a lasso problem, without a Hessian.

An iterate holds the step in the working set's parameters, followed by the step in the logits. A
sweep visits the classes in turn. Within a class the columns are centred implicitly, so a free
intercept is solved for last. Most of the remaining decrease usually lies in a few cheap columns,
which a sweep visits several times. Anderson extrapolation accelerates the sweeps (Bertrand and
Massias, 2021).
"""

import math
from typing import NamedTuple

import numpy as np

from ..objective.formulas import soft_threshold
from ..objective.tuning import TUNING
from . import scalar_math as xp
from .columns import add_weighted_column, compute_column_moments, dot_column, estimate_column_cost
from .decorators import leaf, subroutine
from .linalg import Array, add_scaled, allocate_square, copy, dot, factorize, fill, solve
from .model import Problem, State, Subset, apply_curvature

_ANDERSON_DEPTH = 5
_MAX_VISITS = 8  # of a parameter in one sweep
_MIN_REVISIT_RATE = 15.0  # a parameter's decrease per unit of cost, relative to the mean
# The rows of `table`, which has an entry for each parameter of the working set.
_MEAN, _DIAGONAL, _COST, _DECREASE, _VISITS = range(5)


class _Model(NamedTuple):
    problem: Problem
    state: State
    subset: Subset
    table: Array
    totals: Array  # of each class's curvatures, or infinity without a free intercept


@subroutine
def run_coordinate_descent(
    problem: Problem, state: State, subset: Subset, min_violation: float, out: Array
) -> int:
    """Write the step to `out`, and return the number of sweeps.

    It ends once the largest violation, relative to its lasso weight, is a twentieth of the
    first one, or below `min_violation`. Far from the optimum, a small decrease ends it too.
    """
    size = len(subset.positions)
    model = _Model(problem, state, subset, np.empty((5, size)), np.empty(len(state.logits)))
    _initialize(model)
    iterates = np.empty((_ANDERSON_DEPTH + 2, size + state.logits.size))
    current = iterates[_ANDERSON_DEPTH + 1]
    fill(current, 0.0)
    fill(iterates[0], 0.0)
    target_violation = min_decrease = 0.0
    for count in range(TUNING.max_sweeps):
        violation, decrease = _sweep(model, current)
        if count == 0:
            target_violation = max(min(violation, 1.0) / 20, min_violation)
            min_decrease = decrease * min(violation, 1.0) ** 2 / 20 if violation > 0.1 else 0.0
        if not (violation > target_violation and decrease > min_decrease):
            break
        copy(current, iterates[count % _ANDERSON_DEPTH + 1])
        if count % _ANDERSON_DEPTH == _ANDERSON_DEPTH - 1:
            _extrapolate(model, iterates)
            _schedule_visits(model.table)
    for index in range(size):
        out[subset.positions[index]] = current[index]
    return count + 1


@leaf
def _initialize(model: _Model) -> None:
    problem, state, (positions, indptr), table, totals = model
    last = problem.width - 1
    is_centered = problem.has_intercept and problem.ridge[last] + problem.lasso[last] == 0.0
    for k in range(len(totals)):
        totals[k] = math.inf
        for index in range(indptr[k + 1] - 1, indptr[k] - 1, -1):
            column = positions[index] - k * problem.width
            first, second = compute_column_moments(problem.columns, column, state.curvatures[k])
            variance = max(second - first * first / totals[k], 1e-12 * second)
            table[_MEAN, index] = first / totals[k]
            table[_DIAGONAL, index] = variance + problem.ridge[positions[index]] + 1e-300
            table[_COST, index] = estimate_column_cost(problem.columns, column)
            table[_DECREASE, index] = 0.0
            table[_VISITS, index] = 1.0
            if is_centered and column == last:
                totals[k] = first + 1e-300
                table[_VISITS, index] = 0.0


@leaf
def _schedule_visits(table: Array) -> None:
    """By Markov's inequality, the revisited parameters have a small share of a sweep's cost."""
    decrease = cost = 0.0
    for index in range(table.shape[1]):
        decrease += table[_DECREASE, index]
        cost += table[_COST, index] if table[_VISITS, index] > 0.0 else 0.0
    for index in range(table.shape[1]):
        if table[_VISITS, index] > 0.0:
            threshold = _MIN_REVISIT_RATE * decrease / cost * table[_COST, index]
            table[_VISITS, index] = _MAX_VISITS if table[_DECREASE, index] > threshold else 1.0
        table[_DECREASE, index] = 0.0


@leaf
def _sweep(model: _Model, iterate: Array) -> tuple[float, float]:
    """Returns the largest relative violation, and about twice the decrease."""
    problem, state, subset, _, totals = model
    weights, size, row_count = problem.weights, len(subset.positions), len(problem.weights)
    residuals, previous, means = state.row_buffers[0], state.row_buffers[1], state.row_buffers[2]
    is_coupled = len(totals) > 1
    fill(means, 0.0)  # of each row's logit changes, under its probabilities
    for k in range(len(totals) if is_coupled else 0):
        changes, probabilities = iterate[size + k * row_count :], state.probabilities[k]
        for i in range(row_count):
            means[i] += probabilities[i] * changes[i]
    violation = decrease = 0.0
    for k in range(len(totals)):
        changes, probabilities = iterate[size + k * row_count :], state.probabilities[k]
        curvatures, intercept_slope = state.curvatures[k], 0.0
        for i in range(row_count):
            scale = weights[i] * probabilities[i] if is_coupled else curvatures[i]
            previous[i] = residuals[i] = scale * (changes[i] - means[i])
            intercept_slope += residuals[i]
        class_violation, class_decrease, shift = _sweep_class(model, k, iterate, intercept_slope)
        violation = max(violation, class_violation)
        decrease += class_decrease
        for i in range(row_count):
            change = (residuals[i] - previous[i]) / (curvatures[i] + 1e-300) + shift
            changes[i] += change
            means[i] += probabilities[i] * change if is_coupled else 0.0
    return violation, decrease


@leaf
def _sweep_class(
    model: _Model, k: int, step: Array, intercept_slope: float
) -> tuple[float, float, float]:
    """Also returns the change in a free intercept, which the rows' residuals do not include."""
    problem, state, (positions, indptr), table, totals = model
    residuals, is_centered = state.row_buffers[0], totals[k] < math.inf
    intercept_slope += state.gradient[(k + 1) * problem.width - 1] if is_centered else 0.0
    violation = decrease = 0.0
    for visit in range(_MAX_VISITS, 0, -1):
        for index in range(indptr[k], indptr[k + 1]):
            if table[_VISITS, index] < visit:
                continue
            j, diagonal = positions[index], table[_DIAGONAL, index]
            old, lasso = state.params[j] + step[index], problem.lasso[j]
            column = j - k * problem.width
            slope = state.gradient[j] + problem.ridge[j] * step[index]
            slope += dot_column(problem.columns, column, residuals)
            slope -= table[_MEAN, index] * intercept_slope
            new = soft_threshold(xp, old * diagonal - slope, lasso) / diagonal
            if new != old:
                change = new - old
                add_weighted_column(problem.columns, column, change, state.curvatures[k], residuals)
                intercept_slope += change * table[_MEAN, index] * totals[k] if is_centered else 0.0
                step[index] = new - state.params[j]
                violation = max(violation, abs(change) * diagonal / lasso)
                decrease += change * change * diagonal
                table[_DECREASE, index] += change * change * diagonal if visit == 1 else 0.0
            elif new == 0.0 and abs(slope) < 0.7 * lasso:
                table[_VISITS, index] = 0.0
    shift = -intercept_slope / totals[k]
    if is_centered:
        step[indptr[k + 1] - 1] += shift
    return violation, decrease, shift


@subroutine
def _extrapolate(model: _Model, iterates: Array) -> None:
    """Take the affine combination of the last iterates whose steps cancel most, if it is lower."""
    table = model.table
    products = allocate_square(_ANDERSON_DEPTH)
    for a in range(_ANDERSON_DEPTH):
        for b in range(a + 1):
            product = 0.0
            for index in range(table.shape[1]):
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
    _project_onto_orthant(model, current, mixed, np.empty(len(model.problem.weights)))
    if _compute_model_change(model, current, mixed) < 0.0:
        copy(mixed, current)
    else:
        copy(current, mixed)


@leaf
def _project_onto_orthant(model: _Model, reference: Array, iterate: Array, ones: Array) -> None:
    """Zero each penalised parameter that has crossed zero. The intercept absorbs its mean."""
    problem, state, (positions, indptr), table, totals = model
    fill(ones, 1.0)
    for k in range(len(totals)):
        changes, shift = iterate[len(positions) + k * len(ones) :][: len(ones)], 0.0
        for index in range(indptr[k], indptr[k + 1]):
            j = positions[index]
            new, old = state.params[j] + iterate[index], state.params[j] + reference[index]
            if problem.lasso[j] > 0.0 and new != 0.0 and not new * old > 0.0:
                add_weighted_column(problem.columns, j - k * problem.width, -new, ones, changes)
                shift += new * table[_MEAN, index]
                iterate[index] = -state.params[j]
        if totals[k] < math.inf:
            iterate[indptr[k + 1] - 1] += shift
            add_scaled(changes, shift, ones)


@leaf
def _compute_model_change(model: _Model, old: Array, new: Array) -> float:
    """Summed term by term, so that no digits are lost."""
    problem, state, (positions, _), _, _ = model
    change, size, row_count = 0.0, len(positions), len(problem.weights)
    for index in range(size):
        j = positions[index]
        slope = state.gradient[j] + problem.ridge[j] * (new[index] + old[index]) / 2
        new_param, old_param = state.params[j] + new[index], state.params[j] + old[index]
        change += (new[index] - old[index]) * slope
        change += problem.lasso[j] * (abs(new_param) - abs(old_param))
    for k in range(len(state.logits)):
        differences = state.logits[k]
        copy(new[size + k * row_count :][:row_count], differences)
        add_scaled(differences, -1.0, old[size + k * row_count :])
    apply_curvature(problem, state, state.logits, state.logits)
    for k in range(len(state.logits)):
        start = size + k * row_count
        change += (dot(state.logits[k], new[start:]) + dot(state.logits[k], old[start:])) / 2
    return change
