"""Dense feature matrices, read in place."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.dense_products import DENSE_PRODUCTS
from . import compiled
from .design import Design, MatrixStatistics
from .half_precision import SplitProducts, split_into_bfloat16
from .hardware import TRANSFER_BYTES_PER_NANOSECOND, get_throughput
from .tensors import MAX_COPIED_ENTRIES, matmul

# It is 1 on Windows and on Apple silicon, whose `np.longdouble` is float64.
EXTENDED_EPSILON_RATIO = float(np.finfo(np.longdouble).eps / np.finfo(np.float64).eps)
_KERNEL_MAX_OUTPUTS = 16  # above this a product is compute-bound, and BLAS is faster
_KERNEL_MAX_GRAM_COLUMNS = 100  # the same
_CLASS_MAJOR_MAX_OUTPUTS = 32  # with few classes, sums over them vectorise only along the rows


@dataclass
class DenseDesign(Design):
    """`values - center`. The values may have any dtype and order, and may be on another device."""

    values: Tensor
    device: torch.device
    center: Tensor | None = None
    uses_kernels: bool = False
    splits_products: bool = False  # float32 products are faster in `half_precision`
    column_indices: Tensor | None = None  # a column subset that is too large to copy
    # Buffers shared by all row blocks. Allocating per block would fragment the heap by about the
    # size of X.
    scratch: dict[tuple[str, torch.dtype], Tensor] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        row_count, column_count = self.values.shape
        if self.column_indices is not None:
            column_count = len(self.column_indices)
        self.shape = row_count, column_count

    @property
    def statistics(self) -> MatrixStatistics:
        stored_count = self.values.numel()
        is_narrow = self.values.is_floating_point() and self.values.element_size() <= 4
        itemsize = 4 if is_narrow else 8  # after any conversion
        throughput = get_throughput(self.device)
        if self.values.device != self.device:  # transferred on every pass
            throughput = replace(throughput, bytes=TRANSFER_BYTES_PER_NANOSECOND)
        return MatrixStatistics(
            self.shape[0], stored_count, stored_count * itemsize, False, throughput=throughput
        )

    def select_rows(self, index: slice | Tensor) -> Self:
        return replace(self, values=_select_along_axis(self.values, 0, index))

    def select_columns(self, index: slice | Tensor) -> Self:
        center = None if self.center is None else self.center[index]
        if self.column_indices is not None:
            return replace(self, center=center, column_indices=self.column_indices[index])
        if isinstance(index, Tensor) and len(index) * self.shape[0] > MAX_COPIED_ENTRIES:
            return replace(self, center=center, column_indices=index)
        return replace(self, values=_select_along_axis(self.values, 1, index), center=center)

    def replace_columns(self, index: Tensor, columns: Tensor) -> "DenseDesign":
        return self._wrap_values(self.to_dense(torch.float64).index_copy(1, index, columns))

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        if self.values.dtype == dtype and self._is_materialized():
            return self.values
        values = (
            self.values
            if self.column_indices is None
            else _select_along_axis(self.values, 1, self.column_indices)
        )
        values, out = values.to(self.device), self._get_block_buffer("dense", dtype)
        if self.center is None:
            return out.copy_(values)
        if values.dtype == dtype or dtype == torch.float64:
            source = values if values.dtype == dtype else out.copy_(values)
            return torch.sub(source, self.center.to(dtype), out=out)
        return out.copy_(values - self.center)  # casting first would lose the variation

    def _get_block_buffer(self, purpose: str, dtype: torch.dtype) -> Tensor:
        """A buffer with this block's shape and order, valid until the next block requests it."""
        row_count, column_count = self.shape
        flat_buffer = self._get_flat_buffer(purpose, dtype, row_count * column_count)
        return (
            flat_buffer.view(column_count, row_count).T
            if self.values.stride(0) == 1
            else flat_buffer.view(row_count, column_count)
        )

    def _get_flat_buffer(self, purpose: str, dtype: torch.dtype, entry_count: int) -> Tensor:
        key = purpose, dtype
        if key not in self.scratch or len(self.scratch[key]) < entry_count:
            with torch.inference_mode(False):  # so that it can be written to in either mode
                self.scratch[key] = torch.empty(entry_count, dtype=dtype, device=self.device)
        return self.scratch[key][:entry_count]

    def _wrap_values(self, values: Tensor) -> "DenseDesign":
        return DenseDesign(values, self.device, None, self.uses_kernels)

    def compute_abs_power(self, exponent: int, dtype: torch.dtype) -> "DenseDesign":
        values, out = self.to_dense(dtype), self._get_block_buffer("power", dtype)
        return self._wrap_values(
            torch.abs(values, out=out) if exponent == 1 else torch.square(values, out=out)
        )

    def standardize(self, mean: Tensor, scale: Tensor, dtype: torch.dtype) -> Self:
        values = (self.to_dense(torch.float64) - mean).mul_(scale)
        return type(self)(values.to(dtype).contiguous(), self.device)

    def request_kernels(self) -> bool:
        values = self.values
        if not (self.uses_kernels and self._is_materialized()):
            return False
        is_float = values.dtype in (torch.float32, torch.float64)
        is_compatible = is_float and 1 in values.stride() and 0 not in self.shape
        return is_compatible and compiled.request_kernels(DENSE_PRODUCTS, values.numel(), values)

    def get_kernel_matrix(self) -> Any:
        values = self.values
        (row_count, column_count), is_row_major = values.shape, values.stride(1) == 1
        span = (row_count - 1) * values.stride(0) + (column_count - 1) * values.stride(1) + 1
        flat = values.as_strided((span,), (1,)).numpy()
        return flat, values.stride(0 if is_row_major else 1), column_count, is_row_major

    def get_row_major_values(self) -> Tensor | None:
        values, is_float = self.values, self.values.dtype in (torch.float32, torch.float64)
        is_usable = is_float and values.is_cpu and values.is_contiguous()
        return values if is_usable and self._is_materialized() else None

    def load(self, dtype: torch.dtype) -> Any:
        if self.splits_products and dtype == torch.float32:
            is_half = self._is_materialized() and self.values.dtype == torch.bfloat16
            return SplitProducts(
                split_into_bfloat16(self.values if is_half else self.to_dense(dtype))
            )
        is_ready = self._is_materialized() and self.values.dtype == dtype
        if is_ready or (dtype == torch.float64 and self.request_kernels()):
            return self
        return self._wrap_values(self.to_dense(dtype))

    def multiply(self, coef: Tensor) -> Tensor:
        if self._uses_kernel(coef):
            return compiled.multiply_dense(self, coef)
        values = self.to_dense(coef.dtype)
        if 1 < coef.shape[1] <= _CLASS_MAJOR_MAX_OUTPUTS or 1 in (values.stride(0), coef.stride(0)):
            return matmul(coef.T, values.T).T
        return matmul(values, coef)

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        if self._uses_kernel(per_row):
            return compiled.multiply_dense_transposed(self, per_row)
        return matmul(per_row.T, self.to_dense(per_row.dtype)).T

    def compute_grams(self, weights: Tensor) -> Tensor:
        is_narrow = weights.shape[1] == 1 and self.shape[1] <= _KERNEL_MAX_GRAM_COLUMNS
        if is_narrow and self.request_kernels():
            gram: Tensor = compiled.compute_dense_gram(self.values, weights)
            return gram[None]
        return super().compute_grams(weights)

    def _is_materialized(self) -> bool:
        is_view = self.center is not None or self.column_indices is not None
        return not is_view and self.values.device == self.device

    def _uses_kernel(self, operand: Tensor) -> bool:
        is_thin = operand.dtype == torch.float64 and operand.shape[1] <= _KERNEL_MAX_OUTPUTS
        return is_thin and self.request_kernels()


