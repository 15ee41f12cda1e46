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
from .messages import encode
from .schedulers import Scheduler

_id_counter = count()


@dataclass(eq=False)
class ShardTransform:
    """An encoded call that turns a chunk or a shard into a shard."""

    call: bytes


@dataclass(eq=False, kw_only=True)
class ClusterData(Data):
    """`sum_shards` takes one round. `map_shards` is deferred to the next `sum_shards`."""

    scheduler: Scheduler
    groups: list[Any]
    device: torch.device  # the workers'
    transforms: tuple[ShardTransform, ...] = ()
    # Of points and transforms. Workers cache a result while its ID is live.
    ids: WeakKeyDictionary[Any, int] = field(default_factory=WeakKeyDictionary)

    def sum_shards(self, function: Callable[..., Summable], *args: Any) -> Summable:
        transforms = [(self._get_id(transform), transform.call) for transform in self.transforms]
        call = encode((function, args), self._get_id)
        request = encode((str(self.device), transforms, call, set(self.ids.values())))
        replies = self.scheduler.run(worker.sum_shards, self.groups, request, is_summed=True)
        return sum_results(replies)

    def map_shards(self, function: Callable[..., Shard], *args: Any) -> Self:
        transform = ShardTransform(encode((function, args), self._get_id))
        return replace(self, transforms=(*self.transforms, transform))

    def _get_id(self, item: Any) -> int:
        return self.ids.setdefault(item, next(_id_counter))
