"""The result type shared by all solvers."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Status(Enum):
    RUNNING = "running"  # in a result: terminated before the gap met the tolerance
    CONVERGED = "converged"
    SEPARATED = "separated"
    STALLED = "stalled"
    ROUNDED = "rounded"  # float32 coefficients cannot represent the optimum


class Method(NamedTuple):
    executor: str  # "kernel" or "torch"
    solver: str  # the nearest of scikit-learn's solver names
    variant: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


# A kernel reports its method as an index into this.
KERNEL_METHODS = tuple(
    Method("kernel", solver)
    for solver in ("newton-cholesky", "newton-cg", "newton-cd-gram", "newton-cd")
)
NEWTON_CHOLESKY, NEWTON_CG, NEWTON_CD_GRAM, NEWTON_CD = range(len(KERNEL_METHODS))


@dataclass(slots=True)
class SolverResult:
    coef: NDArray[Any]  # (output_count, feature_count), in the user's units and dtype
    intercept: NDArray[Any]
    status: Status
    gap: float  # a certified bound on (objective - minimum) / objective, or NaN
    iteration_count: int
    methods: tuple[Method, ...]  # in the order in which they ran
    # The objective per unit of sample weight after each iteration.
    losses: Any = ()
    separating_columns: tuple[int, ...] = ()

    def __str__(self) -> str:
        methods = ", then ".join(map(str, self.methods))
        summary = f"{self.status.value} in {self.iteration_count} iterations"
        return f"{summary}, gap {self.gap:.2g}: {methods}"