class ExtendedDesign(DenseDesign):
    """Accumulates products in `np.longdouble`, for columns whose cancellation exceeds float64."""

    def multiply(self, coef: Tensor) -> Tensor:
        return _multiply_extended(self.to_dense(torch.float64), coef)

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        return _multiply_extended(self.to_dense(torch.float64).T, per_row)

    def multiply_affine(self, coefficient_matrix: Tensor) -> Tensor:
        augmented = pad(self.to_dense(torch.float64), (0, 1), value=1.0)
        return _multiply_extended(augmented, coefficient_matrix)


def _multiply_extended(left: Tensor, right: Tensor) -> Tensor:
    product = left.numpy(force=True) @ right.numpy(force=True).astype(np.longdouble)
    return torch.from_numpy(product.astype(np.float64)).to(right.device, right.dtype)


def _select_along_axis(values: Tensor, axis: int, index: slice | Tensor) -> Tensor:
    if isinstance(index, slice):
        return values[index] if axis == 0 else values[:, index]
    if values.stride(0) == 1 != values.stride(1):  # index_select is fast only on row-major input
        return _select_along_axis(values.T, 1 - axis, index).T
    index = index.to(values.device)
    if axis == 0:
        return values.index_select(0, index)
    return values.gather(1, index.expand(len(values), -1))  # index_select is serial here
