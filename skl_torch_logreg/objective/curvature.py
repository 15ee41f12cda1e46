"""Second derivatives of each row's loss with respect to its logits."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

_NEGLIGIBLE_CURVATURE = 1e-130  # exceeds the smallest probability, exp(MIN_EXPONENT)


class Curvature(Protocol):
    """An implicit symmetric (n_logits, n_logits) Hessian for each row."""

    def multiply(self, logit_changes: Tensor) -> Tensor:
        """Multiply each row of `logit_changes`, shape (n, n_logits), possibly in place."""

    def compute_output_curvature(self) -> Tensor:
        """The second derivative for each output, shape (n, n_outputs)."""

    def sum_rows(self) -> Tensor:
        """The sum of the rows' matrices, which is the Hessian of the intercepts."""

    def compute_effective_changes(self, logit_changes: Tensor) -> Tensor:
        """The magnitude of `logit_changes`, zeroed where the curvature is negligible.

        To first order, a probability's relative change is at most twice its row's maximum.
        """


@dataclass
class BinaryCurvature:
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
class MultinomialCurvature:
    """sample_weight * (diag(p) - p p'): a graph Laplacian with edge weights p_k p_l."""

    probabilities: Tensor  # (n, n_classes)
    weighted: Tensor  # probabilities * sample_weight
    labels: Tensor  # (n, 1)

    def multiply(self, logit_changes: Tensor) -> Tensor:
        # Subtracting the true class's change is a no-op in exact arithmetic, and avoids the
        # cancellation in p - p * p when its probability is near 1.
        logit_changes -= logit_changes.gather(-1, self.labels)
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

    def compute_edge_weights(self, first: Tensor, second: Tensor) -> Tensor:
        """The edge weights between classes `first` and `second`, shape (n, n_edges)."""
        edge_weights = self.weighted.T.index_select(0, first)
        return edge_weights.mul_(self.probabilities.T.index_select(0, second)).T


@dataclass
class OrdinalCurvature:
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
