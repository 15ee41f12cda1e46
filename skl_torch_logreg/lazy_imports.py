"""Defers importing torch, skorch and numba until a fit or a tensor needs them.

A module that serves predictions sets `__lazy_modules__ = LAZY_MODULES`. Its later imports of these
packages then take place when a name is first used, so it must not use one at module level, in a
dataclass field, or in the signature of a public method, whose annotations scikit-learn evaluates.
"""

import os
import sys
from abc import ABCMeta
from typing import Any


class _LazyModules:
    def __contains__(self, module_name: str) -> bool:
        return module_name.partition(".")[0] in ("torch", "skorch", "tqdm", __package__)


LAZY_MODULES = _LazyModules()
IMPORTING_PROCESS_ID = os.getpid()  # recorded here, since a deferred import may follow a fork


def is_torch_imported() -> bool:
    """False while another thread imports it, since any use would wait for that thread."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def is_tensor(value: Any) -> bool:
    return is_torch_imported() and isinstance(value, sys.modules["torch"].Tensor)


def to_host(values: Any) -> Any:
    """A tensor on any device as a NumPy array. Anything else is returned as it is."""
    if not is_tensor(values):
        return values
    is_half = values.is_floating_point() and values.element_size() == 2  # SciPy lacks those dtypes
    return (values.float() if is_half else values).numpy(force=True)


class TorchDevice(metaclass=ABCMeta):  # noqa: B024
    """Stands for `torch.device` in scikit-learn's parameter constraints and their messages."""

    __module__, __qualname__ = "torch", "device"

    @classmethod
    def __subclasshook__(cls, subclass: type) -> bool:
        return is_torch_imported() and subclass is sys.modules["torch"].device
