"""Grouping the problems of `fit_many` into paths, and the paths into stacks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from hashlib import blake2b
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from torch import Tensor

from ..lazy_imports import to_host
from ..operators.tensors import MAX_SCRATCH_ENTRIES
from .stacks import ProblemAxis, Stack
from .targets import get_category_order


class PathPoint(NamedTuple):
    """A problem's estimator, as far as grouping is concerned."""

    path_key: Hashable  # equal for estimators that may share a path
    alpha: float
    template_index: int  # equal for estimators whose parameters are all equal


class PathGroup(NamedTuple):
    """Data sets of one shape, each fitted by the same estimators in order of decreasing alpha."""

    template_indices: tuple[int, ...]
    stack: Stack
    problem_indices: NDArray[Any]  # (stack.count, len(template_indices))


def group_paths(stack: Stack, points: Sequence[PathPoint]) -> Iterator[PathGroup]:
    """Partition the problems into groups that `solve` can take in one call.

    `points` has an entry for each problem, or one for them all.
    """
    if len(points) == 1 and not stack.has_lists:
        yield PathGroup((0,), stack, np.arange(stack.count)[:, None])
        return
    points = list(points) * (stack.count // len(points))
    problems = list(map(stack.get_problem, range(stack.count)))
    paths_by_group: dict[tuple[Any, ...], list[list[int]]] = defaultdict(list)
    for path in _find_paths(problems, points):
        X, y, weights = problems[path[0]]
        templates = tuple(points[index].template_index for index in path)
        paths_by_group[templates, _get_format(y), _get_format(weights), id(X)].append(path)
    # Paths that share their matrix with no other are stacked, if their formats match.
    for key, paths in list(paths_by_group.items()):
        if len(paths) == 1 and _is_stackable(X := problems[paths[0][0]][0]):
            paths_by_group[*key[:-1], _get_format(X)] += paths_by_group.pop(key)
    for key, paths in paths_by_group.items():
        arguments = zip(*(problems[path[0]] for path in paths), strict=True)
        X, y, weights = map(_merge_entries, arguments)
        yield PathGroup(key[0], Stack(X, y, weights, len(paths)), np.array(paths))


def _find_paths(problems: list[list[Any]], points: Sequence[PathPoint]) -> Iterator[list[int]]:
    """Yield the indices of problems that differ only in alpha, by decreasing alpha."""
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for index, point in enumerate(points):
        candidates[point.path_key, id(problems[index][0])].append(index)
    digests: dict[int, Hashable] = {}
    for indices in candidates.values():
        if len({points[index].alpha for index in indices}) == 1:
            yield from ([index] for index in indices)
            continue
        paths: dict[Hashable, list[int]] = defaultdict(list)
        for index in sorted(indices, key=lambda index: -points[index].alpha):
            _, y, weights = problems[index]
            for values in (y, weights):
                if id(values) not in digests:
                    digests[id(values)] = _compute_digest(values)
            paths[digests[id(y)], digests[id(weights)]].append(index)
        yield from paths.values()


def _merge_entries(entries: Sequence[Any]) -> Any:
    is_shared = isinstance(entries[0], Number) or all(entry is entries[0] for entry in entries)
    return entries[0] if is_shared else ProblemAxis(list(entries))


def _get_format(value: Any) -> object:
    """Equal for arrays that can be stacked without changing their values or types."""
    if issparse(value) or hasattr(value, "columns") or not getattr(value, "shape", ()):
        return value if isinstance(value, Number) else (id(value),)
    device = value.device if isinstance(value, Tensor) else None
    return type(value), tuple(value.shape), str(getattr(value, "dtype", id(value))), device


def _is_stackable(X: Any) -> bool:
    """Stacking drops column names, and copies X."""
    is_dense = isinstance(X, np.ndarray) or (isinstance(X, Tensor) and "strided" in str(X.layout))
    return is_dense and X.shape[0] * X.shape[1] <= MAX_SCRATCH_ENTRIES


def _compute_digest(values: Any) -> Hashable:
    """Equal only for equal targets or weights, even if they are distinct objects."""
    if values is None or issparse(values) or get_category_order(values) is not None:
        return id(values)
    array = np.ascontiguousarray(to_host(values))
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return _get_format(values), blake2b(content).digest()
