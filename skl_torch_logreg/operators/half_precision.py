"""float32 products on a GPU's tensor cores, which multiply bfloat16 many times faster.

A float32 value is split into a bfloat16 value and its bfloat16 remainder, which hold 16 bits
together. Three products of such parts, accumulated in float32, then have a relative error of about
1e-5. That affects only the number of iterations, since the certificate is computed in float64.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .design import Products
from .hardware import get_throughput

_EXTRA_BYTES_PER_LOGIT = 60  # to split the residuals, and to add the partial logits
_EXTRA_BYTES_PER_ENTRY = 26  # to split X, and to read its parts


def is_split_faster(X: Tensor, device: torch.device, output_count: int) -> bool:
    """Whether a pass over X takes less time with bfloat16 products than with float32 ones."""
    rates, column_count = get_throughput(device), X.shape[1]
    if not rates.bfloat16:
        return False
    # Splitting half-precision X costs no more than widening it.
    entry_bytes = 0 if X.element_size() == 2 else _EXTRA_BYTES_PER_ENTRY
    extra_bytes = entry_bytes * column_count + _EXTRA_BYTES_PER_LOGIT * output_count
    operation_count = 4 * column_count * output_count
    split_time = 3 * operation_count / rates.bfloat16 + extra_bytes / rates.bytes
    return split_time < operation_count / rates.float32


def split_into_bfloat16(values: Tensor) -> tuple[Tensor, ...]:
    """The leading bits and the remainder, of which a bfloat16 tensor has none."""
    if values.dtype == torch.bfloat16:
        return (values,)
    leading = values.bfloat16()
    return leading, torch.sub(values, leading, out=torch.empty_like(leading))


def _multiply_parts(left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> Tensor:
    """The product of the two remainders is negligible."""
    product = torch.mm(left[0], right[0], out_dtype=torch.float32)
    for part in right[1:]:
        product += torch.mm(left[0], part, out_dtype=torch.float32)
    for part in left[1:]:
        product += torch.mm(part, right[0], out_dtype=torch.float32)
    return product


@dataclass
class SplitProducts(Products):
    """A block of rows, split once for a forward and a transposed product."""

    parts: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        row_count, column_count = self.parts[0].shape
        self.shape, self.device = (row_count, column_count), self.parts[0].device

    def multiply(self, coef: Tensor) -> Tensor:
        return _multiply_parts(self.parts, split_into_bfloat16(coef))

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        return _multiply_parts(tuple(part.T for part in self.parts), split_into_bfloat16(per_row))
