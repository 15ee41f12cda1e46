"""Sparse blocks of a design matrix, their interactions, and their concatenation.

A block with a single row is broadcast to the row count of the blocks that it is combined with.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

_MAX_PADDING_RATIO = 4  # padded entries per nonzero; above this, a block is stored as CSR


@dataclass
class EllpackBlock:
    """Row i has `values[k, i]` in column `column_indices[k, i]`. Padding values are zero.

    Its properties and methods are those of a SciPy sparse array.
    """

    column_indices: NDArray[Any]
    values: NDArray[Any]
    column_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[1], self.column_count

    @property
    def size(self) -> int:
        return self.values.size

    def tocsr(self) -> csr_array:
        """The result may take ownership of this block's arrays."""
        width, row_count = self.values.shape
        index_dtype = np.int32 if self.values.size < 2**31 else np.int64
        indptr = np.arange(row_count + 1, dtype=index_dtype) * width
        arrays = self.values.T.ravel(), self.column_indices.T.ravel(), indptr
        matrix = csr_array(arrays, self.shape)
        matrix.eliminate_zeros()
        return matrix

    def toarray(self) -> NDArray[Any]:
        return self.tocsr().toarray()


# CSR is for rows whose nonzero counts differ widely, as with `contr.sum`.
type MatrixBlock = EllpackBlock | csr_array


def has_low_density(block: MatrixBlock) -> bool:
    return 3 * block.size < block.shape[0] * block.shape[1]


def to_matrix(block: MatrixBlock) -> Any:
    """Return a CSR matrix if `block` has a low density, and otherwise a dense array."""
    return block.tocsr() if has_low_density(block) else block.toarray()


def create_dense_block(values: NDArray[Any]) -> MatrixBlock:
    """`values` has the shape (column_count, row_count)."""
    column_indices = np.arange(len(values), dtype=np.int32)[:, None]
    return EllpackBlock(np.broadcast_to(column_indices, values.shape), values, len(values))


def gather_rows(matrix: csr_array, row_indices: NDArray[Any]) -> MatrixBlock:
    """Return `matrix[row_indices]`."""
    row_lengths = np.diff(matrix.indptr)
    if (width := row_lengths.max()) > _MAX_PADDING_RATIO * max(row_lengths.mean(), 1):
        return matrix[row_indices]
    is_nonzero = np.arange(width) < row_lengths[:, None]
    column_indices = np.zeros(is_nonzero.shape, np.int32)
    column_indices[is_nonzero] = matrix.indices
    values = np.zeros(is_nonzero.shape)
    values[is_nonzero] = matrix.data
    return EllpackBlock(
        column_indices.T.take(row_indices, 1), values.T.take(row_indices, 1), matrix.shape[1]
    )


def multiply_blocks(left: MatrixBlock, right: MatrixBlock) -> MatrixBlock:
    """Return the row-wise Kronecker product. As in R, the columns of `left` vary fastest."""
    row_count = max(left.shape[0], right.shape[0])
    column_count = left.shape[1] * right.shape[1]
    if isinstance(left, EllpackBlock) and isinstance(right, EllpackBlock):
        column_indices = right.column_indices[:, None] * left.column_count + left.column_indices
        values = right.values[:, None] * left.values
        shape = len(left.values) * len(right.values), row_count
        return EllpackBlock(column_indices.reshape(shape), values.reshape(shape), column_count)
    inner = _broadcast_to_csr(left, row_count)
    outer = _broadcast_to_csr(right, row_count)
    outer_lengths = np.diff(outer.indptr)
    # One copy of the row of `inner` for each nonzero in the same row of `outer`.
    repeated_rows = inner[np.arange(row_count).repeat(outer_lengths)]
    repeated_lengths = np.diff(repeated_rows.indptr)
    column_offsets = (outer.indices * left.shape[1]).repeat(repeated_lengths)
    column_indices = repeated_rows.indices + column_offsets
    values = repeated_rows.data * outer.data.repeat(repeated_lengths)
    arrays = values, column_indices, repeated_rows.indptr[outer.indptr]
    return csr_array(arrays, (row_count, column_count))


def concatenate_blocks(blocks: list[MatrixBlock]) -> MatrixBlock:
    """Concatenate `blocks` horizontally. The result shares no memory with them."""
    row_count = max(block.shape[0] for block in blocks)
    runs: list[MatrixBlock] = []
    for block_type, run in groupby(blocks, type):
        run_blocks: list[Any] = list(run)
        is_ellpack = block_type is EllpackBlock
        runs += [_concatenate_ellpack(run_blocks, row_count)] if is_ellpack else run_blocks
    if len(runs) == 1 and isinstance(runs[0], EllpackBlock):
        return runs[0]
    return hstack([_broadcast_to_csr(run, row_count) for run in runs], "csr")


def _concatenate_ellpack(blocks: list[EllpackBlock], row_count: int) -> EllpackBlock:
    shape = sum(len(block.values) for block in blocks), row_count
    # Column-major, which is already the order of a CSR matrix.
    column_indices = np.empty(shape, np.int32, "F")
    values = np.empty(shape, order="F")
    entry_offset = 0
    column_offset = 0
    for block in blocks:
        entry_slice = slice(entry_offset, entry_offset + len(block.values))
        column_indices[entry_slice] = block.column_indices + column_offset
        values[entry_slice] = block.values
        entry_offset = entry_slice.stop
        column_offset += block.column_count
    return EllpackBlock(column_indices, values, column_offset)


def _broadcast_to_csr(block: MatrixBlock, row_count: int) -> csr_array:
    """Convert `block` without modifying its arrays, which other terms may use."""
    if isinstance(block, EllpackBlock):
        block = _concatenate_ellpack([block], row_count)
    matrix = block.tocsr()
    return matrix if block.shape[0] == row_count else matrix[np.zeros(row_count, np.intp)]
