"""Conversion of a `ModelSpecification` to a per-parameter `Penalty`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.group_penalty import GroupPenalty
from ..objective.layout import Layout
from ..objective.penalty import Penalty
from .spec import ModelSpecification


@dataclass
class ParameterBroadcaster:
    """Broadcasts per-feature values and an intercept value to a parameter vector."""

    layout: Layout
    columns: NDArray[Any] | None  # indices of the kept features, or None for all
    device: torch.device

    def __call__(self, feature_values: NDArray[Any] | float, intercept_value: float) -> Tensor:
        layout, values = self.layout, np.empty(self.layout.size)
        if not isinstance(feature_values, float):
            feature_values = (
                feature_values if self.columns is None else feature_values[self.columns]
            )
            feature_values = feature_values.repeat(layout.output_count)
        values[: layout.coef_count], values[layout.coef_count :] = feature_values, intercept_value
        return torch.from_numpy(values).to(self.device)


def compute_column_penalties(spec: ModelSpecification, layout: Layout) -> NDArray[Any]:
    """The ridge and lasso strengths at alpha = 1, for each column of X and then any intercept."""
    strengths = np.empty((2, layout.feature_count + spec.fit_intercept))
    for row, (feature_values, intercept_value) in zip(strengths, _get_strengths(spec), strict=True):
        row[: layout.feature_count] = feature_values
        row[layout.feature_count :] = intercept_value
    return strengths


def _get_strengths(spec: ModelSpecification) -> tuple[tuple[Any, float], tuple[Any, float]]:
    """For the ridge and the lasso at alpha = 1, the features' strengths and the intercept's.

    liblinear penalises `intercept / intercept_scaling`.
    """
    factors = 1.0 if spec.penalty_factor is None else spec.penalty_factor
    scale = 0.0 if spec.intercept_scaling is None else 1 / spec.intercept_scaling
    ridge, lasso = 1.0 - spec.l1_ratio, float(spec.l1_ratio)
    lasso_strengths = lasso * factors
    if (groups := spec.feature_groups) is not None and spec.has_groups:
        lasso_strengths = lasso_strengths * np.sqrt(np.bincount(groups))[groups]
    return (ridge * factors, ridge * scale**2), (lasso_strengths, lasso * scale)


def create_penalty(
    spec: ModelSpecification,
    weight_unit: float,
    per_parameter: ParameterBroadcaster,
    prior: Tensor | None = None,
) -> Penalty:
    """With a `prior`, the penalty and its bounds apply to the differences from it."""
    strength = spec.alpha / weight_unit
    ridge, lasso = ((strength * coef, strength * bias) for coef, bias in _get_strengths(spec))
    penalty = Penalty(per_parameter(*ridge))
    if any(map(np.any, lasso)):
        penalty.lasso = per_parameter(*lasso)
    if spec.bounds is not None:
        lower, upper = spec.bounds
        if per_parameter.layout.output_count > 1:
            # A softmax shift satisfies these bounds without changing the objective.
            is_redundant = (ridge[0] + lasso[0] == 0) & np.isinf(upper - lower)
            lower = np.where(is_redundant, -np.inf, lower)
            upper = np.where(is_redundant, np.inf, upper)
        if np.isfinite([lower, upper]).any():
            shift = 0.0 if prior is None else prior
            penalty.bounds = (
                per_parameter(lower, -np.inf) - shift,
                per_parameter(upper, np.inf) - shift,
            )
    if spec.feature_groups is None or penalty.lasso is None:
        return penalty
    group_count = int(spec.feature_groups.max()) + 2  # the last group holds the intercepts
    groups = per_parameter(spec.feature_groups, group_count - 1).long()
    is_grouped = (groups.bincount()[groups] > 1) & (penalty.lasso > 0)
    groups = groups.masked_fill_(~is_grouped, group_count)
    if penalty.bounds is not None:  # a bound at the prior stays there if the prior is rounded
        for bounds in penalty.bounds:
            bounds.masked_fill_(is_grouped & bounds.isfinite(), 0.0)
    return GroupPenalty(**vars(penalty), groups=groups, group_count=group_count)


def freeze_parameters(
    penalty: Penalty, spec: ModelSpecification, values: Tensor, per_parameter: ParameterBroadcaster
) -> Penalty:
    """Set both bounds of each frozen parameter to its entry in `values`."""
    has_weight, has_bias = spec.frozen_weight is not None, spec.frozen_bias is not None
    if has_weight and isinstance(penalty, GroupPenalty):  # whose bounds can only be signs
        penalty = penalty.to_equivalent_lasso(values)
    is_frozen = per_parameter(float(has_weight), float(has_bias)) > 0
    lower, upper = penalty.bounds or (
        per_parameter(-np.inf, -np.inf),
        per_parameter(np.inf, np.inf),
    )
    # A negligible ridge prevents the solvers from treating frozen intercepts as free.
    ridge = penalty.ridge + per_parameter(0.0, 1e-100 * has_bias)
    bounds = values.where(is_frozen, lower), values.where(is_frozen, upper)
    return replace(penalty, ridge=ridge, bounds=bounds)
