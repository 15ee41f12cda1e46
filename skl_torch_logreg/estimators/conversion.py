"""Replacing this package's classifiers by scikit-learn's."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Mapping
from contextvars import ContextVar
from copy import copy, deepcopy
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import check_cv
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.validation import check_is_fitted

from ..problem.offsets import find_offset_names
from ..problem.spec import is_unset, resolve_penalty
from ..sklearn_private import copy_metadata_requests
from .inputs import PER_FEATURE_PARAMETERS

# The argument of the running `convert_to_sklearn`, which the classifiers' __deepcopy__ reads.
CONVERSION_ROOT: ContextVar[Any] = ContextVar("conversion_root", default=None)
SKLEARN_MAX_ITER = 100_000  # the default of 100 is too low for lbfgs on unscaled columns

_CLASS_WEIGHTED_OVR = "multi_class='ovr' with a dict as class_weight"
_UNSUPPORTED_VALUES = (("target_type", "proportions"), ("solver", "liblinear"))
# These only determine the penalty, which is known after a fit.
_UNSUPPORTED_TEMPLATE_VALUES = (
    ("multi_class", "multinomial"),
    ("alphas", "auto"),
    ("Cs", "auto"),
    ("refit", "1se"),
    ("cv", "approximate_loo"),
    ("weight_type", "frequency"),
)


def convert_to_sklearn(estimator: BaseEstimator) -> BaseEstimator:
    """Make a deep copy in which scikit-learn's classifiers replace this package's, at any depth.

    A fitted classifier becomes its `to_sklearn()`, so the copy predicts the same. An unfitted one,
    such as the template of a search, becomes an unfitted one with the same penalty.

    Parameters
    ----------
    estimator : estimator
        For example a Pipeline, a search or a calibrator. It is not modified.

    Returns
    -------
    estimator
        The copy.

    Raises
    ------
    TypeError
        If it contains a `TorchOrdinalClassifier`, which scikit-learn has no class for, or a
        one-vs-rest model with a dict as `class_weight`. Also if it is unfitted and has an option
        that scikit-learn lacks, such as `bounds`. If it is fitted, the copy raises on a refit.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from skl_torch_logreg import LogisticRegression, convert_to_sklearn
    >>> pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit([[0], [1]], [0, 1])
    >>> type(convert_to_sklearn(pipeline)[-1])
    <class 'sklearn.linear_model._logistic.LogisticRegression'>
    """
    token = CONVERSION_ROOT.set(estimator)
    try:
        copies: dict[int, Any] = {}
        converted = deepcopy(estimator, copies)
        for step in (value for value in copies.values() if isinstance(value, BaseEstimator)):
            for name in vars(step).keys() & {"param_grid", "param_distributions"}:
                setattr(step, name, _convert_grid(getattr(step, name), step.estimator))
            if hasattr(type(step), "_returns_plain_frame"):  # a Formula
                step._returns_plain_frame = True
        return converted
    finally:
        CONVERSION_ROOT.reset(token)


def _convert_grid(grid: Any, estimator: Any) -> Any:
    """Redirect the keys of a search's grid to the model inside each new `OneVsRestClassifier`."""
    if not isinstance(grid, Mapping):
        return [_convert_grid(part, estimator) for part in grid]
    converted_grid = {}
    for key, values in grid.items():
        path, separator, name = key.rpartition("__")
        owners = grid.get(path, [estimator.get_params().get(path, estimator)])
        keys = {_convert_parameter_name(name, owner) for owner in owners}
        if None in keys or len(keys) > 1:
            _require_fitted_root([f"the search over {key!r}"])
            keys = {name}
        converted_grid[f"{path}{separator}{keys.pop()}"] = values
    return converted_grid


def _convert_parameter_name(name: str, owner: Any) -> str | None:
    """None if `owner` may have replaced a classifier, and has no equivalent of the parameter."""
    is_replacement = isinstance(owner, OneVsRestClassifier | linear_model.LogisticRegression)
    if not is_replacement or name in owner.get_params():
        return name
    is_nested = f"estimator__{name}" in owner.get_params() and name != "class_weight"
    return f"estimator__{name}" if is_nested else None


def convert_classifier(classifier: Any) -> Any:
    if not hasattr(classifier, "to_sklearn"):
        raise TypeError(
            f"scikit-learn has no equivalent of {type(classifier).__name__}. It can be served as "
            "it is, since loading it and predicting do not import torch."
        )
    if classifier.__sklearn_is_fitted__():
        if _CLASS_WEIGHTED_OVR in _find_unsupported_options(classifier):
            raise TypeError(
                f"scikit-learn has no equivalent of {_CLASS_WEIGHTED_OVR}. Fit with those weights "
                "as sample_weight, or call the classifier's to_sklearn() for predictions only."
            )
        return classifier.to_sklearn()
    params = deepcopy(classifier.get_params(deep=False))
    _require_fitted_root(_find_unsupported_options(classifier))
    model = _create_search(classifier, params) if "alphas" in params else _create_model(params)
    model.set_params(
        fit_intercept=params["fit_intercept"],
        class_weight=params["class_weight"],
        max_iter=SKLEARN_MAX_ITER,
    )
    configure_refit(classifier, model)
    if params["target_type"] == "multilabel" or params.get("multi_class") == "ovr":
        model = OneVsRestClassifier(model)
        copy_metadata_requests(classifier, model)
    return model


