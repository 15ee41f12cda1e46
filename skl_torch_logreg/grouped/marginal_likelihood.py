"""The likelihood of a model with random intercepts, integrated over them, and its gradient.

The parameters are the coefficients in a `Basis`, and then `log(variance / unit + 1)` for each
grouping column. `unit` is the sampling variance of a level's effect. The objective is nearly
quadratic on that scale, and zero variance is a bound at which it has a slope.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import roots_hermitenorm
from torch import Tensor
from torch.nn.functional import softplus

from .levels import LevelHessian, Levels
from .line_search import Point

_MODE_TOLERANCE = 1e-9  # on a Newton step in the effects
_MAX_MODE_ITERATIONS = 200
_MAX_FULL_STEP = 1.5  # in a logit. The curvature changes by at most its exponential
_MIN_VARIANCE_CURVATURE = 0.25
_BLOCK_ENTRIES = 2**16  # of the logits at several nodes


class Modes(NamedTuple):
    """The effects that maximise the integrand, and its derivatives there."""

    effects: Tensor
    hessian: LevelHessian
    logits: Tensor
    probabilities: Tensor
    curvatures: Tensor


class Moments(NamedTuple):
    """The means over the nodes that the gradient needs. Their defaults are Laplace's."""

    residuals: Tensor  # of each row
    squared_effects: Tensor
    slopes: Tensor | float = 0.0  # of the integrand's negative logarithm
    scale_factors: Tensor | float = 1.0  # 1 minus the mean of the slope times the node's offset
    log_ratio: Tensor | float = 0.0  # of the integral to Laplace's approximation


