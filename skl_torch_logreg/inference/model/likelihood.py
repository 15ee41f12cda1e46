"""The likelihood near the fitted model, as a function of each row's logits."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...objective.losses import SATURATING_LOGIT
from ...operators.data import LocalData
from ...operators.hessian import assemble_hessian
from ...operators.shard import Block
from ...operators.tensors import sum_results

# A Newton step changes a separated logit by at least 1, and the others by about 0.
_MIN_DIVERGENT_CHANGE = 0.5
_MAX_DIVERGENT_RESIDUAL = 0.1  # per unit of sample weight


@dataclass
class Likelihood:
    """Stores logits instead of parameters, because separation makes some logits infinite."""

    blocks: list[Block]
    logits: list[Tensor]
    has_diverged: list[Tensor]  # a mask of the saturated logits

    @classmethod
    def from_params(cls, data: LocalData, params: Tensor) -> Self:
        blocks = data.shard.blocks
        logits = [block.forward(block.design, params) for block in blocks]
        return cls(blocks, logits, [torch.zeros_like(part, dtype=torch.bool) for part in logits])

    def apply_step(self, step: NDArray[Any]) -> Self:
        changes = (block.forward(block.design, torch.from_numpy(step)) for block in self.blocks)
        return replace(
            self,
            logits=[
                change.add_(logits) for change, logits in zip(changes, self.logits, strict=True)
            ],
        )

    def with_weights(self, multipliers: NDArray[Any]) -> Self:
        parts = torch.from_numpy(multipliers).split([len(logits) for logits in self.logits])
        pairs = zip(self.blocks, parts, strict=True)
        return replace(
            self,
            blocks=[replace(block, loss=block.loss.with_weights(part)) for block, part in pairs],
        )

    def compute_residuals(self) -> NDArray[Any]:
        """The derivative of each row's weighted loss with respect to its logits."""
        pairs = zip(self.blocks, self.logits, strict=True)
        return torch.cat(
            [block.loss.compute_value_and_residual(logits)[1] for block, logits in pairs]
        ).numpy()

    def compute_loss(self) -> float:
        pairs = zip(self.blocks, self.logits, strict=True)
        return sum(
            block.loss.compute_value_and_residual(logits)[0].item() for block, logits in pairs
        )

    def compute_loss_and_gradient(self) -> tuple[float, NDArray[Any]]:
        loss, gradient = sum_results(map(_compute_loss_and_gradient, self.blocks, self.logits))
        return loss.item(), gradient.numpy()

    def compute_information(self) -> NDArray[Any]:
        return sum_results(
            assemble_hessian(
                block.design, block.loss.compute_curvature(logits), block.layout, logits.dtype
            )
            for block, logits in zip(self.blocks, self.logits, strict=True)
        ).numpy()

    def saturate_diverging_logits(self, newton_step: NDArray[Any]) -> Self | None:
        """Return a copy with the diverging logits saturated, or None if there are none.

        If `newton_step` changes no logit by 1, the residuals that it predicts keep their signs and
        sum to zero on every column, which proves that a finite optimum exists.
        """
        step = torch.from_numpy(newton_step)
        divergence_signs = [
            # Softmax residuals stay slightly above zero, so exclude the saturated logits.
            _compute_divergence_signs(block, logits, step).masked_fill(has_diverged, 0)
            for block, logits, has_diverged in zip(
                self.blocks, self.logits, self.has_diverged, strict=True
            )
        ]
        if not any(part.any() for part in divergence_signs):
            return None
        return replace(
            self,
            logits=[
                logits + SATURATING_LOGIT * signs
                for logits, signs in zip(self.logits, divergence_signs, strict=True)
            ],
            has_diverged=[
                mask | signs.bool()
                for mask, signs in zip(self.has_diverged, divergence_signs, strict=True)
            ],
        )


def _compute_loss_and_gradient(block: Block, logits: Tensor) -> tuple[Tensor, Tensor]:
    loss, residual = block.loss.compute_value_and_residual(logits)
    return loss, block.backward(block.design, residual)


def _compute_divergence_signs(block: Block, logits: Tensor, step: Tensor) -> Tensor:
    """The direction, -1 or 1, of each logit that diverges along `step`, and 0 for the others."""
    changes = block.forward(block.design, step)
    if block.layout.output_count > 1:  # only a logit's difference from the true class's matters
        changes = -block.loss.compute_margins(changes)
    residual = block.loss.compute_value_and_residual(logits)[1]
    descent_signs = block.compute_descent_signs(logits)
    weights = block.loss.apply_sample_weight(torch.ones_like(residual))
    has_small_residual = residual.abs() < _MAX_DIVERGENT_RESIDUAL * weights
    is_diverging = has_small_residual & (changes * descent_signs > _MIN_DIVERGENT_CHANGE)
    return descent_signs.masked_fill(~is_diverging, 0)
