"""The chain rule over one design and one loss. A shard returns no per-row arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..kernels.pruning import PRUNING
from ..objective.curvature import BinaryCurvature, Curvature, MultinomialCurvature
from ..objective.layout import Layout
from ..objective.losses import BinaryLoss, Loss
from ..options import get_options
from . import compiled
from .dense import ExtendedDesign
from .design import Design
from .hardware import get_scratch_entry_count
from .pruning import PrunedCurvature
from .sampling import sample_distinct_indices
from .tensors import MAX_COPIED_ENTRIES, MIN_FLOAT32_WORK, Summable, split_range, sum_results

_CPU_BLOCK_LOGITS = 2**20
# On a GPU, few large kernel launches are faster than many small ones. But a block's float64
# temporaries must be small relative to X, so a large X is split into several blocks.
_SMALL_BLOCK_ENTRIES, _MIN_GPU_BLOCKS = 2**22, 16
_MAX_PAIR_FRACTION = 0.4  # of all (row, class) pairs; above this, pruning gives no speedup
_MAX_REGULAR_KURTOSIS = 30.0


@dataclass(eq=False)
class Point:
    """A parameter vector, with a cache of the per-row results computed at it."""

    params: Tensor
    min_curvature: float = 0.0  # each row's floor, before `scale_curvature_floor`
    pruning_threshold: float = 0.0  # Hessian products may sparsify smaller curvatures
    cache: dict[tuple[Any, ...], Any] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # The cache is not sent to workers.
        return Point, (self.params, self.min_curvature, self.pruning_threshold)


@dataclass(eq=False)
class Block:
    """A range of rows small enough that per-row temporaries take negligible memory."""

    design: Design
    loss: Loss
    layout: Layout
    caches_logits: bool

    def split(self, minibatch_size: int) -> list["Block"]:
        parts = zip(self.design.split(minibatch_size), self.loss.split(minibatch_size), strict=True)
        return [Block(design, loss, self.layout, False) for design, loss in parts]

    def select_rows(self, rows: slice) -> "Block":
        return replace(self, design=self.design.select_rows(rows), loss=self.loss.select_rows(rows))

    def forward(self, design: Design, params: Tensor) -> Tensor:
        layout, params = self.layout, params.to(design.device)
        if layout.intercept_count == layout.output_count:
            return design.multiply_affine(params.view(*params.shape[:-1], -1, layout.output_count))
        coef, intercept = layout.split(params)
        return (
            design.multiply(coef) + intercept if layout.intercept_count else design.multiply(coef)
        )

    def backward(self, design: Design, per_logit: Tensor) -> Tensor:
        layout = self.layout
        if layout.intercept_count == layout.output_count:
            return design.multiply_affine_transposed(per_logit).flatten(-2)
        return layout.join(
            design.multiply_transposed(layout.sum_per_output(per_logit)), per_logit.sum(-2)
        )

    def compute_logits(self, point: Point, design: Design | None = None) -> Tensor:
        logits: Tensor | None = point.cache.get((self, "logits"))
        if logits is None:
            design = design or self.design.load(self.loss.dtype)
            logits = self.forward(design, point.params.to(self.loss.dtype))
            if self.loss.offsets is not None:
                logits = logits + self.loss.offsets.to(logits.dtype)
            if self.caches_logits:
                point.cache[self, "logits"] = logits
        return logits

    def evaluate(self, point: Point) -> tuple[Tensor, Tensor]:
        design, loss = self.design.load(self.loss.dtype), self.loss
        is_plain = loss.offsets is None and loss.off_label_mass is None and point.params.ndim == 1
        is_fusable = is_plain and loss.dtype == torch.float64
        if is_fusable and type(loss) is BinaryLoss and design.request_kernels():
            logits, value, gradient = compiled.evaluate_binary(design, loss, point.params)
            if self.caches_logits:
                point.cache[self, "logits"] = logits
            return value, gradient
        value, residual = self.loss.compute_value_and_residual(self.compute_logits(point, design))
        return value, self.backward(design, residual).double()

    def compute_curvature(self, point: Point, dtype: torch.dtype | None = None) -> Curvature:
        """`dtype` is by default that of the loss."""
        dtype = dtype or self.loss.dtype
        key = self, dtype, point.min_curvature
        curvature: Curvature | None = point.cache.get(key)
        if curvature is None:
            loss = self.loss if dtype == self.loss.dtype else replace(self.loss, dtype=dtype)
            logits = self.compute_logits(point).to(dtype)
            curvature = loss.compute_curvature(logits, point.min_curvature)
            if self.caches_logits:
                point.cache[key] = curvature
        return curvature

    def multiply_hessian(self, point: Point, vector: Tensor) -> Tensor:
        if (product := self._multiply_pruned_hessian(point, vector)) is not None:
            return product
        design = self.design.load(vector.dtype)
        curvature = self.compute_curvature(point, vector.dtype)
        if isinstance(curvature, BinaryCurvature) and self.layout.intercept_count:
            return design.multiply_gram(curvature.values, vector.to(design.device))
        return self.backward(design, curvature.multiply(self.forward(design, vector)))

    def _multiply_pruned_hessian(self, point: Point, vector: Tensor) -> Tensor | None:
        """None unless X is row-major in memory and most (row, class) pairs can be pruned."""
        layout = self.layout
        rows = self.design.get_row_major_values() if point.pruning_threshold else None
        if rows is None or layout.output_count == 1:
            return None
        work = rows.numel() * layout.output_count
        if work < MIN_FLOAT32_WORK or not compiled.request_kernels(PRUNING, work // 20, rows):
            return None
        if (self, "pairs") not in point.cache:
            curvature = self.compute_curvature(point)
            assert isinstance(curvature, MultinomialCurvature)
            max_pair_count = int(
                len(rows) * min(layout.output_count * _MAX_PAIR_FRACTION, layout.feature_count / 8)
            )
            point.cache[self, "pairs"] = PrunedCurvature.from_curvature(
                curvature, point.pruning_threshold, max_pair_count
            )
        if (pairs := point.cache[self, "pairs"]) is None:
            return None
        coefficient_matrix = vector.view(-1, layout.output_count)
        if not layout.intercept_count:
            coefficient_matrix = torch.nn.functional.pad(coefficient_matrix, (0, 0, 0, 1))
        product: Tensor = pairs.multiply_hessian(rows, coefficient_matrix).reshape(-1)
        return product[: layout.size]

    def compute_hessian(
        self, point: Point, dtype: torch.dtype, replacement: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        design = self.transform_design(replacement)
        hessian = self.compute_curvature(point).assemble_hessian(design, dtype)
        return hessian[: self.layout.size, : self.layout.size]

    def transform_design(self, replacement: tuple[Tensor, Tensor] | None) -> Design:
        """X, with some of its columns replaced by the given combinations of those of [X, 1]."""
        if replacement is None:
            return self.design
        index, combinations = replacement
        return self.design.replace_columns(index, self.design.multiply_affine(combinations))

    def compute_descent_signs(self, logits: Tensor) -> Tensor:
        """For each logit, the direction (-1 or 1) in which its loss is non-increasing, or zero."""
        signs = -self.loss.compute_value_and_residual(logits)[1].sign()
        is_two_sided = self.loss.is_two_sided()
        return signs if is_two_sided is None else signs.masked_fill_(is_two_sided, 0.0)

    def compute_influence(self, point: Point) -> Tensor:
        """A weight for each row, shape (n, 1), that bounds its residuals and its curvature."""
        influence = self.loss.compute_residual_bounds(self.compute_logits(point)).double()
        return influence.add_(
            self.loss.apply_sample_weight(torch.full_like(influence, point.min_curvature))
        )

    def compute_moments(self, point: Point, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The float64 sums of 1, x and x ** 2, weighted by each output's curvature."""
        weights = self.compute_curvature(point).compute_output_curvature().to(dtype)
        design = self.design.load(torch.float64) if dtype == torch.float64 else self.design
        return tuple(sums.double() for sums in (weights.sum(-2), *design.compute_moments(weights)))

    def compute_hessian_diagonal(self, point: Point) -> Tensor:
        """The Hessian's diagonal for the coefficients: the last result of `compute_moments`."""
        weights = self.compute_curvature(point).compute_output_curvature().double()
        return self.design.compute_squared_sums(weights)

    def sum_logits(self, params: Tensor) -> Tensor:
        """The weighted sum of each logit at `params`, without offsets."""
        return self.loss.apply_sample_weight(self.forward(self.design, params)).sum(0)

    def compute_loss(self, point: Point) -> Tensor:
        return self.loss.compute_value_and_residual(self.compute_logits(point))[0]


