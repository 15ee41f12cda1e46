"""Spline bases with R's knots. `_state` stores the parameters fitted to the training rows."""

from typing import Any

import numpy as np
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS, basis_spline, stateful_transform
from numpy.typing import NDArray
from scipy.interpolate import BSpline


@stateful_transform
def compute_b_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
    _state: Any = None,
) -> Any:
    """R's `bs`, whose outer polynomial pieces extrapolate beyond the training range."""
    x = np.asarray(x, float)
    if not _state:
        min_df = degree + 1 if include_intercept else degree
        lower_bound, *knots, upper_bound = _select_knots(
            x, df, min_df, knots, lower_bound, upper_bound
        )
    return basis_spline(
        x,
        None,
        knots,
        degree,
        include_intercept,
        lower_bound,
        upper_bound,
        extrapolation,
        _state=_state,
    )


@stateful_transform
def compute_natural_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    *,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    _state: Any = None,
) -> Any:
    """R's `ns`: a cubic spline that is linear beyond the bounds, and zero at the lower one."""
    x = np.asarray(x, float)
    if not _state:
        knots = _select_knots(x, df, 1, knots, lower_bound, upper_bound)
        if knots[0] == knots[1]:
            raise ValueError(f"A knot equals the lower bound, {knots[0]}. Pass different knots.")
        padded_knots = np.pad(knots, 3, "edge")
        identity = np.eye(len(knots) + 2)[:, 1:]
        curvature = BSpline(padded_knots, identity, 3)([knots[0], knots[-1]], nu=2)
        # Adding zero clears negative zeros, which would flip the signs of Householder vectors.
        null_space = np.linalg.qr(curvature.T + 0.0, mode="complete").Q[:, 2:]
        _state.update(knots=padded_knots, coefficients=identity @ null_space)
    spline = BSpline(_state["knots"], _state["coefficients"], 3)
    clipped = x.clip(*_state["knots"][[0, -1]])
    basis = spline(clipped)
    is_outside = x != clipped
    basis[is_outside] += spline(clipped[is_outside], nu=1) * (x - clipped)[is_outside, None]
    return FactorValues(dict(enumerate(basis.T, 1)), kind="numerical")


@stateful_transform
def compute_regression_spline(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    """`cr`, which is `ns` unless it has options that only formulaic's `cr` supports."""
    if options.keys() & {"constraints", "extrapolation"}:
        return TRANSFORMS["cr"](x, *args, _state=_state, **{"constraints": "center", **options})
    return compute_natural_spline(x, *args, _state=_state, **options)


@stateful_transform
def compute_cyclic_spline(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    """`cc`, centred by default, since its columns would otherwise sum to one."""
    return TRANSFORMS["cc"](x, *args, _state=_state, **{"constraints": "center", **options})


def _select_knots(
    x: NDArray[Any],
    df: int | None,
    min_df: int,
    knots: Any,
    lower_bound: float | None,
    upper_bound: float | None,
) -> list[float]:
    """Return the lower bound, the sorted interior knots and the upper bound."""
    x = x[np.isfinite(x)]  # the caller reports values that are not finite
    lower = float(x.min() if lower_bound is None else lower_bound)
    upper = float(x.max() if upper_bound is None else upper_bound)
    if df is None:
        knots = np.sort(np.array([] if knots is None else knots, float).ravel())
    elif knots is not None:
        raise ValueError("Pass either df or knots, but not both.")
    elif df < min_df:
        raise ValueError(f"df must be at least {min_df}. Got {df}.")
    else:
        probabilities = np.linspace(0, 1, df - min_df + 2)[1:-1]
        knots = np.quantile(x[(lower <= x) & (x <= upper)], probabilities)
        for bound in (lower, upper):
            # As in R, a quantile on a bound moves an eighth of the way to the nearest other knot.
            offsets = knots[knots != bound] - bound
            if len(offsets):
                knots[knots == bound] += offsets[abs(offsets).argmin()] / 8
    if not (lower < upper and ((lower <= knots) & (knots < upper)).all()):
        raise ValueError(
            f"The knots {knots.tolist()} must lie between the distinct bounds {lower} and {upper}. "
            "Pass different knots, or lower_bound and upper_bound."
        )
    return [lower, *knots.tolist(), upper]
