"""Column statistics that neither an outlier nor an offset distorts, for dense and sparse descent.

A column's deviations are its values less its origin. Its statistics are the weighted sums of
`iterate_terms` over the rows. The first three set the step size, and exclude outliers. The last
three describe the logarithm of the nonzero deviations, on which an outlier has little effect.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from ..operators.sparse import center_columns

type Array = NDArray[Any]
# By column: the outliers' row count, and their weighted magnitudes by sign and label.
type OutlierTotals = dict[int, tuple[int, Array]]

_MIN_NONZERO_COUNT = 8  # of a column, below which it has neither outliers nor an offset
_MIN_MARGIN = 4.0
_MAX_VISIT_MAGNITUDE = 5.0  # of weight times deviation, relative to the other large deviations
_MIN_CONFLICT_COUNT = 6  # fewer outliers never set a column's scale
_ROWS_PER_VISIT = 16  # limits the visits of one row to this fraction of an epoch


def iterate_terms(deviations: Tensor) -> Iterator[Tensor]:
    """The powers 1, 2 and 4, and where `deviations` is nonzero, the powers 0 to 2 of its log2."""
    yield deviations
    yield (term := deviations.square())
    yield term.square_()
    yield (term := deviations.sign().abs_())
    yield term.neg_().add_(1.0).add_(deviations.abs()).log2_()
    yield term.square_()


def sum_sparse_terms(X: csr_array, weights: Array) -> Array:
    """The statistics of the float64 deviations `X`, of shape (6, d)."""
    entry_weights = weights.repeat(np.diff(X.indptr))
    terms = iterate_terms(torch.from_numpy(X.data))
    return np.array([np.bincount(X.indices, entry_weights * t.numpy(), X.shape[1]) for t in terms])


def _has_outlier(sums: Array, limit: Any) -> Any:
    return sums[2] > sums[1] * limit**2


@dataclass
class ColumnCorrector:
    """Corrects the statistics to which a chunk has been added, and records its outlier rows."""

    labels: Array
    weights: Array
    class_count: int
    total_weight: float  # of this chunk and the previous ones
    total_row_count: int
    column_count: int  # that the rows use
    has_free_intercept: bool
    outlier_totals: OutlierTotals  # updated in place

    def __post_init__(self) -> None:
        self._visit_counts = np.ones(len(self.labels))
        # An outlier is over 2 ** margin times the geometric mean deviation, and an offset is over
        # margin / 2 standard deviations. Among many columns, as in text, mild cases are common.
        self.margin = max(_MIN_MARGIN, np.log2(self.column_count + 1) / 2)

    @property
    def min_nonzero_weight(self) -> float:
        return _MIN_NONZERO_COUNT * self.total_weight / self.total_row_count

    @np.errstate(all="ignore")
    def find_columns(self, sums: Array) -> Array:
        """The indices of the columns that need `correct_columns`. `sums` has shape (6, d)."""
        is_distorted = _has_outlier(sums, self._compute_limits(sums)) | self._has_offset(sums)
        return np.flatnonzero(is_distorted & (sums[3] >= self.min_nonzero_weight))

    def _compute_limits(self, sums: Array) -> Any:
        """The deviations above which a value is an outlier, as at most a tenth of them can be."""
        mean, mean_square = sums[4:] / sums[3]
        return np.exp2(mean + np.fmax(3 * np.sqrt(mean_square - mean**2), self.margin))

    def _has_offset(self, sums: Array) -> Any:
        squared_mean = (sums[0] / self.total_weight) ** 2
        variance = sums[1] / self.total_weight - squared_mean
        is_large = squared_mean > (self.margin / 2) ** 2 * variance
        return is_large & self.has_free_intercept

    @np.errstate(all="ignore")
    def correct_columns(
        self, columns: Array, previous_sums: Array, X: csr_array
    ) -> tuple[Array, Array]:
        """Return the statistics with the deviations `X` of `columns`, and their origins' shifts."""
        sums, inlier_sums, limits = self._add_deviations(previous_sums, X)
        shifts = np.zeros(len(columns))
        if (has_offset := self._has_offset(inlier_sums)).any():
            values = X[:, has_offset].toarray()[self.weights > 0]
            shifts[has_offset] = np.quantile(values, 0.5, axis=0, method="lower")
            X = center_columns(X, {index: shift for index, shift in enumerate(shifts) if shift})
            previous_sums = np.where(shifts, 0.0, previous_sums)
            sums, inlier_sums, limits = self._add_deviations(previous_sums, X)
            for column in columns[shifts != 0]:
                self.outlier_totals.pop(column, None)
        entries = np.flatnonzero(abs(X.data) > limits[X.indices])
        rows = X.indptr.searchsorted(entries, "right") - 1
        entries, rows = entries[self.weights[rows] > 0], rows[self.weights[rows] > 0]
        indices, outliers = X.indices[entries], X.data[entries]
        inlier_magnitude = sums[3] * np.exp2(sums[4] / sums[3])  # approximates their gradient
        is_kept = self._update_conflicts(columns, rows, indices, outliers) > inlier_magnitude
        limits = np.fmin(limits, _MAX_VISIT_MAGNITUDE * np.sqrt(inlier_sums[2] / inlier_sums[1]))
        limits[is_kept] = np.inf
        np.maximum.at(self._visit_counts, rows, np.ceil(abs(outliers) / limits[indices]))
        return np.where(is_kept, sums, inlier_sums), shifts

    def _add_deviations(self, previous_sums: Array, X: csr_array) -> tuple[Array, Array, Array]:
        """Return the statistics with and without the outliers, and the outlier limits.

        An outlier among a column's first values is found only later, and discards its sums.
        """
        sums = previous_sums + sum_sparse_terms(X, self.weights)
        limits, inliers, inlier_sums = self._compute_limits(sums), X.copy(), sums.copy()
        inliers.data[abs(X.data) > limits[X.indices]] = 0.0
        inlier_sums[:3] = np.where(_has_outlier(previous_sums, limits), 0.0, previous_sums[:3])
        inlier_sums[:3] += sum_sparse_terms(inliers, self.weights)[:3]
        return sums, inlier_sums, limits

    def _update_conflicts(
        self, columns: Array, rows: Array, indices: Array, outliers: Array
    ) -> Array:
        """For each column, the total magnitude of the outliers that any coefficient misclassifies.

        If it is large, as with a code for missing values, the optimum has the outliers' scale.
        """
        counts = np.bincount(indices, minlength=len(columns))
        totals = np.zeros((len(columns), 2, self.class_count))
        cells = indices, (outliers > 0).astype(int), self.labels[rows]
        np.add.at(totals, cells, self.weights[rows] * abs(outliers))
        for index, column in enumerate(columns.tolist()):
            previous_count, previous_totals = self.outlier_totals.get(column, (0, 0.0))
            counts[index] += previous_count
            totals[index] += previous_totals
            self.outlier_totals[column] = int(counts[index]), totals[index].copy()
        # The outliers of each sign can have one label, which differs from that of the other sign.
        maxima, labels = totals.max(2), totals.argmax(2)
        consistent = np.where(labels[:, 0] == labels[:, 1], maxima.max(1), maxima.sum(1))
        return np.where(counts >= _MIN_CONFLICT_COUNT, totals.sum((1, 2)) - consistent, 0.0)

    def compute_visits(self, batch_size: int) -> tuple[Array, Array | None]:
        """The row indices of an epoch, and each row's weight multiplier, or None for all ones.

        A row with an outlier is visited k times with 1 / k of its weight, which bounds each step
        and leaves the objective unchanged. If k has to be limited, the row's gradient still
        outweighs that of all the other rows wherever the row is misclassified.
        """
        row_count, counts = len(self.labels), self._visit_counts
        indices, outlier_count = np.arange(row_count), int((counts > 1).sum())
        if not outlier_count:
            return indices, None
        max_count = 1 + row_count // max(2 * outlier_count, _ROWS_PER_VISIT)
        limited_counts = np.minimum(counts, max_count).astype(int)
        if batch_size >= row_count:
            return indices, limited_counts / counts
        return indices.repeat(limited_counts), limited_counts.mean() / counts
