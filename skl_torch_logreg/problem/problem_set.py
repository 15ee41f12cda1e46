"""Problems of one shape, and a batch executor's solutions along a path of penalties."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ..objective.family import Family
from ..objective.layout import Layout
from ..objective.losses import Loss
from ..objective.result import Method, SolverResult, Status
from ..operators.placement import Matrix, has_low_precision, is_dense
from ..operators.tensors import as_tensor
from .dataset import Dataset, LocalDataset
from .features import has_finite_sum
from .spec import ModelSpecification
from .targets import compute_class_weights, compute_off_label_mass

_MAX_SUBSET_ENTRIES = 2**26  # of a dense X whose rows with weight are copied


@dataclass
class ProblemSet:
    """An array whose problem axis has length one, or that has none, is shared by all."""

    count: int
    X: Matrix  # (row_count, feature_count), or with a leading problem axis
    labels: NDArray[Any]  # (count or 1, row_count), from 0 to class_count - 1
    weights: NDArray[Any] | None  # (count or 1, row_count), including the class weights
    class_count: int
    proportions: NDArray[Any] | None = None  # (row_count, class_count)
    has_orthogonal_columns: bool = False
    tie_stride: int = 1  # between the problems that need the least-norm optimum; folds do not
    source: Dataset | None = None  # a single problem, without the class weights

    @classmethod
    def from_dataset(cls, dataset: Dataset, spec: ModelSpecification) -> Self:
        """One problem. If its rows are on a cluster, only `source` has its targets."""
        if not isinstance(dataset, LocalDataset):
            return cls(1, dataset.X, np.empty((1, 0)), None, len(dataset.classes), source=dataset)
        rows = _apply_class_weights(dataset, spec.class_weight)
        weights = None if rows.weights is None else rows.weights[None]
        arrays = rows.X, rows.labels[None], weights
        return cls(1, *arrays, len(rows.classes), rows.proportions, source=dataset)

    @classmethod
    def from_subsets(
        cls, dataset: LocalDataset, spec: ModelSpecification, multipliers: list[NDArray[Any]]
    ) -> Self:
        """One problem for each array of weight multipliers. All but the first are folds."""
        rows = _apply_class_weights(dataset, spec.class_weight)
        weights = np.stack(multipliers) * (1.0 if rows.weights is None else rows.weights)
        arrays = rows.X, rows.labels[None], weights
        return cls(
            len(weights), *arrays, len(rows.classes), rows.proportions, tie_stride=len(weights)
        )

    def get_problem(
        self, index: int, spec: ModelSpecification
    ) -> tuple[Dataset, ModelSpecification]:
        """One problem for the torch solver. Rows without weight are dropped if a copy is cheap."""
        if self.source is not None:
            return self.source, spec
        X = self.X if self.is_shared else self.X[index]
        labels = self.labels[index % len(self.labels)]
        weights = None if self.weights is None else self.weights[index % len(self.weights)]
        dataset = LocalDataset(X, labels, weights, np.arange(self.class_count), self.proportions)
        can_copy = not is_dense(X) or (X.is_cpu and X.numel() <= _MAX_SUBSET_ENTRIES)
        if weights is not None and weights.any() and not weights.all() and can_copy:
            dataset = dataset.take(np.flatnonzero(weights)) if self.is_finite else dataset
        if dataset.weights is not None and (dataset.weights == 1).all():
            dataset.weights = None
        return dataset, replace(spec, class_weight=None)

    @cached_property
    def is_finite(self) -> bool:
        return has_finite_sum(self.X)

    @property
    def differs_only_in_weights(self) -> bool:
        return self.is_shared and len(self.labels) == 1

    @property
    def is_shared(self) -> bool:
        return self.X.ndim == 2

    @property
    def is_float32(self) -> bool:
        return has_low_precision(self.X)

    @cached_property
    def family(self) -> Family:
        return Family.select(self.class_count)

    def get_layout(self, spec: ModelSpecification) -> Layout:
        return self.family.create_layout(self.X.shape[-1], spec.fit_intercept)

    def select_problems(self, index: slice | NDArray[Any]) -> Self:
        def select(values: Any) -> Any:
            return values if values is None or len(values) == 1 else values[index]

        X = self.X
        if not self.is_shared:
            X = X[index] if isinstance(index, slice) else X[torch.from_numpy(index).to(X.device)]
        labels, weights = select(self.labels), select(self.weights)
        count = len(np.arange(self.count)[index])
        return replace(self, count=count, X=X, labels=labels, weights=weights)

    def apply_class_weights(self, class_weight: Any, classes: Any) -> Self:
        """`classes` has a row for each problem."""
        if class_weight is None:
            return self
        pairs = zip(classes, self.compute_class_totals(), strict=True)
        class_weights = np.stack([compute_class_weights(class_weight, *pair) for pair in pairs])
        weights = np.take_along_axis(class_weights, self.labels, 1)
        return replace(self, weights=weights if self.weights is None else weights * self.weights)

    def create_loss(self, device: torch.device) -> Loss:
        """The float64 loss, with a problem axis."""

        def expand(values: NDArray[Any]) -> torch.Tensor:
            return as_tensor(values).to(device).expand(self.count, *values.shape[1:])

        weights = None if self.weights is None else expand(self.weights)
        loss = self.family.loss_type(expand(self.labels), weights, self.class_count)
        if self.proportions is not None:
            is_binary = self.family.name == "binary"
            mass = compute_off_label_mass(self.proportions, self.labels[0], is_binary)
            loss.off_label_mass = expand(mass[None])
        return loss

    def compute_class_totals(self) -> NDArray[Any]:
        """The sums of the weights, of shape (count, class_count)."""
        weights = np.ones((1, self.labels.shape[1])) if self.weights is None else self.weights
        if self.proportions is not None:
            totals = np.einsum("bi,ik->bk", weights, self.proportions)
        elif len(self.labels) == 1:
            totals = np.stack(
                [np.bincount(self.labels[0], row, self.class_count) for row in weights]
            )
        else:
            shape = np.broadcast_shapes(self.labels.shape, weights.shape)
            bins = self.labels + self.class_count * np.arange(shape[0])[:, None]
            flat_weights = np.broadcast_to(weights, shape).ravel()
            totals = np.bincount(bins.ravel(), flat_weights, shape[0] * self.class_count)
        return np.broadcast_to(totals.reshape(-1, self.class_count), (self.count, self.class_count))


def _apply_class_weights(dataset: LocalDataset, class_weight: Any) -> LocalDataset:
    if class_weight is None or not (totals := dataset.compute_class_totals()).any():
        return dataset
    return dataset.apply_class_weights(compute_class_weights(class_weight, dataset.classes, totals))


@dataclass
class BatchResult:
    """Each array is indexed by problem, and then by alpha."""

    params: NDArray[Any]  # (..., output_count, width), with any intercept last
    gaps: NDArray[Any]  # relative, or NaN where the tolerance is not proved
    iteration_counts: NDArray[Any]
    method_indices: NDArray[Any]
    methods: tuple[Method, ...]
    losses: NDArray[Any]  # (..., iterations)
    has_ties: NDArray[Any]  # whether a lasso may have other optima

    def get_result(
        self, problem_index: int, alpha_index: int, feature_count: int, dtype: Any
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
