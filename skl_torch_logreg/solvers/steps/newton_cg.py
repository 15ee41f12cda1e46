"""Truncated Newton (Newton-CG), which needs only Hessian-vector products."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from ...objective.tuning import TUNING
from ...operators.tensors import read_scalars, scale_problems
from ..certificate import estimate_duality_gap
from ..conjugate_gradients import CGState, run_conjugate_gradients
from ..objective import Objective, State
from ..precision import Float64RequiredError, Precision
from ..preconditioners.base import Preconditioner
from ..preconditioners.diagonal import DiagonalPreconditioner
from .base import Step

_MAX_CG_ITERATIONS = {torch.float32: 300, torch.float64: 1000}
# The diagonal overestimates the joint curvature of columns that overlap in few rows, as in text.
_DIAGONAL_LOSS_SCALE = 0.1
# In Hessian-vector products. A rare column's curvature can change 100-fold at a nearly constant
# objective value.
_MAX_SPARSE_DIAGONAL_AGE, _MAX_DENSE_DIAGONAL_AGE = 8, 40


class NewtonCG(Step):
    max_forcing_term = 0.5

    def __init__(
        self, objective: Objective, precision: Precision, blocks: Preconditioner | None = None
    ) -> None:
        """Without `blocks`, the preconditioner is a diagonal."""
        super().__init__(objective)
        self._dtype = precision.hessian_products
        is_sparse = objective.data.statistics.is_sparse
        max_age = _MAX_SPARSE_DIAGONAL_AGE if is_sparse else _MAX_DENSE_DIAGONAL_AGE
        self.preconditioner = blocks or DiagonalPreconditioner(
            objective, self._dtype, _DIAGONAL_LOSS_SCALE, max_age
        )
        self._product_count = 0  # of the last direction
        self._inverse_ridge = objective.penalty.ridge.reciprocal().nan_to_num_(posinf=0.0)

    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        objective = self.objective
        self.preconditioner.update(state, 0.0, self._product_count)
        scale = state.value**0.5  # prevents float32 underflow for a small objective value
        rhs = scale_problems(state.gradient, -1 / scale).to(self._dtype)
        pruning_threshold = self.preconditioner.compute_pruning_threshold()
        point = replace(state.point, pruning_threshold=pruning_threshold)
        multiply = partial(objective.multiply_hessian, point)
        max_iterations, solve = _MAX_CG_ITERATIONS[self._dtype], self.preconditioner.solve
        should_stop = partial(self._should_stop_cg, target_gap / state.value / 2)
        cg_state = run_conjugate_gradients(multiply, solve, rhs, max_iterations, should_stop)
        self.total_cost += cg_state.iteration_count * self.costs.evaluation_cost
        self._product_count = cg_state.iteration_count
        if self._dtype == torch.float32 and cg_state.iteration_count in (0, max_iterations):
            raise Float64RequiredError
        return scale_problems(
            objective.layout.center_class_coefficients(cg_state.solution.double()), scale
        )

    def estimate_gap(self, before: State, after: State, predicted_decrease: Any) -> Any:
        if after.params.ndim > 1:  # this is the only certificate of a batch
            return estimate_duality_gap(self.objective, after)
        if predicted_decrease > 0.01 * after.value:
            return predicted_decrease
        gradient = (after.gradient * after.value**-0.5).to(self._dtype)
        return vecdot(gradient, self.preconditioner.solve(gradient)).item() / 2 * after.value

    def _should_stop_cg(self, relative_target_gap: float, cg_state: CGState) -> bool:
        """Nash's truncation test, with a forcing term that decreases near the optimum.

        CG also stops once the residual's duality gap under the ridge is within the target.
        """
        forcing_term = np.minimum(self.max_forcing_term, 3 * cg_state.decrease**0.25)
        if np.mean(cg_state.has_slowed(forcing_term)) >= TUNING.batch_quorum:
            return True
        if (
            np.any(cg_state.remaining_decrease > relative_target_gap)
            or not self.objective.has_full_ridge
        ):
            return False
        (doubled_gap,) = read_scalars(cg_state.residual.square().double() @ self._inverse_ridge)
        return bool(np.all(doubled_gap <= 2 * relative_target_gap))
