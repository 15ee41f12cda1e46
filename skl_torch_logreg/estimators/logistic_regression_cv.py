"""The cross-validated classifier with scikit-learn's name, defaults and attributes."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import linear_model

from ..problem.spec import is_unset
from ..sklearn_private import StrOptions
from .cv import TorchLogisticClassifierCV
from .search import SearchResult
from .search_parameters import SHARED_PARAMETERS_DOC


class LogisticRegressionCV(TorchLogisticClassifierCV, linear_model.LogisticRegressionCV):
    __doc__ = f"""Logistic regression with `alpha` and `l1_ratio` chosen by cross-validation.

    It has the parameters, defaults and fitted attributes of scikit-learn's class, and the search
    of `TorchLogisticClassifierCV`, which solves every fit to its optimum.

    Parameters
    ----------
    l1_ratios : list of floats, default=(0.0,)
        The values of `l1_ratio` to try, from 0 to 1.
    penalty : {{"l1", "l2", "elasticnet"}}, optional
        "l1" and "l2" override `l1_ratios`.
    scoring : str, callable or None
        The score to maximise, which `score` uses too. The default is accuracy, or for
        proportions "neg_log_loss".
    use_legacy_attributes : bool, optional
        True gives the attributes scikit-learn's legacy layout, with dicts by class.
{SHARED_PARAMETERS_DOC}
    Attributes
    ----------
    alpha_, C_, l1_ratio_, alphas_, Cs_, l1_ratios_, scores_, coefs_paths_, n_iter_
        As in scikit-learn. The default layout is that of `TorchLogisticClassifierCV`.
    optimality_gaps_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        In either layout, the certified gap of each fold's fit at each penalty.
    coef_path_, intercept_path_ : ndarray
        In either layout, the fits to all the rows, as in `TorchLogisticClassifierCV`.

    The other attributes are those of `LogisticRegression`, for the final model.
    """
    __module__ = "skl_torch_logreg"  # pickles name the public path, which will not move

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
        alphas: Any = 10,
        Cs: Any = "deprecated",
        l1_ratios: Any = (0.0,),
        fit_intercept: bool = True,
        cv: Any = None,
        dual: bool | str = "deprecated",
        scoring: Any = "warn",
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: dict[Any, float] | str | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool | str = True,
        intercept_scaling: float | str = "deprecated",
        random_state: int | np.random.RandomState | None = None,
        use_legacy_attributes: bool | str = "deprecated",
        penalty: str = "deprecated",
        device: "str | torch.device" = "auto",
        penalty_factor: Any = None,
        bounds: Any = None,
        feature_groups: Any = None,
        prior_coef: Any = None,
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
                f"penalty='elasticnet' needs l1_ratios above 0. Got l1_ratios={self.l1_ratios}."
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
