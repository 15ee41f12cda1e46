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
    """Tests override the fields that have defaults, so that a small input reaches every method."""

    kernel_mode: KernelMode
    executor: Executor | None = None  # replaces the fastest one
    uses_openmp: bool = True
    max_small_entries: int = 1_000_000  # of an X that is converted whole
    min_aligned_block_entries: int = 2**17  # below this, copying a shard beats a block of its own
    merged_shard_entries: int = 2**20  # a prediction on fewer is dominated by its fixed overhead
    cpu_block_bytes: int = 16 * 2**20  # still in cache for the transposed product that follows
    gpu_block_entries: int = 2**27
    gpu_memory_fraction: float = 0.6  # for X; the rest of the free memory is for temporaries
    cache_bytes_range: tuple[int, int] = (12 * 2**20, 128 * 2**20)  # of a `Point`'s cache limit
    max_cpu_chunk_size: int = 128  # more problems take more memory, and make a product no faster
    max_batched_adjoint_work: int = 10**6  # multiply-adds in one problem's product with X
    # The operations of conjugate gradients: for each such multiply-add, and in the interpreter.
    adjoint_cg_costs: tuple[float, float] = (250, 1e7)
    max_adjoint_iterations: int = 5000
    # Leave-one-out refits the rows whose step is long, within these limits.
    refits_rows: bool = True
    max_cheap_refit_work: float = 6e5
    max_total_refit_work: float = 2e7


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
