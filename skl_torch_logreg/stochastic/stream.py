"""The state of dense mini-batch descent between the chunks of a stream."""

from dataclasses import dataclass, field

from torch import Tensor

from .column_statistics import OutlierTotals


@dataclass
class StreamState:
    """It holds sums over the rows seen so far, but none of the rows."""

    anchor: Tensor  # the raw parameters at the start of the stream: zeros, or an earlier fit's
    origin: Tensor  # near the columns' medians, so that the sums do not cancel
    sums: Tensor  # see `compute_column_sums`
    moments: Tensor  # of the update rule
    step_count: int = 0
    row_count: int = 0  # the number of rows in `sums`
    fitted_weight: float = 0.0  # of the rows of an earlier `fit`, which `sums` leaves out
    outlier_totals: OutlierTotals = field(default_factory=dict)

    @classmethod
    def create(cls, params: Tensor, feature_count: int) -> "StreamState":
        shapes = (feature_count,), (7, feature_count), (2, len(params))
        origin, sums, moments = map(params.new_zeros, shapes)
        return cls(params, origin, sums, moments)
