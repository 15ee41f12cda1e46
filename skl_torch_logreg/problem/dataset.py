"""Validated training data, and its conversion to the solvers' `Data`."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.model_selection import train_test_split
from torch import Tensor

from ..objective.layout import Layout
from ..objective.losses import Loss
from ..operators.data import Data, LocalData
from ..operators.hardware import is_float32_exact
from ..operators.placement import (
    Matrix,
    compress_to_csr,
    find_modes,
    find_offsets,
    has_low_precision,
    is_dense,
    is_small,
    move_to_device,
    take_rows,
)
from ..operators.row_shards import AlignedShard, RowShards, ShardedDesign
from ..operators.shard import Shard
from ..operators.tensors import as_tensor
from .features import compute_column_magnitudes, require_in_process, to_solver_matrix
from .shard_lists import raise_shards_unsupported
from .targets import (
    compute_off_label_mass,
    factorize,
    find_class_indices,
    read_proportions,
    read_weights,
)


@dataclass
class ShardFactory:
    """Creates a `Shard` from any subset of the rows."""

    loss_type: type[Loss]
    layout: Layout
    class_totals: Tensor  # of the classes in the loss, after weighting
    class_indices: NDArray[Any]  # each class's index in the loss
    class_weights: NDArray[Any]  # each class's multiplier of the sample weights
    device: torch.device
    may_center: bool  # only a free intercept can absorb an offset
    is_stochastic: bool = False  # minibatch training keeps X in its input format

    @property
    def may_compress(self) -> bool:
        """Converting a mostly zero X to sparse is faster only for one output on the CPU."""
        return (
            self.layout.output_count == 1 and self.device.type == "cpu" and not self.is_stochastic
        )

    def allows_float32(self, has_offsets: bool) -> bool:
        return is_float32_exact(self.device) and (self.may_center or not has_offsets)

    def select_logit_dtype(self, X: Matrix, has_offsets: bool) -> torch.dtype:
        """Return float32 if X has low precision and float32 is faster and accurate enough."""
        is_faster = self.layout.output_count > 1 or self.device.type != "cpu"
        is_large = is_dense(X) and not is_small(X, self.layout.output_count)
        uses_float32 = (
            is_large and has_low_precision(X) and is_faster and self.allows_float32(has_offsets)
        )
        return torch.float32 if uses_float32 else torch.float64

    def create_shard(
        self,
        X: Matrix,
        labels: NDArray[Any],
        weights: NDArray[Any] | None,
        center: Tensor | None,
        dtype: torch.dtype,
        proportions: NDArray[Any] | None = None,
    ) -> Shard:
        """`weights` and `proportions` already include the class weights."""
        if (self.class_indices != np.arange(len(self.class_indices))).any():
            labels = self.class_indices[labels]
        device_weights = None if weights is None else as_tensor(weights).to(self.device)
        loss = self.loss_type(
            as_tensor(labels).to(self.device), device_weights, len(self.class_totals), dtype
        )
        if proportions is not None:
            loss_proportions = proportions @ np.eye(loss.class_count)[self.class_indices]
            off_label_mass = compute_off_label_mass(
                loss_proportions, labels, self.layout.output_count == 1
            )
            loss.off_label_mass = torch.from_numpy(off_label_mass).to(self.device)
        if self.may_compress and (compressed := compress_to_csr(X, center)) is not None:
            X, center = compressed, None
        design = move_to_device(X, self.device, center, self.layout.output_count)
        # On a GPU, gathering row shards into few blocks is faster than a launch for each.
        is_aligned = isinstance(design, ShardedDesign) and self.device.type == "cpu"
        return (AlignedShard if is_aligned else Shard)(design, loss, self.layout)


def multiply_class_weights(
    labels: NDArray[Any], weights: NDArray[Any] | None, class_weights: NDArray[Any]
) -> NDArray[Any] | None:
    """Return `weights * class_weights[labels]`. None represents all ones."""
    if weights is None:
        return None if (class_weights == 1).all() else class_weights[labels]
    is_uniform = (class_weights == class_weights[0]).all()
    product: NDArray[Any] = weights * (class_weights[0] if is_uniform else class_weights[labels])
    return product


class Dataset(Protocol):
    """Training rows, in this process or on a cluster."""

    X: Any
    classes: NDArray[Any]

    @property
    def y(self) -> Any: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def is_float32(self) -> bool: ...

    def compute_class_totals(self) -> NDArray[Any]:
        """The sum of the sample weights in each class."""

    def compute_column_magnitudes(self) -> NDArray[Any]: ...

    def drop_empty_columns(self, output_count: int) -> tuple["Dataset", NDArray[Any] | None]:
        """Return the reduced dataset and the kept column indices, or `(self, None)`."""

    def to_data(self, shard_factory: ShardFactory) -> Data: ...


@dataclass
class LocalDataset:
    X: Matrix  # or `RowShards`, which `require_local` excludes
    labels: NDArray[Any]  # each row's index into `classes`
    weights: NDArray[Any] | None
    classes: NDArray[Any]
    proportions: NDArray[Any] | None = None  # (n, n_classes); a row's label is its largest class

    @classmethod
    def read(cls, X: Matrix | NDArray[Any], y: Any, sample_weight: Any) -> "LocalDataset":
        classes, labels = factorize(y, X.shape[0])
        return cls(to_solver_matrix(X), labels, read_weights(sample_weight, X.shape[0]), classes)

    @classmethod
    def from_proportions(
        cls, X: Matrix | NDArray[Any], y: Any, sample_weight: Any
    ) -> "LocalDataset":
        """Read a `y` of proportions. The classes are numbered from zero."""
        proportions = read_proportions(y, X.shape[0])
        weights = read_weights(sample_weight, X.shape[0])
        return cls(
            to_solver_matrix(X),
            proportions.argmax(1),
            weights,
            np.arange(proportions.shape[1]),
            proportions,
        )

    @property
    def y(self) -> NDArray[Any]:
        if self.proportions is None:
            return self.classes[self.labels]
        return self.proportions[:, 1] if len(self.classes) == 2 else self.proportions

    @property
    def targets(self) -> NDArray[Any]:
        return self.labels if self.proportions is None else self.proportions

    @property
    def off_label_mass(self) -> NDArray[Any] | None:
        if self.proportions is None:
            return None
        return compute_off_label_mass(self.proportions, self.labels, len(self.classes) == 2)

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.X.shape[1]

    @property
    def is_float32(self) -> bool:
        return has_low_precision(self.X)

    def compute_class_totals(self) -> NDArray[Any]:
        if self.proportions is not None:
            return (
                self.proportions.sum(0) if self.weights is None else self.weights @ self.proportions
            )
        if self.weights is None and len(self.classes) == 2:
            positive_count = np.count_nonzero(self.labels)
            return np.array([len(self.labels) - positive_count, positive_count], dtype=float)
        return np.bincount(self.labels, self.weights, len(self.classes)).astype(float)

    def compute_column_magnitudes(self) -> NDArray[Any]:
        return compute_column_magnitudes(self.X)

    def take(self, indices: NDArray[Any]) -> "LocalDataset":
        weights = None if self.weights is None else self.weights[indices]
        proportions = None if self.proportions is None else self.proportions[indices]
        X = take_rows(self.X, indices)
        return LocalDataset(X, self.labels[indices], weights, self.classes, proportions)

    def scale_weights(self, multipliers: NDArray[Any]) -> "LocalDataset":
        weights = multipliers * (1.0 if self.weights is None else self.weights)
        return replace(self, weights=weights)

    def expand_proportions(self) -> tuple["LocalDataset", NDArray[Any]]:
        """One weighted row for each nonzero proportion, and the index of each one's source row."""
        assert self.proportions is not None
        indices, labels = self.proportions.nonzero()
        dataset = replace(self.take(indices), labels=labels, proportions=None)
        return dataset.scale_weights(self.proportions[indices, labels]), indices

    def apply_class_weights(self, class_weights: NDArray[Any]) -> "LocalDataset":
        """A row of proportions counts as one row per class, so it is also renormalised."""
        if self.proportions is None:
            return replace(
                self, weights=multiply_class_weights(self.labels, self.weights, class_weights)
            )
        scaled = self.proportions * class_weights
        totals = scaled.sum(1, keepdims=True)
        proportions = np.divide(scaled, totals, self.proportions.copy(), where=totals > 0)
        weights = totals[:, 0] if self.weights is None else totals[:, 0] * self.weights
        return replace(self, labels=proportions.argmax(1), weights=weights, proportions=proportions)

    def split(
        self, test_fraction: float, random_state: Any
    ) -> tuple["LocalDataset", "LocalDataset"]:
        """Return the training and test sets, stratified if possible."""
        counts = np.bincount(self.labels)
        can_stratify = counts.min() >= 2 and min(
            test_fraction, 1 - test_fraction
        ) * counts.sum() >= len(counts)
        train_indices, test_indices = train_test_split(
            np.arange(len(self.labels)),
            test_size=test_fraction,
            random_state=random_state,
            stratify=self.labels if can_stratify else None,
        )
        return self.take(np.sort(train_indices)), self.take(np.sort(test_indices))

    def with_classes(self, classes: NDArray[Any]) -> "LocalDataset":
        """Re-encode `labels` as indices into `classes`, a superset of `self.classes`."""
        if self.proportions is not None and not np.array_equal(classes, self.classes):
            raise ValueError(
                f"y has proportions for {len(self.classes)} classes, not for {classes}."
            )
        labels = find_class_indices(self.classes, classes)[self.labels]
        return replace(self, labels=labels, classes=classes)

    def drop_empty_columns(self, output_count: int) -> tuple["LocalDataset", NDArray[Any] | None]:
        X = self.X
        if is_dense(X) or 8 * X.shape[1] * output_count < X.nnz:
            return self, None  # the parameter count is negligible relative to X.nnz
        is_used = np.zeros(X.shape[1], bool)
        is_used[X.indices] = is_used[0] = True
        columns = np.flatnonzero(is_used)
        if len(columns) > 0.9 * X.shape[1]:
            return self, None
        new_indices = (is_used.cumsum(dtype=X.indices.dtype) - 1)[X.indices]
        reduced_X = csr_array((X.data, new_indices, X.indptr), (X.shape[0], len(columns)))
        return replace(self, X=reduced_X), columns

    def to_data(self, shard_factory: ShardFactory) -> LocalData:
        rows = self.apply_class_weights(shard_factory.class_weights)
        weights = rows.weights
        offsets = find_offsets(self.X, weights, shard_factory.layout.output_count)
        center = (
            offsets.to(shard_factory.device)
            if shard_factory.may_center and offsets is not None
            else None
        )
        if shard_factory.may_center and shard_factory.may_compress:
            center = find_modes(self.X, center)
        dtype = shard_factory.select_logit_dtype(self.X, offsets is not None)
        shard = shard_factory.create_shard(
            self.X, rows.labels, weights, center, dtype, rows.proportions
        )
        return LocalData(
            shard=shard,
            layout=shard_factory.layout,
            loss_type=shard_factory.loss_type,
            class_totals=shard_factory.class_totals.to(shard_factory.device),
            total_weight=shard_factory.class_totals.sum().item(),
            statistics=shard.design.statistics,
            dtype=dtype,
            resolution=torch.finfo(torch.float32 if self.is_float32 else torch.float64).eps,
            allows_float32=shard_factory.allows_float32(offsets is not None),
            center=center,
        )


def require_local(rows: Dataset, purpose: str) -> LocalDataset:
    """Raise unless X is a single matrix in this process."""
    require_in_process(rows.X, purpose)
    if isinstance(rows.X, RowShards):
        raise_shards_unsupported(purpose)
    return cast(LocalDataset, rows)
