"""Matrix-free minimisation of a penalised quadratic model, by Hessian-vector products."""

from functools import partial

import torch
from torch import Tensor

from ...objective.group_penalty import GroupPenalty
from ...objective.tuning import TUNING
from ...operators.tensors import read_scalars
from ..conjugate_gradients import CGState, run_conjugate_gradients
from ..objective import Objective, State
from ..preconditioners.diagonal import MIN_CURVATURE, CenteredDiagonal

_TRIAL_STEP_SIZES = (1.0, 0.3, 0.1)
_MAX_BACKTRACKS = 10


class ImplicitQuadratic:
    """Alternates proximal gradient steps with conjugate gradients, in centred coordinates.

    Proximal gradient steps identify the parameters at zero or at a bound, but converge slowly on
    correlated columns. With those parameters fixed, conjugate gradients solve the linear system.
    """

    def __init__(self, objective: Objective, state: State) -> None:
        self._objective, self._penalty, self._point = objective, objective.penalty, state.point
        point = objective.apply_curvature_floor(state, MIN_CURVATURE)
        self._diagonal = CenteredDiagonal(objective, point, torch.float64)
        self._centering = self._diagonal.centering
        self._params = self._start = state.params
        self._gradient = self._centering.to_centered_gradient(state.gradient.clone())
        self._decrease = 0.0
        self._lipschitz_estimate = 2.0  # the largest curvature seen, relative to the diagonal
        self.product_count = 0

    def minimize(self, relative_decrease: float, is_final: bool, max_gradient_steps: int) -> Tensor:
        """Minimise until an outer iteration adds less than `relative_decrease` of the total.

        Unless `is_final`, convergence of the proximal gradient steps also ends the loop.
        """
        for _ in range(TUNING.max_rounds):
            previous_decrease = self._decrease
            if self._run_proximal_gradient(relative_decrease, max_gradient_steps) and not is_final:
                break
            self._minimize_on_free_set(relative_decrease)
            if self._decrease - previous_decrease <= relative_decrease * self._decrease:
                break
        return self._centering.to_original_params(self._zero_empty_columns() - self._start)

    def _zero_empty_columns(self) -> Tensor:
        """Empty columns have no curvature to set a step size, so only the lasso acts on them."""
        lasso = self._penalty.lasso
        if lasso is None:
            return self._params
        is_empty = (self._diagonal.inverse == 0) & (self._gradient.abs() < lasso)
        return self._penalty.clip(self._params.masked_fill(is_empty, 0.0))

    def _multiply_hessian(self, vector: Tensor) -> Tensor:
        self.product_count += 1
        step = self._centering.to_original_params(vector.clone()).to(self._objective.data.dtype)
        return self._centering.to_centered_gradient(
            self._objective.multiply_hessian(self._point, step).double()
        )

    def _compute_model_change(self, step: Tensor, gradient_after: Tensor) -> Tensor:
        """The change in the model over `step`."""
        smooth_change = step.dot(gradient_after + self._gradient) / 2
        return smooth_change + self._penalty.compute_lasso_change(self._params, step)

    def _run_proximal_gradient(self, relative_decrease: float, max_gradient_steps: int) -> bool:
        """Accelerated proximal gradient (FISTA) with restarts. Return True on convergence.

        The gradient is affine, so it is extrapolated together with the parameters.
        """
        extrapolated, extrapolated_gradient, steps_since_restart = self._params, self._gradient, 0
        for _ in range(max_gradient_steps):
            step_sizes = self._diagonal.inverse / self._lipschitz_estimate
            params = self._penalty.apply_proximal_operator(
                extrapolated.addcmul(step_sizes, extrapolated_gradient, value=-1), step_sizes
            )
            proximal_step = params - extrapolated
            gradient_change = self._multiply_hessian(proximal_step)
            gradient, step = extrapolated_gradient + gradient_change, params - self._params
            model_change, assumed_curvature, actual_curvature = read_scalars(
                self._compute_model_change(step, gradient),
                _compute_scaled_squared_norm(proximal_step, step_sizes),
                proximal_step.dot(gradient_change),
            )
            if not assumed_curvature > 0:
                break
            self._lipschitz_estimate *= max(0.9, 1.1 * actual_curvature / assumed_curvature)
            if model_change >= 0:
                extrapolated = self._params
                extrapolated_gradient = self._gradient
                steps_since_restart = 0
                continue
            steps_since_restart += 1
            momentum = steps_since_restart / (steps_since_restart + 3)
            extrapolated = params.add(step, alpha=momentum)
            extrapolated_gradient = gradient.lerp(self._gradient, -momentum)
            self._params = params
            self._gradient = gradient
            self._decrease = self._decrease - model_change
            if (
                steps_since_restart >= 3
                and -model_change * steps_since_restart <= relative_decrease * self._decrease
            ):
                return True
        return False

    def _minimize_on_free_set(self, relative_decrease: float) -> None:
        direction = self._solve_free_set(relative_decrease)
        max_feasible_step = self._penalty.compute_max_step(self._params, direction) * (1 + 1e-14)
        # A projected step can fix many parameters at once. The longest feasible step always
        # decreases the model, unless the norms of groups curve too much along it.
        backtrack_count = _MAX_BACKTRACKS if isinstance(self._penalty, GroupPenalty) else 0
        for step_size in (
            *(step_size for step_size in _TRIAL_STEP_SIZES if step_size > max_feasible_step),
            *(min(max_feasible_step, 1.0) * 0.3**count for count in range(backtrack_count + 1)),
        ):
            params = self._penalty.project_onto_orthant(
                self._params, self._params.add(direction, alpha=step_size)
            )
            step = params - self._params
            gradient = self._multiply_hessian(step).add_(self._gradient)
            if (model_change := self._compute_model_change(step, gradient).item()) < 0:
                self._params = params
                self._gradient = gradient
                self._decrease = self._decrease - model_change
                return

    def _solve_free_set(self, relative_decrease: float) -> Tensor:
        """The Newton step in the parameters that are strictly inside their orthant."""
        lower, upper = self._penalty.compute_orthant_bounds(self._params)
        is_in_free_set = (lower < self._params) & (self._params < upper)
        rhs = (
            self._penalty.compute_violation(self._params, self._gradient).mul(is_in_free_set).neg_()
        )
        inverse = self._diagonal.inverse * is_in_free_set

        def compute_infeasibility(step: Tensor) -> Tensor:
            """The decrease that lies outside the bounds, which projection will remove."""
            new_params = self._params + step
            return _compute_scaled_squared_norm(
                new_params - new_params.clamp(lower, upper), inverse
            )

        norm_hessian = self._penalty.compute_norm_hessian(self._params)

        def multiply(vector: Tensor) -> Tensor:
            product = self._multiply_hessian(vector)
            return product if norm_hessian is None else product.add_(norm_hessian.multiply(vector))

        def should_stop(cg_state: CGState) -> bool:
            has_slowed = cg_state.has_slowed(relative_decrease, self._decrease)
            return has_slowed or cg_state.monitored_value > cg_state.decrease

        solve = (
            inverse.mul if norm_hessian is None else partial(norm_hessian.solve_shifted, inverse)
        )
        return run_conjugate_gradients(
            multiply, solve, rhs, TUNING.max_cg_iterations, should_stop, compute_infeasibility
        ).solution


def _compute_scaled_squared_norm(vector: Tensor, inverse: Tensor) -> Tensor:
    return vector.dot((vector / inverse).nan_to_num_(0.0, 0.0, 0.0))
