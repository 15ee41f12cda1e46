"""The automatic grid of `alpha`, computed from the data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..objective.penalty import Penalty
from ..operators.shard import Block
from ..solvers.objective import Objective
from .path import Grid
from .training_set import TrainingSet

_LASSO_GRID_SIZE, _RIDGE_GRID_SIZE = 50, 30
# Largest alpha / smallest alpha. With more columns than rows, the fit saturates sooner.
_LASSO_ALPHA_RATIO, _WIDE_LASSO_ALPHA_RATIO = 1e3, 1e2
_MAX_RIDGE_FACTOR, _MIN_RIDGE_FACTOR = 1e2, 1e-3  # times the total and the median column curvature
_MIN_Z_SCORE = 4.0  # of a column in the null model, for the grid to reach its scale
_EXTENSION_SIZE, _MAX_GRID_SIZE = 15, 250
_MIN_SCORE_GAIN = 1e-6  # relative to the scores' range, which is the accuracy of the fits


@torch.inference_mode()
def compute_automatic_alphas(
    training_set: TrainingSet, l1_ratios: NDArray[Any], max_iter: int
) -> tuple[NDArray[Any], float | None]:
    """Return a geometric grid, from nearly zero coefficients to a small penalty, and `min_alpha`.

    Under a lasso the first alpha is the smallest at which every penalised coefficient is zero.
    `min_alpha` is weak enough for each column that clearly predicts y, whatever its units.
    """
    objective = training_set.with_penalty(1.0, 0.0).objective.with_dtype(torch.float64)
    curvatures, gradients = _compute_null_statistics(objective)
    ridge = objective.layout.split(objective.penalty.ridge)[0]
    is_usable = (curvatures > 0) & (ridge > 0)
    is_predictive = is_usable & (gradients.square() > _MIN_Z_SCORE**2 * curvatures)
    endpoints, limits = [], []
    if not l1_ratios.all():
        # A ridge affects a coefficient when it is comparable to its column's curvature.
        ratios = (curvatures / ridge).mean(1)[is_usable.any(1)]
        endpoints += [_MAX_RIDGE_FACTOR * ratios.sum().item()]
        endpoints += [_MIN_RIDGE_FACTOR * ratios.median().item()]
        limits += (curvatures / ridge)[is_predictive].tolist()
    if l1_ratios.any():
        row_count, feature_count = training_set.dataset.shape
        alpha_max = _compute_alpha_max(training_set, max_iter)
        alpha_ratio = _WIDE_LASSO_ALPHA_RATIO if feature_count > row_count else _LASSO_ALPHA_RATIO
        endpoints += [alpha_max / l1_ratios[l1_ratios > 0].min()]
        endpoints += [alpha_max / l1_ratios.max() / alpha_ratio]
        limits += (gradients.abs() / ridge / 2)[is_predictive].tolist()
    if not (np.isfinite(endpoints).all() and min(endpoints) > 0):  # no penalised column matters
        return np.ones(1), None
    alphas = np.geomspace(max(endpoints), min(endpoints), get_grid_size(l1_ratios))
    return alphas, min(limits, default=np.inf)


def compute_next_alphas(grid: Grid, mean_scores: NDArray[Any]) -> NDArray[Any] | None:
    """The continuation of an automatic grid, if it ends above `min_alpha` or at its best score."""
    if grid.min_alpha is None or len(grid.alphas) >= _MAX_GRID_SIZE:
        return None
    scores = np.fmax.reduce(mean_scores)
    best_other, worst = np.fmax.reduce(scores[:-1]), np.fmin.reduce(scores)
    is_improving = scores[-1] > best_other + _MIN_SCORE_GAIN * (best_other - worst)
    if not (is_improving or grid.alphas[-1] > grid.min_alpha):
        return None
    ratio = grid.alphas[1] / grid.alphas[0]
    alphas: NDArray[Any] = grid.alphas[-1] * ratio ** np.arange(1, _EXTENSION_SIZE + 1)
    return alphas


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


def _compute_null_statistics(objective: Objective) -> tuple[torch.Tensor, torch.Tensor]:
    """Each coefficient's curvature and gradient. The curvature of a constant column is zero."""
    state = objective.evaluate(objective.compute_null_params())
    totals, sums, squares = objective.data.sum_blocks(
        Block.compute_moments, state.point, torch.float64
    )
    curvatures = squares - sums**2 / totals * objective.has_free_intercepts
    gradients = objective.layout.split(state.gradient)[0]
    return curvatures.where(curvatures > 1e-12 * squares, 0.0), gradients
