"""The duality gap of `objective.formulas` in float64, for every model, penalty and device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..objective import tensor_math
from ..objective.formulas import (
    DIVERGENCE_FACTOR,
    MAX_LOGIT_CHANGE,
    SUMMATION_ERROR,
    compute_dual_shrinkage,
)
from ..objective.losses import SATURATING_LOGIT
from ..operators.shard import Block, Point, Shard
from ..operators.tensors import read_scalars, scale_problems
from .basis import Basis
from .factorization import compute_damped_cholesky, solve
from .newton_system import FreeSetSystem, SmoothSystem, regularize_softmax_null_space
from .objective import Objective, State

_MAX_REFINEMENTS = 4
_MAX_RELAXATIONS = 6


class Certificate(NamedTuple):
    gap: Any  # a float, or with a problem axis an array
    is_relaxed: bool  # some almost perfectly predicted rows were saturated


def compute_certificate(
    objective: Objective, state: State, target_gap: float, features: Tensor, stride: int = 1
) -> Certificate:
    """Bound the gap by a Newton step in the intercepts and `features` on every `stride`-th row.

    Near separation the step would make some dual probabilities negative. Sending those logits to
    infinity can only lower the loss, so the relaxed problem's minimum is also a lower bound.
    """
    assert objective.data.dtype == torch.float64
    relaxed, relaxed_state = objective, state
    for _ in range(_MAX_RELAXATIONS):
        gap, rejected_step = _compute_duality_gap(
            relaxed, relaxed_state, target_gap, features, stride
        )
        if rejected_step is None or stride > 1 or not len(features):
            break
        data = relaxed.data.map_shards(_saturate_logits, relaxed_state.point, *rejected_step)
        relaxed = Objective(data, objective.penalty)
        relaxed_state = relaxed.evaluate(state.params)
        if not state.value - relaxed_state.value <= target_gap:
            break
    gap += abs(state.value - relaxed_state.value)
    # The objective is never negative, which also covers a gap that is infinite or NaN.
    return Certificate(np.fmin(state.value, gap), relaxed is not objective)


def _compute_duality_gap(
    objective: Objective, state: State, target_gap: float, features: Tensor, stride: int
) -> tuple[Any, tuple[Tensor, float] | None]:
    """Return (gap, None), or (inf, (step, limit)) if `step` changes a logit beyond `limit`."""
    penalty, params, point = objective.penalty, state.params, state.point
    subsampled = Objective(objective.data.subsample(stride), penalty)
    newton = (
        _create_feature_system(subsampled, state, features)
        if len(features)
        else _create_intercept_system(subsampled, state)
    )
    norm_hessian = penalty.compute_norm_hessian(newton.thresholded_params)
    gradient = state.gradient
    updated_params = params
    step_norm = 0.0
    max_logit_change = MAX_LOGIT_CHANGE
    is_intercept_step = not len(features) and objective.layout.intercept_count > 0
    for _ in range(_MAX_REFINEMENTS if len(features) else 1):
        # Iterative refinement: each step corrects the cancellation error of the previous one.
        ridge_gradient, max_logit_change = penalty.ridge * updated_params, max_logit_change / 2
        penalty_change = penalty.ridge * (updated_params - params)
        if norm_hessian is not None:
            penalty_change += norm_hessian.multiply(updated_params - params)
        residual = penalty.compute_violation(newton.thresholded_params, gradient + penalty_change)
        step = newton.compute_step(residual, ridge_gradient)
        compact_step = step[..., newton.indices] if is_intercept_step else step
        squared_norm, exceeded_count, gradient_change = subsampled.data.sum_blocks(
            _apply_step, point, compact_step, is_intercept_step, max_logit_change
        )
        host_squared_norm, exceeds_limit = read_scalars(squared_norm, exceeded_count)
        if np.all(exceeds_limit):
            return float("inf"), (step, max_logit_change)
        gradient = gradient + gradient_change
        updated_params = updated_params + step
        step_norm = step_norm + abs(host_squared_norm) ** 0.5
        divergence = DIVERGENCE_FACTOR * step_norm**2
        corrected_gradient, rounding_error_bound = newton.remove_rounding_error(gradient)
        gap = divergence + _compute_fenchel_gap(objective, state, corrected_gradient)
        gap = np.where(exceeds_limit, np.inf, gap + rounding_error_bound)
        if np.all((gap <= target_gap) | (divergence > target_gap)):
            break
    return gap, None


def _compute_fenchel_gap(objective: Objective, state: State, gradient: Tensor) -> Any:
    """The duality gap without the divergence. `gradient` is c plus the ridge's own gradient."""
    penalty, params = objective.penalty, state.params
    if penalty.lasso is None:
        return read_scalars(penalty.compute_penalty_gap(params, gradient))[0]
    shrinkage = compute_dual_shrinkage(tensor_math, penalty.compute_dual_scale(gradient))
    gradient = gradient.lerp(penalty.ridge * params, shrinkage)
    loss = state.value - penalty.compute_value(params)
    return read_scalars(shrinkage[..., 0] * loss + penalty.compute_penalty_gap(params, gradient))[0]


