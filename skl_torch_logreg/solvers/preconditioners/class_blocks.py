"""A block-Jacobi preconditioner for dense problems, with one block per class."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from ...objective.centering import Centering
from ...objective.tuning import TUNING
from ...operators.sampling import sample_capped_indices
from ...operators.shard import Block, Point, Shard
from ...operators.tensors import MAX_COPIED_ENTRIES, matmul
from ..costs import MAX_EXPLICIT_PARAMS
from ..factorization import invert
from ..objective import Objective, State
from ..precision import Precision
from .base import Preconditioner
from .principal_directions import compute_principal_directions

_SAMPLES_PER_DIRECTION = 6
_MAX_PRODUCTS_PER_STEP = 40
_SHRINKAGE = 0.003  # towards the pooled covariance, since a sampled block can be singular


class ClassBlocks(Preconditioner):
    """The Hessian without the coupling between classes, in the principal directions of X.

    Each class centres the features at their curvature-weighted mean, and estimates a dense block on
    the leading directions. The trailing directions use a diagonal.
    """

    is_well_scaled = False

    def __init__(self, objective: Objective, precision: Precision, is_newton: bool = False) -> None:
        """Conjugate gradients need current blocks, whereas L-BFGS learns their changes."""
        self._objective, self._dtype, self._is_newton = objective, precision.hessians, is_newton
        self._rank = objective.cache.grown_rank or _select_rank(objective)
        self._value_at_last_build = float("inf")
        self._iterations_since_build = 20

    def update(self, state: State, predicted_decrease: float, solve_count: int) -> bool:
        self._iterations_since_build += solve_count
        value_ratio = state.value / self._value_at_last_build
        if self._is_newton:
            min_iterations = 0 if value_ratio < 0.99 else 20
        else:
            min_iterations = 5 if value_ratio < 0.95 else 20
        has_grown = self._is_newton and self._grow_rank(solve_count)
        if self._iterations_since_build < min_iterations and not has_grown:
            return False
        self._build(state)
        return True

    def _grow_rank(self, product_count: int) -> bool:
        """Double the rank if one step's products have cost much more than a build.

        Columns that few rows use can separate those rows, and no diagonal captures that.
        """
        objective, layout = self._objective, self._objective.layout
        rank = min(2 * self._rank, layout.feature_count)
        build_passes = (self._rank / _compute_one_pass_rank(objective)) ** 3
        is_worthwhile = product_count > _MAX_PRODUCTS_PER_STEP + build_passes
        if (
            rank == self._rank
            or not is_worthwhile
            or layout.output_count * rank**2 > MAX_EXPLICIT_PARAMS**2
        ):
            return False
        self._rank = objective.cache.grown_rank = rank
        return True

    def compute_pruning_threshold(self) -> float:
        """The curvature at which a typical row's Hessian term is negligible beside the ridge."""
        ridge = self._objective.layout.split(self._objective.penalty.ridge)[0][:, 0]
        squared_norm = (self._basis.column_variances / ridge).nan_to_num_(0.0).sum()
        return squared_norm.reciprocal().nan_to_num_(0.0, 0.0).item() * TUNING.negligible_curvature

    def solve(self, vector: Tensor) -> Tensor:
        layout, directions, rank = self._objective.layout, self._basis.directions, self._rank
        # Normalise to avoid overflow and underflow in float32.
        norm = torch.linalg.vector_norm(vector).clamp_min_(torch.finfo(vector.dtype).tiny)
        unit_vector = self._centering.to_centered_gradient((vector / norm).to(directions.dtype))
        coef, intercept = layout.split(unit_vector)
        rotated = matmul(coef.T, directions)
        leading = torch.bmm(rotated[:, None, :rank], self._leading_inverses)[:, 0]
        rotated.mul_(self._tail_inverses)[:, :rank] = leading
        coef = matmul(rotated, directions.T).T
        step = layout.join(
            coef, intercept / self._intercept_curvatures if layout.intercept_count else intercept
        )
        return self._centering.to_original_params(step).to(vector.dtype).mul_(norm)

    def _build(self, state: State) -> None:
        objective, rank, point = self._objective, self._rank, state.point
        data, layout = objective.data, objective.layout
        is_first = self._value_at_last_build == float("inf")
        bases = objective.cache.principal_directions
        if self._dtype not in bases:  # they change little with the point or the ridge
            bases[self._dtype] = compute_principal_directions(objective, state, self._dtype)
        basis = self._basis = bases[self._dtype]
        self._value_at_last_build = state.value
        # The first steps change the curvature the most.
        self._iterations_since_build = 2 if is_first else 0
        dtype = basis.directions.dtype
        ridge, intercept_ridge = layout.split(objective.penalty.ridge.to(dtype))
        sample_size = _SAMPLES_PER_DIRECTION * rank // (2 if self._is_newton else 1)
        max_logit_count = max(MAX_COPIED_ENTRIES, data.statistics.stored_count // 16)
        row_count = min(
            sample_size * max(layout.output_count // 2, 8), max_logit_count // layout.output_count
        )
        sample = data.sample_by_curvature(point, row_count)
        sample_fraction = sample_size / sample.statistics.row_count
        leading = basis.directions[:, :rank].contiguous()
        totals, sums, blocks = sample.sum_shards(
            _compute_class_moments, point, leading, sample_fraction
        )
        totals += torch.finfo(dtype).eps * totals.max()
        blocks += leading.T @ (leading * ridge[:, :1])
        self._centering = Centering(layout, None)
        if layout.intercept_count:
            self._intercept_curvatures = totals + intercept_ridge
            self._centering = Centering(layout, sums.T / self._intercept_curvatures)
            projected_sums = sums @ leading
            blocks -= (
                projected_sums[:, :, None]
                * (projected_sums / self._intercept_curvatures[:, None])[:, None, :]
            )
        loss_diagonal = totals[:, None] * basis.variances
        blocks.diagonal(0, 1, 2).add_(
            loss_diagonal[:, :rank], alpha=_SHRINKAGE / (30 if objective.cache.grown_rank else 1)
        )
        self._leading_inverses = _invert_blocks(blocks)
        ridge_diagonal = ridge[:, 0] @ basis.directions.square()
        # The more classes there are, the fewer of the trailing directions each one's rows span.
        tail_damping = layout.output_count**0.4
        self._tail_inverses = ridge_diagonal.add(loss_diagonal, alpha=tail_damping).reciprocal_()


def _compute_one_pass_rank(objective: Objective) -> float:
    """The number of leading directions for which a build costs about one pass over X."""
    cost_per_class = objective.costs.evaluation_cost / objective.layout.output_count
    return float((6 * cost_per_class) ** (1 / 3))


def _select_rank(objective: Objective) -> int:
    rank = max(48, min(160, int(_compute_one_pass_rank(objective))))
    return min(objective.layout.feature_count, rank)


def _invert_blocks(blocks: Tensor) -> Tensor:
    cholesky_factors, info = torch.linalg.cholesky_ex(blocks)
    identity = torch.eye(blocks.shape[1], dtype=blocks.dtype, device=blocks.device)
    if info.any():  # indefinite from rounding error: fall back to a diagonal
        cholesky_factors[info > 0] = blocks[info > 0].abs().sum(2, keepdim=True).sqrt() * identity
    return invert(cholesky_factors)


def _compute_class_curvatures(block: Block, point: Point) -> Tensor:
    sample_weight = block.loss.get_row_weights().to(block.loss.dtype)
    return block.compute_curvature(point).compute_block_weights(sample_weight)


def _compute_class_moments(
    shard: Shard, point: Point, leading: Tensor, sample_fraction: float
) -> tuple[Tensor, ...]:
    """For each class, the weighted sums of 1, of x, and of the outer products of x's projection."""
    (row_count, column_count), norms = shard.design.shape, shard.squared_row_norms
    sample_size = max(1, round(sample_fraction * row_count))
    curvatures = torch.cat([_compute_class_curvatures(block, point).T for block in shard.blocks], 1)
    # Classes are taken in groups, whose samples need little memory beside X.
    max_entries = max(MAX_COPIED_ENTRIES, row_count * column_count // 8)
    group_size = max_entries // max(sample_size * column_count, 4 * row_count)
    moments = []
    for group in curvatures.to(leading.dtype).split(max(group_size, 1)):
        importance = group.clone() if norms is None else group * norms.to(group.dtype)
        indices, weights = sample_capped_indices(importance, sample_size)
        weights *= group.gather(1, indices)
        is_sampled = indices.new_zeros(row_count).index_fill_(0, indices.view(-1), 1)
        rows = shard.design.select_rows(is_sampled.nonzero()[:, 0]).to_dense(leading.dtype)
        indices = is_sampled.cumsum(0).sub_(1)[indices]
        sums = embedding_bag(indices, rows, mode="sum", per_sample_weights=weights)
        scaled = embedding(indices, matmul(rows, leading)).mul_(weights.sqrt()[..., None])
        moments.append((weights.sum(1), sums, scaled.mT @ scaled))
    return tuple(map(torch.cat, zip(*moments, strict=True)))
