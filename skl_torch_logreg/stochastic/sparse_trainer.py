"""The trainer of a mini-batch `fit` on sparse X."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.column_table import CLOCK, COEF, LAST_STEP, SCALE, SECOND_MOMENT, STEP_SIZE
from ..operators.data import LocalData
from ..operators.sparse import SparseDesign
from ..problem.trainer import MinibatchWrapper
from ..problem.training_set import Model, TrainingSet
from .options import DescentOptions
from .sparse_descent import SparseDescent
from .sparse_state import SparseState
from .trainers import DescentTrainer

_OPTIMIZER_FIELDS = [SECOND_MOMENT, STEP_SIZE, LAST_STEP]


class SparseTrainer(DescentTrainer):
    """The steps run on the CPU for every device."""

    descent: SparseDescent

    def __init__(self, rows: TrainingSet, start: Model | None, options: DescentOptions) -> None:
        self.training_set = rows
        super().__init__(rows, self._create_descent(start, options))

    def _create_descent(self, start: Model | None, options: DescentOptions) -> SparseDescent:
        training_set, data = self.training_set, self.training_set.data
        assert isinstance(data, LocalData)
        assert isinstance(data.shard.design, SparseDesign)
        X, loss, penalty = data.shard.design.matrix, data.shard.loss, training_set.objective.penalty
        penalties = np.tile([0.0, 0.0, -np.inf, np.inf], (data.layout.feature_count + 1, 1))
        for field, values in enumerate((penalty.ridge, penalty.lasso, *(penalty.bounds or ()))):
            if values is not None:
                penalties[:, field] = data.layout.reduce_to_columns(values).numpy(force=True)
        coef, intercept = self._split_params(training_set.compute_initial_params(start))
        # No step reaches an empty column, whose optimum is the minimum of its penalty.
        is_empty = np.bincount(X.indices, X.data != 0, len(coef)) == 0
        is_reset = is_empty & penalties[:-1, :2].any(1)
        coef[is_reset] = np.clip(0.0, penalties[:-1][is_reset, 2:3], penalties[:-1][is_reset, 3:])
        state = SparseState.create(len(coef), coef, intercept, penalties[-1])
        targets = loss.labels, loss.weights, loss.off_label_mass
        arrays = [None if tensor is None else tensor.numpy(force=True) for tensor in targets]
        has_free_intercept = training_set.spec.has_free_intercept
        with state.open_transaction(X, *arrays) as transaction:
            descent = SparseDescent(transaction, penalties, options, has_free_intercept)
        self._scales = state.table[:, SCALE].copy()
        return descent

    def _split_params(self, params: Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
        coef, intercept = self.training_set.data.layout.split(params)
        return coef.numpy(force=True).copy(), intercept.numpy(force=True).copy()

    @property
    def params(self) -> Tensor:  # type: ignore[override]
        state = self.descent.state
        parts = state.compute_coef(False, np.float64).ravel(), state.compute_intercept(False)
        return torch.from_numpy(np.concatenate(parts)).to(self.training_set.device)

    def run_epoch(self, wrap_step: MinibatchWrapper | None) -> list[tuple[int, float]]:
        order = self.descent.shuffle_rows(self._seed)
        results: list[tuple[int, float]] = []
        self.descent.update_penalty_value(self.lr)
        if wrap_step is None:
            self._run_steps(order, results)
        else:
            for indices in np.split(order, range(self.batch_size, len(order), self.batch_size)):
                wrap_step(indices, partial(self._run_steps, indices, results))
        self.descent.update_penalty_value(self.lr)
        return results

    def _run_steps(self, order: NDArray[Any], results: list[tuple[int, float]]) -> float:
        rates = np.full(-(-len(order) // self.batch_size), self.lr)
        if self.is_decaying:
            rates *= self._compute_decay(self.descent.state.step_count + np.arange(len(rates)))
        results += self.descent.run_steps(order, rates)
        return results[-1][1]

    def set_model(self, model: Model, training_set: TrainingSet) -> None:
        self.training_set, state, spec = training_set, self.descent.state, training_set.spec
        if state.origins and not spec.has_free_intercept:  # a frozen intercept cannot absorb them
            options = self.descent.options._replace(batch_size=self.batch_size)
            self.descent = self._create_descent(model, options)
            self.descent.state.step_count = state.step_count
            state = self.descent.state
        params = training_set.objective.penalty.clip(training_set.from_model(model))
        state.anchor, intercept = self._split_params(params)
        table, count = state.table[: state.slot_count], state.intercept_slot_count
        values = table[:, COEF : COEF + state.output_count]
        values[:count] = intercept.reshape(-1, state.output_count)
        values[count:] = state.anchor[state.columns[count : len(table)]]
        is_frozen = np.full(len(table), spec.frozen_weight is not None)
        is_frozen[:count] = spec.frozen_bias is not None
        table[:, SCALE] = np.where(is_frozen, 0.0, self._scales[: len(table)])
        table[is_frozen, STEP_SIZE] = 0.0
        table[:, CLOCK] = state.clock
        values[:count] += state.compute_origin_logits(False)

    def get_net_params(self, is_scheduled: bool) -> dict[str, Any]:
        self.is_decaying &= not is_scheduled
        optimizer = torch.optim.Adam if self.descent.options.is_adaptive else torch.optim.SGD
        return {"batch_size": self.batch_size, "lr": self.lr, "optimizer": optimizer}

    def read_optimizer(self, group: dict[str, Any]) -> None:
        self.lr, saved = float(group["lr"]), group.get("sparse_descent")
        if saved is not None and saved is not self._written_state:  # from a checkpoint
            state, fields = self.descent.state, saved["fields"].numpy(force=True)
            if len(fields) == state.slot_count:  # otherwise X has other nonzero columns
                state.table[: state.slot_count, _OPTIMIZER_FIELDS] = fields
                state.step_count, self._seed = saved["step_count"], saved["seed"]
                self._last_step = state.step_count + self._planned_step_count
            self._written_state = saved

    def write_optimizer(self, group: dict[str, Any]) -> None:
        state = self.descent.state
        fields = torch.from_numpy(state.table[: state.slot_count, _OPTIMIZER_FIELDS])
        saved = {"fields": fields, "step_count": state.step_count, "seed": self._seed}
        group["sparse_descent"] = self._written_state = saved
