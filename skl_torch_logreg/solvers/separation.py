"""Detection of separation: a recession direction, along which no row's loss increases."""

from dataclasses import replace

import torch
from torch import Tensor

from ..objective.tensor_math import compute_row_medians
from ..operators.shard import Block, Point
from .factorization import compute_damped_cholesky, solve
from .objective import Objective, State

_NEGLIGIBLE_FRACTION = 1e-7  # of the objective
_SATURATED_MARGIN = 18.0  # above this, a row's residual may be below the gradient's rounding error
# A candidate direction's small entries mostly come from the finite part of the solution, so it is
# tested with entries below each of these fractions of the largest effect set to zero.
_CUTOFFS = (1e-3, 1e-6, 0.0, 0.1, 1.0)
# Thresholds for (negative, positive) margins, relative to the absolute terms of a row's logit. The
# first pair tolerates those small entries. The others apply where large terms cancel.
_MARGIN_TOLERANCES = ((1e-9, 1e-6), (1e-12, 1e-9), (0.0, 1e-12))


class SeparationTest:
    """Monitors a fit for separation.

    The test runs only while the logits keep changing with a negligible decrease in the objective,
    which is transient if the optimum is finite.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.features: Tensor | None = None  # the separating features, once detected
        self.max_step_size = float("inf")
        self._suspect_step_count = 0

    def update(
        self, before: State, after: State, predicted_decrease: float, step_size: float
    ) -> None:
        objective, step = self._objective, after.params - before.params
        if self.features is not None or not objective.may_separate:
            return
        is_loss_negligible = after.value < _NEGLIGIBLE_FRACTION * objective.null_value
        if after.value < _NEGLIGIBLE_FRACTION**2 * objective.null_value:
            # Every probability has rounded to one, so more distant bounds have no effect.
            objective = Objective(objective.data, replace(objective.penalty, bounds=None))
        if is_loss_negligible:
            self.features = find_separating_features(objective, after.params)
        is_decrease_negligible = (
            is_loss_negligible or predicted_decrease < _NEGLIGIBLE_FRACTION * after.value
        )
        if (
            self.features is None
            and is_decrease_negligible
            and objective.data.sum_blocks(_count_changed_logits, before.point, after.point)
        ):
            self._suspect_step_count += 1
            self.features = find_separating_features(objective, step)
            # A step may still reduce large positive margins, and is then inconclusive.
            if self._suspect_step_count % 4 == 0:
                self.check_recession_direction(after.params)
        # Step sizes above 1 overshoot in the finite part of the solution. A unit step converges
        # there, so that the next direction is accurate enough to prove separation.
        should_limit_step = self._suspect_step_count and step_size > 1 and self.features is None
        self.max_step_size = 1.0 if should_limit_step else float("inf")

    def check_optimum(self, state: State, has_relaxed_rows: bool) -> None:
        """Test a converged `state`, since the gap is also small far along a recession direction."""
        objective = self._objective
        if objective.may_separate and (
            has_relaxed_rows or objective.data.sum_blocks(_count_saturated_margins, state.point)
        ):
            self.check_recession_direction(state.params)

    def check_recession_direction(self, params: Tensor) -> None:
        objective, layout = self._objective, self._objective.layout
        if self.features is not None or not objective.may_separate:
            return
        unpenalized = layout.find_features(objective.penalty.is_unpenalized)
        if objective.costs.restrict(len(unpenalized)).can_factorize:
            indices = layout.get_parameter_indices(unpenalized)
            restricted = objective.restrict_to_features(unpenalized, params)
            recession_direction = torch.zeros_like(params).index_copy_(
                0, indices, compute_recession_direction(restricted, params[indices])
            )
            self.features = find_separating_features(objective, recession_direction)


def _count_changed_logits(block: Block, start: Point, end: Point) -> Tensor:
    return block.loss.apply_sample_weight(
        (block.compute_logits(end) - block.compute_logits(start)).abs_() > 0.5
    ).count_nonzero()


def _count_saturated_margins(block: Block, point: Point) -> Tensor:
    return (
        block.loss.compute_margins(block.compute_logits(point)) > _SATURATED_MARGIN
    ).count_nonzero()


def find_separating_features(objective: Objective, candidate: Tensor) -> Tensor | None:
    """If `candidate` yields a recession direction, return its features by decreasing effect."""
    layout, penalty, data = objective.layout, objective.penalty, objective.data
    is_unbounded = penalty.is_unpenalized
    if penalty.bounds is not None:
        lower, upper = penalty.bounds
        # With many classes, a softmax shift can point any direction to the unbounded side.
        is_increasing = candidate > 0 if layout.output_count == 1 else upper.isinf()
        is_unbounded = is_unbounded & torch.where(is_increasing, upper, lower).isinf()
    candidate = candidate * is_unbounded
    if layout.output_count > 1:  # softmax is shift-invariant; the median gives the most zeros
        coefficient_matrix = candidate.view(-1, layout.output_count)
        candidate = (coefficient_matrix - compute_row_medians(coefficient_matrix)).view(-1)
    effects = candidate.abs() * _compute_squared_norms(objective).sqrt()
    max_effect = layout.split(effects)[0].max()
    for cutoff in _CUTOFFS:
        direction = candidate * (effects >= cutoff * max_effect)
        negative_counts, positive_counts = data.sum_blocks(_count_margins, direction)
        if ((positive_counts > 0) & (negative_counts == 0)).any():
            feature_effects = layout.split(effects)[0].amax(1)
            reported_count = int((feature_effects >= max(cutoff, 1e-3) * max_effect).sum())
            return feature_effects.topk(reported_count).indices
    return None


def compute_recession_direction(objective: Objective, params: Tensor) -> Tensor:
    """Project `params` onto the Hessian's numerical null space, by inverse iteration.

    A second pass, further along that direction, removes the curvature of the separated rows.
    """
    damping = 1e-10 * _compute_squared_norms(objective) + 1e-300
    direction = torch.zeros_like(params)
    for _ in range(2):
        hessian = objective.compute_hessian(Point(params + 5 * direction), torch.float64)
        if not hessian.isfinite().all():  # thresholds have crossed
            break
        cholesky_factor = compute_damped_cholesky(hessian + damping.diag())
        direction = params
        for _ in range(8):
            direction = solve(cholesky_factor, direction * damping)
    return direction


def _compute_squared_norms(objective: Objective) -> Tensor:
    """The sum of squares of the column that each parameter multiplies."""
    return objective.layout.expand_to_parameters(
        objective.data.sum_blocks(_compute_column_squares)[:, 0]
    )


def _compute_column_squares(block: Block) -> Tensor:
    """For each column, and then for a column of ones."""
    row_mask = block.loss.get_row_weights().sign()
    return torch.cat((block.design.compute_squared_sums(row_mask), row_mask.sum(0, keepdim=True)))


def _count_margins(block: Block, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of negative and of positive margins, under each pair of tolerances."""
    margins = block.loss.compute_margins(block.forward(block.design, direction))
    margins *= block.loss.get_row_weights().sign()
    terms = block.forward(block.design.compute_abs_power(1, torch.float64), direction.abs())
    row_scales = terms.amax(1, keepdim=True)
    negative_counts = [(margins < -limit * row_scales).sum() for limit, _ in _MARGIN_TOLERANCES]
    positive_counts = [(margins > limit * row_scales).sum() for _, limit in _MARGIN_TOLERANCES]
    return torch.stack(negative_counts), torch.stack(positive_counts)
