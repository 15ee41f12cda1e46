"""A dense matrix that is stored as a list of row shards, and is read one block at a time."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..options import get_options
from .dense import DenseDesign
from .shard import Block, Shard
from .tensors import MAX_COPIED_ENTRIES, MAX_SCRATCH_ENTRIES, sum_results

# Below this size, copying a shard into a buffer costs less than a block of its own.
_MIN_BLOCK_ROWS_PER_LOGIT = 32


class RowShards:
    """Non-empty 2-D tensors on one device, with the tensor attributes of their concatenation."""

    ndim = 2

    def __init__(self, parts: list[Tensor], dtype: torch.dtype | None = None) -> None:
        self.parts = parts
        self.boundaries = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = int(self.boundaries[-1]), parts[0].shape[1]
        self.dtype = dtype or _promote_dtypes({part.dtype for part in parts})
        self.device, self.is_cpu, self.is_cuda = parts[0].device, parts[0].is_cpu, parts[0].is_cuda
        self.nbytes = self.numel() * self.element_size()

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: torch.device) -> Tensor:
        """Copy all the rows into one tensor on `device`."""
        return self.copy_to(torch.empty(self.shape, dtype=self.dtype, device=device))

    def copy_to(self, output: Tensor) -> Tensor:
        if output.device == self.device and all(part.dtype == self.dtype for part in self.parts):
            return torch.cat(self.parts, out=output)
        for part, rows in self.iterate_parts():
            output[rows].copy_(part)
        return output

    def iterate_parts(self) -> Iterator[tuple[Tensor, slice]]:
        """Yield each shard with its range of rows."""
        for part, bounds in zip(self.parts, pairwise(self.boundaries.tolist()), strict=True):
            yield part, slice(*bounds)

    def __getitem__(self, index: slice | Tensor) -> Any:
        """Select rows. An index tensor or a small strided slice gives a copy, and others views."""
        if isinstance(index, Tensor):
            return self._gather_rows(index.numpy(force=True))
        rows = range(len(self))[index]
        if not rows or (rows.step > 1 and len(rows) * self.shape[1] <= MAX_SCRATCH_ENTRIES):
            return self._gather_rows(np.arange(rows.start, rows.stop, rows.step))
        first, last = self.boundaries.searchsorted([rows[0], rows[-1]], "right") - 1
        offsets, views = self.boundaries[first : last + 1].tolist(), []
        for part, offset in zip(self.parts[first : last + 1], offsets, strict=True):
            start = rows.start - offset
            start = start if start >= 0 else start % rows.step
            if start == 0 and rows.step == 1 and offset + part.shape[0] <= rows.stop:
                views.append(part)  # slicing thousands of small shards would be slow
            elif start < part.shape[0]:
                views.append(part[start : rows.stop - offset : rows.step])
        is_single_view = len(views) == 1 and views[0].dtype == self.dtype
        return views[0] if is_single_view else RowShards(views, self.dtype)

    def _gather_rows(self, indices: NDArray[Any]) -> Tensor:
        if (indices[1:] < indices[:-1]).any():
            unique_indices, inverse = np.unique(indices, return_inverse=True)
            return self._gather_rows(unique_indices)[torch.from_numpy(inverse).to(self.device)]
        output = torch.empty((len(indices), self.shape[1]), dtype=self.dtype, device=self.device)
        splits = indices.searchsorted(self.boundaries)
        counts = np.diff(splits)
        local_indices = torch.from_numpy(indices - self.boundaries[:-1].repeat(counts))
        local_indices = local_indices.to(self.device)
        for shard_index in np.flatnonzero(counts):
            part, rows = self.parts[shard_index], slice(*splits[shard_index : shard_index + 2])
            if part.is_contiguous() and part.dtype == self.dtype:
                torch.index_select(part, 0, local_indices[rows], out=output[rows])
            else:
                output[rows].copy_(part[local_indices[rows]])
        return output

    def select_columns(self, index: slice | Tensor) -> "RowShards":
        index = index if isinstance(index, slice) else index.to(self.device)
        return RowShards([part[:, index] for part in self.parts], self.dtype)


def _promote_dtypes(dtypes: set[torch.dtype]) -> torch.dtype:
    if len(dtypes) == 1:
        return dtypes.pop()
    is_low_precision = all(dtype.is_floating_point and dtype.itemsize <= 4 for dtype in dtypes)
    return torch.float32 if is_low_precision else torch.float64


class ShardedDesign(DenseDesign):
    """A `DenseDesign` whose `values` are `RowShards`. Each block is gathered into a buffer."""

    values: Any

    def _with_values(self, values: Tensor | RowShards, **changes: Any) -> Any:
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        design_type: Any = ShardedDesign if isinstance(values, RowShards) else DenseDesign
        return design_type(**attributes | changes | {"values": values})

    def select_rows(self, index: slice | Tensor) -> Any:
        return self._with_values(self.values[index])

    def select_columns(self, index: slice | Tensor) -> Any:
        is_large = isinstance(index, Tensor) and len(index) * self.shape[0] > MAX_COPIED_ENTRIES
        if is_large or self.column_indices is not None:
            return super().select_columns(index)  # only records `column_indices`
        values = self.values.select_columns(index)
        return self._with_values(
            values if isinstance(index, slice) else values.to(values.device),
            center=None if self.center is None else self.center[index],
        )

    def _gather(self) -> DenseDesign:
        """This block as one tensor on `device`, valid until the next block is gathered."""
        values = self.values
        if values.device != self.device:
            gathered = values.to(self.device)
        else:
            buffer = self._get_flat_buffer("gathered", values.dtype, values.numel())
            gathered = values.copy_to(buffer.view(values.shape))
        design: DenseDesign = self._with_values(gathered)
        return design

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        return self._gather().to_dense(dtype)

    def load(self, dtype: torch.dtype) -> Any:
        return self._gather().load(dtype)

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        """The row-space reduction calls this on all the rows, which must not be gathered."""
        if self.values.numel() <= MAX_SCRATCH_ENTRIES:
            return super().multiply_transposed(per_row)
        return sum_results(
            self._with_values(part).multiply_transposed(per_row[rows])
            for part, rows in self.values.iterate_parts()
        )

    def get_row_major_values(self) -> None:
        return None

    def _get_block_buffer(self, purpose: str, dtype: torch.dtype) -> Tensor:
        return self._get_flat_buffer(purpose, dtype, self.shape[0] * self.shape[1]).view(self.shape)

    def _is_materialized(self) -> bool:
        return False


class AlignedShard(Shard):
    """A `Shard` whose blocks end where large row shards do, so that those are read in place."""

    @cached_property
    def blocks(self) -> list[Block]:
        return [aligned for block in super().blocks for aligned in _split_at_boundaries(block)]


def _split_at_boundaries(block: Block) -> list[Block]:
    design, layout = block.design, block.layout
    if not isinstance(design, ShardedDesign):
        return [block]
    min_row_count = max(
        get_options().min_aligned_block_entries // design.values.shape[1],
        _MIN_BLOCK_ROWS_PER_LOGIT * layout.output_count,
    )
    boundaries = design.values.boundaries
    is_large = np.diff(boundaries) >= min_row_count
    is_split = np.concatenate(([True], is_large[:-1] | is_large[1:], [True]))
    return [block.select_rows(slice(*bounds)) for bounds in pairwise(boundaries[is_split].tolist())]
