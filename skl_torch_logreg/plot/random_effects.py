"""A caterpillar plot of random intercepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..inference.summary import Summary
from ..type_aliases import Axes, Label
from .axes import REFERENCE_LINE_STYLE, escape_mathtext, resolve_axes

_MAX_LABELLED_LEVELS = 60


@dataclass(kw_only=True, eq=False, repr=False)
class RandomEffectsDisplay:
    """A caterpillar plot: each level's intercept and its interval, in increasing order.

    Up to 60 levels are labelled.

    Parameters
    ----------
    name : str
        The grouping column.
    levels : sequence of labels
        Its levels.
    estimates : ndarray of shape (n_levels,)
        Their intercepts, in log-odds.
    lower, upper : ndarray of shape (n_levels,)
        The lower and upper limits of the intervals.
    interval_name : str, default="interval"
        The name of the intervals in the label of the x axis.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure that contains them.
    points_ : matplotlib Line2D
        The estimates.
    intervals_ : matplotlib LineCollection
        The intervals.

    Examples
    --------
    >>> import pandas as pd
    >>> from skl_torch_logreg import TorchMixedEffectsClassifier, summarize
    >>> from skl_torch_logreg.plot import RandomEffectsDisplay
    >>> X = pd.DataFrame({"dose": [0, 1] * 12, "clinic": sorted("abc" * 8)})
    >>> y = [int(digit) for digit in "00000100" "01100111" "11110111"]
    >>> model = TorchMixedEffectsClassifier(random_intercepts=["clinic"]).fit(X, y)
    >>> list(RandomEffectsDisplay.from_summary(summarize(model, X, y)).levels)
    ['a', 'b', 'c']
    """

    name: str
    levels: Sequence[Label]
    estimates: NDArray[Any]
    lower: NDArray[Any]
    upper: NDArray[Any]
    interval_name: str = "interval"

    @classmethod
    def from_summary(
        cls, summary: Summary, *, column: str | None = None, ax: Axes | None = None
    ) -> Self:
        """Plot the random intercepts of one grouping column.

        Parameters
        ----------
        summary : Summary
            The result of `summarize` for a `TorchMixedEffectsClassifier`.
        column : str, default=None
            The grouping column. None selects the first.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        RandomEffectsDisplay
            The display, which holds the axes and the artists.
        """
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

    def plot(self, ax: Axes | None = None) -> Self:
        """Plot the intercepts and their intervals.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        RandomEffectsDisplay
            The display, which holds the axes and the artists.
        """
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
