"""Odds ratios between pairs of raw rows."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from ..preprocessing.unseen_levels import find_unseen_levels
from ..reporting.frame_metadata import label_coefficients
from ..results.estimates import Estimates, compute_odds_ratios
from ..results.predictor import UNIDENTIFIED_NOTE, UNSEEN_LEVEL_NOTE, apply_linear_map
from .rows import create_row_index, map_row_blocks

_NO_STD_ERR_NOTE = "no standard error: depends on a bound, or on too few clusters"
_WALD_NOTE = "Intervals and p-values of contrasts are Wald's, unlike those of the table."


def estimate_contrast(summary: Estimates, rows: Any, reference_rows: Any) -> Any:
    """Compute the frame that `Summary.estimate_contrast` documents."""
    if summary._is_firth and summary.ci == "profile":
        raise ValueError(
            "estimate_contrast gives Wald intervals, which mislead on the sparse data for which "
            "firth=True is used. To get them regardless, pass ci='wald' to summarize."
        )
    predictor = summary._predictor
    features = predictor.compute_features(rows)
    reference_features = predictor.compute_features(reference_rows)
    differences = _subtract_features(features, reference_features)
    estimates = _estimate_logits(summary, differences)
    is_unseen = np.logical_or(
        find_unseen_levels(predictor.transformers, rows, features.shape[0]),
        find_unseen_levels(predictor.transformers, reference_rows, reference_features.shape[0]),
    ).repeat(estimates[0].shape[1])
    log_odds_ratios, std_errs = (np.where(is_unseen, np.nan, part.ravel()) for part in estimates)
    wald_columns = summary._compute_wald_columns(log_odds_ratios, std_errs)
    columns = compute_odds_ratios(log_odds_ratios, wald_columns)
    columns.update(std_err=std_errs, p_value=wald_columns["p_value"])
    columns["note"] = np.select(
        [is_unseen, np.isnan(log_odds_ratios), np.isnan(std_errs)],
        [UNSEEN_LEVEL_NOTE, UNIDENTIFIED_NOTE, _NO_STD_ERR_NOTE],
        "",
    )
    classes = [label for label in predictor.classes if label != summary.reference]
    index = create_row_index(
        [rows, reference_rows],
        differences.shape[0],
        classes if predictor.family == "multinomial" else None,
    )
    frame = label_coefficients(pd.DataFrame(columns, index), summary)
    if summary.ci == "profile":
        frame.attrs["notes"][0] = _WALD_NOTE  # the first note names the method of the intervals
    return frame


def _subtract_features(features: Any, reference_features: Any) -> Any:
    """Subtract two dense or sparse matrices, either of which may be one row to broadcast."""
    row_count = features.shape[0]
    reference_count = reference_features.shape[0]
    if row_count != reference_count and 1 not in (row_count, reference_count):
        raise ValueError(
            f"rows has {row_count:,} rows and reference_rows has {reference_count:,}. They are "
            "paired by position, so they must have the same length, or one must be a single row."
        )
    if not (sparse.issparse(features) or sparse.issparse(reference_features)):
        return features - reference_features
    indices, reference_indices = np.broadcast_arrays(np.r_[:row_count], np.r_[:reference_count])
    return (
        sparse.csr_array(features)[indices.copy()]
        - sparse.csr_array(reference_features)[reference_indices.copy()]
    )


def _estimate_logits(summary: Estimates, differences: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The logit differences and their standard errors, of shape (pair_count, equation_count)."""
    predictor = summary._predictor
    # The equations of an ordinal model differ only in their thresholds, which cancel.
    equation_count = len(predictor.classes) - 1 if predictor.family == "multinomial" else 1

    def select_slopes(term_values: NDArray[Any]) -> NDArray[Any]:
        return predictor.to_coefficient_matrix(term_values)[:-1, :equation_count].copy()

    slope_covariance = summary._covariance.map(select_slopes)

    def compute_std_errs(block: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        covariance = slope_covariance.map(partial(apply_linear_map, block))
        return covariance.compute_std_errs(), covariance.find_undetermined()

    estimates = differences @ select_slopes(summary.coef)
    std_errs, is_undetermined = map_row_blocks(compute_std_errs, differences, summary)
    bounded_terms = set(summary.at_bound)
    is_at_bound = np.array([term in bounded_terms for term in summary.terms], float)
    depends_on_bound = abs(differences) @ select_slopes(is_at_bound) != 0
    is_fixed = (std_errs == 0) & (estimates != 0)
    std_errs[depends_on_bound | is_fixed] = np.nan
    estimates[is_undetermined] = np.nan
    return estimates, std_errs
