"""Second derivatives of each row's loss with respect to its logits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_NEGLIGIBLE_CURVATURE = 1e-130  # exceeds the smallest probability, exp(MIN_EXPONENT)


class GramOperator(Protocol):
    """The products with X that an explicit Hessian needs, as `operators.design` defines them."""

    def compute_grams(self, weights: Tensor) -> Tensor: ...

    def multiply_transposed(self, per_row: Tensor) -> Tensor: ...


class Curvature(ABC):
    """An implicit symmetric (n_logits, n_logits) Hessian for each row."""

    @abstractmethod
    def multiply(self, logit_changes: Tensor) -> Tensor:
        """Multiply each row of `logit_changes`, shape (..., n, n_logits), in place."""

    @abstractmethod
    def compute_output_curvature(self) -> Tensor:
        """The second derivative for each output, shape (n, n_outputs)."""

    @abstractmethod
    def sum_rows(self) -> Tensor:
        """The sum of the rows' matrices, which is the Hessian of the intercepts."""

    @abstractmethod
    def compute_effective_changes(self, logit_changes: Tensor) -> Tensor:
        """The magnitude of `logit_changes`, zeroed where the curvature is negligible.

        To first order, a probability's relative change is at most twice its row's maximum.
        """

    def multiply_root(self, values: Tensor) -> Tensor:
        """Multiply by R, where R R' is the curvature in the outputs."""
        return values * self.compute_output_curvature().sqrt()

    def compute_block_weights(self, sample_weight: Tensor) -> Tensor:
        """Each row's weight in each output's block of a preconditioner."""
        return self.compute_output_curvature()

    def assemble_hessian(self, design: GramOperator, dtype: torch.dtype) -> Tensor:
        """A float64 matrix in the order of a `Layout` with intercepts, from products in `dtype`."""
        return design.compute_grams(self.compute_output_curvature().to(dtype))[..., 0, :, :]


@dataclass
class BinaryCurvature(Curvature):
    values: Tensor  # (n, 1)

    def multiply(self, logit_changes: Tensor) -> Tensor:
        logit_changes *= self.values
        return logit_changes

    def compute_output_curvature(self) -> Tensor:
        return self.values

    def sum_rows(self) -> Tensor:
        return self.values.sum(-2)[..., None]

    def compute_effective_changes(self, logit_changes: Tensor) -> Tensor:
        return logit_changes.abs().masked_fill_(self.values <= _NEGLIGIBLE_CURVATURE, 0.0)


