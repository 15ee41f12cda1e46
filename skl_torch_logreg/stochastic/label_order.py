"""Detection of a stream that is sorted by its labels, from which one pass cannot learn."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

from ..problem.dataset import LocalDataset

_MIN_LOG_PROBABILITY = -30.0


def update_label_counts(label_counts: NDArray[Any] | None, chunk: LocalDataset) -> NDArray[Any]:
    """Add `chunk` to `label_counts`, and warn if a class has been absent for implausibly long.

    For each class, `label_counts` has its row count, the row count since the last chunk that
    contained it, and the maximum of the latter.
    """
    counts = np.bincount(chunk.labels, minlength=len(chunk.classes))
    totals, absence_length, max_absence_length = (
        np.zeros((3, len(counts)), int) if label_counts is None else label_counts
    )
    totals, absence_length = totals + counts, (absence_length + len(chunk.labels)) * (counts == 0)
    max_absence_length = np.maximum(max_absence_length, absence_length)
    # In a shuffled stream, each row of the class would miss that interval independently.
    log_probabilities = totals * np.log1p(-max_absence_length / (totals.sum() + 1))
    if log_probabilities[index := log_probabilities.argmin()] < _MIN_LOG_PROBABILITY:
        warnings.warn(
            f"The stream looks sorted by label: class {chunk.classes.tolist()[index]!r} was absent "
            "from a long run of rows. partial_fit forgets a class that it no longer sees, so the "
            "model may be worse than a guess. Shuffle the rows before you cut them into chunks.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return np.stack((totals, absence_length, max_absence_length))
