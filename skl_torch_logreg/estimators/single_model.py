"""Fitting one model at given parameters, exactly or by mini-batches."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse
from sklearn.utils.multiclass import unique_labels
from skorch.callbacks import LRScheduler, PrintLog
from skorch.dataset import ValidSplit
from skorch.history import History

from ..nn.callbacks import contains_callback, copy_validated_callbacks
from ..nn.net import LogisticNet
from ..nn.training import Training
from ..objective.family import Family
from ..objective.links import LogisticLink
from ..problem.dataset import Dataset, LocalDataset, require_local
from ..problem.devices import isolate_torch_modes
from ..problem.features import warn_if_requires_grad
from ..problem.spec import ModelSpecification, resolve_penalty
from ..problem.trainer import ExactTrainer, Trainer
from ..problem.training_set import Model, TrainingSet
from ..sklearn_private import Interval, Options, StrOptions, fit_context
from ..stochastic.label_order import update_label_counts
from ..stochastic.settings import MinibatchSettings, allows_lazy_updates, export_descent_state
from ..type_aliases import Features
from .base import STOCHASTIC_SOLVERS, LogisticEstimator
from .mirror import DeferredArray
from .serialization import detach_stream
from .streaming import RESTART_PARAMETERS, fit_sparse_chunk, update_drift_detector


class SingleModelEstimator(LogisticEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LogisticEstimator._parameter_constraints,
        "penalty": [StrOptions({"l1", "l2", "elasticnet", "deprecated"}), None],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "C": [Interval(Real, 0, None, closed="right"), StrOptions({"deprecated"})],
        "l1_ratio": [Interval(Real, 0, 1, closed="both"), None],
        "warm_start": ["boolean"],
        "lr": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "batch_size": [
            Interval(Integral, 1, None, closed="left"),
            Options(Integral, {-1}),
            StrOptions({"auto"}),
        ],
        "callbacks": [list, tuple, None],
        "validation_fraction": [Interval(Real, 0, 1, closed="left"), None],
    }

    _stream: dict[str, Any]  # the state from which `partial_fit` resumes

    def _get_fitted_penalty(self) -> tuple[float, float]:
        params = self._get_fit_params()
        return resolve_penalty(params["alpha"], params["C"], params["l1_ratio"], params["penalty"])

    @fit_context
    def fit(
        self,
        X: Features,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the model.

        An error or an interrupt leaves the previous model as it was.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The labels, or the matrix or proportions that `target_type` selects.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.
        **params : dict
            With metadata routing enabled, the metadata that scikit-learn's callbacks request.

        Returns
        -------
        Self
            The fitted estimator.
        """
        metadata = None
        if params or self._has_sklearn_callbacks():
            metadata = self._route_metadata("fit", sample_weight, params)["callback"]
        return self._fit_with_cpu_fallback(lambda: self._fit(X, y, sample_weight, metadata))

    def _fit(self, X: Any, y: Any, sample_weight: Any, metadata: Any) -> None:
        get_start = self._create_warm_start()
        dataset = self._read_dataset(X, y, sample_weight)
        self.classes_, self._stream = dataset.classes, {"n_rows": dataset.shape[0]}
        start = get_start()
        spec, minibatches = self._create_spec(dataset, y), self._create_minibatches(dataset)
        minibatch_count = minibatches.get_minibatch_count(dataset.shape[0]) if minibatches else 1
        device = self._select_device(dataset, spec.is_ridge, minibatch_count)
        if minibatches is None and not (self.callbacks or self.validation_fraction):
            return self._fit_exactly(dataset, spec, device, start, (X, y, metadata))
        dataset, validation_set = self._split_validation_set(dataset)
        with (
            self._explain_numeric_errors(dataset),
            isolate_torch_modes(device, dataset),
            self._create_reporters((X, y, metadata)) as reporters,
        ):
            trainer = self._create_trainer(dataset, spec, device, minibatches, start)
            decide = self._compute_decision_function
            self._run_training(Training(trainer, self.max_iter, decide, reporters, validation_set))

    @fit_context
    def partial_fit(
        self,
        X: Features,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch on a chunk of a stream.

        The method is "sgd" if that is `solver`, and otherwise "adam". The penalty is scaled
        relative to all the rows seen so far, as in one fit on them all.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The chunk's features.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The labels, or the matrix or proportions that `target_type` selects.
        classes : array-like of shape (n_classes,), default=None
            All the labels in the stream. It is required on the first call.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        Self
            The fitted estimator.
        """
        previous_params = self._get_fit_params()
        is_restarted = any(previous_params.get(k) != vars(self).get(k) for k in RESTART_PARAMETERS)
        fit_chunk = partial(self._fit_chunk, X, y, classes, sample_weight, is_restarted)
        return self._fit_with_cpu_fallback(fit_chunk)

    def _fit_chunk(
        self, X: Any, y: Any, classes: Any, sample_weight: Any, is_restarted: bool
    ) -> None:
        if getattr(self, "multi_class", None) == "ovr" or self._get_link() is not LogisticLink:
            raise ValueError(
                "partial_fit fits one model, so it supports neither target_type='multilabel' nor "
                "multi_class='ovr'. Wrap a plain estimator in MultiOutputClassifier or "
                "OneVsRestClassifier."
            )
        is_first_chunk = not hasattr(self, "n_features_in_")
        if not is_first_chunk:  # `_read_dataset` warns only if it resets
            warn_if_requires_grad(X=X, sample_weight=sample_weight)
        dataset = self._read_dataset(X, y, sample_weight, reset=is_first_chunk)
        dataset = require_local(dataset, "partial_fit")
        classes = dataset.classes if classes is None and self._has_proportions() else classes
        dataset = dataset.with_classes(self._resolve_stream_classes(classes))
        stream = self._stream = dict(getattr(self, "_stream", {"n_rows": 0}))
        if is_restarted:
            for key in ("descent", "sparse", "net"):
                stream.pop(key, None)
        previous_order = getattr(self, "order_", None)
        self.classes_, spec = dataset.classes, self._create_spec(dataset, y)
        if previous_order is not None and not np.array_equal(previous_order, vars(self)["order_"]):
            raise ValueError(
                f"order={vars(self)['order_'].tolist()} is not the same as on the last call: "
                f"{previous_order.tolist()}. Set order to the latter, or start a new model."
            )
        has_coef = self.__sklearn_is_fitted__() and not self._has_deferred_coef()
        if has_coef and not self._is_compatible_model({}, self._get_model_tensors()):
            raise ValueError(
                f"coef_ has shape {np.shape(self.coef_)}, which does not suit "
                f"{len(dataset.classes)} classes and {dataset.shape[1]} features."
            )
        if spec.class_weight == "balanced" or spec.firth:
            raise ValueError(
                "partial_fit supports neither class_weight='balanced' nor firth=True, since both "
                "depend on all the rows. Class weights can be given as a dict."
            )
        settings = self.solver, self.lr, self.batch_size, self.random_state
        minibatches = MinibatchSettings(*settings, stream["n_rows"], stream.get("restart_row", 0))
        device = self._select_device(
            dataset, spec.is_ridge, minibatches.get_minibatch_count(dataset.shape[0])
        )
        if dataset.proportions is None:
            stream["labels"] = update_label_counts(stream.get("labels"), dataset)
        self.solver_ = self.solver if self.solver in STOCHASTIC_SOLVERS else "adam"
        with self._explain_numeric_errors(dataset), isolate_torch_modes(device, dataset):
            is_sparse = issparse(dataset.X) or "sparse" in stream
            if is_sparse and allows_lazy_updates(spec) and not self.callbacks:
                return fit_sparse_chunk(self, dataset, spec, minibatches)
            start = self._get_model_tensors() if self.__sklearn_is_fitted__() else None
            stream.pop("sparse", None)
            chunk = TrainingSet(dataset, spec, device, "chunk")
            trainer = minibatches.create_stream_trainer(chunk, start, stream.get("descent", {}))
            history = History(getattr(self, "history_", ()))
            self._run_training(
                Training(trainer, 1, self._compute_decision_function, history=history)
            )
        stream["n_rows"] += dataset.shape[0]
        stream["descent"] = export_descent_state(trainer)
        if trainer.is_decaying:
            records = self.history_[-1]["batches"] if self.history_ else []
            results = [
                (row["train_batch_size"], row["train_loss"])
                for row in records
                if "train_loss" in row
            ]
            if results:  # a callback may have stopped the epoch or cleared the history
                update_drift_detector(stream, results)

    def _has_deferred_coef(self) -> bool:
        return isinstance(self.__dict__.get("coef_"), DeferredArray)

    def _compute_predictions(self, method: str, X: Any, transform: Callable[[Any], Any]) -> Any:
        """Between sparse chunks, compute only the coefficients of the columns that `X` has."""
        if not (self._has_deferred_coef() and issparse(X)):
            return super()._compute_predictions(method, X, transform)
        matrix = self._read_features(X, reset=False)
        self._validate_finite(matrix)
        columns, indices = np.unique(np.append(matrix.indices, 0), return_inverse=True)
        submatrix = csr_array(
            (matrix.data, indices[:-1], matrix.indptr), (X.shape[0], len(columns))
        )
        submodel = object.__new__(type(self))
        submodel.__dict__ = vars(self) | {
            "coef_": vars(self)["coef_"].compute(columns),
            "n_features_in_": len(columns),
        }
        submodel.__dict__.pop("feature_names_in_", None)
        return submodel._compute_predictions(method, submatrix, transform)

    def __copy__(self) -> Self:
        duplicate = super().__copy__()
        if self._has_deferred_coef():
            duplicate.__dict__["coef_"] = vars(self)["coef_"].compute()
        if "_stream" in vars(self):
            duplicate._stream = detach_stream(self._stream)
        return duplicate

    def _trains_by_epochs(self) -> bool:
        """Whether there are mini-batches, callbacks or validation, which `solve` cannot batch."""
        has_hooks = self.callbacks or self.validation_fraction or self._has_sklearn_callbacks()
        return bool(has_hooks or self.solver in STOCHASTIC_SOLVERS)

    def _create_warm_start(self) -> Callable[[], Model | None]:
        """A function that returns the current model, if it suits the data that is read next."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return lambda: None
        state = dict(vars(self))
        model = self._get_model_tensors()
        return lambda: model if self._is_compatible_model(state, model) else None

    def _create_trainer(
        self,
        dataset: Dataset,
        spec: ModelSpecification,
        device: torch.device,
        minibatches: MinibatchSettings | None,
        start: Model | None,
    ) -> Trainer:
        keeps_columns = bool(self.callbacks)  # callbacks may set a zero column's coefficient
        if minibatches is None:
            trainer = ExactTrainer(
                TrainingSet(dataset, spec, device, "exact", keeps_columns), start
            )
            trainer.solver.allows_continuation = False  # for early stopping
            return trainer
        training_set = TrainingSet(dataset, spec, device, "batches", keeps_columns)
        return minibatches.create_trainer(training_set, start, self.max_iter)

    def _run_training(self, training: Training) -> None:
        if not self.callbacks:
            training.run()
            return self._set_attributes_from_training(training)
        net = self._create_net(training)
        net.has_proportions = self._has_proportions()
        net.resume(self._stream.get("net"))
        net.run(training)
        self._stream["net"] = net.get_resume_state()
        return self._set_attributes_from_training(training, net)

    def _create_net(self, training: Training) -> LogisticNet:
        trainer, validation_set = training.trainer, training.validation_set
        has_learning_rate = not isinstance(trainer, ExactTrainer)
        callbacks = copy_validated_callbacks(
            self.callbacks, has_learning_rate, is_resumed=bool(training.history)
        )
        return LogisticNet.from_module(
            self._copy_to_module(trainer.get_model(), trainer.training_set.device),
            self.classes_,
            **trainer.get_net_params(is_scheduled=contains_callback(callbacks, LRScheduler)),
            max_epochs=training.epoch_count,
            callbacks=callbacks,
            train_split=validation_set and ValidSplit(self.validation_fraction),
            iterator_valid__batch_size=validation_set.shape[0]
            if validation_set
            else trainer.batch_size,
            verbose=contains_callback(callbacks, PrintLog),
        )

    def _is_compatible_model(self, previous_state: dict[str, Any], model: Model) -> bool:
        """Whether `model` and `previous_state` match the current classes and columns."""
        family = Family.select(len(self.classes_), self._is_ordinal)
        if self._get_link() is not LogisticLink:  # with a binary model for each class or label
            family = replace(family, name="multinomial")
        coef, intercept = model
        shapes = (family.output_count, self.n_features_in_), (family.logit_count,)
        names = [name for name in ("classes_", "feature_names_in_") if name in previous_state]
        is_same = all(
            np.array_equal(previous_state[name], getattr(self, name, ())) for name in names
        )
        return is_same and (coef.shape, intercept.shape) == shapes

    def _create_minibatches(self, dataset: Dataset) -> MinibatchSettings | None:
        if self.solver not in STOCHASTIC_SOLVERS:
            return None
        require_local(dataset, f"solver={self.solver!r}")
        return MinibatchSettings(self.solver, self.lr, self.batch_size, self.random_state)

    def _split_validation_set(self, dataset: Dataset) -> tuple[Dataset, LocalDataset | None]:
        if not self.validation_fraction:
            return dataset, None
        dataset = require_local(dataset, "validation_fraction")
        training_data, validation_set = dataset.split(self.validation_fraction, self.random_state)
        self._validate_finite(validation_set.X)
        return training_data, validation_set

    def _resolve_stream_classes(self, requested: Any) -> NDArray[Any]:
        previous_classes: Any = getattr(self, "classes_", None)
        if requested is None and previous_classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if isinstance(previous_classes, np.ndarray) and np.array_equal(requested, previous_classes):
            return previous_classes
        is_integer = isinstance(requested, np.ndarray) and requested.dtype.kind in "iu"
        is_plain = self._is_ordinal or (is_integer and requested.ndim == 1)
        get_sorted_unique = np.unique if is_plain else unique_labels
        classes: NDArray[Any] = (
            np.asarray(previous_classes) if requested is None else get_sorted_unique(requested)
        )
        if previous_classes is not None and not np.array_equal(classes, previous_classes):
            raise ValueError(
                f"classes={classes} is not the same as on the last call: {previous_classes}."
            )
        return classes
