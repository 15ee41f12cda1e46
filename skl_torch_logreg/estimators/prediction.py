"""Predictions and scores, for one matrix, a list of row shards or a Dask collection."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import math
from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..lazy_imports import is_tensor, to_host
from ..objective.links import LogisticLink
from ..operators.host_logits import compute_host_logits, prefers_numpy
from ..operators.logits import compute_logits
from ..operators.tensors import as_tensor
from ..problem.devices import CPU, estimate_gpu_time_saving, list_available_devices
from ..problem.fallback import must_avoid_gpu, record_gpu_use, run_with_cpu_fallback
from ..problem.features import compute_column_magnitudes, is_dask, to_solver_matrix
from ..problem.shard_lists import (
    is_shard_list,
    join_row_values,
    map_rows,
)
from ..problem.targets import read_proportions
from ..type_aliases import ArrayResult, Device, Features
from .gpu_tensor import enable_numpy_conversion
from .inputs import InputMixin


class PredictionMixin(InputMixin):
    """Predicts from the NumPy attributes. Arrays need neither torch nor numba."""

    classes_: NDArray[Any]
    device: Device
    _get_callback_state: Callable[[], dict[str, Any]]  # from `SklearnHooks`

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in self.__dict__

    @abstractmethod
    def _compute_decision_function(self, logits: Any) -> Any:
        """Convert `logits` to decision scores, as the module does."""

    def _get_link(self) -> type[LogisticLink]:
        """What converts decision scores to probabilities."""
        return LogisticLink

    def decision_function(self, X: Features) -> ArrayResult:
        """Compute each row's decision scores.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the log-odds of `classes_[1]`. Otherwise a score for each class or
            label. A tensor X gives a tensor, and a Dask collection a lazy array.
        """
        return self._compute_predictions("decision_function", X, lambda decision: decision)

    def predict_proba(self, X: Features) -> ArrayResult:
        """Compute each row's class probabilities.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`. A tensor X gives a tensor, and a Dask
            collection a lazy array.
        """
        return self._compute_predictions("predict_proba", X, self._get_link().compute_probabilities)

    def predict_log_proba(self, X: Features) -> ArrayResult:
        """Compute the logarithms of the probabilities, accurately even where those round to zero.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log-probabilities, in the order of `classes_`. A tensor X gives a tensor, and a Dask
            collection a lazy array.
        """
        return self._compute_predictions(
            "predict_log_proba", X, self._get_link().compute_log_probabilities
        )

    def predict(self, X: Features) -> ArrayResult:
        """Predict each row's most probable class.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            The labels, or a matrix of 0 and 1 for multilabel targets. A tensor X gives a tensor if
            the labels are numbers, and a Dask collection gives a lazy array.
        """
        indices = self._compute_predictions("predict", X, self._get_link().predict_indices)
        if is_dask(X) or indices.ndim == 2:
            return indices
        classes = np.asarray(self.classes_)
        if is_tensor(indices) and classes.dtype.kind in "biuf":
            return enable_numpy_conversion(as_tensor(classes).to(indices.device)[indices])
        return classes.take(to_host(indices))

    def score(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy, or for proportions the negative mean log loss.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The true targets, as for `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the score.

        Returns
        -------
        float
            The score. A multilabel row counts as correct only if all its labels are.
        """
        y = join_row_values(X, y, "y")
        weights = to_host(join_row_values(X, sample_weight, "sample_weight"))
        if self._has_proportions():
            log_probabilities = np.asarray(to_host(self.predict_log_proba(X)), float)
            proportions = read_proportions(y, len(log_probabilities))
            return float(np.average(np.vecdot(proportions, log_probabilities), weights=weights))
        return float(accuracy_score(to_host(y), to_host(self.predict(X)), sample_weight=weights))

    def _compute_predictions(self, method: str, X: Any, transform: Callable[[Any], Any]) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if is_dask(X):
            return self._compute_dask_predictions(method, X)
        if is_shard_list(X):
            result = map_rows(lambda shard: self._compute_predictions(method, shard, transform), X)
            return enable_numpy_conversion(result) if is_tensor(result) else result
        matrix = self._read_features(X, reset=False)
        coef, intercept = self._get_affine_parameters()
        if issparse(coef):  # a sparse product skips columns, which hides their NaN and inf
            self._validate_finite(matrix)

        def transform_logits(logits: Any) -> Any:
            if not math.isfinite(logits.sum()):
                self._get_columns().validate_finite(compute_column_magnitudes(matrix))
            if is_tensor(logits):
                logits = logits + as_tensor(intercept).to(logits.device, logits.dtype)
            else:
                logits = logits + intercept.astype(logits.dtype, copy=False)
            return transform(self._compute_decision_function(logits))

        if not is_tensor(X) and prefers_numpy(matrix, coef):
            return compute_host_logits(matrix, coef, transform_logits)
        result = run_with_cpu_fallback(
            self.device, lambda: self._predict_with_torch(matrix, coef, transform_logits)
        )
        if is_tensor(X):
            return enable_numpy_conversion(result)
        return np.ascontiguousarray(result.numpy())

    def _predict_with_torch(self, X: Any, coef: Any, postprocess: Callable[[Any], Any]) -> Tensor:
        if getattr(X, "is_cuda", False):
            record_gpu_use()
        X, device = to_host(X) if must_avoid_gpu() else X, self._get_model_device()
        if device != CPU and estimate_gpu_time_saving(to_solver_matrix(X), coef.shape[0]) <= 0:
            device = CPU
        return compute_logits(X, coef, device, postprocess)

    def _compute_dask_predictions(self, method: str, X: Any) -> Any:
        """Validate the columns of the Dask collection `X` eagerly, and its values lazily."""
        from .. import distributed

        empty_output = getattr(self, method)(distributed.create_placeholder_row(X))[:0]
        model = copy(self)
        excluded_names = {"history_", "callbacks", "cv", "_stream", *self._get_callback_state()}
        if not distributed.is_frame(X):  # warn about missing names once, not per chunk
            excluded_names.add("feature_names_in_")
        model.__dict__ = {k: v for k, v in vars(model).items() if k not in excluded_names}
        return distributed.predict(getattr(model, method), X, empty_output)

    def _get_model_device(self) -> torch.device:
        """`device_` if it is usable in this process, else the CPU."""
        name = getattr(self, "device_", "cpu")
        is_usable = name != "cpu" and not must_avoid_gpu() and name in list_available_devices()
        if not is_usable:
            return CPU
        record_gpu_use()
        return torch.device(name)
