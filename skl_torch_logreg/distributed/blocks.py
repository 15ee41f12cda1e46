"""Conversion of Dask arrays and frames to blocks, and alignment of y with the rows of X."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask.array as da
import dask.base
import numpy as np
from dask.core import flatten
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.utils.validation import column_or_1d

from ..lazy_imports import to_host
from ..problem.features import is_dask, to_matrix
from .chunks import RowSlices
from .schedulers import get_scheduler


@dataclass
class ChunkedArray:
    """An array split into row chunks. Each chunk has one handle per column block."""

    handles: list[list[Any]]
    lengths: list[int]

    def align_with(self, other: "ChunkedArray", name: str) -> list[RowSlices]:
        """For each chunk of `other`, return the slices of this 1-D array with the same rows."""
        boundaries = np.cumsum([0, *self.lengths])
        target_boundaries = np.cumsum([0, *other.lengths])
        if boundaries[-1] != target_boundaries[-1]:
            raise ValueError(
                "Found input variables with inconsistent numbers of samples: X has "
                f"{target_boundaries[-1]} rows and {name} has {boundaries[-1]}."
            )
        return [
            self._slice_rows(boundaries, start, stop) for start, stop in pairwise(target_boundaries)
        ]

    def _slice_rows(self, boundaries: NDArray[Any], start: int, stop: int) -> RowSlices:
        row_slices: RowSlices = []
        for index in range(
            boundaries.searchsorted(start, "right") - 1, boundaries.searchsorted(stop)
        ):
            block, bounds = self.handles[index][0], np.array([start, stop]) - boundaries[index]
            first, last = bounds.clip(0, self.lengths[index]).tolist()
            if isinstance(block, np.ndarray):  # send only these rows
                block, first, last = block[first:last], 0, last - first
            if first < last:
                row_slices.append((block, first, last))
        return row_slices


def is_frame(X: Any) -> bool:
    return hasattr(X, "map_partitions")


def create_placeholder_row(X: Any) -> Any:
    """Return a row of zeros with the column names and dtype of X, without computing X."""
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D Dask array or DataFrame, got {X.ndim}D instead.")
    if is_frame(X):
        dtype = np.float32 if (X.dtypes == np.float32).all() else np.float64
        return type(X._meta)(np.zeros((1, len(X.columns)), dtype), columns=X.columns)
    if np.isnan(X.shape[1]):
        raise ValueError("The number of columns of X is unknown. Call X.compute_chunk_sizes().")
    return np.zeros((1, X.shape[1]), X.dtype)


def to_dask_matrix(X: Any) -> da.Array:
    if not is_frame(X):
        return X
    return X.map_partitions(_convert_frame, meta=np.empty((0, len(X.columns))))


def to_column(values: Any) -> Any:
    """Convert `values` to a 1-D Dask or NumPy array."""
    if not is_dask(values):
        return column_or_1d(to_host(values), warn=True)
    if values.ndim != 1:
        shape = (len(values.columns),) if is_frame(values) else values.shape[1:]
        column_or_1d(np.zeros((1, *shape)), warn=True)  # for scikit-learn's warning or error
        values = values.iloc[:, 0] if is_frame(values) else values[:, 0]
    if not is_frame(values):
        return values
    return values.map_partitions(np.asarray, meta=np.asarray(values._meta))


def persist(arrays: list[Any]) -> list[ChunkedArray]:
    """Persist the Dask arrays in `arrays` in one call, so that common tasks run once."""
    dask_arrays = [array for array in arrays if is_dask(array)]
    persisted = iter(dask.base.persist(*dask_arrays))
    return [
        _to_chunked_array(next(persisted)) if is_dask(a) else ChunkedArray([[a]], [len(a)])
        for a in arrays
    ]


def _to_chunked_array(array: da.Array) -> ChunkedArray:
    graph = dict(array.__dask_graph__())
    handles = [[graph[key] for key in flatten([row])] for row in array.__dask_keys__()]
    lengths = list(array.chunks[0])
    if np.isnan(lengths).any():
        first_blocks = [row[0] for row in handles]
        shapes = get_scheduler(first_blocks[0]).call(np.shape, first_blocks)
        lengths = [shape[0] for shape in shapes]
    return ChunkedArray(handles, lengths)


def _convert_frame(frame: Any) -> NDArray[Any] | csr_array:
    return to_matrix(frame) if len(frame) else np.empty(frame.shape)
