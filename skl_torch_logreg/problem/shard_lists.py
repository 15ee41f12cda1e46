"""Validation of X, y and `sample_weight` that are given as lists of row shards."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NoReturn

import numpy as np
import torch
from scipy.sparse import issparse

from ..lazy_imports import is_tensor, to_host
from ..options import get_options


def is_shard_list(X: Any) -> bool:
    """Whether X is a list or tuple of matrices, as opposed to one of rows."""
    return isinstance(X, list | tuple) and len(X) > 0 and getattr(X[0], "ndim", None) == 2


def require_single_matrix(X: Any, operation: str) -> None:
    if is_shard_list(X):
        raise_shards_unsupported(operation)


def raise_shards_unsupported(operation: str) -> NoReturn:
    raise ValueError(
        f"{operation} does not take X as a list of row shards. Pass one matrix: np.concatenate(X), "
        "torch.cat(X), or one np.memmap if the rows do not fit in memory."
    )


def reject_data_loader(X: Any) -> None:
    """Raise if X yields its rows by iteration, since a fit reads them many times."""
    torch_data = sys.modules.get("torch.utils.data")
    loader_types = (torch_data.DataLoader, torch_data.Dataset) if torch_data else ()
    if isinstance(X, (Iterator, *loader_types)):
        raise TypeError(
            f"X must be a matrix or a list of row shards, but it is a {type(X).__name__}. Collect "
            "the batches with `X, y = zip(*loader)` and pass those: they are not concatenated. If "
            "they do not fit in memory, call partial_fit on each batch."
        )


def _validate_shapes(X: Any) -> None:
    for index, shard in enumerate(X):
        if getattr(shard, "ndim", None) != 2:
            description = getattr(shard, "shape", None) or type(shard).__name__
            raise ValueError(
                f"Shard {index} of X must be a 2-D array or tensor. Got {description}."
            )
        if shard.shape[1] != X[0].shape[1]:
            raise ValueError(
                f"Shard {index} of X has {shard.shape[1]} columns, but shard 0 has {X[0].shape[1]}."
            )


def select_nonempty_shards(X: Any) -> dict[int, Any]:
    """Validate the shapes of the shards, and return those that have rows, by index."""
    _validate_shapes(X)
    if not (shards := {index: shard for index, shard in enumerate(X) if shard.shape[0]}):
        raise ValueError("X has 0 samples in all its shards, while a minimum of 1 is required.")
    return shards


def map_rows(function: Callable[[Any], Any], X: Any) -> Any:
    """Apply the row-wise `function` to the shards of X, and concatenate its results."""
    shards = select_nonempty_shards(X).values()
    results = map(function, _merge_small_shards(shards))
    kinds = {(type(shard), getattr(shard, "dtype", id(shard))) for shard in shards}
    if len(kinds) > 1 or any(getattr(shard, "is_cuda", False) for shard in shards):
        return concatenate_rows(list(results))  # their dtypes or devices may differ
    # Small results kept between large temporaries would fragment the heap by about the size of X.
    output, start = None, 0
    for result in results:
        if output is None:
            shape = sum(shard.shape[0] for shard in shards), *result.shape[1:]
            output = result.new_empty(shape) if is_tensor(result) else np.empty(shape, result.dtype)
        output[start : start + len(result)] = result
        start += len(result)
    return output


def _merge_small_shards(shards: Iterable[Any]) -> Iterator[Any]:
    """Yield the same rows, with runs of small arrays or tensors of one kind concatenated."""
    for key, run in groupby(shards, _get_merge_key):
        if key is None:
            yield from run
            continue
        pending, entry_count = [], 0
        for shard in run:
            pending.append(shard)
            entry_count += shard.shape[0] * shard.shape[1]
            if entry_count >= get_options().merged_shard_entries:
                yield concatenate_rows(pending)
                pending, entry_count = [], 0
        if pending:
            yield concatenate_rows(pending)


def _get_merge_key(shard: Any) -> tuple[Any, ...] | None:
    """Shards with equal keys may be concatenated. None if `shard` is large or is not dense."""
    is_dense = isinstance(shard, np.ndarray) or (is_tensor(shard) and shard.layout == torch.strided)
    if not is_dense or shard.shape[0] * shard.shape[1] >= get_options().merged_shard_entries:
        return None
    return type(shard), shard.dtype, shard.device


def validate_shard_storage(shards: dict[int, Any]) -> None:
    """A fit needs dense shards on one device."""
    first_index = next(iter(shards))
    for index, shard in shards.items():
        if issparse(shard):
            raise ValueError(
                f"Shard {index} of X is sparse, but a fit takes only dense shards. Pass "
                "scipy.sparse.vstack(X, format='csr')."
            )
        if shard.device != shards[first_index].device:
            raise ValueError(
                f"Shard {index} of X is on {shard.device}, but shard {first_index} is on "
                f"{shards[first_index].device}. Move all the shards to one device."
            )


def join_row_values(X: Any, values: Any, name: str) -> Any:
    """Concatenate `values`, which is y or `sample_weight`, if it is sharded like X."""
    if not (is_shard_list(X) and isinstance(values, list | tuple) and values):
        return values
    if not all(isinstance(part, list | tuple) or getattr(part, "ndim", 0) for part in values):
        return values
    _validate_shapes(X)
    expected_lengths, lengths = [shard.shape[0] for shard in X], list(map(len, values))
    if lengths == expected_lengths:
        return concatenate_rows([part for part in values if len(part)] or values)
    if len(values) == sum(expected_lengths):  # a list of rows, for example of proportions
        return values
    if len(values) != len(X):
        raise ValueError(f"X has {len(X)} shards, but {name} has {len(values)}.")
    index = np.flatnonzero(np.not_equal(lengths, expected_lengths))[0]
    raise ValueError(
        f"Shard {index} of X has {expected_lengths[index]} rows, but shard {index} of {name} has "
        f"{lengths[index]}."
    )


def concatenate_rows(parts: Any) -> Any:
    """Return a tensor if all `parts` are tensors on one device, and otherwise an array."""
    if all(map(is_tensor, parts)) and len({part.device for part in parts}) == 1:
        return torch.cat(list(parts))
    return np.concatenate([to_host(part) for part in parts])
