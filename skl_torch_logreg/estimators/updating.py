"""Fitting a new model to new rows, with a penalty on its difference from an earlier model."""

from copy import copy, deepcopy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import linear_model
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..sklearn_private import copy_metadata_requests
from ..type_aliases import Features
from .base import format_type_error
from .classifier import TorchLogisticClassifier
from .coefficients import LogisticCoefficients
from .logistic_regression import LogisticRegression
from .ordinal import TorchOrdinalClassifier


def update_model(
    model: LogisticCoefficients | Pipeline,
    X: Features,
    y: ArrayLike,
    *,
    alpha: float = 1.0,
    l1_ratio: float = 0.0,
    sample_weight: ArrayLike | None = None,
) -> TorchLogisticClassifier | Pipeline:
    """Fit a new model to X and y, with its coefficients and intercept shrunk towards `model`'s.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted classifier or search of this package, or a Pipeline that ends in one. It is not
        modified. Ordinal models are not supported.
    X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
        The new rows, as for `model.fit`.
    y : array-like of shape (n_samples,)
        Their targets, which may lack some of the classes, or hold only one.
    alpha : float, default=1.0
        The strength of the penalty on the differences. A huge value reproduces `model`.
    l1_ratio : float, default=0.0
        The L1 fraction of that penalty. At 1, most coefficients stay exactly as they were.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts a row k times.

    Returns
    -------
    estimator or Pipeline
        A fitted classifier, or a Pipeline of frozen copies of the earlier steps that ends in one.
        Its `prior_coef`, `prior_intercept` and `prior_classes` hold `model`, so a clone is shrunk
        towards `model` too.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import LogisticRegression, update_model
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> earlier = LogisticRegression().fit(X[:400, :5], y[:400])
    >>> revised = update_model(earlier, X[400:, :5], y[400:], alpha=100, l1_ratio=1)
    >>> (revised.coef_ != earlier.coef_)[0].tolist()  # which coefficients have changed
    [False, False, True, False, False]
    """
    if isinstance(model, Pipeline):
        pipeline = copy(model)
        pipeline.steps = []
        for name, step in model.steps[:-1]:
            if step not in (None, "passthrough"):
                X = step.transform(X)
                step = _freeze_step(step)
            pipeline.steps.append((name, step))
        name, classifier = model.steps[-1]
        classifier = update_model(
            classifier, X, y, alpha=alpha, l1_ratio=l1_ratio, sample_weight=sample_weight
        )
        pipeline.steps.append((name, classifier))
        return pipeline
    _validate_model(model)
    model.decision_function(X)  # validates the columns, which the prior matches by index
    return _create_classifier(model, alpha, l1_ratio).fit(X, y, sample_weight)


def _freeze_step(step: Any) -> FrozenEstimator:
    """It is copied, since a refit of the earlier Pipeline modifies its steps in place."""
    return step if isinstance(step, FrozenEstimator) else FrozenEstimator(deepcopy(step))


def _validate_model(model: Any) -> None:
    if isinstance(model, TorchOrdinalClassifier):
        raise TypeError(
            "update_model does not support TorchOrdinalClassifier, whose thresholds take no prior. "
            "To shrink only its slopes, fit one with prior_coef=model.coef_, and wrap any earlier "
            "steps in FrozenEstimator."
        )
    if not isinstance(model, LogisticCoefficients):
        raise TypeError(format_type_error(model, "update_model"))
    check_is_fitted(model)


def _create_classifier(model: Any, alpha: float, l1_ratio: float) -> TorchLogisticClassifier:
    """It keeps the parameters that define the targets and the constraints, and solves exactly."""
    params = model._get_fit_params()
    spec = model._create_base_spec()
    coef, intercept = model._get_dense_parameters()
    factor = spec.penalty_factor
    is_drop_in = isinstance(model, linear_model.LogisticRegression)
    classifier = (LogisticRegression if is_drop_in else TorchLogisticClassifier)(
        alpha=alpha,
        l1_ratio=l1_ratio,
        tol=spec.tol,
        fit_intercept=bool(spec.fit_intercept or intercept.any()),
        class_weight=deepcopy(spec.class_weight),
        device=model.device,
        penalty_factor=None if factor is None else np.where(factor > 0, factor, 1.0),
        bounds=spec.bounds,
        feature_groups=spec.feature_groups if l1_ratio else None,
        prior_coef=coef.copy(),
        prior_intercept=intercept,
        prior_classes=None if params["target_type"] == "multilabel" else np.array(model.classes_),
        target_type=params["target_type"],
        multi_class="ovr" if params.get("multi_class") == "ovr" else "auto",
    )
    classifier.max_iter = max(classifier.max_iter, model.max_iter)
    copy_metadata_requests(model, classifier)
    return classifier
