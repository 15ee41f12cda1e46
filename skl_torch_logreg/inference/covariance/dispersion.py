"""The dispersion of grouped counts, and quasi-likelihood inference."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ..model.fit import Fit
from .factored_matrix import Covariance, HypothesisTest
from .sampling_design import SamplingDesign


def compute_dispersion(
    fit: Fit, sampling: SamplingDesign, param_count: float
) -> tuple[float, float]:
    """Return Pearson's chi-squared per residual degree of freedom, and those degrees of freedom.

    Both are NaN unless the rows are proportions whose weights are numbers of trials.
    """
    dataset = fit.dataset
    if dataset.proportions is None or sampling.is_survey or fit.is_class_weighted:
        return math.nan, math.nan
    residual_df = max(sampling.unit_count * (len(fit.classes) - 1) - param_count, 0)
    if residual_df == 0:
        return math.nan, 0.0
    logits = fit.likelihood.logits.numpy()
    if fit.family == "binary":
        logits = np.insert(logits, 0, 0.0, axis=1)
    has_trials = fit.weights > 0
    expected = softmax(logits[has_trials], axis=1).clip(np.finfo(float).tiny)
    observed = dataset.proportions[has_trials][:, dataset.compute_class_totals() > 0]
    chi_squared = fit.weights[has_trials] @ ((observed - expected) ** 2 / expected).sum(axis=1)
    return float(chi_squared / residual_df), residual_df


def scale_covariance(covariance: Covariance, dispersion: float, residual_df: float) -> Covariance:
    """Multiply `covariance` by `dispersion`, and use t and F distributions with `residual_df`."""
    if not dispersion > 0:
        raise ValueError(
            "cov_type='quasi' cannot estimate a dispersion, because the model fits every row "
            f"exactly. It has {residual_df:g} residual degrees of freedom. Use fewer terms, or "
            "cov_type='nonrobust'."
        )
    scaled = covariance.map(lambda part: part * math.sqrt(dispersion))
    return replace(scaled, residual_df=residual_df)


def compute_f_test(
    deviance_change: float, df: float, deviance: float, residual_df: float
) -> HypothesisTest:
    """The test of R's `drop1(test="F")`. `deviance` and `residual_df` are the larger model's.

    As in R, its denominator is the mean deviance, and not Pearson's dispersion.
    """
    statistic = deviance_change * residual_df / deviance if deviance > 0 else math.nan
    return HypothesisTest.from_statistic(statistic, df, residual_df)
