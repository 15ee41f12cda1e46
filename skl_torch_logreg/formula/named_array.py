"""Passing column names from a `Formula` to the next step of a Pipeline, without a data frame."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class NamedArray(np.ndarray):
    """An array with `formula_column_names`. Arrays derived from it do not inherit the names."""

    formula_column_names: NDArray[Any] | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the column names too, so that a Pipeline's `memory` cache preserves them."""
        if self.formula_column_names is None:
            return np.asarray(self).__reduce_ex__(protocol)
        return attach_column_names, (np.asarray(self), self.formula_column_names)


def attach_column_names(matrix: Any, names: NDArray[Any]) -> Any:
    """Set `formula_column_names` on a sparse matrix, or on a view of an array, and return it."""
    matrix = matrix.view(NamedArray) if isinstance(matrix, np.ndarray) else matrix
    matrix.formula_column_names = names
    return matrix
