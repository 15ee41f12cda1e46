"""Input validation for `fit_many`, where X, y and the weights may each have a problem axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse
from torch import Tensor

from ..lazy_imports import to_host
from ..operators.placement import Matrix
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from .features import to_matrix, to_solver_matrix
from .problem_set import ProblemSet
from .targets import (
    MAX_SPARSE_CLASSES,
    check_classes,
    compute_class_weights,
    factorize,
    read_proportions,
    read_weights,
)


class ArrayList:
    """Arrays of one shape and type, as an array with a problem axis that is stacked on demand."""

    def __init__(self, entries: Sequence[Any]) -> None:
        self._entries = entries
        self.shape = (len(entries), *entries[0].shape)
        self.ndim = len(self.shape)

    def __getitem__(self, index: int | slice) -> Any:
        """An integer selects the original object, with any category order."""
        if isinstance(index, int):
            return self._entries[index]
        entries = list(self._entries[index])
        return torch.stack(entries) if isinstance(entries[0], Tensor) else np.stack(entries)


@dataclass
class Stack:
    """The input arrays. Each is either shared, or has a leading problem axis."""

    X: Any
    y: Any
    weights: Any
    has_stacked_y: bool
    count: int

    @classmethod
    def read(cls, X: Any, y: Any, weights: Any, target_type: str) -> "Stack":
        """Validate the shapes only."""
        X, y, weights = (
            to_array_like(X, "X"),
            to_array_like(y, "y"),
            to_array_like(weights, "sample_weight"),
        )
        if len(X.shape) not in (2, 3):
            raise ValueError(f"X must have shape (n, d) or (B, n, d), but has {tuple(X.shape)}.")
        row_count, y_shape = X.shape[-2], tuple(np.shape(y))
        y_axis_count = count_target_axes(y_shape, row_count, target_type)
        counts = {"X": X.shape[0]} if len(X.shape) == 3 else {}
        counts |= _read_problem_axis("y", y_shape, row_count, y_axis_count)
        if np.ndim(weights):
            counts |= _read_problem_axis("sample_weight", tuple(weights.shape), row_count, 1)
        return cls(X, y, weights, "y" in counts, read_problem_count(counts))

    @property
    def has_stacked_X(self) -> bool:
        return len(self.X.shape) == 3

    def get_problem(self, index: int | slice) -> tuple[Any, Any, Any]:
        """Return X, y and the weights of one problem, or of a slice of problems."""
        has_problem_axes = self.has_stacked_X, self.has_stacked_y, np.ndim(self.weights) == 2
        X, y, weights = (
            select_problems(array, index) if has_problem_axis else array
            for array, has_problem_axis in zip(
                (self.X, self.y, self.weights), has_problem_axes, strict=True
            )
        )
        return X, y, weights

    def iterate_chunks(self) -> Iterator[tuple[int, "Stack"]]:
        """Yield chunks small enough to load at once, each with its first problem's index."""
        entry_count = self.X.shape[-2] * (
            max(self.X.shape[-1] // 4, 1) if self.has_stacked_X else 1
        )
        return self.split(MAX_SCRATCH_ENTRIES // max(entry_count, 1))

    def split(self, max_count: int) -> Iterator[tuple[int, "Stack"]]:
        for problem_slice in split_range(self.count, max_count):
            count = len(range(self.count)[problem_slice])
            yield (
                problem_slice.start,
                Stack(*self.get_problem(problem_slice), self.has_stacked_y, count),
            )

    def read_matrix(self) -> Matrix:
        """Return X as a `Matrix`, keeping any problem axis."""
        if not self.has_stacked_X:
            return to_solver_matrix(to_matrix(self.X))
        return to_solver_matrix(to_matrix(self.X.reshape(-1, self.X.shape[2]))).reshape(
            self.X.shape
        )

    def read_sample_weights(self) -> NDArray[Any] | None:
        """Return validated weights of shape (count or 1, n_rows)."""
        shape = (self.count,) * (np.ndim(self.weights) == 2) + (self.X.shape[-2],)
        weights = read_weights(self.weights, *shape)
        return None if weights is None else np.atleast_2d(weights)


def count_target_axes(y_shape: tuple[int, ...], row_count: int, target_type: str) -> int:
    """The number of axes of one problem's y."""
    # A matrix of proportions has a column for each class, unless it has one for each row.
    is_wide = target_type == "proportions" and y_shape[1:] != (row_count,)
    return 2 if target_type == "multilabel" or (is_wide and len(y_shape) > 1) else 1


def read_problem_count(counts: dict[str, int]) -> int:
    """`counts` has the length of each argument that is not shared by the problems."""
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The numbers of problems differ between the arguments: {counts}. Each argument must "
            "be shared, or have one entry for each problem."
        )
    if 0 in counts.values():
        raise ValueError(f"There are no problems to fit, since an argument is empty: {counts}.")
    return next(iter(counts.values()), 1)


def to_array_like(value: Any, name: str) -> Any:
    if value is None or isinstance(value, Number) or hasattr(value, "shape"):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"All the rows of {name} must have the same shape. {error}") from None


