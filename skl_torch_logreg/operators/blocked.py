"""Products with all the rows of a design, whose temporaries have the size of one block."""

import torch
from torch import Tensor

from .design import Design, MatrixStatistics, Operator
from .shard import get_block_row_count
from .tensors import split_range, sum_results


class BlockedOperator(Operator):
    def __init__(self, design: Design) -> None:
        self.design = design
        self.shape = design.shape
        self.device = design.device
        slices = split_range(design.shape[0], get_block_row_count(design, 1))
        self.blocks = [(rows, design.select_rows(rows)) for rows in slices]
        if len(self.blocks) == 1:  # a selection would not share a sparse design's cached transpose
            self.blocks = [(slice(None), design)]

    @property
    def statistics(self) -> MatrixStatistics:
        return self.design.statistics

    def multiply(self, coef: Tensor) -> Tensor:
        parts = [block.multiply(coef).T for _, block in self.blocks]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).T

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        return sum_results(block.multiply_transposed(per_row[rows]) for rows, block in self.blocks)

    def compute_squared_sums(self, weights: Tensor) -> Tensor:
        return sum_results(block.compute_squared_sums(weights[rows]) for rows, block in self.blocks)
