"""`partial_fit` on sparse chunks, at a cost that is independent of the number of columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..objective.family import Family
from ..objective.layout import Layout
from ..objective.losses import OrdinalLoss
from ..problem.dataset import LocalDataset
from ..problem.devices import CPU
from ..problem.memory import require_memory
from ..problem.penalties import compute_column_penalties
from ..problem.spec import ModelSpecification
from ..problem.targets import compute_class_weights, require_positive_weight
from .column_statistics import Array
from .schedule import compute_stream_decay
from .settings import MinibatchSettings
from .sparse_descent import SparseDescent
from .sparse_state import SparseState

# Rows of a wide chunk share few columns, so larger mini-batches are faster and no less accurate.
_COLUMNS_PER_BATCH_ROW = 100
_MAX_WIDE_BATCH_SIZE = 128


@dataclass(frozen=True)
class ExportOptions:
    """How a `SparseState` converts to a model."""

    is_averaged: bool
    dtype: str
    bounds: tuple[Array, Array] | None

    def compute_coef(self, state: SparseState, columns: Array | None = None) -> Array:
        """Shape (n_outputs, n_features), or only `columns`."""
        coef = state.compute_coef(self.is_averaged, self.dtype, columns).T
        if self.bounds is not None:  # for the columns that no chunk has had
            lower, upper = (side if columns is None else side[columns] for side in self.bounds)
            np.clip(coef, lower, upper, out=coef)
        return coef

    def compute_intercept(self, state: SparseState) -> Array:
        if not state.intercept_slot_count:
            return np.zeros(state.output_count, self.dtype)
        return state.compute_intercept(self.is_averaged).astype(self.dtype)


class SparseChunk:
    def __init__(self, dataset: LocalDataset, spec: ModelSpecification) -> None:
        totals = dataset.compute_class_totals()
        require_positive_weight(totals)
        class_weights = compute_class_weights(spec.class_weight, dataset.classes, totals)
        self._class_totals = totals * class_weights
        require_positive_weight(self._class_totals)
        self._dataset, self._spec = dataset.apply_class_weights(class_weights), spec

    def create_state(self, start: tuple[Array, Array] | None, fitted_row_count: int) -> SparseState:
        """Start from zero, or from a model `start` that was fitted to `fitted_row_count` rows."""
        spec, (row_count, feature_count) = self._spec, self._dataset.shape
        class_count = len(self._class_totals)
        mean_weight = float(self._class_totals.sum()) / row_count
        output_count = Family.select(class_count, spec.ranks is not None).output_count
        subject = f"A model with {class_count:,} classes and {feature_count:,} features"
        require_memory(
            24 * output_count * feature_count, CPU, subject, "Use fewer classes or features."
        )
        anchor, intercept = np.empty((0, output_count)), np.zeros(output_count)
        if start is not None:
            anchor, intercept = np.array(start[0].T, np.float64, order="C"), start[1]
        elif spec.ranks is not None:
            totals = self._class_totals[spec.ranks.argsort()] + mean_weight
            intercept = OrdinalLoss.compute_null_intercepts(torch.from_numpy(totals)).numpy()
        intercept = intercept if spec.fit_intercept else intercept[:0]
        state = SparseState.create(feature_count, anchor, intercept, self._compute_penalties()[-1])
        state.fitted_weight = fitted_row_count * mean_weight
        return state

    def _compute_penalties(self) -> Array:
        """Ridge, lasso and bounds: one row for all columns or for each, then any intercept's."""
        spec = self._spec
        is_uniform = spec.penalty_factor is None and spec.bounds is None
        count = 1 if is_uniform else self._dataset.shape[1]
        penalties = np.empty((count + spec.fit_intercept, 4))
        penalties[:, :2] = spec.alpha * compute_column_penalties(spec, Layout(count, 1, 0)).T
        penalties[:, 2:] = -np.inf, np.inf
        if spec.bounds is not None:
            penalties[:count, 2], penalties[:count, 3] = spec.bounds
        return penalties

    @contextmanager
    def train(
        self, state: SparseState, settings: MinibatchSettings, schedule_step: int
    ) -> Iterator[list[tuple[int, float]]]:
        """Train one epoch and yield each mini-batch's size and loss. An exception undoes it."""
        dataset, ranks, lr = self._dataset, self._spec.ranks, settings.explicit_lr
        labels = dataset.labels if ranks is None else ranks[dataset.labels]
        penalties = self._compute_penalties()
        intercept_penalty = penalties[-1]
        penalties = penalties[:-1] if self._spec.fit_intercept else penalties
        seed = settings.random_state  # `draw_seed` initialises a RandomState, which is slow
        seed = seed if isinstance(seed, int) else settings.draw_seed()
        options = settings.create_options(len(labels), 0, seed)
        targets = labels, dataset.weights, dataset.off_label_mass
        with state.open_transaction(dataset.X, *targets) as transaction:
            if settings.batch_size == "auto":
                size = min(len(transaction.slots) // _COLUMNS_PER_BATCH_ROW, _MAX_WIDE_BATCH_SIZE)
                options = options._replace(batch_size=max(options.batch_size, size))
            descent = SparseDescent(transaction, penalties, options, self._spec.has_free_intercept)
            steps = schedule_step + np.arange(descent.minibatch_count)
            if lr is None:
                rates = descent.suggest_lr() * compute_stream_decay(steps)
            else:
                rates = np.full(len(steps), lr)
            results = descent.run_steps(descent.shuffle_rows(seed), rates, schedule_step + 1)
            descent.update_penalty_value(rates[0])
            yield results
        state.set_penalties(penalties, intercept_penalty)  # which a rollback could not undo
