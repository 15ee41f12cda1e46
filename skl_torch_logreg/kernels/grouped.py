"""Fused passes over grouped rows. `grouped` has the torch operations that they replace."""

import math

import numpy as np

from . import scalar_math as xp
from .bundles import Bundle
from .decorators import leaf
from .gram import CHUNK_ROWS
from .linalg import TILE, Array, add_panel, add_scaled, copy, fill

GROUPED = Bundle("grouped", 2)


@GROUPED.add_kernel("i8[:, ::1], f8[::1], f8[::1], f8[::1], f8[:, ::1], f8[:, ::1]")
def evaluate_levels(
    indices: Array, fixed_logits: Array, weights: Array, effects: Array, per_row: Array, sums: Array
) -> None:
    """The outputs are those of `Levels.evaluate`. `sums` must be zero."""
    logits, probabilities, curvatures = per_row[0], per_row[1], per_row[2]
    copy(fixed_logits, logits)
    for column in range(len(indices)):
        for i in range(len(logits)):
            logits[i] += effects[np.uint64(indices[column, i])]
    for i in range(len(logits)):
        probability = xp.sigmoid(logits[i])
        probabilities[i] = probability
        curvatures[i] = weights[i] * probability * (1.0 - probability)
    for column in range(len(indices)):
        for i in range(len(logits)):
            level = np.uint64(indices[column, i])
            sums[0, level] += weights[i] * probabilities[i]
            sums[1, level] += curvatures[i]


@GROUPED.add_kernel("f8[:, :, ::1], f8[:, ::1], f8[::1], f8[::1], f8[:, ::1]")
def evaluate_strata(
    columns: Array, logits: Array, params: Array, gradient: Array, hessian: Array
) -> float:
    """The loss of a `StratumBlock` with one case, whose offsets are in `logits`.

    It overwrites those, and adds to `gradient` and to `hessian`, which has whole tiles.
    """
    feature_count, size, stratum_count = columns.shape
    chunk = np.zeros((len(hessian), CHUNK_ROWS + 8))
    means = np.empty((feature_count, CHUNK_ROWS))
    scratch = np.empty((2, CHUNK_ROWS))
    loss = 0.0
    for start in range(0, stratum_count, CHUNK_ROWS):
        count = min(CHUNK_ROWS, stratum_count - start)
        for j in range(feature_count):
            for i in range(size):
                add_scaled(logits[i][start : start + count], params[j], columns[j][i][start:])
        loss += _apply_softmax(logits, start, scratch[0][:count], scratch[1][:count])
        for j in range(feature_count):
            mean = means[j]
            fill(mean, 0.0)
            for i in range(size):
                values, probabilities = columns[j][i][start:], logits[i][start:]
                for s in range(count):
                    mean[s] += probabilities[s] * values[s]
            gradient[j] += mean.sum()
        for i in range(size):
            roots = logits[i][start:]
            for s in range(count):
                roots[s] = math.sqrt(roots[s])
            for j in range(feature_count):
                values, mean, target = columns[j][i][start:], means[j], chunk[j]
                for s in range(count):
                    target[s] = roots[s] * (values[s] - mean[s])
            for first in range(0, len(hessian), TILE):
                add_panel(chunk, first, count, 1.0, hessian)
    for j in range(feature_count):
        for k in range(j):
            hessian[k, j] = hessian[j, k]
    return loss


@leaf
def _apply_softmax(logits: Array, start: int, maxima: Array, totals: Array) -> float:
    """Over the first axis, for the strata from `start`. Returns the loss of their first rows."""
    count = len(maxima)
    first_logits = logits[0][start : start + count]
    copy(first_logits, maxima)
    for i in range(1, len(logits)):
        row = logits[i][start:]
        for s in range(count):
            maxima[s] = xp.where(row[s] > maxima[s], row[s], maxima[s])
    loss = 0.0
    for s in range(count):
        loss += maxima[s] - first_logits[s]
    fill(totals, 0.0)
    for i in range(len(logits)):
        row = logits[i][start:]
        for s in range(count):
            row[s] = xp.exp(row[s] - maxima[s])
            totals[s] += row[s]
    for s in range(count):
        loss += xp.log1p(totals[s] - 1.0)
        totals[s] = 1.0 / totals[s]
    for i in range(len(logits)):
        row = logits[i][start:]
        for s in range(count):
            row[s] *= totals[s]
    return loss
