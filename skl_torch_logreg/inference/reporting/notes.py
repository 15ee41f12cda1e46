"""The title and the notes of a summary: the model, the methods, and why values are missing."""

import math
from collections.abc import Iterator
from typing import Any

from scipy.special import chdtrc

from ...estimators.convergence import format_list
from ...problem.spec import ModelSpecification
from ..covariance.sampling_design import SamplingDesign
from ..model.fit import Fit
from ..model.terms import ClassOrder
from ..preprocessing.feature_lineage import Lineage
from ..results.estimates import Estimates, format_term

_MIN_RELIABLE_CLUSTER_COUNT = 30
_OVERDISPERSION_P_VALUE = 0.01
_MIN_INCIDENTAL_PARAMETERS = 15
_MIN_ROWS_PER_PARAMETER = 10


def create_title(fit: Fit, order: ClassOrder) -> str:
    if fit.family == "multinomial":
        return f"Multinomial logistic regression: log-odds against class {order.reference}"
    if fit.family == "ordinal":
        return "Ordinal logistic regression: logit P(y <= level) = threshold - x . coef"
    model_name = (
        "Firth's bias-reduced logistic regression" if fit.spec.firth else "Logistic regression"
    )
    return create_binary_title(model_name, order)


def create_binary_title(model_name: str, order: ClassOrder) -> str:
    return f"{model_name}: log-odds of class {order.labels[1]} against class {order.reference}"


def create_notes(
    summary: Estimates, fit: Fit, sampling: SamplingDesign, lineage: Lineage, has_constant: bool
) -> list[str]:
    notes = [create_interval_note(summary, fit.spec), *_create_sampling_notes(summary, sampling)]
    notes += _create_dispersion_notes(summary)
    if fit.family == "ordinal":
        levels = format_list([str(level) for level in fit.classes])
        notes.append(f"An odds ratio above 1 favours higher levels. From the lowest: {levels}.")
    elif fit.family == "binary" and _has_few_rows_per_parameter(summary):
        notes.append(
            f"The model has a parameter for every {summary.n_observations / summary.n_params:.1f} "
            "rows, which biases odds ratios away from 1. If most of them are for matched sets, use "
            "TorchConditionalClassifier instead of their indicators."
        )
    if fit.is_class_weighted:
        notes.append(
            "The coefficients describe the population as class_weight reweights it. That fit has "
            "no likelihood, so the measures that need one are omitted."
        )
    if not (fit.spec.fit_intercept or has_constant):
        notes.append("The model has no intercept, so neither has the null model.")
    notes += create_common_notes(summary, fit.classes, lineage)
    return [*notes, *_create_proportional_odds_notes(summary)]


def _has_few_rows_per_parameter(summary: Estimates) -> bool:
    is_large = summary.n_params >= _MIN_INCIDENTAL_PARAMETERS
    return is_large and summary.n_observations < _MIN_ROWS_PER_PARAMETER * summary.n_params


def create_common_notes(summary: Estimates, classes: list[Any], lineage: Lineage) -> Iterator[str]:
    if summary.modelled_class not in (None, classes[1]):
        yield (
            f"The estimator's coef_ and intercept_ describe class {classes[1]}, so they have "
            "the opposite signs."
        )
    yield from map(_create_level_note, lineage.incomplete_factors)
    yield from _create_term_notes(summary)


def create_interval_note(summary: Estimates, spec: ModelSpecification) -> str:
    if summary.interval_kind == "posterior":
        center = "" if spec.prior_coef is None else " around prior_coef"
        return (
            f"The L2 penalty (alpha={spec.alpha:g}) is interpreted as a normal prior{center}. "
            "These are Laplace posterior intervals, not confidence intervals, so there are no "
            "p-values. AIC and BIC use the effective number of parameters. For tests, fit with "
            "alpha=0."
        )
    qualifier = "penalised " if spec.firth else ""
    if summary.ci == "profile":
        return (
            f"Intervals are from the profile likelihood. Each p-value is from a {qualifier}"
            "likelihood-ratio test, and z is the signed square root of its statistic."
        )
    if spec.firth:
        return (
            "Intervals and p-values are Wald's, which can mislead on sparse data. The "
            "likelihood-ratio test compares penalised likelihoods."
        )
    return "Intervals and p-values are Wald's."


