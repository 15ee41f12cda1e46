"""A mock GPU: CPU tensors that report device cuda:0 and follow CUDA's cross-device rules.

It checks device placement, counts host-device synchronizations, tracks allocated memory and can
inject CUDA errors. It does not test CUDA kernels or performance.
"""

import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skl_torch_logreg.operators import hardware, sampling
from skl_torch_logreg.operators.hardware import Throughput

GPU_DEVICE, CPU_DEVICE = torch.device("cuda:0"), torch.device("cpu")
# From vendor data sheets, rounded.
DATA_CENTER_THROUGHPUT, CONSUMER_THROUGHPUT = (
    Throughput(2048, 32768, 32768, 524288),
    Throughput(256, 128, 8192),
)
_MOCKED_ATTRIBUTES = {"device": GPU_DEVICE, "is_cuda": True, "is_cpu": False}
_HOST_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# These synchronize to read the output size or an error status.
_IMPLICIT_SYNCS = {"nonzero", "unique_consecutive", "bincount", "linalg_eigh", "to_dense"}
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "dot"}


class MockGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.n_syncs = self.n_bytes_sent = self.allocated_bytes = self.peak_bytes = (
            self.n_allocations
        ) = 0
        self.n_half_products = 0
        self.capacity_bytes, self.throughput = 70 * 2**30, DATA_CENTER_THROUGHPUT
        self.failure, self.allocations_before_failure = None, 0  # the error to inject

    def record_sync(self):
        self.n_syncs += 1

    def get_memory_info(self, *_):
        self._raise_injected_failure()
        return self.capacity_bytes - self.allocated_bytes, self.capacity_bytes

    def reset_peak_bytes(self, *_):
        self.peak_bytes = self.allocated_bytes

    def _raise_injected_failure(self):
        if self.failure is not None and self.n_allocations >= self.allocations_before_failure:
            raise type(self.failure)(*self.failure.args)

    def _mark_on_gpu(self, result):
        for tensor in _collect_tensors(result):
            if not _is_on_gpu(tensor):
                self._allocate(_get_storage(tensor), _count_bytes(tensor))
        return result

    def _allocate(self, storage, n_bytes):
        self._raise_injected_failure()
        if self.allocated_bytes + n_bytes > self.capacity_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {n_bytes} bytes.")
        storage.is_on_gpu = True
        self.allocated_bytes, self.n_allocations = (
            self.allocated_bytes + n_bytes,
            self.n_allocations + 1,
        )
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        weakref.finalize(storage, self._release, n_bytes)

    def _release(self, n_bytes):
        self.allocated_bytes -= n_bytes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            is_mocked = attribute in _MOCKED_ATTRIBUTES and _is_on_gpu(args[0])
            return _MOCKED_ATTRIBUTES[attribute] if is_mocked else function(*args)
        if function is torch.device or name == "copy_":
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu"):
            return self._move_tensor(name, *args, **kwargs)
        if _is_device(kwargs.get("device")):
            return self._create_tensor(function, name, args, kwargs)
        tensors = _collect_tensors((args, kwargs))
        if not any(map(_is_on_gpu, tensors)):
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index_tensor(function, *args)
        self._raise_injected_failure()
        _check_operands(name, tensors, kwargs)
        _check_determinism(name, args)
        if name in _HOST_READS or name in _IMPLICIT_SYNCS:
            self.record_sync()
        if name == "mm" and "out_dtype" in kwargs:  # only CUDA implements it
            assert args[0].dtype == args[1].dtype == torch.bfloat16
            self.n_half_products += 1
            args, kwargs = [operand.to(kwargs["out_dtype"]) for operand in args], {}
        result = function(*args, **kwargs)
        return result.copy() if name == "numpy" else self._mark_on_gpu(result)

    def _move_tensor(self, name, tensor, *args, device=None, **kwargs):
        if args and _is_device(args[0]):
            device, *args = args
        device = _get_device(tensor) if name == "to" and device is None else device or name
        targets_gpu = torch.device(device).type == "cuda"
        if targets_gpu != _is_on_gpu(tensor):
            self._raise_injected_failure()
            kwargs["copy"] = True
            self.n_bytes_sent += tensor.nbytes * targets_gpu
            self.record_sync()
        moved = tensor.to(CPU_DEVICE, *args, **kwargs)
        return self._mark_on_gpu(moved) if targets_gpu else moved

    def _create_tensor(self, function, name, args, kwargs):
        if torch.device(kwargs["device"]).type != "cuda":
            return function(*args, **kwargs)
        if name in ("tensor", "sparse_csr_tensor"):  # these copy their values from the host
            args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
            self.record_sync()
        return self._mark_on_gpu(function(*args, **{**kwargs, "device": CPU_DEVICE}))

    def _index_tensor(self, function, tensor, index, *value):
        indices = _collect_tensors(index)
        if not _is_on_gpu(tensor) and any(
            _is_on_gpu(operand) and operand.ndim for operand in indices
        ):
            raise RuntimeError("A GPU tensor cannot index a CPU tensor.")
        if indices and any(
            v.ndim and _is_on_gpu(v) != _is_on_gpu(tensor) for v in _collect_tensors(value)
        ):
            raise RuntimeError("Indexed assignment cannot cross devices.")
        if any(operand.dtype == torch.bool or not _is_on_gpu(operand) for operand in indices):
            self.record_sync()
        result = function(tensor, index, *value)
        return self._mark_on_gpu(result) if _is_on_gpu(tensor) else result


