"""Two-way synchronisation of an estimator's NumPy attributes and its torch module."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skorch.history import History

from ..nn.history import create_records
from ..nn.modules import LogisticModule
from ..nn.net import LogisticNet
from ..operators.tensors import as_tensor

ModelArrays = tuple[NDArray[Any], NDArray[Any]]  # (coef, intercept)


class Mirror:
    """A module, its lazily created net, and a snapshot of the last synchronised parameters."""

    def __init__(self, module: LogisticModule, net: LogisticNet | None = None) -> None:
        self._module, self.net = module, net
        self._snapshot = to_arrays(module.get_parameters())

    @property
    def module(self) -> LogisticModule:
        return self._module if self.net is None else self.net.module_

    def read_changes(self) -> ModelArrays | None:
        """The module's parameters if they differ from the snapshot, which is then updated."""
        model = self.module.get_parameters()
        if _are_equal([tensor.numpy(force=True) for tensor in model], self._snapshot):
            return None
        coef, intercept = self._snapshot = to_arrays(model)
        return coef.copy("F"), intercept.copy()

    def try_write(self, arrays: ModelArrays) -> bool:
        """Write `arrays` to the module. False if a shape or dtype differs."""
        if any(
            (a.shape, a.dtype) != (b.shape, b.dtype)
            for a, b in zip(arrays, self._snapshot, strict=True)
        ):
            return False
        if not _are_equal(arrays, self._snapshot):
            for tensor, array in zip(self.module.get_parameters(), arrays, strict=True):
                tensor.copy_(as_tensor(array))
            self._snapshot = to_arrays(self.module.get_parameters())
        return True


@dataclass(frozen=True)
class DeferredArray:
    """A fitted attribute that is computed when it is first read."""

    compute: Callable[..., NDArray[Any]]  # optionally for some indices of the last axis


class MirroredAttribute:
    """A fitted attribute that is synchronised from the module on each access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        instance._sync_from_module()
        if self._name not in instance.__dict__:
            raise AttributeError(
                f"{type(instance).__name__!r} object has no attribute {self._name!r}"
            )
        value = instance.__dict__[self._name]
        if isinstance(value, DeferredArray):
            value = instance.__dict__[self._name] = value.compute()
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        instance._sync_from_module()
        instance.__dict__[self._name] = value

    def __delete__(self, instance: Any) -> None:
        self.__get__(instance)
        del instance.__dict__[self._name]


def to_arrays(model: tuple[torch.Tensor, torch.Tensor]) -> ModelArrays:
    """NumPy copies of `model`, in Fortran order as estimators store them."""
    coef, intercept = (np.array(tensor.numpy(force=True), order="F") for tensor in model)
    return coef, intercept


class LazyHistory(MirroredAttribute):
    """`history_`, which is stored as (losses, row count) or as a plain list until it is read."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = super().__get__(instance, owner)
        if type(value) in (tuple, list):
            records = create_records(*value) if isinstance(value, tuple) else value
            value = instance.__dict__[self._name] = History(records)
        return value


def get_losses(estimator: Any) -> list[float]:
    """The objective after each iteration, without creating a lazy history."""
    history = estimator.__dict__.get("history_", [])
    return history[0] if isinstance(history, tuple) else [row["train_loss"] for row in history]


def compute_checksum(coef: NDArray[Any], intercept: NDArray[Any]) -> int:
    return zlib.crc32(coef.ravel("F"), zlib.crc32(intercept.ravel()))


def _are_equal(left: Any, right: Any) -> bool:
    return all(map(np.array_equal, left, right))
