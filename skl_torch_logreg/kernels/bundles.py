"""Kernels that are compiled together, and the decision of when to compile them.

A bundle is compiled once the time that it would have saved, over all processes, reaches the time
that compiling takes. A job then takes at most twice as long as it would with foresight.
"""

import logging
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..options import KernelMode, get_options
from . import cache

_LOGGER = logging.getLogger(__name__)


@dataclass(eq=False)
class Kernel:
    """An entry point, which releases the GIL. Python interprets it until its bundle is loaded."""

    function: Callable[..., Any]
    signatures: tuple[str, ...]
    dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self.dispatcher is not None and get_options().kernel_mode is not KernelMode.OFF:
            return self.dispatcher(*arguments)
        with np.errstate(all="ignore"):
            return self.function(*arguments)


@dataclass(eq=False)
class Bundle:
    """Each variant is compiled by itself. Its numba type names fill the fields of `signatures`."""

    ALL: ClassVar[list["Bundle"]] = []

    name: str
    compile_seconds: float  # of one variant, on a typical core
    variants: tuple[tuple[str, ...], ...] = ((),)
    kernels: list[Kernel] = field(default_factory=list)
    _is_loaded: dict[tuple[str, ...], bool] = field(default_factory=dict)  # False after a failure
    _lost_seconds: Any = field(default_factory=Counter)  # in this process, by variant

    def __post_init__(self) -> None:
        self.ALL.append(self)

    def add_kernel[Function](self, *signatures: str) -> Callable[[Function], Function]:
        def decorate(function: Any) -> Any:
            self.kernels.append(Kernel(function, signatures))
            return self.kernels[-1]

        return decorate

    def record_lost_time(self, seconds: float, *variant: str) -> float:
        """Add time that the bundle would have saved, and return the total."""
        self._lost_seconds[variant] += seconds
        seconds = min(seconds, self.compile_seconds)
        shared_total = cache.add_lost_time(self.get_entry_name(variant), seconds)
        return max(self._lost_seconds[variant], shared_total)

    def request(self, saved_seconds: float, *variant: str) -> bool:
        """Whether the compiled kernels are ready for a call in which they save `saved_seconds`.

        An infinite saving waits for any other process that is compiling.
        """
        mode = get_options().kernel_mode
        if mode is KernelMode.OFF:
            return False
        if variant not in self._is_loaded:
            try:
                self._load(math.inf if mode is KernelMode.COMPILE else saved_seconds, mode, variant)
            except Exception:  # numba is missing or has changed, in any way
                if mode is KernelMode.COMPILE:
                    raise
                _LOGGER.debug("The %s kernels are unavailable.", self.name, exc_info=True)
                self._is_loaded[variant] = False
        return self._is_loaded.get(variant, False)

    def request_or_record(self, saved_seconds: float, *variant: str) -> bool:
        """As `request`, for a caller that then loses `saved_seconds` if the result is False."""
        is_ready = self.request(saved_seconds, *variant)
        if not is_ready:
            self.record_lost_time(saved_seconds, *variant)
        return is_ready

    def _load(self, saved_seconds: float, mode: KernelMode, variant: tuple[str, ...]) -> None:
        if self._load_from_cache(variant) or mode is KernelMode.CACHED:
            return
        if self.record_lost_time(0.0, *variant) + saved_seconds < self.compile_seconds:
            return
        name = self.get_entry_name(variant)
        # Compilations that the user has not asked for take one core at most.
        lock_name = "automatic" if mode is KernelMode.AUTO else name
        with cache.acquire_lock(lock_name, should_wait=saved_seconds == math.inf) as is_locked:
            if not is_locked or self._load_from_cache(variant):
                return
            cache.reset_lost_time(name)  # so that a compilation that fails is not repeated at once
            from .compilation import compile_kernels

            message = f"skl_torch_logreg: compiling {name}, for about {self.compile_seconds:g} s."
            if mode is KernelMode.AUTO:
                print(message, file=sys.stderr)
            cache.write_entry(name, compile_kernels(self.kernels, variant))
            self._is_loaded[variant] = True

    def _load_from_cache(self, variant: tuple[str, ...]) -> bool:
        if variant not in self._is_loaded and (
            payload := cache.read_entry(self.get_entry_name(variant))
        ):
            from .compilation import load_kernels

            if load_kernels(self.kernels, payload):
                self._is_loaded[variant] = True
        return variant in self._is_loaded

    def get_entry_name(self, variant: tuple[str, ...]) -> str:
        return "-".join((self.name, *variant))
