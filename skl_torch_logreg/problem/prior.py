"""Reading `prior_coef`, the centre of the penalty."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from ..lazy_imports import to_host
from .columns import Columns
from .spec import ModelSpecification

_MAX_MAGNITUDE = 1e38  # float32 can hold it


def add_prior(spec: ModelSpecification, argument: Any, columns: Columns) -> ModelSpecification:
    """The prior has no effect on a coefficient without a penalty, so it is zero there."""
    if argument is None:
        return spec
    prior = _read_prior_coef(argument, columns)
    if spec.penalty_factor is not None:
        prior[:, spec.penalty_factor == 0] = 0.0
    return replace(spec, prior_coef=prior if spec.alpha else None)


def _read_prior_coef(argument: Any, columns: Columns) -> NDArray[Any]:
    """A matrix with a row for each output. Names are matched, and omitted names give zero."""
    if hasattr(argument, "columns") and all(isinstance(name, str) for name in argument.columns):
        rows = [dict(zip(argument.columns, row, strict=True)) for row in np.asarray(argument)]
    elif isinstance(argument, Mapping) or (hasattr(argument, "keys") and np.ndim(argument) == 1):
        rows = [argument]
    else:
        values = argument.toarray() if issparse(argument) else to_host(argument)
        values = np.asarray(values, object if isinstance(values, list | tuple) else None)
        if values.ndim not in (1, 2) or values.shape[-1] != columns.count or not values.size:
            raise ValueError(
                f"prior_coef must have the shape of coef_, with a column for each of the "
                f"{columns.count} features, but has shape {values.shape}."
            )
        rows = list(np.atleast_2d(values))
    prior = np.stack([columns.read_values(row, "prior_coef", 0.0) for row in rows])
    if not (is_valid := (abs(prior) <= _MAX_MAGNITUDE).all(0)).all():
        raise ValueError(
            f"prior_coef must be finite and at most {_MAX_MAGNITUDE:g} in magnitude, but is not "
            f"for column {columns.keys[is_valid.argmin()]!r}."
        )
    return prior


def validate_prior_rows(prior: NDArray[Any], output_count: int) -> None:
    if len(prior) != output_count:
        raise ValueError(
            f"prior_coef must have the shape of coef_, which is {(output_count, prior.shape[1])} "
            f"for this y, but has shape {prior.shape}."
        )


def round_prior(spec: ModelSpecification, is_float32: bool) -> NDArray[Any] | None:
    """`prior_coef` in float64, rounded so that the returned coefficients can equal it exactly."""
    prior = spec.prior_coef
    return prior.astype(np.float32).astype(float) if prior is not None and is_float32 else prior
