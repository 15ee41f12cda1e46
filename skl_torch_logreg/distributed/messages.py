"""Requests and replies as plain bytes, which Dask neither traverses nor hashes.

Tensors are sent as NumPy arrays, since torch's own pickling is slow and ties them to a device.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from ..operators.shard import Point
from ..operators.tensors import as_tensor
from ..problem.devices import CPU


def encode(content: Any, get_id: Callable[[Point], int] | None = None) -> bytes:
    """Serialise `content`. `get_id` identifies a `Point`, so that workers can reuse its logits."""
    file = io.BytesIO()
    _Encoder(file, get_id).dump(content)
    return file.getvalue()


def decode(message: bytes, device: torch.device = CPU, cache: dict[int, Any] | None = None) -> Any:
    """Deserialise `message`, with tensors on `device`. Points are memoised by ID in `cache`."""
    return _Decoder(message, device, {} if cache is None else cache).load()


class _Encoder(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, get_id: Callable[[Point], int] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._get_id = get_id

    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        if isinstance(item, Tensor):
            return None, item.numpy(force=True)
        if isinstance(item, Point) and self._get_id is not None:
            return (
                self._get_id(item),
                item.params.numpy(force=True),
                item.min_curvature,
                item.pruning_threshold,
            )
        return None


class _Decoder(pickle.Unpickler):
    def __init__(self, message: bytes, device: torch.device, cache: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._device, self._cache = device, cache

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        point_id, array, *settings = reference
        tensor = as_tensor(array).to(self._device)
        return (
            tensor
            if point_id is None
            else self._cache.setdefault(point_id, Point(tensor, *settings))
        )
