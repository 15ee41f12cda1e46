"""The conditional logit estimator."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags

from ..estimators.convergence import emit_warning
from ..objective.result import SolverResult
from ..problem.columns import STRATA_PREFIX
from ..problem.dataset import LocalDataset
from ..public_path import use_public_path
from ..sklearn_private import fit_context
from ..type_aliases import Device, Features
from .base import GroupedEstimator
from .conditional_likelihood import ConditionalLikelihood
from .table import GroupedTable


@use_public_path
class TorchConditionalClassifier(GroupedEstimator):
    """Conditional logistic regression, for matched sets and for choices among alternatives.

    It maximises the exact likelihood of which rows are cases, given each stratum's number of them.
    Anything that is constant within a stratum cancels, so there is no intercept.

    Parameters
    ----------
    strata : str, int or list, default=None
        The name or index of the column of X that holds each row's stratum. It is not needed after a
        `Formula` with a term `strata(name)`. A list of columns gives their combinations.
    alpha : float, default=0.0
        The strength of the ridge `alpha / 2 * |coef|^2`.
    tol : float, default=1e-4
        About the distance from the optimum, in standard errors.
    max_iter : int, default=100
        The limit on Newton steps.
    device : str or torch.device, default="auto"
        One of "auto", "cpu", "cuda" and "cuda:N". "auto" uses a GPU if that is likely to be faster,
        and continues on the CPU if it fails.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features)
        The log odds ratios of `classes_[1]`, for the columns of X other than `strata`.
    chosen_class_ : label
        The class that had fewer rows in the informative strata, or on a tie `classes_[1]`.
        Predictions assume that one row of each stratum has it.
    log_likelihood_ : float
        The conditional log-likelihood, without the penalty.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective`. It is NaN for separated
        data.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    n_features_in_ : int
        The number of columns of X, including `strata`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The names of those columns, if X had them.
    device_ : str
        The device on which the fit ran.

    Examples
    --------
    In three of four matched pairs only the case was exposed, and in one only the control.

    >>> import numpy as np
    >>> from skl_torch_logreg import TorchConditionalClassifier
    >>> exposed, pair = [1, 0, 1, 0, 1, 0, 0, 1], [0, 0, 1, 1, 2, 2, 3, 3]
    >>> X, y = np.column_stack((exposed, pair)), [1, 0] * 4
    >>> np.exp(TorchConditionalClassifier(strata=1).fit(X, y).coef_).round(2)
    array([[3.]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **GroupedEstimator._parameter_constraints,
        "strata": [str, Integral, "array-like", None],
    }
    _grouping_parameter = "strata"
    _grouping_prefix = STRATA_PREFIX

    def __init__(
        self,
        strata: str | int | Sequence[str | int] | None = None,
        *,
        alpha: float = 0.0,
        tol: float = 1e-4,
        max_iter: int = 100,
        device: Device = "auto",
    ) -> None:
        self.strata = strata
        self.alpha = alpha
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    @fit_context
    def fit(self, X: Features, y: ArrayLike) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.
        y : array-like of shape (n_samples,)
            Labels of two classes. A stratum may have any number of rows of each.

        Returns
        -------
        Self
            The fitted estimator.
        """
        return self._fit(X, y, None)

    def _create_likelihood(
        self, table: GroupedTable, dataset: LocalDataset, device: torch.device
    ) -> ConditionalLikelihood:
        return ConditionalLikelihood(table, dataset.labels == 1, self._fit_params["alpha"], device)

    def _fit_table(
        self, table: GroupedTable, dataset: LocalDataset, device: torch.device
    ) -> SolverResult:
        likelihood = self._create_likelihood(table, dataset, device)
        if not likelihood.blocks:
            message = "No stratum has both classes, so coef_ is zero. Check the strata."
            emit_warning(message, UserWarning)
        result = likelihood.maximize(self.tol, self.max_iter)
        self.log_likelihood_ = likelihood.compute_log_likelihood()
        self.optimality_gap_ = float(result.gap)
        excess = sum((2 * b.case_counts - b.columns.shape[1]).sum() for b in likelihood.blocks)
        self.chosen_class_ = self.classes_[0 if excess > 0 else 1]
        return result

    def _get_sign(self) -> int:
        return 1 if self.chosen_class_ == self.classes_[1] else -1

    def _compute_log_odds(self, table: GroupedTable, logits: NDArray[Any]) -> NDArray[Any]:
        """A stratum's best row is compared with a sum of the others, since 1 - p would cancel."""
        utilities = self._get_sign() * logits
        codes, best_rows = _find_best_rows(table, utilities)
        utilities -= utilities[best_rows][codes]
        odds = np.exp(utilities)
        odds[best_rows] = 0.0
        others = np.bincount(codes, odds)[codes] - odds + 1
        others[best_rows] = np.bincount(codes, odds)
        with np.errstate(divide="ignore"):
            return self._get_sign() * (utilities - np.log(others))

    def predict(self, X: Features) -> NDArray[Any]:
        """Predict which row of each stratum is chosen.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.

        Returns
        -------
        ndarray of shape (n_samples,)
            The label `chosen_class_` for the most probable row of each stratum, and the other label
            for the rest.
        """
        table, logits = self._compute_logits(X)
        is_chosen = np.zeros(len(logits), bool)
        is_chosen[_find_best_rows(table, self._get_sign() * logits)[1]] = True
        return self.classes_[np.where(is_chosen == (self._get_sign() > 0), 1, 0)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on rows that are not in strata
        return tags


def _find_best_rows(table: GroupedTable, utilities: NDArray[Any]) -> tuple[NDArray[Any], Any]:
    """Each row's stratum, and each stratum's first row of the highest utility."""
    codes = table.combine_groupings().codes
    maxima = np.full(codes.max() + 1, -np.inf)
    np.maximum.at(maxima, codes, utilities)
    candidates = np.flatnonzero(utilities == maxima[codes])
    return codes, candidates[np.unique(codes[candidates], return_index=True)[1]]
