"""Brant's test of proportional odds: that binary models at all thresholds have equal slopes."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import eye_array

from ...objective.layout import Layout
from ...objective.losses import BinaryLoss
from ...objective.penalty import Penalty
from ...objective.tolerance import Tolerance
from ...operators.shard import Shard
from ...solvers.driver import Solver
from ...solvers.objective import Objective
from ..covariance.estimation import compute_parameter_covariance
from ..covariance.factored_matrix import NO_TEST, Covariance, HypothesisTest, compute_type_2_tests
from ..covariance.sampling_design import SamplingDesign
from ..model.fit import Fit
from ..model.identification import Identification, identify_parameters

_MAX_PARAMETERS = 2000  # summed over the binary models
_TOLERANCE = Tolerance(1e-10)
_MAX_ITERATIONS = 100


def compute_brant_tests(
    fit: Fit,
    sampling: SamplingDesign,
    param_count: int,
    groups: dict[str, list[int]],
    interactions: dict[str, list[str]],
) -> list[tuple[str, HypothesisTest]] | str:
    """Return the overall test and one for each of `groups`, or the reason why none applies."""
    feature_count = fit.data.layout.feature_count
    threshold_count = len(fit.classes) - 1
    if fit.family != "ordinal" or threshold_count < 2:
        return "It needs an ordinal model with at least three levels."
    if fit.is_penalized or fit.objective.penalty.bounds is not None:
        return "It needs a fit with alpha=0 and without bounds."
    if (total_param_count := (feature_count + 1) * threshold_count) > _MAX_PARAMETERS:
        return (
            f"Its binary models would have {total_param_count:,} parameters, but the limit is "
            f"{_MAX_PARAMETERS:,}."
        )
    binary_fits = [_fit_binary_model(fit, index) for index in range(threshold_count)]
    params = np.column_stack([binary_fit.params.numpy() for binary_fit in binary_fits]).ravel()

    def test_equal_slopes(covariance: Covariance, features: Iterable[int]) -> HypothesisTest:
        starts = threshold_count * np.fromiter(features, int)
        indices = np.add.outer(starts, np.arange(1, threshold_count)).ravel()
        differences = covariance.map(lambda part: part[indices] - part[indices - 1])
        return differences.compute_wald_test(params[indices] - params[indices - 1])

    layout = Layout(feature_count, threshold_count, threshold_count)
    contrasts = eye_array(feature_count + 1, format="csr")
    try:
        models = [identify_parameters(binary_fit, contrasts) for binary_fit in binary_fits]
        covariance = compute_parameter_covariance(fit, layout, models, sampling, param_count)
        root = covariance.root
        for sorts_logits in (False,) if sampling.is_robust else (False, True):
            if not sampling.is_robust:
                scatter = _compute_expected_scatter(models, sorts_logits)
                covariance = covariance.with_sandwich(root, scatter * fit.weight_unit)
            if (overall := test_equal_slopes(covariance, range(feature_count))) is not NO_TEST:
                break
    except ValueError as error:
        return f"One of its binary models has no standard errors: {error}"
    test_features = partial(test_equal_slopes, covariance)
    group_tests = compute_type_2_tests(test_features, groups, interactions, covariance.residual_df)
    return [("overall", overall), *group_tests]


def _fit_binary_model(fit: Fit, threshold_index: int) -> Fit:
    data = fit.data
    loss = data.shard.loss
    layout = Layout(data.layout.feature_count, 1, 1)
    labels = (loss.labels > threshold_index).long()
    shard = Shard(data.shard.design, BinaryLoss(labels, loss.weights, 2), layout)
    lower_total = data.class_totals[: threshold_index + 1].sum()
    upper_total = data.class_totals[threshold_index + 1 :].sum()
    class_totals = torch.stack((lower_total, upper_total))
    data = replace(
        data, layout=layout, loss_type=BinaryLoss, class_totals=class_totals, shard=shard
    )
    initial_params = torch.cat(
        (fit.params[: layout.coef_count], fit.params[layout.coef_count + threshold_index, None])
    )
    objective = Objective(data, Penalty(torch.zeros_like(initial_params)))
    solver = Solver(objective, _TOLERANCE, initial_params)
    solver.run(_MAX_ITERATIONS)
    return fit.with_objective(objective, solver.state.params)


def _compute_expected_scatter(models: list[Identification], sorts_logits: bool) -> NDArray[Any]:
    """The model-based covariance of the binary models' gradients.

    For thresholds j <= k, the events y > j and y > k have the covariance P(y <= j) P(y > k). The
    logits of separate fits can cross, which can give Brant's matrix negative variances.
    `sorts_logits` prevents that by sorting each row's pair of logits.
    """
    shard = models[0].likelihood.shard
    threshold_count = len(models)
    scatter = np.zeros((shard.layout.size * threshold_count,) * 2)
    for j, k in combinations_with_replacement(range(threshold_count), 2):
        logits_j = models[j].likelihood.logits
        logits_k = models[k].likelihood.logits
        upper_logits = logits_j.maximum(logits_k) if sorts_logits else logits_j
        lower_logits = logits_j.minimum(logits_k) if sorts_logits else logits_k
        weights = shard.loss.apply_sample_weight((-upper_logits).sigmoid() * lower_logits.sigmoid())
        gram = shard.design.compute_grams(weights)[0].numpy()
        scatter[j::threshold_count, k::threshold_count] = gram
        scatter[k::threshold_count, j::threshold_count] = gram
    return scatter
