"""A preconditioner for problems with more rows than columns: the Hessian of a sample of them."""

import math

from torch import Tensor

from ..basis import Basis
from ..costs import Costs
from ..newton_system import SmoothSystem, find_basis_at_state
from ..objective import Objective, State
from ..precision import Precision
from .base import Preconditioner

_MAX_REBUILD_INTERVAL = 12  # iterations, so that several builds fit into the default max_iter


class SampledHessian(Preconditioner):
    """With m rows, an iteration shrinks the gap by about n_features / m.

    If convergence is much slower, the Hessian is rebuilt from twice as many rows, so the limit is
    Newton's method. The rebuild interval grows with the cost of a build.
    """

    def __init__(self, objective: Objective, precision: Precision) -> None:
        self._objective, self._dtype = objective, precision.hessians
        self._sample_size = get_initial_sample_size(objective.costs)
        self._basis: Basis | None = None
        self._last_decrease, self._iterations_until_rebuild = math.inf, 0.0
        self._is_built = False

    def update(self, state: State, predicted_decrease: float, solve_count: int) -> bool:
        expected_rate = self._objective.layout.feature_count / self._sample_size
        is_slow = predicted_decrease > min(max(2 * expected_rate, 0.1), 0.5) * self._last_decrease
        self._last_decrease = predicted_decrease
        self._iterations_until_rebuild -= 1
        if self._is_built and (self._iterations_until_rebuild > 0 or not is_slow):
            return False
        self._sample_size *= 2 if self._is_built else 1
        self._system = self._build_system(state)
        self._is_built = True
        self._last_decrease = math.inf
        # Defer the next build until the iterations have cost half as much as this one.
        pass_count = self._objective.costs.estimate_sampled_hessian_passes(self._sample_size)
        self._iterations_until_rebuild = min(pass_count / 2, _MAX_REBUILD_INTERVAL)
        return True

    def solve(self, vector: Tensor) -> Tensor:
        return self._system.solve(vector)

    def _build_system(self, state: State) -> SmoothSystem:
        sample = self._objective.sample_rows(state.point, self._sample_size)
        if self._basis is None:
            hessian = sample.compute_hessian(state.point, self._dtype)
            if system := SmoothSystem.from_hessian(sample, hessian, self._dtype):
                return system
            # Use all rows, to distinguish collinear columns from those that are zero in the sample.
            self._basis = find_basis_at_state(self._objective, state)
        return SmoothSystem.from_basis(sample, state, self._basis)


def get_initial_sample_size(costs: Costs) -> int:
    """Enough rows to estimate the Hessian, or more if they cost under a fifth of a pass."""
    layout = costs.layout
    is_dense_single_output = layout.output_count == 1 and not costs.statistics.is_sparse
    min_rows = (6 if is_dense_single_output else 20 * min(layout.output_count, 3)) * (
        layout.feature_count + 10
    )
    min_rows = max(min_rows, 20 * layout.intercept_count)  # ordinal models need every level
    cost_per_row = (costs.estimate_hessian_cost(2) - costs.estimate_hessian_cost(1)) or 1.0
    return max(
        min_rows,
        min(int(0.2 * costs.evaluation_cost / cost_per_row), costs.statistics.row_count // 16),
    )
