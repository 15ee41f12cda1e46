"""Differentiating the features with respect to one column of X, across jumps and domain limits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

RELATIVE_STEP = 1e-4  # of a finite difference, relative to the value or to the column's scale
# With equal steps, a symmetric jump such as sign(x) at 0 would give equal one-sided slopes.
_FORWARD_STEP_FACTOR = 1.0
_BACKWARD_STEP_FACTOR = -0.5
_RELATIVE_TOLERANCE = 0.01  # between two estimates of one row's slope
_NEGLIGIBLE_RELATIVE_SLOPE = 1e-3  # relative to the mean slope


def differentiate_features(
    compute_features: Callable[[NDArray[Any]], Any],
    values: NDArray[Any],
    is_used: NDArray[Any],
    feature_scales: NDArray[Any],
) -> tuple[Any, str]:
    """The derivative of `compute_features` at `values`, in the rows where `is_used` is True.

    Return a dense or sparse matrix, or None if there is no derivative, and a note for the user.
    A row at a jump, or at a limit of the domain, gets the derivative on its continuous side.
    `feature_scales` converts each feature to logits, in which the tolerances apply.
    """
    if not is_used.any():
        return None, "no slope: the column has no values"
    differences = _FiniteDifferences(compute_features, values, is_used, feature_scales)
    forward = differences.compute_slopes(_FORWARD_STEP_FACTOR)
    backward = differences.compute_slopes(_BACKWARD_STEP_FACTOR)
    smaller_norms = np.nan_to_num(np.fmin(forward.norms, backward.norms))
    absolute_tolerance = _NEGLIGIBLE_RELATIVE_SLOPE * (
        1 / differences.column_scale + smaller_norms[is_used].mean()
    )
    disagreement = abs(forward.matrix - backward.matrix) @ feature_scales
    tolerance = _RELATIVE_TOLERANCE * np.minimum(forward.norms, backward.norms) + absolute_tolerance
    uses_forward = is_used & (disagreement <= tolerance)
    uses_backward = uses_forward
    has_jump = False
    if (uses_forward != is_used).any():
        # Across a jump, or where the derivative is infinite, halving the step increases the slope.
        norm_limits = [
            (1 + _RELATIVE_TOLERANCE) * side.norms + absolute_tolerance
            for side in (forward, backward)
        ]
        forward, backward = (
            differences.compute_slopes(factor / 2)
            for factor in (_FORWARD_STEP_FACTOR, _BACKWARD_STEP_FACTOR)
        )
        uses_forward = forward.norms <= norm_limits[0]
        uses_backward = backward.norms <= norm_limits[1]
        if (singular_row_count := np.count_nonzero(is_used & ~uses_forward & ~uses_backward)) > 0:
            return None, f"no slope: no finite derivative in {singular_row_count:,} of the rows"
        has_jump = ((forward.norms > norm_limits[0]) | (backward.norms > norm_limits[1])).any()
    # Weighting each side by the other's step cancels the first-order error.
    forward_weights = np.where(uses_forward, -_BACKWARD_STEP_FACTOR, 0.0)
    backward_weights = np.where(uses_backward, _FORWARD_STEP_FACTOR, 0.0)
    total_weights = np.where(is_used, forward_weights + backward_weights, np.inf)
    forward_part = _scale_rows(forward.matrix, forward_weights / total_weights)
    matrix = forward_part + _scale_rows(backward.matrix, backward_weights / total_weights)
    has_zero_slope = _find_zero_columns(matrix)
    if has_zero_slope.all():
        return None, "no slope: a step function, or constant in these rows"
    if has_zero_slope.any() and not has_jump:  # a jump may lie between the rows
        has_jump = differences.find_varying_features()[has_zero_slope].any()
    return matrix, "excludes the jumps in this column" if has_jump else ""


@dataclass
class _Slopes:
    matrix: Any
    norms: NDArray[Any]  # of each row, in logits. NaN where the step leaves the domain.


@dataclass
class _FiniteDifferences:
    _compute_features: Callable[[NDArray[Any]], Any]
    _values: NDArray[Any]
    _is_used: NDArray[Any]
    _scales: NDArray[Any]

    def __post_init__(self) -> None:
        self._features = self._compute_features(self._values)
        used_values = self._values[self._is_used]
        self.column_scale = used_values.std() or abs(used_values).max() or 1.0
        # A step in proportion to the value keeps log(x) defined.
        min_magnitude = RELATIVE_STEP * self.column_scale
        self._steps = RELATIVE_STEP * abs(self._values).clip(min_magnitude, self.column_scale)

    def compute_slopes(self, step_factor: float) -> _Slopes:
        """One-sided difference quotients. The sign of `step_factor` selects the side."""
        values = self._values
        shifted = self._values + step_factor * self._steps
        is_in_range = (shifted >= np.nanmin(values)) & (shifted <= np.nanmax(values))
        # If the step leaves the domain, as for sqrt(x) at 0, stay within the observed range.
        for is_shifted in (self._is_used, self._is_used & is_in_range):
            if (change := self._compute_change(np.where(is_shifted, shifted, values))) is not None:
                is_shifted = is_shifted & (shifted != values)
                matrix = _scale_rows(change, 1 / np.where(is_shifted, shifted - values, np.inf))
                return _Slopes(matrix, np.where(is_shifted, abs(matrix) @ self._scales, np.nan))
        return _Slopes(0 * self._features, np.full(len(values), np.nan))

    def find_varying_features(self) -> NDArray[Any]:
        """Return a mask of the features that change when the used rows' values are rotated."""
        rotated = self._values.copy()
        rotated[self._is_used] = np.roll(rotated[self._is_used], 1)
        change = self._compute_change(rotated)
        return np.zeros(len(self._scales), bool) if change is None else ~_find_zero_columns(change)

    def _compute_change(self, values: NDArray[Any]) -> Any:
        """The change in the features, or None if `values` is outside their domain."""
        with suppress(ValueError), np.errstate(all="ignore"):
            return self._compute_features(values) - self._features
        return None


def _scale_rows(matrix: Any, row_scales: NDArray[Any]) -> Any:
    if sparse.issparse(matrix):
        return sparse.diags_array(row_scales) @ matrix
    return matrix * row_scales[:, None]


def _find_zero_columns(matrix: Any) -> NDArray[Any]:
    return np.ravel(abs(matrix).sum(0)) == 0
