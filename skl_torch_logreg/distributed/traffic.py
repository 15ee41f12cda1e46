"""Counters for the messages between the client and the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Traffic:
    """Counts of requests and replies, excluding Dask's protocol overhead."""

    rounds: int = 0  # blocking request-reply cycles of the client
    tasks: int = 0
    bytes_sent: int = 0  # a request counts once for each task that receives it
    bytes_received: int = 0


_current_traffic: ContextVar[Traffic | None] = ContextVar("traffic", default=None)


@contextmanager
def measure_traffic() -> Iterator[Traffic]:
    """Count the messages of the fits that this thread makes inside the block."""
    traffic = Traffic()
    token = _current_traffic.set(traffic)
    try:
        yield traffic
    finally:
        _current_traffic.reset(token)


def record_round(task_count: int, bytes_sent: int, bytes_received: int) -> None:
    if (traffic := _current_traffic.get()) is not None:
        traffic.rounds += 1
        traffic.tasks += task_count
        traffic.bytes_sent += bytes_sent
        traffic.bytes_received += bytes_received
