"""Fitting and scoring the resamples of `validate_bootstrap`."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.utils import _safe_indexing, indexable

from ...estimators.classifier import TorchLogisticClassifier
from ...estimators.convergence import collect_warnings, emit_warning
from ...estimators.many import fit_many
from ...lazy_imports import to_host
from ...metrics import somers_d
from ...problem.fallback import DeviceError
from ...problem.features import require_in_process
from ..preprocessing.pipelines import split_pipeline, transform_features
from ..preprocessing.stateless_steps import find_level_codes

METRICS = ("auc", "brier_score", "calibration_slope")
MAX_BATCH_ENTRIES = 2**22  # resamples times rows
_SLOPE_TOLERANCE = 1e-8


def estimate_optimism(model: Any, X: Any, y: Any, resample_count: int, random_state: Any) -> Any:
    """Compute the frame that `validate_bootstrap` documents."""
    _, estimator = split_pipeline(model, "validate_bootstrap", requires_fit=False)
    if (target_type := getattr(estimator, "target_type", None)) in ("proportions", "multilabel"):
        raise ValueError(
            "validate_bootstrap needs one binary label for each row, but the estimator has "
            f"target_type={target_type!r}."
        )
    rng = np.random.default_rng(random_state)
    X, y = indexable(to_host(require_in_process(X, "validate_bootstrap")), to_host(y))
    fitter = _ResampleFitter(model, X, y)
    labels = fitter.labels
    row_count = len(fitter.labels)
    apparent = _compute_metrics(fitter.logits[None], labels, np.ones((1, row_count)))[0]
    batch_size = max(MAX_BATCH_ENTRIES // row_count, 1)
    batches = []
    with collect_warnings() as collected_warnings:
        for start in range(0, resample_count, batch_size):
            count = min(batch_size, resample_count - start)
            resamples = [rng.integers(row_count, size=row_count) for _ in range(count)]
            logits, counts = fitter.predict_resamples(resamples)
            weightings = counts, np.ones_like(counts)
            batches.append([_compute_metrics(logits, labels, weights) for weights in weightings])
    _report_failures(fitter.errors, resample_count)
    first_messages = dict(reversed(list(collected_warnings)))  # by category
    for category, message in first_messages.items():
        message = re.sub(r"^In problem [^:]*: ", "", message)
        emit_warning(f"In at least one bootstrap resample: {message}", category)
    training, test = np.concatenate(batches, axis=1)
    return _tabulate_metrics(apparent, training, test)


class _ResampleFitter:
    """Fits clones of a model. `logits` are those of the clone that is fitted to all the rows."""

    def __init__(self, model: Any, X: Any, y: Any) -> None:
        self._model = model
        self._X = X
        self._y = y
        self.errors: list[ValueError] = []  # one for each resample that failed
        fitted_model = clone(model).fit(X, y)
        steps, self._estimator = split_pipeline(fitted_model)
        classes = fitted_model.classes_
        if len(classes) != 2:
            raise ValueError(f"validate_bootstrap needs 2 classes, but y has {len(classes):,}.")
        self.labels = (np.asarray(y).ravel() == classes[1]).astype(int)
        self.logits = _predict_logits(fitted_model, X)
        # Counts as weights are equivalent to repeated rows only for an exact fit without folds.
        is_exact = self._estimator._supports_batch_fit()
        self._level_codes = find_level_codes(steps, X) if is_exact else None
        if self._level_codes is not None:
            self._features = transform_features(steps, X, self._estimator._get_columns())

    def predict_resamples(self, resamples: list[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each fit's logits on all the rows, and each row's count in its resample.

        `resamples` holds row indices. Those that fail are omitted, and recorded in `errors`.
        """
        counts = np.array([np.bincount(rows, minlength=len(rows)) for rows in resamples], float)
        logits = np.empty_like(counts)
        is_fitted = np.zeros(len(counts), bool)
        if indices := [index for index, rows in enumerate(resamples) if self._is_batchable(rows)]:
            y = self._estimator.classes_[self.labels]  # `class_weight` refers to these labels
            models = fit_many(clone(self._estimator), self._features, y, counts[indices])
            for index, model in zip(indices, models, strict=True):
                if model.__sklearn_is_fitted__():
                    logits[index] = _predict_logits(model, self._features)
                    is_fitted[index] = True
        for index in np.flatnonzero(~is_fitted).tolist():
            try:
                logits[index] = self._refit_model(resamples[index])
                is_fitted[index] = True
            except DeviceError:  # not specific to this resample
                raise
            except ValueError as error:
                self.errors.append(error.with_traceback(None))
        return logits[is_fitted], counts[is_fitted]

    def _is_batchable(self, rows: NDArray[Any]) -> bool:
        """Whether the steps are stateless, and `rows` contains every class and every level."""
        return self._level_codes is not None and all(
            np.count_nonzero(np.bincount(codes[rows])) == np.count_nonzero(np.bincount(codes))
            for codes in (self.labels, *self._level_codes)
        )

    def _refit_model(self, rows: NDArray[Any]) -> NDArray[Any]:
        if np.ptp(self.labels[rows]) == 0:
            raise ValueError("The resample contains only one class of y.")
        model = clone(self._model).fit(_safe_indexing(self._X, rows), _safe_indexing(self._y, rows))
        return _predict_logits(model, self._X)


