"""The Hessian's diagonal once each intercept has absorbed the curvature-weighted column means."""

import math

from .columns import compute_column_moments
from .decorators import leaf
from .linalg import Array
from .model import Problem, State, Subset


@leaf
def compute_centered_diagonal(
    problem: Problem, state: State, subset: Subset, means: Array, inverse: Array
) -> None:
    """An intercept with a lasso term may be fixed at zero, so it absorbs nothing."""
    (positions, indptr), width = subset, problem.width
    for k in range(len(state.logits)):
        total = math.inf
        for index in range(indptr[k + 1] - 1, indptr[k] - 1, -1):
            position = positions[index]
            column = position - k * width
            first, second = compute_column_moments(problem.columns, column, state.curvatures[k])
            means[position] = first / total
            variance = max(second - first * means[position], 1e-12 * second)
            inverse[position] = 1.0 / (variance + problem.ridge[position] + 1e-300)
            if problem.has_intercept and column == width - 1 and problem.lasso[position] == 0.0:
                total = second + problem.ridge[position]


@leaf
def shift_gradient(subset: Subset, means: Array, gradient: Array) -> None:
    """In place, the gradient with respect to the parameters of the centred columns."""
    positions, indptr = subset
    for k in range(len(indptr) - 1):
        if indptr[k + 1] > indptr[k]:
            intercept_slope = gradient[positions[indptr[k + 1] - 1]]
            for index in range(indptr[k], indptr[k + 1]):
                gradient[positions[index]] -= means[positions[index]] * intercept_slope


@leaf
def shift_step(subset: Subset, means: Array, step: Array) -> None:
    """In place, from the centred columns back. The result avoids the softmax null space."""
    positions, indptr = subset
    for k in range(len(indptr) - 1):
        if indptr[k + 1] > indptr[k]:
            shift = 0.0
            for index in range(indptr[k], indptr[k + 1]):
                shift += means[positions[index]] * step[positions[index]]
            step[positions[indptr[k + 1] - 1]] -= shift
    center_classes(subset, step)


@leaf
def center_classes(subset: Subset, vector: Array) -> None:
    """Subtract each column's mean over the classes, which softmax ignores.

    Every class must have the same columns in `subset`.
    """
    positions, indptr = subset
    output_count = len(indptr) - 1
    for index in range(indptr[1] if output_count > 1 else 0):
        mean = 0.0
        for k in range(output_count):
            mean += vector[positions[indptr[k] + index]] / output_count
        for k in range(output_count):
            vector[positions[indptr[k] + index]] -= mean
