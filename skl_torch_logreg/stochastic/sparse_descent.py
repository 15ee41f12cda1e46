"""Mini-batch descent on one sparse chunk or training set, in the compiled kernel."""

import math

import numpy as np
from scipy.sparse import csr_array

from ..kernels import column_table
from ..kernels.column_table import SQUARE_SUM, SUM_FIELDS
from ..kernels.sparse_descent import StepOptions, run_minibatches
from ..objective.errors import OutOfRangeError
from ..operators.sparse import center_columns
from .column_statistics import Array, ColumnCorrector
from .options import DescentOptions
from .schedule import compute_adam_lr, require_finite_objective
from .sparse_state import Transaction, create_sparse_rows
from .standardization import TYPICAL_CURVATURE

# Limits the adaptive step of a rare column, whose second moment is near zero.
_DAMPING = 5e-3


class SparseDescent:
    """Minimises the objective per unit of weight. Each step updates only its rows' columns."""

    def __init__(
        self, transaction: Transaction, penalties: Array, options: DescentOptions, is_centered: bool
    ) -> None:
        """Add the rows to the column statistics. If `is_centered`, intercepts absorb offsets."""
        state = self.state = transaction.state
        rows = self._rows = transaction.rows
        self.options = options
        self._slots = transaction.slots
        self._chunk_size = len(rows.labels)
        self.batch_size = min(options.batch_size, self._chunk_size)
        weight = float(rows.weights.sum())
        self._mean_weight = weight / self._chunk_size
        state.row_count += self._chunk_size
        state.total_weight += weight
        penalty_value = column_table.sum_penalties(state.table, self._slots)
        self._other_penalty = state.penalty_value - penalty_value
        corrector = self._add_column_sums(transaction, is_centered)
        self._row_indices, multipliers = corrector.compute_visits(options.batch_size)
        self.minibatch_count = -(-len(self._row_indices) // self.batch_size)
        if multipliers is not None:
            self._rows = self._rows._replace(weights=rows.weights * multipliers)
        self._update_scales(penalties, options.batch_size)
        max_entry_count = self.batch_size * int(np.diff(self._rows.indptr).max())
        capacity = min(max_entry_count, len(self._slots)) + state.intercept_slot_count + 2
        self._workspace = (
            np.zeros((capacity, 2 * state.output_count)),
            np.zeros(state.slot_count, np.uint32),
            np.zeros(capacity, np.uint32),
        )

    def _add_column_sums(self, transaction: Transaction, is_centered: bool) -> ColumnCorrector:
        state, rows, slots, table = self.state, self._rows, self._slots, self.state.table
        column_table.add_column_moments(
            table, rows.values, rows.entry_slots, rows.indptr, rows.weights
        )
        state.outlier_totals = dict(state.outlier_totals)  # a rollback restores the original
        corrector = ColumnCorrector(
            rows.labels,
            rows.weights,
            max(state.output_count, state.intercept_slot_count + 1, 2),
            state.total_weight,
            state.row_count,
            state.slot_count,
            is_centered,
            state.outlier_totals,
        )
        thresholds = corrector.min_nonzero_weight, state.total_weight, corrector.margin
        slots = column_table.select_irregular_slots(table, slots, *thresholds)
        if not np.isfinite(table[slots, SQUARE_SUM]).all():
            raise OutOfRangeError
        if len(slots) and len(indices := corrector.find_columns(table[slots, SUM_FIELDS].T)):
            self._correct_columns(corrector, transaction, slots[indices])
        return corrector

    def _correct_columns(
        self, corrector: ColumnCorrector, transaction: Transaction, slots: Array
    ) -> None:
        state, rows, saved, X = self.state, self._rows, transaction.saved_records, transaction.X
        shape, columns = (self._chunk_size, state.slot_count), state.columns[slots]
        by_slot = csr_array((rows.values, rows.entry_slots.view(np.int32), X.indptr), shape)
        indices = self._slots.searchsorted(slots)
        previous_sums, is_old = np.zeros((len(slots), SUM_FIELDS.stop)), indices < len(saved)
        previous_sums[is_old] = saved[indices[is_old], SUM_FIELDS]
        sums, shifts = corrector.correct_columns(columns, previous_sums.T, by_slot[:, slots])
        state.table[slots, SUM_FIELDS] = sums.T
        if shifts.any():
            shifts_by_column = dict(zip(columns.tolist(), shifts.tolist(), strict=True))
            state.shift_origins(shifts_by_column)
            X = center_columns(X, shifts_by_column)
            self._rows = create_sparse_rows(X, state.column_slots[X.indices] - 1, *rows[3:])

    def _update_scales(self, penalties: Array, batch_size: int) -> None:
        state = self.state
        anchor_multiplier = float(state.row_count) if state.fitted_weight else 0.0
        constants = state.total_weight, float(batch_size), TYPICAL_CURVATURE, anchor_multiplier
        feature_slots = self._slots[state.intercept_slot_count :]
        variance = column_table.update_scales(
            state.table, feature_slots, state.columns, penalties, state.anchor, constants
        )
        if not math.isfinite(variance):
            raise OutOfRangeError
        # A small chunk lacks most columns, so the total is a slowly decaying maximum.
        decay = 1 - self._chunk_size / state.row_count
        state.total_variance = max(variance, decay * state.total_variance)

    def suggest_lr(self) -> float:
        return compute_adam_lr(self.state.total_variance)

    def shuffle_rows(self, seed: int) -> Array:
        """The order depends on the step count, so that a resumed run reproduces it."""
        return np.random.default_rng([seed, self.state.step_count]).permutation(self._row_indices)

    def run_steps(
        self, order: Array, learning_rates: Array, max_update_count: int = 0
    ) -> list[tuple[int, float]]:
        """Return each mini-batch's size and its mean objective per row before the step."""
        state, size = self.state, self.batch_size
        total_weight = state.total_weight + state.fitted_weight
        options = StepOptions(
            size,
            state.intercept_slot_count,
            1 / (self._mean_weight * size),
            total_weight,
            _DAMPING / size if self.options.is_adaptive else 0.0,
            state.step_count,
            float(max_update_count),
        )
        losses, state.clock = run_minibatches(
            state.table, self._rows, order, learning_rates, options, state.clock, self._workspace
        )
        state.step_count += len(losses)
        sizes = np.minimum(size, len(order) - size * np.arange(len(losses)))
        means = losses / (sizes * self._mean_weight) + state.penalty_value / total_weight
        require_finite_objective(bool(np.isfinite(means).all()), learning_rates[0])
        return list(zip(sizes.tolist(), means.tolist(), strict=True))

    def update_penalty_value(self, lr: float) -> None:
        value = self._other_penalty + column_table.sum_penalties(self.state.table, self._slots)
        require_finite_objective(math.isfinite(value), lr)
        self.state.penalty_value = value
