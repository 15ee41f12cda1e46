"""Computing and labelling results for each row of X."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ..results.estimates import Estimates


def map_row_blocks(
    function: Callable[[Any], tuple[NDArray[Any], ...]], features: Any, summary: Estimates
) -> list[NDArray[Any]]:
    """Concatenate each result of `function`, on blocks of rows whose covariances fit in memory."""
    class_count = len(summary._predictor.classes)
    block_row_count = MAX_SCRATCH_ENTRIES // (class_count * max(len(summary.coef), class_count))
    blocks = [function(features[rows]) for rows in split_range(features.shape[0], block_row_count)]
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def create_row_index(tables: list[Any], row_count: int, classes: list[Any] | None) -> Any:
    """The index of the first of `tables` with `row_count` labelled rows, times any `classes`."""
    indices = (table.index for table in tables if isinstance(table, pd.DataFrame | pd.Series))
    index = next((index for index in indices if len(index) == row_count), pd.RangeIndex(row_count))
    if classes is None:
        return index
    return pd.MultiIndex.from_product([index.to_flat_index(), classes], names=["row", "class"])
