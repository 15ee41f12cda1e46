"""Tensor utilities."""

import warnings
from collections.abc import Iterable, Iterator
from functools import reduce
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Summable = TypeVar("Summable", bound=Tensor | tuple[Tensor, ...])

# scikit-learn sends the warning filters to its workers, which would import torch for this class.
if _filters := [entry for entry in warnings.filters if "TracerWarning" in repr(entry[2])]:
    warnings.filters.remove(_filters[-1])  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "(?s).*trace", module="torch.(?!jit)")

# On x86, oneDNN multiplies float32 matrices up to four times as fast as torch's BLAS does.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in (
    "AVX2",
    "AVX512",
)
MAX_SCRATCH_ENTRIES = 2**22  # of a temporary array with negligible memory
MAX_COPIED_ENTRIES = 2 * MAX_SCRATCH_ENTRIES  # of a part of X
MIN_FLOAT32_WORK = 4_000_000  # multiply-adds, from which a float32 product is much faster


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A read-only tensor that shares the array's memory, if torch supports its layout."""
    has_unsupported_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_unsupported_strides or not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        # torch warns about read-only memory, and silencing warnings is not thread-safe.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. It is fastest when `left` is row-major."""
    if (
        left.dtype == torch.float32
        and _HAS_ONEDNN
        and left.is_cpu
        and left.numel() * right.shape[1] >= MIN_FLOAT32_WORK
        and (left.is_contiguous() or left.numel() <= right.numel())  # or it would copy the larger
        and (right.is_contiguous() or right.T.is_contiguous())
    ):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return product
    return left @ right


def read_scalars(*scalars: Tensor) -> list[Any]:
    """Floats, or arrays with a problem axis, read with a single device synchronisation."""
    if scalars[0].is_cpu and not scalars[0].ndim:
        return [scalar.item() for scalar in scalars]
    stacked = torch.stack([scalar.double() for scalar in scalars])
    return stacked.tolist() if stacked.ndim == 1 else list(stacked.numpy(force=True))


def scale_problems(vectors: Tensor, scales: Any) -> Tensor:
    """Multiply by a float, or each problem's vector by its entry of an array."""
    if vectors.ndim == 1:
        return vectors * float(scales)
    return vectors * torch.from_numpy(scales[:, None]).to(vectors.device, vectors.dtype)


def sum_results[Summable: Tensor | tuple[Tensor, ...]](terms: Iterable[Summable]) -> Summable:
    return reduce(_add_results, terms)


def _add_results(left: Any, right: Any) -> Any:
    return tuple(map(torch.add, left, right)) if isinstance(left, tuple) else left + right


def split_range(length: int, max_length: int) -> Iterator[slice]:
    """Split range(length) into the fewest nearly equal slices of at most `max_length` items."""
    part_count = max(1, -(-length // max(max_length, 1)))
    part_length = max(1, -(-length // part_count))
    return (slice(start, start + part_length) for start in range(0, max(length, 1), part_length))
