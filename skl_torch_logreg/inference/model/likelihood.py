"""The likelihood near the fitted model, as a function of each row's logits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...objective.losses import SATURATING_LOGIT
from ...operators.shard import Block, Shard
from ...operators.tensors import sum_results

# A Newton step changes a separated logit by at least 1, and the others by about 0.
_MIN_DIVERGENT_CHANGE = 0.5
_MAX_DIVERGENT_RESIDUAL = 0.1  # per unit of sample weight


@dataclass
class Likelihood:
    """Stores logits instead of parameters, because separation makes some logits infinite."""

    shard: Shard
    logits: Tensor  # (row_count, logit_count)
    has_diverged: Tensor  # a mask of the saturated logits

    @classmethod
    def from_params(cls, shard: Shard, params: Tensor) -> Self:
        """The offsets of `shard` are ignored, so `params` must include any prior."""
        parts = [block.forward(block.design, params) for block in shard.blocks]
        # Sums over a few classes vectorise only if the logits are stored by class.
        logits = torch.cat([part.T for part in parts], 1).T
        return cls(shard, logits, torch.zeros_like(logits, dtype=torch.bool))

    def iterate_blocks(self) -> Iterator[tuple[Block, Tensor]]:
        """Pair each block of rows with its logits."""
        row_counts = [block.design.shape[0] for block in self.shard.blocks]
        return zip(self.shard.blocks, self.logits.split_with_sizes(row_counts), strict=True)

    def with_weights(self, multipliers: NDArray[Any]) -> Self:
        loss = self.shard.loss.with_weights(torch.from_numpy(multipliers))
        return replace(self, shard=replace(self.shard, loss=loss))

    def compute_residuals(self) -> NDArray[Any]:
        """The derivative of each row's weighted loss with respect to its logits."""
        return self.shard.loss.compute_value_and_residual(self.logits)[1].numpy()

    def compute_loss(self) -> float:
        return self.shard.loss.compute_value_and_residual(self.logits)[0].item()

    def compute_loss_and_gradient(self, step: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        """Evaluate both at the parameters plus `step`."""
        loss, gradient = sum_results(
            _evaluate_block(block, logits, torch.from_numpy(step))
            for block, logits in self.iterate_blocks()
        )
        return loss.item(), gradient.numpy()

    def compute_information(self) -> NDArray[Any]:
        size = self.shard.layout.size
        return sum_results(
            block.loss.compute_curvature(logits).assemble_hessian(block.design, logits.dtype)
            for block, logits in self.iterate_blocks()
        )[:size, :size].numpy()

    def saturate_diverging_logits(self, newton_step: NDArray[Any]) -> Self | None:
        """Return a copy with the diverging logits saturated, or None if there are none.

        If `newton_step` changes no logit by 1, the residuals that it predicts keep their signs and
        sum to zero on every column, which proves that a finite optimum exists.
        """
        step = torch.from_numpy(newton_step)
        signs = torch.cat(
            [_compute_divergence_signs(*pair, step) for pair in self.iterate_blocks()]
        )
        # Softmax residuals stay slightly above zero, so exclude the saturated logits.
        signs.masked_fill_(self.has_diverged, 0)
        if not signs.any():
            return None
        logits = self.logits + SATURATING_LOGIT * signs
        return replace(self, logits=logits, has_diverged=self.has_diverged | signs.bool())


def _evaluate_block(block: Block, logits: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    shifted_logits = block.forward(block.design, step).add_(logits)
    loss, residual = block.loss.compute_value_and_residual(shifted_logits)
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
