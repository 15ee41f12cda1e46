"""The entry points: each fits some problems along a sequence of penalties in one call.

All take the same arguments. Arrays with a leading problem axis may have one entry on it, which
every problem then shares.

X
    Dense: a flat array and the strides of its (problem, row, column) axes. Sparse: the arrays of
    a CSC matrix, which includes any column of ones.
labels, weights : (problems, row_count)
settings : Settings
    What all the problems share.

The last argument holds the three outputs.

params : (problems, alphas, output_count, width)
statistics : (problems, alphas, 4)
    The iteration count, the index of the method, the relative gap or infinity, and whether a lasso
    may have other optima. That is tested only where it is nonzero on entry.
losses : (problems, alphas, max_iterations)
    The objective per unit of weight after each iteration.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..objective.tuning import TUNING
from . import scalar_math as xp
from .bundles import Bundle
from .columns import compute_column_moments
from .continuation import run_stages
from .decorators import leaf, subroutine
from .diagonal import center_classes
from .group_step import create_group_solver
from .lasso_step import create_lasso_solver
from .linalg import Array, add_scaled, copy, dot, fill
from .loading import load_dense, load_sparse
from .model import Problem, State, Subset, clear, evaluate, multiply, select_parameters, set_penalty
from .newton import Tolerances, Workspace, has_ties, minimize
from .norms import Groups, project_onto_orthant
from .smooth_step import create_smooth_solver

# With terms this large, a logit's rounding error reaches 1e-9.
_MAX_LOGIT_MAGNITUDE = 1e7
_MATRIX_TYPES = {
    "dense": "Tuple((const(f8[::1]), i8, i8, i8))",
    "sparse": "Tuple((Tuple((u4[::1], u4[::1], f8[::1])), f8[::1]))",
}
_SIGNATURE = (
    "{}, const(i8[:, ::1]), const(f8[:, ::1]), NamedTuple((f8[:, ::1], {}, f8[::1], "
    "const(f8[::1]), b1, b1, b1, i8, NamedUniTuple(f8, 3, Tolerances), b1[::1]), Settings), "
    "UniTuple(f8[:, :, ::1], 3)"
)


class Settings(NamedTuple):
    penalty: Array  # (2, width): each column's ridge and lasso weight at alpha = 1
    groups: Groups
    prior: Array  # the centre of the penalty, or empty; the solvers see the differences from it
    alphas: Array
    has_intercept: bool
    has_free_intercept: bool  # only an unpenalised intercept can absorb an offset
    is_float32: bool
    start_count: int  # of the first points, which start from `params`; later ones extrapolate
    tolerances: Tolerances
    is_cancelled: Array  # of length one, which another thread can set


@leaf
def _compute_class_totals(problem: Problem, totals: Array) -> float:
    """Returns the total weight, or NaN if a class has none, and so no finite intercept."""
    fill(totals, 0.0)
    for i in range(len(problem.labels)):
        totals[problem.labels[i]] += problem.weights[i]
    total_weight = 0.0
    for k in range(len(totals)):
        total_weight += totals[k] if totals[k] > 0.0 else math.nan
    return total_weight


@leaf
def _initialize_intercepts(problem: Problem, totals: Array, params: Array) -> None:
    """From the null model, Newton's method overshoots on rare classes, and from zero it is slow.

    Halfway suits both, unless a lasso may leave no feature in the model.
    """
    width, output_count = problem.width, len(params) // problem.width
    fraction = 1.0 if problem.lasso[0] > 0.0 else 0.5
    for k in range(output_count):
        odds = totals[1] / totals[0] if output_count == 1 else totals[k]
        params[(k + 1) * width - 1] = fraction * math.log(odds)


@leaf
def _extrapolate(
    problem: Problem, all_parameters: Subset, first: Array, second: Array, alphas: Array, out: Array
) -> None:
    """Continue linearly in log(alpha). With a lasso, no coefficient leaves or crosses zero."""
    extrapolation_factor = math.log(alphas[2] / alphas[1]) / math.log(alphas[1] / alphas[0])
    extrapolation_factor = min(extrapolation_factor, 1.0) if extrapolation_factor > 0.0 else 0.0
    for j in range(len(out)):
        out[j] = second[j] + extrapolation_factor * (second[j] - first[j])
    project_onto_orthant(problem.groups, problem.lasso, all_parameters.positions, second, out)


@leaf
def _compute_offsets(
    problem: Problem, all_parameters: Subset, prior: Array, is_centered: bool, total_weight: float
) -> None:
    """If `is_centered`, set the intercepts of `prior` so that the offsets have a mean of zero."""
    clear(problem.offsets)
    multiply(problem, all_parameters, prior, problem.offsets)
    for k in range(len(problem.offsets) if is_centered else 0):
        offsets = problem.offsets[k]
        mean = dot(offsets, problem.weights) / total_weight
        prior[(k + 1) * problem.width - 1] = -mean
        for i in range(len(offsets)):
            offsets[i] -= mean


@leaf
def _shift_intercepts(params: Array, centers: Array, sign: float) -> None:
    """A sign of 1 converts to the centred columns, and -1 back."""
    width = len(centers)
    for start in range(0, len(params), width):
        params[start + width - 1] += sign * dot(centers, params[start:])


@leaf
def _compute_logit_magnitude(
    problem: Problem, params: Array, centers: Array, total_weight: float
) -> float:
    """The weighted root mean square of a logit's largest term, which bounds its rounding error."""
    magnitude = 0.0
    for column in range(problem.width):
        coef = 0.0
        for position in range(column, len(params), problem.width):
            coef += abs(params[position])
        if coef != 0.0:
            second = compute_column_moments(problem.columns, column, problem.weights)[1]
            magnitude += coef * (math.sqrt(second / total_weight) + abs(centers[column]))
    return magnitude


