"""Arguments that are shared by many problems or have an entry for each, and their batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from torch import Tensor

from ..lazy_imports import to_host
from ..operators.placement import Matrix
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from .features import require_in_process, to_matrix, to_solver_matrix
from .problem_set import ProblemSet
from .targets import MAX_SPARSE_CLASSES, check_classes, factorize, read_proportions, read_weights


@dataclass
class ProblemAxis:
    """An argument that has an entry for each problem."""

    entries: Any  # an array, a tensor or a list

    @classmethod
    def read(cls, value: Any, name: str) -> Self:
        """An object that a list repeats is converted once, and so stays shared."""
        if not isinstance(value, list | tuple):
            value = value.toarray() if issparse(value) else value
            return cls(value if isinstance(value, Tensor) else np.asarray(value))
        converted: dict[int, Any] = {}
        for index, entry in enumerate(value):
            if id(entry) not in converted:
                converted[id(entry)] = _to_array_like(entry, f"{name}[{index}]")
        return cls([converted[id(entry)] for entry in value])

    def to_array(self) -> Any:
        if not isinstance(entries := self.entries, list):
            return entries
        return torch.stack(entries) if isinstance(entries[0], Tensor) else np.stack(entries)


@dataclass
class Stack:
    """Each argument is a `ProblemAxis`, or else is shared by the problems."""

    X: Any
    y: Any
    weights: Any
    count: int

    @classmethod
    def read(cls, X: Any, y: Any, weights: Any, target_type: str, counts: dict[str, int]) -> Self:
        """Validate the shapes only. `counts` has the lengths of any other per-problem arguments."""
        X_shape, y_shape = _get_shape(X), _get_shape(y)
        if X_shape[:1] == (0,) and isinstance(X, list | tuple):
            raise ValueError("There are no problems to fit, since X is an empty list.")
        if len(X_shape) not in (2, 3):
            raise ValueError(f"X must have shape (n, d) or (B, n, d), but has {X_shape}.")
        # A matrix of proportions has a column for each class, unless it has one for each row.
        has_class_axis = target_type == "proportions" and y_shape[1:] != X_shape[-2:-1]
        y_axis_count = 2 if target_type == "multilabel" or has_class_axis else 1
        arguments = []
        for name, value, has_problem_axis in (
            ("X", X, len(X_shape) == 3),
            ("y", y, len(y_shape) > y_axis_count),
            ("sample_weight", weights, _is_nested_list(weights) or len(_get_shape(weights)) > 1),
        ):
            read_argument = ProblemAxis.read if has_problem_axis else _to_array_like
            arguments.append(read_argument(value, name))
            if has_problem_axis:
                counts = counts | {name: _get_shape(value)[0]}
        X, y, weights = arguments
        stack = cls(X, y, weights, read_problem_count(counts))
        for index in range(stack.count if stack.has_lists else 1):
            _validate_shapes(index, *stack.get_problem(index))
        return stack

    @property
    def arguments(self) -> tuple[Any, Any, Any]:
        return self.X, self.y, self.weights

    @property
    def has_lists(self) -> bool:
        """Whether the problems can differ in shape or type."""
        return any(isinstance(getattr(value, "entries", None), list) for value in self.arguments)

    def get_problem(self, index: int) -> list[Any]:
        """X, y and the weights of one problem."""
        return [v.entries[index] if isinstance(v, ProblemAxis) else v for v in self.arguments]

    def split(self, max_count: int) -> Iterator[tuple[int, "Stack"]]:
        """Yield consecutive parts, each with the index of its first problem."""
        for part in split_range(self.count, max_count):
            X, y, weights = (
                ProblemAxis(value.entries[part]) if isinstance(value, ProblemAxis) else value
                for value in self.arguments
            )
            yield part.start, Stack(X, y, weights, len(range(self.count)[part]))

    def iterate_chunks(self) -> Iterator[tuple[int, "Stack"]]:
        """As `split`, for parts that are small enough to load at once."""
        entry_count, feature_count = self.get_problem(0)[0].shape
        if isinstance(self.X, ProblemAxis):
            entry_count *= max(feature_count // 4, 1)
        return self.split(MAX_SCRATCH_ENTRIES // max(entry_count, 1))

    def read_matrix(self) -> Matrix:
        """X as a `Matrix`, with any problem axis."""
        if not isinstance(self.X, ProblemAxis):
            return to_solver_matrix(to_matrix(self.X))
        X = self.X.to_array()
        return to_solver_matrix(to_matrix(X.reshape(-1, X.shape[2]))).reshape(X.shape)

    def read_sample_weights(self, row_count: int) -> NDArray[Any] | None:
        """Validated weights of shape (count or 1, row_count)."""
        if isinstance(self.weights, ProblemAxis):
            return read_weights(self.weights.to_array(), self.count, row_count)
        weights = read_weights(self.weights, row_count)
        return None if weights is None else weights[None]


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


def _validate_shapes(index: int, X: Any, y: Any, weights: Any) -> None:
    if len(X_shape := _get_shape(require_in_process(X, "fit_many"))) != 2:
        raise ValueError(f"In problem {index}, X must have shape (n, d), not {X_shape}.")
    row_count = X_shape[0]
    for name, value, is_valid in (
        ("y", y, _get_shape(y)[:1] == (row_count,)),
        ("sample_weight", weights, _is_scalar(weights) or _get_shape(weights) == (row_count,)),
    ):
        if not is_valid:
            raise ValueError(
                f"In problem {index}, X has {row_count} rows, but {name} has shape "
                f"{_get_shape(value)}. {name} must have shape ({row_count},) or (B, {row_count})."
            )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Number | None)


def _is_nested_list(value: Any) -> bool:
    """Whether `value` is a list or tuple that has an array or a None among its entries."""
    return isinstance(value, list | tuple) and any(
        not isinstance(entry, Number | str) and (entry is None or _get_shape(entry))
        for entry in value
    )


def _get_shape(value: Any) -> tuple[int, ...]:
    """The shape of a ragged list is taken from its first entry."""
    if isinstance(value, list | tuple):
        return (len(value), *(_get_shape(value[0]) if value else ()))
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def _to_array_like(value: Any, name: str) -> Any:
    if _is_scalar(value) or hasattr(value, "shape"):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"All the rows of {name} must have the same shape. {error}") from None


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
    X = stack.read_matrix()
    row_count = X.shape[-2]
    weights = stack.read_sample_weights(row_count)
    if isinstance(stack.y, ProblemAxis):
        y = np.ravel(to_host(stack.y.to_array()))
        all_classes, codes = factorize(y, row_count * stack.count)
    else:
        all_classes, codes = factorize(stack.y, row_count)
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
        yield indices, classes, batch.apply_class_weights(class_weight, classes)


def _reencode_per_problem(codes: NDArray[Any], code_count: int) -> tuple[NDArray[Any], ...]:
    """Return, per problem, the inverse indices, the unique codes, and the unique count."""
    order = codes.astype(np.min_scalar_type(code_count)).argsort(1, kind="stable")
    sorted_codes = np.take_along_axis(codes, order, 1)
    ranks = (np.diff(sorted_codes, prepend=sorted_codes[:, :1]) != 0).cumsum(1, dtype=np.int32)
    labels, problem_codes = np.empty_like(ranks), np.zeros((len(codes), ranks.max() + 1), int)
    np.put_along_axis(labels, order, ranks, 1)
    np.put_along_axis(problem_codes, ranks, sorted_codes, 1)
    return labels, problem_codes, ranks[:, -1] + 1


def _read_proportion_batches(
    stack: Stack,
) -> Iterator[tuple[NDArray[Any], NDArray[Any], ProblemSet]]:
    """As `_read_label_batches`, for proportions that all the problems share."""
    X = stack.read_matrix()
    proportions = read_proportions(stack.y, X.shape[-2])
    labels, class_count = proportions.argmax(1)[None], proportions.shape[1]
    weights = stack.read_sample_weights(len(proportions))
    batch = ProblemSet(stack.count, X, labels, weights, class_count, proportions)
    yield np.arange(stack.count), np.tile(np.arange(class_count), (stack.count, 1)), batch