def _create_sampling_notes(summary: Estimates, sampling: SamplingDesign) -> Iterator[str]:
    cluster_counts = [sampling.count_groups(clusters) for clusters in sampling.clusterings]
    cluster_text = " and ".join(f"{count:,}" for count in cluster_counts) + " clusters"
    if not sampling.subpopulation.all():
        yield (
            f"The subpopulation has {sampling.dataset.shape[0]:,} of the sample's "
            f"{len(sampling.subpopulation):,} rows."
        )
    if sampling.is_survey:
        design = f", from {cluster_text}" if cluster_counts else ""
        if sampling.strata is not None:
            separator = "" if cluster_counts else ","
            design += f"{separator} in {sampling.count_groups(sampling.strata):,} strata"
        yield (
            f"The weights are treated as sampling weights, so the standard errors are design-based"
            f"{design}, and t has {summary.residual_df:,.0f} degrees of freedom. Such a fit has no "
            "likelihood, so the measures that need one are omitted."
        )
        if summary.residual_df == 0:
            yield (
                "The design has no residual degrees of freedom, so there are no p-values and no "
                "intervals. Use fewer terms."
            )
    elif sampling.weight_type == "frequency":
        yield (
            "The weights are treated as frequency weights, which count observations. If they come "
            "from a survey, pass weight_type='sampling'."
        )
    if sampling.lacks_variance:
        yield (
            "The proportions have no numbers of trials, so their variance is unknown, and the "
            "measures that need a likelihood are omitted."
        )
    if sampling.cov_type.startswith("HC"):
        yield f"Standard errors are robust ({sampling.cov_type})."
    elif cluster_counts and not sampling.is_survey:
        yield (
            f"Standard errors are robust within {cluster_text}. The likelihood treats the rows as "
            "independent, so there is no likelihood-ratio test."
        )
        if min(cluster_counts) < _MIN_RELIABLE_CLUSTER_COUNT:
            yield "With so few clusters, the standard errors are likely to be too small."


def _create_dispersion_notes(summary: Estimates) -> Iterator[str]:
    dispersion = summary.dispersion
    df = summary.residual_df
    if summary.cov_type == "quasi":
        yield (
            f"Quasi-likelihood: the covariance is multiplied by the dispersion, and t has "
            f"{df:,.0f} degrees of freedom. Tests of the deviance are F tests, and there is no AIC "
            "or BIC."
        )
    elif summary.cov_type == "nonrobust" and chdtrc(df, dispersion * df) < _OVERDISPERSION_P_VALUE:
        yield (
            f"The counts are overdispersed: their variance is {dispersion:,.2f} times the model's, "
            "so the intervals are too narrow. Add the missing terms, or pass cov_type='quasi' for "
            "a fit with alpha=0."
        )


def _create_level_note(factor: Any) -> str:
    levels = format_list([f"{factor.name}[{level}]" for level in factor.unobserved_levels])
    note = (
        f"No training rows: {levels}. Such a level has no coefficient and cannot be the "
        "reference, and the results for rows that have it are NaN."
    )
    if factor.reference_index is None:
        return note
    return f"{note} The reference is {factor.name}[{factor.levels[factor.reference_index]}]."


def _create_term_notes(summary: Estimates) -> Iterator[str]:
    if summary.unidentified:
        yield (
            f"Not identified: {_format_terms(summary.unidentified)}. These terms are collinear, so "
            "their coefficients are arbitrary. Remove the redundant columns, for example with "
            "OneHotEncoder(drop='first')."
        )
    if summary.separated:
        yield (
            f"Separated: {_format_terms(summary.separated)}. Some rows are predicted perfectly, so "
            "these terms have no finite estimate and their coefficients are arbitrary. Use "
            "alpha > 0, use firth=True for a binary model, or merge rare levels."
        )
    if summary.at_bound:
        yield (
            f"At a bound: {_format_terms(summary.at_bound)}. These terms' bounds are binding. "
            "They have no standard error, and the rest of the table treats their values as known."
        )
    if summary.too_few_clusters:
        yield (
            f"Too few clusters: {_format_terms(summary.too_few_clusters)}. A robust error is "
            "estimated from the differences between clusters, and these terms depend on too few "
            "clusters. A cluster's indicator, for example, depends on one."
        )


def _create_proportional_odds_notes(summary: Estimates) -> Iterator[str]:
    if isinstance(summary._brant_tests, str):
        if summary._predictor.family == "ordinal" and len(summary._predictor.classes) > 2:
            yield f"Proportional odds were not tested. {summary._brant_tests}"
        return
    (_, overall), *term_tests = summary._brant_tests
    if math.isnan(overall.statistic):
        yield "Proportional odds could not be tested overall: a level or a cluster is too small."
    elif overall.p_value < summary.alpha:
        violating_terms = [name for name, test in term_tests if test.p_value < summary.alpha]
        scope = f" for {format_list(violating_terms)}" if violating_terms else ""
        yield (
            f"Proportional odds are violated{scope}: the "
            "effects differ between thresholds, so one coefficient is only their average. See "
            "proportional_odds_test(), or fit a multinomial model."
        )


def _format_terms(terms: list[Any]) -> str:
    return format_list([format_term(term) for term in terms])
