"""The pickled state of an estimator, and the migrations from each released format."""

from typing import Any

import numpy as np

from ..nn.history import create_records
from .mirror import DeferredArray

FORMAT_VERSION = 5
_MAX_SAVED_STREAM_EPOCHS = 20
_FORMAT_3_DESCENT_NAMES = {
    "memory": "moments",
    "n_steps": "step_count",
    "n_summed": "row_count",
    "lead": "iterate_offset",
}


def serialize_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Plain values, with no tensor and no class of this package or of skorch."""
    state = {name: value for name, value in attributes.items() if name != "_mirror"}
    if isinstance(state.get("coef_"), DeferredArray):
        state["coef_"] = state["coef_"].compute()
    if "_stream" in state:
        state["_stream"] = detach_stream(state["_stream"])
    if "history_" in state:
        history = state["history_"]
        state["history_"] = (
            create_records(*history) if isinstance(history, tuple) else list(history)
        )
        if state.get("_stream", {}).keys() & {"descent", "sparse"}:
            state["history_"] = _truncate_stream_history(
                state["history_"], bool(state.get("callbacks"))
            )
    return {**state, "_format_version": FORMAT_VERSION}


def detach_stream(stream: dict[str, Any]) -> dict[str, Any]:
    """Replace the sparse state, which `partial_fit` updates in place, by a plain copy."""
    if isinstance(stream.get("sparse", {}), dict):
        return stream
    return stream | {"sparse": stream["sparse"].to_dict()}


def _truncate_stream_history(
    history: list[dict[str, Any]], has_callbacks: bool
) -> list[dict[str, Any]]:
    """A stream is unbounded, so keep only its latest epochs, unless callbacks count them."""
    records = history if has_callbacks else history[-_MAX_SAVED_STREAM_EPOCHS:]
    return [{**record, "batches": record["batches"][-1:]} for record in records[:-1]] + records[-1:]


def restore_state(saved_state: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes, from its saved state in any format and its class's defaults."""
    state = dict(saved_state)
    version = state.pop("_format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version}, but this release of skl-torch-logreg "
            f"reads formats up to {FORMAT_VERSION}. Upgrade the package to open it."
        )
    if version == 1:
        _migrate_format_1(state)
    if version <= 3:
        _migrate_format_3(state, defaults)
    if version <= 4 and "_stream" in state:
        state["_stream"] = _migrate_format_4_stream(state["_stream"])
    return defaults | state


def _migrate_format_1(state: dict[str, Any]) -> None:
    """Format 1 has no optimality gaps, no path on all the rows, and a flat dict for a stream."""
    if "n_iter_" in state:
        state["optimality_gap_"] = np.nan
    if "scores_" in state:
        state["optimality_gaps_"] = np.full(state["scores_"].shape, np.nan)
        mean_path = state["coefs_paths_"].mean(0)
        state["coef_path_"] = mean_path[..., : state["n_features_in_"]]
        state["intercept_path_"] = mean_path[..., state["n_features_in_"] :].sum(-1)
    if "sums" in state.get("_stream", {}):
        descent = dict(state["_stream"])
        row_count = descent["n_summed"] = descent.pop("n_rows")
        state["_stream"] = {"n_rows": row_count, "descent": descent}


def _migrate_format_3(state: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Format 3 has no `alpha` and no `solver_`.

    Its `LogisticRegressionCV` has the parameters of scikit-learn 1.6 to 1.9.
    """
    if "use_legacy_attributes" in defaults:
        state.pop("multi_class", None)
        state["use_legacy_attributes"] = bool(state.get("use_legacy_attributes", True))
        if isinstance(state["l1_ratios"], str):
            state["l1_ratios"] = defaults["l1_ratios"]
    if "n_iter_" in state:
        state["solver_"] = state["solver"]
    if descent := state.get("_stream", {}).get("descent"):
        renamed = {_FORMAT_3_DESCENT_NAMES.get(name, name): v for name, v in descent.items()}
        state["_stream"] = state["_stream"] | {"descent": renamed}
    if "Cs_" in state:
        state["alphas_"] = 1 / state["Cs_"]
        state["alpha_"] = 1 / state["C_"]


def _migrate_format_4_stream(stream: dict[str, Any]) -> dict[str, Any]:
    """Format 4 has no sums of logarithms, and its sparse table has no sum of the values."""
    stream = dict(stream)
    if descent := stream.get("descent"):
        stream["descent"] = descent | {"sums": np.pad(descent["sums"], ((0, 3), (0, 0)))}
    if sparse := stream.get("sparse"):
        penalties, sums, other_fields = np.split(sparse["table"], [4, 6], axis=1)
        table = np.hstack((np.pad(sums, ((0, 0), (1, 3))), penalties, other_fields))
        stream["sparse"] = sparse | {"table": table}
    return stream
