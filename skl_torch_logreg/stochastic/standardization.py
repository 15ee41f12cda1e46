"""Coordinates in which one learning rate suits every feature."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..objective.centering import Centering
from ..objective.errors import OutOfRangeError
from ..objective.layout import Layout
from ..objective.penalty import Penalty
from ..operators.design import Design
from ..operators.shard import Block
from ..solvers.objective import Objective
from .stream import StreamState

TYPICAL_CURVATURE = 0.1  # of one row's loss


def compute_column_sums(objective: Objective, origin: Tensor) -> Tensor:
    """Weighted sums of the powers 0, 1, 2 and 4 of each column less its origin, shape (4, d)."""
    sums = objective.data.sum_blocks(_compute_block_sums, origin)
    if not sums[:3].isfinite().all():
        raise OutOfRangeError
    return sums


def _compute_block_sums(block: Block, origin: Tensor) -> Tensor:
    design = block.design.standardize(origin, torch.ones_like(origin), torch.float64)
    weights = block.loss.apply_sample_weight(origin.new_ones(design.shape[0], 1))
    first, second = design.compute_moments(weights)
    fourth = design.compute_abs_power(2, torch.float64).compute_moments(weights)[1]
    return torch.cat((weights.sum().expand_as(first), first, second, fourth), 1).T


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
        cls,
        objective: Objective,
        seen: StreamState,
        is_centered: bool,
        batch_size: int,
        is_stream: bool,
    ) -> "Standardization":
        layout, sums, total = objective.layout, seen.sums, seen.sums[0].clamp_min(1e-300)
        shift = sums[1] / total * is_centered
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
        return Centering(self.layout, self.mean[:, None] if self.layout.n_intercepts else None)

    def transform_penalty(self, raw: Penalty, multiplier: float, dtype: torch.dtype) -> Penalty:
        """The same penalty, times `multiplier`."""
        scale, multipliers = (
            self._expand_to_parameters(self.scale),
            self._expand_to_parameters(self.is_trainable) * multiplier,
        )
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
