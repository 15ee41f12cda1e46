"""The state of sparse mini-batch descent: a table with one record for each column seen so far.

A record holds the fields below, then the column's coefficients, then their running averages. The
first records are the intercepts. The penalty is applied lazily: `clock` sums the learning rate over
the total weight at every step, and a record takes one proximal step for the interval since its
own `CLOCK`.
"""

import numpy as np

from ..objective.formulas import soft_threshold
from . import scalar_math as xp
from .bundles import Bundle
from .decorators import inlined
from .linalg import Array

SPARSE_DESCENT = Bundle("sparse_descent", 6)  # `sparse_descent.py` adds the last kernel

# The sums of `stochastic.column_statistics` are first, so that a step reads contiguous fields.
SUM, SQUARE_SUM, FOURTH_POWER_SUM, NONZERO_WEIGHT, LOG_SUM, LOG_SQUARE_SUM = range(6)
RIDGE, LASSO, LOWER, UPPER = range(6, 10)
SCALE, SECOND_MOMENT, STEP_SIZE, CLOCK, LAST_STEP, UPDATE_COUNT = range(10, 16)
COEF = 16
SUM_FIELDS, PENALTY_FIELDS = slice(SUM, RIDGE), slice(RIDGE, SCALE)


@inlined
def get_penalty_step(table: Array, slot: int, interval: float) -> tuple[float, float, float, float]:
    """The threshold, multiplier and bounds of record `slot`, for an `interval` of the clock."""
    step_size = table[slot, STEP_SIZE] * interval
    multiplier = 1.0 / (1.0 + step_size * table[slot, RIDGE])
    return step_size * table[slot, LASSO], multiplier, table[slot, LOWER], table[slot, UPPER]


@inlined
def apply_penalty(value: float, penalty_step: tuple[float, float, float, float]) -> float:
    """The proximal operator."""
    threshold, multiplier, lower, upper = penalty_step
    return xp.clip(soft_threshold(xp, value, threshold) * multiplier, lower, upper)


@inlined
def _approximate_log2(value: float) -> float:
    """From the bits of `value`. It is too low by at most 0.09, and finite at zero."""
    return float(np.float64(value).view(np.int64)) * 2.0**-52 - 1023.0


@SPARSE_DESCENT.add_kernel(*(f"{dtype}[::1], u4[::1], i8, b1[::1]" for dtype in ("i4", "i8")))
def assign_slots(
    indices: Array, column_slots: Array, slot_count: int, is_used: Array
) -> tuple[Array, Array]:
    """Return each entry's slot, and the new columns, which take the slots from `slot_count` on.

    `column_slots` holds one plus each column's slot, or zero, and is updated. `is_used` is set
    for each entry's slot.
    """
    entry_slots = np.empty(len(indices), np.uint32)
    new_columns, new_count = np.empty(len(indices), np.int64), 0
    for entry in range(len(indices)):
        column = np.uint64(indices[entry])
        stored = column_slots[column]
        is_new = 1 if stored == 0 else 0
        stored += is_new * (slot_count + new_count + 1)
        column_slots[column] = stored
        new_columns[new_count] = column
        new_count += is_new
        entry_slots[entry] = stored - 1
        is_used[entry_slots[entry]] = True
    return entry_slots, new_columns[:new_count]


