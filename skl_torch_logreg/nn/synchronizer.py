"""Synchronising a net's module and optimiser with the trainer, while callbacks act on them."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from numpy.typing import NDArray
from skorch import NeuralNet
from skorch.callbacks import Unfreezer
from torch import Tensor

from ..problem.dataset import LocalDataset
from .callbacks import contains_callback, overrides_event
from .training import Training


class TrainerSynchronizer:
    """The module is the model. The trainer reads it before it steps, and writes to it after."""

    def __init__(self, net: NeuralNet, training: Training) -> None:
        self._net, self.training, self._trainer = net, training, training.trainer
        self._unfrozen = self._trainer.training_set
        self._are_frozen = [False, False]
        self._record_module()
        self._has_batch_callbacks = any(
            overrides_event(callback, event)
            for _, callback in net.callbacks_
            for event in ("on_batch_begin", "on_batch_end")
        )
        self._trainer.write_optimizer(self._optimizer_group)

    @property
    def _optimizer_group(self) -> dict[str, Any]:
        return self._net.optimizer_.param_groups[0]

    @property
    def has_changed(self) -> bool:
        """Whether a callback has changed the module since the trainer last saw it."""
        return any(self._find_changed_parameters())

    def _find_changed_parameters(self) -> list[bool]:
        pairs = zip(self._net.module_.get_parameters(), self._synchronized_parameters, strict=True)
        return [not current.equal(previous) for current, previous in pairs]

    def _record_module(self) -> None:
        parameters = self._net.module_.get_parameters()
        self._synchronized_parameters = [parameter.clone() for parameter in parameters]

    @property
    def is_finished(self) -> bool:
        is_waiting = any(self._are_frozen) and contains_callback(self._net.callbacks_, Unfreezer)
        is_done = self._trainer.is_done and not (is_waiting or self.has_changed)
        return self.training.is_stopped or is_done

    def train(self) -> None:
        self._read_frozen_parameters()
        self._read_module()
        self.training.train(self._run_batch_with_events if self._has_batch_callbacks else None)
        if not self._has_batch_callbacks:
            self._write_module()

    def validate(self) -> None:
        """Any held-out rows are one batch."""
        if (dataset := self.training.validation_set) is None:
            return
        net, batch = self._net, (dataset.X, dataset.y)
        net.notify("on_batch_begin", batch=batch, training=False)
        decision = self.training.validate(dataset, net.module_.get_parameters())
        self._end_batch("valid", batch, self.training.record["valid_loss"], decision)
        net.history.record("valid_batch_count", 1)

    def _run_batch_with_events(
        self, row_indices: NDArray[Any] | None, step: Callable[[], float]
    ) -> None:
        dataset = self._unfrozen.dataset
        if row_indices is not None:
            assert isinstance(dataset, LocalDataset)
            dataset = dataset.take(row_indices)
        batch = dataset.X, dataset.y
        with torch.inference_mode(False), torch.no_grad():
            self._net.notify("on_batch_begin", batch=batch, training=True)
            self._read_module()
            # No parameter has a gradient, so this only tells the schedulers that a step is made.
            loss = self._net.optimizer_.step(torch.inference_mode()(step))
            self._write_module()
            self._end_batch("train", batch, loss, None, dataset.shape[0])

    def _end_batch(
        self, phase: str, batch: Any, loss: float, y_pred: Tensor | None, size: int | None = None
    ) -> None:
        net, value = self._net, torch.tensor(loss, device="cpu")
        net.history.record_batch(f"{phase}_loss", loss)
        net.history.record_batch(f"{phase}_batch_size", size or len(batch[1]))
        net.notify(
            "on_batch_end", batch=batch, training=phase == "train", loss=value, y_pred=y_pred
        )

    @torch.inference_mode()
    def _read_frozen_parameters(self) -> None:
        module = self._net.module_
        are_frozen = [not parameter.requires_grad for parameter in (module.weight, module.bias)]
        is_moved = any(compress(self._find_changed_parameters(), are_frozen))
        if are_frozen != self._are_frozen or is_moved:
            self._are_frozen = are_frozen
            training_set = self._unfrozen
            if any(are_frozen):
                pairs = zip(module.get_parameters(), are_frozen, strict=True)
                values = [value.clone() if is_frozen else None for value, is_frozen in pairs]
                training_set = training_set.with_frozen_parameters(*values)
            self._set_trainer_model(training_set)

    @torch.inference_mode()
    def _read_module(self) -> None:
        self._trainer.read_optimizer(self._optimizer_group)
        if self.has_changed:
            self._set_trainer_model(self._trainer.training_set)

    def _set_trainer_model(self, training_set: Any) -> None:
        self._trainer.set_model(self._net.module_.get_parameters(), training_set)
        self._record_module()

    @torch.inference_mode()
    def _write_module(self) -> None:
        module = self._net.module_
        for parameter, value in zip(
            (module.weight, module.bias), self._trainer.get_model(), strict=True
        ):
            if parameter.requires_grad:
                parameter.detach().copy_(value)
        self._record_module()
        self._trainer.write_optimizer(self._optimizer_group)
