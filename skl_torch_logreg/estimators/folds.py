"""Cross-validation folds, which hold out whole rows or the units of frequency weights."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import PredefinedSplit, check_cv
from sklearn.utils import _safe_indexing  # public, despite its name

from ..lazy_imports import to_host
from ..operators.logits import compute_logits
from ..operators.placement import Matrix
from ..problem.devices import CPU
from ..problem.memory import require_memory

_BYTES_PER_UNIT = 80  # in a splitter's index arrays


class Fold(NamedTuple):
    """The multipliers apply to the rows' weights."""

    train_multipliers: NDArray[Any]  # for every row
    test_indices: NDArray[Any]
    test_multipliers: NDArray[Any] | None = None  # None if the test rows are held out whole


def select_row_params(params: dict[str, Any], row_count: int, indices: Any) -> dict[str, Any]:
    """Index the routed metadata that has an entry for each row."""
    return {
        name: _safe_indexing(value, indices) if np.shape(value)[:1] == (row_count,) else value
        for name, value in params.items()
    }


def create_row_folds(splits: Iterable[Any], row_count: int) -> list[Fold]:
    indices = np.arange(row_count)
    return [
        Fold(np.bincount(indices[train], minlength=row_count), indices[test])
        for train, test in splits
    ]


def create_unit_folds(
    cv: Any, y: Any, weights: Any, random_state: Any, split_params: dict[str, Any]
) -> list[Fold]:
    """Split the observations that the weights count, as if each row were repeated.

    A table is sorted by its cells, so a number of folds shuffles them.
    """
    if has_fixed_splits(cv):
        raise ValueError(
            "weight_type='frequency' splits the observations within each row, but cv lists whole "
            "rows. Pass a number of folds or a splitter, or use weight_type='sampling'."
        )
    counts, row_count = read_counts(weights), len(weights)
    subject = f"Splitting {counts.sum():,} observations"
    require_memory(_BYTES_PER_UNIT * int(counts.sum()), CPU, subject, "Use cv='approximate_loo'.")
    rows = np.arange(row_count).repeat(counts)
    y = _safe_indexing(y, rows)
    seed = 0 if random_state is None else random_state
    shuffling = {"shuffle": True, "random_state": seed} if isinstance(cv, Integral) else {}
    splitter = check_cv(cv, y, classifier=True, **shuffling)
    folds = []
    for split in splitter.split(rows, y, **select_row_params(split_params, row_count, rows)):
        train, test = (
            np.bincount(rows[units], minlength=row_count) / counts.clip(1) for units in split
        )
        folds.append(Fold(train, np.flatnonzero(test), test[test > 0]))
    return folds


def has_fixed_splits(cv: Any) -> bool:
    is_splitter = isinstance(cv, Integral | str) or hasattr(cv, "split")
    return isinstance(cv, PredefinedSplit) or not is_splitter


def read_counts(weights: Any) -> NDArray[Any]:
    counts: NDArray[Any] = weights.round()
    if not np.allclose(weights, counts, 1e-6, 0):
        raise ValueError(
            "weight_type='frequency' needs whole numbers of observations in each class, but a row "
            f"has {weights[abs(weights - counts).argmax()]:g}. Use weight_type='sampling'."
        )
    return counts.astype(np.int64)


def reject_frequency_table(X: Matrix, labels: NDArray[Any], weights: NDArray[Any]) -> None:
    """Raise if most of the weight is in cells of X that have equally many rows for each label.

    Holding out such a row leaves its cell with the opposite label alone.
    """
    if weights.max() <= 1 or (weights % 1).any():
        return
    projection = np.random.default_rng(0).normal(size=(1, X.shape[1]))
    hashes = compute_logits(X, projection, CPU)[:, 0].float()  # equal rows can differ in rounding
    cells = np.unique(to_host(hashes), return_inverse=True)[1]
    keys = np.unique(cells * (labels.max() + 1.0) + labels, return_inverse=True)[1]
    row_counts = np.bincount(keys)[keys]  # of the row's cell and label
    label_counts = np.bincount(cells, 1 / row_counts).round()[cells]
    is_tabulated = (label_counts > 1) & (row_counts * label_counts == np.bincount(cells)[cells])
    if weights[is_tabulated].sum() > weights.sum() / 2:
        raise ValueError(
            "X, y and sample_weight look like a frequency table, whose cells cannot be held out "
            "whole. Pass weight_type='frequency' if a weight of k means k observations, or "
            "weight_type='sampling' if each row is one observation."
        )
