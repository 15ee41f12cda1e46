"""Newton's method on the conditional likelihood, with a certificate and a test for separation."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.errors import OutOfRangeError
from ..objective.result import Method, SolverResult, Status
from ..operators.tensors import sum_results
from ..solvers.generalized_inverse import GeneralizedInverse
from .basis import compute_basis
from .line_search import Point, search_line
from .strata import create_blocks

_MIN_DECREMENT = 1e-14  # below this, the gradient may be rounding error
_SEPARATION_DECREMENT = 1e-7  # by then, a Newton step has converged in every finite direction
_MIN_EFFECT_FRACTION, _MARGIN_TOLERANCE = 1e-4, 1e-6


class ConditionalLikelihood:
    def __init__(
        self,
        columns: Tensor,
        offsets: Tensor | None,
        strata: NDArray[Any],
        is_case: NDArray[Any],
        alpha: float,
        resolution: float,
    ) -> None:
        """`columns` is the transpose of X, whose entries have the relative `resolution`."""
        norms = torch.linalg.vector_norm(columns, dim=1).numpy(force=True)
        if not np.isfinite(norms).all():
            raise OutOfRangeError
        self._device = columns.device
        self.stratum_count = int(strata.max()) + 1
        self.blocks = list(create_blocks(columns, offsets, strata, is_case))
        self._ridge = alpha * np.eye(len(columns))
        self.start = self.evaluate(np.zeros(len(columns)))
        parts = [block.columns for block in self.blocks]
        gram = self.start.state - self._ridge
        self.basis = compute_basis(parts, gram, norms, self._ridge.diagonal(), resolution)
        if not self.basis.is_identity:
            self.blocks = [replace(b, columns=self.basis.transform(b.columns)) for b in self.blocks]
            self._ridge = alpha * self.basis.matrix.T @ self.basis.matrix
            self.start = self.evaluate(np.zeros(len(self._ridge)))

    def evaluate(self, params: NDArray[Any]) -> Point:
        """The state is the Hessian."""
        gradient = self._ridge @ params
        point = Point(params, params @ gradient / 2, gradient, self._ridge)
        if not self.blocks:
            return point
        vector = torch.from_numpy(params).to(self._device)
        terms = sum_results(block.evaluate(vector) for block in self.blocks)
        return Point(params, *map(np.add, point[1:], (term.numpy(force=True) for term in terms)))

    def maximize(self, tol: float, max_iter: int) -> SolverResult:
        """Stop when the parameters are proved to be within about `tol` standard errors.

        The third derivative along a vector is at most the second, times the range of the sums of
        a stratum's logits over its choices of cases. If that range is below 1 on the ellipsoid of
        the Newton step, the optimum is finite, and the gap is at most the squared decrement.
        """
        point, status, gap, separating = self.start, Status.RUNNING, math.nan, ()
        ranges = np.zeros(len(point.params))
        for block in self.blocks:
            lowest, highest = (f(block.columns, (1, 2)) for f in (torch.amin, torch.amax))
            ranges = np.maximum(ranges, block.case_count * (highest - lowest).numpy(force=True))
        for iteration_count in range(max_iter + 1):
            inverse = GeneralizedInverse(point.state, np.ones(len(ranges), bool))
            direction = -inverse.solve(point.gradient)
            decrement = 2 * inverse.estimate_gap(point.gradient)
            max_range = ranges @ np.linalg.norm(inverse.root, axis=1) * math.sqrt(decrement)
            is_certified = max_range < 1 and inverse.rank == len(ranges)
            gap = decrement / (point.value or 1.0) + math.ulp(1.0) if is_certified else math.nan
            if is_certified and decrement <= max(tol**2 * min(point.value, 1), _MIN_DECREMENT):
                status = Status.CONVERGED
                break
            may_separate = not (is_certified or self._ridge.any())
            if may_separate and decrement < _SEPARATION_DECREMENT:
                separating = self._find_separating_columns(direction, ranges)
            if separating or decrement < _MIN_DECREMENT:
                status = Status.SEPARATED if separating else Status.STALLED
                break
            if iteration_count < max_iter:
                point = search_line(self.evaluate, point, direction) or point
        self.optimum = point
        coef, methods = self.basis.matrix @ point.params, (Method("torch", "newton-cholesky"),)
        return SolverResult(
            coef[None], np.zeros(1), status, gap, iteration_count, methods, (), separating
        )

    def compute_log_likelihood(self) -> float:
        params = self.optimum.params
        return float(params @ self._ridge @ params / 2 - self.optimum.value)

    def _find_separating_columns(self, direction: NDArray[Any], ranges: NDArray[Any]) -> Any:
        """The columns of `direction`, if along it no control gains on a case of its stratum."""
        effects = abs(direction) * ranges
        direction = np.where(effects > _MIN_EFFECT_FRACTION * effects.max(), direction, 0.0)
        vector = torch.from_numpy(direction).to(self._device)
        for block in self.blocks:
            cases, controls = block.multiply(vector).tensor_split([block.case_count])
            scales = replace(block, columns=block.columns.abs()).multiply(vector.abs()).amax(0)
            if (cases.amin(0) - controls.amax(0) < -_MARGIN_TOLERANCE * scales).any():
                return ()
        return tuple(np.flatnonzero(self.basis.matrix @ direction).tolist())
