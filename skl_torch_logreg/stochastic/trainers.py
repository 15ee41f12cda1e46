"""Trainers that take an epoch in mini-batches."""

import math
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..objective.tuning import TUNING
from ..operators.shard import Block
from ..problem.trainer import MinibatchWrapper, Trainer
from ..problem.training_set import Model, TrainingSet
from .descent import Descent
from .schedule import compute_stream_decay, require_finite_objective


class DescentTrainer(Trainer):
    """An explicit `lr` is constant. The default decays linearly to zero at the last step."""

    def __init__(self, training_set: TrainingSet, descent: Any) -> None:
        """`descent` is a `Descent` or a `SparseDescent`."""
        super().__init__(training_set)
        options = descent.options
        self.descent = descent
        self.batch_size = descent.batch_size
        self.lr: float = descent.suggest_lr() if options.lr is None else options.lr
        self.is_decaying = options.lr is None  # a scheduler overrides this
        self._seed = options.seed
        self._planned_step_count = self._last_step = options.epoch_count * descent.minibatch_count
        self._written_state: dict[str, Any] | None = None

    def _compute_decay(self, step_count: Any) -> Any:
        return 1 - step_count / self._last_step


class MiniBatchTrainer(DescentTrainer):
    descent: Descent

    def __init__(self, training_set: TrainingSet, descent: Descent) -> None:
        super().__init__(training_set, descent)
        self._inverse_mean_weight = training_set.weight_unit / training_set.mean_weight

    @property
    def params(self) -> Tensor:  # type: ignore[override]
        return self.descent.to_original_params(self.descent.standardized_params)

    def run_epoch(self, wrap_step: MinibatchWrapper | None) -> list[tuple[int, float]]:
        sizes: list[int] = []
        losses: list[Tensor] = []
        penalty = self.descent.compute_penalty_value()
        with closing(self.descent.iterate_minibatches(self._seed)) as batches:
            for row_indices, batch in batches:
                sizes.append(batch.design.shape[0])
                if wrap_step is None:
                    losses.append(self._run_step(batch))
                else:
                    wrap_step(row_indices, partial(self._run_reported_step, batch, losses, penalty))
        pairs = zip(torch.stack(losses).tolist(), sizes, strict=True)
        means = [(size, self._compute_mean_objective(loss, size, penalty)) for loss, size in pairs]
        total = sum(mean for _, mean in means) + self.descent.compute_penalty_value()
        require_finite_objective(math.isfinite(total), self.lr)
        return means

    def _run_step(self, batch: Block) -> Tensor:
        decay = self._compute_decay(self.descent.rule.step_count) if self.is_decaying else 1.0
        return self.descent.run_step(batch, self.lr * decay, self._inverse_mean_weight)

    def _run_reported_step(self, batch: Block, losses: list[Tensor], penalty: float) -> float:
        losses.append(self._run_step(batch))
        return self._compute_mean_objective(losses[-1].item(), batch.design.shape[0], penalty)

    def _compute_mean_objective(self, summed_loss: float, row_count: int, penalty: float) -> float:
        return summed_loss * self._inverse_mean_weight / row_count + penalty

    def set_model(self, model: Model, training_set: TrainingSet) -> None:
        if training_set is not self.training_set:
            self.descent = self.descent.with_objective(training_set.objective)
            self.training_set = training_set
        params = training_set.from_model(model)
        self.descent.standardized_params = self.descent.to_centered_params(params)

    def get_net_params(self, is_scheduled: bool) -> dict[str, Any]:
        self.is_decaying &= not is_scheduled
        return {"batch_size": self.batch_size, "lr": self.lr, **self.descent.rule.get_net_params()}

    def read_optimizer(self, group: dict[str, Any]) -> None:
        rule, saved = self.descent.rule, group.get("descent")
        self.lr = float(group["lr"])
        rule.momentum = group["betas"][0] if "betas" in group else group["momentum"]
        if saved is not None and saved is not self._written_state:  # a checkpoint has been loaded
            rule.moments.copy_(saved["memory"])
            rule.step_count = saved["n_steps"]
            self._seed = saved["seed"]
            self._written_state = saved
            self._last_step = rule.step_count + self._planned_step_count

    def write_optimizer(self, group: dict[str, Any]) -> None:
        rule = self.descent.rule
        saved = {"memory": rule.moments, "n_steps": rule.step_count, "seed": self._seed}
        group["descent"] = self._written_state = saved


class StreamTrainer(MiniBatchTrainer):
    """A stream has no last step, so `lr` decays slowly and the iterates are averaged."""

    average: Tensor  # in the descent's coordinates

    @property
    def params(self) -> Tensor:  # type: ignore[override]
        if not self.is_decaying:
            return super().params
        average, latest = self.average, self.descent.standardized_params
        if self.descent.rule.penalty.lasso is not None:
            average = average * (latest != 0)  # a mean of sparse vectors is not sparse
        return self.descent.to_original_params(average)

    def set_model(self, model: Model, training_set: TrainingSet) -> None:
        super().set_model(model, training_set)
        self.average = self.descent.standardized_params.clone()

    def _run_step(self, batch: Block) -> Tensor:
        loss = super()._run_step(batch)
        exponent = TUNING.averaging_exponent
        rate = (1 + exponent) / (self.descent.rule.step_count + exponent)
        self.average.lerp_(self.descent.standardized_params, rate)
        return loss

    def _compute_decay(self, step_count: Any) -> Any:
        return compute_stream_decay(step_count)
