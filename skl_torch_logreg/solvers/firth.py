"""Firth's bias-reduced binary model: the likelihood times the Jeffreys prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..operators.shard import Block, Point
from .basis import Basis, find_basis
from .leverage import compute_logit_covariances
from .objective import Objective, State


@dataclass(eq=False)
class FirthObjective(Objective):
    """Adds -log(det(I)) / 2, with I the Fisher information, on the directions that X spans.

    I is normalised by its maximum, attained at zero, so the added term is nonnegative.
    """

    is_convex = False

    @property
    def may_separate(self) -> bool:
        return False

    def evaluate(self, params: Tensor) -> State:
        state = super().evaluate(params)
        inverse_root, log_determinant = self._compute_inverse_root(state.point)
        state.gradient += self.data.sum_blocks(_compute_prior_gradient, state.point, inverse_root)
        state.value -= (log_determinant - self._max_log_determinant) / 2
        return state

    def compute_value(self, params: Tensor) -> float:
        return self.evaluate(params).value

    def compute_loss_hessian(self, point: Point, dtype: torch.dtype, basis: Basis | None) -> Tensor:
        """Approximate the prior's Hessian by adding each row's leverage to its weight."""
        inverse_root = self._compute_inverse_root(point)[0]
        replacement = basis and basis.replacement
        return self.data.sum_blocks(_compute_augmented_hessian, point, inverse_root, replacement)

    @cached_property
    def _origin(self) -> Point:
        return Point(torch.zeros_like(self.penalty.ridge))

    @cached_property
    def _basis(self) -> Basis:
        return find_basis(self.data, self.penalty, self._origin)

    @cached_property
    def _max_log_determinant(self) -> float:
        return self._compute_inverse_root(self._origin)[1]

    def _compute_inverse_root(self, point: Point) -> tuple[Tensor, float]:
        """Return R with R @ R.T = inv(I), and log(det(I)), for the Fisher information I."""
        if ("firth",) not in point.cache:
            basis, is_spanned = self._basis, ~self._basis.null_parameter_mask
            information = super().compute_loss_hessian(point, torch.float64, basis)
            cholesky_factor, info = torch.linalg.cholesky_ex(information[is_spanned][:, is_spanned])
            selection_matrix = is_spanned.double().diag()[is_spanned]
            inverse_root = basis.to_original_params(
                torch.linalg.solve_triangular(cholesky_factor, selection_matrix, upper=False).T
            )
            log_determinant = (
                -torch.inf if info else 2 * cholesky_factor.diagonal().log().sum().item()
            )
            point.cache["firth",] = inverse_root, log_determinant
        cached: tuple[Tensor, float] = point.cache["firth",]
        return cached


def _compute_unit_leverages(block: Block, point: Point, inverse_root: Tensor) -> Tensor:
    logits = block.compute_logits(point)
    variances = sum(  # in parts, so that a sparse X needs no n x d array
        compute_logit_covariances(block.design, block.layout, columns)[:, 0]
        for columns in inverse_root.to(logits.device).split(64, dim=1)
    )
    return variances * logits.sigmoid() * logits.neg().sigmoid()


def _compute_prior_gradient(block: Block, point: Point, inverse_root: Tensor) -> Tensor:
    leverages = block.loss.apply_sample_weight(_compute_unit_leverages(block, point, inverse_root))
    return block.backward(block.design, leverages * (block.compute_logits(point).sigmoid() - 0.5))


def _compute_augmented_hessian(
    block: Block, point: Point, inverse_root: Tensor, replacement: tuple[Tensor, Tensor] | None
) -> Tensor:
    loss = block.loss.with_weights(1 + _compute_unit_leverages(block, point, inverse_root)[:, 0])
    return replace(block, loss=loss, caches_logits=False).compute_hessian(
        point, torch.float64, replacement
    )
