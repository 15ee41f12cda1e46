"""The column table of sparse descent, with its allocation, rollback and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from ..kernels import column_table
from ..kernels.column_table import COEF, PENALTY_FIELDS, SCALE, UPDATE_COUNT, compute_coefficients
from ..kernels.sparse_descent import SparseRows, request_kernels
from ..operators.sparse import center_columns
from .column_statistics import Array, OutlierTotals

_GROWTH_FACTOR = 8  # unused capacity is never written, so it takes no physical memory
_ANCHOR_UPDATE_COUNT = 30.0  # the number of updates that a fitted value counts as in the average


class Transaction(NamedTuple):
    state: "SparseState"
    X: csr_array  # less the origins
    rows: SparseRows  # of X
    slots: Array  # distinct and sorted, so the intercepts are first and the new columns last
    saved_records: Array  # of the slots that are not new


def create_sparse_rows(
    X: csr_array, entry_slots: Array, labels: Array, weights: Array | None, off_label_mass: Any
) -> SparseRows:
    """Convert to the dtypes and the writeable arrays of the kernels' signatures."""
    weights = np.ones(len(labels)) if weights is None else weights
    off_label_mass = np.empty((0, 0)) if off_label_mass is None else off_label_mass
    arrays = X.data, entry_slots, X.indptr, labels, weights, off_label_mass
    dtypes = np.float64, np.uint32, np.int64, np.int64, np.float64, np.float64
    return SparseRows._make(map(partial(np.require, requirements="CW"), arrays, dtypes))


