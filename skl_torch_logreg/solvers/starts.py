"""Reduced problems whose solutions initialise the solver. They do not affect the optimum."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..objective.penalty import Penalty
from ..objective.tolerance import Tolerance
from ..operators.data import LocalData
from ..operators.dense import DenseDesign
from ..operators.row_space import compute_dual_coef, factorize_design
from ..operators.shard import Shard
from .costs import TYPICAL_CG_ITERATIONS, Costs
from .objective import Objective


@dataclass
class Subproblem:
    objective: Objective
    tolerance: Tolerance
    max_iterations: int
    to_full_params: Callable[[Tensor], Tensor] = Tensor.clone
    start: Tensor | None = None


def create_subproblem(objective: Objective, tolerance: Tolerance) -> Subproblem | None:
    return _create_sample_subproblem(objective) or _create_row_space_subproblem(
        objective, tolerance
    )


def _create_sample_subproblem(objective: Objective) -> Subproblem | None:
    """If rows far outnumber parameters, a loose fit on a sample saves the first full passes."""
    data, parameter_count = objective.data, objective.layout.size
    sample_size = max(data.statistics.row_count // 32, 2000, 15 * parameter_count)
    is_latency_bound = (
        Costs(data.statistics, data.layout).evaluation_cost < 4 * data.statistics.latency
    )
    if data.statistics.row_count < 12 * sample_size or is_latency_bound:
        return None
    sample_data, layout = data.sample_by_class(sample_size), objective.layout
    # A rare column has one or two nonzeros in the sample, so its coefficient is ill-determined. A
    # ridge equivalent to about one such row bounds its effect on the logits.
    second_moments, fourth_moments = sample_data.sum_shards(Shard.compute_even_moments)
    ridge = objective.penalty.ridge.clone()
    layout.split(ridge)[0].add_((fourth_moments / second_moments).nan_to_num_(0.0, 0.0), alpha=4.0)
    sample_objective = Objective(sample_data, replace(objective.penalty, ridge=ridge))
    return Subproblem(
        sample_objective,
        Tolerance(parameter_count / sample_size / 4, requires_certificate=False),
        8,
    )


def _create_row_space_subproblem(objective: Objective, tolerance: Tolerance) -> Subproblem | None:
    """The reduction of `operators.row_space`, for a wide problem with a ridge penalty."""
    data, layout, penalty = objective.data, objective.layout, objective.penalty
    row_count, feature_count = data.statistics.row_count, layout.feature_count
    costs = Costs(data.statistics, layout)
    is_cheaper = costs.row_space_cost < TYPICAL_CG_ITERATIONS / 2 * costs.evaluation_cost
    if not (feature_count >= max(2 * row_count, 200) and is_cheaper and penalty.is_smooth):
        return None
    ridge, intercept_ridge = layout.split(penalty.ridge)
    if not isinstance(data, LocalData) or data.statistics.is_sparse or not ridge.all():
        return None
    design, inverse_ridge = data.shard.design, ridge[:, :1].reciprocal()
    cholesky_factor = factorize_design(design, inverse_ridge[:, 0].sqrt())
    reduced_layout = replace(layout, feature_count=row_count)
    reduced_design = DenseDesign(cholesky_factor.contiguous(), design.device)
    shard = Shard(reduced_design, replace(data.shard.loss, dtype=torch.float64), reduced_layout)
    reduced_data = replace(
        data,
        shard=shard,
        layout=reduced_layout,
        statistics=reduced_design.statistics,
        dtype=torch.float64,
    )
    unit_ridge = Penalty(
        reduced_layout.join(ridge.new_ones(row_count, layout.output_count), intercept_ridge)
    )

    def to_full_params(params: Tensor) -> Tensor:
        coef, intercept = reduced_layout.split(params)
        row_weights = compute_dual_coef(cholesky_factor, coef).to(data.dtype)
        return layout.join(design.multiply_transposed(row_weights) * inverse_ridge, intercept)

    reduced = Objective(replace(reduced_data, center=None), unit_ridge)
    return Subproblem(
        reduced,
        Tolerance(tolerance.relative / 1e4, requires_certificate=False),
        100,
        to_full_params,
    )
