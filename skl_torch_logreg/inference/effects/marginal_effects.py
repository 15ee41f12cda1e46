"""Average marginal effects: the change in the mean probability with each column of X."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...problem.targets import read_weights, require_positive_weight
from ..preprocessing.unseen_levels import find_unseen_levels
from ..reporting.frame_metadata import label_probabilities
from ..results.estimates import Estimates
from ..results.predictor import (
    UNIDENTIFIED_NOTE,
    UNSEEN_LEVEL_NOTE,
    apply_affine_map,
    apply_linear_map,
)
from .counterfactuals import DependentFeatures, create_counterfactuals
from .derivatives import RELATIVE_STEP, differentiate_features

_MAX_UNENCODED_LEVELS = 100


class _MeanPrediction(NamedTuple):
    """The weighted mean of the rows' probabilities, or its change with one column."""

    probabilities: NDArray[Any]  # (class_count,)
    # With respect to the coefficient matrix: (feature_count + 1, class_count, logit_count).
    gradients: NDArray[Any]
    features: NDArray[Any]  # the weighted mean of each feature that depends on the column


class _Effect(NamedTuple):
    column: str
    contrast: str
    estimates: NDArray[Any]
    std_errs: NDArray[Any]
    note: str


def compute_marginal_effects(
    summary: Estimates, X: Any, columns: Any, sample_weight: Any, scale: str = "difference"
) -> Any:
    if scale not in ("difference", "ratio"):
        raise ValueError(f"scale must be 'difference' or 'ratio'. Got {scale!r}.")
    predictor = summary._predictor
    predictor.require_probabilities("marginal_effects")
    column_names = predictor.used_inputs if columns is None else np.atleast_1d(columns).tolist()
    if not predictor.used_inputs:
        raise ValueError("Marginal effects need a model whose X has columns.")
    if not column_names or any(name not in predictor.used_inputs for name in column_names):
        raise ValueError(
            f"Marginal effects need some of the columns that the model uses, which are "
            f"{predictor.used_inputs[:20]}. Got {column_names}."
        )
    if sample_weight is None and summary._is_weighted:
        raise ValueError(
            "The model was fitted with weights, so marginal_effects needs the sample_weight of "
            "the rows of X. For an unweighted average, pass sample_weight=1."
        )
    effect_estimator = _EffectEstimator(summary, X, sample_weight, scale == "ratio")
    effects = [effect for name in column_names for effect in effect_estimator.compute_effects(name)]
    names, contrasts, estimates, std_errs, notes = map(list, zip(*effects, strict=True))
    if predictor.family == "binary":
        index = pd.Index(names, name="column")
    else:
        index = pd.MultiIndex.from_product([predictor.classes, names], names=["class", "column"])
    class_count = len(estimates[0])
    values = np.ravel(estimates, "F")
    wald_columns = summary._compute_wald_columns(values, np.ravel(std_errs, "F"))
    frame = pd.DataFrame(
        {"contrast": contrasts * class_count, "effect": values, **wald_columns}, index
    )
    if scale == "ratio":
        with np.errstate(over="ignore"):
            frame[["effect", "ci_low", "ci_high"]] = np.exp(frame[["effect", "ci_low", "ci_high"]])
        frame = frame.rename(columns={"effect": "risk_ratio", "std_err": "log_std_err"})
    frame["note"] = notes * class_count
    return label_probabilities(frame, summary)