@SPARSE_DESCENT.add_kernel("f8[:, ::1], f8[::1], u4[::1], i8[::1], f8[::1]")
def add_column_moments(
    table: Array, values: Array, entry_slots: Array, indptr: Array, weights: Array
) -> None:
    for row in range(len(weights)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            slot, value = entry_slots[entry], values[entry]
            weight = weights[row] if value != 0.0 else 0.0
            square = value * value
            logarithm = _approximate_log2(abs(value))
            table[slot, SUM] += weight * value
            table[slot, SQUARE_SUM] += weight * square
            table[slot, FOURTH_POWER_SUM] += weight * square * square
            table[slot, NONZERO_WEIGHT] += weight
            table[slot, LOG_SUM] += weight * logarithm
            table[slot, LOG_SQUARE_SUM] += weight * logarithm * logarithm


@SPARSE_DESCENT.add_kernel("f8[:, ::1], u8[::1], f8, f8, f8")
def select_irregular_slots(
    table: Array, slots: Array, min_weight: float, total_weight: float, margin: float
) -> Array:
    """A quick superset of the slots that `ColumnCorrector.find_columns` selects."""
    selected, count = np.empty_like(slots), 0
    for slot in slots:
        weight, square_sum = table[slot, NONZERO_WEIGHT], table[slot, SQUARE_SUM]
        log_ratio = _approximate_log2(table[slot, FOURTH_POWER_SUM] / square_sum)
        has_outlier = (0.5 * log_ratio - margin + 0.1) * weight > table[slot, LOG_SUM]
        has_offset = table[slot, SUM] ** 2 > 0.5 * total_weight * square_sum
        selected[count] = slot
        count += (weight >= min_weight) & (has_outlier | has_offset)
    return selected[:count]


@SPARSE_DESCENT.add_kernel("f8[:, ::1], u8[::1], i8[::1], f8[:, ::1], f8[:, ::1], UniTuple(f8, 4)")
def update_scales(
    table: Array,
    slots: Array,
    columns: Array,
    penalties: Array,
    anchor: Array,
    constants: tuple[float, float, float, float],
) -> float:
    """Set the penalty and the scale of `slots`, by the rules of `stochastic.standardization`.

    `columns` maps slots to columns. `penalties` has the `PENALTY_FIELDS`, for each column or once
    for all. `anchor` has the initial coefficients, or no rows if they were zero. Return the total
    variance of the scaled columns, which is NaN if a column's sum of squares is not finite.
    """
    total_weight, batch_size, row_curvature, anchor_multiplier = constants
    output_count, total_variance = (table.shape[1] - COEF) // 2, 0.0
    for slot in slots:
        column = columns[slot]
        for field in range(penalties.shape[1]):
            table[slot, RIDGE + field] = penalties[column if len(penalties) > 1 else 0, field]
        if table[slot, SQUARE_SUM] == 0.0:
            continue
        variance = table[slot, SQUARE_SUM] * (1.0 / total_weight)
        batch_variance = table[slot, FOURTH_POWER_SUM] / (table[slot, SQUARE_SUM] * batch_size)
        curvature = max(variance, table[slot, RIDGE] * (1.0 / (total_weight * row_curvature)))
        scale = 1.0 / np.sqrt(batch_variance if curvature < batch_variance < np.inf else curvature)
        if anchor_multiplier > 0.0 and len(anchor):
            magnitude = 0.0
            for output in range(output_count):
                magnitude = max(magnitude, abs(anchor[column, output]))
            if magnitude > 0.0:
                scale = min(scale, magnitude * anchor_multiplier)
        if 2.0 * scale < table[slot, SCALE]:
            fraction = 2.0 * scale / table[slot, SCALE]
            for index in range(2 * output_count):
                initial = anchor[column, index % output_count] if len(anchor) else 0.0
                displacement = table[slot, COEF + index] - initial
                table[slot, COEF + index] = initial + fraction * displacement
        elif scale > 4.0 * table[slot, SCALE]:  # an outlier or an offset has left the sums
            table[slot, SECOND_MOMENT] *= (table[slot, SCALE] / scale) ** 2
        table[slot, SCALE] = scale
        total_variance += variance * scale * scale
    return total_variance


@SPARSE_DESCENT.add_kernel("f8[:, ::1], u8[::1]")
def sum_penalties(table: Array, slots: Array) -> float:
    """The penalty of `slots` as of their last updates. NaN if a coefficient is not finite."""
    total = 0.0
    for slot in slots:
        for index in range(COEF, COEF + (table.shape[1] - COEF) // 2):
            magnitude = abs(table[slot, index])
            total += (0.5 * table[slot, RIDGE] * magnitude + table[slot, LASSO]) * magnitude
    return total


@SPARSE_DESCENT.add_kernel("f8[:, ::1], i8[::1], f8, b1")
def compute_coefficients(table: Array, slots: Array, clock: float, is_averaged: bool) -> Array:
    """The coefficients of `slots` with the penalty applied up to `clock`."""
    output_count = (table.shape[1] - COEF) // 2
    coef = np.empty((len(slots), output_count))
    for index, slot in enumerate(slots):
        penalty_step = get_penalty_step(table, slot, clock - table[slot, CLOCK])
        for output in range(output_count):
            value = apply_penalty(table[slot, COEF + output], penalty_step)
            # An average of sparse vectors is not sparse, so the lasso's zeros are kept.
            if is_averaged and (value != 0.0 or table[slot, LASSO] == 0.0):
                average = table[slot, COEF + output_count + output]
                value = apply_penalty(average, penalty_step)
            coef[index, output] = value
    return coef
