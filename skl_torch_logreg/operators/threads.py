"""Runs compiled kernels in parallel on torch's OpenMP worker threads.

After each torch operation its OpenMP workers spin-wait for the next. A separate thread pool would
compete with them for cores, with almost no speedup on millisecond kernels. numba's parallel mode
resets torch's thread count, and some of its threading layers abort on concurrent calls. So the
kernels are serial and release the GIL, and torch's workers call them.
"""

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any

import joblib
import torch

from ..lazy_imports import IMPORTING_PROCESS_ID
from ..options import get_options

MIN_ENTRIES_PER_THREAD = 100_000  # to amortise a thread's wake-up
_TeamTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_tasks[Result](calls: Sequence[Callable[[], Result]], thread_count: int) -> list[Result]:
    """Run `calls` on `thread_count` threads with dynamic scheduling."""
    if thread_count <= 1 or len(calls) == 1:
        return [call() for call in calls]
    if get_options().uses_openmp and _load_openmp() is not None:
        return _run_on_openmp_team(calls, thread_count)
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda call: call(), calls))


def run_interruptibly(call: Callable[[], Any], cancel: Callable[[], Any]) -> None:
    """Wait for `call` on another thread, since a kernel on the main one would delay Ctrl-C."""
    pool = ThreadPoolExecutor(1)
    try:
        pool.submit(call).result()
    except BaseException:
        cancel()
        raise
    finally:
        pool.shutdown(wait=False)


def map_ranges[Result](
    task: Callable[[int, int], Result], length: int, entry_count: int
) -> list[Result]:
    """Call `task(start, stop)` on consecutive parts of range(length), one part to a thread."""
    part_count = max(1, min(torch.get_num_threads(), entry_count // MIN_ENTRIES_PER_THREAD, length))
    if part_count == 1:
        return [task(0, length)]
    boundaries = [length * part // part_count for part in range(part_count + 1)]
    return run_tasks(
        [partial(task, start, stop) for start, stop in pairwise(boundaries)], part_count
    )


def get_allowed_core_count() -> int:
    """torch counts the machine's cores, of which a container's quota may allow only a few.

    A forked child inherits OpenMP's list of worker threads but not the threads themselves, so a
    parallel operation there would deadlock.
    """
    return _count_cores() if os.getpid() == IMPORTING_PROCESS_ID else 1


@cache
def _count_cores() -> int:
    return int(joblib.cpu_count())


@contextmanager
def limit_threads(is_serial: bool = False) -> Iterator[None]:
    """Limit the calling thread's torch operations to the allowed cores, or to one if `is_serial`.

    Small operations get no speedup from a second core, and lose milliseconds each when another
    library's idle threads are spinning on it, as NumPy's do after every product.
    """
    thread_count, runtime = torch.get_num_threads(), _load_openmp()
    max_threads = 1 if is_serial else get_allowed_core_count()
    if thread_count <= max_threads or runtime is None:
        yield
        return
    set_blas_threads = _load_mkl_thread_setter()
    previous_blas_threads = set_blas_threads(max_threads)
    runtime.omp_set_num_threads(max_threads)
    try:
        yield
    finally:
        runtime.omp_set_num_threads(thread_count)
        set_blas_threads(previous_blas_threads)


@cache
def _load_mkl_thread_setter() -> Callable[[int], int]:
    """MKL has its own thread count. Without MKL, the setter is a no-op."""
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", int)


@cache
def _load_openmp() -> ctypes.CDLL | None:
    """The process's GNU OpenMP interface, which torch's Linux builds load."""
    if sys.platform != "linux":
        return None
    process = ctypes.CDLL(None)
    return process if hasattr(process, "GOMP_parallel_start") else None


def _run_on_openmp_team[Result](
    calls: Sequence[Callable[[], Result]], thread_count: int
) -> list[Result]:
    runtime: Any = _load_openmp()
    results: dict[int, Result] = {}
    errors: list[Exception] = []
    # Any team size completes all the calls. A deque yields each index exactly once.
    pending = deque(range(len(calls)))
    permits = deque(range(thread_count))

    def run_worker(_: object = None) -> None:
        with suppress(IndexError):  # from an empty deque
            permits.popleft()
            while not errors:
                index = pending.popleft()
                try:
                    results[index] = calls[index]()
                except Exception as error:  # it cannot propagate through the C frames of a worker
                    errors.append(error)

    callback = _TeamTask(run_worker)
    try:
        # Request the full team, because OpenMP terminates the threads that a smaller one omits.
        runtime.GOMP_parallel_start(callback, None, torch.get_num_threads())
        run_worker()  # outside any C callback, so that Ctrl-C is an ordinary exception
    except BaseException:
        pending.clear()
        raise
    finally:
        runtime.GOMP_parallel_end()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(calls))]
