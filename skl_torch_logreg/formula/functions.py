"""The functions and constants in the namespace of a formula's expressions."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, stateful_transform
from formulaic.utils.cast import as_columns

from . import splines
from .columns import convert_to_numeric
from .intervals import cut_intervals
from .operators import OPERATORS, convert_boolean


@dataclass
class Categories:
    """The result of `C(...)`. formulaic's `C` would drop the rows with an unknown level."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    labels: Any = None  # replace the levels in the names of the columns
    reference: Any = None  # the label, or the one-based index, of the level to put first

    def __post_init__(self) -> None:
        """Merge nested calls, as in `relevel(factor(x), ref=2)`."""
        if isinstance(inner := self.data, Categories):
            overrides = {name: value for name, value in vars(self).items() if value is not None}
            vars(self).update(vars(inner) | overrides, data=inner.data)


def split_columns(value: Any) -> dict[Any, Any]:
    """The columns of an expression's `value`, by key. The key of a single column is None."""
    columns = as_columns(value.data if isinstance(value, Categories) else value)
    return dict(columns) if isinstance(columns, dict) else {None: columns}


def create_factor(x: Any, levels: Any = None, labels: Any = None) -> Categories:
    return Categories(x, levels=levels, labels=labels)


def select_values(test: Any, yes: Any, no: Any) -> Any:
    return np.where(OPERATORS["Invert"](test), no, yes)  # the operator rejects a text `test`


def compute_logarithm(x: Any, base: Any = None) -> Any:
    logarithm = np.log(convert_boolean(x))
    return logarithm if base is None else logarithm / np.log(base)


@stateful_transform
def compute_polynomial(x: Any, degree: int = 1, raw: bool = False, _state: Any = None) -> Any:
    x = np.asarray(x, float)
    if not (raw or _state) and degree >= (unique_count := len(np.unique(x))):
        raise ValueError(
            f"degree={degree} must be less than the number of distinct values, {unique_count}."
        )
    return TRANSFORMS["poly"](x, degree, raw, _state=_state)


_FORMULAIC_NAMES = (
    *("np", "contr", "I", "center", "scale", "standardize", "log2", "log10", "exp", "exp2"),
    *("Treatment", "Sum", "Poly", "Helmert", "Diff"),
)
FUNCTIONS: dict[str, Any] = {name: TRANSFORMS[name] for name in _FORMULAIC_NAMES} | {
    "C": Categories,
    "factor": create_factor,
    "as.factor": create_factor,
    "relevel": lambda x, ref: Categories(x, reference=ref),
    "cut": cut_intervals,
    "ifelse": select_values,
    "offset": lambda x: convert_to_numeric(pd.Series(x)),
    "pmin": lambda *values: reduce(np.minimum, values),
    "pmax": lambda *values: reduce(np.maximum, values),
    "log1p": np.log1p,
    "bs": splines.compute_b_spline,
    "ns": splines.compute_natural_spline,
    "cr": splines.compute_regression_spline,
    "cs": splines.compute_regression_spline,
    "cc": splines.compute_cyclic_spline,
    "poly": compute_polynomial,
    "log": compute_logarithm,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "c": lambda *values: list(values),
    "Inf": np.inf,
    "TRUE": True,
    "FALSE": False,
}


def is_stateful(function: Any) -> bool:
    """Whether `function` takes `_state`, in which its first call stores the fitted parameters."""
    return getattr(function, "__is_stateful_transform__", False)


def has_fitted_parameters(function: Any) -> bool:
    """Whether `function` is elementwise in its first argument, given its fitted parameters."""
    return is_stateful(function) or function is Categories or function is create_factor


def is_elementwise(function: Any, argument_count: int) -> bool:
    """Whether `function` is known to be elementwise in all its arguments."""
    if isinstance(function, np.ufunc):
        return function.signature is None
    if function is np.where or function is select_values:
        return argument_count == 3
    names = "I", "log", "offset", "pmin", "pmax"
    return function is np.clip or any(function is FUNCTIONS[name] for name in names)
