"""A line search for the strong Wolfe conditions, by bracketing (Nocedal and Wright, section 3.5).

Scalars are floats, or with a problem axis arrays, and every problem is evaluated in each trial.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from ..objective.formulas import VALUE_ERROR
from ..objective.penalty import Penalty
from ..objective.tuning import TUNING
from ..operators.tensors import read_scalars, scale_problems
from .objective import Objective, State

_MAX_TRIALS = 50
_MAX_EXTRAPOLATIONS = 3
_ARMIJO_COEFFICIENT = 0.01
_MAX_OVERSHOOT = 0.8  # the largest positive slope, relative to the initial one
_VALUE_NOISE = {torch.float32: 1e-6, torch.float64: VALUE_ERROR}
_MAX_VALUE_NOISE = 1e-5  # where the terms of the logits cancel


class Slope(NamedTuple):
    total: Any
    lasso_change: float  # the lasso term's secant slope, an upper bound for step sizes up to 1


class LineSearchResult(NamedTuple):
    state: State
    step_size: Any
    evaluation_count: int


class _Trial(NamedTuple):
    step_size: Any
    value: Any
    slope: Any


def compute_slope(penalty: Penalty, state: State, direction: Tensor) -> Slope:
    smooth_slope = vecdot(state.gradient, direction)
    if penalty.lasso is None:
        return Slope(read_scalars(smooth_slope)[0], 0.0)
    slope, lasso_change = read_scalars(
        smooth_slope, penalty.compute_lasso_change(state.params, direction)
    )
    return Slope(slope + lasso_change, lasso_change)


@np.errstate(all="ignore")
def search_line(
    objective: Objective,
    origin: State,
    direction: Tensor,
    slope: Slope,
    curvature_coefficient: float,
    max_step: float,
) -> LineSearchResult | None:
    """Return None if the objective decreases for no problem.

    The search uses slopes, which stay accurate when changes in value are below rounding error. Near
    separation, the slope increases sharply where the step misclassifies a row. Stopping there gives
    that row curvature, so that the next direction accounts for it.
    """
    penalty = objective.penalty
    noise = origin.value * _VALUE_NOISE[objective.data.dtype]
    is_done = np.logical_not(slope.total < 0)
    step_size = np.where(is_done, 0.0, 1.0)
    bracket_lower = _Trial(0.0, origin.value, slope.total)
    bracket_upper = _Trial(np.inf, np.nan, np.nan)
    for trial_index in range(_MAX_TRIALS + 1):
        if not step_size.any():
            break
        state = objective.evaluate(
            penalty.clip(origin.params + scale_problems(direction, step_size))
        )
        result = LineSearchResult(state, step_size, trial_index + 1)
        (smooth_slope,) = read_scalars(vecdot(state.gradient, direction))
        trial = _Trial(
            step_size, np.float64(state.value), np.float64(smooth_slope + slope.lasso_change)
        )
        # By convexity, a negative slope implies a decrease, even if rounding error hides it.
        is_decreasing = (trial.slope < 0) & (trial.value < origin.value * (1 + _MAX_VALUE_NOISE))
        armijo_limit = origin.value + _ARMIJO_COEFFICIENT * step_size * slope.total + noise
        satisfies_armijo = is_decreasing | (trial.value <= armijo_limit)
        is_acceptable = satisfies_armijo & (trial.slope <= -_MAX_OVERSHOOT * slope.total)
        is_done = is_done | (is_acceptable & (trial.slope >= curvature_coefficient * slope.total))
        if np.all(is_done | is_acceptable) and np.mean(is_done) >= TUNING.batch_quorum:
            return result
        is_below_minimizer = satisfies_armijo & (trial.slope < 0)
        bracket_lower = _select_trial(is_below_minimizer, trial, bracket_lower)
        bracket_upper = _select_trial(is_below_minimizer, bracket_upper, trial)
        is_unbracketed = np.isinf(bracket_upper.step_size)
        if trial_index == 0 and not penalty.is_smooth and is_unbracketed:
            max_step = min(max_step, penalty.compute_max_linear_step(origin.params, direction))
        is_resolved = -slope.total * (bracket_upper.step_size - bracket_lower.step_size) <= noise
        is_exhausted = np.where(
            is_unbracketed,
            (step_size >= max_step) | (trial_index >= _MAX_EXTRAPOLATIONS),
            (is_resolved & (trial_index >= 2)) | (trial_index == _MAX_TRIALS - 1),
        )
        next_step_size = np.where(
            is_unbracketed,
            np.minimum(_extrapolate(slope.total, trial), max_step),
            _interpolate(bracket_lower, bracket_upper, noise, trial_index),
        )
        step_size = np.where(
            is_done, step_size, np.where(is_exhausted, bracket_lower.step_size, next_step_size)
        )
        is_done = is_done | is_exhausted
        if np.array_equal(step_size, trial.step_size):
            return result
    return None


def _select_trial(is_first: Any, first: _Trial, second: _Trial) -> _Trial:
    return _Trial(*(np.where(is_first, *pair) for pair in zip(first, second, strict=True)))


def _extrapolate(initial_slope: Any, last_trial: _Trial) -> Any:
    """Secant step on the slopes, enlarged because the logistic loss's curvature decays."""
    slope_change = last_trial.slope - initial_slope
    distance = np.where(
        slope_change > 0, -last_trial.slope * last_trial.step_size / slope_change, np.inf
    )
    return np.minimum(last_trial.step_size + 1.8 * distance, 4 * last_trial.step_size)


def _interpolate(lower: _Trial, upper: _Trial, noise: Any, trial_index: int) -> Any:
    """The root of a power-law model of the slope, fitted to the change in value.

    The exponent is 1 for a quadratic, and large if a few margins change sign late in the step.
    """
    width = upper.step_size - lower.step_size
    slope_change = upper.slope - lower.slope
    linearization_error = upper.value - lower.value - lower.slope * width
    exponent = np.where(
        (10 * noise < linearization_error) & (linearization_error < np.inf),
        slope_change * width / linearization_error - 1,
        1,
    )
    fraction = (-lower.slope / slope_change) ** (1 / np.clip(exponent, 0.5, 10.0))
    fraction = np.where((0 < slope_change) & (slope_change < np.inf), fraction, 0.1)
    # Backtrack at an increasing rate, since the direction's scale may be wrong by any factor.
    backtracking_step = width * np.clip(fraction, 0.05, 0.8) / 3.0 ** max(trial_index - 1, 0)
    interior_step = np.where(
        upper.step_size > 20 * lower.step_size,
        np.sqrt(lower.step_size * upper.step_size),
        lower.step_size + width * np.clip(fraction, 0.3, 0.7),
    )
    return np.where(lower.step_size == 0, backtracking_step, interior_step)
