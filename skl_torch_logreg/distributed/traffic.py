"""Counters for the messages between the client and the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Traffic:
    """Counts of requests and replies, excluding Dask's protocol overhead.

    Parameters
    ----------
    rounds : int
        The number of blocking request-reply cycles of the client.
    tasks : int
        The number of tasks in all the rounds.
    bytes_sent : int
        The size of the requests, each of which counts once for each task that receives it.
    bytes_received : int
        The size of the replies that reach the client.

    Examples
    --------
    >>> from skl_torch_logreg.distributed import Traffic
    >>> Traffic()
    Traffic(rounds=0, tasks=0, bytes_sent=0, bytes_received=0)
    """

    rounds: int = 0
    tasks: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


_current_traffic: ContextVar[Traffic | None] = ContextVar("traffic", default=None)


@contextmanager
def measure_traffic() -> Iterator[Traffic]:
    """Count the messages of the Dask fits that this thread makes inside a `with` block.

    Yields
    ------
    Traffic
        The counters, which each fit increases.

    Examples
    --------
    >>> import dask.array as da
    >>> from skl_torch_logreg import LogisticRegression
    >>> from skl_torch_logreg.distributed import measure_traffic
    >>> X = da.random.default_rng(0).normal(size=(1000, 2), chunks=(500, 2))
    >>> with measure_traffic() as traffic:
    ...     model = LogisticRegression().fit(X, X[:, 0] > 0)
    >>> traffic.rounds > 0
    True
    """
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
