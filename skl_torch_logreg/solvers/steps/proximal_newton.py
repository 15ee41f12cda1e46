"""Proximal Newton method for lasso penalties and bounds."""

from dataclasses import replace

import torch
from torch import Tensor

from ...objective.formulas import update_damping
from ...objective.layout import Layout
from ..factorization import DAMPING
from ..newton_system import FreeSetSystem
from ..objective import Objective, State
from ..proximal.explicit import minimize_exactly, minimize_explicit_model
from ..proximal.implicit import ImplicitQuadratic
from ..proximal.working_set import WorkingSet
from .base import Step
from .stiff_block import apply_stiff_block_correction


class ProximalNewton(Step):
    """Each direction minimises a quadratic model, plus the penalty, on a working set.

    `is_exact` disables row sampling and early termination.
    """

    def __init__(self, objective: Objective, is_exact: bool = False) -> None:
        super().__init__(objective)
        self._working_set, self._is_exact = WorkingSet(objective), is_exact
        self._uses_working_set = (
            self.costs.estimate_hessian_cost(_get_min_sample_size(objective.layout))
            > 3 * self.costs.evaluation_cost
        )
        self._last_decrease, self._convergence_rate = float("inf"), 0.0
        self._is_near_optimum = False
        self._damping = 0.0
        self._slow_step_count = self._product_count = 0  # of implicit models
        self._sample_size = 0  # of the next Hessian's sample

    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        if self._uses_working_set:
            self._working_set.update(state)
        restricted_state = self._working_set.restrict_state(state)
        point = self.objective.apply_curvature_floor(restricted_state, self._damping)
        restricted_state = replace(restricted_state, point=point)
        objective = self._working_set.objective
        self._is_near_optimum = self._last_decrease < 3e-3 * state.value
        step = self._minimize_model(objective, restricted_state)
        if objective.layout.output_count > 1:
            # Only the penalty varies along the softmax null space, so minimise there separately.
            new_params = restricted_state.params + step
            new_params += objective.penalty.compute_optimal_class_shifts(
                new_params, objective.layout.output_count
            )
            step = new_params - restricted_state.params
        return self._working_set.expand_step(step)

    def estimate_gap(self, before: State, after: State, predicted_decrease: float) -> float:
        fraction = (before.value - after.value) / (predicted_decrease + 1e-300)
        self._damping = update_damping(self._damping, fraction, predicted_decrease / before.value)
        # The predicted decrease is unbounded if the model has no curvature.
        predicted_decrease = min(predicted_decrease, before.value)
        self._convergence_rate = min(predicted_decrease / (self._last_decrease + 1e-300), 1.0)
        self._last_decrease = predicted_decrease
        # The exponent assumes superlinear convergence.
        return predicted_decrease * (self._convergence_rate or 1.0) ** 1.5

    def _minimize_model(self, objective: Objective, state: State) -> Tensor:
        self.costs = costs = objective.costs
        if self._is_exact and costs.can_factorize:
            self.total_cost += costs.estimate_exact_step_cost()
            return minimize_exactly(objective, state, state.params)
        # Switch to an explicit Hessian once the products have cost as much as a few of those.
        products_cost = (10 + self._product_count / 4) * (costs.evaluation_cost + 50_000)
        min_sample_size = _get_min_sample_size(objective.layout)
        if (
            not costs.can_factorize
            or costs.estimate_float32_hessian_cost(min_sample_size) > products_cost
        ):
            return self._minimize_implicit_model(objective, state)
        is_slow = self._is_near_optimum and self._convergence_rate > 0.1
        self._sample_size = max(self._sample_size * (2 if is_slow else 1), min_sample_size)
        self.total_cost += costs.estimate_hessian_cost(self._sample_size)
        if costs.has_costly_hessian:
            objective = objective.sample_rows(state.point, self._sample_size)
        hessian = objective.compute_hessian(state.point, torch.float64)
        hessian.diagonal().mul_(1 + DAMPING)  # nonsingular even with duplicate columns
        model = FreeSetSystem(hessian), state.params
        relative_decrease = min(0.01, (self._last_decrease / state.value) ** 0.5)
        return minimize_explicit_model(
            objective, state, *model, relative_decrease, self._is_near_optimum
        )

    def _minimize_implicit_model(self, objective: Objective, state: State) -> Tensor:
        model = ImplicitQuadratic(objective, state)
        if self._is_exact or (self._is_near_optimum and self._convergence_rate > 0.2):
            self._slow_step_count += 1
        relative_decrease = 0.1 / (1 + self._slow_step_count) ** 2
        is_final = self._last_decrease < 0.1 * state.value
        # Near the end, few parameters still enter or leave, so first-order steps add little.
        step = model.minimize(
            relative_decrease, is_final, max_gradient_steps=3 if self._is_near_optimum else 10
        )
        self._product_count += model.product_count
        self.total_cost += model.product_count * self.costs.evaluation_cost
        return apply_stiff_block_correction(objective, state, step) if self._is_exact else step


def _get_min_sample_size(layout: Layout) -> int:
    return 20 * (layout.feature_count + 10) * layout.output_count
