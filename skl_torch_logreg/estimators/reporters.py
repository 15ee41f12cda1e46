"""Progress reporting, to a progress bar and to scikit-learn's callbacks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from ..nn.history import Record
from ..nn.training import Training
from .mirror import ModelArrays, to_arrays


class ProgressBar:
    """One bar for the whole fit, whereas skorch's has one per epoch."""

    def __init__(self, epoch_count: int) -> None:
        self._bar = tqdm(total=epoch_count, unit="epoch")

    def begin_epoch(self, training: Training) -> None:
        pass

    def end_epoch(self, training: Training) -> None:
        self._show_record(training.record)

    def replay(self, history: Iterable[Record]) -> None:
        """Show the `history` of a fit that has already finished."""
        for record in history:
            self._show_record(record)
        self.close()

    def _show_record(self, record: Record) -> None:
        losses = {name: record[name] for name in ("train_loss", "valid_loss") if name in record}
        self._bar.set_postfix(losses, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.total = self._bar.n  # a fit that converges early is complete
        self._bar.close()


@contextmanager
def track_progress(fit_count: int, verbose: int) -> Iterator[Callable[..., Any]]:
    """Yield a callback that advances a progress bar by a count of fits, if `verbose`."""
    if not verbose:  # even a disabled bar takes as long to create as a small fit
        yield lambda count=1: None
        return
    with tqdm(total=fit_count, unit="fit") as bar:
        yield bar.update


class SklearnCallbackReporter:
    """Each epoch is a subtask. Like scikit-learn's lbfgs, the fit ends with an empty one.

    `get_attributes` converts (coef, intercept) to fitted attributes. `metadata` maps each hook's
    name to its routed metadata, and `arguments` go to every hook.
    """

    def __init__(
        self, context: Any, get_attributes: Callable[..., Any], metadata: Any, **arguments: Any
    ) -> None:
        self._context = context
        self._get_attributes = get_attributes
        self._arguments = arguments
        self._begin_arguments = arguments | {"metadata": metadata["on_fit_task_begin"]}
        self._end_arguments = arguments | {"metadata": metadata["on_fit_task_end"]}
        self._has_epochs = False
        context.call_on_fit_task_begin(**self._begin_arguments)

    def begin_epoch(self, training: Training) -> None:
        self.begin_iteration(lambda: to_arrays(training.trainer.get_model()))

    def end_epoch(self, training: Training) -> None:
        training.is_stopped |= self.end_iteration(lambda: to_arrays(training.trainer.get_model()))

    def begin_iteration(self, get_model: Callable[[], ModelArrays]) -> None:
        self._has_epochs = True
        self._begin_task(lambda: self._get_attributes(*get_model()))

    def end_iteration(self, get_model: Callable[[], ModelArrays]) -> bool:
        """Returns whether a callback has asked to stop."""
        return self._task.call_on_fit_task_end(
            reconstruction_attributes=lambda: self._get_attributes(*get_model()),
            **self._end_arguments,
        )

    def close(self) -> None:
        for _ in range(1 if self._has_epochs else 2):
            self._begin_task({})
            self._task.call_on_fit_task_end(**self._arguments)
        self._context.call_on_fit_task_end(reconstruction_attributes={}, **self._end_arguments)

    def _begin_task(self, attributes: Any) -> None:
        self._task = self._context.subcontext(task_name="iter")
        self._task.call_on_fit_task_begin(
            reconstruction_attributes=attributes, **self._begin_arguments
        )
