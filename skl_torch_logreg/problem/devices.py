"""Device selection."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..operators.hardware import TRANSFER_BYTES_PER_NANOSECOND, get_throughput
from ..operators.placement import has_enough_gpu_memory, has_low_precision, is_dense
from ..operators.threads import MIN_ENTRIES_PER_THREAD, get_allowed_core_count, limit_threads
from ..solvers.precision import MIN_FLOAT32_OUTPUTS
from .dataset import Dataset
from .fallback import DeviceError, is_auto, must_avoid_gpu, record_gpu_use
from .features import is_dask

CPU = torch.device("cpu")

# Estimated GPU overheads, excluding arithmetic.
_GPU_FIT_OVERHEAD_NS = 40e6  # kernel launches and synchronisation
_GPU_INITIALIZATION_NS = 500e6
_GPU_MINIBATCH_OVERHEAD_NS = 300e3  # kernel launches
_MULTINOMIAL_PASS_COUNT, _BINARY_PASS_COUNT = 20, 6  # over X, in a typical fit on the CPU


def list_available_devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def resolve_device(
    requested: str | torch.device,
    X: Any,
    output_count: int,
    minibatch_count: int = 1,
    allows_float32: bool = True,
) -> torch.device:
    """Select the device. This may raise CUDA errors, so call it within `run_with_cpu_fallback`.

    `minibatch_count` is per epoch. `allows_float32` is whether the penalty
    permits float32 products with a float64 X.
    """
    if is_dask(X):  # the workers validate the device, which the client need not have
        return CPU if is_auto(requested) else _parse_device(requested)
    if not is_auto(requested):
        device = check_device(requested)
        is_too_large = device != CPU and hasattr(X, "nnz") and not has_enough_gpu_memory(X, device)
        return CPU if is_too_large else device  # only dense X can be streamed
    if must_avoid_gpu():
        return CPU
    if is_dense(X) and X.is_cuda:
        return X.device
    pass_count = _BINARY_PASS_COUNT if output_count == 1 else _MULTINOMIAL_PASS_COUNT
    # Querying CUDA initialises its driver, which is too slow for a small fit.
    time_saving = estimate_gpu_time_saving(X, output_count, pass_count, minibatch_count)
    if time_saving <= 0 or not torch.cuda.is_available():
        return CPU
    gpu = check_device("cuda")
    # The gap is always certified in float64, where some GPUs are slower than the CPU.
    uses_float32 = has_low_precision(X) or (allows_float32 and output_count >= MIN_FLOAT32_OUTPUTS)
    operation_count = 4 * _count_entries(X) * output_count * (1 if uses_float32 else pass_count)
    is_faster = (
        has_enough_gpu_memory(X, gpu, output_count)
        and time_saving > operation_count / get_throughput(gpu).float64
    )
    return gpu if is_faster else CPU


def _parse_device(requested: str | torch.device) -> torch.device:
    is_gpu = re.fullmatch(r"cuda(:\d+)?", str(requested))
    return torch.device(requested) if is_gpu else check_device(requested)


def check_device(requested: str | torch.device) -> torch.device:
    name = str(requested)
    if name in ("cpu", "cpu:0"):
        return CPU
    record_gpu_use()
    available = list_available_devices()
    if name == "cuda" and len(available) > 1:
        name = f"cuda:{torch.cuda.current_device()}"
    if name in available:
        return torch.device(name)
    reason = "is not available"
    if name.startswith("mps") and torch.backends.mps.is_available():
        reason = "has no float64, which the solvers need in order to reach the optimum"
    raise DeviceError(f"device={name!r} {reason}. Use 'auto' or one of: {', '.join(available)}.")


def estimate_gpu_time_saving(
    X: Any, output_count: int, pass_count: int = 1, minibatch_count: int = 1
) -> float:
    """Return the nanoseconds an infinitely fast GPU would save, net of transfer and overhead."""
    if minibatch_count > 1 and not is_dense(X):
        return 0.0  # each sparse minibatch is sliced on the host and transferred separately
    entry_count = _count_entries(X)
    byte_count = entry_count * X.dtype.itemsize * (1 if is_dense(X) else 3)
    core_count = min(torch.get_num_threads(), get_allowed_core_count(), 16)
    arithmetic_time = entry_count * output_count * (0.03 if is_dense(X) else 0.2) / core_count
    cpu_pass_time = byte_count * 0.04 + arithmetic_time + X.shape[0] * output_count
    gpu_overhead = (
        byte_count / TRANSFER_BYTES_PER_NANOSECOND
        + _GPU_FIT_OVERHEAD_NS
        + _GPU_INITIALIZATION_NS * (not torch.cuda.is_initialized())
    )
    return float(
        (cpu_pass_time - minibatch_count * _GPU_MINIBATCH_OVERHEAD_NS) * pass_count - gpu_overhead
    )


def _count_entries(X: Any) -> int:
    return int(X.numel() if is_dense(X) else X.nnz)


@contextmanager
def isolate_torch_modes(device: torch.device, rows: Dataset) -> Iterator[None]:
    """Disable autocast, autograd and inference mode, and use one thread for small `rows`."""
    is_serial = rows.shape[0] * (rows.shape[1] + 4 * len(rows.classes)) < MIN_ENTRIES_PER_THREAD
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        disable_autocast(CPU if is_dask(rows.X) else device),
        limit_threads(is_serial),
    ):
        yield


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_enabled = torch.is_autocast_enabled(device.type)  # much faster than disabling it
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()