def estimate_duality_gap(objective: Objective, state: State) -> Any:
    """Estimate `compute_certificate` for a step in the unpenalised parameters only."""
    gradient = state.gradient.masked_fill(objective.penalty.is_unpenalized, 0.0)
    return _compute_fenchel_gap(objective, state, gradient)


@dataclass
class _DualNewtonSystem:
    """The Newton system that gives the dual point, and the rounding error of its gradient."""

    objective: Objective
    params: Tensor
    thresholded_params: Tensor  # `params` with negligible entries set to zero
    indices: Tensor | slice
    solve: Callable[[Tensor, Tensor], Tensor]
    gradient_error: Tensor  # a bound, at `indices` or for every parameter
    basis: Basis | None = None

    def compute_step(self, residual: Tensor, ridge_gradient: Tensor) -> Tensor:
        step, indices = torch.zeros_like(residual), self.indices
        step[..., indices] = self.solve(residual[..., indices], ridge_gradient[..., indices]).neg_()
        return step

    def remove_rounding_error(self, gradient: Tensor) -> tuple[Tensor, float]:
        """Shrink each component of `gradient` by at most its rounding error.

        Return the result and a bound on the effect of that perturbation, which the caller adds to
        the duality gap. The bound is large only where the terms of the logits cancel.
        """
        layout, penalty, indices = self.objective.layout, self.objective.penalty, self.indices
        gradient, rounding_error_bound = gradient.clone(), 0.0
        if self.basis is not None and self.objective.may_separate:
            # A penalty bounds the decrease along collinear columns, so only free ones are exempt.
            basis = self.basis.select_null_columns(penalty.is_unpenalized[indices])
            rounding_error_bound = basis.compute_rounding_error_bound(
                gradient[indices], self.params[indices]
            )
            gradient[indices] = basis.remove_null_space_noise(
                gradient[indices], penalty.ridge[indices] * self.params[indices]
            )
        if layout.output_count > 1 and self.objective.has_free_intercepts:
            intercepts = gradient[..., layout.coef_count :]
            intercepts -= intercepts.mean(-1, keepdim=True)  # each row's residuals sum to zero
        violation = penalty.compute_violation(self.thresholded_params, gradient)
        abs_params = self.params.abs()
        # Up to the ridge gradient, a violation adds less to the Fenchel gap than to this bound.
        excess = violation.abs().addcmul_(penalty.ridge, abs_params, value=-1).relu_()
        perturbation = excess.clamp_max_(self.gradient_error).copysign_(violation)
        if self.basis is not None and self.basis.is_null.any():
            # The optimum can lie far along penalised columns that differ only in their last digits.
            basis = self.basis.select_null_columns(~penalty.is_unpenalized[indices])
            perturbation[indices] = basis.remove_null_space_noise(perturbation[indices], None)
        gradient.sub_(perturbation)
        (perturbation_bound,) = read_scalars(torch.linalg.vecdot(perturbation.abs(), abs_params))
        return gradient, rounding_error_bound + perturbation_bound


