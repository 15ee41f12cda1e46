"""The group lasso."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from . import tensor_math as xp
from .formulas import compute_group_gap
from .norm_hessian import NormHessian
from .penalty import Penalty

_PROXIMAL_ITERATIONS = 6  # of Newton's method, which is exact after one if the steps are equal


@dataclass(kw_only=True)
class GroupPenalty(Penalty):
    """A `Penalty` whose lasso term is `norm(lasso * x)` for the parameters x of each group.

    A bound on a grouped parameter is zero or infinite. `ridge` and `lasso` are constant within a
    group, except in mini-batch descent, which needs only the value and the proximal operator.
    """

    lasso: Tensor
    groups: Tensor  # each parameter's group, or `group_count` if it is in none
    group_count: int

    @cached_property
    def _is_grouped(self) -> Tensor:
        return self.groups < self.group_count

    @cached_property
    def _group_lasso(self) -> Tensor:
        return self.lasso * self._is_grouped

    @cached_property
    def _separable_part(self) -> Penalty:
        """Everything but the groups' norms."""
        lasso = self.lasso - self._group_lasso
        return Penalty(self.ridge, lasso if lasso.any() else None, self.bounds)

    def _sum_groups(self, values: Tensor) -> Tensor:
        """One sum for each group, and a last one for the other parameters."""
        return values.new_zeros(self.group_count + 1).index_add_(0, self.groups, values)

    def _dot_groups(self, left: Tensor, right: Tensor) -> Tensor:
        """For each parameter, the dot product over its group."""
        return self._sum_groups(left * right)[self.groups]

    def compute_magnitudes(self, values: Tensor) -> Tensor:
        return torch.where(self._is_grouped, self._dot_groups(values, values).sqrt_(), values.abs())

    def _compute_terms(self, params: Tensor) -> Tensor:
        return self._sum_groups((self._group_lasso * params).square_()).sqrt_()

    def compute_value(self, params: Tensor) -> Tensor:
        return self._separable_part.compute_value(params) + self._compute_terms(params).sum()

    def compute_lasso_change(self, params: Tensor, step: Tensor) -> Tensor:
        new_params = params + step
        square_changes = self._sum_groups(self._group_lasso.square() * step * (params + new_params))
        changes = square_changes / (self._compute_terms(params) + self._compute_terms(new_params))
        separable_change = self._separable_part.compute_lasso_change(params, step)
        return separable_change + changes.nan_to_num_(0.0).sum()

    def apply_proximal_operator(self, params: Tensor, step_size: Tensor | float) -> Tensor:
        """With t = step_size * lasso**2, a group becomes x * r / (r + t), where r is its new term.

        r solves norm(lasso * x / (r + t)) = 1. The reciprocal of the left side is concave, so
        Newton's method on it converges from r = 0 (Moré and Sorensen, 1983).
        """
        params = self._separable_part.apply_proximal_operator(params, step_size)
        lasso = self._group_lasso.double()  # the powers of a weak penalty overflow float32
        thresholds = lasso.square() * step_size
        weighted_params = lasso * params * (thresholds > 0)
        terms = lasso.new_zeros(self.group_count + 1)
        for _ in range(_PROXIMAL_ITERATIONS):
            inverse = (terms[self.groups] + thresholds).reciprocal_().nan_to_num_(0.0, 0.0)
            squares = (weighted_params * inverse).square_()
            totals, slopes = self._sum_groups(squares), self._sum_groups(squares.mul_(inverse))
            terms.add_((totals / slopes * (totals.sqrt() - 1)).nan_to_num_(0.0, 0.0)).relu_()
        terms = terms[self.groups]
        return params * torch.where(thresholds > 0, terms / (terms + thresholds), 1.0).to(
            params.dtype
        )

    def _compute_curvatures(self, params: Tensor) -> Tensor:
        """lasso / norm in each nonzero group, and zero elsewhere."""
        return (self._group_lasso / self.compute_magnitudes(params)).nan_to_num_(0.0, 0.0)

    def _find_zero_groups(self, params: Tensor) -> Tensor:
        return self._is_grouped & (self._dot_groups(params, params) == 0)

    def compute_violation(self, params: Tensor, gradient: Tensor) -> Tensor:
        gradient = gradient.addcmul(self._compute_curvatures(params), params)
        violation = self._separable_part.compute_violation(params, gradient)
        fractions = (1 - self.lasso / self.compute_magnitudes(violation)).relu_()
        return violation * torch.where(self._find_zero_groups(params), fractions, 1.0)

    def compute_violation_at_zero(self, gradient: Tensor) -> Tensor:
        return self.compute_magnitudes(self.compute_violation(torch.zeros_like(gradient), gradient))

    def _compute_correlation_norms(self, correlation: Tensor) -> Tensor:
        """Each group's norm, without the components that a bound at zero blocks."""
        if self.bounds is not None:
            correlation = correlation * torch.where(correlation > 0, *self.bounds).isinf()
        return self._sum_groups(correlation.square()).sqrt_()[:-1]

    @cached_property
    def _group_strengths(self) -> tuple[Tensor, Tensor]:
        """Each group's ridge and lasso weight, or zeros if it is empty."""
        sizes = self._sum_groups(torch.ones_like(self.ridge)).clamp_min_(1.0)
        ridge, lasso = (self._sum_groups(values) / sizes for values in (self.ridge, self.lasso))
        return ridge[:-1], lasso[:-1]

    @cached_property
    def _ungrouped(self) -> tuple[Tensor, Penalty]:
        indices = (~self._is_grouped).nonzero()[:, 0]
        return indices, Penalty(self.ridge, self.lasso, self.bounds).select_parameters(indices)

    def compute_penalty_gap(self, params: Tensor, gradient: Tensor) -> Tensor:
        correlation = gradient - self.ridge * params
        gaps = compute_group_gap(
            xp,
            self._sum_groups(params.square()).sqrt_()[:-1],
            self._compute_correlation_norms(correlation),
            self._sum_groups(params * correlation)[:-1],
            *self._group_strengths,
        )
        indices, ungrouped = self._ungrouped
        gap = ungrouped.compute_penalty_gap(params[indices], gradient[indices])
        return gap + gaps.abs_().sum().nan_to_num_(torch.inf, torch.inf)

    def compute_dual_scale(self, gradient: Tensor) -> Tensor:
        ridge, lasso = self._group_strengths
        ratios = (self._compute_correlation_norms(gradient) / lasso).nan_to_num_(0.0) * (ridge == 0)
        ungrouped_scale = super().compute_dual_scale(gradient * ~self._is_grouped)
        return torch.cat((ratios, ungrouped_scale)).amax(0, keepdim=True)

    def compute_free_set_mask(self, params: Tensor) -> Tensor:
        return self._separable_part.compute_free_set_mask(params) & ~self._find_zero_groups(params)

    def compute_orthant_bounds(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """A group at zero is fixed, and any other is limited only by its bounds."""
        lower, upper = self._separable_part.compute_orthant_bounds(params)
        is_fixed = self._find_zero_groups(params)
        return lower.masked_fill(is_fixed, 0.0), upper.masked_fill(is_fixed, 0.0)

    def project_onto_orthant(self, reference: Tensor, params: Tensor) -> Tensor:
        params = super().project_onto_orthant(reference, params)
        return params.masked_fill_(self._is_grouped & (self._dot_groups(params, reference) <= 0), 0)

    def compute_max_step(self, params: Tensor, direction: Tensor) -> float:
        """A group reaches zero when no component along its current direction is left."""
        slopes = self._dot_groups(params, direction)
        max_steps = (-self._dot_groups(params, params) / slopes).masked_fill_(
            ~(self._is_grouped & (slopes < 0)), torch.inf
        )
        return min(self._separable_part.compute_max_step(params, direction), max_steps.min().item())

    def compute_max_linear_step(self, params: Tensor, direction: Tensor) -> float:
        return 0.0

    def compute_norm_hessian(self, params: Tensor) -> NormHessian:
        directions = (params / self.compute_magnitudes(params)).nan_to_num_(0.0)
        return NormHessian(
            self.groups, self.group_count + 1, self._compute_curvatures(params), directions
        )

    def compute_optimal_class_shifts(self, params: Tensor, class_count: int) -> Tensor:
        """Like a ridge, a norm is least at the mean over the classes."""
        ridge = Penalty(self.ridge + self.lasso, bounds=self.bounds)
        return ridge.compute_optimal_class_shifts(params, class_count)

    def select_parameters(self, index: slice | Tensor) -> "GroupPenalty":
        """A group's omitted parameters count as zero."""
        return replace(self, **vars(super().select_parameters(index)), groups=self.groups[index])

    def to_equivalent_lasso(self, params: Tensor) -> Penalty:
        """A penalty without groups that has the same value at `params`."""
        lasso = self._compute_curvatures(params) * params.abs()
        return Penalty(self.ridge, lasso.where(lasso > 0, self.lasso), self.bounds)
