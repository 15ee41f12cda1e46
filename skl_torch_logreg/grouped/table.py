"""Splitting X into its features, its offsets and its grouping columns."""

from dataclasses import dataclass
from functools import cached_property, reduce
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array

from ..problem.columns import OFFSET_PREFIX, RANDOM_INTERCEPT_PREFIX, STRATA_PREFIX, Columns
from ..problem.features import to_matrix
from ..problem.frames import get_column_names
from ..problem.grouping import Grouping

_MIN_VIEW_ENTRIES = 200_000


def _get_column(X: Any, names: list[Any] | None, index: int) -> NDArray[Any]:
    return X[:, index] if names is None else X[names[index]].to_numpy()


@dataclass
class TableLayout:
    """The features are the columns that are not for grouping. Some of them are offsets."""

    columns: Columns
    grouping_indices: list[int]

    @staticmethod
    def find_grouping_indices(
        columns: Columns, keys: Any, parameter: str, prefix: str
    ) -> list[int]:
        """Resolve the names or indices in `keys`, and add the columns that a `Formula` marked."""
        names = list(map(str, columns.keys))
        indices = []
        for key in [] if keys is None else [keys] if np.ndim(keys) == 0 else keys:
            if isinstance(key, Integral) and -columns.count <= int(key) < columns.count:
                indices.append(int(key) % columns.count)
            elif key in columns.keys:
                indices.append(columns.keys.index(key))
            else:
                raise ValueError(
                    f"{parameter} has {key!r}, but the {columns.count} columns of X start with "
                    f"{columns.keys[:10]}. Only a data frame has names; in a Pipeline, call "
                    "set_output(transform='pandas')."
                )
        indices += [index for index, name in enumerate(names) if name.startswith(prefix)]
        if not indices:
            raise ValueError(
                f"There is no grouping column. Name one in {parameter}, or write {prefix}name) in "
                "a Formula."
            )
        return list(dict.fromkeys(indices))

    @cached_property
    def feature_indices(self) -> list[int]:
        return [index for index in range(self.columns.count) if index not in self.grouping_indices]

    @cached_property
    def is_offset(self) -> NDArray[Any]:
        labels = map(self.columns.get_label, self.feature_indices)
        return np.array([label.startswith(OFFSET_PREFIX) for label in labels], bool)

    @property
    def grouping_names(self) -> list[str]:
        """Without the brackets of a formula's term."""
        return [
            name.removeprefix(RANDOM_INTERCEPT_PREFIX).removeprefix(STRATA_PREFIX)[:-1]
            if name.startswith((RANDOM_INTERCEPT_PREFIX, STRATA_PREFIX))
            else name
            for name in map(self.columns.get_label, self.grouping_indices)
        ]

    def insert_offsets(self, values: NDArray[Any], offset_value: float) -> NDArray[Any]:
        """Expand `values`, whose first axis has the features that are not offsets."""
        expanded = np.full((len(self.is_offset), *values.shape[1:]), offset_value)
        expanded[~self.is_offset] = values
        return expanded

    def read_features(self, X: Any) -> tuple[NDArray[Any], float]:
        """The features' transpose in float64, and the relative resolution of the coarsest."""
        names = get_column_names(X)
        if hasattr(X, "iloc") and X.size > _MIN_VIEW_ENTRIES:  # pandas may share its memory
            selected = X.drop(columns=X.columns[self.grouping_indices])
            if set(selected.dtypes) == {np.dtype(float)}:
                return selected.to_numpy().T, np.finfo(float).eps
        features = np.empty((len(self.feature_indices), X.shape[0]))
        resolution = np.finfo(float).eps
        for row, index in zip(features, self.feature_indices, strict=True):
            values = _get_column(X, names, index)
            if values.dtype.kind not in "biuf":
                values = np.ravel(to_matrix(_safe_indexing(X, [index], axis=1)))
            if values.dtype.kind == "f":
                resolution = max(resolution, np.finfo(values.dtype).eps)
            row[:] = values
        return features, float(resolution)


@dataclass
class GroupedTable:
    layout: TableLayout
    features: NDArray[Any]  # (feature_count, row_count), without the offsets
    offsets: NDArray[Any] | None  # their sum
    resolution: float
    groupings: list[Grouping]

    @staticmethod
    def convert(X: Any) -> Any:
        """A data frame as it is, and any other X as a dense array whose labels keep their types."""
        if hasattr(X, "columns") and min(X.shape):
            return X
        X = X.toarray() if issparse(X) else X if hasattr(X, "shape") else np.array(X, object)
        return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")

    @classmethod
    def read(cls, X: Any, layout: TableLayout) -> Self:
        features, resolution = layout.read_features(X)
        offsets = features[layout.is_offset].sum(0) if layout.is_offset.any() else None
        if offsets is not None:
            if not np.isfinite(offsets).all():
                raise ValueError("An offset of X contains NaN or infinity.")
            features = features[~layout.is_offset]
        names = get_column_names(X)
        groupings = [
            Grouping.read(
                _get_column(X, names, index),
                f"The grouping column {layout.columns.keys[index]!r}",
                X.shape[0],
            )
            for index in layout.grouping_indices
        ]
        return cls(layout, features, offsets, resolution, groupings)

    @property
    def columns(self) -> Columns:
        """Those of `features`, under their names in X."""
        indices = np.array(self.layout.feature_indices, int)[~self.layout.is_offset]
        names = [self.layout.columns.get_label(index) for index in indices]
        return Columns(len(names), np.array(names, object))

    def combine_groupings(self) -> Grouping:
        return reduce(Grouping.intersect, self.groupings)

    def validate_finite(self) -> None:
        if not np.isfinite(self.features.sum()):
            self.columns.validate_finite(abs(self.features).max(1))
