"""Predictions that stay on a GPU, and that scikit-learn's scorers can still read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class GpuTensor(Tensor):
    """A tensor whose `__array__` copies to the host, where a plain GPU tensor would raise.

    Indexing and `scalar * tensor`, which scorers use, keep the subclass. Other operations do not.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(force=True), dtype)

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(index).as_subclass(GpuTensor)

    def __rmul__(self, other: Any) -> Tensor:
        return super().__rmul__(other).as_subclass(GpuTensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, cache: Any) -> Tensor:
        return self.clone()


def enable_numpy_conversion(predictions: Tensor) -> Tensor:
    return predictions if predictions.is_cpu else predictions.as_subclass(GpuTensor)
