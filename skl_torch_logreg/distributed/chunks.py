"""Validation of one row chunk on a worker, and its conversion to a `Shard`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack, issparse
from torch import Tensor

from ..operators.design import MatrixStatistics
from ..operators.placement import Matrix, find_offsets
from ..operators.shard import Shard
from ..problem.dataset import LocalDataset, ShardFactory, multiply_class_weights
from ..problem.devices import check_device
from ..problem.features import to_matrix, to_solver_matrix
from ..problem.targets import factorize, read_weights

# `(block, start, stop)` for consecutive blocks of y or `sample_weight`.
RowSlices = list[tuple[Any, int, int]]
# `Data.center`, `Data.dtype` and `Data.allows_float32`.
type NumericSettings = tuple[Tensor | None, torch.dtype, bool]


@dataclass
class ChunkSummary:
    classes: NDArray[Any]
    class_totals: NDArray[Any]
    statistics: MatrixStatistics
    is_float32: bool


@dataclass
class Chunk:
    """Validated rows. They contain no tensor, so that Dask can serialise them cheaply."""

    X: NDArray[Any] | csr_array
    labels: NDArray[Any]  # each row's index into the classes of this chunk alone
    weights: NDArray[Any] | None
    classes: NDArray[Any]

    @classmethod
    def read(cls, blocks: list[Any], y: RowSlices, weights: RowSlices | None = None) -> "Chunk":
        X = join_columns(blocks)
        classes, labels = factorize(_join_rows(y), X.shape[0])
        return cls(X, labels, read_weights(weights and _join_rows(weights), len(labels)), classes)

    @property
    def byte_count(self) -> int:
        X = self.X
        return X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes

    def summarize(self) -> ChunkSummary:
        X = self.X
        dataset = LocalDataset(to_solver_matrix(X), self.labels, self.weights, self.classes)
        statistics = MatrixStatistics(X.shape[0], X.size, self.byte_count, issparse(X))
        totals = dataset.compute_class_totals()
        return ChunkSummary(self.classes, totals, statistics, dataset.is_float32)


@dataclass
class ShardBuilder:
    """Converts chunks, each of which may lack some of `classes`, to the shards of one problem."""

    factory: ShardFactory
    classes: NDArray[Any]
    columns: NDArray[Any] | None  # indices of the kept columns, or None for all

    def select_numeric_settings(self, chunk: Chunk) -> NumericSettings:
        X, _, weights = self._prepare_inputs(chunk)
        offsets = find_offsets(X, weights, self.factory.layout.output_count)
        center = offsets if self.factory.may_center else None
        dtype = self.factory.select_logit_dtype(X, offsets is not None)
        return center, dtype, self.factory.allows_float32(offsets is not None)

    def create_shard(self, chunk: Chunk, center: Tensor | None, dtype: torch.dtype) -> Shard:
        # Resolve "cuda" to this worker's device index, so that it equals `Tensor.device`.
        factory = replace(self.factory, device=check_device(self.factory.device))
        return factory.create_shard(*self._prepare_inputs(chunk), center, dtype)

    def _prepare_inputs(self, chunk: Chunk) -> tuple[Matrix, NDArray[Any], NDArray[Any] | None]:
        labels = chunk.labels
        if len(chunk.classes) < len(self.classes):
            labels = np.searchsorted(self.classes, chunk.classes).astype(np.int32)[labels]
        X = to_solver_matrix(chunk.X if self.columns is None else chunk.X[:, self.columns])
        return X, labels, multiply_class_weights(labels, chunk.weights, self.factory.class_weights)


def join_columns(blocks: list[Any]) -> Any:
    """Concatenate column `blocks` into an array or CSR matrix. One block is not copied."""
    # Arrays of the `sparse` package are the usual sparse chunks in Dask.
    parts = [to_matrix(b.tocsr() if hasattr(b, "to_scipy_sparse") else b) for b in blocks]
    if len(parts) == 1:
        return parts[0]
    return hstack(parts, format="csr") if any(map(issparse, parts)) else np.hstack(parts)


def _join_rows(row_slices: RowSlices) -> NDArray[Any]:
    parts = [block[start:stop] for block, start, stop in row_slices]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