def _check_operands(name, tensors, kwargs):
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("A GPU tensor cannot be viewed by NumPy.")
    writes_to_host = name.endswith("_") and not name.endswith("__") and not _is_on_gpu(tensors[0])
    if writes_to_host or any(operand.ndim and not _is_on_gpu(operand) for operand in tensors):
        raise RuntimeError(f"{name} has operands on two devices.")
    dtype = tensors[0].dtype
    if name in _MATRIX_PRODUCTS and not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"{name} is not implemented for integers on the GPU.")


def _check_determinism(name, args):
    is_nondeterministic = (name == "median" and len(args) > 1) or (
        name == "cumsum" and args[0].is_floating_point()
    )
    if is_nondeterministic and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} CUDA does not have a deterministic implementation.")


def _get_device(tensor):
    return GPU_DEVICE if _is_on_gpu(tensor) else CPU_DEVICE


def _collect_tensors(tree):
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        return _collect_tensors(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [tensor for child in tree for tensor in _collect_tensors(child)]
    return []


def _get_storage(tensor):
    """Views share a storage, and so a device."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_on_gpu(tensor):
    return getattr(_get_storage(tensor), "is_on_gpu", False)


def _count_bytes(tensor):
    if tensor.layout == torch.strided:
        return tensor.untyped_storage().nbytes()
    return tensor._nnz() * (tensor.element_size() + 4) + 4 * len(tensor)


def _is_device(value):
    return isinstance(value, torch.device | str)


@contextmanager
def install_mock_gpu():
    _clear_tensor_cache()
    with pytest.MonkeyPatch.context() as patch, MockGPU() as mock_gpu:
        for name, replacement in {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: 1,
            "get_device_capability": lambda *_: (9, 0),
            "current_device": lambda: 0,
            "mem_get_info": mock_gpu.get_memory_info,
            "memory_reserved": lambda *_: mock_gpu.allocated_bytes,
            "memory_allocated": lambda *_: mock_gpu.allocated_bytes,
            "max_memory_allocated": lambda *_: mock_gpu.peak_bytes,
            "reset_peak_memory_stats": mock_gpu.reset_peak_bytes,
        }.items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        patch.setattr(hardware, "measure_throughput", lambda _: mock_gpu.throughput)
        yield mock_gpu
    _clear_tensor_cache()


def _clear_tensor_cache():
    """The cache is keyed by device, and the mock shares cuda:0 with a real GPU."""
    sampling._generate_stratified_points.cache_clear()
