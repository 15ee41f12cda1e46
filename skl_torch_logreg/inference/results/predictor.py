"""A summary's copy of the model, which maps raw rows to probabilities and their derivatives."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit, softmax

from ...grouped.table import GroupedTable, TableLayout
from ...lazy_imports import to_host
from ...problem.columns import Columns
from ...problem.features import (
    compute_column_magnitudes,
    has_finite_sum,
    require_in_process,
    to_matrix,
)
from ...problem.frames import get_column_names
from ..model.terms import ClassOrder
from ..preprocessing.feature_lineage import Lineage
from ..preprocessing.pipelines import transform_features

UNSEEN_LEVEL_NOTE = "depends on a level that no training row has"
UNIDENTIFIED_NOTE = "depends on a term that is separated or not identified"


@dataclass(frozen=True)
class Predictor:
    """The logits are `[features, 1] @ coefficient_matrix`, for the transformed `features` of X.

    They are the log-odds of each class against the reference, or of exceeding each threshold.
    """

    transformers: list[Any]
    columns: Columns
    used_inputs: list[str]
    levels: dict[str, list[Any]]
    family: str
    classes: list[Any]
    reference: int
    term_mapping: sparse.csr_array  # from the terms to the flattened coefficient matrix
    grouping_indices: tuple[int, ...] = ()  # of the columns that hold labels, and count as zeros

    @classmethod
    def create(
        cls, family: str, columns: Columns, term_columns: Any, order: ClassOrder, lineage: Lineage
    ) -> Self:
        """Copy the transformers, so that refitting the Pipeline does not affect the summary."""
        feature_count = columns.count
        logit_count = len(order.labels) - 1
        if family == "ordinal":
            slopes = sparse.kron(sparse.eye_array(feature_count), np.ones((logit_count, 1)))
            term_mapping = sparse.block_array(
                [[None, slopes], [-sparse.eye_array(logit_count), None]]
            )
        else:
            rows = np.arange(len(term_columns))
            feature_indices = term_columns % (feature_count + 1)
            flat_indices = feature_indices * logit_count + rows * logit_count // len(rows)
            shape = (feature_count + 1) * logit_count, len(rows)
            term_mapping = sparse.coo_array((np.ones(len(rows)), (flat_indices, rows)), shape)
        return cls(
            deepcopy(lineage.transformers),
            columns,
            lineage.used_inputs,
            lineage.levels,
            family,
            order.labels,
            0 if order.reference is None else order.labels.index(order.reference),
            sparse.csr_array(term_mapping),
        )

    def compute_features(self, X: Any) -> Any:
        """Transform X, and return a float64 array or a CSR matrix."""
        features = transform_features(
            self.transformers, require_in_process(X, "A summary"), self.columns
        )
        names = self.columns.names
        actual_names = get_column_names(features)
        if names is not None and actual_names is not None and actual_names != list(names):
            raise ValueError(f"X must have the columns {list(names)[:20]}, in that order.")
        if self.grouping_indices and np.shape(features)[1:] == (self.columns.count,):
            layout = TableLayout(self.columns, list(self.grouping_indices))
            values = layout.read_features(GroupedTable.convert(to_host(features)))[0]
            features = np.zeros((values.shape[1], self.columns.count))
            features[:, layout.feature_indices] = values.T
        features = to_host(to_matrix(features)).astype(float, copy=False)
        if features.shape[1] != self.columns.count:
            raise ValueError(
                f"X has {features.shape[1]} features, but the model has {self.columns.count}."
            )
        if not has_finite_sum(features):
            self.columns.validate_finite(compute_column_magnitudes(features))
        return features

    def require_probabilities(self, caller: str) -> None:
        if self.grouping_indices:
            raise ValueError(
                f"{caller} needs probabilities, which in this model depend on each row's group. "
                "Use estimate_contrast for odds ratios, or the estimator's predict_proba."
            )

    def to_coefficient_matrix(self, term_values: NDArray[Any]) -> NDArray[Any]:
        """Return shape (feature_count + 1, logit_count, *term_values.shape[1:])."""
        shape = self.columns.count + 1, len(self.classes) - 1, *term_values.shape[1:]
        return (self.term_mapping @ term_values).reshape(shape)

    def compute_probabilities(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the probabilities, and their derivatives with respect to `logits`.

        The shapes are (row_count, class_count) and (row_count, class_count, logit_count). A binary
        model returns only the modelled class.
        """
        if self.family == "multinomial":
            probabilities = softmax(np.insert(logits, self.reference, 0.0, 1), 1)
            derivatives = probabilities[:, :, None] * (
                np.eye(probabilities.shape[1]) - probabilities[:, None, :]
            )
            return probabilities, np.delete(derivatives, self.reference, 2)
        upper_tails = expit(logits)
        if self.family == "binary":
            return upper_tails, (upper_tails * (1 - upper_tails))[:, :, None]
        lower_tails = expit(-logits)
        logit_count = logits.shape[1]
        # This product is the difference of two cumulative probabilities, without cancellation.
        probabilities = np.insert(upper_tails, 0, 1.0, 1) * np.insert(
            lower_tails, logit_count, 1.0, 1
        )
        probabilities[:, 1:-1] *= -np.expm1(np.diff(logits))
        signs = np.eye(logit_count + 1, logit_count, -1) - np.eye(logit_count + 1, logit_count)
        return probabilities, signs * (upper_tails * lower_tails)[:, None, :]


def apply_linear_map(matrix: Any, values: NDArray[Any]) -> NDArray[Any]:
    """`matrix @ values`, for a dense or sparse `matrix` and `values` with any number of axes."""
    product = matrix @ values.reshape(len(values), math.prod(values.shape[1:]))
    return product.reshape(matrix.shape[0], *values.shape[1:])


def apply_affine_map(features: Any, coefficient_matrix: NDArray[Any]) -> NDArray[Any]:
    """`[features, 1] @ coefficient_matrix`, which may have any number of axes."""
    return apply_linear_map(features, coefficient_matrix[:-1]) + coefficient_matrix[-1]
