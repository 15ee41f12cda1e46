"""Task execution on a `distributed` client's workers, or in this process.

A handle refers to a task's result. It is a future on a cluster, and otherwise the result itself.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import batched
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, wait

from .messages import decode, encode
from .traffic import record_round
from .worker import call_function, read_group, sum_replies

# Parameters, and a y that was given in memory, belong in the graph however large they are:
# scattered data could not be restored after the loss of a worker.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
_CONFIG_LOCK = threading.Lock()  # overlapping `dask.config.set` blocks restore the wrong value


class Scheduler:
    """Processes the chunks sequentially in this process, each with all of torch's threads."""

    def create_groups(self, sources: list[Any]) -> list[Any]:
        """Return the handles of the `ChunkGroup`s. A source has the arguments of `Chunk.read`."""
        return [read_group(sources)]

    def call(self, function: Callable[..., Any], handles: list[Any], *args: Any) -> list[Any]:
        """Return `function(item, *args)` for the item of each handle."""
        return self.run(call_function, handles, encode((function, args)), is_summed=False)

    def run(self, task: Any, handles: list[Any], request: bytes, is_summed: bool) -> list[Any]:
        """Decode each `task(item, request)`. If `is_summed`, partial sums may replace those."""
        replies = [task(item, request) for item in handles]
        record_round(len(handles), len(handles) * len(request), sum(map(len, replies)))
        return list(map(decode, replies))


class ClusterScheduler(Scheduler):
    """All worker state is a task's result, so Dask can recompute it if a worker is lost.

    Dask spills, moves and recomputes a group as a whole, so `max_group_bytes` limits its size.
    `fan_in` is the maximum number of replies that one task or the client sums.
    """

    def __init__(self, client: Client, max_group_bytes: int = 2**30, fan_in: int = 8) -> None:
        self._client = client
        self._max_group_bytes = max_group_bytes
        self._fan_in = fan_in
        self._previous_futures: list[Future[bytes]] = []

    def create_groups(self, sources: list[Any]) -> list[Any]:
        """A group is on the worker that holds the first block of each of its sources."""
        name = _create_task_name(read_group)
        assignments = self._assign_to_workers([source[0][0] for source in sources])
        with _CONFIG_LOCK, dask.config.set(_LARGE_GRAPH_CONFIG):
            return [
                self._client.submit(
                    read_group,
                    [sources[source_index] for source_index in source_indices],
                    key=(name, index),
                    workers=worker,
                    allow_other_workers=worker is not None,
                )
                for index, (worker, source_indices) in enumerate(assignments)
            ]

    def run(self, task: Any, handles: list[Any], request: bytes, is_summed: bool) -> list[Any]:
        graph: dict[Any, Task] = {}
        keys = _add_tasks(graph, task, [(handle, request) for handle in handles])
        while is_summed and len(keys) > self._fan_in:
            batches = batched(map(TaskRef, keys), self._fan_in)
            keys = _add_tasks(graph, sum_replies, list(batches))
        with _CONFIG_LOCK, dask.config.set(_LARGE_GRAPH_CONFIG):
            futures = self._client.get(graph, keys, sync=False)
        # Dask pauses for up to 10 ms after each message that it sends. Releasing the previous
        # round's futures only now keeps the release message from delaying this round's request.
        self._previous_futures = futures
        try:
            replies: list[bytes] = self._client.gather(futures)
        except BaseException:
            for future in futures:  # after Ctrl-C, this drops the tasks that have not started
                future.release()
            raise
        record_round(len(graph), len(handles) * len(request), sum(map(len, replies)))
        return list(map(decode, replies))

    def _assign_to_workers(self, first_blocks: list[Any]) -> list[tuple[str | None, list[int]]]:
        """Partition each worker's chunks into at least one group per thread."""
        client = self._client
        wait(first_blocks)
        workers_by_key, thread_counts = client.who_has(first_blocks), client.nthreads()
        keys = [first_block.key for first_block in first_blocks]
        bytes_by_key = client.nbytes(summary=False)  # a key that was just released would raise
        by_worker: dict[str | None, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            # A chunk that failed, or whose worker has just died, has no worker.
            candidates = workers_by_key.get(key) or [None]
            by_worker[min(candidates, key=lambda w: len(by_worker.get(w, ())))].append(index)
        assignments = []
        for worker, source_indices in by_worker.items():
            thread_count = thread_counts.get(worker, 1)
            # The size of a chunk that failed is reported as -1.
            byte_count = sum(max(bytes_by_key.get(keys[index], 0), 0) for index in source_indices)
            group_count = thread_count * (1 + byte_count // (thread_count * self._max_group_bytes))
            parts = np.array_split(source_indices, min(group_count, len(source_indices)))
            assignments += [(worker, part.tolist()) for part in parts]
        return assignments


def get_scheduler(handle: Any) -> Scheduler:
    return ClusterScheduler(handle.client) if isinstance(handle, Future) else Scheduler()


def _add_tasks(
    graph: dict[Any, Task], function: Callable[..., bytes], arguments: list[tuple[Any, ...]]
) -> list[Any]:
    name = _create_task_name(function)
    tasks = {(name, i): Task((name, i), function, *args) for i, args in enumerate(arguments)}
    graph.update(tasks)
    return list(tasks)


def _create_task_name(function: Callable[..., Any]) -> str:
    return f"{function.__name__}-{uuid4().hex}"
