"""Validation and conversion of X."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import math
import warnings
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array, csr_matrix, issparse
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array
from torch import Tensor

from ..lazy_imports import is_tensor, is_torch_imported, to_host
from ..operators.placement import Matrix
from ..operators.row_shards import RowShards
from ..operators.tensors import as_tensor, split_range
from .columns import Columns
from .fallback import must_avoid_gpu, record_gpu_use
from .frames import get_column_names
from .shard_lists import reject_data_loader

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_FLOAT_DTYPES = (np.float64, np.float32)
# Arrays of these dtypes are converted block by block, to avoid a full copy.
_PRESERVED_DTYPES = (
    *_FLOAT_DTYPES,
    np.float16,
    np.int64,
    np.int32,
    np.int16,
    np.int8,
    np.uint8,
    np.bool_,
)


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__")


def require_in_process(X: Any, operation: str) -> Any:
    reject_data_loader(X)
    if is_dask(X):
        raise ValueError(f"{operation} needs X in this process. It does not take Dask collections.")
    return X


def warn_if_requires_grad(**arguments: Any) -> None:
    """Warn that a fit detaches the `arguments`, each of which may be a list of tensors."""
    if not is_torch_imported():
        return
    for name, argument in arguments.items():
        values = argument if isinstance(argument, list | tuple) else (argument,)
        if any(getattr(value, "requires_grad", False) is True for value in values) and (
            torch.is_grad_enabled()
        ):
            warnings.warn(
                f"{name} requires grad, but this fit detaches it, so no gradient flows through "
                "the coefficients. Use skl_torch_logreg.fit_differentiable to differentiate "
                f"through a fit, or pass {name}.detach().",
                skip_file_prefixes=(_PACKAGE_DIRECTORY,),
            )


def is_float_ndarray(X: Any) -> bool:
    """Whether X needs no conversion, and has no column names."""
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype in _FLOAT_DTYPES


def is_float_csr(X: Any) -> bool:
    """Whether X is a CSR matrix whose arrays need no conversion, and so no slow `check_array`."""
    return (
        type(X) in (csr_array, csr_matrix)
        and X.ndim == 2
        and min(X.shape) > 0
        and X.dtype in _FLOAT_DTYPES
        and X.indices.dtype == X.indptr.dtype
        and X.indices.dtype in (np.int32, np.int64)
        and all(part.flags.c_contiguous for part in (X.data, X.indices, X.indptr))
    )


def to_matrix(X: Any, estimator_name: str | None = None) -> Matrix | NDArray[Any]:
    """Convert X to an array, a tensor or CSR, without checking that it is finite."""
    if is_tensor(X):
        return _convert_tensor(X.detach(), estimator_name)
    if hasattr(type(X), "is_formula_frame"):
        X = X.copy(deep=False)  # a plain frame, which permits the conversion
    try:
        matrix = check_array(
            X,
            accept_sparse="csr",
            dtype=_PRESERVED_DTYPES if isinstance(X, np.ndarray) else (*_FLOAT_DTYPES, np.float16),
            ensure_all_finite=False,
            estimator=estimator_name,
            input_name="X",
        )
    except (TypeError, ValueError) as error:
        _validate_numeric_columns(X, error)
        raise
    return _to_csr(matrix) if issparse(matrix) else np.asarray(matrix)


def _to_csr(matrix: Any) -> csr_array:
    """The kernels need contiguous arrays and one index dtype, which in-place edits can break.

    SciPy restores the index dtype only when it builds a matrix from its component arrays.
    """
    parts = (matrix.data, matrix.indices, matrix.indptr)
    return csr_array(tuple(map(np.ascontiguousarray, parts)), matrix.shape)


def to_solver_matrix(X: Matrix | NDArray[Any]) -> Matrix:
    return as_tensor(X) if isinstance(X, np.ndarray) else X


def _convert_tensor(X: Tensor, estimator_name: str | None) -> Matrix | NDArray[Any]:
    if X.is_cuda:
        record_gpu_use()
    if X.layout != torch.strided:
        entries = X.to_sparse_coo().coalesce()
        values, indices = to_host(entries.values()), to_host(entries.indices())
        return to_matrix(coo_array((values, indices), X.shape))
    if X.ndim != 2 or not X.numel() or X.is_complex():
        return to_matrix(to_host(X), estimator_name)  # for scikit-learn's error message
    return X.cpu() if X.is_mps or must_avoid_gpu() else X


def _validate_numeric_columns(X: Any, error: Exception) -> None:
    if (names := get_column_names(X)) is not None:
        columns = ((name, _safe_indexing(X, [index], axis=1)) for index, name in enumerate(names))
    elif "could not convert string" in str(error) and np.ndim(X) == 2:
        columns = enumerate(np.asarray(X).T[:, :, None])  # type: ignore[assignment]
    else:
        return
    for name, column in columns:
        try:
            is_numeric = (
                check_array(
                    column, dtype=None, ensure_all_finite=False, ensure_min_samples=0
                ).dtype.kind
                not in "mM"
            )
            check_array(column, dtype=float, ensure_all_finite=False, ensure_min_samples=0)
        except (TypeError, ValueError):
            is_numeric = False
        if not is_numeric:
            raise ValueError(
                f"Column {name!r} of X is not numeric ({error}). Encode it first, for example "
                "with OneHotEncoder, or leave it out."
            ) from error


def has_finite_sum(X: Matrix | NDArray[Any]) -> bool:
    """True implies that X is finite. Much faster than `compute_column_magnitudes`."""
    if not is_torch_imported():
        return math.isfinite(X.sum(dtype=np.float64))  # type: ignore[call-overload]
    if isinstance(X, RowShards):
        return all(map(has_finite_sum, X.parts))
    values = X if isinstance(X, Tensor) else as_tensor(X.data if issparse(X) else X)  # type: ignore[arg-type]
    if values.dtype == torch.float16:  # its sum would overflow
        return all(math.isfinite(extreme) for extreme in values.aminmax())
    return not values.is_floating_point() or math.isfinite(values.sum().item())


def compute_column_magnitudes(X: Matrix | NDArray[Any]) -> NDArray[Any]:
    """The largest absolute value in each column, or NaN if it contains NaN."""
    if isinstance(X, RowShards):
        return np.max([compute_column_magnitudes(part) for part in X.parts], axis=0)
    X = to_solver_matrix(X)
    magnitudes = np.zeros(X.shape[1])
    with np.errstate(invalid="ignore"):
        if not isinstance(X, Tensor):
            np.maximum.at(magnitudes, X.indices, abs(X.data))
            return magnitudes
        for rows in split_range(len(X), 2**20 // X.shape[1]):
            magnitudes = np.maximum(magnitudes, X[rows].double().abs().amax(0).numpy(force=True))
    return magnitudes


def raise_outlier_error(X: Any, magnitudes: NDArray[Any], columns: Columns) -> NoReturn:
    """Report the entry with the largest ratio to its column's smallest nonzero magnitudes."""
    column, location = int(magnitudes.argmax()), "some rows"
    if not is_dask(X):
        ratios = [_compute_outlier_ratio(_get_column(X, index)) for index in range(X.shape[1])]
        column = int(np.argmax(ratios))
        location = f"row {abs(_get_column(X, column)).argmax()}"
    raise ValueError(
        f"Input X contains an outlier of magnitude {magnitudes[column]:.3g} in {location} of "
        f"column {columns.keys[column]!r}. Rounding then hides how the columns differ in the other "
        "rows. If it is a fill value for missing data, impute it. Otherwise remove the row or "
        "transform the column."
    ) from None


def _get_column(X: Matrix, index: int) -> NDArray[Any]:
    if isinstance(X, RowShards):
        return np.concatenate([_get_column(part, index) for part in X.parts])
    return to_host(X[:, index]) if isinstance(X, Tensor) else X[:, [index]].toarray()[:, 0]


def _compute_outlier_ratio(values: NDArray[Any]) -> float:
    nonzero = abs(values[values != 0].astype(float))
    return float(nonzero.max() / np.percentile(nonzero, 1, method="higher")) if len(nonzero) else 0
