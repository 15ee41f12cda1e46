"""The settings of the whole process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any

KERNEL_MODE_VARIABLE = "SKL_TORCH_LOGREG_KERNELS"


class KernelMode(Enum):
    AUTO = "auto"  # compile a kernel once it would have paid for itself
    COMPILE = "compile"  # compile each kernel on its first use
    CACHED = "cached"  # never compile
    OFF = "off"  # use no compiled kernel


class Executor(Enum):
    KERNEL = "kernel"
    TORCH_BATCH = "torch, with a problem axis"
    TORCH = "torch, one fit at a time"


@dataclass(frozen=True)
class Options:
    kernel_mode: KernelMode
    executor: Executor | None = None  # replaces the fastest one, so that tests can reach each


_OVERRIDES: list[Options] = []


def get_options() -> Options:
    return _OVERRIDES[-1] if _OVERRIDES else _read_environment()


@contextmanager
def override_options(**changes: Any) -> Iterator[None]:
    """The changes apply to all threads."""
    _OVERRIDES.append(replace(get_options(), **changes))
    try:
        yield
    finally:
        _OVERRIDES.pop()


@cache
def _read_environment() -> Options:
    value, values = os.environ.get(KERNEL_MODE_VARIABLE), [mode.value for mode in KernelMode]
    if value and value not in values:
        raise RuntimeError(f"{KERNEL_MODE_VARIABLE} must be one of {values}. Got {value!r}.")
    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return Options(KernelMode.OFF)
    return Options(KernelMode(value or "auto"))
