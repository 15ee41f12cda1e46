"""Average marginal effects: the change in the mean probability with each column of X."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...problem.targets import read_weights, require_positive_weight
from ..reporting.frame_metadata import label_probabilities
from ..results.estimates import Estimates
from ..results.predictor import UNIDENTIFIED_NOTE, UNSEEN_LEVEL_NOTE, apply_affine_map
from .counterfactuals import DependentFeatures, create_counterfactuals
from .derivatives import RELATIVE_STEP, differentiate_features

_MAX_UNENCODED_LEVELS = 100


@dataclass
class _MeanPrediction:
    """A weighted sum of the rows' probabilities, for counterfactual values of one column."""

    probabilities: NDArray[Any]  # (class_count,)
    # With respect to the coefficient matrix: (feature_count + 1, class_count, logit_count).
    gradients: NDArray[Any]
    features: NDArray[Any]  # the weighted sum of each dependent feature, and 0 for the others

    def __sub__(self, other: "_MeanPrediction") -> "_MeanPrediction":
        return _MeanPrediction(*map(np.subtract, vars(self).values(), vars(other).values()))


@dataclass
class _Effect:
    column: str
    contrast: str
    estimates: NDArray[Any]
    std_errs: NDArray[Any]
    note: str


def compute_marginal_effects(summary: Estimates, X: Any, columns: Any, sample_weight: Any) -> Any:
    predictor = summary._predictor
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
    effect_estimator = _EffectEstimator(summary, X, sample_weight)
    effects = [effect for name in column_names for effect in effect_estimator.compute_effects(name)]
    estimates = np.column_stack([effect.estimates for effect in effects])
    std_errs = np.column_stack([effect.std_errs for effect in effects])
    names = [effect.column for effect in effects]
    if predictor.family == "binary":
        index = pd.Index(names, name="column")
    else:
        pairs = [(label, name) for label in predictor.classes for name in names]
        index = pd.MultiIndex.from_tuples(pairs, names=["class", "column"])
    wald_columns = summary._compute_wald_columns(estimates.ravel(), std_errs.ravel())
    contrasts = [effect.contrast for effect in effects] * len(estimates)
    frame = pd.DataFrame(
        {"contrast": contrasts, "effect": estimates.ravel(), **wald_columns}, index
    )
    frame["note"] = [effect.note for effect in effects] * len(estimates)
    return label_probabilities(frame, summary)