def _read_problem_axis(
    name: str, shape: tuple[int, ...], row_count: int, axis_count: int
) -> dict[str, int]:
    """Return `{name: problem_count}`, or `{}` if `shape` has no problem axis."""
    problem_shape, data_shape = shape[:-axis_count], shape[-axis_count:]
    if len(data_shape) < axis_count or len(problem_shape) > 1 or data_shape[0] != row_count:
        expected = f"{row_count}, k" if axis_count == 2 else f"{row_count},"
        raise ValueError(
            f"X has {row_count} rows, so {name} must have shape ({expected}) or "
            f"(B, {expected.rstrip(',')}), but it has {shape}."
        )
    return {name: problem_shape[0]} if problem_shape else {}


def select_problems(array: Any, index: int | slice) -> Any:
    if issparse(array):
        rows = csr_array(array)[[index] if isinstance(index, int) else index].toarray()
        return rows[0] if isinstance(index, int) else rows
    return (array if isinstance(array, Tensor | ArrayList) else np.asarray(array))[index]


def read_batches(
    stack: Stack, has_proportions: bool, class_weight: Any
) -> list[tuple[NDArray[Any], NDArray[Any], ProblemSet]]:
    """Groups of valid problems: their indices, the classes of each, and their batch.

    Invalid problems are found by bisection and omitted, so that their own `fit` reports them.
    """
    try:
        if has_proportions:
            return list(_read_proportion_batches(stack))
        return list(_read_label_batches(stack, class_weight))
    except ValueError:
        if stack.count == 1:
            return []
    groups = []
    for offset, half in stack.split((stack.count + 1) // 2):
        batches = read_batches(half, has_proportions, class_weight)
        groups += [(offset + indices, classes, batch) for indices, classes, batch in batches]
    return groups


def _read_label_batches(
    stack: Stack, class_weight: Any
) -> Iterator[tuple[NDArray[Any], NDArray[Any], ProblemSet]]:
    """For each class count, yield the problem indices, their classes, and their batch."""
    X, weights, row_count = stack.read_matrix(), stack.read_sample_weights(), stack.X.shape[-2]
    y = np.asarray(to_host(stack.y)).ravel() if stack.has_stacked_y else stack.y
    all_classes, codes = factorize(y, row_count * (stack.count if stack.has_stacked_y else 1))
    check_classes(all_classes[:MAX_SPARSE_CLASSES], len(codes), is_ordinal=False)
    labels, problem_codes, class_counts = _reencode_per_problem(
        codes.reshape(-1, row_count), len(all_classes)
    )
    for class_count in np.unique(class_counts).tolist():
        indices = np.flatnonzero(np.broadcast_to(class_counts == class_count, stack.count))
        batch = ProblemSet(stack.count, X, labels, weights, class_count)
        if len(indices) < stack.count:
            batch = batch.select_problems(indices)
        classes = all_classes[problem_codes[class_counts == class_count, :class_count]]
        classes = np.broadcast_to(classes, (len(indices), class_count))
        if class_weight is not None:
            batch.weights = _compute_row_weights(batch, classes, class_weight)
        yield indices, classes, batch


def _reencode_per_problem(codes: NDArray[Any], code_count: int) -> tuple[NDArray[Any], ...]:
    """Return, per problem, the inverse indices, the unique codes, and the unique count."""
    order = codes.astype(np.min_scalar_type(code_count)).argsort(1, kind="stable")
    sorted_codes = np.take_along_axis(codes, order, 1)
    ranks = (np.diff(sorted_codes, prepend=sorted_codes[:, :1]) != 0).cumsum(1, dtype=np.int32)
    labels, problem_codes = np.empty_like(ranks), np.zeros((len(codes), ranks.max() + 1), int)
    np.put_along_axis(labels, order, ranks, 1)
    np.put_along_axis(problem_codes, ranks, sorted_codes, 1)
    return labels, problem_codes, ranks[:, -1] + 1


def _compute_row_weights(
    batch: ProblemSet, classes: NDArray[Any], class_weight: Any
) -> NDArray[Any]:
    pairs = zip(classes, batch.compute_class_totals(), strict=True)
    class_weights = np.stack([compute_class_weights(class_weight, *pair) for pair in pairs])
    row_weights = np.take_along_axis(class_weights, batch.labels, 1)
    return row_weights if batch.weights is None else row_weights * batch.weights


def _read_proportion_batches(
    stack: Stack,
) -> Iterator[tuple[NDArray[Any], NDArray[Any], ProblemSet]]:
    """As `_read_label_batches`, for proportions that all the problems share."""
    X = stack.read_matrix()
    proportions = read_proportions(stack.y, X.shape[-2])
    labels, class_count = proportions.argmax(1)[None], proportions.shape[1]
    batch = ProblemSet(
        stack.count, X, labels, stack.read_sample_weights(), class_count, proportions
    )
    yield np.arange(stack.count), np.tile(np.arange(class_count), (stack.count, 1)), batch
