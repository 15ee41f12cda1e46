"""The tasks that run on the workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..operators.tensors import sum_results
from ..operators.threads import limit_threads
from ..problem.devices import check_device
from ..problem.features import compute_column_magnitudes
from .chunks import Chunk, ChunkSummary, NumericSettings, ShardBuilder
from .messages import decode, encode


@dataclass
class ChunkGroup:
    """Chunks on one worker, which one task processes in each round.

    `cache` holds shards and points by the client's IDs. Every request is self-contained, so a group
    that Dask has moved or recomputed returns the same replies.
    """

    chunks: list[Chunk]
    cache: dict[int, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkGroup, (self.chunks,)

    def __sizeof__(self) -> int:
        # Dask's scheduler uses this size to estimate transfer costs.
        return sum(chunk.byte_count + chunk.labels.nbytes for chunk in self.chunks)

    def summarize_chunks(self) -> list[ChunkSummary]:
        return [chunk.summarize() for chunk in self.chunks]

    def select_numeric_settings(self, index: int, builder: ShardBuilder) -> NumericSettings:
        return builder.select_numeric_settings(self.chunks[index])

    def compute_column_magnitudes(self) -> NDArray[Any]:
        return np.max([compute_column_magnitudes(chunk.X) for chunk in self.chunks], axis=0)

    def find_nonempty_columns(self) -> NDArray[Any]:
        """Return the indices of the columns with stored entries. All chunks must be sparse."""
        matrices: list[Any] = [chunk.X for chunk in self.chunks]
        return np.unique(np.concatenate([np.unique(X.indices) for X in matrices]))


def read_group(sources: list[list[Any]]) -> ChunkGroup:
    return ChunkGroup([Chunk.read(*source) for source in sources])


def call_function(item: Any, request: bytes) -> bytes:
    function, args = decode(request)
    with torch.inference_mode():
        return encode(function(item, *args))


def sum_shards(group: ChunkGroup, request: bytes) -> bytes:
    """Apply the transforms in `request` to each chunk, and sum its call over the shards."""
    device_name, transforms, call, live_ids = decode(request)
    device = check_device(device_name)
    cache = group.cache = {key: item for key, item in group.cache.items() if key in live_ids}
    with torch.inference_mode(), limit_threads():
        shards: list[Any] = group.chunks
        for item_id, transform in transforms:
            if item_id not in cache:
                cache[item_id] = list(map(_decode_call(transform, device, cache), shards))
            shards = cache[item_id]
        return encode(sum_results(map(_decode_call(call, device, cache), shards)))


def sum_replies(*replies: bytes) -> bytes:
    with torch.inference_mode():
        return encode(sum_results(map(decode, replies)))


def _decode_call(call: bytes, device: torch.device, cache: dict[int, Any]) -> Callable[[Any], Any]:
    function, args = decode(call, device, cache)
    return lambda shard: function(shard, *args)
