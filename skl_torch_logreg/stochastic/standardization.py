"""Coordinates in which one learning rate suits every feature."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from ..objective.centering import Centering
from ..objective.errors import OutOfRangeError
from ..objective.layout import Layout
from ..objective.penalty import Penalty
from ..operators.design import Design
from ..operators.shard import Block, Shard
from ..operators.sparse import SparseDesign
from ..solvers.objective import Objective
from .column_statistics import Array, ColumnCorrector, iterate_terms, sum_sparse_terms
from .stream import StreamState

TYPICAL_CURVATURE = 0.1  # of one row's loss
_MEDIAN_ROW_COUNT = 100
_MAX_CORRECTED_ENTRIES = 2**21


def add_column_sums(
    state: StreamState, shard: Shard, is_centered: bool
) -> tuple[StreamState, ColumnCorrector]:
    """Return `state` with the rows of `shard` added, and the corrector that has their outliers."""
    design, loss, origin = shard.design, shard.loss, state.origin
    row_count, previous_sums = design.shape[0], state.sums.numpy(force=True)
    if not is_centered and origin.any():  # a callback has frozen the intercept
        origin, previous_sums = torch.zeros_like(origin), np.zeros_like(previous_sums)
    elif is_centered and not (previous_sums.any() or design.statistics.is_sparse):
        sample = design.select_rows(slice(None, None, row_count // _MEDIAN_ROW_COUNT | 1))
        origin = sample.to_dense(torch.float64).sort(0).values[(sample.shape[0] - 1) // 2].clone()
    sums = previous_sums + shard.sum_blocks(_compute_block_sums, origin).numpy(force=True)
    if not np.isfinite(sums[:3]).all():
        raise OutOfRangeError
    weights = np.ones(row_count) if loss.weights is None else loss.weights.numpy(force=True)
    corrector = ColumnCorrector(
        loss.labels.numpy(force=True),
        weights,
        loss.class_count,
        sums[0, 0],
        state.row_count + row_count,
        int(np.count_nonzero(sums[2])),
        is_centered,
        dict(state.outlier_totals),
    )
    all_columns, shifts = corrector.find_columns(sums[1:]), np.zeros(len(origin))
    for start in range(0, len(all_columns), count := max(_MAX_CORRECTED_ENTRIES // row_count, 1)):
        columns = all_columns[start : start + count]
        sums[1:, columns], shifts[columns] = corrector.correct_columns(
            columns, previous_sums[1:, columns], _select_deviations(design, origin, columns)
        )
    state = replace(
        state,
        origin=origin + origin.new_tensor(shifts),
        sums=origin.new_tensor(sums),
        row_count=corrector.total_row_count,
        outlier_totals=corrector.outlier_totals,
    )
    return state, corrector


def _subtract_origin(design: Design, origin: Tensor) -> Design:
    return design.standardize(origin, torch.ones_like(origin), torch.float64)


def _select_deviations(design: Design, origin: Tensor, columns: Array) -> csr_array:
    indices = torch.from_numpy(columns).to(origin.device)
    selected = _subtract_origin(design.select_columns(indices), origin[indices])
    if isinstance(selected, SparseDesign):
        return selected.matrix
    return csr_array(selected.to_dense(torch.float64).numpy(force=True))


def _compute_block_sums(block: Block, origin: Tensor) -> Tensor:
    """The total weight, then the sums of `column_statistics`: shape (7, d)."""
    design = _subtract_origin(block.design, origin)
    weights = block.loss.apply_sample_weight(origin.new_ones(design.shape[0], 1))[:, 0]
    if isinstance(design, SparseDesign):
        sums = [*origin.new_tensor(sum_sparse_terms(design.matrix, weights.numpy(force=True)))]
    else:
        sums = [weights @ term for term in iterate_terms(design.to_dense(torch.float64))]
    return torch.stack((weights.sum().expand_as(origin), *sums))


@dataclass
class Standardization:
    """Features are (x - mean) * scale. The optimum is invariant to this change of variables."""

    layout: Layout
    mean: Tensor
    scale: Tensor
    total_variance: float  # of the standardised features
    is_trainable: Tensor  # which features a step may change

    @classmethod
    def create(
        cls, objective: Objective, batch_size: int, is_stream: bool, seen: StreamState
    ) -> "Standardization":
        layout, sums, total = objective.layout, seen.sums, seen.sums[0].clamp_min(1e-300)
        is_centered = objective.has_free_intercepts and not objective.data.statistics.is_sparse
        shift = sums[1] / total if is_centered else torch.zeros_like(total)
        variance = (sums[2] / total - shift.square()).clamp_min_(0.0)
        # A rare column has a high variance in the mini-batches that contain it.
        minibatch_variance = (sums[3] / sums[2]).nan_to_num_(0.0, 0.0) / batch_size
        ridge = layout.split(objective.penalty.ridge)[0][:, 0] / total / TYPICAL_CURVATURE
        scale = variance.maximum(minibatch_variance).maximum(ridge).rsqrt_().nan_to_num_(0.0, 1.0)
        if seen.fitted_weight:
            # The first rows after a fit may underestimate a column's variance by any factor. Its
            # fitted coefficient shows its units, and limits the steps until more rows have come.
            fitted = layout.split(seen.anchor)[0].abs().amax(1)
            scale = torch.where(fitted > 0, scale.minimum(fitted * max(seen.row_count, 1)), scale)
        mean = seen.origin + shift
        # A column that has not varied yet has unknown units, so no step size is safe for it.
        is_trainable = (variance > (1e-14 * mean).square()) | (not is_stream)
        return cls(layout, mean, scale, variance.dot(scale.square()).item(), is_trainable)

    def transform_design(self, raw: Design, dtype: torch.dtype) -> Design:
        return raw.standardize(self.mean, self.scale * self.is_trainable, dtype)

    def to_original_params(self, params: Tensor) -> Tensor:
        return self._centering.to_original_params(params * self._expand_to_parameters(self.scale))

    def to_centered_params(self, params: Tensor) -> Tensor:
        return self._centering.to_centered_params(params.clone()).div_(
            self._expand_to_parameters(self.scale)
        )

    @property
    def _centering(self) -> Centering:
        return Centering(self.layout, self.mean[:, None] if self.layout.intercept_count else None)

    def transform_penalty(self, raw: Penalty, multiplier: float, dtype: torch.dtype) -> Penalty:
        """The same penalty, times `multiplier`."""
        scale = self._expand_to_parameters(self.scale)
        multipliers = self._expand_to_parameters(self.is_trainable) * multiplier
        penalty = replace(raw, ridge=(raw.ridge * scale * scale * multipliers).to(dtype))
        if raw.lasso is not None:
            penalty.lasso = (raw.lasso * scale * multipliers).to(dtype)
        if raw.bounds is not None:
            penalty.bounds = (raw.bounds[0] / scale).to(dtype), (raw.bounds[1] / scale).to(dtype)
        return penalty

    def _expand_to_parameters(self, per_feature: Tensor) -> Tensor:
        return self.layout.expand_to_parameters(pad(per_feature.double(), (0, 1), value=1.0))

    def shrink_steps(self, displacement: Tensor, previous: "Standardization") -> Tensor:
        """Scale back a change of the raw parameters that was made in the `previous` coordinates.

        If a column's variance was underestimated, its steps were too large. Normalised online
        learning rescales them in the same way.
        """
        fraction = (2 * self.scale / previous.scale).clamp_max_(1.0)
        return previous.to_original_params(
            previous.to_centered_params(displacement) * self._expand_to_parameters(fraction)
        )
