"""Maximising the marginal likelihood, and measuring its curvature and its profiles."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor

from ..objective.result import Status
from ..solvers.generalized_inverse import GeneralizedInverse
from .basis import compute_basis
from .levels import Levels
from .line_search import Point, search_line
from .marginal_likelihood import MarginalLikelihood

MAX_STD = 50.0
MAX_POINT_COUNT = 257
_MIN_VARIANCE_PARAMETER = 1e-8  # it stands for a variance of zero
_MAX_STEP = 2.0  # in a variance parameter, and in the mean logit relative to its deviation
_REFRESH_DECREASE_FRACTION = 1e-2  # of the objective, in a step that outdates the Hessian
_FIRST_POINT_COUNT = 5
_QUADRATURE_TOL_FACTOR = 10
_PROFILE_TOL = 1e-2
_MAX_PROFILE_ITERATIONS = 30
_DIFFERENCE_STEP = 1e-2  # in standard errors


class MarginalFit:
    """`point` is the current iterate, in the parameters of `MarginalLikelihood`."""

    def __init__(
        self,
        columns: Tensor,
        offsets: Tensor | None,
        proportions: Tensor,
        weights: Tensor,
        levels: Levels,
        ridge: NDArray[Any],
        norms: NDArray[Any],
        resolution: float,
        is_identified: NDArray[Any],
    ) -> None:
        """The arguments are those of `MarginalLikelihood` and `compute_basis`.

        The variance of a grouping column stays at zero unless it `is_identified`.
        """
        gram = (columns @ columns.T).numpy(force=True)
        self.basis = compute_basis([columns], gram, norms, ridge, resolution)
        successes = proportions * weights
        mean = (successes.sum() / weights.sum()).item()
        self.likelihood = MarginalLikelihood(
            self.basis.transform(columns),
            offsets,
            successes,
            weights,
            levels,
            self.basis.matrix.T * ridge @ self.basis.matrix,
            np.divide(levels.counts, mean * (1 - mean) * weights.sum().item()),
            weights.new_zeros(sum(levels.counts)),
        )
        self._coef_count = len(self.likelihood.columns)
        self._bounds = np.tile([[-np.inf], [np.inf]], self._coef_count + len(levels.counts))
        self._bounds[0, self._coef_count :] = _MIN_VARIANCE_PARAMETER
        self._bounds[1, self._coef_count :] = np.log1p(MAX_STD**2 / self.likelihood.units)
        self._bounds[1, self._coef_count :][~is_identified] = _MIN_VARIANCE_PARAMETER
        self.iteration_count = 0

    def start(self, coef: NDArray[Any], variances: NDArray[Any]) -> None:
        matrix = np.hstack(self.basis[:2])
        params = np.linalg.solve(matrix, coef)[: self._coef_count]
        self.point = self._evaluate(np.append(params, np.log1p(variances / self.likelihood.units)))
        self._hessian = self.likelihood.approximate_hessian(self.point)

    def get_coef(self) -> NDArray[Any]:
        return self.basis.matrix @ self.point.params[: self._coef_count]

    def get_stds(self, params: NDArray[Any]) -> NDArray[Any]:
        is_zero = params[self._coef_count :] <= _MIN_VARIANCE_PARAMETER
        return np.where(is_zero, 0.0, self.likelihood.get_variances(params)) ** 0.5

    def _evaluate(self, params: NDArray[Any]) -> Point:
        return self.likelihood.evaluate(params.clip(*self._bounds))

    def maximize(self, tol: float, max_iter: int) -> Status:
        """Projected BFGS, until a step is within `tol` standard errors by two Hessians."""
        lower, upper = self._bounds
        information = self._hessian
        for iteration in range(max_iter + 1):
            point = self.point
            is_free = np.where(point.gradient > 0, point.params > lower, point.params < upper)
            inverse = GeneralizedInverse(self._hessian, is_free)
            if 2 * inverse.estimate_gap(point.gradient) <= tol**2:
                inverse = GeneralizedInverse(information, is_free)
                if 2 * inverse.estimate_gap(point.gradient) <= tol**2:
                    return Status.CONVERGED
            if iteration == max_iter:
                break
            direction = self._limit_step(-inverse.solve(point.gradient))
            if (next_point := search_line(self._evaluate, point, direction)) is None:
                return Status.STALLED
            self.point = next_point
            self.iteration_count += 1
            if point.value - next_point.value > _REFRESH_DECREASE_FRACTION * point.value:
                self._hessian = information = self.likelihood.approximate_hessian(next_point)
            else:
                self._update_hessian(point)
        return Status.RUNNING

    def _limit_step(self, step: NDArray[Any]) -> NDArray[Any]:
        """Far from the current logits, the modes would take many iterations to find."""
        coef_step, variance_step = np.split(step, [self._coef_count])
        logits = self.likelihood.columns.new_tensor(coef_step) @ self.likelihood.columns
        max_change = _MAX_STEP * math.sqrt(
            1 + self.likelihood.get_variances(self.point.params).sum()
        )
        ratios = logits.abs().mean().item() / max_change, abs(variance_step).max() / _MAX_STEP
        return step / max(*ratios, 1)

    def _update_hessian(self, previous: Point) -> None:
        step = self.point.params - previous.params
        change = self.point.gradient - previous.gradient
        if step @ change > 0:
            product = self._hessian @ step
            self._hessian = self._hessian + np.outer(change, change) / (step @ change)
            self._hessian -= np.outer(product, product) / (step @ product)

    def refine_quadrature(self, tol: float, max_iter: int) -> Status | None:
        """Raise the order until the optimum stops moving. None if it has not by the last order."""
        max_change = _QUADRATURE_TOL_FACTOR * tol
        while (point_count := self.likelihood.point_count) < MAX_POINT_COUNT:
            previous = self.point
            self.likelihood.point_count = max(2 * point_count - 1, _FIRST_POINT_COUNT)
            self.point = self._evaluate(previous.params)
            status = self.maximize(tol, max_iter)
            step = self.point.params - previous.params
            distance = math.sqrt(max(step @ self._hessian @ step, 0))
            if max(distance, abs(self.point.value - previous.value) / 10) <= max_change:
                return status
        return None

    def compute_covariance_root(self) -> NDArray[Any]:
        """For the coefficients, by differences of the gradient. A variance of zero is fixed."""
        params = self.point.params
        is_free = params > self._bounds[0]
        root = GeneralizedInverse(self._hessian, is_free).root
        with np.errstate(divide="ignore"):
            room = ((params - self._bounds[0])[is_free, None] / abs(root[is_free])).min(0)
        steps = (root * np.minimum(_DIFFERENCE_STEP, room / 2)).T
        evaluate = self.likelihood.evaluate
        changes = [evaluate(params + s).gradient - evaluate(params - s).gradient for s in steps]
        hessian = steps @ np.transpose(changes) / 2
        inverse = GeneralizedInverse((hessian + hessian.T) / 2, np.ones(len(steps), bool))
        return self.basis.matrix @ steps.T[: self._coef_count] @ inverse.root

    def compute_std_limits(self, column_index: int, quantile: float) -> list[float]:
        """Where the root of a standard deviation's profile deviance reaches `quantile`."""
        index = self._coef_count + column_index
        optimum, hessian, bounds = self.point, self._hessian, self._bounds
        root = GeneralizedInverse(hessian, np.ones(len(hessian), bool)).root
        direction = root @ root[index] / (root[index] @ root[index])

        def compute_excess(value: float) -> float:
            self._bounds = bounds.copy()
            self._bounds[:, index] = value
            self.point = self._evaluate(
                optimum.params + (value - optimum.params[index]) * direction
            )
            self.maximize(_PROFILE_TOL, _MAX_PROFILE_ITERATIONS)
            deviance = 2 * max(self.point.value - optimum.value, 0)
            self.point, self._hessian, self._bounds = optimum, hessian, bounds
            return math.sqrt(deviance) - quantile

        limits = []
        step_size = 1.5 * quantile * np.linalg.norm(root[index])
        for sign, bound, unbounded in zip((-1, 1), bounds[:, index], (0.0, np.inf), strict=True):
            inner = outer = optimum.params[index]
            while inner != bound:
                outer = np.clip(inner + sign * step_size, *bounds[:, index])
                if compute_excess(outer) > 0:
                    break
                inner = outer
            if inner == bound:
                limits.append(unbounded)
                continue
            value = brentq(compute_excess, inner, outer, xtol=1e-4 * step_size)
            limits.append(math.sqrt(self.likelihood.units[column_index] * math.expm1(value)))
        return limits
