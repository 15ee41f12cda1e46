"""The cross-validated classifier with scikit-learn's name, defaults and attributes."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import linear_model

from ..problem.spec import is_unset
from ..public_path import use_public_path
from ..sklearn_private import StrOptions
from ..type_aliases import (
    Bounds,
    ClassWeight,
    Device,
    FeatureGroups,
    PenaltyGrid,
    PerFeature,
    PriorCoef,
    Scoring,
    Seed,
    Splits,
)
from .cv import TorchLogisticClassifierCV
from .search import SearchResult


@use_public_path
class LogisticRegressionCV(TorchLogisticClassifierCV, linear_model.LogisticRegressionCV):
    """A replacement for scikit-learn's `LogisticRegressionCV` whose fits reach their optima.

    It has the parameters, defaults and fitted attributes of scikit-learn's class, and the search of
    `TorchLogisticClassifierCV`.

    Parameters
    ----------
    alphas : int, array-like of shape (n_alphas,) or "auto", default=10
        The values of `alpha` to try, or how many to space in log scale from 1e4 to 1e-4. "auto"
        takes a fine grid from the data, which for a lasso starts where the first coefficient
        enters. It continues for as long as its weakest penalty scores best.
    Cs : int, array-like of shape (n_alphas,) or "auto", optional
        The same grid, given as `1 / alpha`. Set either `alphas` or `Cs`.
    l1_ratios : array-like of shape (n_l1_ratios,), default=(0.0,)
        The values of `l1_ratio` to try, from 0 (a ridge) to 1 (a lasso).
    fit_intercept : bool, default=True
        Whether to add an intercept, which by default is not penalised.
    cv : int, splitter, iterable of splits or "approximate_loo", default=None
        The default is five stratified folds, or fewer if no class has five rows. Multilabel targets
        share one set of folds, which are not stratified. "approximate_loo" fits one path, and
        scores an estimate of each row's leave-one-out prediction as a single fold.
    dual : bool, optional
        Accepted and ignored. It does not change the model.
    scoring : str, callable or None, optional
        The score to maximise, which `score` uses too. The default is accuracy, or for proportions
        "neg_log_loss".
    solver : str, default="auto"
        With "auto" or any of scikit-learn's names, the problem's shape selects an exact method.
    tol : float, default=1e-4
        The default gives a relative optimality gap of at most 1e-6 (1e-5 in float32). The gap
        scales with `tol**2`, down to rounding error.
    max_iter : int, default=100
        The iteration limit of each fit.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class, in the fits and in the test scores. "balanced" is
        computed once, from all the rows.
    n_jobs : int, default=None
        The number of threads for folds that are fitted one by one. It does not change the result.
    verbose : int, default=0
        A positive value shows a progress bar.
    refit : bool or "1se", default=True
        True keeps the fit to all the rows at the best mean score, and "1se" the one at the largest
        `alpha` within one standard error of that score. False averages each fold's best model.
    intercept_scaling : float, optional
        With `solver="liblinear"`, `intercept_ / intercept_scaling` is penalised.
    random_state : int, RandomState or None, default=None
        Accepted and ignored. The solvers are deterministic.
    use_legacy_attributes : bool, optional
        True gives the attributes scikit-learn's legacy layout, in which `scores_` and
        `coefs_paths_` are dicts by class. It does not affect `optimality_gaps_`, `coef_path_` or
        `intercept_path_`.
    penalty : {"l1", "l2", "elasticnet"}, optional
        If given, "l1" and "l2" override `l1_ratios`.
    device : str or torch.device, default="auto"
        One of "auto", "cpu", "cuda" and "cuda:N". "auto" uses a GPU if that is likely to be faster,
        and continues on the CPU if it fails.
    penalty_factor : array-like of shape (n_features,) or dict by column name, default=None
        Scales each feature's penalty. Zero leaves a feature unpenalised.
    bounds : (lower, upper) or dict of such pairs by column name, default=None
        Limits on the coefficients. Each side is None, a number, one value for each feature, or a
        dict by column name.
    feature_groups : array-like of shape (n_features,), dict, callable or "terms", default=None
        Each column's group label. A dict or a function maps a column's name to it, and "terms"
        groups by the terms of a `Formula`. A group's L1 term is
        `sqrt(n_columns) * norm(coef[:, group])`, so its columns enter the model together.
    prior_coef : array-like of the shape of `coef_`, dict or callable, default=None
        The penalty applies to `coef_ - prior_coef`, and so shrinks towards these values. A dict or
        a function maps a column's name to its value.
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        The type of y. "multilabel" is a matrix of 0 and 1, and selects a penalty for each column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the units of X. For two classes, those of the log-odds of
        `classes_[1]`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, which are zero if `fit_intercept` is False.
    alpha_, C_, l1_ratio_ : float
        The selected penalty.
    alphas_, Cs_ : ndarray of shape (n_alphas,)
        The strengths that were tried.
    l1_ratios_ : ndarray of shape (n_l1_ratios,)
        The L1 fractions that were tried.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        Each fold's test score at each penalty.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas, 1 or n_classes, n_features + 1)
        Each fold's model at each penalty. The intercept comes last, if there is one.
    n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        The number of iterations of each model in `coefs_paths_`.
    optimality_gaps_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        The `optimality_gap_` of each model in `coefs_paths_`, on its fold's training rows.
    coef_path_ : ndarray of shape (n_l1_ratios, n_alphas, 1 or n_classes, n_features)
        The coefficients that are fitted to all the rows, at each penalty.
    intercept_path_ : ndarray of shape (n_l1_ratios, n_alphas, 1 or n_classes)
        The intercepts of `coef_path_`.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of the columns, if X had them.
    solver_ : str
        The method that finished the fit, by the nearest of scikit-learn's solver names.
    device_ : str
        The device on which the fit ran.
    history_ : skorch.history.History
        One row for each iteration or epoch.

    Notes
    -----
    With `target_type="multilabel"`, the attributes from `alpha_` to `intercept_path_`, except
    `l1_ratios_`, have a leading label axis.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.preprocessing import scale
    >>> from skl_torch_logreg import LogisticRegressionCV
    >>> X, y = load_wine(return_X_y=True)
    >>> LogisticRegressionCV(Cs=[0.0001, 1], cv=3).fit(scale(X), y).C_
    1.0
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **TorchLogisticClassifierCV._parameter_constraints,
        "scoring": [
            *TorchLogisticClassifierCV._parameter_constraints["scoring"],
            StrOptions({"warn"}),
        ],
        "penalty": [StrOptions({"l1", "l2", "elasticnet", "deprecated"})],
        "use_legacy_attributes": ["boolean", StrOptions({"deprecated"})],
    }
    del _parameter_constraints["weight_type"]
    weight_type = "sampling"  # not a parameter here: scikit-learn's folds hold out whole rows
    penalty: Any = None  # a parameter here, which overrides the base class's property

    def __init__(
        self,
        *,
        alphas: PenaltyGrid = 10,
        Cs: PenaltyGrid = "deprecated",
        l1_ratios: ArrayLike | None = (0.0,),
        fit_intercept: bool = True,
        cv: Splits | None = None,
        dual: bool | str = "deprecated",
        scoring: Scoring = "warn",
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool | str = True,
        intercept_scaling: float | str = "deprecated",
        random_state: Seed = None,
        use_legacy_attributes: bool | str = "deprecated",
        penalty: str = "deprecated",
        device: Device = "auto",
        penalty_factor: PerFeature = None,
        bounds: Bounds = None,
        feature_groups: FeatureGroups = None,
        prior_coef: PriorCoef = None,
        target_type: str = "labels",
    ) -> None:
        super().__init__(
            alphas=alphas,
            Cs=Cs,
            l1_ratios=l1_ratios,
            fit_intercept=fit_intercept,
            cv=cv,
            dual=dual,
            scoring=scoring,
            solver=solver,
            tol=tol,
            max_iter=max_iter,
            class_weight=class_weight,
            n_jobs=n_jobs,
            verbose=verbose,
            refit=refit,
            intercept_scaling=intercept_scaling,
            random_state=random_state,
            device=device,
            penalty_factor=penalty_factor,
            bounds=bounds,
            feature_groups=feature_groups,
            prior_coef=prior_coef,
            target_type=target_type,
        )
        del self.weight_type
        self.use_legacy_attributes = use_legacy_attributes
        self.penalty = penalty

    def _get_scoring(self) -> Any:
        if self.scoring == "warn":
            return "neg_log_loss" if self._has_proportions() else "accuracy"
        return super()._get_scoring()

    def _get_l1_ratios(self) -> Any:
        l1_ratios = super()._get_l1_ratios()
        if self.penalty in ("l1", "l2"):
            return [float(self.penalty == "l1")] * len(l1_ratios)
        if self.penalty == "elasticnet" and isinstance(l1_ratios, tuple) and l1_ratios == (0.0,):
            raise ValueError(
                f"penalty='elasticnet' needs l1_ratios above 0. Got l1_ratios={l1_ratios}."
            )
        return l1_ratios

    def _has_legacy_attributes(self) -> bool:
        return not is_unset(self.use_legacy_attributes) and bool(self.use_legacy_attributes)

    def _fit_multilabel(self, *arguments: Any) -> Self:
        if self._has_legacy_attributes():
            raise ValueError(
                "use_legacy_attributes=True has no layout for target_type='multilabel'. Leave it "
                "unset, and each attribute has a leading label axis."
            )
        return super()._fit_multilabel(*arguments)

    def _set_search_attributes(self, search_result: SearchResult) -> None:
        super()._set_search_attributes(search_result)
        self.l1_ratios_ = self.l1_ratios_.astype(self.scores_.dtype)
        if not self._has_legacy_attributes():
            return
        labels = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        paths = np.moveaxis(self.coefs_paths_.swapaxes(1, 2), 3, 0)
        self.coefs_paths_ = dict(zip(labels, paths, strict=True))
        self.scores_ = {label: self.scores_.swapaxes(1, 2).copy() for label in labels}
        self.n_iter_ = self.n_iter_.swapaxes(1, 2)[None]
        for name in ("alpha_", "C_", "l1_ratio_"):
            setattr(self, name, np.full(len(labels), getattr(self, name)))

    def _get_fold_scores(self) -> tuple[NDArray[Any], NDArray[Any]]:
        l1_ratios = np.array(self._get_l1_ratios(), float)
        if not isinstance(self.scores_, dict):
            return l1_ratios, self.scores_
        fold_count, ratio_count, alpha_count = self.optimality_gaps_.shape
        scores = next(iter(self.scores_.values())).reshape(fold_count, alpha_count, ratio_count)
        return l1_ratios, scores.swapaxes(1, 2)
