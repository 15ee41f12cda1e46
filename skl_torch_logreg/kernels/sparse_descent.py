"""Proximal mini-batch descent on CSR rows, at a cost proportional to their nonzeros."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..objective.formulas import compute_binary_loss, compute_softmax_loss
from ..objective.tuning import TUNING
from . import scalar_math as xp
from .column_table import (
    CLOCK,
    COEF,
    LAST_STEP,
    SCALE,
    SECOND_MOMENT,
    SPARSE_DESCENT,
    STEP_SIZE,
    UPDATE_COUNT,
    apply_penalty,
    get_penalty_step,
)
from .decorators import inlined, leaf
from .linalg import Array

_SECOND_MOMENT_RATE = 0.001  # Adam's 1 - beta2


class SparseRows(NamedTuple):
    values: Array
    entry_slots: Array  # in place of the column indices
    indptr: Array
    labels: Array
    weights: Array
    off_label_mass: Array  # as in `objective.losses.Loss`, or without rows


class StepOptions(NamedTuple):
    batch_size: int
    intercept_slot_count: int  # more than one only in an ordinal model
    gradient_scale: float  # converts a sum over a mini-batch to a mean per unit of weight
    total_weight: float
    damping: float  # added to the second moment; 0 selects plain gradient descent
    step_count: int  # before this call
    max_update_count: float  # limits the length of the running average; 0 disables it


class _Step(NamedTuple):
    options: StepOptions
    number: int  # from one
    lr: float
    moment_scale: float  # converts `SECOND_MOMENT` to an unbiased mean square
    previous_clock: float
    clock: float  # after the step


def request_kernels() -> None:
    """No other code takes these steps, so they are compiled at once, or else interpreted."""
    SPARSE_DESCENT.request(math.inf)


@inlined
def _compute_binary_residual(logit: float, is_positive: bool) -> tuple[float, float]:
    sign = -1.0 if is_positive else 1.0
    loss, error_probability = compute_binary_loss(xp, sign * logit)
    return loss, sign * error_probability


@leaf
def _compute_softmax_residual(logits: Array, label: int, residual: Array) -> float:
    max_logit, other_odds = logits[0], 0.0
    for output in range(len(logits)):
        max_logit = max(max_logit, logits[output])
    for output in range(len(logits)):
        residual[output] = xp.exp(logits[output] - max_logit)
        other_odds += 0.0 if output == label else residual[output]
    loss, denominator = compute_softmax_loss(xp, logits[label] - max_logit, other_odds)
    residual[label] = -other_odds
    for output in range(len(logits)):
        residual[output] /= denominator
    return loss


@leaf
def _compute_ordinal_residuals(
    table: Array, threshold_count: int, logit: float, label: int
) -> tuple[float, float, float]:
    """The loss of `OrdinalLoss`, and its derivatives at the thresholds below and above `label`."""
    loss, lower_residual, upper_residual = 0.0, 0.0, 0.0
    if label > 0:
        loss, lower_residual = _compute_binary_residual(logit + table[label - 1, COEF], True)
    if label < threshold_count:
        upper_loss, upper_residual = _compute_binary_residual(logit + table[label, COEF], False)
        loss += upper_loss
    if 0 < label < threshold_count:
        width_factor = -np.expm1(table[label, COEF] - table[label - 1, COEF])
        loss -= np.log(width_factor)
        lower_residual -= 1.0 / width_factor - 1.0
        upper_residual += 1.0 / width_factor - 1.0
    return loss, lower_residual, upper_residual


@inlined
def _accumulate_gradient(
    table: Array, rows: SparseRows, row: int, step: _Step, buffers: Any, output_count: int
) -> float:
    """Add the gradient of `row` to the mini-batch's, and return its weighted loss."""
    logits, residual, gradient, positions, _ = buffers
    intercept_slot_count = step.options.intercept_slot_count
    entries = range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1]))
    label, weight = rows.labels[row], rows.weights[row]
    for output in range(output_count):
        logits[output] = table[0, COEF + output] if intercept_slot_count == 1 else 0.0
    first_logit = 0.0  # a scalar stays in a register
    for entry in entries:
        position, value = positions[rows.entry_slots[entry]], rows.values[entry]
        if output_count == 1:
            first_logit += value * gradient[position, 1]
            continue
        for output in range(output_count):
            logits[output] += value * gradient[position, np.uint64(output_count + output)]
    logits[0] += first_logit
    if intercept_slot_count > 1:
        loss, lower, upper = _compute_ordinal_residuals(
            table, intercept_slot_count, logits[0], label
        )
        gradient[max(label - 1, 0), 0] += weight * lower
        gradient[min(label, intercept_slot_count - 1), 0] += weight * upper
        residual[0] = lower + upper
    elif output_count == 1:
        loss, residual[0] = _compute_binary_residual(logits[0], label == 1)
    else:
        loss = _compute_softmax_residual(logits, label, residual)
    for output in range(output_count):
        if len(rows.off_label_mass):
            residual[output] -= rows.off_label_mass[row, output]
            loss -= rows.off_label_mass[row, output] * logits[output]
        residual[output] *= weight
        if intercept_slot_count == 1:
            gradient[0, output] += residual[output]
    for entry in entries:
        position, value = positions[rows.entry_slots[entry]], rows.values[entry]
        for output in range(output_count):
            gradient[position, output] += value * residual[output]
    return weight * loss


