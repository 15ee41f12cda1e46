"""The epochs of one fit, and their history."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from skorch.history import History
from torch import Tensor

from ..operators.logits import compute_logits
from ..problem.dataset import LocalDataset
from ..problem.trainer import MinibatchWrapper, Trainer
from ..problem.training_set import Model
from .history import Record
from .modules import LogLoss, compute_accuracies


class Reporter(Protocol):
    def begin_epoch(self, training: "Training") -> None: ...

    def end_epoch(self, training: "Training") -> None: ...


class Training:
    """With callbacks, a skorch net takes it through its epochs. Without any, `run` does."""

    def __init__(
        self,
        trainer: Trainer,
        epoch_count: int,
        compute_decision: Callable[[Tensor], Tensor],
        reporters: Sequence[Reporter] = (),
        validation_set: LocalDataset | None = None,
        history: History | None = None,
    ) -> None:
        self.trainer, self.epoch_count, self.validation_set = trainer, epoch_count, validation_set
        self.history = History() if history is None else history
        self.is_stopped = False  # by a callback
        self._compute_decision_function, self._reporters = compute_decision, reporters

    @property
    def record(self) -> Record:
        """The current epoch's row of the history."""
        return list.__getitem__(self.history, -1)  # History's own indexing is slow

    def run(self) -> None:
        for _ in range(self.epoch_count):
            if self.is_stopped or self.trainer.is_done:
                break
            self.begin_epoch()
            self.train()
            if self.validation_set is not None:
                self.validate(self.validation_set, self.trainer.get_model())
            self.end_epoch()

    def begin_epoch(self) -> None:
        append_epoch(self.history)
        for reporter in self._reporters:
            reporter.begin_epoch(self)

    def train(self, wrap_step: MinibatchWrapper | None = None) -> None:
        """`wrap_step`, if it is given, records the batches itself."""
        start_time = time.perf_counter()
        with torch.inference_mode():
            batches = self.trainer.run_epoch(wrap_step)
        record_batches(self.history, batches, start_time, lists_batches=wrap_step is None)

    def validate(self, dataset: LocalDataset, model: Model) -> Tensor:
        """Score the rows, and return their decisions."""
        decision = self._compute_decision_function(compute_model_logits(model, dataset.X)).double()
        dataset = dataset.apply_class_weights(self.trainer.training_set.class_weights)
        targets, weights = torch.from_numpy(dataset.targets).to(decision.device), dataset.weights
        if weights is not None and not weights.any():
            raise ValueError("All the rows that validation_fraction holds out have zero weight.")
        losses = LogLoss.compute_row_losses(decision, targets)
        accuracies = compute_accuracies(decision, targets)
        for name, per_row, best in (("valid_loss", losses, min), ("valid_acc", accuracies, max)):
            mean = np.average(per_row.numpy(force=True), weights=weights)
            record_score(self.history, name, float(mean), best)
        return decision

    def end_epoch(self) -> None:
        for reporter in self._reporters:
            reporter.end_epoch(self)


def compute_model_logits(model: Model, X: Any) -> Tensor:
    weight, bias = model
    return compute_logits(X, weight.numpy(force=True), weight.device).to(weight.device) + bias


def append_epoch(history: History) -> int:
    """Return the new epoch's number."""
    epoch = list.__getitem__(history, -1)["epoch"] + 1 if history else 1
    history.append({"batches": [], "epoch": epoch})
    return epoch


def record_batches(
    history: History, batches: list[tuple[int, float]], start_time: float, lists_batches: bool
) -> None:
    """Complete the last epoch's record, from each mini-batch's size and mean objective."""
    record = list.__getitem__(history, -1)
    if lists_batches:
        record["batches"] = [{"train_loss": v, "train_batch_size": n} for n, v in batches]
    record.update(train_batch_count=len(batches), dur=time.perf_counter() - start_time)
    mean = sum(n * value for n, value in batches) / sum(n for n, _ in batches)
    record_score(history, "train_loss", mean, min)


def record_score(history: History, name: str, value: float, best: Callable[..., float]) -> None:
    """`Checkpoint` watches the entries that end in "_best"."""
    record = list.__getitem__(history, -1)
    record[name] = value
    best_record = next(
        (row for row in list.__reversed__(history) if row.get(f"{name}_best")), record
    )
    record[f"{name}_best"] = value == best(value, best_record[name])
