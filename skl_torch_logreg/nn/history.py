"""The rows of `history_`, as plain values."""

from collections.abc import Sequence
from itertools import accumulate, count
from typing import Any

type Record = dict[str, Any]


def create_records(losses: Sequence[float], row_count: int) -> list[Record]:
    """The history of iterations that no `Training` has timed, and so without durations."""
    return [
        {
            "batches": [{"train_loss": loss, "train_batch_size": row_count}],
            "epoch": epoch,
            "train_batch_count": 1,
            "train_loss": loss,
            "train_loss_best": loss == best,
        }
        for epoch, loss, best in zip(count(1), losses, accumulate(losses, min))
    ]
