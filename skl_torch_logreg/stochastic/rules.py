"""Update rules for mini-batches. Each moves `params` in place, and applies any lasso exactly."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..objective.penalty import Penalty


class UpdateRule(ABC):
    momentum = 0.9

    def __init__(self, penalty: Penalty, moments: Tensor, step_count: int) -> None:
        """`moments`, shape (2, n_params), and `step_count` are the rule's whole state."""
        self.penalty, self.moments, self.step_count = penalty, moments, step_count
        self._first_moment, self._second_moment = moments

    @abstractmethod
    def _descend(self, params: Tensor, gradient: Tensor, lr: float) -> Tensor | float:
        """Take the smooth part's step, and return each parameter's step size."""

    @abstractmethod
    def get_net_params(self) -> dict[str, Any]:
        """The parameters that give a skorch net the same update."""

    def update(self, params: Tensor, gradient: Tensor, lr: float) -> None:
        self.step_count += 1
        step_sizes = self._descend(params, gradient.addcmul_(self.penalty.ridge, params), lr)
        if not self.penalty.is_smooth:
            params.copy_(self.penalty.apply_proximal_operator(params, step_sizes))


class GradientDescent(UpdateRule):
    """Plain gradient descent, unless a scheduler sets `momentum`."""

    momentum, dampening = 0.0, 0.0

    def _descend(self, params: Tensor, gradient: Tensor, lr: float) -> float:
        if self.momentum:
            gradient = self._first_moment.mul_(self.momentum).add_(
                gradient, alpha=1 - self.dampening
            )
        params.sub_(gradient, alpha=lr)
        return lr * (1 - self.dampening) / (1 - self.momentum)

    def get_net_params(self) -> dict[str, Any]:
        return {"optimizer__momentum": self.momentum, "optimizer__dampening": self.dampening}


class Momentum(GradientDescent):
    """Steps along a running mean of the gradients."""

    momentum, dampening = 0.9, 0.9


class Adam(UpdateRule):
    def _descend(self, params: Tensor, gradient: Tensor, lr: float) -> Tensor | float:
        # Weights that start at one and fall make the running means unbiased from the first step.
        self._first_moment.lerp_(
            gradient, (1 - self.momentum) / (1 - self.momentum**self.step_count)
        )
        self._second_moment.lerp_(gradient.square_(), 0.001 / (1 - 0.999**self.step_count))
        size = torch.sqrt(self._second_moment, out=gradient).add_(1e-8)
        params.addcdiv_(self._first_moment, size, value=-lr)
        return lr if self.penalty.is_smooth else size.reciprocal_().mul_(lr)

    def get_net_params(self) -> dict[str, Any]:
        return {"optimizer": torch.optim.Adam}
