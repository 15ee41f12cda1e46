"""Validation of the cross-validated estimators' parameters."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..problem.spec import is_unset

APPROXIMATE_LOO = "approximate_loo"


def resolve_grid(alphas: Any, Cs: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """`alphas_` and `Cs_`, or None for "auto". The user's own list keeps its exact values."""
    uses_alphas = is_unset(Cs)
    if not (uses_alphas or (isinstance(alphas, Integral) and alphas == 10)):
        raise ValueError(
            "You must set either 'alphas' or 'Cs', but not both. "
            f"Got alphas={alphas!r} and Cs={Cs!r}."
        )
    requested = alphas if uses_alphas else Cs
    if isinstance(requested, str):
        return None
    if isinstance(requested, Integral):
        return np.logspace(4, -4, requested), np.logspace(-4, 4, requested)
    if uses_alphas:
        alphas = validate_number_list(
            "alphas", requested, lambda a: 0 <= a < np.inf, "from 0, and finite"
        )
        with np.errstate(divide="ignore"):
            return alphas, 1 / alphas
    Cs = validate_number_list("Cs", requested, lambda C: C > 0, "above 0")
    return 1 / Cs, Cs


def validate_leave_one_out(cv: str, refit: Any, target_type: str) -> None:
    if cv != APPROXIMATE_LOO:  # any string is an iterable, and so passes the parameter constraint
        raise ValueError(f"The only string that cv accepts is {APPROXIMATE_LOO!r}. Got {cv!r}.")
    if refit == "1se":
        raise ValueError(
            f"refit='1se' needs the standard error over several folds, but cv={cv!r} has one. "
            "Use refit=True, or cv=5."
        )
    if target_type == "multilabel":
        raise ValueError(
            f"cv={cv!r} does not support target_type='multilabel'. Use cv=5, or wrap a binary "
            "search in MultiOutputClassifier."
        )


def validate_number_list(
    name: str, requested: Any, is_valid: Callable[[Any], bool], range_description: str
) -> NDArray[Any]:
    values = np.array(requested)
    is_list = values.ndim == 1 and len(values)
    if not (is_list and all(isinstance(value, Real) and is_valid(value) for value in values)):
        raise ValueError(f"{name} must be a list of numbers {range_description}. Got {values}.")
    return values.astype(float)
