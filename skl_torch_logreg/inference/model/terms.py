"""The order of the classes, and the table's terms as linear combinations of the parameters."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ...problem.frames import get_categorical_type
from .fit import Fit


@dataclass(frozen=True)
class ClassOrder:
    labels: list[Any]  # for a binary model, the reference and then the modelled class
    reference: Any  # None for an ordinal model

    @classmethod
    def resolve(cls, fit: Fit, y: Any, reference: Any) -> Self:
        if fit.family == "ordinal":
            if reference is not None:
                raise ValueError(
                    "reference is for binary and multinomial models, but this one is ordinal."
                )
            return cls(fit.classes, None)
        return cls.from_classes(
            fit.classes, y if fit.dataset.proportions is None else None, reference
        )

    @classmethod
    def from_classes(cls, labels: list[Any], y: Any, reference: Any) -> Self:
        """Follow the categories of `y` if its dtype declares any, and otherwise `labels`."""
        if categorical_type := get_categorical_type(y):
            labels = sorted(labels, key=categorical_type.levels.index)
        if reference is not None and reference not in labels:
            raise ValueError(f"reference must be one of the classes {labels}. Got {reference!r}.")
        index = 0 if reference is None else labels.index(reference)
        if len(labels) == 2:
            return cls([labels[index], labels[1 - index]], labels[index])
        return cls(labels, labels[index])

    @property
    def modelled_classes(self) -> list[Any]:
        return [label for label in self.labels if label != self.reference]


@dataclass
class Terms:
    names: list[Any]  # pairs of a class and a name, for a multinomial model
    columns: NDArray[Any]  # each term's feature index, or -1 for an intercept or a threshold
    contrasts: sparse.csr_array  # (term_count, param_count)


def create_terms(fit: Fit, feature_names: list[str], order: ClassOrder) -> Terms:
    if fit.family == "multinomial":
        return _create_multinomial_terms(fit, feature_names, order)
    if fit.family == "binary":
        terms = _create_equation_terms(fit, feature_names)
        return terms if order.labels == fit.classes else replace(terms, contrasts=-terms.contrasts)
    levels = fit.classes
    thresholds = [f"{levels[k]}|{levels[k + 1]}" for k in range(len(levels) - 1)]
    return _create_single_output_terms(fit, feature_names, thresholds, -1.0)


def _create_equation_terms(fit: Fit, feature_names: list[str]) -> Terms:
    """The terms of one log-odds equation: the intercept, if there is one, and the features."""
    constants = ["intercept"] if fit.spec.fit_intercept else []
    return _create_single_output_terms(fit, feature_names, constants, 1.0)


def _create_single_output_terms(
    fit: Fit, feature_names: list[str], constants: list[str], sign: float
) -> Terms:
    """The `constants` come first, and their contrasts undo the centring of the columns."""
    feature_count = len(feature_names)
    constant_count = len(constants)
    center = np.zeros(feature_count) if fit.data.center is None else fit.data.center.numpy()
    uncentering = np.hstack((np.tile(-center, (constant_count, 1)), np.eye(constant_count)))
    slopes = sparse.eye_array(feature_count, feature_count + constant_count)
    contrasts = sparse.vstack((sparse.csr_array(sign * uncentering), slopes), format="csr")
    return Terms(
        constants + feature_names, np.arange(-constant_count, feature_count).clip(-1), contrasts
    )


def _create_multinomial_terms(fit: Fit, feature_names: list[str], order: ClassOrder) -> Terms:
    classes = fit.classes
    reference_index = classes.index(order.reference)
    class_indices = list(map(classes.index, order.modelled_classes))
    class_terms = _create_equation_terms(fit, feature_names)
    identity = np.eye(len(classes))
    differences = (
        sparse.csr_array(identity[[k]] - identity[[reference_index]]) for k in class_indices
    )
    return Terms(
        [(classes[k], name) for k in class_indices for name in class_terms.names],
        np.tile(class_terms.columns, len(class_indices)),
        sparse.vstack(
            [sparse.kron(class_terms.contrasts, difference, "csr") for difference in differences],
            format="csr",
        ),
    )
