"""Lazy predictions, one chunk of rows at a time."""

import pickle
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import cloudpickle
import dask.array as da
from dask.delayed import delayed
from numpy.typing import NDArray

from .blocks import is_frame
from .chunks import join_columns


def predict(method: Callable[[Any], NDArray[Any]], X: Any, empty_output: NDArray[Any]) -> da.Array:
    """Map a snapshot of `method` over the chunks. An empty chunk gives `empty_output`."""
    name = f"{method.__name__}-{uuid4().hex}"
    model = delayed(cloudpickle.dumps(method), name=f"model-{name}")
    if is_frame(X):
        return X.map_partitions(_predict_chunk, model, empty_output, meta=empty_output)
    class_axis = {"k": empty_output.shape[1]} if empty_output.ndim == 2 else {}
    return da.blockwise(
        _predict_blocks,
        ("i", *class_axis),
        *(X, "ij", model, None, empty_output, None),
        new_axes=class_axis,
        name=name,
        meta=empty_output,
    )


def _predict_blocks(blocks: list[Any], model: bytes, empty_output: NDArray[Any]) -> Any:
    chunk = join_columns(blocks) if blocks[0].shape[0] else blocks[0]
    return _predict_chunk(chunk, model, empty_output)


def _predict_chunk(chunk: Any, model: bytes, empty_output: NDArray[Any]) -> NDArray[Any]:
    if not chunk.shape[0]:
        return empty_output
    return pickle.loads(model)(chunk).astype(empty_output.dtype, copy=False)
