"""The default grid of `alpha`, computed from the data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..objective.penalty import Penalty
from ..operators.shard import Block, Point
from ..solvers.objective import Objective
from .training_set import TrainingSet

_LASSO_GRID_SIZE, _RIDGE_GRID_SIZE = 50, 30
# Largest alpha / smallest alpha. With more columns than rows, the fit saturates sooner.
_LASSO_ALPHA_RATIO, _WIDE_LASSO_ALPHA_RATIO = 1e3, 1e2
_MAX_RIDGE_FACTOR, _MIN_RIDGE_FACTOR = 1e2, 1e-3  # times the total and the median column curvature


def compute_automatic_alphas(
    training_set: TrainingSet, l1_ratios: NDArray[Any], max_iter: int
) -> NDArray[Any]:
    """Return a geometric grid, from nearly zero coefficients to a negligible penalty.

    Under a lasso the first alpha is the smallest at which every penalised coefficient is zero.
    """
    with torch.inference_mode():
        endpoints = [] if l1_ratios.all() else _compute_ridge_endpoints(training_set)
        if l1_ratios.any():
            (row_count, feature_count), alpha_max = (
                training_set.rows.shape,
                _compute_alpha_max(training_set, max_iter),
            )
            alpha_ratio = (
                _WIDE_LASSO_ALPHA_RATIO if feature_count > row_count else _LASSO_ALPHA_RATIO
            )
            endpoints += [
                alpha_max / l1_ratios[l1_ratios > 0].min(),
                alpha_max / l1_ratios.max() / alpha_ratio,
            ]
    if not (
        np.isfinite(endpoints).all() and min(endpoints) > 0
    ):  # no penalised column has any effect
        return np.ones(1)
    return np.geomspace(max(endpoints), min(endpoints), get_grid_size(l1_ratios))


def get_grid_size(l1_ratios: NDArray[Any]) -> int:
    return _LASSO_GRID_SIZE if l1_ratios.any() else _RIDGE_GRID_SIZE


def _compute_alpha_max(training_set: TrainingSet, max_iter: int) -> float:
    """The smallest alpha at which a pure lasso sets every penalised coefficient to zero."""
    objective = training_set.with_penalty(1.0, 1.0).objective.with_dtype(torch.float64)
    lasso, params = objective.penalty.lasso, objective.compute_null_params()
    if lasso is None:
        return 0.0
    is_plain = (
        not (objective.may_separate or objective.penalty.bounds) and training_set.prior is None
    )
    if not (is_plain and objective.has_free_intercepts):
        # The null model has no closed form: fit it with an alpha that zeroes penalised terms.
        solver = training_set.with_penalty(
            1e9 * _compute_max_gradient_ratio(objective, params), 1.0
        ).create_solver(None)
        solver.run(max_iter)
        params = solver.state.params
    return (1 + 1e-9) * _compute_max_gradient_ratio(objective, params)


def _compute_max_gradient_ratio(objective: Objective, params: torch.Tensor) -> float:
    penalty, gradient = objective.penalty, objective.evaluate(params).gradient
    assert penalty.lasso is not None
    violation = Penalty(penalty.ridge, bounds=penalty.bounds).compute_violation(params, gradient)
    max_ratio = (
        (penalty.compute_magnitudes(violation) / penalty.lasso).nan_to_num(0.0, 0.0).max().item()
    )
    return max_ratio or np.nan


def _compute_ridge_endpoints(training_set: TrainingSet) -> list[float]:
    """A ridge penalty affects a coefficient when it is comparable to its column's curvature."""
    objective = training_set.with_penalty(1.0, 0.0).objective.with_dtype(torch.float64)
    totals, sums, squares = objective.data.sum_blocks(
        Block.compute_moments, Point(objective.compute_null_params())
    )
    curvature = squares - sums**2 / totals * objective.has_free_intercepts
    ratios = curvature / objective.layout.split(objective.penalty.ridge)[0]
    ratios = ratios.mean(1)[(curvature > 1e-12 * squares).any(1) & ratios.isfinite().all(1)]
    if not len(ratios):
        return [np.nan]
    return [_MAX_RIDGE_FACTOR * ratios.sum().item(), _MIN_RIDGE_FACTOR * ratios.median().item()]
