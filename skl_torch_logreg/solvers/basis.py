"""A change of variables that orthogonalises nearly collinear columns.

The Hessian squares the condition number of X. Two timestamps that agree to eight digits give a
Hessian that is singular in float64, although their difference may carry the signal. Each such
column is replaced by its least-squares residual on the others, computed from X before any Gram
matrix is formed. Iterating this is as accurate as a QR factorisation of X, and leaves the other
columns, which may be sparse, unchanged.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..objective.errors import OutlierError, OutOfRangeError
from ..objective.layout import Layout
from ..objective.penalty import Penalty
from ..operators.data import Data
from ..operators.shard import Block, Point, Shard
from .factorization import MIN_PIVOT, compute_pivoted_cholesky

# Columns that agree to this relative tolerance are collinear. Using their difference would need
# coefficients whose cancellation exceeds float64 precision.
COLLINEARITY_TOLERANCE = 1e-12
_MIN_INDEPENDENT_PIVOT = 1e-6  # a column with a smaller pivot is replaced
_MAX_PASSES = 4  # each resolves three more digits
_COLUMN_CHUNK_SIZE = 64
_NEGLIGIBLE_RIDGE_FACTOR = 1e-30  # unlike zero, it keeps the columns penalised
_OUTLIER_RATIO = 1e4  # of a row's magnitude to the first percentile of the nonzero magnitudes
_EXPONENT_COUNT = 2100  # of float64, subnormal numbers included


@dataclass(eq=False)
class Basis:
    """The new columns are `[X, 1] @ transform`. The column of ones is never replaced."""

    layout: Layout
    transform: Tensor
    inverse: Tensor
    squared_norms: Tensor  # weighted, of the original columns
    is_replaced: Tensor
    is_null: Tensor  # new columns that contain only rounding error, and are treated as zero
    is_fixed: Tensor  # null columns that are not exactly zero, so steps must not move along them

    @property
    def replacement(self) -> tuple[Tensor, Tensor] | None:
        """The indices of the columns to replace, and the linear combinations that replace them."""
        indices = (self.is_replaced & ~self.is_null).nonzero()[:, 0]
        return (indices, self.transform[:, indices]) if len(indices) else None

    def select_null_columns(self, parameter_mask: Tensor) -> "Basis":
        """The same basis, in which only the columns of `parameter_mask` can be null."""
        is_selected = self.layout.reduce_to_columns(parameter_mask)
        return replace(
            self, is_null=self.is_null & is_selected, is_fixed=self.is_fixed & is_selected
        )

    def to_original_params(self, params: Tensor) -> Tensor:
        return params + self._transform_update @ params[self._replaced_indices]

    def transform_gradient(self, raw: Tensor) -> Tensor:
        """A gradient, or each column of a matrix, with respect to the new parameters."""
        return raw.index_add(0, self._replaced_indices, self._transform_update.T @ raw)

    def inverse_transform_gradient(self, transformed: Tensor) -> Tensor:
        """The inverse of `transform_gradient`."""
        return transformed.index_add(
            0, self._replaced_indices, self._inverse_update.T @ transformed
        )

    def transform_denoised_gradient(self, raw: Tensor, ridge_gradient: Tensor | None) -> Tensor:
        """As `transform_gradient`, but null columns keep only the `ridge_gradient` term."""
        if ridge_gradient is None:
            return self.transform_gradient(raw).masked_fill_(self.null_parameter_mask, 0.0)
        return torch.where(
            self.null_parameter_mask,
            self.transform_gradient(ridge_gradient) * ~self.fixed_parameter_mask,
            self.transform_gradient(raw),
        )

    def remove_null_space_noise(self, raw: Tensor, ridge_gradient: Tensor | None) -> Tensor:
        """Subtract from the gradient `raw` its rounding error along the null columns."""
        return raw - self.inverse_transform_gradient(
            self.transform_gradient(raw) - self.transform_denoised_gradient(raw, ridge_gradient)
        )

    def compute_rounding_error_bound(self, raw: Tensor, params: Tensor) -> float:
        """Bound the decrease from fixing a different column of each collinear set.

        Such models differ by multiples of the rounding error, up to the magnitude of their terms.
        """
        per_parameter = self.layout.expand_to_parameters
        terms = self.transform_gradient(per_parameter(self.squared_norms) * params)
        coefficient_ranges = terms / per_parameter(self.squared_norms @ self.transform.square())
        decreases = self.transform_gradient(raw) * coefficient_ranges
        return 2 * decreases[self.fixed_parameter_mask].abs().sum().item()

    def transform_diagonal_hessian(self, diagonal: Tensor) -> Tensor:
        """Transform a Hessian that is diagonal in the raw parameters to the new ones."""
        return self.transform_gradient(self.transform_gradient(diagonal.diag()).T)

    @cached_property
    def null_parameter_mask(self) -> Tensor:
        return self.layout.expand_to_parameters(self.is_null)

    @cached_property
    def fixed_parameter_mask(self) -> Tensor:
        return self.layout.expand_to_parameters(self.is_fixed)

    @cached_property
    def _replaced_indices(self) -> Tensor:
        return self.layout.expand_to_parameters(self.is_replaced).nonzero()[:, 0]

    @cached_property
    def _transform_update(self) -> Tensor:
        return self._expand_update(self.transform)

    @cached_property
    def _inverse_update(self) -> Tensor:
        return self._expand_update(self.inverse)

    def _expand_update(self, matrix: Tensor) -> Tensor:
        """The replaced columns of `matrix` minus the identity, repeated for each output."""
        indices, layout = self.is_replaced.nonzero()[:, 0], self.layout
        update = matrix[:, indices].contiguous()
        update[indices, torch.arange(len(indices), device=indices.device)] -= 1
        rows = torch.kron(update, update.new_ones(layout.output_count).diag())
        repeats = layout.intercept_count // layout.output_count
        return torch.cat((rows[: layout.coef_count], rows[layout.coef_count :].repeat(repeats, 1)))


def find_basis(data: Data, penalty: Penalty, point: Point) -> Basis:
    """Find a well-conditioned basis for the columns, with the row weights at `point`.

    The collinearity test compares norms, which a few rows can dominate. In that case it is repeated
    with those rows scaled down. `OutlierError` is raised if the results differ, unless they do so
    only because `point` has saturated the other rows, or because the ridge then outweighs them.
    Nor is it raised for a heavy tail, whose rows are too small to hide the others by rounding.
    """
    basis, robust = _find_bases(data, penalty, point, _OUTLIER_RATIO)
    if robust is None:
        return basis
    penalty = replace(penalty, ridge=penalty.ridge * _NEGLIGIBLE_RIDGE_FACTOR)
    unsaturated = Point(point.params, min_curvature=1.0)
    if _find_bases(data, penalty, unsaturated, 1 / COLLINEARITY_TOLERANCE)[1] is not None:
        raise OutlierError
    return replace(robust, squared_norms=basis.squared_norms)


def _find_bases(
    data: Data, penalty: Penalty, point: Point, min_ratio: float
) -> tuple[Basis, Basis | None]:
    """The basis, and the one with outliers scaled down if that has fewer null columns.

    Only a dependency whose magnitudes span more than `min_ratio` is examined.
    """
    resolution = COLLINEARITY_TOLERANCE * data.rounding_scale
    basis = _orthogonalize(data, penalty, point, resolution)
    if not basis.is_null.any():
        return basis, None
    # The columns that take part in each dependency, and the magnitudes of their coefficients.
    combinations = basis.transform[:, basis.is_null].abs()
    contributions = combinations * basis.squared_norms.sqrt()[:, None]
    combinations *= contributions > _MIN_INDEPENDENT_PIVOT * contributions.amax(0)
    counts = data.sum_blocks(_count_exponents, combinations).cumsum(1)
    percentiles = (counts < counts[:, -1:] / 100).sum(1) - _EXPONENT_COUNT // 2
    maxima = (counts < counts[:, -1:]).sum(1) - _EXPONENT_COUNT // 2
    has_outliers = maxima - percentiles > math.log2(min_ratio)
    if not has_outliers.any():
        return basis, None
    limits = _OUTLIER_RATIO * percentiles.double().exp2()
    clipped = data.map_shards(_scale_down_outliers, (combinations / limits)[:, has_outliers])
    robust = _orthogonalize(clipped, penalty, Point(point.params, point.min_curvature), resolution)
    return basis, robust if robust.is_null.sum() < basis.is_null.sum() else None


def _orthogonalize(data: Data, penalty: Penalty, point: Point, resolution: float) -> Basis:
    layout = data.layout
    gram = data.sum_blocks(_compute_gram, point, None)
    has_underflowed = (
        (gram.diagonal() == 0) & (gram[-1] != 0) & layout.reduce_to_columns(penalty.is_unpenalized)
    )
    if has_underflowed.any() or not gram.isfinite().all():
        raise OutOfRangeError
    squared_norms, ridge = gram.diagonal().clone(), layout.reduce_to_columns(penalty.ridge)
    noise = resolution**2 * squared_norms + _compute_input_noise(data, penalty, squared_norms)
    identity = torch.ones_like(squared_norms).diag()
    masks = gram.new_zeros(3, len(gram), dtype=torch.bool)
    basis = Basis(layout, identity, identity.clone(), squared_norms, *masks)
    gram.diagonal().add_(ridge)
    for _ in range(_MAX_PASSES + 1 if data.rounding_scale < 1 else _MAX_PASSES):
        dependent = _replace_dependent_columns(basis, gram, noise)
        if not len(dependent):
            break
        residual_squares = data.sum_blocks(
            _compute_squared_norms, point, basis.transform[:, dependent]
        )
        squares = basis.transform[:, dependent].square()
        ridge_squares = ridge @ squares
        is_noise = residual_squares + ridge_squares <= noise @ squares
        is_exact = residual_squares <= resolution**2 * squared_norms @ squares
        basis.is_fixed[dependent] = is_noise & ~(is_exact & (ridge_squares == 0))
        basis.is_null[dependent] = is_noise | (
            is_exact & (residual_squares <= MIN_PIVOT[gram.dtype] * ridge_squares)
        )
        if basis.is_null[dependent].all():
            break
        gram = data.sum_blocks(_compute_gram, point, basis.replacement)
        gram += basis.transform.T @ (ridge[:, None] * basis.transform)
    return basis


def _compute_input_noise(data: Data, penalty: Penalty, squared_norms: Tensor) -> Tensor:
    """The part of each unpenalised column's squared norm that may be rounding error in X.

    Without a penalty, a fit could otherwise depend on the least significant bits of float32 input.
    """
    uncentered_squares = squared_norms.clone()
    if data.center is not None:
        uncentered_squares[:-1] += data.center.square() * squared_norms[-1]
    is_free = data.layout.reduce_to_columns(penalty.is_unpenalized)
    is_free[-1] = False  # ones are exact
    return (8 * data.resolution) ** 2 * uncentered_squares * is_free


def _compute_magnitudes(block: Block, combinations: Tensor) -> Iterator[Tensor]:
    """`abs([X, 1]) @ combinations`, a few columns at a time."""
    absolute = block.design.compute_abs_power(1, torch.float64)
    chunks = combinations.to(absolute.device).split(_COLUMN_CHUNK_SIZE, dim=1)
    return (absolute.multiply_affine(chunk) for chunk in chunks)


def _count_exponents(block: Block, combinations: Tensor) -> Tensor:
    """For each combination, a histogram of the binary exponents of its nonzero magnitudes."""
    histograms = []
    for magnitudes in _compute_magnitudes(block, combinations):
        bins = magnitudes.T.frexp().exponent.long() + _EXPONENT_COUNT // 2
        is_counted = block.loss.apply_sample_weight(magnitudes).T > 0
        empty = bins.new_zeros(len(bins), _EXPONENT_COUNT)
        histograms.append(empty.scatter_add_(1, bins.clamp_(0), is_counted.long()))
    return torch.cat(histograms)


def _scale_down_outliers(shard: Shard, combinations: Tensor) -> Shard:
    """Reweight each row as if it were scaled until none of its magnitudes exceeds one."""
    row_maxima = [
        torch.stack([chunk.amax(1) for chunk in _compute_magnitudes(block, combinations)]).amax(0)
        for block in shard.blocks
    ]
    return replace(shard, loss=shard.loss.with_weights(torch.cat(row_maxima).clamp_min_(1.0) ** -2))


def _replace_dependent_columns(basis: Basis, gram: Tensor, noise: Tensor) -> Tensor:
    """Replace each nearly dependent column by its least-squares residual. Return their indices."""
    is_used = ~basis.is_null
    is_used[-1] = (gram[-1, -1] > 0) & (basis.layout.intercept_count > 0)
    used, transform = is_used.nonzero()[:, 0], basis.transform
    propagated_noise = noise @ transform.square() if basis.is_replaced.any() else noise
    scale = (
        (gram.diagonal() + propagated_noise / _MIN_INDEPENDENT_PIVOT).rsqrt_().nan_to_num_(0.0, 0.0)
    )
    scale[-1] *= 2  # so that the column of ones is the first pivot
    used_gram = gram if is_used.all() else gram.index_select(0, used).index_select(1, used)
    scaled = (used_gram * scale[used]).mul_(scale[used, None])
    order, upper, combinations = compute_pivoted_cholesky(
        scaled.numpy(force=True), _MIN_INDEPENDENT_PIVOT
    )
    independent, dependent = used[torch.from_numpy(order).to(used.device)].tensor_split(
        (len(upper),)
    )
    if not len(dependent):
        return dependent
    coefficients = torch.from_numpy(combinations).to(gram.device)
    coefficients = (coefficients * scale[independent, None] / scale[dependent]).nan_to_num_(
        0.0, 0.0, 0.0
    )
    transform[:, dependent] -= transform[:, independent] @ coefficients
    basis.inverse[independent] += coefficients @ basis.inverse[dependent]
    basis.is_replaced[dependent] = True
    return dependent


def _compute_gram(block: Block, point: Point, replacement: tuple[Tensor, Tensor] | None) -> Tensor:
    return block.transform_design(replacement).compute_grams(block.compute_influence(point))[0]


def _compute_squared_norms(block: Block, point: Point, combinations: Tensor) -> Tensor:
    weights, design = block.compute_influence(point)[:, 0], block.design.load(torch.float64)
    chunks = combinations.split(_COLUMN_CHUNK_SIZE, dim=1)
    return torch.cat([weights @ design.multiply_affine(chunk).square_() for chunk in chunks])
