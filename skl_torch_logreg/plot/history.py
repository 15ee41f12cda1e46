"""Loss and accuracy by epoch."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from sklearn.base import BaseEstimator

from ..type_aliases import Axes
from .axes import escape_mathtext, resolve_axes, resolve_axes_pair, set_x_label
from .meta_estimators import unwrap_fitted_model

_SPLIT_NAMES = {"train": "training", "valid": "validation"}
_MAX_MARKER_COUNT = 30  # markers keep the few epochs of an exact solver visible


class HistoryDisplay:
    """The learning curves of a fit: its loss and, if recorded, its accuracy.

    Parameters
    ----------
    history : sequence of dicts
        An estimator's `history_`. The keys `train_loss`, `valid_loss`, `train_acc` and `valid_acc`
        are plotted if present.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes of the loss curves.
    accuracy_ax_ : matplotlib Axes or None
        The axes of the accuracy curves, if there are any.
    figure_ : matplotlib Figure
        The figure that contains them.
    lines_ : dict of matplotlib Line2D
        The curves, by their keys in the history.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import LogisticRegression
    >>> from skl_torch_logreg.plot import HistoryDisplay
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = LogisticRegression(validation_fraction=0.2, random_state=0).fit(X, y)
    >>> list(HistoryDisplay.from_estimator(model).lines_)
    ['train_loss', 'valid_loss', 'valid_acc']
    """

    accuracy_ax_: Any

    def __init__(self, history: Sequence[Mapping[str, Any]]) -> None:
        self.history = history

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        ax: Axes | None = None,
        accuracy_ax: Axes | None = None,
        name: str | None = None,
    ) -> Self:
        """Plot the `history_` of a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            An estimator of this package, or a Pipeline, search or threshold classifier that wraps
            one.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.
        accuracy_ax : matplotlib Axes, default=None
            The axes of the accuracy. If only `ax` is given, it is drawn there with its scale on the
            right.
        name : str, default=None
            Identifies the fit in the legend, if several share the axes.

        Returns
        -------
        HistoryDisplay
            The display, which holds the axes and the artists.
        """
        model = unwrap_fitted_model(estimator, "history_", "an estimator of skl_torch_logreg")
        return cls(model.history_).plot(ax, accuracy_ax=accuracy_ax, name=name)

    def plot(
        self, ax: Axes | None = None, *, accuracy_ax: Axes | None = None, name: str | None = None
    ) -> Self:
        """Plot the curves.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.
        accuracy_ax : matplotlib Axes, default=None
            The axes of the accuracy. If only `ax` is given, it is drawn there with its scale on the
            right.
        name : str, default=None
            Identifies the fit in the legend, if several share the axes.

        Returns
        -------
        HistoryDisplay
            The display, which holds the axes and the artists.
        """
        if not self._find_splits("loss"):
            raise ValueError("The history has no losses: the fit ended before its first epoch.")
        has_accuracy = bool(self._find_splits("acc"))
        if has_accuracy:
            self.ax_, self.accuracy_ax_ = resolve_axes_pair(ax, accuracy_ax, "accuracy_ax")
        else:
            self.ax_ = resolve_axes(ax)
            self.accuracy_ax_ = None
        self.figure_ = self.ax_.figure
        self.lines_: dict[str, Any] = {}
        self._plot_metric(self.ax_, "loss", "loss", name)
        self.ax_.set_ylabel("Loss per row")
        is_twin = has_accuracy and ax is not None and accuracy_ax is None
        if has_accuracy:
            self._plot_metric(self.accuracy_ax_, "acc", "accuracy", name, "--" if is_twin else "-")
            self.accuracy_ax_.set_ylabel("Accuracy")
        # Twin axes overlap, so they share one legend.
        twin_lines = self.accuracy_ax_.lines if is_twin else []
        handles = [*self.ax_.get_legend_handles_labels()[0], *twin_lines]
        self.ax_.legend(handles=handles, loc="center right" if is_twin else "best")
        if has_accuracy and not is_twin:
            self.accuracy_ax_.legend()
        self.ax_.locator_params("x", integer=True, min_n_ticks=1)
        set_x_label("Epoch", self.ax_, self.accuracy_ax_)
        return self

    def _find_splits(self, metric: str) -> list[str]:
        keys = set().union(*self.history)
        return [split for split in _SPLIT_NAMES if f"{split}_{metric}" in keys]

    def _plot_metric(
        self, ax: Any, metric: str, metric_label: str, name: str | None, linestyle: str = "-"
    ) -> None:
        for split in self._find_splits(metric):
            key = f"{split}_{metric}"
            label = f"{_SPLIT_NAMES[split]} {metric_label}"
            rows = [row for row in self.history if key in row]
            loss_line = self.lines_.get(f"{split}_loss")  # one colour for each split
            (self.lines_[key],) = ax.plot(
                [row["epoch"] for row in rows],
                [row[key] for row in rows],
                linestyle=linestyle,
                marker="." if len(rows) <= _MAX_MARKER_COUNT else "",
                color=None if loss_line is None else loss_line.get_color(),
                label=label if name is None else f"{label} ({escape_mathtext(name)})",
            )
