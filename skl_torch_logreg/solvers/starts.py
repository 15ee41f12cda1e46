"""Reduced problems whose solutions initialise the solver. They do not affect the optimum."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..objective.penalty import Penalty
from ..objective.tolerance import Tolerance
from ..operators.data import LocalData
from ..operators.dense import DenseDesign
from ..operators.row_space import compute_dual_coef, factorize_design
from ..operators.shard import Shard
from .costs import TYPICAL_CG_ITERATIONS, Costs
from .objective import Objective, State

# Minimises an objective to a tolerance, within a number of iterations, from a start or from None.
type Solve = Callable[[Objective, Tolerance, int, Tensor | None], State]
type Start = tuple[Tensor, Tolerance]  # the parameters, and the tolerance of their reduced problem


def solve_on_sample(objective: Objective, solve: Solve) -> Start | None:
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
    second_moments, fourth_moments, _ = sample_data.sum_shards(Shard.compute_even_moments, 4000)
    ridge = objective.penalty.ridge.clone()
    layout.split(ridge)[0].add_((fourth_moments / second_moments).nan_to_num_(0.0, 0.0), alpha=4.0)
    sample_objective = Objective(sample_data, replace(objective.penalty, ridge=ridge))
    tolerance = Tolerance(parameter_count / sample_size / 4, requires_certificate=False)
    return solve(sample_objective, tolerance, 8, None).params, tolerance


def solve_in_row_space(objective: Objective, tolerance: Tolerance, solve: Solve) -> Start | None:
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
    reduced_data = replace(data.with_dtype(torch.float64), shard=shard, layout=reduced_layout)
    unit_ridge = Penalty(
        reduced_layout.join(ridge.new_ones(row_count, layout.output_count), intercept_ridge)
    )
    reduced = Objective(
        replace(reduced_data, statistics=shard.design.statistics, center=None), unit_ridge
    )
    reduced_tolerance = Tolerance(tolerance.relative / 1e4, requires_certificate=False)
    coef, intercept = reduced_layout.split(solve(reduced, reduced_tolerance, 100, None).params)
    dual_coef = compute_dual_coef(cholesky_factor, coef).to(data.dtype)
    coef = design.multiply_transposed(dual_coef) * inverse_ridge
    return layout.join(coef, intercept), reduced_tolerance
