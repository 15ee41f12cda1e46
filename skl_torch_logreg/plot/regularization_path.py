"""The coefficients and the cross-validated score, as functions of C."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from ..estimators.cv import TorchLogisticClassifierCV
from ..estimators.label_search import extract_label
from ..estimators.search import compute_mean_and_standard_error, select_best_and_1se
from ..inference.preprocessing.feature_lineage import Lineage
from ..objective.links import MultilabelLink
from ..type_aliases import Axes, Label
from .axes import REFERENCE_LINE_STYLE, escape_mathtext, resolve_axes_pair, set_x_label
from .meta_estimators import iterate_nested_estimators, unwrap_fitted_model

_1SE_LINE_STYLE = REFERENCE_LINE_STYLE | {"linestyle": ":"}
_MAX_TICK_COUNT = 10


@dataclass(kw_only=True, eq=False, repr=False)
class RegularizationPathDisplay:
    """Each coefficient against C, above the mean score of the folds and its standard error.

    Lines mark the best C and the one-standard-error choice, and the top axis shows the number of
    nonzero coefficients. An infinite C is left out.

    Parameters
    ----------
    Cs : ndarray of shape (n_Cs,)
        The inverse strengths of the penalty.
    coefs : ndarray of shape (n_Cs, n_features)
        The coefficients at each C.
    scores : ndarray of shape (n_folds, n_Cs)
        Each fold's score at each C.
    best_C : float
        The C with the best score.
    feature_names : sequence of str, default=None
        The names in the legend.
    coef_name, score_name : str
        The labels of the two y axes.

    Attributes
    ----------
    ax_, score_ax_ : matplotlib Axes
        The axes of the coefficients and of the score.
    figure_ : matplotlib Figure
        The figure that contains them.
    lines_ : list of matplotlib Line2D
        The features in the legend, by descending absolute coefficient at `best_C`.
    other_lines_ : matplotlib LineCollection
        The other features, except those whose coefficient is zero at every C.
    score_line_ : matplotlib Line2D
        The mean score.
    count_ax_ : matplotlib Axes
        The top axis.
    C_1se_ : float
        The smallest C whose mean score is within one standard error of the best.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import TorchLogisticClassifierCV
    >>> from skl_torch_logreg.plot import RegularizationPathDisplay
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> search = TorchLogisticClassifierCV(alphas=5, l1_ratios=[1]).fit(X[:, :4], y)
    >>> RegularizationPathDisplay.from_estimator(search).coefs.shape
    (5, 4)
    """

    Cs: NDArray[Any]
    coefs: NDArray[Any]
    scores: NDArray[Any]
    best_C: float
    feature_names: Sequence[str] | None = None
    coef_name: str = "Coefficient"
    score_name: str = "Score"

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        l1_ratio: float | None = None,
        class_label: Label = None,
        feature_names: Sequence[str] | None = None,
        n_named: int = 8,
        ax: Axes | None = None,
        score_ax: Axes | None = None,
    ) -> Self:
        """Plot the path of a fitted search, with the coefficients of its fits to all the rows.

        Parameters
        ----------
        estimator : estimator
            A `TorchLogisticClassifierCV` or `LogisticRegressionCV`, or a Pipeline that ends in one.
        l1_ratio : float, default=None
            One of the values that were tried. None selects `l1_ratio_`.
        class_label : label, default=None
            The class whose coefficients are plotted. For three or more classes, None plots each
            feature's norm across them. A multilabel search requires the index of a label.
        feature_names : sequence of str, default=None
            None takes the names from X and the earlier steps.
        n_named : int, default=8
            The legend names this many of the largest coefficients at the best C. The others are
            grey.
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.
        score_ax : matplotlib Axes, default=None
            The axes of the score. If only `ax` is given, it is drawn there with its scale on the
            right.

        Returns
        -------
        RegularizationPathDisplay
            The display, which holds the axes and the artists.
        """
        model = unwrap_fitted_model(estimator, "coefs_paths_", "a TorchLogisticClassifierCV")
        if not isinstance(model, TorchLogisticClassifierCV):
            raise ValueError(
                f"estimator must be a cross-validated estimator of skl_torch_logreg. Got {model}."
            )
        if model._get_link() is MultilabelLink:
            model = _select_label(model, class_label)
            class_label = None
        l1_ratios, scores = model._get_fold_scores()
        fitted_l1_ratio = model._get_fitted_penalty()[1]
        l1_ratio_index = _find_l1_ratio_index(l1_ratios, l1_ratio, fitted_l1_ratio)
        paths = model.coef_path_[l1_ratio_index]
        coefs, coef_name = _select_class_coefs(paths, model.classes_.tolist(), class_label)
        scores = scores[:, l1_ratio_index]
        scoring = model._get_scoring()
        if l1_ratio is None and model.refit != "1se":
            best_C = float(np.ravel(model.C_)[0])
        else:
            best_C = model.Cs_[select_best_and_1se(model.alphas_, scores)[0]]
        if feature_names is None:
            feature_names = _resolve_feature_names(estimator)
        return cls(
            Cs=model.Cs_,
            coefs=coefs,
            scores=scores,
            best_C=best_C,
            feature_names=feature_names,
            coef_name=coef_name,
            score_name=f"CV {scoring if isinstance(scoring, str) else 'score'}",
        ).plot(ax, score_ax=score_ax, n_named=n_named)

    def plot(
        self, ax: Axes | None = None, *, score_ax: Axes | None = None, n_named: int = 8
    ) -> Self:
        """Plot the path and the score.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. None creates a figure.
        score_ax : matplotlib Axes, default=None
            The axes of the score. If only `ax` is given, it is drawn there with its scale on the
            right.
        n_named : int, default=8
            The legend names this many of the largest coefficients at the best C. The others are
            grey.

        Returns
        -------
        RegularizationPathDisplay
            The display, which holds the axes and the artists.
        """
        feature_count = self.coefs.shape[1]
        if self.feature_names is not None and len(self.feature_names) != feature_count:
            raise ValueError(
                f"feature_names has {len(self.feature_names)} names for {feature_count} features."
            )
        if n_named < 0:
            raise ValueError(f"n_named must not be negative. Got {n_named}.")
        finite_count = np.count_nonzero(np.isfinite(self.Cs))  # C=inf cannot be plotted
        if not finite_count:
            raise ValueError(f"Cs must contain a finite value. Got {self.Cs}.")
        C_indices = np.argsort(self.Cs)[:finite_count]
        self.ax_, self.score_ax_ = resolve_axes_pair(ax, score_ax, "score_ax")
        self.figure_ = self.ax_.figure
        self.ax_.set(xscale="log", ylabel=escape_mathtext(self.coef_name))
        self.score_ax_.set(xscale="log", ylabel=escape_mathtext(self.score_name))
        self.C_1se_ = float(self.Cs[select_best_and_1se(1 / np.asarray(self.Cs), self.scores)[1]])
        self._plot_scores(self.Cs[C_indices], self.scores[:, C_indices])
        self._plot_nonzero_counts(self.Cs[C_indices], self.coefs[C_indices])
        self._plot_coefs(self.Cs[C_indices], self.coefs[C_indices], n_named)
        set_x_label("C (a larger C is a weaker penalty)", self.ax_, self.score_ax_)
        return self

    def _plot_coefs(self, Cs: NDArray[Any], coefs: NDArray[Any], n_named: int) -> None:
        from matplotlib.collections import LineCollection

        best_coefs = coefs[min(int(np.searchsorted(Cs, self.best_C)), len(Cs) - 1)]
        feature_order = np.lexsort((-np.abs(coefs).max(axis=0), -np.abs(best_coefs)))
        feature_order = feature_order[coefs[:, feature_order].any(axis=0)]
        named_indices = feature_order[:n_named]
        other_indices = feature_order[n_named:]
        # A single artist, because a model may have thousands of features.
        segments = [np.column_stack((Cs, coefs[:, index])) for index in other_indices]
        self.other_lines_ = LineCollection(segments, colors="0.75", linewidths=0.6, zorder=1)
        self.ax_.add_collection(self.other_lines_)
        self.lines_ = [self.ax_.plot(Cs, coefs[:, index])[0] for index in named_indices]
        self.ax_.axvline(self.best_C, **REFERENCE_LINE_STYLE)
        self.ax_.axvline(self.C_1se_, **_1SE_LINE_STYLE)
        if self.lines_:
            names = None if self.feature_names is None else list(self.feature_names)
            # matplotlib hides a label that starts with an underscore, so prefix a space.
            labels = [
                f" x{index}" if names is None else f" {escape_mathtext(names[index])}"
                for index in named_indices
            ]
            self.ax_.legend(self.lines_, labels, loc="upper left", fontsize="small")

    def _plot_scores(self, Cs: NDArray[Any], scores: NDArray[Any]) -> None:
        ax = self.score_ax_
        mean, standard_error = compute_mean_and_standard_error(scores)
        has_standard_error = len(scores) > 1  # cv="approximate_loo" has a single fold
        label = "mean of the folds" if has_standard_error else "held-out score"
        (self.score_line_,) = ax.plot(Cs, mean, "k.-", label=label)
        band_style = {"color": "k", "alpha": 0.12, "lw": 0, "label": "± 1 standard error"}
        if has_standard_error:
            ax.fill_between(Cs, mean - standard_error, mean + standard_error, **band_style)
        ax.axvline(self.best_C, label=f"best C = {self.best_C:.3g}", **REFERENCE_LINE_STYLE)
        if has_standard_error:
            ax.axvline(self.C_1se_, label=f"C within 1 SE = {self.C_1se_:.3g}", **_1SE_LINE_STYLE)
        ax.legend(loc="best", fontsize="small")

    def _plot_nonzero_counts(self, Cs: NDArray[Any], coefs: NDArray[Any]) -> None:
        tick_count = min(len(Cs), _MAX_TICK_COUNT)
        tick_indices = np.linspace(0, len(Cs) - 1, tick_count).round().astype(int)
        nonzero_counts = np.count_nonzero(coefs[tick_indices], axis=1)
        self.count_ax_ = self.ax_.secondary_xaxis("top", xlabel="Nonzero coefficients")
        self.count_ax_.set_xticks(Cs[tick_indices], map(str, nonzero_counts))
        self.count_ax_.minorticks_off()


def _select_label(model: Any, label: Any) -> Any:
    """Return the cross-validated binary model of `label` in the multilabel search `model`."""
    if label not in (labels := model.classes_.tolist()):
        raise ValueError(
            "A multilabel search has a path for each label, so class_label must be the index of "
            f"one, from 0 to {labels[-1]}. Got class_label={label!r}."
        )
    search = extract_label(model, labels.index(label))
    if np.isnan(search.scores_).all():
        raise ValueError(
            f"Label {label} has no path to plot: it is constant, or no fold scored it."
        )
    return search


def _find_l1_ratio_index(
    l1_ratios: NDArray[Any], l1_ratio: float | None, fitted_l1_ratio: float
) -> int:
    if l1_ratio is not None and not np.isclose(l1_ratios, l1_ratio).any():
        raise ValueError(f"l1_ratio={l1_ratio} is not in l1_ratios={l1_ratios.tolist()}.")
    # Use the nearest value, since with refit=False `l1_ratio_` is a mean over the folds.
    return int(np.abs(l1_ratios - (fitted_l1_ratio if l1_ratio is None else l1_ratio)).argmin())


def _select_class_coefs(
    paths: NDArray[Any], classes: list[Any], label: Any
) -> tuple[NDArray[Any], str]:
    """Return the coefficients of class `label` with shape (n_Cs, n_features), and their axis label.

    `paths` has the shape (n_Cs, n_outputs, n_features).
    """
    is_binary = paths.shape[1] == 1
    if label is None:
        if is_binary:
            return paths[:, 0], "Coefficient"
        return np.linalg.norm(paths, axis=1), "Norm of the coefficients across classes"
    if label not in classes:
        raise ValueError(f"class_label={label!r} is not one of the classes, {classes}.")
    index = classes.index(label)
    coefs = paths[:, 0] * (2 * index - 1) if is_binary else paths[:, index]
    return coefs, f"Coefficient for {label}"


def _resolve_feature_names(estimator: BaseEstimator) -> list[str]:
    """Return the names of the model's features, after the transformers of every Pipeline."""
    *wrappers, model = iterate_nested_estimators(estimator)
    pipelines = [wrapper for wrapper in wrappers if isinstance(wrapper, Pipeline)]
    steps = [step for pipeline in pipelines for _, step in pipeline.steps[:-1]]
    return [feature.name for feature in Lineage(steps, [], model._get_columns()).features]
