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

    def create_reference(item: Any) -> tuple[Any, ...] | None:
        if isinstance(item, Point) and get_id is not None:
            settings = item.min_curvature, item.pruning_threshold
            return get_id(item), item.params.numpy(force=True), *settings
        return (None, item.numpy(force=True)) if isinstance(item, Tensor) else None

    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.persistent_id = create_reference
    pickler.dump(content)
    return file.getvalue()


def decode(message: bytes, device: torch.device = CPU, cache: dict[int, Any] | None = None) -> Any:
    """Deserialise `message`, with tensors on `device`. Points are memoised by ID in `cache`."""
    points = {} if cache is None else cache

    def resolve_reference(reference: tuple[Any, ...]) -> Any:
        point_id, array, *settings = reference
        tensor = as_tensor(array).to(device)
        return tensor if point_id is None else points.setdefault(point_id, Point(tensor, *settings))

    unpickler: Any = pickle.Unpickler(io.BytesIO(message))
    unpickler.persistent_load = resolve_reference
    return unpickler.load()