def _create_intercept_system(subsampled: Objective, state: State) -> _DualNewtonSystem:
    layout = subsampled.layout
    indices = slice(layout.coef_count, None)
    gradient_error = torch.zeros_like(state.params)
    cholesky_factor = None
    if subsampled.has_free_intercepts:
        hessian = subsampled.data.sum_blocks(_compute_intercept_hessian, state.point)
        regularize_softmax_null_space(hessian, layout.output_count)
        cholesky_factor = compute_damped_cholesky(hessian)
        gradient_error[..., indices] = SUMMATION_ERROR
        gradient_error = scale_problems(gradient_error, state.value)

    def solve_intercepts(residual: Tensor, ridge_gradient: Tensor) -> Tensor:
        return 0 * residual if cholesky_factor is None else solve(cholesky_factor, residual)

    return _DualNewtonSystem(
        subsampled, state.params, state.params, indices, solve_intercepts, gradient_error
    )


def _create_feature_system(
    subsampled: Objective, state: State, features: Tensor
) -> _DualNewtonSystem:
    layout, params = subsampled.layout, state.params
    magnitudes = subsampled.data.sum_blocks(_sum_gradient_magnitudes, state.point)
    magnitudes[:-1] *= subsampled.data.rounding_scale
    gradient_error = layout.expand_to_parameters(SUMMATION_ERROR * magnitudes)
    thresholded_params = subsampled.penalty.clip(
        params * (params.abs() * gradient_error > SUMMATION_ERROR * 1e-8 * state.value)
    )
    indices, restricted = layout.get_parameter_indices(features), subsampled
    if len(features) < layout.feature_count:
        has_other_nonzeros = params.count_nonzero() > params[indices].count_nonzero()
        restricted = subsampled.restrict_to_features(
            features, params if has_other_nonzeros else None
        )
        state = replace(state, point=Point(params[indices]))
    system: SmoothSystem | FreeSetSystem
    if restricted.penalty.is_smooth:
        system = SmoothSystem.from_state(restricted, state, torch.float64)
        solve_restricted: Callable[[Tensor, Tensor], Tensor] = system.solve
    else:
        system = FreeSetSystem.from_state(restricted, state)
        solve_free_set = system.create_solver(restricted.penalty, thresholded_params[indices])

        def solve_restricted(residual: Tensor, ridge_gradient: Tensor) -> Tensor:
            return solve_free_set(residual)

    return _DualNewtonSystem(
        subsampled,
        params,
        thresholded_params,
        indices,
        solve_restricted,
        gradient_error,
        system.basis,
    )


def _compute_intercept_hessian(block: Block, point: Point) -> Tensor:
    return block.compute_curvature(point).sum_rows()


def _sum_gradient_magnitudes(block: Block, point: Point) -> Tensor:
    """For each column of [X, 1], the sum of the absolute values of its gradient's terms."""
    weights = block.compute_influence(point)
    return block.design.compute_abs_power(1, torch.float64).multiply_affine_transposed(weights)[
        :, 0
    ]


def _apply_step(
    block: Block, point: Point, step: Tensor, is_intercept_step: bool, max_logit_change: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the squared Hessian norm, the count of logits over the limit, and the change in c."""
    design, curvature = block.design.load(torch.float64), block.compute_curvature(point)
    if is_intercept_step:  # no product with X is needed
        logit_changes = torch.empty_like(block.compute_logits(point)).copy_(step.unsqueeze(-2))
    else:
        logit_changes = block.forward(design, step)
    exceeded_count = (
        ~(curvature.compute_effective_changes(logit_changes) <= max_logit_change)
    ).sum((-2, -1))
    residual_changes = curvature.multiply(logit_changes.clone())
    return (
        logit_changes.mul_(residual_changes).sum((-2, -1)),
        exceeded_count,
        block.backward(design, residual_changes),
    )


def _saturate_logits(shard: Shard, point: Point, step: Tensor, max_logit_change: float) -> Shard:
    """Saturate each logit that `step` changes by more than the limit, so that its loss falls."""
    offsets = []
    for block in shard.blocks:
        exceeds_limit = (
            block.compute_curvature(point).compute_effective_changes(
                block.forward(block.design, step)
            )
            > max_logit_change
        )
        offsets.append(block.compute_descent_signs(block.compute_logits(point)).mul_(exceeds_limit))
    return replace(shard, loss=shard.loss.with_offsets(torch.cat(offsets).mul_(SATURATING_LOGIT)))
