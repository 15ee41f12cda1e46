"""Selecting the (row, class) pairs that have curvature, and Hessian products over those."""

import numpy as np

from .bundles import Bundle
from .linalg import Array

PRUNING = Bundle("pruning", 2, (("f8",), ("f4",)))  # by the dtype of X
_SELECTION = "{0}[:, ::1], f8, i8, i8[::1], i4[::1], {0}[::1]"
_PRODUCT = "{{0}}[:, ::1], i8, i8, i8[::1], i4[::1], {0}[::1], {0}[:, ::1], {0}[:, ::1]"
_MAX_DIFFUSED_PROBABILITY = 0.05  # larger probabilities are kept exactly, whatever the row's weight


@PRUNING.add_kernel(_SELECTION.format("f8"), _SELECTION.format("f4"))
def select_pairs(
    weighted: Array,
    threshold: float,
    max_pair_count: int,
    indptr: Array,
    classes: Array,
    weights: Array,
) -> int:
    """Sparsify `weighted` by error diffusion per class, emitting a pair at each `threshold`.

    This preserves each class's total, which its intercept needs. A row's weights are scaled so that
    the product of two of them is the curvature between those two classes.
    """
    carry, pair_count = np.full(weighted.shape[1], threshold / 2), 0
    for i in range(len(weighted)):
        row, first_pair = weighted[i], pair_count
        row_total = row.sum()
        row_threshold = min(threshold, _MAX_DIFFUSED_PROBABILITY * row_total)
        for k in range(len(row)):
            weight = row[k]
            if weight <= row_threshold:
                carry[k] += weight
                if carry[k] < threshold or row_threshold == 0:
                    continue
                weight = row_threshold
                carry[k] -= row_threshold
            classes[pair_count], weights[pair_count] = k, weight / np.sqrt(row_total)
            pair_count += 1
        # A row with a single class has no curvature.
        pair_count = pair_count if pair_count > first_pair + 1 else first_pair
        indptr[i + 1] = pair_count
        if pair_count > max_pair_count:
            break
    return pair_count


@PRUNING.add_kernel(_PRODUCT.format("f8"), _PRODUCT.format("f4"))
def multiply_pairs(
    X: Array,
    row_start: int,
    row_stop: int,
    indptr: Array,
    classes: Array,
    weights: Array,
    class_coef: Array,
    out: Array,
) -> None:
    feature_count, logit_changes = X.shape[1], np.empty(len(class_coef), class_coef.dtype)
    for i in range(row_start, row_stop):
        x = X[i]
        row_classes = classes[indptr[i] : indptr[i + 1]]
        row_weights = weights[indptr[i] : indptr[i + 1]]
        for pair in range(len(row_classes)):
            class_row = class_coef[row_classes[pair]]
            logit_change = class_row[feature_count]
            for j in range(feature_count):
                logit_change += x[j] * class_row[j]
            logit_changes[pair] = logit_change
        for pair in range(len(row_classes)):
            # Subtract first, to avoid cancellation when a probability is near 1.
            residual_change = logit_changes[0] - logit_changes[0]
            for other_pair in range(len(row_classes)):
                residual_change += row_weights[other_pair] * (
                    logit_changes[pair] - logit_changes[other_pair]
                )
            residual_change *= row_weights[pair]
            class_row = out[row_classes[pair]]
            class_row[feature_count] += residual_change
            for j in range(feature_count):
                class_row[j] += residual_change * x[j]
