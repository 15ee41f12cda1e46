"""The backtracking line search of both likelihoods."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

_MIN_DECREASE_FRACTION = 1e-4  # of the decrease that the gradient predicts
_ROUNDING_FRACTION = 1e-11  # of the objective
_MAX_HALVINGS = 50


class Point(NamedTuple):
    params: NDArray[Any]
    value: float
    gradient: NDArray[Any]
    state: Any  # what the likelihood needs for its Hessian


def search_line(
    evaluate: Callable[[NDArray[Any]], Point], start: Point, direction: NDArray[Any]
) -> Point | None:
    """None if no step along `direction` lowers the objective. `evaluate` may clip to bounds."""
    for halving_count in range(_MAX_HALVINGS):
        point = evaluate(start.params + direction / 2**halving_count)
        predicted_change = min(start.gradient @ (point.params - start.params), 0.0)
        max_change = _MIN_DECREASE_FRACTION * predicted_change + _ROUNDING_FRACTION * start.value
        if point.value - start.value <= max_change:
            return point
    return None
