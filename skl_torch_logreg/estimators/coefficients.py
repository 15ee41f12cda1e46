"""The attributes that binary and multinomial models share with scikit-learn's."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from abc import abstractmethod
from copy import deepcopy
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn import linear_model
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..nn.modules import MODULE_TYPES, LogisticModule
from ..objective.links import LogisticLink, MultilabelLink, OneVsRestLink
from ..problem.spec import ModelSpecification, is_unset
from ..sklearn_private import Interval, StrOptions
from .base import LogisticEstimator
from .conversion import SKLEARN_MAX_ITER, configure_refit, create_sklearn_one_vs_rest
from .mirror import MirroredAttribute, get_losses


def as_float_array(values: Any) -> NDArray[Any]:
    """Users may assign lists, integers or a scalar to a fitted attribute."""
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(float)


class LogisticCoefficients(LogisticEstimator):
    _shared_constraints: ClassVar[dict[str, Any]] = {
        "dual": ["boolean", StrOptions({"deprecated"})],
        "fit_intercept": ["boolean"],
        "intercept_scaling": [
            Interval(Real, 0, None, closed="neither"),
            StrOptions({"deprecated"}),
        ],
        "n_jobs": [None, Integral],
    }

    intercept_ = MirroredAttribute()
    sparsify = linear_model.LogisticRegression.sparsify
    densify = linear_model.LogisticRegression.densify

    @abstractmethod
    def _get_fitted_penalty(self) -> tuple[float, float]:
        """The effective `alpha` and `l1_ratio`."""

    def _get_label_penalties(self) -> list[tuple[float, float]]:
        """`alpha` and `l1_ratio` for each binary model of a multilabel or one-vs-rest model."""
        return [self._get_fitted_penalty()] * len(self.classes_)

    def to_sklearn(self) -> ClassifierMixin:
        """Convert to a fitted scikit-learn model that predicts the same.

        If this model has an option that scikit-learn lacks, such as `bounds`, the result's `fit`
        raises an error.

        Returns
        -------
        sklearn.linear_model.LogisticRegression
            Or a `OneVsRestClassifier` with one for each label or class. A single label gives a
            `ClassifierChain`.
        """
        check_is_fitted(self)
        alpha, l1_ratio = self._get_fitted_penalty()
        model = linear_model.LogisticRegression(
            alpha=alpha,
            l1_ratio=l1_ratio,
            fit_intercept=self._get_fit_params()["fit_intercept"],
            max_iter=SKLEARN_MAX_ITER,
            class_weight=deepcopy(self._get_fit_params()["class_weight"]),
        )
        model.coef_, model.intercept_ = deepcopy(self._get_affine_parameters())
        model.classes_, model.n_features_in_ = np.array(self.classes_), self._get_columns().count
        if hasattr(self, "feature_names_in_"):
            model.feature_names_in_ = self.feature_names_in_.copy()
        model.n_iter_ = np.array([len(get_losses(self))], dtype=np.int32)
        model.solver_ = getattr(self, "solver_", model.solver)
        configure_refit(self, model)
        if self._get_link() is LogisticLink:
            return model
        is_multilabel = self._get_link() is MultilabelLink
        return create_sklearn_one_vs_rest(model, self._get_label_penalties(), is_multilabel)

    def _get_link(self) -> type[LogisticLink]:
        params = self._get_fit_params()
        if params["target_type"] == "multilabel":
            return MultilabelLink
        is_one_vs_rest = (
            params.get("multi_class") == "ovr" and len(getattr(self, "classes_", ())) > 2
        )
        return OneVsRestLink if is_one_vs_rest else LogisticLink

    def _is_multinomial(self) -> bool:
        return len(getattr(self, "classes_", ())) > 2 and self._get_link() is LogisticLink

    def _create_base_spec(self, **spec_fields: Any) -> ModelSpecification:
        params = self._get_fit_params()
        scaling = None
        if params["solver"] == "liblinear":
            scaling = 1.0 if is_unset(params["intercept_scaling"]) else params["intercept_scaling"]
        spec_fields.update(fit_intercept=params["fit_intercept"], intercept_scaling=scaling)
        return super()._create_base_spec(**spec_fields)

    def _get_affine_parameters(self) -> tuple[Any, NDArray[Any]]:
        stored_coef = self.coef_  # this read also synchronises `intercept_`
        coef = stored_coef if issparse(stored_coef) else as_float_array(stored_coef)
        intercept = as_float_array(self.__dict__.get("intercept_", 0.0))
        return coef if coef.ndim == 2 else coef[None], np.atleast_1d(intercept)

    def _create_fitted_attributes(
        self, coef: NDArray[Any], intercept: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
        return {"coef_": coef, "intercept_": intercept}

    def _create_module(self, coef: Tensor, intercept: Tensor) -> LogisticModule:
        return MODULE_TYPES[self._get_link()](coef, intercept)

    def _compute_decision_function(self, logits: Any) -> Any:
        return self._get_link().compute_decision(logits)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_multilabel = self.target_type == "multilabel"
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = is_multilabel
        return tags