def _predict_logits(model: Any, X: Any) -> NDArray[Any]:
    return np.asarray(to_host(model.decision_function(X)), dtype=float)


def _compute_metrics(
    logits: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """A row of `METRICS` for each row of `logits` and `weights`."""
    auc = [
        (1 + somers_d(labels, row, sample_weight=row_weights)) / 2
        for row, row_weights in zip(logits, weights, strict=True)
    ]
    brier_score = np.einsum("ij,ij->i", (expit(logits) - labels) ** 2, weights) / weights.sum(1)
    return np.column_stack((auc, brier_score, _fit_calibration_slopes(logits, labels, weights)))


def _fit_calibration_slopes(
    logits: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Regress `labels` on each row of `logits`. A slope is finite only if the classes overlap."""
    masks = [(labels == label) & (weights > 0) for label in (0, 1)]
    minima = [logits.min(axis=1, where=mask, initial=np.inf) for mask in masks]
    maxima = [logits.max(axis=1, where=mask, initial=-np.inf) for mask in masks]
    has_overlap = (minima[1] < maxima[0]) & (minima[0] < maxima[1])
    slopes = np.full(len(logits), np.nan)
    if has_overlap.any():
        estimator = TorchLogisticClassifier(alpha=0, tol=_SLOPE_TOLERANCE, device="cpu")
        features = logits[has_overlap, :, None]
        models: list[Any] = fit_many(estimator, features, labels, weights[has_overlap])
        slopes[has_overlap] = [
            model.coef_.item() if model.__sklearn_is_fitted__() else np.nan for model in models
        ]
    return slopes


def _report_failures(errors: list[ValueError], resample_count: int) -> None:
    if len(errors) == resample_count:
        raise ValueError(
            f"All {resample_count:,} bootstrap resamples failed. The first error: {errors[0]}"
        ) from errors[0]
    if errors:
        emit_warning(
            f"{len(errors):,} of {resample_count:,} bootstrap resamples failed and are omitted, "
            f"which can understate the optimism. The first error: {errors[0]}",
            FitFailedWarning,
        )


def _tabulate_metrics(apparent: NDArray[Any], training: NDArray[Any], test: NDArray[Any]) -> Any:
    is_valid = ~np.isnan(training - test)
    valid_counts = is_valid.sum(axis=0)
    if omitted_count := len(training) - valid_counts[-1]:
        emit_warning(
            f"{omitted_count:,} bootstrap resamples have no finite calibration slope, because "
            "their logits are constant or separate the classes. They are omitted from "
            "calibration_slope, which can understate its optimism.",
            FitFailedWarning,
        )
    with np.errstate(invalid="ignore"):
        training_mean, test_mean = (
            values.sum(axis=0, where=is_valid) / valid_counts for values in (training, test)
        )
    optimism = training_mean - test_mean
    columns = {
        "apparent": apparent,
        "training": training_mean,
        "test": test_mean,
        "optimism": optimism,
        "corrected": apparent - optimism,
        "n_resamples": valid_counts,
    }
    return pd.DataFrame(columns, pd.Index(METRICS, name="metric"))
