"""Mini-batch descent on the same objective that the exact solvers minimise."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.tuning import TUNING
from ..operators.data import LocalData
from ..operators.shard import Block, get_block_row_count
from ..operators.threads import limit_threads
from ..solvers.objective import Objective
from .options import DescentOptions
from .rules import Adam, Momentum
from .schedule import compute_adam_lr
from .standardization import TYPICAL_CURVATURE, Standardization, add_column_sums
from .stream import StreamState

_MIN_THREADED_WORK = 300_000


class Descent:
    """Minimises the objective per unit of weight, in standardised coordinates."""

    def __init__(
        self,
        objective: Objective,
        start: Tensor,
        options: DescentOptions,
        stream: StreamState | None,
    ) -> None:
        data = objective.data
        assert isinstance(data, LocalData)
        self._objective, self._shard, self._dtype = objective, data.shard, data.dtype
        self.options = options
        self._stream = stream
        self.batch_size = min(options.batch_size, data.statistics.row_count)
        state = stream or StreamState.create(start, objective.layout.feature_count)
        self._state, corrector = add_column_sums(state, data.shard, objective.has_free_intercepts)
        self._row_indices, multipliers = corrector.compute_visits(options.batch_size)
        self.minibatch_count = -(-len(self._row_indices) // self.batch_size)
        self._multipliers, self._loss = None, data.shard.loss
        if multipliers is not None:
            self._multipliers = start.new_tensor(multipliers)
            self._loss = self._loss.with_weights(self._multipliers)
        standardize = partial(Standardization.create, objective, options.batch_size, bool(stream))
        self._coordinates = standardize(self._state)
        self._previous_coordinates = standardize(state) if state.sums.any() else self._coordinates
        multiplier = 1 / (self._state.sums[0, 0].item() + self._state.fitted_weight)
        penalty = self._coordinates.transform_penalty(objective.penalty, multiplier, data.dtype)
        moments = self._state.moments.to(data.dtype, copy=True)
        self.rule = options.rule(penalty, moments, self._state.step_count)
        self.standardized_params = self.convert_stream_params(start)
        self._full_batch: Block | None = None

    @property
    def stream_state(self) -> StreamState:
        return replace(
            self._state, moments=self.rule.moments.double(), step_count=self.rule.step_count
        )

    def to_original_params(self, standardized_params: Tensor) -> Tensor:
        return self._objective.penalty.clip(
            self._coordinates.to_original_params(standardized_params)
        )

    def to_centered_params(self, params: Tensor) -> Tensor:
        clipped = self._objective.penalty.clip(params)
        return self._coordinates.to_centered_params(clipped).to(self._dtype)

    def with_objective(self, objective: Objective) -> "Descent":
        """The same descent, with the same moments, under other bounds."""
        start = self.to_original_params(self.standardized_params)
        other = Descent(objective, start, self.options, self._stream)
        other.rule.moments.copy_(self.rule.moments)
        other.rule.step_count = self.rule.step_count
        return other

    def convert_stream_params(self, params: Tensor) -> Tensor:
        """Standardise raw parameters that the previous chunks of a stream have reached."""
        anchor = self._state.anchor
        displacement = self._coordinates.shrink_steps(params - anchor, self._previous_coordinates)
        centered = self._coordinates.to_centered_params(anchor + displacement)
        return self.rule.penalty.clip(centered.to(self._dtype, copy=True))

    def suggest_lr(self) -> float:
        """About the largest rate that is stable, from the curvature and the batches' noise."""
        total_variance = self._coordinates.total_variance + 1
        if isinstance(self.rule, Adam):
            return compute_adam_lr(self._coordinates.total_variance)
        noise = total_variance / self.batch_size * (self.batch_size < self._state.row_count)
        momentum_factor = 10.0 if isinstance(self.rule, Momentum) else 1.0
        stable = 1 / (
            1.5 * TYPICAL_CURVATURE * (self._estimate_max_variance() / momentum_factor + noise)
        )
        return min(stable, 1.5) if noise else stable  # beyond that, a rate only adds noise

    def _estimate_max_variance(self) -> float:
        """The largest eigenvalue of the standardised covariance, by power iteration on a sample."""
        n, d = self._shard.design.shape
        sample = slice(None, None, n // 2000 | 1)
        rows = self._shard.design.select_rows(sample)
        design = self._coordinates.transform_design(rows, torch.float64)
        weights = 1.0 if self._multipliers is None else self._multipliers[sample, None].square()
        vector = torch.from_numpy(np.random.default_rng(0).normal(size=(d, 1))).to(design.device)
        for _ in range(8):
            logits = design.multiply(vector / (vector.norm() + 1e-300))
            vector = design.multiply_transposed(logits * weights)
        return 1 + vector.norm().item() / design.shape[0]

    def iterate_minibatches(
        self, seed: int
    ) -> Generator[tuple[NDArray[Any] | None, Block], None, None]:
        """Yield each mini-batch's row indices and rows. Rows are standardised in blocks."""
        shard, size = self._shard, self.batch_size
        n = len(self._row_indices)
        if size == n:
            self._full_batch = self._full_batch or self._standardize_rows(slice(None))
            yield None, self._full_batch
            return
        # The order depends on the steps so far, so that a resumed run shuffles as it would have.
        order = np.random.default_rng([seed, self.rule.step_count]).permutation(self._row_indices)
        block_size = size * max(
            1, get_block_row_count(shard.design, shard.layout.output_count) // 8 // size
        )
        for start in range(0, n, block_size):
            row_indices = order[start : start + block_size]
            block = self._standardize_rows(torch.from_numpy(row_indices).to(shard.design.device))
            with limit_threads(size * shard.layout.size < _MIN_THREADED_WORK):
                for k, batch in enumerate(block.split(size)):
                    yield row_indices[k * size : (k + 1) * size], batch

    def _standardize_rows(self, index: slice | Tensor) -> Block:
        shard = self._shard
        design = self._coordinates.transform_design(shard.design.select_rows(index), self._dtype)
        return Block(design, self._loss.select_rows(index), shard.layout, caches_logits=False)

    def run_step(self, batch: Block, lr: float, inverse_mean_weight: float) -> Tensor:
        """Update the parameters, and return the mini-batch's summed loss before the update.

        `inverse_mean_weight` is the number of rows over their total weight.
        """
        logits = batch.forward(batch.design, self.standardized_params)
        if batch.loss.offsets is not None:
            logits += batch.loss.offsets
        value, residual = batch.loss.compute_value_and_residual(logits)
        # Divide by the nominal batch size, so that rows of a short batch have the same weight.
        gradient = batch.backward(batch.design, residual).mul_(
            inverse_mean_weight / self.batch_size
        )
        if batch.layout.has_shared_output:
            self._update_ordinal_params(gradient, lr)
        else:
            self.rule.update(self.standardized_params, gradient, lr)
        return value

    def _update_ordinal_params(self, gradient: Tensor, lr: float) -> None:
        """Clip the thresholds' gradient, which is unbounded, and keep them in order."""
        coef_count = self._shard.layout.coef_count
        gradient[coef_count:].clamp_(-1.0, 1.0)
        self.rule.update(self.standardized_params, gradient, lr)
        intercepts = self.standardized_params[coef_count:]
        steps = torch.arange(len(intercepts), dtype=intercepts.dtype, device=intercepts.device)
        widths = (steps + 1) * TUNING.min_level_width
        intercepts.copy_((intercepts + widths).cummin(0).values - widths)

    def compute_penalty_value(self) -> float:
        """Per unit of weight."""
        return self.rule.penalty.compute_value(self.standardized_params).item()
