"""Intervals for the probabilities of raw rows."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit

from ..preprocessing.unseen_levels import find_unseen_levels
from ..reporting.frame_metadata import label_probabilities
from ..results.estimates import Estimates
from ..results.predictor import UNIDENTIFIED_NOTE, UNSEEN_LEVEL_NOTE, apply_affine_map
from .rows import create_row_index, map_row_blocks


def predict_interval(summary: Estimates, X: Any) -> Any:
    """Compute the frame that `Summary.predict_interval` documents."""
    predictor = summary._predictor
    predictor.require_probabilities("predict_interval")
    intervals, is_undetermined = _compute_intervals(summary, predictor.compute_features(X))
    is_unseen = find_unseen_levels(predictor.transformers, X, len(intervals))
    is_undetermined &= bool(summary.unidentified)  # a separated probability converges to 0 or 1
    intervals[is_undetermined | is_unseen[:, None]] = np.nan
    classes = None if predictor.family == "binary" else predictor.classes
    index = create_row_index([X], len(intervals), classes)
    frame = pd.DataFrame(intervals.reshape(-1, 3), index, ["probability", "ci_low", "ci_high"])
    frame = label_probabilities(frame, summary)
    for mask, reason in (is_unseen, UNSEEN_LEVEL_NOTE), (is_undetermined, UNIDENTIFIED_NOTE):
        if mask.any():
            frame.attrs["notes"].append(f"A probability is NaN if it {reason}.")
    return frame


def _compute_intervals(summary: Estimates, features: Any) -> list[NDArray[Any]]:
    """Each probability and its interval's limits, with shape (row_count, class_count, 3).

    Also return a mask of the probabilities that the training rows do not determine. The delta
    method applies to the log-odds, so that the limits stay in [0, 1].
    """
    predictor = summary._predictor
    coefficient_covariance = summary._covariance.map(predictor.to_coefficient_matrix)

    def compute_block(block: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        log_odds = apply_affine_map(block, predictor.to_coefficient_matrix(summary.coef))
        probabilities, derivatives = predictor.compute_probabilities(log_odds)
        covariance = coefficient_covariance.map(lambda part: apply_affine_map(block, part))
        if predictor.family != "binary":  # convert to the log-odds of each class against the rest
            clipped = probabilities.clip(1e-300)
            complements = (probabilities @ (1 - np.eye(probabilities.shape[1]))).clip(1e-300)
            log_odds = np.log(clipped / complements)
            covariance = covariance.apply_contrasts(
                derivatives / (clipped * complements)[..., None]
            )
        half_width = (
            covariance.compute_critical_value(summary.alpha) * covariance.compute_std_errs()
        )
        intervals = probabilities, expit(log_odds - half_width), expit(log_odds + half_width)
        return np.stack(intervals, 2), covariance.find_undetermined()

    return map_row_blocks(compute_block, features, summary)
