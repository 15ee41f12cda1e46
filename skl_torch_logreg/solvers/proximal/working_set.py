"""Working set selection for lasso penalties and bounds."""

import torch
from torch import Tensor

from ...objective.tuning import TUNING
from ...operators.shard import Block, Point
from ...operators.tensors import read_scalars
from ..objective import Objective, State


class WorkingSet:
    """The nonzero features, and those with the largest KKT violations."""

    def __init__(self, full_objective: Objective) -> None:
        self._full_objective = full_objective
        self.objective = full_objective  # restricted to the selected features
        self._features: Tensor | None = None  # None selects all features
        self._scales: Tensor | None = None

    def update(self, state: State) -> None:
        full_objective, layout = self._full_objective, self._full_objective.layout
        is_selected = full_objective.complete_groups(layout.split(state.params)[0].any(1))
        violations = layout.sum_per_feature(
            full_objective.penalty.compute_violation_at_zero(state.gradient)
        )
        is_candidate = is_selected | (violations > 0)
        is_included = is_candidate if self._features is None else is_candidate[self._features]
        counts = read_scalars(*map(torch.count_nonzero, (is_selected, is_candidate, is_included)))
        nonzero_count, candidate_count, included_count = map(int, counts)
        violator_count = candidate_count - nonzero_count
        max_added = max(
            TUNING.min_working_set,
            nonzero_count,
            min(violator_count, full_objective.data.statistics.row_count) // 10,
        )
        if violator_count > max_added:
            scaled_violations = violations.masked_fill_(is_selected, 0.0).mul_(
                self._get_column_scales(state)
            )
            is_selected.index_fill_(
                0, scaled_violations.topk(max_added, sorted=False).indices, True
            )
            self._restrict(full_objective.complete_groups(is_selected))
        elif (
            included_count < candidate_count
            or self.objective.layout.feature_count > 1.3 * candidate_count + 20
        ):
            is_candidate[0] |= candidate_count == 0  # the set is never empty
            self._restrict(is_candidate)

    def restrict_state(self, state: State) -> State:
        if self._features is None:
            return state
        point = Point(state.params[self._parameter_indices])
        return State(point, state.value, state.gradient[self._parameter_indices])

    def expand_step(self, step: Tensor) -> Tensor:
        """Scatter `step` from the selected features into a full parameter vector."""
        if self._features is None:
            return step
        return step.new_zeros(self._full_objective.layout.size).index_copy_(
            0, self._parameter_indices, step
        )

    def _restrict(self, is_selected: Tensor) -> None:
        full_objective, features = self._full_objective, is_selected.nonzero()[:, 0]
        if len(features) > 0.7 * len(is_selected):
            self._features, self.objective = None, full_objective
            return
        self._features = features
        self._parameter_indices = full_objective.layout.get_parameter_indices(features)
        self.objective = full_objective.restrict_to_features(features)

    def _get_column_scales(self, state: State) -> Tensor:
        """Inverse column norms, which make the violations scale-invariant."""
        if self._scales is None:
            squares = self._full_objective.data.sum_blocks(
                Block.compute_hessian_diagonal, state.point
            )
            self._scales = squares.sum(1).clamp_(1e-300, 1e300).rsqrt_()
        return self._scales
