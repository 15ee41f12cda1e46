"""The convergence tolerance on the duality gap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# The relative gap targeted on very small problems, where extra iterations are cheap.
POLISH_TOLERANCE = 1e-15
_MIN_RELATIVE_GAP = 1e-26  # about the square of what float64 can resolve in a gradient
_MIN_FLOAT64_TOLERANCE = 1e-10  # cancellation between columns can cause this much error
_MIN_FLOAT32_TOLERANCE = 1e-5  # a smaller gap may not survive rounding `coef` to float32


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float = float("inf")
    requires_certificate: bool = True  # False for a fit that only provides a starting point
    allows_polish: bool = True

    @property
    def is_strict(self) -> bool:
        """False if the user has traded accuracy for time."""
        return self.requires_certificate and self.allows_polish and self.relative < 1e-5

    @property
    def relative_target(self) -> float:
        """Below `relative` by the margin that a reported gap has for its own rounding errors."""
        return 0.98 * self.relative

    def compute_target_gap(self, objective_value: Any) -> Any:
        """The solver's target for the absolute gap."""
        target = np.minimum(self.relative_target * objective_value, self.absolute)
        return np.maximum(target, _MIN_RELATIVE_GAP * objective_value)

    def compute_gap_tolerance(self, objective_value: float) -> float:
        """The largest gap accepted as converged once every method has stalled."""
        return self.get_relative_tolerance(False) * objective_value

    def get_relative_tolerance(self, is_float32: bool) -> float:
        """The accepted gap relative to the objective; `is_float32` refers to the coefficients."""
        return max(self.relative, _MIN_FLOAT32_TOLERANCE if is_float32 else _MIN_FLOAT64_TOLERANCE)
