"""Conversion of the user's matrix to a `Design`. Only small matrices are copied."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from torch import Tensor

from ..kernels.sparse_products import COMPRESSION
from ..options import get_options
from . import compiled
from .dense import DenseDesign
from .design import Design
from .half_precision import is_split_faster
from .hardware import get_free_gpu_bytes, get_scratch_entry_count
from .row_shards import RowShards, ShardedDesign
from .sparse import SparseDesign, subtract_center
from .tensors import MAX_SCRATCH_ENTRIES, MIN_FLOAT32_WORK

if TYPE_CHECKING:
    from typing_extensions import TypeIs

type Matrix = Tensor | csr_array

# Minimum sizes at which the compiled kernels amortise their load time.
KERNEL_MIN_DENSE_ENTRIES = 1_000_000
KERNEL_MIN_SPARSE_ENTRIES = 200_000

_MAX_COMPRESSED_BYTES = 128 * 2**20
_GPU_BYTES_PER_SPARSE_ENTRY = 52  # X and its transpose in two dtypes, and the squares
_BYTES_PER_ROW = 48  # label, sample weight and sampling temporaries
BYTES_PER_PARAMETER = 160  # the solvers hold about twenty float64 vectors
_SAMPLE_ROWS = 32
_PASSES_PER_FIT = 20
_MAX_CONSTANT_OFFSET = 1e3


def is_dense(X: Any) -> "TypeIs[Tensor]":
    """Whether X is a tensor, or `RowShards`, which has the same size attributes."""
    return isinstance(X, (RowShards, Tensor))


def has_low_precision(X: Matrix) -> bool:
    """Whether X has at most the precision of float32, and so gets float32 coefficients."""
    return X.dtype in (torch.float32, np.float32, torch.float16, torch.bfloat16)


def is_small(X: Matrix, output_count: int) -> bool:
    """Whether X is dense and small enough to be copied to float64."""
    if not (is_dense(X) and X.numel() < get_options().max_small_entries):
        return False
    return not has_low_precision(X) or X.numel() * output_count < MIN_FLOAT32_WORK


def take_rows(X: Matrix, rows: NDArray[Any]) -> Matrix:
    """A copy of `X[rows]`, on the host if the GPU that holds X has too little free memory."""
    if not is_dense(X):
        return X[rows]
    index, entries_per_row = torch.from_numpy(rows).to(X.device), X.numel() // max(len(X), 1)
    byte_count = rows.size * entries_per_row * X.element_size()
    if not X.is_cuda or byte_count < _get_gpu_budget(X.device):
        return X[index]
    index_chunks = index.split(
        max(get_scratch_entry_count(X.device, MAX_SCRATCH_ENTRIES) // entries_per_row, 1)
    )
    return torch.cat([X[chunk].cpu() for chunk in index_chunks])


def find_offsets(X: Matrix, sample_weight: NDArray[Any] | None, output_count: int) -> Tensor | None:
    """A sampled value of each column whose offset is large relative to its range, else zero.

    Sums over such a column lose its variation to rounding unless the offset is subtracted first. A
    small sample suffices, since any value within the range is a valid offset.
    """
    candidate_rows: Any = (
        range(X.shape[0]) if sample_weight is None else np.flatnonzero(sample_weight)
    )
    row_count = _SAMPLE_ROWS if X.shape[1] < 2000 else _SAMPLE_ROWS // 4
    sample, columns = _sample_offset_candidates(
        X, np.asarray(candidate_rows[:: len(candidate_rows) // row_count | 1])
    )
    is_large = not is_small(X, output_count)
    with np.errstate(invalid="ignore", over="ignore"):  # non-finite values are reported later
        ranges = sample.max(0) - sample.min(0)
        # A large constant may be a fill value. Subtracting it would round the other rows away.
        ranges[(ranges == 0) & (abs(sample[0]) > _MAX_CONSTANT_OFFSET)] = np.inf
        if is_large:  # centring is costly, and a constant sample usually means an indicator
            ranges[ranges == 0] = 1
        is_offset = abs(sample[0]) > (4 if is_large and has_low_precision(X) else 100) * ranges
    if not is_offset.any():
        return None
    center = np.zeros(X.shape[1])
    center[columns] = np.where(is_offset, sample[0], 0.0)
    return torch.from_numpy(center)


def _sample_offset_candidates(X: Matrix, rows: NDArray[Any]) -> tuple[NDArray[Any], Any]:
    """`X[rows]` on the columns that may have an offset, and the index of those columns."""
    sample = take_rows(X, rows)
    if isinstance(sample, Tensor):
        return sample.double().numpy(force=True), slice(None)
    sample.sum_duplicates()
    columns, counts = np.unique(sample.indices, return_counts=True)
    full_columns = columns[counts == len(rows)]
    values = sample.data[np.isin(sample.indices, full_columns)]
    return values.reshape(len(rows), -1).astype(float), full_columns


def find_modes(X: Matrix, center: Tensor | None) -> Tensor | None:
    """A centre that makes X sparse, as for standardised one-hot columns. Else `center`."""
    if not _is_compression_candidate(X):
        return center
    sample = _sample_rows(X).double()
    medians = sample.median(0).values
    is_mode = ((sample == medians).sum(0) > len(sample) // 4) & (
        medians.abs() <= _MAX_CONSTANT_OFFSET
    )
    modes = torch.where(is_mode, medians, 0.0 if center is None else center)
    return modes if modes.any() and _is_sample_sparse(X, modes) else center


def compress_to_csr(X: Matrix, center: Tensor | None = None) -> csr_array | None:
    """`X - center` as CSR, if X is large and dense, that is mostly zeros, and a kernel is ready."""
    if not _is_compression_candidate(X):
        return None
    center = (
        torch.zeros(X.shape[1], dtype=X.dtype, device="cpu")
        if center is None
        else center.to(X.dtype)
    )
    saved_work = _PASSES_PER_FIT * X.numel()
    if not (_is_sample_sparse(X, center) and compiled.request_kernels(COMPRESSION, saved_work, X)):
        return None
    remaining_entries, blocks = _compute_max_compressed_entries(X), []
    for part in X.parts if isinstance(X, RowShards) else [X]:
        block = compiled.convert_dense_to_csr(part.to(X.dtype), center, remaining_entries)
        if block is None:
            return None
        blocks.append(block)
        remaining_entries -= block.nnz
    return blocks[0] if len(blocks) == 1 else vstack(blocks, format="csr")


def _is_compression_candidate(X: Matrix) -> bool:
    is_large = is_dense(X) and X.is_cpu and X.numel() >= KERNEL_MIN_DENSE_ENTRIES
    return is_large and X.dtype in (torch.float32, torch.float64)


def _sample_rows(X: Tensor) -> Tensor:
    return X[:: len(X) // _SAMPLE_ROWS | 1].to(X.device)  # `to` converts `RowShards` to a tensor


def _is_sample_sparse(X: Tensor, center: Tensor) -> bool:
    sample = _sample_rows(X)
    return bool(
        (sample != center).sum() * len(X) <= _compute_max_compressed_entries(X) * len(sample)
    )


def _compute_max_compressed_entries(X: Tensor) -> float:
    return min(0.3 * X.nbytes, _MAX_COMPRESSED_BYTES) / (X.element_size() + 4)


def create_design(X: Matrix, device: torch.device, center: Tensor | None = None) -> Design:
    """The design of `X - center`. A dense X is not moved, but transferred block by block."""
    on_cpu = device.type == "cpu"
    if is_dense(X):
        uses_kernels = on_cpu and X.numel() >= KERNEL_MIN_DENSE_ENTRIES
        design_type = ShardedDesign if isinstance(X, RowShards) else DenseDesign
        return design_type(X, device, None if center is None else center.to(device), uses_kernels)
    matrix = X if center is None else subtract_center(X, center.numpy(force=True).astype(X.dtype))
    return SparseDesign(matrix, device, on_cpu and X.nnz >= KERNEL_MIN_SPARSE_ENTRIES)


def move_if_memory_allows(X: Any, device: torch.device, output_count: int) -> Any:
    """Move a dense X to `device` if it fits in memory there. Otherwise return X unchanged."""
    is_on_other_device = is_dense(X) and X.device != device
    fits_in_memory = is_on_other_device and (
        device.type == "cpu" or has_enough_gpu_memory(X, device, output_count)
    )
    return X.to(device) if fits_in_memory else X


def move_to_device(
    X: Matrix, device: torch.device, center: Tensor | None, output_count: int
) -> Design:
    """Like `create_design`, but moves or copies X where that speeds up repeated passes."""
    if not is_dense(X):
        return create_design(X, device, center)
    X = move_if_memory_allows(X, device, output_count)
    design = create_design(X, device, center)
    if is_small(X, output_count):
        return DenseDesign(design.to_dense(torch.float64).contiguous(), device)
    if X.numel() <= MAX_SCRATCH_ENTRIES:
        return design.load(torch.float32 if has_low_precision(X) else torch.float64)
    return replace(design, splits_products=is_split_faster(X, device, output_count))  # type: ignore[type-var]


def has_enough_gpu_memory(X: Matrix, device: torch.device, output_count: int = 0) -> bool:
    """Whether X and a fit with `output_count` outputs fit in the free memory of `device`."""
    row_count, feature_count = X.shape[-2:]
    if is_dense(X):
        byte_count = X.nbytes
    else:  # empty columns get no parameters
        byte_count, feature_count = X.nnz * _GPU_BYTES_PER_SPARSE_ENTRY, min(feature_count, X.nnz)
    byte_count += row_count * _BYTES_PER_ROW + feature_count * output_count * BYTES_PER_PARAMETER
    return bool(byte_count < _get_gpu_budget(device))


def _get_gpu_budget(device: torch.device) -> float:
    return get_options().gpu_memory_fraction * get_free_gpu_bytes(device)
