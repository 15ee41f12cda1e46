"""One problem's objective: its value, gradient and Hessian on a subset of the parameters.

Parameters are flat, with `width` entries for each output: the coefficients, then any intercept.
Arrays with an entry for each logit have shape (output_count, row_count).
"""

import math
from typing import NamedTuple

import numpy as np

from ..objective.formulas import (
    compute_binary_curvature,
    compute_binary_loss,
    compute_softmax_loss,
    scale_curvature_floor,
)
from ..objective.tuning import TUNING
from . import scalar_math as xp
from .columns import Columns, correlate_columns, estimate_column_cost, multiply_columns
from .decorators import leaf, subroutine
from .gram import add_gram, estimate_gram_cost
from .linalg import Array, allocate_square, copy, fill
from .norms import Groups, compute_norm_value


class Problem(NamedTuple):
    columns: Columns
    labels: Array
    weights: Array
    ridge: Array  # for each parameter
    lasso: Array
    groups: Groups
    offsets: Array  # added to the logits; it has no rows without a prior
    width: int
    has_intercept: bool


class State(NamedTuple):
    params: Array
    gradient: Array  # of the loss and the ridge
    probabilities: Array  # multinomial only
    residuals: Array
    curvatures: Array  # the diagonal of each row's Hessian
    logits: Array  # scratch space, as are the next
    row_buffers: Array  # (3, row_count)


class Subset(NamedTuple):
    """Sorted flat indices of parameters. Output k has `positions[indptr[k] : indptr[k + 1]]`."""

    positions: Array
    indptr: Array


@leaf
def set_penalty(problem: Problem, penalty: Array, alpha: float, negative_strengths: Array) -> None:
    for start in range(0, len(problem.ridge), problem.width):
        for column in range(problem.width):
            ridge, lasso = alpha * penalty[0, column], alpha * penalty[1, column]
            problem.ridge[start + column] = ridge
            problem.lasso[start + column] = lasso
            negative_strengths[start + column] = -ridge - lasso


