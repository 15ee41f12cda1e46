"""Column statistics that neither an outlier nor an offset distorts, for dense and sparse descent.

A column's deviations are its values less its origin. Its statistics are the weighted sums of
`iterate_terms` over the rows. The first three set the step size, and exclude outliers. The last
three describe the logarithm of the nonzero deviations, on which an outlier has little effect.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

type Array = NDArray[Any]
# By column: the outliers' row count, and their weighted magnitudes by sign and label.
type OutlierTotals = dict[int, tuple[int, Array]]

_MIN_NONZERO_COUNT = 8  # of a column, below which it has neither outliers nor an offset
_MIN_OFFSET_FRACTION = 0.8  # squared mean over mean square: an offset of two standard deviations
_MIN_LOG_MARGIN = 4.0  # an outlier is at least 2 ** 4 times the geometric mean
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


def _sum_terms(deviations: Array, weights: Array) -> Array:
    return np.array([weights @ term.numpy() for term in iterate_terms(torch.tensor(deviations))])


def _compute_limit(sums: Array) -> Any:
    """The deviation above which a value is an outlier. At most a tenth of the weight exceeds it."""
    mean, mean_square = sums[4:] / sums[3]
    return np.exp2(mean + np.fmax(3 * np.sqrt(mean_square - mean**2), _MIN_LOG_MARGIN))


def _has_outlier(sums: Array, limit: Any) -> Any:
    return sums[2] > sums[1] * limit**2


def iterate_sparse_columns(X: csr_array, columns: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the row indices and the values of each of `columns`."""
    selected = X[:, columns].tocsc()
    for start, stop in zip(selected.indptr, selected.indptr[1:], strict=False):
        yield selected.indices[start:stop], selected.data[start:stop].astype(float)


@dataclass
class ColumnCorrector:
    """Corrects the statistics to which a chunk has been added, and records its outlier rows."""

    labels: Array
    weights: Array
    class_count: int
    total_weight: float  # of this chunk and the previous ones
    total_row_count: int
    has_free_intercept: bool
    outlier_totals: OutlierTotals  # updated in place
    _visit_counts: Array = field(init=False)

    def __post_init__(self) -> None:
        self._visit_counts = np.ones(len(self.labels))

    @property
    def min_nonzero_weight(self) -> float:
        return _MIN_NONZERO_COUNT * self.total_weight / self.total_row_count

    @np.errstate(all="ignore")
    def find_columns(self, sums: Array) -> Array:
        """The indices of the columns that need `correct_column`. `sums` has shape (6, d)."""
        is_distorted = _has_outlier(sums, _compute_limit(sums)) | self._has_offset(sums)
        return np.flatnonzero(is_distorted & (sums[3] >= self.min_nonzero_weight))

    def _has_offset(self, sums: Array) -> Any:
        is_large = sums[0] ** 2 > _MIN_OFFSET_FRACTION * self.total_weight * sums[1]
        return is_large & self.has_free_intercept

    @np.errstate(all="ignore")
    def correct_column(
        self, column: int, previous_sums: Array, rows: Array, deviations: Array
    ) -> tuple[Array, float]:
        """Return the statistics with this chunk's `deviations`, and the change of the origin."""
        sums, limit = self._add_inliers(previous_sums, rows, deviations)
        shift = 0.0
        if self._has_offset(sums):
            all_deviations = np.bincount(rows, deviations, len(self.labels))
            shift = float(np.quantile(all_deviations[self.weights > 0], 0.5, method="lower"))
        if shift:
            previous_sums = np.zeros_like(sums)
            rows, deviations = np.arange(len(self.labels)), all_deviations - shift
            sums, limit = self._add_inliers(previous_sums, rows, deviations)
            self.outlier_totals.pop(column, None)
        is_outlier = (abs(deviations) > limit) & (self.weights[rows] > 0)
        outlier_rows, outliers = rows[is_outlier], deviations[is_outlier]
        conflict = self._update_conflict(column, outlier_rows, outliers)
        if conflict > sums[3] * np.exp2(sums[4] / sums[3]):  # a bound on the inliers' gradient
            return previous_sums + _sum_terms(deviations, self.weights[rows]), shift
        limit = np.fmin(limit, _MAX_VISIT_MAGNITUDE * np.sqrt(sums[2] / sums[1]))
        np.maximum.at(self._visit_counts, outlier_rows, np.ceil(abs(outliers) / limit))
        return sums, shift

    def _add_inliers(
        self, previous_sums: Array, rows: Array, deviations: Array
    ) -> tuple[Array, float]:
        """Return the statistics and the limit. Previous sums that exceed it are discarded."""
        weights = self.weights[rows]
        sums = previous_sums + _sum_terms(deviations, weights)
        limit = _compute_limit(sums)
        is_inlier = ~(abs(deviations) > limit)
        sums[:3] = _sum_terms(deviations[is_inlier], weights[is_inlier])[:3]
        if not _has_outlier(previous_sums, limit):
            sums[:3] += previous_sums[:3]
        return sums, limit

    def _update_conflict(self, column: int, rows: Array, outliers: Array) -> float:
        """The total magnitude of the outliers that any nonzero coefficient misclassifies.

        If it is large, as with a code for missing values, the optimum has the outliers' scale.
        """
        count, totals = self.outlier_totals.get(column, (0, np.zeros((2, self.class_count))))
        count, totals = count + len(rows), totals.copy()
        indices = (outliers > 0).astype(int), self.labels[rows]
        np.add.at(totals, indices, self.weights[rows] * abs(outliers))
        self.outlier_totals[column] = count, totals
        # The outliers of each sign can have one label, which differs from that of the other sign.
        max_consistent = max(
            first.max() + np.delete(second, first.argmax()).max()
            for first, second in (totals, totals[::-1])
        )
        return float(totals.sum() - max_consistent) if count >= _MIN_CONFLICT_COUNT else 0.0

    def compute_visits(self, batch_size: int) -> tuple[Array, Array | None]:
        """The row indices of an epoch, and each row's weight multiplier, or None for all ones.

        A row with an outlier is visited k times with 1 / k of its weight, which bounds each step
        and leaves the objective unchanged. If k has to be limited, the row's gradient still
        outweighs that of all the other rows wherever the row is misclassified.
        """
        row_count, counts = len(self.labels), self._visit_counts
        indices, outlier_count = np.arange(row_count), np.count_nonzero(counts > 1)
        if not outlier_count:
            return indices, None
        max_count = 1 + row_count // max(2 * outlier_count, _ROWS_PER_VISIT)
        limited_counts = np.minimum(counts, max_count).astype(int)
        if batch_size >= row_count:
            return indices, limited_counts / counts
        return indices.repeat(limited_counts), limited_counts.mean() / counts
