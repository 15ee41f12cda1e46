"""On a GPU failure, `device="auto"` falls back to the CPU, and any other device raises."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from ..operators.threads import limit_threads


class DeviceError(ValueError, RuntimeError):
    """The requested device is unavailable, has too little memory, or has failed."""


@dataclass
class _Attempt:
    must_avoid_gpu: bool
    has_used_gpu: bool = False


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def is_auto(requested: Any) -> bool:
    return isinstance(requested, str) and requested == "auto"


def must_avoid_gpu() -> bool:
    """Whether this is the second attempt of `run_with_cpu_fallback`."""
    attempt = _ATTEMPT.get()
    return attempt is not None and attempt.must_avoid_gpu


def record_gpu_use() -> None:
    """Call this before touching a GPU, so that `run_with_cpu_fallback` handles its errors."""
    if (attempt := _ATTEMPT.get()) is not None:
        attempt.has_used_gpu = True


def is_gpu_error(error: Exception) -> bool:
    """Whether a GPU can raise this type. cuBLAS, cuSOLVER and a fork raise a plain RuntimeError."""
    types = (torch.OutOfMemoryError, torch.AcceleratorError, torch.cuda.DeferredCudaCallError)
    return isinstance(error, (DeviceError, *types)) or type(error) is RuntimeError


def run_with_cpu_fallback[Result](requested: Any, function: Callable[[], Result]) -> Result:
    """Call `function`. If the GPU fails and `requested` is "auto", retry on the CPU, and warn.

    `function` selects its own device, and must have no side effects if it fails. An error that the
    GPU did not cause is raised again by the second attempt.
    """
    attempt = _Attempt(must_avoid_gpu())
    token = _ATTEMPT.set(attempt)
    try:
        with limit_threads():
            try:
                return function()
            except Exception as error:
                if attempt.must_avoid_gpu or not (attempt.has_used_gpu and is_gpu_error(error)):
                    raise
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                if not is_auto(requested):
                    if isinstance(error, DeviceError):
                        raise
                    raise DeviceError(
                        f"The GPU failed under device={str(requested)!r}: {cause}\n"
                        "Use device='auto', which falls back to the CPU, or device='cpu'."
                    ) from error
            # Retry outside `except`, so that the GPU tensors referenced by the traceback are freed.
            attempt.must_avoid_gpu = True
            result = function()
    finally:
        _ATTEMPT.reset(token)
    message = f"The GPU failed, so device='auto' used the CPU instead. The cause was {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return result
