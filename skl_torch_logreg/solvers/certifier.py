"""Selection of the cheapest duality gap certificate that is likely to meet the tolerance."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .certificate import compute_certificate, estimate_duality_gap
from .costs import Costs
from .objective import Objective, State
from .preconditioners.diagonal import find_stiff_features

_GAP_SAFETY_FACTOR = 3.0  # the ratio of a full-data certificate to a step's gap estimate
_MIN_ROWS_PER_PARAMETER = 20  # in a sample
_MAX_PREDICTED_STEPS = 10  # one step's convergence rate is too noisy to extrapolate further


@dataclass(frozen=True)
class StopProposal:
    """A step's proposal to stop. It only determines which certificates are attempted."""

    cost_budget: float  # the cost of the last step, which a certificate may also spend
    estimated_gap: float = 0.0
    convergence_rate: float = 1.0  # the ratio of the gaps after and before the last step


class GapCertifier:
    """Computes certificates and stores the best certified lower bound on the minimum.

    A certificate that needs a Hessian may cost more than iterating until a cheaper one passes, so
    it is computed only if the past or expected cost of those iterations exceeds its own.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.lower_bound: Any = 0.0  # the loss and the penalty are nonnegative
        self.has_exact_certificate_failed = False  # in the last call of `certify_gap`
        self.has_relaxed_rows = False  # the last certificate saturated some rows' logits
        self._cost_budget, self._max_stride = 0.0, math.inf

    def can_certify(self, params: Tensor) -> bool:
        objective = self._objective
        return objective.is_convex and (
            objective.costs.can_factorize
            or self._get_costs(self._find_unpenalized_features(params)).can_factorize
        )

    def certify_gap(
        self,
        state: State,
        evaluate_in_float64: Callable[[State], State],
        target_gap: float,
        proposal: StopProposal,
    ) -> bool:
        self._cost_budget += proposal.cost_budget
        self.has_exact_certificate_failed = False
        for features, stride in self._generate_candidates(state, target_gap, proposal):
            if np.all(
                self._update_lower_bound(evaluate_in_float64(state), target_gap, features, stride)
                <= target_gap
            ):
                return True
            self._max_stride = stride // 4 if stride > 1 else self._max_stride
            # With a lasso, failure often only means that the active set is still changing.
            self.has_exact_certificate_failed = (
                stride == 1 and len(features) > 0 and self._objective.penalty.is_smooth
            )
        return False

    def compute_relative_gap(self, state: State, value: Any) -> Any:
        """Bound the relative gap of `value`. Certifies `state` if there is no lower bound yet."""
        if not np.any(self.lower_bound):
            self._update_lower_bound(
                state, state.value, self._find_unpenalized_features(state.params), 1
            )
        gap, objective = 1 - self.lower_bound / np.maximum(value, state.value), self._objective
        return add_rounding_margin(gap, objective.data.resolution * objective.may_separate)

    def _update_lower_bound(
        self, state: State, target_gap: float, features: Tensor, stride: int
    ) -> float:
        gap, self.has_relaxed_rows = compute_certificate(
            self._objective, state, target_gap, features, stride
        )
        self.lower_bound = np.maximum(self.lower_bound, state.value - gap)
        return gap

    def _generate_candidates(
        self, state: State, target_gap: float, proposal: StopProposal
    ) -> Iterator[tuple[Tensor, int]]:
        """Yield (features, row stride) for the Newton step, from cheapest to most reliable."""
        objective, unpenalized = self._objective, self._find_unpenalized_features(state.params)
        gap_ratio = float(np.max(estimate_duality_gap(objective, state) / target_gap))
        if objective.data.problem_shape:  # the other certificates need one problem's Hessian
            yield from [(unpenalized, 1)] if gap_ratio <= 1 else []
            return
        gap_slack = (
            target_gap / (_GAP_SAFETY_FACTOR * proposal.estimated_gap)
            if proposal.estimated_gap > 0
            else math.inf
        )
        if gap_ratio <= 1 and not len(unpenalized):
            # Far from the optimum, a subsampled step is too long. Stride 1 costs one pass.
            yield from (
                (unpenalized, stride)
                for stride in sorted({self._select_stride(unpenalized, math.inf), 1})[::-1]
            )
        if gap_slack < 1:
            return
        if gap_ratio <= 1 and len(unpenalized):
            # At the maximum stride, this is the cheapest possible certificate.
            is_cheapest = self._select_stride(unpenalized, gap_slack) == self._select_stride(
                unpenalized, math.inf
            )
            yield from self._yield_if_within_budget(
                unpenalized, gap_slack, math.inf if is_cheapest else 0.0
            )
        remaining_steps = (
            min(math.log(gap_ratio, 1 / proposal.convergence_rate), _MAX_PREDICTED_STEPS)
            if 0 < proposal.convergence_rate < 1 < gap_ratio
            else 0.0
        )
        active = self._find_active_features(state.params)
        if not self._get_costs(active).can_factorize:
            has_large_budget = self._cost_budget > 10 * objective.costs.evaluation_cost
            active = find_stiff_features(objective, state) if has_large_budget else unpenalized
            remaining_steps = 0.0
        if len(active) > len(unpenalized):
            yield from self._yield_if_within_budget(
                active, gap_slack, remaining_steps and remaining_steps * proposal.cost_budget
            )

    def _yield_if_within_budget(
        self, features: Tensor, gap_slack: float, expected_cost: float
    ) -> Iterator[tuple[Tensor, int]]:
        stride = self._select_stride(features, gap_slack)
        costs = self._get_costs(features)
        cost = costs.estimate_exact_step_cost(stride)
        if not self._objective.penalty.is_smooth:
            cost += costs.qr_cost
        if cost <= max(self._cost_budget, expected_cost):
            self._cost_budget = max(self._cost_budget - cost, 0.0)
            yield features, stride

    def _select_stride(self, features: Tensor, gap_slack: float) -> int:
        """Stride k makes the step k times longer, and so the bound k times looser."""
        costs = self._get_costs(features)
        if self._objective.costs.has_cheap_hessian:
            return 1
        min_row_count = _MIN_ROWS_PER_PARAMETER * (costs.layout.size + 10)
        max_stride = min(costs.statistics.row_count // min_row_count, gap_slack, self._max_stride)
        # Odd, because rows often come in pairs. Gathering sparse rows has an extra cost.
        return (
            int(max_stride - 1) | 1 if max_stride >= (8 if costs.statistics.is_sparse else 1) else 1
        )

    def _get_costs(self, features: Tensor) -> Costs:
        return self._objective.costs.restrict(len(features))

    def _find_unpenalized_features(self, params: Tensor) -> Tensor:
        """The features that every certificate's Newton step must include."""
        penalty = self._objective.penalty
        if not self._objective.may_separate:
            return params.new_empty(0, dtype=torch.int64)
        return self._objective.layout.find_features(
            penalty.is_unpenalized & penalty.compute_free_set_mask(params)
        )

    def _find_active_features(self, params: Tensor) -> Tensor:
        penalty = self._objective.penalty
        if penalty.is_smooth:
            return torch.arange(self._objective.layout.feature_count, device=params.device)
        return self._objective.layout.find_features(penalty.compute_free_set_mask(params))


def add_rounding_margin(relative_gap: Any, resolution: float) -> Any:
    """Increase a certified gap, or an array of them, by the certificate's own rounding error.

    The margin also covers treating unpenalised columns as collinear to within `resolution`.
    """
    return np.minimum(np.maximum(1.01 * relative_gap, max(80 * resolution, 8 * math.ulp(1.0))), 1.0)
