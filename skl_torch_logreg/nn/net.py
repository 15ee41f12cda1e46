"""The skorch net around a model."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, issparse
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, LRScheduler, PrintLog
from skorch.dataset import Dataset
from skorch.utils import data_from_dataset, is_dataset
from torch import Tensor

from ..lazy_imports import to_host
from ..problem.features import is_dask, to_matrix
from ..problem.targets import read_proportions
from .callbacks import contains_callback
from .modules import BinaryLogLosses, LogisticModule, LogLoss, MultilabelModule, OneVsRestModule
from .synchronizer import TrainerSynchronizer
from .training import Training, compute_model_logits, record_score


class _FinishedError(Exception):
    """Exits skorch's epoch loop."""


class LogisticNet(NeuralNetClassifier):
    """On its own it trains as any skorch net does, by autograd on the mean log loss.

    During an estimator's fit, it runs the callbacks around the steps of that fit's trainer.
    """

    module_: LogisticModule
    synchronizer_: TrainerSynchronizer | None = None  # during such a fit
    interrupt_: KeyboardInterrupt | None = None
    has_proportions = False  # as its targets, instead of labels

    @classmethod
    def from_module(cls, module: LogisticModule, classes: NDArray[Any], **params: Any) -> Self:
        # A trainer's steps make no predictions that scoring callbacks could reuse.
        is_independent = isinstance(module, MultilabelModule | OneVsRestModule)
        criterion = BinaryLogLosses if is_independent else LogLoss
        fixed = {"criterion": criterion, "train_split": None, "use_caching": False, "verbose": 0}
        net = cls(module, classes=classes, device=str(module.weight.device), **fixed | params)
        net.initialize()
        return net

    def get_resume_state(self) -> dict[str, Any]:
        """What callbacks have done that the next chunk of a stream must know, in plain values."""
        group = self.optimizer_.param_groups[0]
        rates = {name: value for name, value in group.items() if name not in ("params", "descent")}
        return {
            "rates": rates if contains_callback(self.callbacks_, LRScheduler) else {},
            "requires_grad": [parameter.requires_grad for parameter in self.module_.parameters()],
        }

    def resume(self, state: dict[str, Any] | None) -> None:
        group = self.optimizer_.param_groups[0]
        if state is not None:
            group.update(state["rates"])
            for parameter, flag in zip(
                self.module_.parameters(), state["requires_grad"], strict=True
            ):
                parameter.requires_grad_(flag)

    def run(self, training: Training) -> None:
        """Take the training through its epochs."""
        dataset, self.history = training.trainer.training_set.dataset, training.history
        if self.history:  # a scheduler that joins a run needs to know where the rate began
            self.optimizer_.param_groups[0].setdefault("initial_lr", self.lr)
        self.synchronizer_, self.interrupt_ = TrainerSynchronizer(self, training), None
        try:
            self.partial_fit(dataset.X, dataset.y)
            if self.interrupt_ is not None:  # skorch would return the half-fitted net
                raise self.interrupt_
            training.history = self.history
            training.is_stopped |= self.synchronizer_.has_changed
        finally:
            del self.synchronizer_, self.interrupt_

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **fit_params: Any) -> Self:
        try:
            super().fit_loop(X, y, epochs, **fit_params)
        except _FinishedError:
            pass
        except KeyboardInterrupt as interrupt:
            if self.synchronizer_ is None:
                raise
            self.synchronizer_.training.is_stopped = True
            if not any(_has_stopped_early(callback) for _, callback in self.callbacks_):
                self.interrupt_ = interrupt
        return self

    def on_epoch_begin(self, net: Any, **kwargs: Any) -> None:
        if self.synchronizer_ is None:
            super().on_epoch_begin(net, **kwargs)
        elif self.synchronizer_.is_finished:
            raise _FinishedError
        else:
            self.synchronizer_.training.history = self.history  # a callback may have loaded another
            self.synchronizer_.training.begin_epoch()

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Callable[..., Any], **params: Any
    ) -> None:
        if self.synchronizer_ is not None and training:
            self.synchronizer_.train()
        elif self.synchronizer_ is not None:
            self.synchronizer_.validate()
        elif iterator is not None:
            super().run_single_epoch(iterator, training, prefix, step_fn, **params)
            batches = self.history[-1, "batches", :, [f"{prefix}_loss", f"{prefix}_batch_size"]]
            losses, sizes = zip(*batches, strict=True)
            record_score(
                self.history, f"{prefix}_loss", float(np.average(losses, None, sizes)), min
            )

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        if self.synchronizer_ is not None:
            self.synchronizer_.training.end_epoch()

    def get_default_callbacks(self) -> list[Any]:
        """The losses are recorded without callbacks. The log is printed only if `verbose`."""
        return (
            [] if contains_callback(self.callbacks or (), PrintLog) else [("print_log", PrintLog())]
        )

    def check_data(self, X: Any, y: Any) -> None:
        """The classes are known, and `get_loss` checks the labels against them."""

    def get_split_datasets(self, X: Any, y: Any = None, **fit_params: Any) -> tuple[Any, Any]:
        if self.synchronizer_ is None:
            return super().get_split_datasets(X, y, **fit_params)
        training = self.synchronizer_.training
        train, valid = (
            dataset and Dataset(dataset.X, dataset.y, length=dataset.shape[0])
            for dataset in (training.trainer.training_set.dataset, training.validation_set)
        )
        return train, valid

    def get_dataset(self, X: Any, y: Any = None) -> Any:
        """skorch would take a frame for a dict of inputs, and knows only SciPy's older classes."""
        if is_dataset(X):
            return X
        matrix = to_matrix(X)
        matrix = csr_matrix(matrix) if issparse(matrix) else matrix
        matrix = np.require(matrix, requirements="W") if isinstance(matrix, np.ndarray) else matrix
        return super().get_dataset(matrix, None if y is None else np.array(to_host(y)))

    def get_loss(self, y_pred: Tensor, y_true: Any, *args: Any, **kwargs: Any) -> Any:
        labels = np.asarray(to_host(y_true))
        if isinstance(self.module_, MultilabelModule):
            return super().get_loss(y_pred, labels.astype(int), *args, **kwargs)
        if self.has_proportions:
            return super().get_loss(y_pred, read_proportions(labels, len(labels)), *args, **kwargs)
        if len(unknown := labels[~np.isin(labels, self.classes_)]):
            raise ValueError(
                f"y has labels that are not in classes: {sorted(set(unknown.tolist()))}."
            )
        return super().get_loss(y_pred, np.searchsorted(self.classes_, labels), *args, **kwargs)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        return self.module_.link.compute_probabilities(self._compute_decision(X)).numpy(force=True)

    def predict(self, X: Any) -> NDArray[Any]:
        predicted = self.module_.link.predict_indices(self._compute_decision(X)).numpy(force=True)
        return predicted if predicted.ndim == 2 else self.classes_[predicted]

    def _compute_decision(self, X: Any) -> Tensor:
        X = data_from_dataset(X)[0] if is_dataset(X) else X
        matrix = to_matrix(X.compute() if is_dask(X) else X)
        return self.module_.compute_decision(
            compute_model_logits(self.module_.get_parameters(), matrix)
        )

    def __getstate__(self) -> dict[str, Any]:
        """`Checkpoint` can pickle the net in the middle of a fit."""
        return {
            name: value for name, value in super().__getstate__().items() if name != "synchronizer_"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """skorch unpickles the module with `weights_only=True`, which torch rejects.

        Unpickling already executes code, so only checkpoint files keep that restriction.
        """
        super().__setstate__(state | {"torch_load_kwargs": {"weights_only": False}})
        self.torch_load_kwargs = state["torch_load_kwargs"]


def _has_stopped_early(callback: Any) -> bool:
    """EarlyStopping ends a fit with the same exception as Ctrl-C."""
    return isinstance(callback, EarlyStopping) and callback.misses_ >= callback.patience