@dataclass
class SparseState:
    """Updated in place, since a copy would cost as much as all the columns seen so far."""

    table: Array  # see `kernels.column_table`; valid up to `slot_count`
    columns: Array  # the column of each slot
    column_slots: Array  # one plus the slot of each column, or zero
    anchor: Array  # the initial coefficients, (n_features, n_outputs), or no rows for zeros
    intercept_slot_count: int
    slot_count: int
    clock: float = 0.0
    step_count: int = 0
    row_count: int = 0
    total_weight: float = 0.0
    fitted_weight: float = 0.0  # of the rows that `anchor` was fitted to
    total_variance: float = 0.0  # of the scaled columns
    penalty_value: float = 0.0  # with each column as of its last update
    penalties: Array | None = None  # the last argument of `set_penalties`
    # The nonzero origins by column. The table has the intercepts of the centred columns.
    origins: dict[int, float] = field(default_factory=dict)
    outlier_totals: OutlierTotals = field(default_factory=dict)

    def __post_init__(self) -> None:
        request_kernels()

    @classmethod
    def create(
        cls, feature_count: int, anchor: Array, intercept: Array, intercept_penalty: Array
    ) -> Self:
        """`intercept_penalty` has the `PENALTY_FIELDS`. `intercept` may be empty."""
        output_count = anchor.shape[1]
        intercepts = intercept.reshape(-1, output_count)
        count = len(intercepts)
        table = np.zeros((count, COEF + 2 * output_count))
        table[:, PENALTY_FIELDS] = intercept_penalty
        table[:, SCALE] = 1.0
        table[:, UPDATE_COUNT] = _ANCHOR_UPDATE_COUNT if len(anchor) else 0.0
        table[:, COEF:] = np.tile(intercepts, 2)
        column_slots = np.zeros(feature_count, np.uint32)
        state = cls(table, np.zeros(count, np.int64), column_slots, anchor, count, count)
        state.penalty_value = column_table.sum_penalties(table, np.arange(count, dtype=np.uint64))
        return state

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Copies the arrays, which may be read-only or shared with another estimator."""
        copies: dict[str, Any] = {k: np.array(v) if np.ndim(v) else v for k, v in values.items()}
        return cls(**copies)

    def to_dict(self) -> dict[str, Any]:
        """A copy as plain values, without the unused capacity."""
        count = self.slot_count
        return deepcopy(vars(self) | {"table": self.table[:count], "columns": self.columns[:count]})

    @property
    def output_count(self) -> int:
        return int(self.anchor.shape[1])

    def set_penalties(self, penalties: Array, intercept_penalty: Array) -> None:
        """Apply a change of the penalty to the records, also of columns that do not recur."""
        count, table = self.intercept_slot_count, self.table[: self.slot_count]
        table[:count, PENALTY_FIELDS] = intercept_penalty
        if not np.array_equal(penalties, self.penalties):  # type: ignore[arg-type]
            indices = self.columns[count : len(table)] if len(penalties) > 1 else 0
            table[count:, PENALTY_FIELDS] = penalties[indices]
            slots = np.arange(len(table), dtype=np.uint64)
            self.penalties, self.penalty_value = penalties, column_table.sum_penalties(table, slots)

    def shift_origins(self, shifts: dict[int, float]) -> None:
        """Add `shifts` to the origins of their columns, and leave the model unchanged."""
        origins = self.origins | {k: self.origins.get(k, 0.0) + v for k, v in shifts.items()}
        self.origins = {column: origin for column, origin in origins.items() if origin}
        slots = self.column_slots[[*shifts]] - 1
        logit_shifts = [*shifts.values()] @ self.table[slots, COEF:]
        self.table[: self.intercept_slot_count, COEF:] += logit_shifts

    def compute_origin_logits(self, is_averaged: bool) -> Any:
        """The centred intercepts less the model's intercepts."""
        if not self.origins:
            return 0.0
        coef = self.compute_coef(is_averaged, np.float64, np.array([*self.origins]))
        return [*self.origins.values()] @ coef

    @contextmanager
    def open_transaction(self, X: csr_array, *targets: Any) -> Iterator[Transaction]:
        """If the block raises, its changes to the attributes and to the records of X are undone.

        `targets` are the last arguments of `create_sparse_rows`.
        """
        X = center_columns(X, self.origins)
        attributes, old_count = dict(vars(self)), self.slot_count
        saved_slots, saved_records = np.empty(0, np.uint64), self.table[:0]
        try:
            is_used = np.zeros(old_count + len(X.indices), bool)
            is_used[: self.intercept_slot_count] = True
            indices = np.require(X.indices, requirements=["C", "W"])
            entry_slots, new_columns = column_table.assign_slots(
                indices, self.column_slots, old_count, is_used
            )
            self._append_records(new_columns)
            slots = np.flatnonzero(is_used[: self.slot_count]).view(np.uint64)
            old_slots = slots[: len(slots) - len(new_columns)]
            saved_records = self.table.take(old_slots.view(np.int64), 0)
            saved_slots = old_slots
            rows = create_sparse_rows(X, entry_slots, *targets)
            yield Transaction(self, X, rows, slots, saved_records)
        except BaseException:
            vars(self).update(attributes)
            self.table[saved_slots] = saved_records
            self.column_slots[self.column_slots > old_count] = 0
            raise

    def _append_records(self, new_columns: Array) -> None:
        start, stop = self.slot_count, self.slot_count + len(new_columns)
        if stop > len(self.table):
            max_count = len(self.column_slots) + self.intercept_slot_count
            capacity = min(_GROWTH_FACTOR * stop, max_count)
            table, columns = np.empty((capacity, self.table.shape[1])), np.empty(capacity, np.int64)
            table[:start], columns[:start] = self.table[:start], self.columns[:start]
            self.table, self.columns = table, columns
        self.table[start:stop] = 0.0
        self.columns[start:stop] = new_columns
        if len(self.anchor):
            initial_coef = self.anchor[new_columns]
            self.table[start:stop, COEF:] = np.tile(initial_coef, 2)
            self.table[start:stop, UPDATE_COUNT] = _ANCHOR_UPDATE_COUNT * initial_coef.any(1)
        self.slot_count = stop

    def compute_intercept(self, is_averaged: bool) -> Array:
        slots = np.arange(self.intercept_slot_count)
        centered = compute_coefficients(self.table, slots, self.clock, is_averaged)
        return np.ravel(centered - self.compute_origin_logits(is_averaged))

    def compute_coef(self, is_averaged: bool, dtype: Any, columns: Array | None = None) -> Array:
        """Shape (n_features, n_outputs), or a row for each of `columns`."""
        if columns is None:
            slots = np.arange(self.intercept_slot_count, self.slot_count)
            row_count, indices = len(self.column_slots), self.columns[slots]
        else:
            stored = self.column_slots[columns].astype(np.int64)
            row_count, indices = len(columns), np.flatnonzero(stored)
            slots = stored[indices] - 1
        coef = np.zeros((row_count, self.output_count), dtype)
        if len(self.anchor):
            coef[:] = self.anchor if columns is None else self.anchor[columns]
        coef[indices] = compute_coefficients(self.table, slots, self.clock, is_averaged)
        return coef
