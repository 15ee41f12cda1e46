"""One binary model for each label, or for each class against the rest."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.base import clone

from ..operators.placement import Matrix, has_low_precision
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ..problem.dataset import LocalDataset, multiply_class_weights
from ..problem.dispatch import select_batch_device
from ..problem.features import warn_if_requires_grad
from ..problem.memory import require_model_memory
from ..problem.prior import validate_prior_rows
from ..problem.problem_set import ProblemSet
from ..problem.solve import solve
from ..problem.solve_options import SolveOptions
from ..problem.targets import (
    check_classes,
    compute_class_weights,
    factorize,
    find_class_indices,
    read_indicators,
    read_weights,
    require_positive_weight,
)
from ..problem.training_set import ABSENT_CLASS_LOGIT
from .convergence import WarningGroups, warn_unless_converged
from .mirror import get_losses
from .reporters import track_progress


@dataclass
class BinaryLabels:
    classes: NDArray[Any]
    indicators: csr_array  # (n_labels, n_rows)
    weights: NDArray[Any] | None
    class_weight: Any  # for the zeros and ones of each label

    @classmethod
    def from_indicator_matrix(
        cls, y: Any, sample_weight: Any, row_count: int, class_weight: Any
    ) -> Self:
        warn_if_requires_grad(sample_weight=sample_weight)
        indicators, weights = read_indicators(y, row_count), read_weights(sample_weight, row_count)
        return cls(np.arange(indicators.shape[0]), indicators, weights, class_weight)

    @classmethod
    def from_class_labels(
        cls,
        y: Any,
        sample_weight: Any,
        row_count: int,
        class_weight: Any,
        prior_classes: NDArray[Any] | None,
    ) -> Self:
        """As in scikit-learn, "balanced" applies per binary problem, and a dict per class."""
        warn_if_requires_grad(sample_weight=sample_weight)
        (classes, labels), weights = factorize(y, row_count), read_weights(sample_weight, row_count)
        check_classes(classes, row_count, is_ordinal=False)
        if prior_classes is not None:
            labels = find_class_indices(classes, prior_classes)[labels]
            classes = prior_classes
        entries = np.ones(row_count, np.uint8), (labels, np.arange(row_count))
        indicators = csr_array(entries, (len(classes), row_count))
        if class_weight == "balanced":
            return cls(classes, indicators, weights, class_weight)
        class_weights = compute_class_weights(class_weight, classes, np.bincount(labels, weights))
        return cls(
            classes, indicators, multiply_class_weights(labels, weights, class_weights), None
        )

    def find_nonconstant_labels(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Their indices, and whether each label has a positive row. Zero weights are excluded."""
        has_positive_weight = np.ones(self.indicators.shape[1], int)
        if self.weights is not None:
            require_positive_weight(self.weights)
            has_positive_weight = (self.weights > 0).astype(int)
        positive_counts = self.indicators @ has_positive_weight
        has_positives = positive_counts > 0
        is_nonconstant = has_positives & (positive_counts < has_positive_weight.sum())
        return np.flatnonzero(is_nonconstant), has_positives

    def combine(self, X: Matrix) -> LocalDataset:
        """A data set with one class for each distinct set of labels."""
        hashes = np.random.default_rng(0).random(len(self.classes)) @ self.indicators
        classes, labels = np.unique(hashes, return_inverse=True)
        return LocalDataset(X, labels, self.weights, classes)

    def get_column(self, label: int) -> NDArray[Any]:
        """The zeros and ones of one label, as a dense vector."""
        entries = slice(*self.indicators.indptr[label : label + 2])
        column = np.zeros(self.indicators.shape[1], np.uint8)
        column[self.indicators.indices[entries]] = self.indicators.data[entries]
        return column

    def create_dataset(self, X: Matrix, label: int) -> LocalDataset:
        return LocalDataset(X, self.get_column(label), self.weights, np.arange(2))


