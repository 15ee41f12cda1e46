"""Task execution on a `distributed` client's workers, or in this process.

A handle refers to a task's result. It is a future on a cluster, and otherwise the result itself.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from uuid import uuid4

import dask
import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, wait

from .traffic import record_round

_FAN_IN = 8  # maximum number of replies that one task or the client sums
_MAX_GROUP_BYTES = 2**30  # Dask spills, moves and recomputes a group as a whole
# Parameters, and a y that was given in memory, belong in the graph however large they are:
# scattered data could not be restored after the loss of a worker.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
_CONFIG_LOCK = threading.Lock()  # overlapping `dask.config.set` blocks restore the wrong value


class Scheduler(Protocol):
    def create_groups(
        self, function: Callable[..., Any], sources: list[Any], first_blocks: list[Any]
    ) -> Any:
        """Group `sources` by the worker of their `first_blocks`, and submit `function(group)`."""

    def run(
        self,
        function: Callable[[Any, bytes], bytes],
        handles: Sequence[Any],
        request: bytes,
        combine: Callable[..., bytes] | None = None,
    ) -> list[bytes]:
        """Run `function(item, request)` for each handle. `combine` may reduce the replies."""


def get_scheduler(handle: Any) -> Scheduler:
    return ClusterScheduler(handle.client) if isinstance(handle, Future) else LocalScheduler()


class LocalScheduler:
    """Processes the chunks sequentially, each with all of torch's threads."""

    def create_groups(
        self, function: Callable[..., Any], sources: list[Any], first_blocks: list[Any]
    ) -> Any:
        return [function(sources)]

    def run(
        self,
        function: Callable[[Any, bytes], bytes],
        handles: Sequence[Any],
        request: bytes,
        combine: Callable[..., bytes] | None = None,
    ) -> list[bytes]:
        replies = [function(item, request) for item in handles]
        record_round(len(handles), len(handles) * len(request), sum(map(len, replies)))
        return replies


class ClusterScheduler:
    """All worker state is a task's result, so Dask can recompute it if a worker is lost."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._previous_futures: list[Future[bytes]] = []

    def create_groups(
        self, function: Callable[..., Any], sources: list[Any], first_blocks: list[Any]
    ) -> Any:
        name = _create_task_name(function)
        assignments = self._assign_to_workers(first_blocks)
        with _CONFIG_LOCK, dask.config.set(_LARGE_GRAPH_CONFIG):
            return [
                self._client.submit(
                    function,
                    [sources[source_index] for source_index in source_indices],
                    key=(name, index),
                    workers=worker,
                    allow_other_workers=worker is not None,
                )
                for index, (worker, source_indices) in enumerate(assignments)
            ]

    def run(
        self,
        function: Callable[[Any, bytes], bytes],
        handles: Sequence[Any],
        request: bytes,
        combine: Callable[..., bytes] | None = None,
    ) -> list[bytes]:
        graph: dict[Any, Task] = {}
        keys = _add_tasks(graph, function, [(handle, request) for handle in handles])
        while combine is not None and len(keys) > _FAN_IN:
            batches = [keys[start : start + _FAN_IN] for start in range(0, len(keys), _FAN_IN)]
            keys = _add_tasks(graph, combine, [tuple(map(TaskRef, batch)) for batch in batches])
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
        return replies

    def _assign_to_workers(
        self, first_blocks: list[Future[Any]]
    ) -> list[tuple[str | None, list[int]]]:
        """Partition each worker's chunks into at least one group per thread."""
        client = self._client
        wait(first_blocks)
        workers_by_key, thread_counts = client.who_has(first_blocks), client.nthreads()
        bytes_by_key = client.nbytes(
            [first_block.key for first_block in first_blocks], summary=False
        )
        by_worker: dict[str | None, list[int]] = defaultdict(list)
        for index, first_block in enumerate(first_blocks):
            # A chunk that failed, or whose worker has just died, has no worker.
            candidates = workers_by_key.get(first_block.key) or [None]
            by_worker[min(candidates, key=lambda w: len(by_worker.get(w, ())))].append(index)
        assignments = []
        for worker, source_indices in by_worker.items():
            thread_count = thread_counts.get(worker, 1)
            # The size of a chunk that failed is reported as -1.
            byte_count = sum(
                max(bytes_by_key.get(first_blocks[source_index].key, 0), 0)
                for source_index in source_indices
            )
            group_count = thread_count * (1 + byte_count // (thread_count * _MAX_GROUP_BYTES))
            parts = np.array_split(source_indices, min(group_count, len(source_indices)))
            assignments += [(worker, part.tolist()) for part in parts]
        return assignments


def _add_tasks(
    graph: dict[Any, Task], function: Callable[..., bytes], arguments: list[tuple[Any, ...]]
) -> list[Any]:
    name = _create_task_name(function)
    tasks = {(name, i): Task((name, i), function, *args) for i, args in enumerate(arguments)}
    graph.update(tasks)
    return list(tasks)


def _create_task_name(function: Callable[..., Any]) -> str:
    return f"{function.__name__}-{uuid4().hex}"
