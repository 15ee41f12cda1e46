"""A forest plot of odds ratios."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import wrap
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..inference.reporting.number_format import format_odds_ratio
from ..inference.reporting.table_rows import Row, iterate_rows_with_references
from ..inference.results.estimates import format_term
from ..inference.summary import Summary
from ..type_aliases import Axes
from .axes import REFERENCE_LINE_STYLE, escape_mathtext, resolve_axes

_MAX_ROW_COUNT = 200  # the figure is then more than 50 inches tall
_MAX_ODDS_RATIO = 1e100  # matplotlib's logarithmic axis overflows at smaller values than float64
_TITLE_WIDTH = 72  # characters
_FOOTNOTE_WIDTH = 80  # characters
_NOTE_STYLE = {"va": "center", "color": "0.4", "bbox": {"color": "white", "pad": 1}}


@dataclass(kw_only=True, eq=False, repr=False)
class OddsRatioDisplay:
    """A forest plot: each term's odds ratio and interval, on a logarithmic axis and as text.

    A term without an interval gets a note instead of a point, since its estimate may be arbitrary.

    Parameters
    ----------
    names : sequence of str
        The name of each row.
    odds_ratios : ndarray of shape (n_terms,)
        The estimates.
    lower, upper : ndarray of shape (n_terms,)
        The lower and upper limits of the intervals.
    interval_name : str, default="interval"
        The name of the intervals in the label of the x axis.
    is_reference : ndarray of shape (n_terms,), default=None
        Whether each row is the reference level of a categorical feature.
    title : str, default=""
        Drawn above the axes. `from_summary` passes the title that names the modelled class.
    notes : sequence of str, default=()
        Drawn below the axes.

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
    numbers_ : matplotlib Axes
        The secondary y axis, whose tick labels are the formatted odds ratios and intervals.
    notes_ : matplotlib Annotation
        The notes.

    Examples
    --------
    >>> from skl_torch_logreg import LogisticRegression, summarize
    >>> from skl_torch_logreg.plot import OddsRatioDisplay
    >>> X, y = [[0]] * 10 + [[1]] * 10, [1] * 2 + [0] * 8 + [1] * 5 + [0] * 5
    >>> summary = summarize(LogisticRegression(alpha=0).fit(X, y), X, y)
    >>> OddsRatioDisplay.from_summary(summary).odds_ratios.round(2)
    array([4.])
    """

    names: Sequence[str]
    odds_ratios: NDArray[Any]
    lower: NDArray[Any]
    upper: NDArray[Any]
    interval_name: str = "interval"
    is_reference: NDArray[np.bool] | None = None
    title: str = ""
    notes: Sequence[str] = ()

    @classmethod
    def from_summary(
        cls, summary: Summary, *, terms: Sequence[str] | None = None, ax: Axes | None = None
    ) -> Self:
        """Plot the odds ratios of a summary, without its intercepts.

        Parameters
        ----------
        summary : Summary
            The result of `summarize`.
        terms : sequence of str, default=None
            The single rows, or whole terms of a formula, to plot in this order. None selects all.
            There may be up to 200 rows.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        OddsRatioDisplay
            The display, which holds the axes and the artists.
        """
        rows = [row for row in iterate_rows_with_references(summary) if row.group is not None]
        if terms is not None:
            rows = _select_rows(rows, terms)
        if not 0 < len(rows) <= _MAX_ROW_COUNT:
            raise ValueError(
                f"A forest plot must have from 1 to {_MAX_ROW_COUNT} rows. Got {len(rows):,}. "
                "Select the rows with terms=[...]."
            )
        columns = summary._get_table_columns()
        estimates = np.column_stack(
            [columns[f"odds_ratio{suffix}"] for suffix in ("", "_low", "_high")]
        )
        reference_estimate = 1.0, np.nan, np.nan
        odds_ratios, lower, upper = np.transpose(
            [
                reference_estimate if row.term_index is None else estimates[row.term_index]
                for row in rows
            ]
        )
        return cls(
            names=[format_term(row.term) for row in rows],
            odds_ratios=odds_ratios,
            lower=lower,
            upper=upper,
            is_reference=np.array([row.term_index is None for row in rows]),
            interval_name=f"{100 * (1 - summary.alpha):g}% {summary.interval_kind} interval",
            title=summary.title,
            notes=summary.notes,
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Plot the odds ratios and their intervals.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        OddsRatioDisplay
            The display, which holds the axes and the artists.
        """
        row_count = len(self.names)
        title_lines = wrap(self.title, _TITLE_WIDTH)
        note_lines = [line for note in self.notes for line in wrap(note, _FOOTNOTE_WIDTH)]
        text_height = 0.2 * len(title_lines) + 0.13 * len(note_lines)  # inches
        ax = resolve_axes(ax, height=1.2 + 0.26 * row_count + text_height)
        self.ax_ = ax
        self.figure_ = ax.figure
        is_in_range = (self.lower > 1 / _MAX_ODDS_RATIO) & (self.upper < _MAX_ODDS_RATIO)
        indices = np.flatnonzero(is_in_range)
        ax.set_xscale("log")
        self.intervals_ = ax.hlines(indices, self.lower[indices], self.upper[indices], color="C0")
        (self.points_,) = ax.plot(self.odds_ratios[indices], indices, "o", color="C0", markersize=5)
        ax.axvline(1, **REFERENCE_LINE_STYLE)
        is_reference = np.zeros(row_count, bool) if self.is_reference is None else self.is_reference
        reference_indices = np.flatnonzero(is_reference)
        ax.scatter(
            np.ones(len(reference_indices)),
            reference_indices,
            25,
            "white",
            edgecolors="C0",
            zorder=3,
        )
        for index in np.flatnonzero(~is_in_range & ~is_reference):
            note = "no interval" if np.isnan(self.lower[index]) else "off the scale"
            ax.text(0.01, index, note, transform=ax.get_yaxis_transform(), **_NOTE_STYLE)
        ax.set_yticks(range(row_count), [escape_mathtext(name) for name in self.names])
        ax.set_ylim(row_count - 0.4, -0.6)
        ax.set_xlabel(f"Odds ratio, with its {escape_mathtext(self.interval_name)}")
        ax.grid(axis="y", color="0.92")
        ax.set_axisbelow(True)
        _set_decimal_ticks(ax)
        self.numbers_ = ax.secondary_yaxis("right")
        self.numbers_.set_yticks(
            range(row_count), list(map(self._format_estimate, range(row_count)))
        )
        self.numbers_.tick_params(length=0)
        if title_lines:
            ax.set_title(escape_mathtext("\n".join(title_lines)), fontsize="medium")
        self.notes_ = ax.annotate(
            escape_mathtext("\n".join(note_lines)),
            xy=(0.5, 0),
            xycoords=ax.xaxis.label,
            xytext=(0, -6),
            textcoords="offset points",
            ha="center",
            va="top",
            multialignment="left",
            fontsize="x-small",
        )
        return self

    def _format_estimate(self, index: int) -> str:
        if self.is_reference is not None and self.is_reference[index]:
            return "reference"
        estimates = self.odds_ratios[index], self.lower[index], self.upper[index]
        return (
            "{} ({} to {})".format(*format_odds_ratio(*estimates))
            if np.isfinite(estimates).all()
            else ""
        )


def _select_rows(rows: list[Row], terms: Sequence[str]) -> list[Row]:
    """Return the rows whose group or name is in `terms`, in the order of `terms`."""
    names = [(row.group, row.term[1] if isinstance(row.term, tuple) else row.term) for row in rows]
    if unknown_terms := [term for term in terms if not any(term in pair for pair in names)]:
        raise ValueError(f"terms has names that are not features of the summary: {unknown_terms}.")
    return [row for term in terms for row, pair in zip(rows, names, strict=True) if term in pair]


def _set_decimal_ticks(ax: Any) -> None:
    """Format the x ticks as decimals such as 0.5, 1 and 2, instead of powers of ten."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    log_min, log_max = np.log10(ax.get_xlim())
    decade_count = log_max - log_min
    subs = (1, 2, 5) if decade_count < 3.5 else (1,)
    linear_locator = MaxNLocator(7, steps=[1, 2, 5, 10])  # these steps put a tick at 1
    ax.xaxis.set_major_locator(linear_locator if decade_count < 0.8 else LogLocator(subs=subs))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(NullLocator())