@subroutine
def select_parameters(priorities: Array, threshold: float, width: int) -> Subset:
    positions = np.empty(len(priorities), np.int64)
    indptr = np.empty(len(priorities) // width + 1, np.int64)
    count = indptr[0] = 0
    for k in range(len(indptr) - 1):
        for position in range(k * width, (k + 1) * width):
            positions[count] = position
            count += 1 if priorities[position] >= threshold else 0
        indptr[k + 1] = count
    return Subset(positions[:count], indptr)


@leaf
def multiply(problem: Problem, subset: Subset, params: Array, logits: Array) -> None:
    """Add X @ params to `logits`. Two classes with the same columns read those together."""
    positions, indptr = subset
    stride = 2 if len(positions) == len(params) or problem.groups is not None else 1
    for k in range(0, len(logits), stride):
        class_positions = positions[indptr[k] : indptr[k + 1]]
        multiply_columns(problem.columns, class_positions, k, params, logits[k : k + stride])


@leaf
def correlate(
    problem: Problem, subset: Subset, per_logit: Array, params: Array, out: Array
) -> None:
    """Write X.T @ per_logit + ridge * params to `out`."""
    positions, indptr = subset
    stride = 2 if len(positions) == len(params) or problem.groups is not None else 1
    for k in range(0, len(per_logit), stride):
        class_positions = positions[indptr[k] : indptr[k + 1]]
        correlate_columns(problem.columns, class_positions, k, per_logit[k : k + stride], out)
    for index in range(len(positions)):
        position = np.uint64(positions[index])
        out[position] += problem.ridge[position] * params[position]


@leaf
def clear(per_logit: Array) -> None:
    for k in range(len(per_logit)):
        fill(per_logit[k], 0.0)


@leaf
def evaluate_binary_loss(labels: Array, weights: Array, state: State) -> float:
    logits, residuals, curvatures = state.logits[0], state.residuals[0], state.curvatures[0]
    total = 0.0
    for i in range(len(labels)):
        logit, weight = logits[i], weights[i]
        sign = xp.where(labels[i] == 0, 1.0, -1.0)
        loss, error_probability = compute_binary_loss(xp, sign * logit)
        total += weight * loss
        residuals[i] = weight * sign * error_probability
        curvatures[i] = weight * compute_binary_curvature(xp, sign * logit)
    return total


@leaf
def _find_row_maxima(per_logit: Array, maxima: Array) -> None:
    copy(per_logit[0], maxima)
    for k in range(1, len(per_logit)):
        values = per_logit[k]
        for i in range(len(maxima)):
            maxima[i] = xp.where(values[i] > maxima[i], values[i], maxima[i])


@leaf
def evaluate_softmax_loss(labels: Array, weights: Array, state: State) -> float:
    maxima = state.row_buffers[0]
    other_odds = state.row_buffers[1]
    label_logits = state.row_buffers[2]
    _find_row_maxima(state.logits, maxima)
    fill(other_odds, 0.0)
    for i in range(len(labels)):
        label_logits[i] = state.logits[labels[i], i] - maxima[i]
    for k in range(len(state.logits)):
        logits, odds = state.logits[k], state.probabilities[k]
        for i in range(len(labels)):
            value = xp.exp(logits[i] - maxima[i])
            odds[i] = value
            other_odds[i] += xp.where(labels[i] == k, 0.0, value)
    total = 0.0
    inverse_sums = maxima
    for i in range(len(labels)):
        loss, denominator = compute_softmax_loss(xp, label_logits[i], other_odds[i])
        total += weights[i] * loss
        inverse_sums[i] = 1.0 / denominator
    for k in range(len(state.logits)):
        probabilities = state.probabilities[k]
        residuals = state.residuals[k]
        curvatures = state.curvatures[k]
        for i in range(len(labels)):
            is_label, weight = labels[i] == k, weights[i]
            probability = probabilities[i] * inverse_sums[i]
            complement = xp.where(is_label, other_odds[i] * inverse_sums[i], 1.0 - probability)
            probabilities[i] = probability
            residuals[i] = weight * xp.where(is_label, -complement, probability)
            curvatures[i] = weight * probability * complement
    return total


@leaf
def evaluate(problem: Problem, state: State, subset: Subset) -> tuple[float, float]:
    """Update the state's rows for parameters that are zero outside `subset`.

    Returns the objective and the loss.
    """
    clear(state.logits)
    for k in range(len(problem.offsets)):
        copy(problem.offsets[k], state.logits[k])
    multiply(problem, subset, state.params, state.logits)
    if len(state.logits) == 1:
        loss = evaluate_binary_loss(problem.labels, problem.weights, state)
    else:
        loss = evaluate_softmax_loss(problem.labels, problem.weights, state)
    penalty = compute_norm_value(problem.groups, problem.lasso, subset.positions, state.params)
    for position in subset.positions:
        penalty += 0.5 * problem.ridge[position] * state.params[position] * state.params[position]
    return loss + penalty, loss


@leaf
def damp_curvature(problem: Problem, state: State, subset: Subset, damping: float) -> None:
    """Add a floor to the curvatures, as `objective.losses` does. `evaluate` undoes it."""
    weights, maxima, sums = problem.weights, state.row_buffers[0], state.row_buffers[1]
    floor = damping * evaluate(problem, state, subset)[0]
    total_weight = 0.0
    for weight in weights:
        total_weight += weight
    floor /= total_weight
    if len(state.logits) == 1:
        for i in range(len(weights)):
            state.curvatures[0, i] += weights[i] * scale_curvature_floor(floor, state.logits[0, i])
        return
    _find_row_maxima(state.logits, maxima)
    fill(sums, 0.0)
    for k in range(len(state.logits)):
        logits, probabilities = state.logits[k], state.probabilities[k]
        for i in range(len(weights)):
            probabilities[i] += scale_curvature_floor(floor, logits[i] - maxima[i])
            sums[i] += probabilities[i]
    for k in range(len(state.logits)):
        probabilities, curvatures = state.probabilities[k], state.curvatures[k]
        for i in range(len(weights)):
            probabilities[i] /= sums[i]
            curvatures[i] = weights[i] * probabilities[i] * (1.0 - probabilities[i])


@leaf
def apply_curvature(problem: Problem, state: State, changes: Array, out: Array) -> None:
    """Multiply each row's logit changes by its Hessian. `out` may be `changes`.

    Multinomial changes are first made relative to the label's, in place. That avoids cancellation
    where the label is almost certain.
    """
    labels, weights = problem.labels, problem.weights
    if len(changes) == 1:
        for i in range(len(labels)):
            out[0, i] = changes[0, i] * state.curvatures[0, i]
        return
    label_changes, means = state.row_buffers[0], state.row_buffers[1]
    for i in range(len(labels)):
        label_changes[i] = changes[labels[i], i]
    fill(means, 0.0)
    for k in range(len(changes)):
        class_changes, probabilities = changes[k], state.probabilities[k]
        for i in range(len(labels)):
            class_changes[i] -= label_changes[i]
            means[i] += class_changes[i] * probabilities[i]
    for k in range(len(changes)):
        class_changes, probabilities, result = changes[k], state.probabilities[k], out[k]
        for i in range(len(labels)):
            result[i] = weights[i] * probabilities[i] * (class_changes[i] - means[i])


@leaf
def multiply_hessian(
    problem: Problem, state: State, subset: Subset, vector: Array, out: Array
) -> None:
    """The Hessian of the loss and the ridge, restricted to `subset`."""
    clear(state.logits)
    multiply(problem, subset, vector, state.logits)
    apply_curvature(problem, state, state.logits, state.logits)
    correlate(problem, subset, state.logits, vector, out)


@subroutine
def compute_symmetric_hessian(problem: Problem, state: State, subset: Subset) -> Array:
    size = len(subset.positions)
    hessian = allocate_square(size)
    compute_hessian(problem, state, subset, hessian)
    for first in range(0, size, 8):  # one cache line of columns at a time
        for row in range(first, size):
            for column in range(first, min(first + 8, row)):
                hessian[column, row] = hessian[row, column]
    return hessian


@subroutine
def compute_hessian(problem: Problem, state: State, subset: Subset, out: Array) -> None:
    """Write the lower triangle of the Hessian of the loss and the ridge to `out`, which is zero.

    If `out` is not square, it receives only the blocks of each class, stacked. Otherwise the
    softmax null space of each column without a lasso term gets that column's mean curvature.
    """
    positions, indptr = subset
    scales, output_count = state.logits, len(state.logits)
    is_coupled = output_count > 1 and out.shape[0] == out.shape[1]
    if is_coupled:
        for k in range(output_count):
            for i in range(len(problem.weights)):
                scales[k, i] = math.sqrt(problem.weights[i]) * state.probabilities[k, i]
        add_gram(problem.columns, positions, scales, -1.0, out)
    for k in range(output_count):
        for i in range(len(problem.weights)):
            scales[k, i] = math.sqrt(state.curvatures[k, i])
        class_positions = positions[indptr[k] : indptr[k + 1]]
        gram = out if output_count == 1 else allocate_square(len(class_positions))
        add_gram(problem.columns, class_positions, scales, 1.0, gram)
        first_row = indptr[k] if is_coupled else k * out.shape[1]
        first_column = indptr[k] if is_coupled else 0
        for index in range(len(class_positions)):
            gram[index, index] += problem.ridge[class_positions[index]]
            copy(gram[index][: index + 1], out[first_row + index][first_column:])
    if is_coupled:
        _regularize_null_space(problem, subset, out)


@subroutine
def _regularize_null_space(problem: Problem, subset: Subset, hessian: Array) -> None:
    positions, indptr = subset
    output_count = len(indptr) - 1
    indices = np.empty(output_count, np.int64)
    for k in range(output_count):
        indices[k] = indptr[k]
    for index in range(indptr[1]):
        if problem.lasso[positions[index]] > 0.0:
            continue
        curvature = 0.0
        for k in range(output_count):
            while positions[indices[k]] < positions[index] + k * problem.width:
                indices[k] += 1
            curvature += hessian[indices[k], indices[k]] / (output_count * output_count)
        for k in range(output_count):
            for other in range(k + 1):
                hessian[indices[k], indices[other]] += curvature


@leaf
def estimate_hessian_cost(
    problem: Problem, subset: Subset, block_count: int, factorization_count: float
) -> float:
    """The time to compute and factorise a Hessian of equal blocks, in passes over `subset`."""
    (positions, indptr), row_count = subset, len(problem.labels)
    read_cost = 0.0
    for k in range(len(indptr) - 1):
        for index in range(indptr[k], indptr[k + 1]):
            read_cost += estimate_column_cost(problem.columns, positions[index] - k * problem.width)
    size = len(positions) / block_count
    cost = estimate_gram_cost(problem.columns, read_cost / block_count, row_count)
    cost += factorization_count * size * size * (size / 6 + 40) / TUNING.gram_speedup
    return (
        block_count
        * cost
        / (2 * read_cost + TUNING.evaluation_row_cost * row_count * (len(indptr) - 1))
    )
