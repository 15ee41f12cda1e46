"""The epoch-level training interface, and its implementation for the exact solvers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.result import SolverResult, Status
from .training_set import Model, TrainingSet

_LOGGER = logging.getLogger(__name__)

# Wraps a minibatch step in the callback events. Its arguments are the row indices (None for all
# rows) and a step function that returns the mean objective per row.
MinibatchWrapper = Callable[[NDArray[Any] | None, Callable[[], float]], None]


class Trainer(ABC):
    params: Tensor
    batch_size: int
    is_done = False

    def __init__(self, training_set: TrainingSet) -> None:
        self.training_set = training_set

    def get_model(self) -> Model:
        return self.training_set.to_model(self.params)

    @abstractmethod
    def run_epoch(self, wrap_step: MinibatchWrapper | None) -> list[tuple[int, float]]:
        """Train for one epoch. Return each minibatch's size and mean objective per row."""

    @abstractmethod
    def set_model(self, model: Model, training_set: TrainingSet) -> None:
        """Resume from a `model` changed by a callback. The frozen parameters may differ."""

    @abstractmethod
    def get_net_params(self, is_scheduled: bool) -> dict[str, Any]:
        """Return the batch size, and an optimiser for callbacks to schedule and checkpoint."""

    @abstractmethod
    def read_optimizer(self, group: dict[str, Any]) -> None:
        """Apply the callbacks' changes to the optimiser's parameter `group`."""

    @abstractmethod
    def write_optimizer(self, group: dict[str, Any]) -> None:
        """Store the state needed to resume in `group`."""


class ExactTrainer(Trainer):
    """An epoch is one iteration of an exact solver, which can resume from the model alone."""

    def __init__(self, training_set: TrainingSet, start: Model | None) -> None:
        super().__init__(training_set)
        self._unfrozen, self.batch_size = training_set, training_set.dataset.shape[0]
        self.params = training_set.compute_initial_params(start)
        self.solver = training_set.create_solver(None if start is None else self.params)

    def continue_from(self, previous: SolverResult) -> None:
        """Count the iterations and methods of a kernel's unfinished fit as the solver's own."""
        self.solver.values[:0] = np.multiply(previous.losses, self.training_set.data.total_weight)
        self.solver.selector.methods[:0] = previous.methods

    @torch.inference_mode()
    def run(self, max_iter: int) -> SolverResult:
        self.solver.run(max_iter)
        result = self.create_result(None)
        _LOGGER.debug("%s", result)
        return result

    def get_losses(self) -> list[float]:
        """The objective per unit of weight after each iteration."""
        return [value / self.training_set.data.total_weight for value in self.solver.values]

    def run_epoch(self, wrap_step: MinibatchWrapper | None) -> list[tuple[int, float]]:
        if wrap_step is None:
            self._step()
        else:
            wrap_step(None, self._step)
        return [(self.batch_size, self._get_mean_objective())]

    def _step(self) -> float:
        if not self.is_done:
            self.solver.iterate()
        self.params = self.solver.state.params
        self.is_done = self.solver.status is not Status.RUNNING
        return self._get_mean_objective()

    def _get_mean_objective(self) -> float:
        return self.solver.state.value / self.training_set.data.total_weight

    def set_model(self, model: Model, training_set: TrainingSet) -> None:
        self.training_set, self.params = training_set, training_set.compute_initial_params(model)
        self.solver, self.is_done = training_set.create_solver(self.params), False
        self.solver.set_initial_params(self.params)

    @torch.inference_mode()
    def create_result(self, model: Model | None) -> SolverResult:
        """Return the result, with the certified gap of `model`, or if None of the last iterate."""
        solver, training_set = self.solver, self.training_set
        gap = solver.certify_result(None if model is None else training_set.from_model(model))
        if model is not None and training_set is not self._unfrozen:
            gap = ExactTrainer(self._unfrozen, model).create_result(model).gap
        weight, bias = model or training_set.to_model(solver.state.params)
        losses = self.get_losses()
        return SolverResult(
            # Column-major order is faster in products with sparse X.
            np.array(weight.numpy(force=True), order="F", copy=None if model is None else True),
            bias.numpy(force=True).copy(),
            solver.status,
            float(gap),
            len(losses),
            tuple(solver.selector.methods),
            losses,
            tuple(training_set.to_input_columns(solver.separation.features)),
        )

    def get_net_params(self, is_scheduled: bool) -> dict[str, Any]:
        return {"batch_size": self.batch_size}

    def read_optimizer(self, group: dict[str, Any]) -> None:
        """The line search sets the step size, so no learning rate applies."""

    def write_optimizer(self, group: dict[str, Any]) -> None:
        """There is no state other than the model."""