class _EffectEstimator:
    """If `is_ratio`, the effects are on the logarithm of the mean probability."""

    def __init__(self, summary: Estimates, X: Any, sample_weight: Any, is_ratio: bool) -> None:
        self._is_ratio = is_ratio
        self._slope_label = "ratio per unit" if is_ratio else "slope"
        predictor = summary._predictor
        self._predictor = predictor
        self._counterfactuals = create_counterfactuals(predictor, X)
        self._coefficient_matrix = predictor.to_coefficient_matrix(summary.coef)
        self._coefficient_covariance = summary._covariance.map(predictor.to_coefficient_matrix)
        row_count = self._counterfactuals.features.shape[0]
        weights = read_weights(1.0 if sample_weight is None else sample_weight, row_count)
        assert weights is not None
        require_positive_weight(weights)
        self._weights = weights / weights.sum()
        self._has_unseen_levels = weights[
            find_unseen_levels(predictor.transformers, X, row_count)
        ].any()

    def compute_effects(self, name: str) -> Iterator[_Effect]:
        dependent = self._counterfactuals.find_dependent_features(name)
        indices = dependent.indices
        levels = _find_levels(dependent.column, name, self._predictor.levels.get(name))
        if levels is None:
            compute_slope = (
                self._compute_linear_slope if dependent.is_identity else self._compute_slope
            )
            yield compute_slope(name, dependent)
            return
        other_coefficients = self._coefficient_matrix.copy()
        other_coefficients[indices] = 0.0
        other_logits = apply_affine_map(self._counterfactuals.features, other_coefficients)
        means = (self._predict_level(dependent, other_logits, level) for level in levels)
        reference = next(means)
        operator = "/" if self._is_ratio else "-"
        for level, level_mean in zip(levels[1:], means, strict=True):
            change = _MeanPrediction(*map(np.subtract, level_mean, reference))
            yield self._create_effect(name, f"{level} {operator} {levels[0]}", indices, change)

    def _compute_linear_slope(self, name: str, dependent: DependentFeatures) -> _Effect:
        """The slope of an untransformed column, which shifts the logits by its coefficients."""
        coef = self._coefficient_matrix[dependent.indices[0]]
        mean_jacobian, gradient_slopes = self._logit_derivatives
        gradients = gradient_slopes @ coef
        gradients[dependent.indices] += mean_jacobian
        change = _MeanPrediction(mean_jacobian @ coef, gradients, np.ones(1))
        change = self._scale_slope(change, self._weights)
        return self._create_effect(name, self._slope_label, dependent.indices, change)

    def _scale_slope(self, slope: _MeanPrediction, weights: NDArray[Any]) -> _MeanPrediction:
        """For a ratio, divide by the mean probability, and apply the quotient rule."""
        if not self._is_ratio:
            return slope
        means = weights @ self._predictor.compute_probabilities(self._logits)[0]
        mean_gradients = self._sum_gradients(self._jacobians * weights[:, None, None])
        log_slopes = slope.probabilities / means
        gradients = (slope.gradients - log_slopes[:, None] * mean_gradients) / means[:, None]
        return _MeanPrediction(log_slopes, gradients, slope.features)

    @cached_property
    def _logit_derivatives(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The derivatives of the mean probabilities and their gradients for each logit."""
        directions = np.eye(self._logits.shape[1])[:, None]
        slopes = [self._differentiate_gradients(row, self._weights) for row in directions]
        return np.tensordot(self._weights, self._jacobians, 1), np.stack(slopes, -1)

    @cached_property
    def _logits(self) -> NDArray[Any]:
        return apply_affine_map(self._counterfactuals.features, self._coefficient_matrix)

    @cached_property
    def _jacobians(self) -> NDArray[Any]:
        return self._predictor.compute_probabilities(self._logits)[1]

    @cached_property
    def _feature_scales(self) -> NDArray[Any]:
        """The logit change per unit of each feature: its absolute coefficient plus its error."""
        std_errs = np.linalg.norm(self._coefficient_covariance.root, axis=2)
        return (abs(self._coefficient_matrix) + std_errs).max(1)

    def _compute_slope(self, name: str, dependent: DependentFeatures) -> _Effect:
        """Apply the chain rule, and average over the rows where the column is not NaN."""
        indices = dependent.indices
        values = dependent.column.to_numpy(float, na_value=np.nan)
        weights = np.where(np.isnan(values), 0.0, self._weights)
        weights /= weights.sum() or 1.0
        scales = self._feature_scales[indices]
        derivatives, note = differentiate_features(dependent.compute, values, weights > 0, scales)
        if derivatives is None:
            undefined = np.full(self._jacobians.shape[1], np.nan)
            return _Effect(name, self._slope_label, undefined, undefined, note)
        logit_slopes = derivatives @ self._coefficient_matrix[indices]
        jacobians = self._jacobians * weights[:, None, None]
        gradients = self._differentiate_gradients(logit_slopes, weights)
        gradients[indices] += apply_linear_map(derivatives.T, jacobians)
        slopes = np.einsum("ijk,ik->j", jacobians, logit_slopes)
        change = self._scale_slope(
            _MeanPrediction(slopes, gradients, derivatives.T @ weights), weights
        )
        return self._create_effect(name, self._slope_label, indices, change, note)

    def _differentiate_gradients(self, logit_slopes: NDArray[Any], weights: NDArray[Any]) -> Any:
        """The derivative of the gradients along `logit_slopes`, by a central difference."""
        max_slopes = abs(logit_slopes).max(1, keepdims=True)
        steps = RELATIVE_STEP / np.where(max_slopes > 0, max_slopes, 1.0)
        shifts = steps * logit_slopes
        change = self._predictor.compute_probabilities(self._logits + shifts)[1]
        change -= self._predictor.compute_probabilities(self._logits - shifts)[1]
        change *= (weights / (2 * steps[:, 0]))[:, None, None]
        return self._sum_gradients(change)

    def _predict_level(
        self, dependent: DependentFeatures, other_logits: Any, level: Any
    ) -> _MeanPrediction:
        """The mean prediction with the column set to `level`, or for a ratio its logarithm."""
        weights = self._weights
        features = dependent.compute(pd.Series([level]).to_numpy())
        logits = other_logits + features @ self._coefficient_matrix[dependent.indices]
        probabilities, jacobians = self._predictor.compute_probabilities(logits)
        jacobians *= weights[:, None, None]
        gradients = self._sum_gradients(jacobians)
        if features.shape[0] == 1:
            jacobians = gradients[-1:]
            weights = np.ones(1)
        gradients[dependent.indices] = apply_linear_map(features.T, jacobians)
        means = self._weights @ probabilities
        if self._is_ratio:
            return _MeanPrediction(np.log(means), gradients / means[:, None], features.T @ weights)
        return _MeanPrediction(means, gradients, features.T @ weights)

    def _sum_gradients(self, jacobians: NDArray[Any]) -> NDArray[Any]:
        """Convert each row's `jacobians` for its logits to a sum for the coefficient matrix."""
        slope_gradients = apply_linear_map(self._counterfactuals.features.T, jacobians)
        return np.concatenate((slope_gradients, np.einsum("ijk->jk", jacobians)[None]))

    def _create_effect(
        self, name: str, contrast: str, indices: Any, change: _MeanPrediction, note: str = ""
    ) -> _Effect:
        """`indices` are those of the features that depend on the column `name`."""
        covariance = self._coefficient_covariance.map(
            lambda part: np.tensordot(change.gradients, part, ([0, 2], [0, 1]))
        )
        estimates = change.probabilities
        std_errs = covariance.compute_std_errs()
        # The gradient vanishes at a separated level, so test identification on the logits.
        is_used = change.features != 0
        logit_covariance = self._coefficient_covariance.map(
            lambda part: np.tensordot(change.features[is_used], part[indices[is_used]], 1)
        )
        if self._has_unseen_levels or logit_covariance.find_undetermined().any():
            estimates[:] = np.nan
            std_errs[:] = np.nan
            note = UNSEEN_LEVEL_NOTE if self._has_unseen_levels else UNIDENTIFIED_NOTE
        elif np.isnan(std_errs).any():
            note = "; ".join(filter(None, [note, "no standard error: see the summary's notes"]))
        return _Effect(name, contrast, estimates, std_errs, note)


def _find_levels(column: Any, name: str, encoded_levels: list[Any] | None) -> list[Any] | None:
    """Return the levels to compare, with the reference first, or None for a continuous column."""
    is_numeric = column.dtype.kind in "iuf"
    if encoded_levels is not None and (
        not is_numeric or column.dropna().isin(encoded_levels).all()
    ):
        return encoded_levels
    if is_numeric:
        values = column.to_numpy(float, na_value=np.nan)
        is_binary = all(
            (np.isnan(subset) | (subset == 0) | (subset == 1)).all()
            for subset in (values[:100], values)
        )
        return [0, 1] if is_binary else None
    if column.dtype.kind == "b":
        return [False, True]
    levels = list(column.dropna().drop_duplicates().sort_values())
    if not 2 <= len(levels) <= _MAX_UNENCODED_LEVELS:
        raise ValueError(
            f"Column {name!r} has {len(levels):,} distinct values in X, and no encoder defines its "
            "levels. Select the other columns with columns=[...]."
        )
    return levels
