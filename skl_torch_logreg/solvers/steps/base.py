"""The interface between the driver and a search direction method."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..objective import Objective, State


class Step(ABC):
    wolfe_curvature_coefficient = 0.25  # c2 in the Wolfe conditions

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.costs = objective.costs
        self.total_cost = 0.0  # estimated from `costs`; `MethodSelector.record_step` resets it

    @abstractmethod
    def compute_direction(self, state: State, target_gap: float) -> Tensor:
        """Return a descent direction. `target_gap` is the fit's absolute tolerance."""

    @abstractmethod
    def estimate_gap(self, before: State, after: State, predicted_decrease: float) -> float:
        """Record the step from `before` to `after`, and estimate the remaining gap.

        The estimate only determines when a certificate is attempted.
        """
