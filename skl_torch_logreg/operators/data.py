"""Local or distributed training data, accessed only through sums over its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..objective.centering import Centering
from ..objective.layout import Layout
from ..objective.losses import Loss
from .dense import EXTENDED_EPSILON_RATIO
from .design import MatrixStatistics
from .shard import Point, Shard
from .tensors import Summable

# Above the first fraction of the rows, copying a sample costs more time than it saves. The second
# bounds the sample's memory for large X.
_MAX_SAMPLE_FRACTION, _MAX_LARGE_SAMPLE_FRACTION = 0.6, 0.3
_MIN_LARGE_BYTES = 2**26


@dataclass(eq=False, kw_only=True)
class Data(ABC):
    """A set of shards, with the metadata that the solvers need."""

    layout: Layout
    loss_type: type[Loss]
    class_totals: Tensor  # on the device where the solvers keep the parameters
    total_weight: float
    statistics: MatrixStatistics
    dtype: torch.dtype  # of logits and residuals
    resolution: float  # the relative rounding error of the user's X
    allows_float32: bool  # float32 matmul has full precision, and X has no large offset
    center: Tensor | None  # the offsets subtracted from the columns
    rounding_scale: float = 1.0  # the rounding error of products with X, relative to float64's

    @abstractmethod
    def sum_shards(self, function: Callable[..., Summable], *args: Any) -> Summable:
        """The sum of `function(shard, *args)`."""

    @abstractmethod
    def map_shards(self, function: Callable[..., Shard], *args: Any) -> Self:
        """A copy with each shard replaced by `function(shard, *args)`."""

    def sum_blocks(self, function: Callable[..., Summable], *args: Any) -> Summable:
        """The sum of `function(block, *args)`."""
        return self.sum_shards(Shard.sum_blocks, function, *args)

    @property
    def problem_shape(self) -> tuple[int, ...]:
        """The length of the leading problem axis, or () without one."""
        return tuple(self.class_totals.shape[:-1])

    @property
    def centering(self) -> Centering:
        """The change of variables between the user's columns and those of the shards."""
        return Centering(self.layout, None if self.center is None else self.center[:, None])

    def with_dtype(self, dtype: torch.dtype) -> Self:
        return replace(self.map_shards(Shard.with_dtype, dtype), dtype=dtype)

    def with_extended_precision(self) -> Self:
        return replace(
            self.map_shards(Shard.with_extended_precision), rounding_scale=EXTENDED_EPSILON_RATIO
        )

    def with_columns(self, index: Tensor, excluded_params: Tensor | None) -> Self:
        fraction = len(index) / max(self.layout.feature_count, 1)
        return replace(
            self.map_shards(Shard.with_columns, index, excluded_params),
            layout=replace(self.layout, feature_count=len(index)),
            center=None if self.center is None else self.center[index],
        )._scale_statistics(1.0, fraction)

    def subsample(self, stride: int) -> Self:
        """Every `stride`-th row, with its sample weight unchanged."""
        if stride == 1:
            return self
        return self.map_shards(Shard.subsample, stride)._scale_statistics(1 / stride, 1.0)

    def sample_by_class(self, row_count: int) -> Self:
        fraction = row_count / self.statistics.row_count
        return self.map_shards(
            Shard.sample_by_class, fraction, self.class_totals
        )._scale_statistics(fraction, 1.0)

    def sample_by_curvature(self, point: Point, row_count: int) -> Self:
        """About `row_count` rows, or all rows if copying that many would be too costly."""
        fraction = row_count / self.statistics.row_count
        if fraction > (
            _MAX_SAMPLE_FRACTION
            if self.statistics.byte_count < _MIN_LARGE_BYTES
            else _MAX_LARGE_SAMPLE_FRACTION
        ):
            return self
        return self.map_shards(Shard.sample_by_curvature, point, fraction)._scale_statistics(
            fraction, 1.0
        )

    def _scale_statistics(self, row_fraction: float, column_fraction: float) -> Self:
        statistics, fraction = self.statistics, row_fraction * column_fraction
        statistics = replace(
            statistics,
            row_count=max(1, round(statistics.row_count * row_fraction)),
            stored_count=max(1, round(statistics.stored_count * fraction)),
            byte_count=max(1, round(statistics.byte_count * fraction)),
        )
        return replace(self, statistics=statistics)


@dataclass(eq=False, kw_only=True)
class LocalData(Data):
    """Training data held in this process."""

    shard: Shard

    def sum_shards(self, function: Callable[..., Summable], *args: Any) -> Summable:
        return function(self.shard, *args)

    def map_shards(self, function: Callable[..., Shard], *args: Any) -> Self:
        return replace(self, shard=function(self.shard, *args))

    def _scale_statistics(self, row_fraction: float, column_fraction: float) -> Self:
        return replace(self, statistics=self.shard.design.statistics)