def configure_refit(classifier: Any, model: Any) -> None:
    """Make `model.fit` route metadata as `classifier.fit` does, or raise if the models differ."""
    copy_metadata_requests(classifier, model)
    if options := _find_unsupported_options(classifier):
        # Only `fit` validates `solver`, and its error quotes the value.
        model.solver = f"none, since scikit-learn cannot refit a model with {', '.join(options)}"


def _find_unsupported_options(classifier: Any) -> list[str]:
    """The options without which scikit-learn's class would fit another model."""
    is_fitted = classifier.__sklearn_is_fitted__()
    params = vars(classifier) | classifier._get_fit_params()
    options = [name for name in PER_FEATURE_PARAMETERS if params.get(name) is not None]
    options += find_offset_names(classifier._get_columns()) if is_fitted else []
    options += ["prior_classes"] if params.get("prior_classes") is not None else []
    options += [name for name in ("firth", "validation_fraction", "callbacks") if params.get(name)]
    values = _UNSUPPORTED_VALUES + (() if is_fitted else _UNSUPPORTED_TEMPLATE_VALUES)
    for name, value in values:
        if isinstance(params.get(name), str) and params[name] == value:
            options.append(f"{name}={value!r}")
    is_binary = is_fitted and len(classifier.classes_) == 2
    is_multilabel = params["target_type"] == "multilabel"
    is_one_vs_rest = params.get("multi_class") == "ovr" and not (is_binary or is_multilabel)
    if is_one_vs_rest and isinstance(params["class_weight"], dict):
        options.append(_CLASS_WEIGHTED_OVR)
    if is_fitted and is_multilabel and len(set(classifier._get_label_penalties())) > 1:
        options.append("a penalty for each label")
    return options


def _require_fitted_root(options: list[str]) -> None:
    """A template inside a fitted estimator does not affect its predictions."""
    try:
        if options:
            check_is_fitted(CONVERSION_ROOT.get())
    except NotFittedError:
        raise TypeError(
            f"scikit-learn has no equivalent of {', '.join(options)}, so the converted estimator "
            "would fit another model. Fit the estimator before converting it."
        ) from None


def _create_model(params: dict[str, Any]) -> linear_model.LogisticRegression:
    """`C` stays `C`, so that a search over it can still set it."""
    alpha, l1_ratio = resolve_penalty(*(params[k] for k in ("alpha", "C", "l1_ratio", "penalty")))
    strength = {"alpha": alpha} if is_unset(params["C"]) or not alpha else {"C": params["C"]}
    return linear_model.LogisticRegression(l1_ratio=l1_ratio, **strength)


def _create_search(classifier: Any, params: dict[str, Any]) -> linear_model.LogisticRegressionCV:
    """Labels share unstratified splits. An unsupported option takes the default."""
    cv = None if isinstance(params["cv"], str) else params["cv"]
    grids = {name: params[name] for name in ("alphas", "Cs") if not isinstance(params[name], str)}
    return linear_model.LogisticRegressionCV(
        l1_ratios=classifier._get_l1_ratios(),
        cv=check_cv(cv) if params["target_type"] == "multilabel" else cv,
        scoring=classifier._get_scoring(),
        refit=bool(params["refit"]),
        **grids,
    )


def create_sklearn_one_vs_rest(
    template: Any, penalties: list[tuple[float, float]], is_multilabel: bool
) -> OneVsRestClassifier | ClassifierChain:
    """Split a scikit-learn model with a row of coefficients for each label into binary models."""
    classes = template.classes_
    # For one label, `OneVsRestClassifier` would return the probabilities of two classes.
    wrapper = (OneVsRestClassifier if len(classes) > 1 else ClassifierChain)(clone(template))
    wrapper.estimators_, wrapper.classes_ = [], classes
    for label, penalty in enumerate(penalties):
        model = copy(template)
        model.alpha, model.l1_ratio = penalty
        model.coef_, model.intercept_ = template.coef_[[label]], template.intercept_[[label]]
        model.classes_ = np.arange(2)
        wrapper.estimators_.append(model)
    if len(classes) > 1:
        binarizer_input = np.eye(len(classes), dtype=int) if is_multilabel else classes
        wrapper.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(binarizer_input)
    else:
        wrapper.order_ = np.arange(1)
        wrapper.classes_ = [model.classes_]
        vars(model).pop("feature_names_in_", None)  # the chain passes arrays to it
    copy_metadata_requests(template, wrapper)
    for name in vars(template).keys() & {"n_features_in_", "feature_names_in_"}:
        setattr(wrapper, name, getattr(template, name))
    return wrapper
