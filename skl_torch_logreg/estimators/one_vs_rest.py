"""One binary model for each label, or for each class against the rest."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.base import clone

from ..operators.placement import Matrix, has_low_precision
from ..problem.dataset import LocalDataset, multiply_class_weights
from ..problem.features import to_matrix, to_solver_matrix, warn_if_requires_grad
from ..problem.prior import validate_prior_rows
from ..problem.stacks import Stack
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
from .many import MultiProblemFitter
from .mirror import get_losses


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


def fit_binary_models(
    estimator: Any, X: Any, labels: BinaryLabels, starts: NDArray[Any] | None
) -> dict[str, Any]:
    """The estimator's fitted attributes, from a model for each label.

    Without `prior_intercept`, a label that is constant over the rows is not fitted. Its probability
    is exactly one or zero.
    """
    indicators, weights = labels.indicators, labels.weights
    fitted_labels, has_positives = labels.find_nonconstant_labels()
    binary_template = clone(estimator).set_params(
        target_type="labels",
        multi_class="auto",
        class_weight=labels.class_weight,
        prior_coef=None,
        prior_intercept=None,
        prior_classes=None,
    )
    coef, intercept = create_constant_models(estimator, X, has_positives)
    spec = estimator._create_batch_spec()
    if spec.prior_intercept is None:
        stack = Stack(
            X, indicators[fitted_labels], weights, has_stacked_y=True, count=len(fitted_labels)
        )
        fitter = MultiProblemFitter(
            binary_template,
            stack,
            "label" if estimator.target_type == "multilabel" else "class",
            lambda k: str(estimator.classes_[fitted_labels[k]]),
            None if spec.prior_coef is None else spec.prior_coef[fitted_labels],
        )
        models = fitter.run(
            starts=None if starts is None else starts[fitted_labels], allows_failures=False
        )
    else:
        fitted_labels = np.arange(len(coef))
        binary_template.set_params(prior_classes=[0, 1], verbose=0)
        models = [
            clone(binary_template)
            .set_params(prior_coef=spec.prior_coef[label], prior_intercept=prior_intercept)
            .fit(X, labels.get_column(label), weights)
            for label, prior_intercept in enumerate(spec.prior_intercept)
        ]
    n_iter = np.zeros(len(coef), np.int32)
    for label, model in zip(fitted_labels, models, strict=True):
        coef[label], intercept[label] = model.coef_[0], model.intercept_[0]
        n_iter[label] = model.n_iter_[0]
    return {
        "coef_": coef,
        "intercept_": intercept,
        "n_iter_": n_iter,
        "optimality_gap_": float(np.max([model.optimality_gap_ for model in models], initial=0.0)),
        "history_": sum_histories(list(map(get_losses, models)), indicators.shape[1]),
        "solver_": models[0].solver_ if models else estimator.solver,
        "device_": models[0].device_ if models else "cpu",
    }


def create_constant_models(
    estimator: Any, X: Any, is_positive: NDArray[Any]
) -> tuple[NDArray[Any], ...]:
    dtype = np.float32 if has_low_precision(to_solver_matrix(to_matrix(X[:1]))) else np.float64
    coef, spec = np.zeros((len(is_positive), X.shape[1]), dtype, "F"), estimator._create_base_spec()
    if spec.prior_coef is not None:
        validate_prior_rows(spec.prior_coef, len(coef))
        coef[:] = spec.prior_coef
    if spec.bounds is not None:
        coef[:] = np.clip(coef, *spec.bounds)
    return coef, np.where(is_positive, -ABSENT_CLASS_LOGIT, ABSENT_CLASS_LOGIT).astype(dtype)


def sum_histories(model_losses: list[list[float]], row_count: int) -> tuple[list[float], int]:
    """Sum the models' losses per epoch, padding each history with its last loss."""
    histories = list(filter(None, model_losses))
    epochs = np.arange(max(map(len, histories), default=0))
    total = sum((np.take(losses, epochs, mode="clip") for losses in histories), 0.0 * epochs)
    return total.tolist(), row_count
