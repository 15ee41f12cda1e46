"""The fitted sigmoid over the data, with the decision threshold and the misclassified rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from scipy.special import expit, logit
from sklearn.base import BaseEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.utils.validation import check_consistent_length, column_or_1d

from ..lazy_imports import to_host
from ..problem.frames import get_column_names
from ..sklearn_private import get_tuned_positive_label
from ..type_aliases import Axes, Features, Label
from .axes import REFERENCE_LINE_STYLE, escape_mathtext, resolve_axes
from .meta_estimators import THRESHOLD_CLASSIFIERS, iterate_nested_estimators, unwrap_fitted_model

_TOLERANCE = 1e-4  # exceeds the rounding error of float32 logits


@dataclass(kw_only=True, eq=False, repr=False)
class SigmoidDisplay:
    """The curve `expit(slope * x + intercept)`, with positive rows at 1 and negative ones at 0.

    Parameters
    ----------
    x : ndarray of shape (n_samples,)
        Each row's feature, or its decision score.
    is_positive, is_predicted_positive : ndarray of bool, of shape (n_samples,)
        Whether each row's true label, and its predicted one, is `pos_label`.
    slope, intercept : float
        The log-odds as a function of `x`.
    threshold : float, default=0.5
        The minimum probability at which a row is predicted positive.
    x_name : str, default="Decision score"
        The label of the x axis.
    pos_label : label, default=1
        The positive class.

    Attributes
    ----------
    ax_ : matplotlib Axes
        The axes.
    figure_ : matplotlib Figure
        The figure that contains them.
    line_, threshold_line_ : matplotlib Line2D
        The curve and the threshold.
    boundary_line_ : matplotlib Line2D or None
        The decision boundary, or None if it is outside the range of `x`.
    correct_, false_positives_, false_negatives_ : matplotlib PathCollection
        The rows, by the outcome of their prediction.

    Examples
    --------
    >>> from skl_torch_logreg import LogisticRegression
    >>> from skl_torch_logreg.plot import SigmoidDisplay
    >>> X, y = [[1], [2], [3], [4], [5], [6]], [0, 0, 1, 0, 1, 1]
    >>> display = SigmoidDisplay.from_estimator(LogisticRegression().fit(X, y), X, y)
    >>> display.false_positives_.get_label()
    'false positives (1)'
    """

    x: NDArray[Any]
    is_positive: NDArray[Any]
    is_predicted_positive: NDArray[Any]
    slope: float = 1.0
    intercept: float = 0.0
    threshold: float = 0.5
    x_name: str = "Decision score"
    pos_label: Label = 1

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: Features,
        y: ArrayLike,
        *,
        pos_label: Label = None,
        ax: Axes | None = None,
    ) -> Self:
        """Plot a fitted binary model over some rows.

        The x axis is the feature, in its own units, if X has one column and the score is linear in
        it. Otherwise it is the decision score.

        Parameters
        ----------
        estimator : estimator
            A binary logistic model, or a Pipeline, search or threshold classifier that wraps one.
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The rows to plot.
        y : array-like of shape (n_samples,)
            Their true labels.
        pos_label : label, default=None
            The positive class. None selects that of the threshold classifier, or else
            `classes_[1]`.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        SigmoidDisplay
            The display, which holds the axes and the artists.
        """
        classes, y = _read_labels(estimator, X, y)
        threshold, threshold_label = _get_threshold(estimator, classes[1])
        pos_label = threshold_label if pos_label is None else pos_label
        if pos_label not in classes:
            raise ValueError(f"pos_label={pos_label!r} is not one of the classes, {classes}.")
        logits = _compute_logits(estimator, X) * (1 if pos_label == classes[1] else -1)
        return cls(
            **_select_x_axis(X, logits),
            is_positive=y == pos_label,
            is_predicted_positive=to_host(estimator.predict(X)) == pos_label,
            threshold=threshold if pos_label == threshold_label else 1 - threshold,
            pos_label=pos_label,
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Plot the curve, the threshold and the rows.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.

        Returns
        -------
        SigmoidDisplay
            The display, which holds the axes and the artists.
        """
        ax = resolve_axes(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        self._plot_curve()
        self._plot_rows()
        ax.set(
            xlabel=escape_mathtext(self.x_name), ylabel=f"P(y = {escape_mathtext(self.pos_label)})"
        )
        # The upper left corner is empty for a positive slope, and the upper right otherwise.
        legend_location = "upper left" if self.slope >= 0 else "upper right"
        ax.legend(loc=legend_location, bbox_to_anchor=(0, 0, 1, 0.92), fontsize="small")
        return self

    def _plot_curve(self) -> None:
        ax = self.ax_
        x_min = self.x.min()
        x_max = self.x.max()
        grid = np.linspace(x_min, x_max, 400)
        if self.slope:  # with a large outlier, a uniform grid would undersample logits near zero
            transition_grid = (np.linspace(-8, 8, 200) - self.intercept) / self.slope
            grid = np.union1d(grid, transition_grid.clip(x_min, x_max))
        probabilities = expit(self.slope * grid + self.intercept)
        (self.line_,) = ax.plot(grid, probabilities, color="C0", label="fitted probability")
        label = f"threshold {self.threshold:.3g}"
        self.threshold_line_ = ax.axhline(self.threshold, label=label, **REFERENCE_LINE_STYLE)
        boundary = (logit(self.threshold) - self.intercept) / self.slope if self.slope else np.nan
        self.boundary_line_ = (
            ax.axvline(boundary, **REFERENCE_LINE_STYLE) if x_min <= boundary <= x_max else None
        )

    def _plot_rows(self) -> None:
        def plot_subset(mask: NDArray[Any], name: str, **style: Any) -> Any:
            label = f"{name} ({np.count_nonzero(mask):,})"
            y = actual[mask].astype(float)
            return self.ax_.scatter(self.x[mask], y, 24, label=label, **style)

        actual = self.is_positive
        predicted = self.is_predicted_positive
        self.correct_ = plot_subset(actual == predicted, "correct", color="0.5", alpha=0.35, lw=0)
        self.false_positives_ = plot_subset(
            predicted & ~actual, "false positives", marker="^", color="C1", alpha=0.7, lw=0
        )
        self.false_negatives_ = plot_subset(
            actual & ~predicted, "false negatives", marker="x", color="C3", lw=1
        )


def _read_labels(estimator: BaseEstimator, X: Any, y: Any) -> tuple[list[Any], NDArray[Any]]:
    classes = unwrap_fitted_model(estimator, "classes_", "a classifier").classes_.tolist()
    if len(classes) != 2:
        raise ValueError(f"estimator must be binary, but it has {len(classes)} classes.")
    y = column_or_1d(to_host(y))
    check_consistent_length(X, y)
    if unknown_labels := set(y.tolist()) - set(classes):
        raise ValueError(f"y has labels that are not in {classes}: {list(unknown_labels)[:10]}.")
    return classes, y


def _get_threshold(estimator: BaseEstimator, default_label: Any) -> tuple[float, Any]:
    """Return the threshold as a probability, and the class that it applies to."""
    estimators = iterate_nested_estimators(estimator)
    wrapper = next((item for item in estimators if isinstance(item, THRESHOLD_CLASSIFIERS)), None)
    if wrapper is None:
        return 0.5, default_label
    if isinstance(wrapper, FixedThresholdClassifier):
        threshold = wrapper.threshold
        label = wrapper.pos_label
    else:
        threshold = wrapper.best_threshold_
        label = get_tuned_positive_label(wrapper)
    if threshold == "auto":
        threshold = 0.5
    elif wrapper.response_method == "decision_function":
        threshold = expit(threshold)
    return float(threshold), default_label if label is None else label


def _compute_logits(estimator: BaseEstimator, X: Any) -> NDArray[Any]:
    if hasattr(estimator, "decision_function") and hasattr(estimator, "predict_proba"):
        logits = np.asarray(to_host(estimator.decision_function(X)), dtype=np.float64)
        if np.allclose(expit(logits), to_host(estimator.predict_proba(X))[:, 1], atol=_TOLERANCE):
            return logits
    raise ValueError(
        f"{type(estimator).__name__} is not a logistic model: its probabilities must be the "
        "sigmoid of its decision_function."
    )


def _select_x_axis(X: Any, logits: NDArray[Any]) -> dict[str, Any]:
    """Return the arguments of `SigmoidDisplay` that define its x axis.

    `x` is the single feature of X if `logits` is an affine function of it, and otherwise `logits`.
    """
    x = _extract_single_feature(X)
    if x is not None:
        centered = x - x.mean()
        slope = centered @ (logits - logits[0]) / (centered @ centered)
        intercept = logits.mean() - slope * x.mean()
        if np.abs(slope * x + intercept - logits).max() <= _TOLERANCE * np.abs(logits).max():
            name = (get_column_names(X) or ["Feature"])[0]
            return {"x": x, "slope": slope, "intercept": intercept, "x_name": name}
    return {"x": logits}


def _extract_single_feature(X: Any) -> NDArray[Any] | None:
    """Return the column of X if it is the only one, and is numeric, finite and not constant."""
    # A Pipeline may accept any input, such as a list of strings, a text column or missing values.
    if np.shape(X[:1] if isinstance(X, list) else X)[1:] != (1,):
        return None
    x = np.asarray(X.toarray() if issparse(X) else to_host(X))[:, 0]
    is_usable = x.dtype.kind in "biuf" and np.isfinite(x).all() and x.min() < x.max()
    return x.astype(np.float64) if is_usable else None
