"""The solvers' `Data` for rows that are stored on Dask workers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch

from ..operators.data import Data
from ..operators.shard import Shard
from ..operators.tensors import Summable, sum_results
from . import worker
from .messages import decode, encode
from .schedulers import Scheduler

_id_counter = count()


@dataclass(eq=False)
class ShardTransform:
    """An encoded call that turns a chunk or a shard into a shard."""

    call: bytes


class IdRegistry:
    """Assigns IDs to points and transforms. Workers cache a result while its ID is live."""

    def __init__(self) -> None:
        self._ids: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def get_id(self, item: Any) -> int:
        return self._ids.setdefault(item, next(_id_counter))

    def get_live_ids(self) -> set[int]:
        return set(self._ids.values())


@dataclass(eq=False, kw_only=True)
class ClusterData(Data):
    """`sum_shards` takes one round. `map_shards` is deferred to the next `sum_shards`."""

    scheduler: Scheduler
    groups: list[Any]
    device: torch.device  # the workers'
    transforms: tuple[ShardTransform, ...] = ()
    ids: IdRegistry = field(default_factory=IdRegistry)

    def sum_shards(self, function: Callable[..., Summable], *args: Any) -> Summable:
        transforms = [(self.ids.get_id(transform), transform.call) for transform in self.transforms]
        call = encode((function, args), self.ids.get_id)
        request = encode((str(self.device), transforms, call, self.ids.get_live_ids()))
        replies = self.scheduler.run(worker.sum_shards, self.groups, request, worker.sum_replies)
        return sum_results(map(decode, replies))

    def map_shards(self, function: Callable[..., Shard], *args: Any) -> Self:
        return replace(
            self,
            transforms=(
                *self.transforms,
                ShardTransform(encode((function, args), self.ids.get_id)),
            ),
        )
