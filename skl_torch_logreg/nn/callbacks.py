"""Preparing the user's skorch callbacks for a fit."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from skorch.callbacks import (
    Callback,
    GradientNormClipping,
    InputShapeSetter,
    LoadInitState,
    LRScheduler,
    TrainEndCheckpoint,
)

_UNSUPPORTED_CALLBACKS = {
    GradientNormClipping: "autograd is not used, so there is no gradient to clip. Lower lr instead",
    InputShapeSetter: "the estimator already sizes its module from X. Leave it out",
}
# The attributes through which a callback reaches something outside, which must not be copied.
_EXTERNAL_HANDLE_ATTRIBUTES = {"writer", "run", "client", "wandb_run", "experiment", "sink"}


def copy_validated_callbacks(
    callbacks: Sequence[Any], has_learning_rate: bool, is_resumed: bool
) -> list[Any]:
    """Copies of the callbacks, because skorch changes them. Each may come with a name."""
    for callback in map(_strip_name, callbacks):
        _validate_callback(callback, has_learning_rate)
    handles = {
        id(value): value
        for callback in map(_strip_name, callbacks)
        for name, value in vars(callback).items()
        if name in _EXTERNAL_HANDLE_ATTRIBUTES or name.startswith("f_")
    }
    copies = deepcopy(list(callbacks), handles)
    for loader in map(_strip_name, copies):
        if isinstance(loader, LoadInitState) and isinstance(loader.checkpoint, TrainEndCheckpoint):
            loader.checkpoint.initialize()  # an earlier fit did that only to its own copy
    # As in skorch, a stream loads its initial state once.
    return [
        item for item in copies if not (is_resumed and contains_callback([item], LoadInitState))
    ]


def contains_callback(callbacks: Sequence[Any], callback_type: type) -> bool:
    return any(issubclass(_get_class(_strip_name(item)), callback_type) for item in callbacks)


def overrides_event(callback: Any, event: str) -> bool:
    return getattr(_get_class(callback), event, None) is not getattr(Callback, event)


def _validate_callback(callback: Any, has_learning_rate: bool) -> None:
    callback_type = _get_class(callback)
    if not hasattr(callback_type, "on_epoch_end"):
        raise ValueError(f"callbacks must hold skorch callbacks. Got {callback!r}.")
    name = callback_type.__name__
    for unsupported_type, reason in _UNSUPPORTED_CALLBACKS.items():
        if issubclass(callback_type, unsupported_type):
            raise ValueError(f"{name} is not supported: {reason}.")
    if overrides_event(callback_type, "on_grad_computed"):
        message = f"{name}.on_grad_computed is never called, since autograd is not used."
        warnings.warn(message, stacklevel=2)
    if issubclass(callback_type, LRScheduler) and not has_learning_rate:
        message = f"{name} has no effect: only solver='sgd' and 'adam' have a rate."
        warnings.warn(message, stacklevel=2)


def _strip_name(item: Any) -> Any:
    return item[1] if isinstance(item, tuple | list) else item


def _get_class(callback: Any) -> type:
    return callback if isinstance(callback, type) else type(callback)
