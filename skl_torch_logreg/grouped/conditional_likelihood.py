"""Newton's method on the conditional likelihood, with a certificate and a test for separation."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..kernels.grouped import GROUPED
from ..objective.errors import OutOfRangeError
from ..objective.result import Method, SolverResult, Status
from ..operators.threads import run_tasks
from ..solvers.generalized_inverse import GeneralizedInverse, compute_squared_row_norms
from .basis import compute_basis
from .line_search import Point, search_line
from .strata import StratumBlock, create_blocks
from .table import GroupedTable

_SAVED_SECONDS_PER_ENTRY = 1.5e-8  # by the kernel, in a fit
_MIN_DECREMENT = 1e-14  # below this, the gradient may be rounding error
_SEPARATION_DECREMENT = 1e-7  # by then, a Newton step has converged in every finite direction
_MIN_EFFECT_FRACTION, _MARGIN_TOLERANCE = 1e-4, 1e-6


class ConditionalLikelihood:
    def __init__(
        self,
        table: GroupedTable,
        is_case: NDArray[Any],
        alpha: float,
        device: torch.device,
    ) -> None:
        columns, strata, resolution = table.features, table.combine_groupings(), table.resolution
        norms = np.sqrt(compute_squared_row_norms(columns))
        if not np.isfinite(norms).all():
            raise OutOfRangeError
        self._device = device
        self.stratum_count = len(strata.labels)
        self.blocks = create_blocks(columns, table.offsets, strata.codes, is_case, device)
        self._thread_count = torch.get_num_threads()
        saved_seconds = _SAVED_SECONDS_PER_ENTRY * columns.size
        self._uses_kernel = device.type == "cpu" and GROUPED.request_or_record(saved_seconds)
        self._ridge = alpha * np.eye(len(columns))
        self.start = self._evaluate_without_offsets()
        parts = [block.columns for block in self.blocks]
        gram = self.start.state - self._ridge
        self.basis = compute_basis(parts, gram, norms, self._ridge.diagonal(), resolution)
        if not self.basis.is_identity:
            self.blocks = [replace(b, columns=self.basis.transform(b.columns)) for b in self.blocks]
            self._ridge = alpha * self.basis.matrix.T @ self.basis.matrix
            self.start = self._evaluate_without_offsets()
        range_factor = max((block.compute_range_factor() for block in self.blocks), default=0.0)
        self._ranges = range_factor * np.sqrt(self.start.state.diagonal())
        if table.offsets is not None:
            self.start = self.evaluate(self.start.params)

    def _evaluate_without_offsets(self) -> Point:
        blocks = [StratumBlock(block.columns, None, block.case_counts) for block in self.blocks]
        return self.evaluate(np.zeros(len(self._ridge)), blocks)

    def evaluate(self, params: NDArray[Any], blocks: list[StratumBlock] | None = None) -> Point:
        """The state is the Hessian."""
        gradient = self._ridge @ params
        tasks = [partial(b.evaluate, params, self._uses_kernel) for b in blocks or self.blocks]
        terms = run_tasks(tasks, self._thread_count if self._uses_kernel else 1)
        terms.append((params @ gradient / 2, gradient, self._ridge))
        sums: Any = map(sum, zip(*terms, strict=True))
        return Point(params, *sums)

    def maximize(self, tol: float, max_iter: int) -> SolverResult:
        """Stop when the parameters are proved to be within about `tol` standard errors.

        The third derivative along a vector is at most the second, times the range of the sums of
        a stratum's logits over its choices of cases. If that range is below 1 on the ellipsoid of
        the Newton step, the optimum is finite, and the gap is at most the squared decrement.
        """
        point, status, gap, separating = self.start, Status.RUNNING, math.nan, ()
        ranges = self._ranges
        is_free = np.ones(len(ranges), bool)
        for iteration_count in range(max_iter + 1):
            inverse = GeneralizedInverse(point.state, is_free)
            direction = -inverse.solve(point.gradient)
            decrement = max(-point.gradient @ direction, 0.0)
            max_range = ranges @ np.sqrt(compute_squared_row_norms(inverse.root) * decrement)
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
                # The curvature falls with the loss, so a step with a large decrease is too short.
                step_size = 1 + min(decrement / point.value, 1) / 2
                point = search_line(self.evaluate, point, step_size * direction) or point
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
            logits, is_case = block.multiply(vector), block.get_case_mask()
            margins = logits.where(is_case, np.inf).amin(0)
            margins -= logits.where(~is_case, -np.inf).amax(0)
            scales = replace(block, columns=block.columns.abs()).multiply(vector.abs()).amax(0)
            if (margins < -_MARGIN_TOLERANCE * scales).any():
                return ()
        return tuple(np.flatnonzero(self.basis.matrix @ direction).tolist())
