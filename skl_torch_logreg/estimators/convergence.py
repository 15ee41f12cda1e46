"""Warnings for fits that do not converge to a finite optimum."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from ..exceptions import SeparationWarning
from ..objective.result import SolverResult, Status
from ..problem.columns import Columns

_MAX_LISTED_NAMES = 10
_COLLECTED_WARNINGS: ContextVar[Any] = ContextVar("collected_warnings", default=None)


def warn_unless_converged(result: SolverResult, columns: Columns, max_iter: int) -> None:
    status = result.status
    if status is Status.CONVERGED:
        return
    category = ConvergenceWarning
    if status is Status.SEPARATED:
        message = _format_separation_message(list(result.separating_columns), columns)
        category = SeparationWarning
    elif status is Status.ROUNDED:
        message = (
            "The optimum cannot be held in float32, because columns of X are nearly collinear or "
            "have large offsets, and rounding has reduced accuracy. Pass X as float64."
        )
    elif status is Status.STALLED:
        message = (
            "The fit failed to converge: rounding errors stopped it before the optimum. X has "
            "nearly collinear or extreme columns. Remove those, or use a larger alpha."
        )
    else:
        message = (
            f"The fit failed to converge in max_iter={max_iter} iterations, so the model "
            "is not the optimum. Increase max_iter."
        )
    emit_warning(message, category)


def emit_warning(message: str, category: type[Warning]) -> None:
    if (collected := _COLLECTED_WARNINGS.get()) is None:
        warnings.warn(message, category, stacklevel=3)
    else:
        collected[category, message] = None


@contextmanager
def collect_warnings() -> Iterator[dict[tuple[type[Warning], str], None]]:
    """Unlike `warnings.catch_warnings`, this does not affect other threads."""
    collected: dict[tuple[type[Warning], str], None] = {}
    token = _COLLECTED_WARNINGS.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED_WARNINGS.reset(token)


class WarningGroups:
    """Emits each warning of many fits once, with the names of the fits that gave it."""

    def __init__(self) -> None:
        self._indices: dict[tuple[type[Warning], str], list[int]] = defaultdict(list)

    @contextmanager
    def collect(self, index: int) -> Iterator[None]:
        with collect_warnings() as collected:
            yield
        for key in collected:
            self._indices[key].append(index)

    def emit(self, fit_kind: str, names: Any) -> None:
        for (category, message), indices in self._indices.items():
            listed_names = format_list([str(names[index]) for index in sorted(indices)])
            emit_warning(f"In {fit_kind} {listed_names}: {message}", category)


def format_list(names: list[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` names, and count the rest."""
    listed, omitted_count = ", ".join(names[:_MAX_LISTED_NAMES]), len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def _format_separation_message(indices: list[int], columns: Columns) -> str:
    names = list(map(columns.get_label, indices))
    message = (
        f"Separation: some rows are predicted perfectly by {format_list(names)}, so no finite "
        "estimate exists and the magnitude of these coefficients is arbitrary. Use a penalty "
        "(alpha > 0), use firth=True for a binary model, or remove or merge these features."
    )
    if indices and columns.known_names is None:
        message += (
            f" {names[0]} is the column of X at index {indices[0]}. In a Pipeline, its name is "
            f"pipeline[:-1].get_feature_names_out()[{indices[0]}]."
        )
    return message
