"""Preconditioned conjugate gradients, for one system or for one on each entry of a problem axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from ..operators.tensors import read_scalars

type LinearMap = Callable[[Tensor], Tensor]


@dataclass
class CGState:
    """The state after an iteration. The next one updates the tensors in place."""

    solution: Tensor
    residual: Tensor
    iteration_count: int = 0
    decrease: Any = 0.0  # of the quadratic, cumulative
    last_decrease: Any = 0.0
    remaining_decrease: Any = 0.0  # estimated as if the preconditioner were exact
    monitored_value: Any = 0.0
    max_step_size: Any = 1.0

    def has_slowed(self, relative_decrease: Any, previous_decrease: float = 0.0) -> Any:
        """Nash's truncation test. `previous_decrease` is that of an enclosing method."""
        total_decrease = previous_decrease + self.decrease
        return self.iteration_count * self.last_decrease <= relative_decrease * total_decrease

    def estimate_error(self) -> Any:
        """The quadratic's excess over its minimum.

        `remaining_decrease` is too low by up to the inverse of the preconditioned Hessian's
        smallest eigenvalue. The largest step size so far estimates that factor.
        """
        return self.max_step_size * self.remaining_decrease


def run_conjugate_gradients(
    multiply: LinearMap,
    precondition: LinearMap,
    rhs: Tensor,
    max_iterations: int,
    should_stop: Callable[[CGState], Any],
    monitor: LinearMap | None = None,
) -> CGState:
    """Solve `multiply(x) = rhs`, until `should_stop` is true after an iteration.

    Each iteration synchronises with the device once, and also reads the scalar `monitor(x)`.
    """
    cg_state = CGState(torch.zeros_like(rhs), rhs.clone())
    direction = precondition(rhs)
    squared_norm = vecdot(rhs, direction)
    while cg_state.iteration_count < max_iterations:
        product = multiply(direction)
        step_size = (squared_norm / vecdot(direction, product)).nan_to_num_(0.0, 0.0, 0.0).relu_()
        cg_state.solution.addcmul_(direction, step_size[..., None])
        cg_state.residual.addcmul_(product, step_size[..., None], value=-1)
        preconditioned = precondition(cg_state.residual)
        previous_squared_norm = squared_norm
        squared_norm = vecdot(cg_state.residual, preconditioned)
        monitored_value = squared_norm if monitor is None else monitor(cg_state.solution)
        host_step_size, host_previous, host_current, cg_state.monitored_value = read_scalars(
            step_size, previous_squared_norm, squared_norm, monitored_value
        )
        if not np.any(host_step_size > 0):  # nonpositive curvature, caused by rounding error
            break
        cg_state.iteration_count += 1
        cg_state.last_decrease = host_step_size * host_previous / 2
        cg_state.remaining_decrease = host_current / 2
        cg_state.max_step_size = np.maximum(cg_state.max_step_size, host_step_size)
        cg_state.decrease += cg_state.last_decrease
        if should_stop(cg_state):
            break
        beta = (squared_norm / previous_squared_norm).nan_to_num_(0.0, 0.0, 0.0)
        direction = preconditioned.addcmul_(direction, beta[..., None])
    return cg_state
