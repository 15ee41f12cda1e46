"""Binary or multinomial problems of one shape, and their solutions along a path of penalties."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..objective.layout import Layout
from ..objective.result import Method, SolverResult, Status
from ..operators.placement import Matrix, has_low_precision
from .dataset import LocalDataset
from .spec import ModelSpecification
from .targets import compute_class_weights


@dataclass
class ProblemBatch:
    """An array whose problem axis has length one, or that has none, is shared by all."""

    count: int
    X: Matrix  # (row_count, feature_count), or with a leading problem axis
    labels: NDArray[Any]  # (count or 1, row_count), from 0 to class_count - 1
    weights: NDArray[Any] | None  # (count or 1, row_count), including the class weights
    class_count: int
    proportions: NDArray[Any] | None = None  # (row_count, class_count)
    has_orthogonal_columns: bool = False

    @classmethod
    def from_rows(cls, rows: LocalDataset, class_weight: Any, multipliers: Any = None) -> Self:
        """One problem, or one for each array of weight multipliers."""
        if class_weight is not None and (totals := rows.compute_class_totals()).any():
            rows = rows.apply_class_weights(
                compute_class_weights(class_weight, rows.classes, totals)
            )
        count = 1 if multipliers is None else len(multipliers)
        if multipliers is None:
            weights = None if rows.weights is None else rows.weights[None]
        else:
            weights = np.stack(
                [rows.scale_weights(multiplier).weights for multiplier in multipliers]
            )
        return cls(count, rows.X, rows.labels[None], weights, len(rows.classes), rows.proportions)

    @property
    def is_shared(self) -> bool:
        return self.X.ndim == 2

    @property
    def is_float32(self) -> bool:
        return has_low_precision(self.X)

    def get_layout(self, spec: ModelSpecification) -> Layout:
        output_count = 1 if self.class_count == 2 else self.class_count
        return Layout(self.X.shape[-1], output_count, output_count if spec.fit_intercept else 0)

    def compute_class_totals(self) -> NDArray[Any]:
        """The sums of the weights, of shape (count, class_count)."""
        weights = np.ones((1, self.labels.shape[1])) if self.weights is None else self.weights
        if self.proportions is not None:
            totals = np.einsum("bi,ik->bk", weights, self.proportions)
        else:
            shape = np.broadcast_shapes(self.labels.shape, weights.shape)
            bins = self.labels + self.class_count * np.arange(shape[0])[:, None]
            flat_weights = np.broadcast_to(weights, shape).ravel()
            totals = np.bincount(bins.ravel(), flat_weights, shape[0] * self.class_count)
        return np.broadcast_to(totals.reshape(-1, self.class_count), (self.count, self.class_count))


@dataclass
class BatchResult:
    """Each array is indexed by problem, and then by alpha."""

    params: NDArray[Any]  # (..., output_count, width), with any intercept last
    gaps: NDArray[Any]  # relative, or NaN where the tolerance is not proved
    iteration_counts: NDArray[Any]
    method_indices: NDArray[Any]
    methods: tuple[Method, ...]
    losses: NDArray[Any]  # (..., iterations). Its alpha axis may hold only the last alpha

    def get_result(
        self, problem_index: int, feature_count: int, dtype: Any, alpha_index: int = -1
    ) -> SolverResult:
        """One problem's result at one alpha. It shares no memory with the others."""
        key = problem_index, alpha_index
        params, gap = self.params[key], self.gaps.item(key)
        iteration_count = self.iteration_counts.item(key)
        has_intercept = params.shape[1] > feature_count
        return SolverResult(
            params[:, :feature_count].astype(dtype, "F"),
            params[:, -1].astype(dtype) if has_intercept else np.zeros(len(params), dtype),
            Status.RUNNING if math.isnan(gap) else Status.CONVERGED,
            gap,
            iteration_count,
            (self.methods[self.method_indices.item(key)],),
            self.losses[key][:iteration_count].tolist(),
        )
