"""Labelling a summary's DataFrames with the outcome, the kind of interval and the notes.

The labels are metadata. Text columns would give each row of a numeric frame the dtype object.
"""

from typing import Any

from ..results.estimates import Estimates


def attach_metadata(frame: Any, summary: Estimates) -> Any:
    """Set `frame.attrs`, and return `frame`."""
    frame.attrs = {
        "title": summary.title,
        "modelled_class": summary.modelled_class,
        "reference": summary.reference,
        "interval_kind": summary.interval_kind,
        "notes": list(summary.notes),
    }
    return frame


def label_coefficients(frame: Any, summary: Estimates) -> Any:
    """Label a frame of log-odds with the classes that they compare."""
    if summary.reference is None:
        return _label_estimates(frame, summary, "higher vs lower")
    return _label_estimates(frame, summary, f"{_get_class_label(summary)} vs {summary.reference}")


def label_probabilities(frame: Any, summary: Estimates) -> Any:
    """Label a frame of probabilities, or of effects on them, with their class."""
    return _label_estimates(frame, summary, f"P(y = {_get_class_label(summary)})")


def _get_class_label(summary: Estimates) -> Any:
    """Without a single modelled class, the label refers to the index level named "class"."""
    return "class" if summary.modelled_class is None else summary.modelled_class


def _label_estimates(frame: Any, summary: Estimates, outcome: str) -> Any:
    """pandas prints `columns.name` above the index, so a long one displaces columns."""
    interval = "posterior" if summary.interval_kind == "posterior" else "CI"
    frame.columns.name = f"{outcome}, {100 * (1 - summary.alpha):g}% {interval}"
    return attach_metadata(frame, summary)
