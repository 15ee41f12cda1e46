"""Logits for prediction."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from torch import Tensor

from .host_logits import compute_host_logits, prefers_numpy
from .placement import Matrix, create_design, has_low_precision
from .shard import get_block_row_count
from .tensors import as_tensor, split_range
from .threads import limit_threads

_CPU_BLOCK_LOGITS = 2**18  # so that a block's logits stay in cache for `postprocess`


def compute_logits(
    X: Matrix | NDArray[Any],
    coef_matrix: Any,
    device: torch.device,
    postprocess: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> Tensor:
    """postprocess(X @ coef_matrix.T), in NumPy's result dtype. `coef_matrix` is NumPy or SciPy.

    `postprocess` must be row-wise. A tensor is multiplied on its own device. Other input is moved
    to `device` only if it is large.
    """
    if isinstance(X, Tensor):
        device = X.device
    elif prefers_numpy(X, coef_matrix):
        with limit_threads(is_serial=True):
            return postprocess(torch.from_numpy(compute_host_logits(X, coef_matrix, np.asarray)))
    matrix = as_tensor(X) if isinstance(X, np.ndarray) else X
    coef = as_tensor(coef_matrix.toarray() if issparse(coef_matrix) else coef_matrix).T
    is_float32 = has_low_precision(matrix) and coef.dtype == torch.float32
    dtype = torch.float32 if is_float32 else torch.float64
    output_count = coef.shape[1]
    is_on_cpu = device.type == "cpu"
    output_device = X.device if isinstance(X, Tensor) else torch.device("cpu")
    output = None
    with torch.autocast(device.type, enabled=False), limit_threads():
        design = create_design(matrix, device)
        # The compiled kernel for one output works in float64, for any input dtype.
        product_dtype = torch.float64 if output_count == 1 and is_on_cpu else dtype
        coef = coef.to(device, product_dtype).contiguous()
        max_block_rows = get_block_row_count(design, output_count)
        if is_on_cpu:
            max_block_rows = min(max_block_rows, max(_CPU_BLOCK_LOGITS // output_count, 256))
        for rows in split_range(X.shape[0], max_block_rows):
            result = postprocess(design.select_rows(rows).multiply(coef).to(dtype))
            if output is None:
                output = result.new_empty((X.shape[0], *result.shape[1:]), device=output_device)
            output[rows] = result
    assert output is not None
    return output


def compute_model_logits(X: Matrix | NDArray[Any], models: NDArray[Any]) -> Tensor:
    """Shape (row_count, model_count, output_count), on the CPU, from one matrix product.

    `models` has the shape (model_count, output_count, feature_count + 1), with the intercepts last.
    """
    stacked = models.reshape(-1, models.shape[2])
    logits = compute_logits(X, stacked[:, :-1], torch.device("cpu")).cpu()
    return (logits + torch.from_numpy(stacked[:, -1])).unflatten(1, models.shape[:2])
