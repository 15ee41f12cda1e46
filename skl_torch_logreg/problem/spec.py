"""Conversion of an estimator's parameters to a `ModelSpecification`."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..objective.layout import Layout
from ..objective.tolerance import Tolerance
from .columns import Columns

_MAX_POLISHED_PARAMS = 600  # larger unpenalised fits get only the relative tolerance


@dataclass(frozen=True)
class ModelSpecification:
    alpha: float = 1.0
    l1_ratio: float = 0.0
    penalty_factor: NDArray[Any] | None = None
    bounds: tuple[NDArray[Any], NDArray[Any]] | None = None
    feature_groups: NDArray[Any] | None = None  # each feature's group, numbered from zero
    prior_coef: NDArray[Any] | None = None  # (n_outputs, n_features), zero where unpenalised
    prior_intercept: NDArray[Any] | None = None  # (n_outputs,); needs prior_coef and a scaling
    fit_intercept: bool = True
    intercept_scaling: float | None = None  # if given, intercept / this is penalised
    class_weight: Any = None
    tol: float = 1e-4
    firth: bool = False
    ranks: NDArray[Any] | None = None  # for an ordinal model, each class's index in the order
    frozen_weight: "Tensor | None" = None  # values frozen by a callback
    frozen_bias: "Tensor | None" = None

    @property
    def has_free_intercept(self) -> bool:
        is_unpenalized = self.intercept_scaling is None or self.alpha == 0
        return self.fit_intercept and is_unpenalized and self.frozen_bias is None

    @property
    def is_ridge(self) -> bool:
        return not self.l1_ratio and self.bounds is None and not self.has_free_coefs

    @property
    def has_groups(self) -> bool:
        """Whether the penalty has a group lasso term."""
        return self.feature_groups is not None and self.l1_ratio > 0

    @property
    def has_free_coefs(self) -> bool:
        """Whether some coefficient has no penalty."""
        penalty_factor = self.penalty_factor
        return self.alpha == 0 or (penalty_factor is not None and not penalty_factor.all())


class Support:
    """The families and options of a batch executor. Any other goes to the torch solver."""

    def __init__(self, family_names: set[str], field_names: set[str]) -> None:
        self._family_names = family_names
        self._required_defaults = {
            field.name: field.default
            for field in fields(ModelSpecification)
            if field.name not in {*field_names, "class_weight", "tol"}  # `solve` applies these two
        }

    def includes(self, family_name: str, spec: ModelSpecification) -> bool:
        return family_name in self._family_names and all(
            getattr(spec, name) is None if default is None else getattr(spec, name) == default
            for name, default in self._required_defaults.items()
        )


def create_tolerance(
    spec: ModelSpecification, layout: Layout, is_float32: bool, weight_unit: float
) -> Tolerance:
    """The default `tol` gives a relative gap of 1e-6. The gap is quadratic in the gradient."""
    relative_tolerance, penalty_factor = min(100 * spec.tol**2, spec.tol), spec.penalty_factor
    if is_float32 and relative_tolerance <= 1e-6:
        relative_tolerance *= 9  # the documented factor is 10; the rest covers rounding
    is_unpenalized = spec.alpha == 0 or (penalty_factor is not None and not penalty_factor.any())
    if is_unpenalized and layout.size <= _MAX_POLISHED_PARAMS:
        # A gap of g in log-likelihood leaves each coefficient within sqrt(2 g) standard errors.
        return Tolerance(relative_tolerance, spec.tol**2 / 4 / weight_unit)
    return Tolerance(relative_tolerance)


def is_unset(value: Any) -> bool:
    """Whether a parameter has the placeholder that scikit-learn uses for deprecated parameters."""
    return isinstance(value, str) and value == "deprecated"


def resolve_penalty(
    alpha: float, C: float | str, l1_ratio: float | None, penalty: str | None
) -> tuple[float, float]:
    """The effective `alpha` and `l1_ratio`, after `C` and `penalty` have been applied."""
    if not is_unset(C):
        if alpha != 1.0:
            raise ValueError(
                f"You must set either 'alpha' or 'C', but not both. Got alpha={alpha} and C={C}."
            )
        alpha = 1 / float(C)
    if penalty == "elasticnet" and l1_ratio is None:
        raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
    if penalty is None or alpha == 0:
        return 0.0, 0.0
    return float(alpha), {"l1": 1.0, "l2": 0.0}.get(penalty, float(l1_ratio or 0.0))


def read_penalty_factor(argument: Any, columns: Columns) -> NDArray[Any] | None:
    if argument is None:
        return None
    penalty_factor = columns.read_values(argument, "penalty_factor", 1.0)
    if not (np.isfinite(penalty_factor) & (penalty_factor >= 0)).all():
        raise ValueError("penalty_factor must be finite and not negative.")
    return penalty_factor


def read_bounds(bounds: Any, columns: Columns) -> tuple[NDArray[Any], NDArray[Any]] | None:
    if bounds is None:
        return None
    if isinstance(bounds, Mapping):
        pairs = {name: _validate_bound_pair(pair) for name, pair in bounds.items()}
        bounds = [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]
    lower, upper = (
        columns.read_values(side, "bounds", default)
        for side, default in zip(_validate_bound_pair(bounds), (-np.inf, np.inf), strict=True)
    )
    is_infeasible = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if is_infeasible.any():
        index = is_infeasible.argmax()
        name = columns.keys[index]
        raise ValueError(
            f"bounds leave no value for column {name!r}: they are ({lower[index]}, {upper[index]})."
        )
    return None if np.isinf(lower).all() and np.isinf(upper).all() else (lower, upper)


def _validate_bound_pair(bounds: Any) -> tuple[Any, Any]:
    if not (isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2):
        raise ValueError(f"bounds must be a pair (lower, upper). Got {bounds!r}.")
    return bounds[0], bounds[1]
