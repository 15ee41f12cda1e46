"""Device throughput and free GPU memory."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

TRANSFER_BYTES_PER_NANOSECOND = 7.0  # per nanosecond, from the host to a GPU
_BYTES_PER_SCRATCH_ENTRY = 128  # eight float64 temporaries per block, in half the free memory
_MAX_MEASURED_BYTES = 2**27  # larger than a GPU's cache
# A faster dtype needs a larger product, or else its launch takes longer than its arithmetic.
_MAX_MEASURED_DIMENSIONS = {torch.float64: 1024, torch.float32: 2048, torch.bfloat16: 4096}

# torch loads its CUDA linear algebra on first use, and fails if two threads do that at once.
_CUDA_INITIALIZATION_LOCK = threading.Lock()


@dataclass(frozen=True)
class Throughput:
    """Rates per nanosecond: bytes read, and matmul operations in each dtype."""

    bytes: float
    float64: float
    float32: float
    bfloat16: float = 0.0  # zero without tensor cores


# Nominal rates: only their ratios are meaningful.
CPU_THROUGHPUT = Throughput(bytes=33.3, float64=200.0, float32=500.0)


def get_throughput(device: torch.device) -> Throughput:
    """A GPU is measured once per process, which also verifies that it is usable."""
    if device.type != "cuda":
        return CPU_THROUGHPUT
    with _CUDA_INITIALIZATION_LOCK:
        return measure_throughput(device)


@cache
def measure_throughput(device: torch.device) -> Throughput:
    """Consumer GPUs multiply float64 up to 64 times more slowly than float32. Others do not."""
    with torch.autocast(device.type, enabled=False):
        torch.linalg.cholesky_ex(torch.ones((2, 2), dtype=torch.float64, device=device))
        byte_count = min(_MAX_MEASURED_BYTES, get_free_gpu_bytes(device) // 16)
        vector = torch.ones(byte_count // 4 + 1, dtype=torch.float32, device=device)
        rates = [_measure_rate(Tensor.sum, vector, vector.nbytes)]
        del vector
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (8, 0)
        for dtype in list(_MAX_MEASURED_DIMENSIONS)[: 3 if has_tensor_cores else 2]:
            dimension = min(_MAX_MEASURED_DIMENSIONS[dtype], math.isqrt(byte_count // 8) + 1)
            matrix = torch.ones((dimension, dimension), dtype=dtype, device=device)
            rates.append(_measure_rate(matrix.matmul, matrix, 2 * dimension**3))
    return Throughput(*rates)


def _measure_rate(operation: Callable[[Tensor], Tensor], operand: Tensor, work: int) -> float:
    """`work` is the number of bytes or operations in one call."""
    operation(operand).sum().item()  # warm-up: the first call loads a library
    start_time, n_calls = time.perf_counter_ns(), 4
    for _ in range(n_calls):
        result = operation(operand)
    result.sum().item()  # synchronises with the GPU
    # Rounded to a power of two, so that noise seldom changes the selected method.
    return 2.0 ** round(math.log2(n_calls * work / (time.perf_counter_ns() - start_time)))


def get_free_gpu_bytes(device: torch.device) -> int:
    """Includes torch's unused cached memory, which the driver reports as used."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def get_scratch_entry_count(device: torch.device, requested: int) -> int:
    """The entry count of a GPU temporary: `requested`, capped by the free memory."""
    return max(min(requested, get_free_gpu_bytes(device) // _BYTES_PER_SCRATCH_ENTRY), 2**12)


def is_float32_exact(device: torch.device) -> bool:
    """False if the caller has let torch multiply float32 in bfloat16 or TensorFloat-32."""
    backend: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return backend.matmul.fp32_precision not in ("bf16", "tf32")
