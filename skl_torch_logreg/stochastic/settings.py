"""From an estimator's parameters to a mini-batch trainer."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES  # only sparse X needs numba

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.utils import check_random_state
from torch import Tensor

from ..problem.spec import ModelSpecification
from ..problem.trainer import Trainer
from ..problem.training_set import Model, TrainingSet
from .descent import Descent
from .options import DescentOptions
from .rules import Adam, GradientDescent, Momentum, UpdateRule
from .sparse_trainer import SparseTrainer
from .stream import StreamState
from .trainers import MiniBatchTrainer, StreamTrainer


@dataclass(frozen=True)
class MinibatchSettings:
    solver: str
    lr: Any
    batch_size: Any
    random_state: Any
    streamed_row_count: int | None = None  # in a stream, the number of previous rows
    restart_row: int = 0  # `streamed_row_count` at the last drift alarm

    @property
    def initial_step_count(self) -> int:
        """After `fit`, the learning rate starts as in a stream of as many rows."""
        return ((self.streamed_row_count or 0) - self.restart_row) // 4

    def get_batch_size(self, row_count: int) -> int:
        auto = min(max(row_count // 32, 16), 512)
        if self.streamed_row_count is not None:
            # One pass needs many steps early on. Later, larger batches do as well in less time.
            auto = min(max((self.streamed_row_count - self.restart_row) // 500, 4), 256)
        return int({"auto": auto, -1: row_count}.get(self.batch_size, self.batch_size))

    def get_minibatch_count(self, row_count: int) -> int:
        return -(-row_count // self.get_batch_size(row_count))

    def create_trainer(self, rows: TrainingSet, start: Model | None, epoch_count: int) -> Trainer:
        options = self.create_options(rows.dataset.shape[0], epoch_count, self.draw_seed())
        if issparse(rows.dataset.X) and allows_lazy_updates(rows.spec):
            return SparseTrainer(rows, start, options)
        params = rows.compute_initial_params(start)
        return MiniBatchTrainer(rows, Descent(rows.objective, params, options, None))

    def create_stream_trainer(
        self, chunk: TrainingSet, start: Model | None, saved: dict[str, Any]
    ) -> StreamTrainer:
        """`saved` is `export_descent_state` of the previous chunk, or empty."""
        params = chunk.compute_initial_params(start)
        if saved and start is not None and chunk.spec.bounds is not None:
            params = chunk.from_model(start)  # new bounds must clip the centred parameters
        parts: dict[str, Any] = {
            name: torch.tensor(value, device=params.device) if np.ndim(value) else value
            for name, value in saved.items()
        }
        iterate_offset = parts.pop("iterate_offset", 0.0)
        state = replace(StreamState.create(params, chunk.feature_count), **parts)
        if not saved and self.streamed_row_count:
            state.step_count = self.initial_step_count
            state.fitted_weight = self.streamed_row_count * chunk.mean_weight
        options = self.create_options(chunk.dataset.shape[0], 0, self.draw_seed())
        descent = Descent(chunk.objective, params + iterate_offset, options, state)
        trainer = StreamTrainer(chunk, descent)
        trainer.average = descent.convert_stream_params(params)
        return trainer

    def create_options(self, row_count: int, epoch_count: int, seed: int) -> DescentOptions:
        rule: type[UpdateRule] = Adam
        if self.solver == "sgd":  # an explicit `lr` selects plain gradient descent
            rule = Momentum if self.explicit_lr is None else GradientDescent
        batch_size = self.get_batch_size(row_count)
        return DescentOptions(rule, batch_size, self.explicit_lr, epoch_count, seed)

    @property
    def explicit_lr(self) -> float | None:
        return None if self.lr == "auto" else float(self.lr)

    def draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))


def allows_lazy_updates(spec: ModelSpecification) -> bool:
    """Sparse descent shrinks each coefficient on its own, and towards zero."""
    return not spec.has_groups and spec.prior_coef is None


def export_descent_state(trainer: StreamTrainer) -> dict[str, Any]:
    """Plain values, which hold sums over the rows but none of the rows."""
    descent = trainer.descent
    iterate_offset = descent.to_original_params(descent.standardized_params) - trainer.params
    state = {**asdict(descent.stream_state), "iterate_offset": iterate_offset}
    return {k: v.numpy(force=True) if isinstance(v, Tensor) else v for k, v in state.items()}
