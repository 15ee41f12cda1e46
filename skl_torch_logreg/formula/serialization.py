"""Converting a fitted design to plain data, so that a pickle depends on no internal class."""

from dataclasses import asdict
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS, basis_spline, stateful_transform
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from .columns import Table
from .design import FormulaDesign
from .factors import Factor
from .functions import Categories

_FORMAT_VERSION = 3
# The serialized key of each `Factor` field whose name differs from its key. Keys must not change.
_KEYS_BY_FIELD = {
    "input_columns": "inputs",
    "contrast_matrix": "coding",
    "most_common_index": "most_common",
}
_FIELDS_BY_KEY = {key: name for name, key in _KEYS_BY_FIELD.items()}


@stateful_transform
def _compute_format_1_spline(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    return basis_spline(x, *args, _state=_state, **{"extrapolation": "extend", **options})


class _Format1Factor(Factor):
    """Format 1 used formulaic's evaluator, and its coefficients were fitted to those columns.

    In that evaluator, for example, `+` on booleans is logical OR and `cr` has a different basis.
    """

    def evaluate(self, table: Table) -> Any:
        if self.is_column:
            return super().evaluate(table)
        columns = LayeredMapping({name: table[name] for name in self.input_columns}, name="data")
        overrides = {"C": Categories, "bs": _compute_format_1_spline, "sqrt": np.sqrt}
        namespace = LayeredMapping(columns, overrides, TRANSFORMS)
        with np.errstate(all="ignore"):  # the caller reports values that are not finite
            return stateful_eval(self.expression, namespace, None, self.state, None)


def serialize_design(design: FormulaDesign) -> dict[str, Any]:
    is_format_1 = any(isinstance(factor, _Format1Factor) for factor in design.factors.values())
    state: dict[str, Any] = {
        "factors": {
            expression: _rename_keys(asdict(factor), _KEYS_BY_FIELD)
            for expression, factor in design.factors.items()
        },
        "parts": design.subterms,
        "numeric": design.numeric_columns,
        "format_version": 1 if is_format_1 else 2,
    }
    if design.grouping_terms:  # a reader of format 2 would silently omit them
        state |= {"groups": design.grouping_terms, "format_version": 3}
    return state


def deserialize_design(state: dict[str, Any]) -> FormulaDesign:
    if (version := state.get("format_version", 1)) > _FORMAT_VERSION:
        raise ValueError(
            f"This Formula has format_version={version}, but the maximum supported version is "
            f"{_FORMAT_VERSION}. Upgrade skl-torch-logreg to load it."
        )
    factor_type = _Format1Factor if version == 1 else Factor
    factors = {
        expression: factor_type(**_rename_keys(fields, _FIELDS_BY_KEY))
        for expression, fields in state["factors"].items()
    }
    return FormulaDesign(factors, state["parts"], state["numeric"], state.get("groups", {}))


def _rename_keys(values: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in values.items()}
