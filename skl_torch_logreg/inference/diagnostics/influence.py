"""Influence diagnostics for each training row of a fitted model."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlogy
from sklearn.base import BaseEstimator

from ...estimators.base import LogisticEstimator
from ...objective.links import LogisticLink
from ...problem.dataset import LocalDataset
from ...problem.devices import CPU
from ...problem.leave_one_out import (
    compute_log_probabilities,
    compute_row_losses,
    estimate_leave_one_out,
    refit_unreliable_rows,
)
from ...problem.trainer import ExactTrainer
from ...problem.training_set import Model, TrainingSet
from ...type_aliases import DataFrame, Features, Label
from ..model.fit import read_training_dataset
from ..model.terms import ClassOrder
from ..preprocessing.cross_fitting import compute_training_features
from ..preprocessing.pipelines import reject_resampling, split_pipeline
from .row_identification import find_unidentified_rows

_PROBE_COUNT = 64
_MAX_ITER = 100
_MAX_RELATIVE_EXCESS = 1e-3  # of the objective, over its value after further iterations
_VALIDATION_ITERATIONS = 3


def compute_influence(
    model: BaseEstimator,
    X: Features,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    reference: Label = None,
) -> DataFrame:
    """Compute each training row's leverage, Cook's distance, residuals and leave-one-out loss.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted binary or multinomial estimator of this package, with any penalty, or a Pipeline
        that ends in one. The earlier steps are held fixed.
    X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
        The features, as passed to `fit`.
    y : array-like of shape (n_samples,)
        The targets, as passed to `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights, as passed to `fit`. A row is left out with all of its weight.
    reference : label, default=None
        As in `summarize`. The residuals of a binary model are those of the other class.

    Returns
    -------
    DataFrame of shape (n_samples, 5)
        It has the index of X, if X has one, and these columns.

        leverage
            The diagonal of the hat matrix. Its sum is the effective number of parameters.
        cooks_distance
            The squared change in the parameters without the row, in the metric of the Hessian,
            divided by the effective number of parameters.
        deviance_residual, pearson_residual
            Signed for two classes. For more, the root of the row's term in each statistic.
        loo_log_loss
            The row's log loss, without its weight, under the model fitted to the other rows.

        `cooks_distance` and `loo_log_loss` are NaN for a row that alone determines an unpenalised
        coefficient. `attrs["modelled_class"]` is the class whose rows have positive residuals.

    Raises
    ------
    ValueError
        For an ordinal, multilabel, one-vs-rest or Firth model, after a step that resamples the
        rows, or on data for which the model is not the optimum.

    Examples
    --------
    >>> from skl_torch_logreg import LogisticRegression, compute_influence
    >>> X, y = [[1], [2], [3], [4], [5], [6], [7], [8]], [0, 0, 0, 0, 1, 1, 1, 0]
    >>> influence = compute_influence(LogisticRegression().fit(X, y), X, y)
    >>> influence["loo_log_loss"].idxmax()
    7
    """
    try:  # pandas is optional, and slow to import
        import pandas as pd
    except ImportError as error:
        raise ImportError("compute_influence needs pandas: pip install pandas") from error

    index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
    transformers, estimator = split_pipeline(model, "compute_influence")
    reject_resampling(transformers)
    X, is_reproducible = compute_training_features(transformers, X, y)
    dataset, training_set = _read_training_set(estimator, X, y, sample_weight)
    labels = y if dataset.proportions is None else None
    order = ClassOrder.from_classes(dataset.classes.tolist(), labels, reference)
    with torch.inference_mode():
        optimum = estimator._get_model_tensors()
        if not is_reproducible:
            solver = ExactTrainer(training_set, optimum).solver
            solver.run(_MAX_ITER)
            optimum = training_set.to_model(solver.state.params)
        _validate_optimum(training_set, optimum)
        estimate = estimate_leave_one_out(training_set, optimum, _PROBE_COUNT)
        refit_unreliable_rows(estimate, training_set, _MAX_ITER)
        leverages = estimate.leverages.numpy()
        is_unidentified = find_unidentified_rows(training_set, leverages)
    deviance_residuals, pearson_residuals = _compute_residuals(
        dataset.apply_class_weights(training_set.class_weights),
        compute_log_probabilities(estimate.fitted_logits).numpy(),
        order,
    )
    columns = {
        "leverage": leverages,
        "cooks_distance": estimate.squared_steps.numpy() / (leverages.sum() or 1.0),
        "deviance_residual": deviance_residuals,
        "pearson_residual": pearson_residuals,
        "loo_log_loss": compute_row_losses(dataset, estimate.logits),
    }
    frame = pd.DataFrame(columns, index)
    frame.loc[is_unidentified, ["cooks_distance", "loo_log_loss"]] = np.nan
    frame.attrs["modelled_class"] = order.labels[1] if len(order.labels) == 2 else None
    return frame


def _read_training_set(
    estimator: LogisticEstimator, X: Any, y: Any, sample_weight: Any
) -> tuple[LocalDataset, TrainingSet]:
    if estimator._is_ordinal or estimator._get_link() is not LogisticLink:
        raise ValueError(
            "compute_influence takes a binary or multinomial model, not an ordinal, multilabel or "
            "one-vs-rest one. For several labels, fit one binary model for each."
        )
    dataset = read_training_dataset(estimator, X, y, sample_weight, "compute_influence")
    estimator._validate_finite(dataset.X)
    spec = estimator._create_spec(dataset)
    if spec.firth:
        raise ValueError("compute_influence does not support firth=True. Use a ridge instead.")
    return dataset, TrainingSet(dataset, spec, CPU)


def _validate_optimum(training_set: TrainingSet, model: Model) -> None:
    """Raise ValueError if the solver can lower the objective from `model`."""
    objective = training_set.objective
    solver = ExactTrainer(training_set, model).solver
    value = objective.evaluate(training_set.compute_initial_params(model)).value
    solver.run(_VALIDATION_ITERATIONS)
    excess = value - objective.evaluate(solver.state.params).value
    if not excess <= _MAX_RELATIVE_EXCESS * value + 1e-6 * objective.null_value:
        raise ValueError(
            "The model was not fitted to this data, or did not converge: its coefficients are not "
            "the optimum for X, y and sample_weight. Use the rows and weights that were passed to "
            "fit, and fit with solver='auto', the default tol and no validation_fraction."
        )


def _compute_residuals(
    dataset: LocalDataset, log_probabilities: NDArray[Any], order: ClassOrder
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The deviance residuals and the Pearson residuals."""
    targets = dataset.proportions
    if targets is None:
        targets = (dataset.labels[:, None] == np.arange(len(dataset.classes))).astype(float)
    probabilities = np.exp(log_probabilities)
    differences = targets - probabilities
    deviances = 2 * (xlogy(targets, targets) - targets * log_probabilities).sum(1).clip(0)
    chi_squares = (differences**2 / probabilities.clip(1e-300)).sum(1)
    scales = np.ones(len(targets)) if dataset.weights is None else np.sqrt(dataset.weights)
    if len(dataset.classes) == 2:
        modelled_index = dataset.classes.tolist().index(order.labels[1])
        scales *= np.sign(differences[:, modelled_index] - differences[:, 1 - modelled_index])
    return scales * np.sqrt(deviances), scales * np.sqrt(chi_squares)
