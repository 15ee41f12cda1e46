"""The estimator with random intercepts."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ..objective.result import SolverResult
from ..problem.columns import RANDOM_INTERCEPT_PREFIX
from ..problem.dataset import LocalDataset
from ..problem.grouping import Grouping
from ..problem.targets import read_proportions, read_weights
from ..public_path import use_public_path
from ..sklearn_private import Interval, StrOptions, fit_context
from ..type_aliases import Device, Features
from .base import GroupedEstimator
from .logistic_normal import compute_marginal_log_odds
from .mixed_problem import MixedProblem
from .table import GroupedTable


@use_public_path
class TorchMixedEffectsClassifier(GroupedEstimator):
    """Logistic regression with a normal random intercept for each level of some columns.

    The coefficients and the variances maximise the likelihood, integrated over the intercepts.

    Parameters
    ----------
    random_intercepts : list of str or int, default=None
        The names or indices of the grouping columns of X, which may be nested or crossed. They are
        not needed after a `Formula` with terms such as `(1 | hospital)`.
    quadrature_points : int or "auto", default="auto"
        The order of adaptive Gauss-Hermite quadrature, up to 257. 1 is Laplace's approximation,
        which is the only choice for several grouping columns. For one, "auto" raises the order
        until the estimates stop moving.
    alpha : float, default=0.0
        The strength of the ridge `alpha / 2 * |coef|^2`.
    fit_intercept : bool, default=True
        Whether to add a fixed intercept, which is not penalised.
    target_type : {"labels", "proportions"}, default="labels"
        For grouped counts, y is successes / trials and `sample_weight` is the trials.
    tol : float, default=1e-4
        About the distance from the optimum, in standard errors.
    max_iter : int, default=100
        The limit on iterations, at each order of quadrature.
    device : str or torch.device, default="auto"
        One of "auto", "cpu", "cuda" and "cuda:N". "auto" uses a GPU if that is likely to be faster,
        and continues on the CPU if it fails.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features)
        The log odds ratios of `classes_[1]`, for the columns of X that are not grouping columns.
    intercept_ : ndarray of shape (1,)
        The fixed intercept.
    random_std_ : ndarray of shape (n_grouping_columns,)
        The standard deviation of each column's intercepts. It may be zero.
    levels_ : list of ndarrays of shape (n_levels,)
        The sorted labels of each grouping column.
    random_effects_ : list of ndarrays of shape (n_levels,)
        The most probable intercept of each label in `levels_`.
    log_likelihood_ : float
        The marginal log-likelihood, with any binomial coefficients and without the penalty.
    quadrature_points_ : int
        The order of quadrature that was used.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    n_features_in_ : int
        The number of columns of X, including the grouping columns.
    feature_names_in_ : ndarray of shape (n_columns,)
        The names of those columns, if X had them.
    device_ : str
        The device on which the fit ran.

    Examples
    --------
    >>> import numpy as np
    >>> from skl_torch_logreg import TorchMixedEffectsClassifier
    >>> rng = np.random.default_rng(0)
    >>> dose, clinic = rng.normal(size=2000), rng.integers(100, size=2000)
    >>> y = dose + rng.normal(size=100)[clinic] + rng.logistic(size=2000) > 0
    >>> X = np.column_stack((dose, clinic))
    >>> model = TorchMixedEffectsClassifier(random_intercepts=[1]).fit(X, y)
    >>> model.coef_.round(), model.random_std_.round()
    (array([[1.]]), array([1.]))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **GroupedEstimator._parameter_constraints,
        "random_intercepts": [str, Integral, "array-like", None],
        "quadrature_points": [Interval(Integral, 1, 257, closed="both"), StrOptions({"auto"})],
        "fit_intercept": ["boolean"],
        "target_type": [StrOptions({"labels", "proportions"})],
    }
    _grouping_parameter = "random_intercepts"
    _grouping_prefix = RANDOM_INTERCEPT_PREFIX

    def __init__(
        self,
        random_intercepts: str | int | Sequence[str | int] | None = None,
        *,
        quadrature_points: int | str = "auto",
        alpha: float = 0.0,
        fit_intercept: bool = True,
        target_type: str = "labels",
        tol: float = 1e-4,
        max_iter: int = 100,
        device: Device = "auto",
    ) -> None:
        self.random_intercepts = random_intercepts
        self.quadrature_points = quadrature_points
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.target_type = target_type
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    @fit_context
    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.
        y : array-like of shape (n_samples,)
            Labels of two classes, or the proportions that `target_type` selects.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times, within its groups.

        Returns
        -------
        Self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    def _fit_table(
        self, table: GroupedTable, dataset: LocalDataset, device: torch.device
    ) -> SolverResult:
        problem = MixedProblem(table, dataset, self._fit_params, device)
        result = problem.solve(self.tol, self.max_iter)
        self.intercept_ = result.intercept
        self.random_std_ = problem.get_stds()
        self.levels_ = problem.labels
        self.random_effects_ = problem.split_levels(problem.fit.point.state.effects)
        self.log_likelihood_ = problem.compute_log_likelihood()
        self.quadrature_points_ = problem.fit.likelihood.point_count
        return result

    def _compute_log_odds(self, table: GroupedTable, logits: NDArray[Any]) -> NDArray[Any]:
        """A level that `fit` has not seen is integrated out."""
        logits = logits + self.intercept_
        variances = np.zeros(len(logits))
        for name, grouping, levels, effects, std in zip(
            table.layout.grouping_names,
            table.groupings,
            self.levels_,
            self.random_effects_,
            self.random_std_,
            strict=True,
        ):
            indices, is_known = _match_levels(grouping, levels, name)
            logits += np.where(is_known, effects[indices], 0.0)
            variances[~is_known] += std**2
        for variance in np.unique(variances[variances > 0]):
            rows = variances == variance
            logits[rows] = compute_marginal_log_odds(logits[rows], variance**0.5)
        return logits

    def predict(self, X: Features) -> NDArray[Any]:
        """Predict each row's more probable class.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.

        Returns
        -------
        ndarray of shape (n_samples,)
            The labels.
        """
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    def score(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy, or for proportions the negative mean log loss.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.
        y : array-like of shape (n_samples,)
            The true targets, as for `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the score.

        Returns
        -------
        float
            The score.
        """
        if self.target_type == "labels":
            return super().score(X, y, sample_weight)
        log_probabilities = self.predict_log_proba(X)
        proportions = read_proportions(y, len(log_probabilities))
        weights = read_weights(sample_weight, len(proportions))
        return float(np.average(np.vecdot(proportions, log_probabilities), weights=weights))


def _match_levels(grouping: Grouping, levels: NDArray[Any], name: str) -> tuple[Any, Any]:
    """Each row's index in `levels`, and whether its label is there."""
    labels = grouping.labels
    if isinstance(labels[0], str) != isinstance(levels[0], str):
        raise ValueError(
            f"The grouping column {name!r} has labels such as {labels[:1].tolist()}, but in fit it "
            f"had another type, as in {levels[:1].tolist()}. Convert it."
        )
    indices = np.searchsorted(levels, labels).clip(max=len(levels) - 1)
    return indices[grouping.codes], (levels[indices] == labels)[grouping.codes]
