"""Replacing this package's classifiers by scikit-learn's."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from contextvars import ContextVar
from copy import copy, deepcopy
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.validation import check_is_fitted

from ..problem.spec import is_unset, resolve_penalty
from .inputs import PER_FEATURE_PARAMETERS

# The argument of the running `convert_to_sklearn`, which the classifiers' __deepcopy__ reads.
CONVERSION_ROOT: ContextVar[Any] = ContextVar("conversion_root", default=None)
SKLEARN_MAX_ITER = 100_000  # the default of 100 is too low for lbfgs on unscaled columns


def convert_to_sklearn(estimator: Any) -> Any:
    """A deep copy in which scikit-learn's classifiers replace this package's, at any depth.

    A fitted classifier becomes its `to_sklearn()`, so the copy predicts the same. An unfitted one,
    such as the template of a search, becomes an unfitted one with the same penalty.

    Parameters
    ----------
    estimator : estimator
        For example a Pipeline, a search or a calibrator. It is not modified.

    Raises
    ------
    TypeError
        If it contains a `TorchOrdinalClassifier`, which scikit-learn has no class for, or if it is
        unfitted and has a parameter that scikit-learn lacks, such as `bounds`.
    """
    token = CONVERSION_ROOT.set(estimator)
    try:
        return deepcopy(estimator)
    finally:
        CONVERSION_ROOT.reset(token)


def convert_classifier(classifier: Any) -> Any:
    if not hasattr(classifier, "to_sklearn"):
        raise TypeError(
            f"scikit-learn has no equivalent of {type(classifier).__name__}. It can be served as "
            "it is, since loading it and predicting do not import torch."
        )
    if classifier.__sklearn_is_fitted__():
        return classifier.to_sklearn()
    params = deepcopy(classifier.get_params(deep=False))
    _require_equivalent_model(params)
    model = _create_search(classifier, params) if "alphas" in params else _create_model(params)
    model.set_params(
        fit_intercept=params["fit_intercept"],
        class_weight=params["class_weight"],
        max_iter=SKLEARN_MAX_ITER,
    )
    is_one_vs_rest = params["target_type"] == "multilabel" or params.get("multi_class") == "ovr"
    return OneVsRestClassifier(model) if is_one_vs_rest else model


def _require_equivalent_model(params: dict[str, Any]) -> None:
    """A template inside a fitted estimator does not affect its predictions."""
    names = [name for name in PER_FEATURE_PARAMETERS if params[name] is not None]
    names += ["firth"] if params.get("firth") else []
    names += ["target_type='proportions'"] if params["target_type"] == "proportions" else []
    try:
        if names:
            check_is_fitted(CONVERSION_ROOT.get())
    except NotFittedError:
        raise TypeError(
            f"scikit-learn has no equivalent of {', '.join(names)}, so the converted estimator "
            "would fit another model. Fit the estimator before converting it."
        ) from None


def _create_model(params: dict[str, Any]) -> linear_model.LogisticRegression:
    """`C` stays `C`, so that a search over it can still set it."""
    alpha, l1_ratio = resolve_penalty(*(params[k] for k in ("alpha", "C", "l1_ratio", "penalty")))
    strength = {"alpha": alpha} if is_unset(params["C"]) or not alpha else {"C": params["C"]}
    return linear_model.LogisticRegression(l1_ratio=l1_ratio, **strength)


def _create_search(classifier: Any, params: dict[str, Any]) -> linear_model.LogisticRegressionCV:
    """scikit-learn lacks "auto" grids, "1se" and "approximate_loo", so those take defaults."""
    grids = {name: params[name] for name in ("alphas", "Cs") if not isinstance(params[name], str)}
    return linear_model.LogisticRegressionCV(
        l1_ratios=classifier._get_l1_ratios(),
        cv=None if isinstance(params["cv"], str) else params["cv"],
        scoring=classifier._get_scoring(),
        refit=bool(params["refit"]),
        **grids,
    )


def create_sklearn_one_vs_rest(
    template: Any, penalties: list[tuple[float, float]], is_multilabel: bool
) -> OneVsRestClassifier:
    """Split a scikit-learn model with a row of coefficients for each label into binary models."""
    wrapper, classes = OneVsRestClassifier(clone(template)), template.classes_
    wrapper.estimators_, wrapper.classes_ = [], classes
    for label, penalty in enumerate(penalties):
        model = copy(template)
        model.alpha, model.l1_ratio = penalty
        model.coef_, model.intercept_ = template.coef_[[label]], template.intercept_[[label]]
        model.classes_ = np.arange(2)
        wrapper.estimators_.append(model)
    binarizer_input = np.eye(len(classes), dtype=int) if is_multilabel else classes
    wrapper.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(binarizer_input)
    for name in vars(template).keys() & {"n_features_in_", "feature_names_in_"}:
        setattr(wrapper, name, getattr(template, name))
    return wrapper
