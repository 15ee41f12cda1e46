"""R's semantics for the operands of arithmetic, logical and comparison operators."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def convert_boolean(value: Any) -> Any:
    """Convert a boolean array to float64. NumPy would add it as OR, or compute in float16."""
    return value.astype(float) if _get_dtype_kind(value) == "b" else value


def _get_dtype_kind(value: Any) -> str | None:
    return getattr(getattr(value, "dtype", None), "kind", None)


def _is_text(value: Any) -> bool:
    if _get_dtype_kind(value) not in ("O", "U"):
        return isinstance(value, str)
    return pd.api.types.infer_dtype(getattr(value.dtype, "categories", value)) == "string"


def _is_numeric(value: Any) -> bool:
    categories = getattr(getattr(value, "dtype", None), "categories", value)
    return isinstance(value, int | float) or _get_dtype_kind(categories) in ("b", "i", "u", "f")


def _create_numeric_operator(
    function: Callable[..., Any], float_kinds: str = "b"
) -> Callable[..., Any]:
    """Wrap `function`, so that arrays with a dtype kind in `float_kinds` become float64."""

    def apply_operator(*operands: Any) -> Any:
        if any(map(_is_text, operands)):
            raise TypeError("An arithmetic or logical operator has a text operand.")
        return function(
            *(
                x.astype(float) if (_get_dtype_kind(x) or "O") in float_kinds else x
                for x in operands
            )
        )

    return apply_operator


def _create_comparison(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare_operands(left: Any, right: Any) -> Any:
        if (_is_numeric(left) and _is_text(right)) or (_is_numeric(right) and _is_text(left)):
            raise TypeError("An operator compares a number with text. Convert one operand.")
        return function(left, right)

    return compare_operands


def _compute_membership(x: Any, values: Any) -> Any:
    return pd.Series(x).isin(values)


_compare_membership = _create_comparison(_compute_membership)

# Keyed by the name of the operator's class in `ast`. Integer products and powers could overflow.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": _create_numeric_operator(operator.add),
    "Sub": _create_numeric_operator(operator.sub),
    "Mult": _create_numeric_operator(operator.mul, float_kinds="biu"),
    "Pow": _create_numeric_operator(operator.pow, float_kinds="biu"),
    "Div": _create_numeric_operator(operator.truediv),
    "FloorDiv": _create_numeric_operator(operator.floordiv),
    "Mod": _create_numeric_operator(operator.mod),
    "UAdd": _create_numeric_operator(operator.pos),
    "USub": _create_numeric_operator(operator.neg),
    "BitAnd": _create_numeric_operator(np.logical_and),
    "BitOr": _create_numeric_operator(np.logical_or),
    "Invert": _create_numeric_operator(np.logical_not),
    "Eq": _create_comparison(operator.eq),
    "NotEq": _create_comparison(operator.ne),
    "Lt": _create_comparison(operator.lt),
    "LtE": _create_comparison(operator.le),
    "Gt": _create_comparison(operator.gt),
    "GtE": _create_comparison(operator.ge),
    "Membership": lambda x, values: _compare_membership(x, np.atleast_1d(values)),
}
