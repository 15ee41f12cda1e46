"""Reading the centre of the penalty: `prior_coef`, `prior_intercept` and their classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from ..lazy_imports import to_host
from .columns import Columns
from .frames import get_column_names, select_levels
from .spec import ModelSpecification

_MAX_MAGNITUDE = 1e38  # float32 can hold it


def add_prior(
    spec: ModelSpecification, coef: Any, intercept: Any, columns: Columns
) -> ModelSpecification:
    """The prior has no effect on a coefficient without a penalty, so it is zero there."""
    if coef is None:
        if intercept is not None:
            raise ValueError("prior_intercept needs prior_coef, but prior_coef is None.")
        return spec
    prior = _read_prior_coef(coef, columns)
    if spec.penalty_factor is not None:
        prior[:, spec.penalty_factor == 0] = 0.0
    if intercept is not None and spec.alpha:
        intercept = _read_prior_intercept(intercept, len(prior), spec.fit_intercept)
        scaling = spec.intercept_scaling or 1.0
        spec = replace(spec, prior_intercept=intercept, intercept_scaling=scaling)
    return replace(spec, prior_coef=prior if spec.alpha else None)


def _read_prior_intercept(argument: Any, output_count: int, fit_intercept: bool) -> NDArray[Any]:
    values = np.atleast_1d(to_host(argument))
    is_numeric = values.dtype.kind in "iuf" and (abs(values) <= _MAX_MAGNITUDE).all()
    if not is_numeric or values.shape != (output_count,):
        raise ValueError(
            f"prior_intercept needs a finite number for each of the {output_count} rows of "
            f"prior_coef. Got {argument!r}."
        )
    if values.any() and not fit_intercept:
        raise ValueError(f"prior_intercept must be zero if fit_intercept=False. Got {argument!r}.")
    return values.astype(float)


def read_prior_classes(argument: Any) -> NDArray[Any]:
    classes = np.array(to_host(argument))
    if classes.size < 2 or not np.array_equal(classes, np.unique(classes)):
        raise ValueError(
            "prior_classes must hold at least 2 distinct labels in sorted order, as classes_ "
            f"does. Got {argument!r}."
        )
    return classes


def validate_prior_units(argument: Any, X: Any) -> None:
    if argument is not None and (factors := getattr(X, "refitted_factors", None)):
        raise ValueError(
            f"prior_coef does not apply to {factors}, whose knots or scales Formula has just "
            "learned from these rows. Use update_model, or wrap the fitted Formula in "
            "FrozenEstimator."
        )


def validate_prior_sign(argument: Any, y: Any, classes: NDArray[Any]) -> None:
    """`coef_` models the second of two `classes`, but `summarize` may model the first.

    A summary's DataFrames name their reference class. A matrix without one is laid out as `coef_`.
    """
    labels = classes.tolist()
    if argument is None or len(labels) != 2:
        return
    reference = getattr(argument, "attrs", {}).get("reference")
    categories = select_levels(y, labels)
    if reference is None and categories and np.ndim(to_host(argument)) < 2:
        reference = categories[0]
    if reference == labels[1]:
        raise ValueError(
            f"The sign of prior_coef is ambiguous: coef_ is the log-odds of {labels[1]!r}, but "
            f"summarize reports those of {labels[0]!r}, with the reference {labels[1]!r}. Use "
            "update_model, or pass an array of shape (1, n_features) with the signs of coef_: "
            "model.coef_, or -np.array([slopes]) for the slopes of such a summary."
        )


def _read_prior_coef(argument: Any, columns: Columns) -> NDArray[Any]:
    """A matrix with a row for each output. Names are matched, and omitted names give zero."""
    is_series = hasattr(argument, "keys") and np.ndim(argument) == 1
    if (names := get_column_names(argument)) and all(isinstance(name, str) for name in names):
        rows = [dict(zip(names, row, strict=True)) for row in np.asarray(argument)]
    elif isinstance(argument, Mapping) or callable(argument) or is_series:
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
    """The prior with the intercepts last, rounded so that the result can equal it exactly."""
    if (coef := spec.prior_coef) is None:
        return None
    intercept = np.zeros(len(coef)) if spec.prior_intercept is None else spec.prior_intercept
    prior = np.column_stack((coef, intercept))
    return prior.astype(np.float32).astype(float) if is_float32 else prior
