"""The rows of a rendered table, which include the reference level of each category."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..results.estimates import Estimates


class Row(NamedTuple):
    term: Any
    group: str | None
    term_index: int | None  # the index in the summary; None for a reference level


def iterate_rows_with_references(summary: Estimates) -> Iterator[Row]:
    """The summary's rows, with each category's reference level before its other levels."""
    listed_references = set()
    for term_index, (term, group) in enumerate(
        zip(summary.terms, summary.term_groups, strict=True)
    ):
        if group in summary.reference_levels:
            level = summary.reference_levels[group]
            reference = (term[0], level) if isinstance(term, tuple) else level
            if reference not in listed_references:
                listed_references.add(reference)
                yield Row(reference, group, None)
        yield Row(term, group, term_index)