@dataclass(eq=False)
class Shard:
    """All the rows that one process holds."""

    design: Design
    loss: Loss
    layout: Layout

    @cached_property
    def blocks(self) -> list[Block]:
        if self.loss.labels.ndim > 1:  # with a problem axis, the caller has bounded the size
            return [Block(self.design, self.loss, self.layout, True)]
        statistics = self.design.statistics
        logit_count = max(self.layout.output_count, self.layout.intercept_count)
        min_cache_bytes, max_cache_bytes = get_options().cache_bytes_range
        cache_bytes = (
            max_cache_bytes
            if statistics.is_sparse
            else min(max(statistics.byte_count // 16, min_cache_bytes), max_cache_bytes)
        )
        caches_logits = statistics.row_count * logit_count * self.loss.dtype.itemsize <= cache_bytes
        max_block_rows = get_block_row_count(self.design, logit_count)
        block = Block(self.design, self.loss, self.layout, caches_logits)
        if statistics.row_count <= max_block_rows:
            return [block]
        return list(map(block.select_rows, split_range(statistics.row_count, max_block_rows)))

    def sum_blocks(self, function: Callable[..., Summable], *args: Any) -> Summable:
        return sum_results(function(block, *args) for block in self.blocks)

    def estimate_correlation(self) -> Tensor:
        """The mean square eigenvalue of the columns' correlation matrix, and a count of one.

        It is one for independent columns. It is estimated from the variance of the inner products
        between standardised rows, for which a small sample suffices.
        """
        rows = self._select_strided_rows(48).to_dense(torch.float64)
        (row_count, column_count), rows = rows.shape, rows - rows.mean(0)
        rows = rows.div_(rows.square().mean(0).sqrt_()).nan_to_num_(0.0, 0.0, 0.0)
        first, second = torch.triu_indices(row_count, row_count, 1, device=rows.device)
        products = (rows @ rows.T)[first, second]
        scaled_variance = products.sub_(products.mean()).square_().mean() / column_count
        return torch.stack((scaled_variance, torch.ones_like(scaled_variance))).nan_to_num_(0.0) * (
            row_count > 16
        )

    def compute_even_moments(self, row_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each column's mean square and mean fourth power on about `row_count` rows, and a one.

        Their ratio is the square of the column's typical large value, however rare that is.
        """
        rows = self._select_strided_rows(row_count)
        ones = torch.ones((rows.shape[0], 1), dtype=torch.float64, device=rows.device)
        squares = rows.compute_abs_power(2, torch.float64)
        return *squares.compute_moments(ones / len(ones)), ones.mean()

    def _select_strided_rows(self, approximate_count: int) -> Design:
        return self.design.select_rows(
            slice(None, None, self.design.shape[0] // approximate_count | 1)
        )

    def with_dtype(self, dtype: torch.dtype) -> "Shard":
        return replace(self, loss=replace(self.loss, dtype=dtype))

    def with_extended_precision(self) -> "Shard":
        design = ExtendedDesign(self.design.to_dense(torch.float64).clone(), self.design.device)
        return replace(self, design=design)

    def with_columns(self, index: Tensor, excluded_params: Tensor | None) -> "Shard":
        """`excluded_params` holds the omitted columns' coefficients, or is None if all are zero."""
        design = self.design.select_columns(index.to(self.design.device))
        loss = (self if excluded_params is None else self.with_offsets(excluded_params)).loss
        return Shard(design, loss, replace(self.layout, feature_count=len(index)))

    def with_offsets(self, params: Tensor) -> "Shard":
        """Add the logits of `params` to those of every model."""
        offsets = torch.cat([block.forward(block.design, params) for block in self.blocks])
        return replace(self, loss=self.loss.with_offsets(offsets))

    def subsample(self, stride: int) -> "Shard":
        rows = slice(None, None, stride)
        return Shard(self.design.select_rows(rows), self.loss.select_rows(rows), self.layout)

    def sample_by_class(self, fraction: float, class_totals: Tensor) -> "Shard":
        """An importance sample that oversamples rare classes."""
        importance = class_totals.to(self.design.device).rsqrt()[self.loss.labels.long()]
        weights = self.loss.weights
        return self._sample_by_importance(
            importance if weights is None else importance * weights, fraction
        )

    def sample_by_curvature(self, point: Point, fraction: float) -> "Shard":
        """An importance sample for estimating the Hessian at `point`."""
        importance = torch.cat(
            [
                block.compute_curvature(point).compute_output_curvature().sum(1)
                for block in self.blocks
            ]
        )
        squared_norms = self.squared_row_norms
        return self._sample_by_importance(
            importance if squared_norms is None else importance * squared_norms, fraction
        )

    def _sample_by_importance(self, importance: Tensor, fraction: float) -> "Shard":
        index, sampling_weights = sample_distinct_indices(
            importance, max(1, round(fraction * len(importance)))
        )
        loss = self.loss.select_rows(index).with_weights(sampling_weights)
        return Shard(self.design.select_rows(index), loss, self.layout)

    @cached_property
    def squared_row_norms(self) -> Tensor | None:
        """Squared norms of the standardised rows, which are large for outliers and rare columns.

        None if a sample's kurtosis indicates neither, which saves a pass.
        """
        second_moment, fourth_moment, _ = self.compute_even_moments(500)
        if (fourth_moment < _MAX_REGULAR_KURTOSIS * second_moment.square()).all():
            return None
        precision = second_moment.clamp_min_(1e-200).reciprocal_()
        squared_norms = torch.cat(
            [
                block.design.compute_abs_power(2, torch.float64).multiply(precision)
                for block in self.blocks
            ]
        )
        # Clamp so that no single row dominates the sample.
        squared_norms = squared_norms[:, 0].clamp_max_(200.0 * len(second_moment))
        return squared_norms.add_(squared_norms.mean() + 1e-30)  # mix with uniform sampling


def get_block_row_count(design: Design, logit_count: int) -> int:
    """The maximum number of rows in a block."""
    statistics = design.statistics
    if design.device.type != "cpu":
        width = max(logit_count, 1 if statistics.is_sparse else design.shape[1])
        requested = max(statistics.row_count * width // _MIN_GPU_BLOCKS, _SMALL_BLOCK_ENTRIES)
        requested = min(requested, get_options().gpu_block_entries)
        return max(get_scratch_entry_count(design.device, requested) // width, 1)
    if statistics.is_sparse:
        return MAX_COPIED_ENTRIES // logit_count
    block_bytes = get_options().cpu_block_bytes
    rows_by_bytes = block_bytes * statistics.row_count // max(statistics.byte_count, 1)
    # Each block returns a whole gradient, which must be small relative to the block.
    return min(max(rows_by_bytes, 64 * logit_count), max(_CPU_BLOCK_LOGITS // logit_count, 256))
