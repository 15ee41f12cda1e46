"""R's `cut`, which converts a numeric column to a category of intervals."""

from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import stateful_transform

from .columns import convert_to_numeric, validate_rows

_MAX_LABEL_DIGITS = 12


@stateful_transform
def cut_intervals(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    _state: Any = None,
) -> Any:
    column = convert_to_numeric(pd.Series(x, name=getattr(x, "name", "x")))
    if not _state:
        _state["breaks"] = _fit_breaks(column, np.hstack([breaks]).ravel().astype(float))
    is_count = np.size(breaks) == 1
    breaks = _state["breaks"]
    codes = np.searchsorted(breaks, column, "left" if right else "right") - 1
    if is_count:  # the outer breaks are only the range of the training rows
        codes = codes.clip(0, len(breaks) - 2)
    if include_lowest:
        codes[column == breaks[0 if right else -1]] = 0 if right else len(breaks) - 2
    is_outside = (codes < 0) | (codes > len(breaks) - 2)
    hint = f"The breaks are {breaks}. Add -Inf or Inf to them, or pass include.lowest=TRUE."
    validate_rows(column, is_outside, "a value outside the breaks", hint)
    if labels is False:
        return codes + 1
    if labels is None:
        labels = _format_intervals(breaks, include_lowest, right, dig_lab)
    if np.size(labels) != len(breaks) - 1:
        raise ValueError(f"labels needs one entry for each of the {len(breaks) - 1} intervals.")
    label_codes, levels = pd.factorize(np.array(labels, str, ndmin=1))
    return pd.Series(pd.Categorical.from_codes(label_codes[codes], levels))


def _fit_breaks(column: Any, breaks: Any) -> list[float]:
    """A single number is a count of equal intervals, whose range R widens by 0.1% on each side."""
    if len(breaks) == 1 and breaks[0] >= 2:
        breaks = np.linspace(column.min(), column.max(), int(breaks[0]) + 1)
        breaks[[0, -1]] += np.ptp(breaks) / np.array([-1000, 1000])
    if len(breaks) < 2 or not (np.diff(np.sort(breaks)) > 0).all():
        raise ValueError(
            f"breaks must be distinct values, or a count of at least 2. Got {breaks.tolist()}."
        )
    return sorted(breaks.tolist())


def _format_intervals(
    breaks: list[float], include_lowest: bool, right: bool, min_digits: int
) -> list[str]:
    """Use the fewest significant digits that distinguish the breaks."""
    for digits in range(min_digits, max(min_digits, _MAX_LABEL_DIGITS) + 1):
        texts = [f"{value + 0:.{digits}g}".replace("inf", "Inf") for value in breaks]
        if len(set(texts)) == len(texts):
            break
    else:
        return [f"Range_{index}" for index in range(1, len(breaks))]
    if (texts[0], texts[-1]) == ("-Inf", "Inf"):
        texts[-1] = " Inf"  # R pads it to the width of -Inf
    template = "({},{}]" if right else "[{},{})"
    labels = list(map(template.format, texts, texts[1:]))
    if include_lowest:
        index = 0 if right else -1
        labels[index] = f"[{labels[index][1:-1]}]"
    return labels