class _EffectEstimator:
    def __init__(self, summary: Estimates, X: Any, sample_weight: Any) -> None:
        self._predictor = summary._predictor
        self._counterfactuals = create_counterfactuals(summary._predictor, X)
        self._coefficient_matrix = self._predictor.to_coefficient_matrix(summary.coef)
        self._coefficient_covariance = summary._covariance.map(
            self._predictor.to_coefficient_matrix
        )
        row_count = self._counterfactuals.features.shape[0]
        weights = read_weights(1.0 if sample_weight is None else sample_weight, row_count)
        assert weights is not None
        require_positive_weight(weights)
        self._weights = weights / weights.sum()
        self._has_unseen_levels = weights[self._predictor.find_unseen_levels(X, row_count)].any()

    def compute_effects(self, name: str) -> Iterator[_Effect]:
        column = self._counterfactuals.get_column(name)
        dependent = self._counterfactuals.find_dependent_features(name)
        levels = _find_levels(column, name, self._predictor.levels.get(name))
        if levels is None and dependent.is_identity:
            yield self._compute_linear_slope(name, dependent.indices)
            return
        if levels is None:
            yield self._compute_slope(name, column.to_numpy(float, na_value=np.nan), dependent)
            return
        other_coefficients = self._coefficient_matrix.copy()
        other_coefficients[dependent.indices] = 0.0
        other_logits = apply_affine_map(self._counterfactuals.features, other_coefficients)
        predict_mean = partial(self._predict_counterfactual, dependent, other_logits)
        means = (predict_mean(pd.Series([level]).to_numpy(), self._weights) for level in levels)
        reference = next(means)
        for level, level_mean in zip(levels[1:], means, strict=True):
            yield self._create_effect(name, f"{level} - {levels[0]}", level_mean - reference)

    def _compute_linear_slope(self, name: str, indices: NDArray[Any]) -> _Effect:
        """The slope of an untransformed column, which shifts the logits by its coefficients."""
        coef = self._coefficient_matrix[indices[0]]
        slopes, curvatures = self._logit_derivatives
        gradients = curvatures @ coef
        change = np.zeros(len(self._coefficient_matrix))
        gradients[indices] = gradients[indices] + slopes
        change[indices] = 1.0
        return self._create_effect(name, "slope", _MeanPrediction(slopes @ coef, gradients, change))

    @cached_property
    def _logit_derivatives(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The derivatives of the mean probabilities and their gradients for each logit."""
        logits = self._logits
        weights = self._weights / (2 * RELATIVE_STEP)
        changes = [
            self._average_predictions(logits + shift, weights)[0]
            - self._average_predictions(logits - shift, weights)[0]
            for shift in RELATIVE_STEP * np.eye(logits.shape[1])
        ]
        slopes = np.stack([change.probabilities for change in changes], -1)
        return slopes, np.stack([change.gradients for change in changes], -1)

    @cached_property
    def _logits(self) -> NDArray[Any]:
        return apply_affine_map(self._counterfactuals.features, self._coefficient_matrix)

    @cached_property
    def _feature_scales(self) -> NDArray[Any]:
        """The logit change per unit of each feature: its absolute coefficient plus its error."""
        std_errs = np.linalg.norm(self._coefficient_covariance.root, axis=2)
        return (abs(self._coefficient_matrix) + std_errs).max(1)

    def _compute_slope(
        self, name: str, values: NDArray[Any], dependent: DependentFeatures
    ) -> _Effect:
        """Apply the chain rule, and average over the rows where `values` is not NaN."""
        weights = np.where(np.isnan(values), 0.0, self._weights)
        weights /= weights.sum() or 1.0
        scales = self._feature_scales[dependent.indices]
        derivatives, note = differentiate_features(dependent.compute, values, weights > 0, scales)
        if derivatives is None:
            class_count = self._predictor.compute_probabilities(self._logits[:1])[0].shape[1]
            undefined = np.full(class_count, np.nan)
            return _Effect(name, "slope", undefined, undefined, note)
        logit_slopes = derivatives @ self._coefficient_matrix[dependent.indices]
        max_slopes = abs(logit_slopes).max(1, keepdims=True)
        steps = RELATIVE_STEP / np.where(max_slopes > 0, max_slopes, 1.0)
        (upper, upper_jacobians), (lower, lower_jacobians) = (
            self._average_predictions(
                self._logits + sign * steps * logit_slopes, weights / (2 * steps[:, 0])
            )
            for sign in (1, -1)
        )
        change = upper - lower
        jacobians = (upper_jacobians + lower_jacobians) * steps
        change.gradients[dependent.indices] += (derivatives.T @ jacobians).reshape(
            -1, *change.gradients.shape[1:]
        )
        change.features[dependent.indices] = derivatives.T @ weights
        return self._create_effect(name, "slope", change, note)

    def _predict_counterfactual(
        self,
        dependent: DependentFeatures,
        other_logits: NDArray[Any],
        values: Any,
        weights: NDArray[Any],
    ) -> _MeanPrediction:
        """The mean prediction with the column set to `values`."""
        features = dependent.compute(values)
        mean, jacobians = self._average_predictions(
            other_logits + features @ self._coefficient_matrix[dependent.indices], weights
        )
        if features.shape[0] == 1:
            jacobians = mean.gradients[-1].reshape(1, -1)
            weights = weights.sum(keepdims=True)
        mean.gradients[dependent.indices] = (features.T @ jacobians).reshape(
            -1, *mean.gradients.shape[1:]
        )
        mean.features[dependent.indices] = features.T @ weights
        return mean

    def _average_predictions(
        self, logits: NDArray[Any], weights: NDArray[Any]
    ) -> tuple[_MeanPrediction, NDArray[Any]]:
        """Return the mean prediction, and each row's weighted Jacobian for its logits."""
        probabilities, jacobians = self._predictor.compute_probabilities(logits)
        weighted_jacobians = jacobians.reshape(len(logits), -1) * weights[:, None]
        gradients = np.vstack(
            (self._counterfactuals.features.T @ weighted_jacobians, weighted_jacobians.sum(0))
        )
        gradients = gradients.reshape(-1, *jacobians.shape[1:])
        mean = _MeanPrediction(weights @ probabilities, gradients, np.zeros(len(gradients)))
        return mean, weighted_jacobians

    def _create_effect(
        self, name: str, contrast: str, change: _MeanPrediction, note: str = ""
    ) -> _Effect:
        covariance = self._coefficient_covariance.map(
            lambda part: np.tensordot(change.gradients, part, ([0, 2], [0, 1]))
        )
        estimates = change.probabilities
        std_errs = covariance.compute_std_errs()
        # The gradient vanishes at a separated level, so test identification on the logits.
        used_indices = np.flatnonzero(change.features)
        logit_covariance = self._coefficient_covariance.map(
            lambda part: np.tensordot(change.features[used_indices], part[used_indices], 1)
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