@dataclass
class MarginalLikelihood:
    columns: Tensor  # the transpose of X
    offsets: Tensor | None
    successes: Tensor  # y times `weights`
    weights: Tensor
    levels: Levels
    ridge: NDArray[Any]  # the Hessian of the penalty
    units: NDArray[Any]
    effects: Tensor  # the last modes, from which the next search starts
    point_count: int = 1

    @cached_property
    def success_counts(self) -> Tensor:
        return self.levels.sum_rows(self.successes)

    def get_variances(self, params: NDArray[Any]) -> NDArray[Any]:
        return self.units * np.expm1(params[len(self.columns) :])

    def evaluate(self, params: NDArray[Any]) -> Point:
        """The negative log-likelihood plus the penalty. The state is the `Modes`.

        The nodes move with the modes and their curvatures, and so with the parameters. `adjoint`
        carries that dependence, by the implicit function theorem.
        """
        levels = self.levels
        coef = params[: len(self.columns)]
        variances = self.get_variances(params)
        precisions = self.weights.new_tensor((1 / variances).repeat(levels.counts))
        fixed_logits = self.weights.new_tensor(coef) @ self.columns
        if self.offsets is not None:
            fixed_logits += self.offsets
        modes = self._find_modes(fixed_logits, precisions)
        effects, hessian, logits, probabilities, curvatures = modes
        level_variances, row_variances = hessian.compute_variances()
        losses = softplus(logits, threshold=40).mul_(self.weights)
        value = losses.sum() - self.successes @ logits + (precisions * effects) @ effects / 2
        if self.point_count == 1:
            moments = Moments(self.weights * probabilities - self.successes, effects.square())
        else:
            moments = self._integrate(modes, losses, precisions, level_variances.sqrt())
            row_variances *= levels.expand(moments.scale_factors)  # type: ignore[arg-type]
        value += hessian.compute_log_determinant() / 2 - moments.log_ratio
        determinant_slopes = (0.5 - probabilities).mul_(curvatures).mul_(row_variances)
        adjoint = hessian.solve(levels.sum_rows(determinant_slopes).add_(moments.slopes))
        slopes = determinant_slopes.add_(moments.residuals)
        slopes.addcmul_(curvatures, levels.expand(adjoint), value=-1)
        terms = moments.squared_effects + moments.scale_factors * level_variances
        terms = 1 - terms.addcmul_(adjoint, effects, value=-2).mul_(precisions)
        sums = np.array([part.sum().item() for part in terms.split(levels.counts)])
        penalty_gradient = self.ridge @ coef
        gradient = np.append(
            (self.columns @ slopes).numpy(force=True) + penalty_gradient,
            sums * (variances + self.units) / (2 * variances),
        )
        constant = (np.log(variances) @ levels.counts + coef @ penalty_gradient) / 2
        return Point(params, value.item() + constant, gradient, modes)

    def _find_modes(self, fixed_logits: Tensor, precisions: Tensor) -> Modes:
        """Newton's method. A long step is shortened to its logarithm, which ensures descent."""
        levels = self.levels
        effects = self.effects
        for _ in range(_MAX_MODE_ITERATIONS):
            per_row, (expected, diagonal) = levels.evaluate(effects, fixed_logits, self.weights)
            hessian = levels.factorize(per_row[2], diagonal.add_(precisions))
            step = hessian.solve(expected.sub_(self.success_counts).addcmul_(precisions, effects))
            length = step.abs().max().item() * len(levels.counts)
            if length > _MAX_FULL_STEP:
                lengths = step.abs() if len(levels.counts) == 1 else levels.expand(step).abs().max()
                step *= (lengths.log1p().clamp_min(_MAX_FULL_STEP) / lengths).clamp_max(1)
            effects = effects - step
            if length < _MODE_TOLERANCE:
                self.effects = effects
                break
        else:
            effects *= np.nan
        return Modes(effects, hessian, *per_row)

    def _integrate(
        self, modes: Modes, mode_losses: Tensor, precisions: Tensor, scales: Tensor
    ) -> Moments:
        """Adaptive Gauss-Hermite quadrature, for one grouping column."""
        levels = self.levels
        effects = modes.effects
        success_counts = self.success_counts
        sums = effects.new_zeros(4, len(effects))
        expected_sums = torch.zeros_like(mode_losses)
        rule = effects.new_tensor(_create_rule(self.point_count))[..., None]
        for nodes, log_weights in rule.split(max(_BLOCK_ENTRIES // len(mode_losses), 1), 1):
            shifts = nodes * scales
            logits = levels.expand(shifts).add_(modes.logits)
            losses = softplus(logits, threshold=40).mul_(self.weights).sub_(mode_losses)
            increases = shifts * (precisions * (effects + shifts / 2) - success_counts)
            masses = (log_weights - increases - levels.sum_rows(losses)).exp_()
            expected = logits.sigmoid_().mul_(self.weights)
            slopes = levels.sum_rows(expected) - success_counts + precisions * (effects + shifts)
            terms = torch.ones_like(shifts), (effects + shifts).square(), slopes, slopes * shifts
            sums += (torch.stack(terms) * masses).sum(1)
            expected_sums += expected.mul_(levels.expand(masses)).sum(0)
        squares, slopes, products = sums[1:] / sums[0]
        residuals = expected_sums / levels.expand(sums[0]) - self.successes
        return Moments(residuals, squares, slopes, 1 - products, sums[0].log().sum())

    def approximate_hessian(self, point: Point) -> NDArray[Any]:
        """The average information of a linear mixed model with the modes' curvatures."""
        levels = self.levels
        modes = point.state
        scales = (1 + self.units / self.get_variances(point.params)) / np.sqrt(2)
        indicators = np.diag(scales).repeat(levels.counts, 1)
        columns = self.columns, levels.expand(modes.effects * modes.effects.new_tensor(indicators))
        weighted = torch.cat(columns).mul_(modes.curvatures)
        sums = levels.sum_rows(weighted)
        gram = torch.cat([part @ weighted.T for part in columns])
        hessian = gram.addmm_(modes.hessian.solve(sums), sums.T, alpha=-1).numpy(force=True)
        count = len(self.columns)
        hessian[:count, :count] += self.ridge
        hessian[count:, count:] += _MIN_VARIANCE_CURVATURE * np.eye(len(scales))
        return hessian


@cache
def _create_rule(point_count: int) -> NDArray[Any]:
    """The nodes, and the logarithms of their weights divided by the normal density's kernel."""
    nodes, weights = roots_hermitenorm(point_count)
    return np.stack((nodes, np.log(weights / weights.sum()) + nodes**2 / 2))
