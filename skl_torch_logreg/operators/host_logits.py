"""Logits for prediction by NumPy and SciPy alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from ..lazy_imports import is_tensor, is_torch_imported

# Above these, torch is faster. NumPy's threads would also keep spinning into the next fit.
_MAX_DENSE_WORK, _MAX_SPARSE_WORK = 400_000, 2_000_000
_BLOCK_ENTRIES = 2**20  # of a dense X, which NumPy may convert to another dtype


def prefers_numpy(X: Any, coef_matrix: Any) -> bool:
    """A process that only serves a model never imports torch."""
    if is_tensor(X):
        return False
    if issparse(coef_matrix) or not is_torch_imported():
        return True
    return bool(X.size * len(coef_matrix) < (_MAX_SPARSE_WORK if issparse(X) else _MAX_DENSE_WORK))


def compute_host_logits(
    X: Any, coef_matrix: Any, postprocess: Callable[[Any], Any]
) -> NDArray[Any]:
    """postprocess(X @ coef_matrix.T), for a row-wise `postprocess`."""

    def compute_block(block: Any) -> NDArray[Any]:
        product = block @ coef_matrix.T
        return np.ascontiguousarray(
            postprocess(product.toarray() if issparse(product) else product)
        )

    block_rows = max(_BLOCK_ENTRIES // X.shape[1], 256)
    with np.errstate(invalid="ignore", over="ignore"):  # the caller reports non-finite values
        if issparse(X) or len(X) <= block_rows:
            return compute_block(X)
        starts = range(0, len(X), block_rows)
        return np.concatenate([compute_block(X[start : start + block_rows]) for start in starts])