class LabelModels:
    """Merges the labels' binary models. A label without one has a probability of one or zero."""

    def __init__(self, estimator: Any, X: Matrix, labels: BinaryLabels) -> None:
        self._estimator = estimator
        self._row_count = X.shape[0]
        self.indices, is_positive = labels.find_nonconstant_labels()  # of those to be fitted
        require_model_memory(len(is_positive), 1, X.shape[1], "Fit fewer labels at a time.")
        dtype = np.float32 if has_low_precision(X) else np.float64
        self.coef = np.zeros((len(is_positive), X.shape[1]), dtype, "F")
        self.intercept = (np.where(is_positive, -1, 1) * ABSENT_CLASS_LOGIT).astype(dtype)
        self.spec = estimator._create_base_spec()
        if self.spec.prior_coef is not None:
            validate_prior_rows(self.spec.prior_coef, len(self.coef))
            self.coef[:] = self.spec.prior_coef
        if self.spec.prior_intercept is not None:
            self.indices = np.arange(len(self.coef))
        if self.spec.bounds is not None:
            self.coef[:] = np.clip(self.coef, *self.spec.bounds)
        self.warnings = WarningGroups()
        self._gaps = [0.0]
        self._histories: list[list[float]] = []
        self._attributes = {"solver_": estimator.solver, "device_": "cpu"}

    def split_indices(self, max_count: int) -> list[NDArray[Any]]:
        parts = split_range(len(self.indices), max_count) if len(self.indices) else ()
        return [self.indices[part] for part in parts]

    def get_priors(self, label: int) -> dict[str, Any]:
        priors = {name: getattr(self.spec, name) for name in ("prior_coef", "prior_intercept")}
        return {name: None if prior is None else prior[label] for name, prior in priors.items()}

    def add(self, label: int, model: Any) -> None:
        self.coef[label] = model.coef_[0]
        self.intercept[label] = model.intercept_[0]
        self._gaps.append(model.optimality_gap_)
        self._histories += filter(None, [get_losses(model)])
        self._attributes = {"solver_": model.solver_, "device_": model.device_}

    def store(self) -> None:
        """Set the estimator's attributes. Each history is padded with its last loss, and summed."""
        estimator = self._estimator
        epochs = np.arange(max(map(len, self._histories), default=0))
        histories = (np.take(losses, epochs, mode="clip") for losses in self._histories)
        history = sum(histories, 0.0 * epochs).tolist(), self._row_count
        estimator._set_coefficients(self.coef, self.intercept, float(np.max(self._gaps)))
        vars(estimator).update(self._attributes, history_=history)
        kind = "label" if estimator.target_type == "multilabel" else "class"
        self.warnings.emit(kind, estimator.classes_)


def copy_as_binary(estimator: Any, **params: Any) -> Any:
    """A shallow copy for one label, whose model parameters are updated with `params`."""
    binary = copy(estimator)
    binary.target_type = "labels"
    binary.classes_ = np.arange(2)
    params |= {"target_type": "labels", "multi_class": "auto"}
    binary._fit_params = estimator._get_fit_params() | params
    return binary


def fit_binary_models(
    estimator: Any, X: Matrix, named_X: Any, labels: BinaryLabels, starts: NDArray[Any] | None
) -> None:
    """Set the estimator's fitted attributes. `starts` has each label's model, intercept last."""
    models = LabelModels(estimator, X, labels)
    if estimator._trains_by_epochs():
        fits = _train_labels(estimator, named_X, labels, models, starts)
    else:
        fits = _solve_labels(estimator, X, labels, models, starts)
    estimator.n_iter_ = np.zeros(len(labels.classes), np.int32)
    with track_progress(len(models.indices), estimator.verbose) as update_progress:
        for label, model in fits:
            models.add(label, model)
            estimator.n_iter_[label] = model.n_iter_[0]
            update_progress()
    models.store()


def _solve_labels(
    estimator: Any, X: Matrix, labels: BinaryLabels, models: LabelModels, starts: Any
) -> Iterator[tuple[int, Any]]:
    """Labels share a batch, unless each has its own prior."""
    dataset = labels.create_dataset(X, 0)
    weights = None if labels.weights is None else labels.weights[None]
    chunk_size = MAX_SCRATCH_ENTRIES // X.shape[0] if models.spec.prior_coef is None else 1
    for chunk in models.split_indices(chunk_size):
        model = copy_as_binary(estimator, class_weight=None, **models.get_priors(chunk[0]))
        spec = model._create_spec(dataset)
        alphas = np.array([spec.alpha])
        problems = ProblemSet(len(chunk), X, labels.indicators[chunk].toarray(), weights, 2)
        problems = problems.apply_class_weights(labels.class_weight, [model.classes_] * len(chunk))
        options = SolveOptions(
            select_batch_device(model.device, problems, spec, alphas), model.max_iter
        )
        model.device_ = str(options.device)
        chunk_starts = None if starts is None else starts[chunk, None, None]
        with model._explain_numeric_errors(dataset):
            solutions = solve(problems, spec, alphas, options, chunk_starts)
        for index, label in enumerate(chunk.tolist()):
            result = solutions.get_result(index, 0)
            model._set_attributes_from_result(result, X.shape[0])
            with models.warnings.collect(label):
                warn_unless_converged(result, model._get_columns(), model.max_iter)
            yield label, model


def _train_labels(
    estimator: Any, X: Any, labels: BinaryLabels, models: LabelModels, starts: Any
) -> Iterator[tuple[int, Any]]:
    """Mini-batches and callbacks keep their state in an estimator, so each label has a clone."""
    template = clone(estimator).set_params(
        target_type="labels",
        multi_class="auto",
        class_weight=labels.class_weight,
        prior_classes=[0, 1],
        verbose=0,
    )
    for label in models.indices.tolist():
        model = clone(template).set_params(**models.get_priors(label))
        if starts is not None:
            model.coef_, model.intercept_ = starts[[label], :-1], starts[label, -1:]
        with models.warnings.collect(label):
            model.fit(X, labels.get_column(label), labels.weights)
        yield label, model