@leaf
def _convert_from_raw(params: Array, centers: Array, prior: Array) -> None:
    _shift_intercepts(params, centers, 1.0)
    add_scaled(params[: len(prior)], -1.0, prior)


@leaf
def _convert_to_raw(problem: Problem, params: Array, centers: Array, prior: Array) -> None:
    """Also give unpenalised multinomial intercepts a mean of zero."""
    width, last = problem.width, problem.width - 1
    add_scaled(params[: len(prior)], 1.0, prior)
    _shift_intercepts(params, centers, -1.0)
    is_free = problem.has_intercept and problem.ridge[last] + problem.lasso[last] == 0.0
    if is_free and len(params) > width:
        mean = 0.0
        for position in range(last, len(params), width):
            mean += params[position] * width / len(params)
        for position in range(last, len(params), width):
            params[position] -= mean


@subroutine
def _fit_path(data: Any, centers: Array, solver: Any, settings: Settings, outputs: Any) -> None:
    columns, labels, weights = data
    path, statistics, all_losses = outputs
    penalty, groups, raw_prior, alphas, has_intercept, _, _, start_count, _, _ = settings
    width, size = len(centers), path.shape[1]
    output_count, row_count = shape = size // width, len(labels)
    ridge, lasso, prior = np.empty(size), np.empty(size), np.empty(len(raw_prior))
    offsets = np.empty((len(prior) // width, row_count))
    problem = Problem(columns, labels, weights, ridge, lasso, groups, offsets, width, has_intercept)
    totals = np.empty(max(output_count, 2))
    total_weight = _compute_class_totals(problem, totals)
    if not total_weight < math.inf:
        return
    per_logit = np.empty(shape), np.empty(shape), np.empty(shape), np.empty(shape)
    state = State(np.empty(size), np.empty(size), *per_logit, np.empty((3, row_count)))
    params, previous, before_previous = state.params, np.empty(size), np.empty(size)
    buffers = np.empty(size), np.empty(size), np.empty(size), np.empty(shape), np.empty(shape)
    negative_strengths = np.empty(size)
    fill(params, 0.0)
    subset = all_parameters = free = select_parameters(params, 0.0, width)
    copy(raw_prior, prior)
    _compute_offsets(problem, all_parameters, prior, settings.has_free_intercept, total_weight)
    prior_magnitude = _compute_logit_magnitude(problem, prior, centers, total_weight)
    is_continuation = False
    for point in range(len(alphas)):
        losses = all_losses[point]
        set_penalty(problem, penalty, alphas[point], negative_strengths)
        if point == 0 or alphas[point] == 0.0:
            free = select_parameters(negative_strengths, 0.0, width)
            is_continuation = False
        # The certificate factorises the Hessian of these, which more rows must make regular.
        if len(free.positions) > min(row_count * output_count, TUNING.max_kernel_parameters):
            return
        if point < start_count:
            copy(path[point], params)
            _convert_from_raw(params, centers, prior)
            is_continuation = False
        elif point == 0 and has_intercept:
            _initialize_intercepts(problem, totals, params)
        elif point > 1 and is_continuation:
            _extrapolate(
                problem, all_parameters, before_previous, previous, alphas[point - 2 :], params
            )
        if (penalty[1, 0] == 0.0 or groups is not None) and point <= start_count:
            center_classes(all_parameters, params)
        workspace = Workspace(problem, state, all_parameters, free, *buffers, settings.is_cancelled)
        if point == start_count == 0:
            solver = run_stages(solver, workspace, penalty, alphas[0])
        solver, subset, is_continuation, iteration_count, value, gap = minimize(
            workspace, solver, subset, is_continuation, settings.tolerances, losses
        )
        magnitude = _compute_logit_magnitude(problem, params, centers, total_weight)
        gap = gap if magnitude + prior_magnitude < _MAX_LOGIT_MAGNITUDE else math.inf
        if statistics[point, 3] != 0.0 and gap < math.inf:
            statistics[point, 3] = has_ties(
                solver, problem, state, subset, is_continuation, workspace.full_gradient
            )
        copy(previous, before_previous)
        copy(params, previous)
        result = path[point]
        copy(params, result)
        _convert_to_raw(problem, result, centers, prior)
        if settings.is_float32:
            for position in range(size):
                params[position] = result[position] = np.float32(result[position])
            _convert_from_raw(params, centers, prior)
            gap += xp.clip(evaluate(problem, state, subset)[0] - value, 0.0, math.inf)
            copy(previous, params)
        if iteration_count == 0 and len(losses) > 0:  # the proof of a start counts as an iteration
            losses[0] = value
            iteration_count = 1
        for iteration in range(iteration_count):
            losses[iteration] /= total_weight
        statistics[point, 0] = iteration_count
        statistics[point, 1] = solver.method
        statistics[point, 2] = gap / value
        if gap == math.inf and len(free.positions) > output_count:
            return  # collinear or separating columns would fail at every alpha


def _create_bundle(storage: str, penalty_type: str, seconds: float, create_solver: Any) -> Bundle:
    load = load_dense if storage == "dense" else load_sparse

    def fit(X: Any, labels: Array, weights: Array, settings: Settings, outputs: Any) -> None:
        params, statistics, losses = outputs
        centers = np.empty(settings.penalty.shape[1])
        for index in range(len(params)):
            if settings.is_cancelled[0]:
                return
            fill(centers, 1.0 if settings.has_free_intercept else 0.0)
            centers[-1] = 0.0
            problem_labels = labels[index % len(labels)]
            problem_weights = weights[index % len(weights)]
            data = load(X, index, problem_labels, problem_weights, centers, settings.has_intercept)
            solver = create_solver(settings.tolerances.relative)
            problem_outputs = params[index], statistics[index], losses[index]
            _fit_path(data, centers, solver, settings, problem_outputs)

    fit.__name__ = fit.__qualname__ = f"fit_{storage}_{penalty_type}"
    groups_type = "UniTuple(u4[::1], 2)" if penalty_type == "group" else "none"
    bundle = Bundle(fit.__name__, seconds)
    bundle.add_kernel(_SIGNATURE.format(_MATRIX_TYPES[storage], groups_type))(fit)
    return bundle


_SOLVERS = {  # with the seconds that they take to compile
    "smooth": (9, create_smooth_solver),
    "lasso": (13, create_lasso_solver),
    "group": (20, create_group_solver),
}
PATH_BUNDLES = {
    (storage, penalty_type): _create_bundle(storage, penalty_type, *solver)
    for storage in _MATRIX_TYPES
    for penalty_type, solver in _SOLVERS.items()
}
