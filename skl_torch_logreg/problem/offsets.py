"""Columns named `offset(...)`, whose coefficients are fixed at 1."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .columns import OFFSET_PREFIX, Columns
from .frames import select_levels
from .spec import ModelSpecification


def find_offset_names(columns: Columns) -> list[str]:
    names = () if columns.known_names is None else columns.known_names
    return [name for name in names if name.startswith(OFFSET_PREFIX)]


def add_offsets(
    spec: ModelSpecification, columns: Columns, is_multinomial: bool
) -> ModelSpecification:
    """Override the bounds and the penalty factor of each offset."""
    if not (offsets := find_offset_names(columns)):
        return spec
    if is_multinomial or spec.firth:
        model = "A multinomial model" if is_multinomial else "firth=True"
        raise ValueError(f"{model} does not support an offset, but X has {offsets}.")
    is_offset = np.isin(columns.keys, offsets)
    lower, upper = (np.where(is_offset, 1.0, side) for side in spec.bounds or (-np.inf, np.inf))
    penalty_factor = 1.0 if spec.penalty_factor is None else spec.penalty_factor
    penalty_factor = np.where(is_offset, 0.0, penalty_factor)
    return replace(spec, bounds=(lower, upper), penalty_factor=penalty_factor)


def validate_offset_sign(columns: Columns, y: Any, classes: NDArray[Any]) -> None:
    """`coef_` models the second of two sorted `classes`, but R models the second level of y."""
    labels = classes.tolist()
    is_reversed = len(labels) == 2 and select_levels(y, labels) == labels[::-1]
    if is_reversed and (offsets := find_offset_names(columns)):
        raise ValueError(
            f"The sign of {offsets} is ambiguous: coef_ is the log-odds of {labels[1]!r}, but the "
            f"categorical y has that as its first level. Pass y == {labels[0]!r} as the target."
        )
