"""The order of the classes, and the table's terms as linear combinations of the parameters."""

from dataclasses import dataclass
from itertools import pairwise, product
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


@dataclass
class Terms:
    names: list[Any]  # pairs of a class and a name, for a multinomial model
    columns: NDArray[Any]  # each term's feature index, or -1 for an intercept or a threshold
    contrasts: sparse.csr_array  # (term_count, param_count)


def create_terms(fit: Fit, feature_names: list[str], order: ClassOrder) -> Terms:
    """In each equation the constants come first, and their contrasts undo the centring."""
    if fit.family == "ordinal":
        constants = [f"{lower}|{upper}" for lower, upper in pairwise(fit.classes)]
    else:
        constants = ["intercept"] if fit.spec.fit_intercept else []
    feature_count = len(feature_names)
    constant_count = len(constants)
    center = np.zeros(feature_count) if fit.data.center is None else fit.data.center.numpy()
    uncentering = np.hstack((np.tile(-center, (constant_count, 1)), np.eye(constant_count)))
    constant_rows = sparse.csr_array(-uncentering if fit.family == "ordinal" else uncentering)
    slope_rows = sparse.eye_array(feature_count, feature_count + constant_count)
    contrasts = sparse.vstack((constant_rows, slope_rows), format="csr")
    names = constants + feature_names
    columns = np.arange(-constant_count, feature_count).clip(-1)
    if fit.family != "multinomial":
        return Terms(names, columns, contrasts if order.labels == fit.classes else -contrasts)
    indicators = dict(zip(fit.classes, np.eye(len(fit.classes))[:, None], strict=True))
    labels = [label for label in order.labels if label != order.reference]
    differences = (indicators[label] - indicators[order.reference] for label in labels)
    equations = [sparse.kron(contrasts, difference, "csr") for difference in differences]
    return Terms(
        list(product(labels, names)), np.tile(columns, len(labels)), sparse.vstack(equations, "csr")
    )
