"""A validated `Dataset` on a cluster, and its conversion to the solvers' `Data`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..operators.design import MatrixStatistics
from ..problem.dataset import ShardFactory
from ..problem.features import is_dask
from ..problem.targets import factorize, read_weights
from .blocks import create_placeholder_row, persist, to_column, to_dask_matrix
from .chunks import ChunkSummary, NumericSettings, ShardBuilder
from .data import ClusterData
from .schedulers import Scheduler, get_scheduler
from .worker import ChunkGroup

_ROUND_LATENCY_NS = 5e6


@dataclass
class ClusterDataset:
    X: Any
    y: Any
    classes: NDArray[Any]
    shape: tuple[int, int]
    scheduler: Scheduler
    groups: list[Any]
    summaries: dict[tuple[int, int], ChunkSummary]  # by (group index, chunk index)
    columns: NDArray[Any] | None = None  # indices of the kept columns, or None for all

    @property
    def is_float32(self) -> bool:
        return all(summary.is_float32 for summary in self.summaries.values())

    def compute_class_totals(self) -> NDArray[Any]:
        return sum(
            map(self._align_class_totals, self.summaries.values()), np.zeros(len(self.classes))
        )

    def compute_column_magnitudes(self) -> NDArray[Any]:
        return np.max(self.scheduler.call(ChunkGroup.compute_column_magnitudes, self.groups), 0)

    def drop_empty_columns(self, output_count: int) -> tuple["ClusterDataset", NDArray[Any] | None]:
        """Takes one round, so it runs only if messages are large relative to a group's entries."""
        row_count, feature_count = self.shape
        is_sparse = all(summary.statistics.is_sparse for summary in self.summaries.values())
        message_cost = 8 * feature_count * output_count * len(self.groups)
        if not is_sparse or message_cost < self._compute_statistics().stored_count:
            return self, None
        nonempty_columns = self.scheduler.call(ChunkGroup.find_nonempty_columns, self.groups)
        columns = np.unique(np.concatenate([[0], *nonempty_columns]))
        if len(columns) > 0.9 * feature_count:
            return self, None
        return replace(self, shape=(row_count, len(columns)), columns=columns), columns

    def to_data(self, shard_factory: ShardFactory) -> ClusterData:
        builder = ShardBuilder(shard_factory, self.classes, self.columns)
        center, dtype, allows_float32 = self._select_numeric_settings(builder)
        chunks = ClusterData(
            scheduler=self.scheduler,
            groups=self.groups,
            device=shard_factory.device,
            layout=shard_factory.layout,
            loss_type=shard_factory.loss_type,
            class_totals=shard_factory.class_totals,
            total_weight=shard_factory.class_totals.sum().item(),
            statistics=self._compute_statistics(),
            dtype=dtype,
            resolution=torch.finfo(torch.float32 if self.is_float32 else torch.float64).eps,
            allows_float32=allows_float32,
            center=center,
        )
        return chunks.map_shards(builder.create_shard, center, dtype)

    def _select_numeric_settings(self, builder: ShardBuilder) -> NumericSettings:
        """Select the offsets and the dtype from the largest chunk with positive weight.

        A column with a large offset has it in every chunk, and centring any other column on one
        of its values does not change the optimum.
        """
        row_counts = {
            key: summary.statistics.row_count
            for key, summary in self.summaries.items()
            if self._align_class_totals(summary) @ builder.factory.class_weights > 0
        }
        group, index = max(row_counts, key=row_counts.__getitem__)
        handles = [self.groups[group]]
        return self.scheduler.call(ChunkGroup.select_numeric_settings, handles, index, builder)[0]

    def _align_class_totals(self, summary: ChunkSummary) -> NDArray[Any]:
        class_indices = np.searchsorted(self.classes, summary.classes)
        return np.bincount(class_indices, summary.class_totals, len(self.classes))

    def _compute_statistics(self) -> MatrixStatistics:
        summaries = self.summaries.values()
        return MatrixStatistics(
            self.shape[0],
            sum(summary.statistics.stored_count for summary in summaries),
            sum(summary.statistics.byte_count for summary in summaries),
            any(summary.statistics.is_sparse for summary in summaries),
            _ROUND_LATENCY_NS,
        )


def read_dataset(X: Any, y: Any, sample_weight: Any) -> ClusterDataset:
    """Validate the arguments of `fit` on the workers, which hold them until the result is freed."""
    if y is None:
        factorize(y, 0)  # raises the error for a missing y
    y = to_column(y)
    scheduler, groups = _read_groups(to_dask_matrix(X), y, sample_weight)
    summaries = {
        (group, index): summary
        for group, reply in enumerate(scheduler.call(ChunkGroup.summarize_chunks, groups))
        for index, summary in enumerate(reply)
    }
    chunk_classes = np.concatenate([summary.classes for summary in summaries.values()])
    classes = factorize(chunk_classes, len(chunk_classes))[0]
    row_count = sum(summary.statistics.row_count for summary in summaries.values())
    shape = row_count, create_placeholder_row(X).shape[1]
    return ClusterDataset(X, y, classes, shape, scheduler, groups, summaries)


def _read_groups(X: Any, y: Any, sample_weight: Any) -> tuple[Scheduler, list[Any]]:
    lazy_weights = [to_column(sample_weight)] if is_dask(sample_weight) else []
    features, labels, *weights = persist([X, y, *lazy_weights])
    row_count = sum(features.lengths)
    if not row_count:
        raise ValueError("X has 0 samples, while a minimum of 1 is required.")
    if sample_weight is not None and not weights:
        weights = persist([read_weights(sample_weight, row_count)])
    columns = [labels.align_with(features, "y")]
    columns += [blocks.align_with(features, "sample_weight") for blocks in weights]
    sources = [
        source
        for length, *source in zip(features.lengths, features.handles, *columns, strict=True)
        if length
    ]
    scheduler = get_scheduler(features.handles[0][0])
    return scheduler, scheduler.create_groups(sources)