@inlined
def _update_record(
    table: Array, slot: int, gradient: Array, position: int, step: _Step, output_count: int
) -> None:
    """Take one proximal step, update the average, and reset `gradient[position]`.

    The adaptive step is Adam's without a first moment, which would move absent columns. The
    outputs share one second moment, which is stored per row so that `batch_size` may change.
    """
    options, step_number, lr, moment_scale, _, clock = step
    step_size = table[slot, SCALE] * table[slot, SCALE]
    if options.damping > 0.0:
        square_sum = 0.0
        for output in range(output_count):
            square_sum += gradient[position, output] * gradient[position, output]
        moment = table[slot, SECOND_MOMENT]
        moment /= 1.0 + _SECOND_MOMENT_RATE * (step_number - table[slot, LAST_STEP])
        moment += square_sum * options.gradient_scale**2 * options.batch_size
        table[slot, SECOND_MOMENT] = moment
        step_size /= np.sqrt(moment * moment_scale * step_size + options.damping)
    table[slot, STEP_SIZE] = step_size
    table[slot, LAST_STEP] = step_number
    penalty_step = get_penalty_step(table, slot, lr / options.total_weight)
    multiplier = lr * step_size * options.gradient_scale
    table[slot, CLOCK] = clock
    for output in range(output_count):
        value = gradient[position, np.uint64(output_count + output)]
        value -= multiplier * gradient[position, output]
        table[slot, np.uint64(COEF + output)] = apply_penalty(value, penalty_step)
        gradient[position, output] = 0.0
    if options.max_update_count > 0.0:
        max_count = options.max_update_count + (step_number - options.step_count - 1)
        count = table[slot, UPDATE_COUNT] = min(table[slot, UPDATE_COUNT] + 1.0, max_count)
        rate = (1.0 + TUNING.averaging_exponent) / (count + TUNING.averaging_exponent)
        for output in range(output_count):
            index = np.uint64(COEF + output_count + output)
            table[slot, index] += rate * (table[slot, COEF + output] - table[slot, index])


@inlined
def _run_minibatch(
    table: Array, rows: SparseRows, indices: Array, step: _Step, buffers: Any, output_count: int
) -> float:
    """`positions` maps each slot in `active_slots` to its row of `gradient`, and is 0 elsewhere."""
    _, _, gradient, positions, active_slots = buffers
    intercept_count = step.options.intercept_slot_count
    active_count, loss = max(intercept_count, 1), 0.0
    for row in indices:
        for entry in range(np.uint64(rows.indptr[row]), np.uint64(rows.indptr[row + 1])):
            slot = rows.entry_slots[entry]
            is_new = 1 if positions[slot] == 0 else 0
            positions[slot] += is_new * active_count
            active_slots[np.uint64(active_count)] = slot
            active_count += is_new
    for position in range(np.uint64(0 if intercept_count else 1), np.uint64(active_count)):
        slot = active_slots[position]
        penalty_step = get_penalty_step(table, slot, step.previous_clock - table[slot, CLOCK])
        for output in range(output_count):
            value = apply_penalty(table[slot, np.uint64(COEF + output)], penalty_step)
            gradient[position, np.uint64(output_count + output)] = value
    for row in indices:
        loss += _accumulate_gradient(table, rows, row, step, buffers, output_count)
    if intercept_count > 1:  # the derivative at a narrow level's thresholds is unbounded
        limit = 1.0 / step.options.gradient_scale
        for position in range(intercept_count):
            gradient[position, 0] = xp.clip(gradient[position, 0], -limit, limit)
    for position in range(np.uint64(0 if intercept_count else 1), np.uint64(active_count)):
        slot = active_slots[position]
        _update_record(table, slot, gradient, position, step, output_count)
        positions[slot] = 0
    for threshold in range(1, intercept_count):
        for index in range(COEF, COEF + 2):
            limit = table[threshold - 1, index] - TUNING.min_level_width
            table[threshold, index] = min(table[threshold, index], limit)
    return loss


@SPARSE_DESCENT.add_kernel(
    "f8[:, ::1], NamedTuple((f8[::1], u4[::1], i8[::1], i8[::1], f8[::1], f8[:, ::1]), SparseRows),"
    "i8[::1], f8[::1], NamedTuple((i8, i8, f8, f8, f8, i8, f8), StepOptions), f8,"
    "Tuple((f8[:, ::1], u4[::1], u4[::1]))"
)
def run_minibatches(
    table: Array,
    rows: SparseRows,
    order: Array,
    learning_rates: Array,
    options: StepOptions,
    clock: float,
    workspace: tuple[Array, Array, Array],
) -> tuple[Array, float]:
    """Take a step for each learning rate. Return the losses before the steps, and the clock.

    The first array of `workspace` has a row for each column of a mini-batch: its gradient, then a
    copy of its coefficients, for locality. The gradient and `positions` are zero between steps.
    """
    gradient, positions, active_slots = workspace
    output_count, size = gradient.shape[1] // 2, options.batch_size
    buffers = np.empty(output_count), np.empty(output_count), gradient, positions, active_slots
    losses = np.empty(len(learning_rates))
    for slot in range(options.intercept_slot_count):
        active_slots[slot] = slot
    for index, lr in enumerate(learning_rates):
        number = options.step_count + index + 1
        debiased_rate = _SECOND_MOMENT_RATE / -np.expm1(-_SECOND_MOMENT_RATE * number)
        moment_scale = debiased_rate / (size * output_count)
        step = _Step(options, number, lr, moment_scale, clock, clock + lr / options.total_weight)
        indices = order[index * size : (index + 1) * size]
        if output_count == 1:  # the constant removes the loops over the outputs
            losses[index] = _run_minibatch(table, rows, indices, step, buffers, 1)
        else:
            losses[index] = _run_minibatch(table, rows, indices, step, buffers, output_count)
        clock = step.clock
    return losses, clock