@dataclass
class MultinomialCurvature(Curvature):
    """sample_weight * (diag(p) - p p'): a graph Laplacian with edge weights p_k p_l."""

    probabilities: Tensor  # (n, n_classes)
    weighted: Tensor  # probabilities * sample_weight
    labels: Tensor  # (n, 1)

    def multiply(self, logit_changes: Tensor) -> Tensor:
        # Subtracting the true class's change is a no-op in exact arithmetic, and avoids the
        # cancellation in p - p * p when its probability is near 1.
        logit_changes -= logit_changes.gather(-1, self.labels.expand(*logit_changes.shape[:-1], 1))
        logit_changes *= self.weighted
        return logit_changes.addcmul_(
            self.probabilities, logit_changes.sum(-1, keepdim=True), value=-1
        )

    def compute_output_curvature(self) -> Tensor:
        return self.weighted.addcmul(self.weighted, self.probabilities, value=-1)

    def sum_rows(self) -> Tensor:
        laplacian = -(self.weighted.mT @ self.probabilities)
        diagonal = laplacian.diagonal(0, -2, -1).zero_()
        diagonal -= laplacian.sum(-1)
        return laplacian

    def compute_effective_changes(self, logit_changes: Tensor) -> Tensor:
        relative_changes = (logit_changes - logit_changes.gather(-1, self.labels)).abs_()
        return relative_changes.masked_fill_(self.weighted <= _NEGLIGIBLE_CURVATURE, 0.0)

    def multiply_root(self, values: Tensor) -> Tensor:
        scaled = values * self.weighted.sqrt()
        return scaled - self.probabilities * scaled.sum(-1, keepdim=True)

    def compute_block_weights(self, sample_weight: Tensor) -> Tensor:
        """Increased where the true class is improbable, since its curvature will grow."""
        label_probabilities = self.probabilities.gather(1, self.labels)
        label_curvatures = (1 - label_probabilities).mul_(label_probabilities.clamp_min(0.25))
        return self.compute_output_curvature().scatter_(
            1, self.labels, label_curvatures * sample_weight
        )

    def assemble_hessian(self, design: GramOperator, dtype: torch.dtype) -> Tensor:
        """One Gram matrix for each edge. A diagonal block is minus the rest of its row."""
        class_count = self.weighted.shape[-1]
        first, second = torch.triu_indices(class_count, class_count, 1, device=self.labels.device)
        edge_weights = self.weighted.movedim(-1, 0).index_select(0, first)
        edge_weights *= self.probabilities.movedim(-1, 0).index_select(0, second)
        grams = design.compute_grams(edge_weights.movedim(0, -2).contiguous().mT.to(dtype)).neg_()
        blocks = grams.new_zeros(*grams.shape[:-3], class_count, class_count, *grams.shape[-2:])
        blocks[..., first, second, :, :] = grams
        blocks[..., second, first, :, :] = grams
        blocks.diagonal(0, -4, -3).copy_(blocks.sum(-3).neg_().movedim(-3, -1))
        return blocks.movedim((-4, -3), (-3, -1)).flatten(-4, -3).flatten(-2)


@dataclass
class OrdinalCurvature(Curvature):
    """diag(diagonal) + coupling * s s', where s is -1 and +1 at the thresholds of the row's level.

    `coupling` is zero at the lowest and highest levels. It acts only on the difference between two
    thresholds, so it does not affect `coef`.
    """

    diagonal: Tensor  # (n, n_levels - 1)
    coupling: Tensor  # (n, 1)
    signs: Tensor  # (n, n_levels - 1)
    width_factors: Tensor  # (n, 1), the factor 1 - exp(-width) of the row's probability

    def multiply(self, logit_changes: Tensor) -> Tensor:
        width_change = (logit_changes * self.signs).sum(1, keepdim=True).mul_(self.coupling)
        return logit_changes.mul_(self.diagonal).addcmul_(self.signs, width_change)

    def compute_output_curvature(self) -> Tensor:
        return self.diagonal.sum(1, keepdim=True)

    def sum_rows(self) -> Tensor:
        """The matrix is tridiagonal, since a level couples only its own two thresholds."""
        coupled = self.signs * self.coupling
        superdiagonal = (coupled[:, :-1] * self.signs[:, 1:]).sum(0)
        diagonal = self.diagonal.addcmul(coupled, self.signs).sum(0)
        return diagonal.diag() + superdiagonal.diag(1) + superdiagonal.diag(-1)

    def compute_effective_changes(self, logit_changes: Tensor) -> Tensor:
        width_change = (
            (logit_changes * self.signs).sum(1, keepdim=True).abs_().div_(2 * self.width_factors)
        )
        endpoint_changes = logit_changes.abs().mul_(self.diagonal > _NEGLIGIBLE_CURVATURE)
        # Scale up both endpoints if the level is more sensitive to its width than to either.
        width_ratio = width_change.mul_(self.coupling > _NEGLIGIBLE_CURVATURE).div_(
            endpoint_changes.amax(1, keepdim=True)
        )
        return endpoint_changes.mul_(width_ratio.nan_to_num_(1.0).clamp_min_(1.0))

    def assemble_hessian(self, design: GramOperator, dtype: torch.dtype) -> Tensor:
        cross_block = design.multiply_transposed(self.diagonal).double()
        coef_rows = torch.cat((super().assemble_hessian(design, dtype)[:-1, :-1], cross_block), 1)
        return torch.cat((coef_rows, torch.cat((cross_block.T, self.sum_rows().double()), 1)))
