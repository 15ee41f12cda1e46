"""Profile likelihood: intervals and tests from refits with some coefficients constrained."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri

from ..covariance.factored_matrix import HypothesisTest
from ..model.fit import Fit
from ..model.identification import Identification

_MAX_STEPS = 1000
_MAX_TRIALS = 50
_TOLERANCE = 1e-8  # in log-likelihood


@dataclass
class _Point:
    position: NDArray[Any]
    loss: float  # the negative log-likelihood, with Firth's penalty if there is one
    gradient: NDArray[Any]


class ProfileLikelihood:
    """Positions are whitened offsets from the fit, so the Hessian at zero is the identity.

    BFGS then needs only a few steps for each refit, and no Hessian.
    """

    def __init__(self, fit: Fit, identification: Identification) -> None:
        self._fit = fit
        self._likelihood = identification.likelihood
        self._root = identification.inverse.root * fit.weight_unit**-0.5
        self._identity = np.eye(self._root.shape[1])
        self._optimum = self._evaluate(np.zeros(len(self._identity)))
        self._optimum = self._minimize(self._optimum, self._identity.copy())

    def compute_lr_test(self, contrasts: Any) -> HypothesisTest:
        """The likelihood-ratio test that `contrasts @ params` is zero."""
        constraints = contrasts @ self._root
        pseudoinverse = np.linalg.pinv(constraints)
        target = -contrasts @ self._fit.params.numpy()
        point = self._optimum
        for _ in range(_MAX_TRIALS):
            step = pseudoinverse @ (target - constraints @ point.position)
            point, is_full_step = self._take_finite_step(point, step)
            point = self._minimize(point, self._identity - pseudoinverse @ constraints)
            if is_full_step:
                return HypothesisTest.from_statistic(
                    self._compute_statistic(point), len(constraints)
                )
        raise _create_convergence_error()

    def compute_interval(self, contrast: Any, alpha: float) -> tuple[float, float]:
        """The values of the one-row `contrast @ params` that the test does not reject."""
        row = (contrast @ self._root)[0]
        std_err = np.linalg.norm(row)
        quantile = -ndtri(alpha / 2)
        estimate = (contrast @ self._fit.params.numpy())[0] + row @ self._optimum.position
        lower_distance, upper_distance = (
            self._find_limit_distance(sign * row / std_err, quantile) for sign in (-1, 1)
        )
        return estimate - std_err * lower_distance, estimate + std_err * upper_distance

    def _find_limit_distance(self, direction: NDArray[Any], quantile: float) -> float:
        """Newton's method on the square root of the statistic, which is almost linear."""
        optimum = self._optimum
        inverse_hessian = self._identity - np.outer(direction, direction)
        point = optimum
        step = quantile * direction
        bracket_lower = 0.0
        bracket_upper = math.inf
        for _ in range(_MAX_TRIALS):
            point = self._minimize(self._take_finite_step(point, step)[0], inverse_hessian)
            offset = point.position - optimum.position
            distance = offset @ direction
            z = math.sqrt(self._compute_statistic(point))
            if z < quantile:
                bracket_lower = distance
            else:
                bracket_upper = distance
            next_distance = distance + (quantile - z) * z / max(point.gradient @ direction, 1e-300)
            if abs(z - quantile) < 1e-3 * quantile:
                return float(next_distance)
            if not bracket_lower < next_distance < min(bracket_upper, 4 * distance):
                next_distance = min((bracket_lower + bracket_upper) / 2, 4 * distance)
            step = offset * (next_distance / distance - 1)
        raise _create_convergence_error()

    def _compute_statistic(self, point: _Point) -> float:
        return max(2 * (point.loss - self._optimum.loss), 0)

    def _take_finite_step(self, point: _Point, step: NDArray[Any]) -> tuple[_Point, bool]:
        """Halve `step` until the loss is finite. Also return whether the full step was taken."""
        for halving_count in range(_MAX_TRIALS):
            trial_point = self._evaluate(point.position + step / 2**halving_count)
            if math.isfinite(trial_point.loss):
                return trial_point, halving_count == 0
        raise _create_convergence_error()

    def _minimize(self, point: _Point, inverse_hessian: NDArray[Any]) -> _Point:
        """Run BFGS within the range of `inverse_hessian`, which is updated in place."""
        for _ in range(_MAX_STEPS):
            step = -inverse_hessian @ point.gradient
            predicted_decrease = -point.gradient @ step
            tolerance = _TOLERANCE * max(point.loss - self._optimum.loss, 1)
            if predicted_decrease < tolerance + 1e-14 * abs(point.loss):
                return point
            for _ in range(_MAX_TRIALS):
                trial_point = self._evaluate(point.position + step)
                if trial_point.loss <= point.loss - 1e-4 * predicted_decrease:
                    break
                step = step / 3
                predicted_decrease = predicted_decrease / 3
            else:
                return point  # the remaining decrease is below the rounding error of the loss
            gradient_change = trial_point.gradient - point.gradient
            point = trial_point
            if (curvature := step @ gradient_change) > 0:
                scaled_change = inverse_hessian @ gradient_change
                half_update = np.outer(
                    step * (1 + gradient_change @ scaled_change / curvature) / 2 - scaled_change,
                    step / curvature,
                )
                inverse_hessian += half_update + half_update.T
        raise _create_convergence_error()

    def _evaluate(self, position: NDArray[Any]) -> _Point:
        fit = self._fit
        step = self._root @ position
        if fit.spec.firth:
            state = fit.objective.evaluate(fit.state.params + torch.from_numpy(step))
            loss = state.value
            gradient = state.gradient.numpy()
        else:
            loss, gradient = self._likelihood.compute_loss_and_gradient(step)
        return _Point(position, fit.weight_unit * loss, fit.weight_unit * gradient @ self._root)


def _create_convergence_error() -> ValueError:
    return ValueError(
        "The profile likelihood is too flat for its refits to converge. Use ci='wald'."
    )
