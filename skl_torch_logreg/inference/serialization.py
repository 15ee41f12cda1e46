"""The pickled state of a `Summary`, and the migrations from each released format."""

from typing import Any

from ..metrics import Concordance
from ..problem.columns import Columns
from .covariance.factored_matrix import Covariance, HypothesisTest
from .results.predictor import Predictor
from .statistics.nesting import ModelSketch

FORMAT_VERSION = 2


def serialize_summary(attributes: dict[str, Any]) -> dict[str, Any]:
    """Replace each instance of an internal class by a dict or a tuple of its fields."""
    state = dict(attributes)
    for name in ("_covariance", "_predictor", "_sketch"):
        state[name] = state[name] and dict(vars(state[name]))
    state["_predictor"]["columns"] = dict(vars(state["_predictor"]["columns"]))
    state["concordance"] = state["concordance"] and tuple(state["concordance"])
    return state | _convert_tests(state, tuple) | {"_format_version": FORMAT_VERSION}


def restore_summary(saved_state: dict[str, Any]) -> dict[str, Any]:
    """A summary's attributes, from its saved state in any format."""
    state = dict(saved_state)
    if "_format_version" not in state:
        state = _migrate_format_1(state)
    if (version := state.pop("_format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"This Summary was saved in format {version}, but this release of skl-torch-logreg "
            f"reads formats up to {FORMAT_VERSION}. Upgrade the package to open it."
        )
    columns = Columns(**state["_predictor"]["columns"])
    state["_predictor"] = Predictor(**state["_predictor"] | {"columns": columns})
    state["_covariance"] = Covariance(**state["_covariance"])
    state["_sketch"] = state["_sketch"] and ModelSketch(**state["_sketch"])
    state["concordance"] = state["concordance"] and Concordance(*state["concordance"])
    return state | _convert_tests(state, HypothesisTest._make)


def _migrate_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no number, and holds instances of the classes whose fields format 2 holds.

    It tested each term with its interactions in the model, and recorded no weights but their type.
    """
    is_weighted = state["weight_type"] is not None
    new_fields = {"_interactions": {}, "_is_weighted": is_weighted, "_format_version": 2}
    return serialize_summary(state) | new_fields


def _convert_tests(state: dict[str, Any], convert_test: Any) -> dict[str, Any]:
    return {
        name: [(term, convert_test(test)) for term, test in state[name]]
        for name in ("_brant_tests", "_profile_tests")
        if isinstance(state[name], list)
    }
