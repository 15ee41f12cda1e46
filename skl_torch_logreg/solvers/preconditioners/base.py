"""The interface between a preconditioner and the iterative methods."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..objective import State


class Preconditioner(ABC):
    # If True, L-BFGS's latest curvature pair sets its initial scaling. If False, the scaling is a
    # damping factor that adapts gradually to the curvature along the steps.
    is_well_scaled = True

    @abstractmethod
    def update(self, state: State, predicted_decrease: float, solve_count: int) -> bool:
        """Rebuild at `state` if needed, and return whether that happened.

        `solve_count` is the number of iterations that have used it since the last update.
        """

    @abstractmethod
    def solve(self, vector: Tensor) -> Tensor: ...

    def compute_pruning_threshold(self) -> float:
        """The `Point.pruning_threshold` for Hessian products."""
        return 0.0
