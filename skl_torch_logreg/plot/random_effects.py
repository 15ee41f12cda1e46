"""A caterpillar plot of random intercepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .axes import REFERENCE_LINE_STYLE, escape_mathtext, resolve_axes

_MAX_LABELLED_LEVELS = 60


@dataclass(kw_only=True, eq=False, repr=False)
class RandomEffectsDisplay:
    """Each level's intercept and its interval, in increasing order. Up to 60 levels are labelled.

    Parameters
    ----------
    name : str
        The grouping column.
    levels : sequence of labels
    estimates, lower, upper : ndarrays of shape (n_levels,)
    interval_name : str, default="interval"

    Attributes
    ----------
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    points_ : matplotlib Line2D
    intervals_ : matplotlib LineCollection
    """

    name: str
    levels: Sequence[Any]
    estimates: NDArray[Any]
    lower: NDArray[Any]
    upper: NDArray[Any]
    interval_name: str = "interval"

    @classmethod
    def from_summary(cls, summary: Any, *, column: str | None = None, ax: Any = None) -> Self:
        """Plot `summary.random_effects()` for a grouping `column`, by default the first."""
        names = list(summary.random_deviations().index)
        name = names[0] if column is None else column
        if name not in names:
            raise ValueError(f"column must be one of {names}. Got {column!r}.")
        frame = summary.random_effects().loc[name]
        return cls(
            name=name,
            levels=frame.index,
            estimates=frame["estimate"].to_numpy(),
            lower=frame["ci_low"].to_numpy(),
            upper=frame["ci_high"].to_numpy(),
            interval_name=f"{100 * (1 - summary.alpha):g}% interval",
        ).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Plot the intercepts and their intervals."""
        order = np.argsort(self.estimates, stable=True)
        positions = np.arange(len(order))
        labelled = order if len(order) <= _MAX_LABELLED_LEVELS else order[:0]
        ax = self.ax_ = resolve_axes(ax, height=max(4.8, 1 + 0.16 * len(labelled)))
        self.figure_ = ax.figure
        self.intervals_ = ax.hlines(positions, self.lower[order], self.upper[order], alpha=0.5)
        (self.points_,) = ax.plot(self.estimates[order], positions, ".", color="C0")
        ax.axvline(0, **REFERENCE_LINE_STYLE)
        ax.set_yticks(range(len(labelled)), [escape_mathtext(self.levels[i]) for i in labelled])
        ax.set_ylim(-1, len(order))
        ax.set_ylabel(escape_mathtext(self.name))
        ax.set_xlabel(
            f"Random intercept in log-odds, with its {escape_mathtext(self.interval_name)}"
        )
        return self
