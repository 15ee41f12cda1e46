"""Penalties and bounds, one entry per parameter."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from . import tensor_math as xp
from .formulas import compute_fenchel_gap, soft_threshold
from .norm_hessian import NormHessian
from .tensor_math import compute_row_medians


@dataclass
class Penalty:
    """sum(ridge * x ** 2) / 2 + sum(lasso * |x|), subject to lower <= x <= upper.

    A smooth penalty also takes parameters with a leading problem axis.
    """

    ridge: Tensor
    lasso: Tensor | None = None
    bounds: tuple[Tensor, Tensor] | None = None

    @property
    def is_smooth(self) -> bool:
        return self.lasso is None and self.bounds is None

    @cached_property
    def is_unpenalized(self) -> Tensor:
        """A mask of the unpenalised parameters."""
        return (self.ridge if self.lasso is None else self.ridge + self.lasso) == 0

    def compute_magnitudes(self, values: Tensor) -> Tensor:
        """For each parameter, the norm of `values` over those that share its lasso term."""
        return values.abs()

    def compute_value(self, params: Tensor) -> Tensor:
        per_unit_penalty = self._half_ridge * params
        if self.lasso is not None:
            per_unit_penalty += self.lasso.copysign(params)
        return torch.linalg.vecdot(per_unit_penalty, params)

    @cached_property
    def _half_ridge(self) -> Tensor:
        return self.ridge / 2

    def compute_lasso_change(self, params: Tensor, step: Tensor) -> Tensor:
        """The change over `step`, exact even when it is far below the value's rounding error."""
        if self.lasso is None:
            return params.new_zeros(())
        new_params = params + step
        change = torch.where(
            new_params * params > 0, step * params.sign(), new_params.abs() - params.abs()
        )
        return torch.linalg.vecdot(self.lasso, change)

    def clip(self, params: Tensor) -> Tensor:
        return params if self.bounds is None else params.clamp(*self.bounds)

    def apply_proximal_operator(self, params: Tensor, step_size: Tensor | float) -> Tensor:
        """Soft-threshold by `step_size * lasso`, then project onto the bounds."""
        if self.lasso is not None:
            params = soft_threshold(xp, params, self.lasso * step_size)
        return self.clip(params)

    def compute_violation(self, params: Tensor, gradient: Tensor) -> Tensor:
        """The minimum-norm subgradient, given the smooth part's gradient. Zero at the optimum."""
        if self.lasso is not None:
            subgradient_at_zero = soft_threshold(xp, gradient, self.lasso)
            gradient = torch.where(
                params == 0, subgradient_at_zero, gradient + self.lasso * params.sign()
            )
        if self.bounds is not None:
            is_bound_active = torch.where(
                gradient > 0, params <= self.bounds[0], params >= self.bounds[1]
            )
            gradient = gradient.masked_fill(is_bound_active, 0.0)
        return gradient

    def compute_penalty_gap(self, params: Tensor, gradient: Tensor) -> Tensor:
        """The penalty's part of a duality gap, given the gradient of all but the lasso term.

        It is the maximum decrease with the loss linearised, so it may be infinite.
        """
        if self.is_smooth:  # the same formula, in fewer passes
            return gradient.square().div_(self.ridge).nan_to_num_(0.0, torch.inf).sum(-1) / 2
        lasso = 0.0 if self.lasso is None else self.lasso
        gaps = compute_fenchel_gap(xp, params, gradient, self.ridge, lasso, self.bounds)
        return gaps.sum(-1).abs_().nan_to_num_(torch.inf, torch.inf)

    def compute_dual_scale(self, gradient: Tensor) -> Tensor:
        """The maximum of |gradient| / lasso over directions that only the lasso term bounds."""
        inverse_upper, inverse_lower = self._inverse_lasso_weights
        return torch.maximum(gradient * inverse_lower, gradient.neg().mul_(inverse_upper)).amax(
            -1, keepdim=True
        )

    @cached_property
    def _inverse_lasso_weights(self) -> tuple[Tensor, Tensor]:
        """1 / lasso for the upper and the lower side, or 0 where a ridge or a bound applies."""
        assert self.lasso is not None
        inverse = self.lasso.reciprocal().nan_to_num_(posinf=0.0).mul_(self.ridge == 0)
        if self.bounds is None:
            return inverse, inverse
        return inverse * self.bounds[1].isinf(), inverse * self.bounds[0].isinf()

    def compute_free_set_mask(self, params: Tensor) -> Tensor:
        """A mask of the free set: parameters neither at zero under a lasso nor at a bound."""
        is_moving = torch.ones_like(params, dtype=torch.bool)
        if self.lasso is not None:
            is_moving = (params != 0) | (self.lasso == 0)
        if self.bounds is not None:
            is_moving &= (self.bounds[0] < params) & (params < self.bounds[1])
        return is_moving

    def compute_violation_at_zero(self, gradient: Tensor) -> Tensor:
        """The absolute value of `compute_violation` at `params = 0`."""
        if self.bounds is not None:
            return self.compute_violation(torch.zeros_like(gradient), gradient).abs_()
        return gradient.abs() if self.lasso is None else gradient.abs().sub_(self.lasso).relu_()

    def compute_orthant_bounds(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """The box around `params` in which the lasso term is linear and the bounds hold."""
        infinity = torch.full_like(params, torch.inf)
        lower, upper = self.bounds or (-infinity, infinity)
        if self.lasso is None:
            return lower, upper
        is_nonsmooth = self.lasso > 0
        lower = torch.where(is_nonsmooth & (params >= 0), lower.clamp_min(0), lower)
        return lower, torch.where(is_nonsmooth & (params <= 0), upper.clamp_max(0), upper)

    def project_onto_orthant(self, reference: Tensor, params: Tensor) -> Tensor:
        """Stop each parameter where its step from `reference` reaches a bound or crosses zero."""
        return params.clamp(*self.compute_orthant_bounds(reference))

    def compute_max_step(self, params: Tensor, direction: Tensor) -> float:
        """The largest step size before a parameter reaches a bound, or zero under a lasso."""
        lower, upper = self.compute_orthant_bounds(torch.where(params == 0, direction, params))
        max_steps = (torch.where(direction > 0, upper, lower) - params) / direction
        return max_steps.masked_fill_(direction == 0, torch.inf).min().item()

    def compute_max_linear_step(self, params: Tensor, direction: Tensor) -> float:
        """The largest step size up to which the lasso term is linear and the bounds hold."""
        return self.compute_max_step(params, direction)

    def compute_norm_hessian(self, params: Tensor) -> NormHessian | None:
        """The Hessian of the lasso term on the free set, or None if it is linear there."""
        return None

    def compute_optimal_class_shifts(self, params: Tensor, class_count: int) -> Tensor:
        """For each feature, the shift common to all classes that minimises the penalty.

        Softmax is invariant to it. The optimal centre is the median of the coefficients and of the
        penalty's stationary points, one for each possible sum of signs.
        """
        coef, ridge = params.reshape(-1, class_count), self.ridge[..., ::class_count].reshape(-1, 1)
        lasso = 0 * ridge if self.lasso is None else self.lasso[..., ::class_count].reshape(-1, 1)
        sign_sums = torch.arange(-class_count, class_count + 1, 2, device=coef.device)
        stationary_points = coef.mean(1, keepdim=True) + sign_sums * lasso / (class_count * ridge)
        # Without a ridge, any centre between the two medians is optimal; take the one nearest 0.
        candidates = torch.cat((coef, stationary_points.nan_to_num_(0.0)), 1)
        shifts = compute_row_medians(candidates).neg_()
        if self.bounds is not None:
            lower, upper = (bound.view_as(coef) - coef for bound in self.bounds)
            shifts = shifts.clamp_(lower.amax(1, keepdim=True), upper.amin(1, keepdim=True))
        return shifts.expand_as(coef).reshape(params.shape)

    def select_parameters(self, index: slice | Tensor) -> "Penalty":
        lasso = None if self.lasso is None else self.lasso[index]
        bounds = None if self.bounds is None else (self.bounds[0][index], self.bounds[1][index])
        return Penalty(self.ridge[index], lasso, bounds)
