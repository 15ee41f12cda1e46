"""Building a `Summary` from a validated fit."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .covariance.dispersion import compute_f_test, scale_covariance
from .covariance.estimation import compute_parameter_covariance
from .covariance.factored_matrix import NO_TEST, Covariance, HypothesisTest
from .covariance.sampling_design import SamplingDesign
from .model.fit import Fit
from .model.identification import Identification, identify_parameters
from .model.terms import ClassOrder, Terms, create_terms
from .preprocessing.feature_lineage import Lineage
from .reporting import notes
from .request_validation import find_lr_test_restriction
from .results.estimates import index_groups
from .results.predictor import Predictor
from .statistics.brant import compute_brant_tests
from .statistics.goodness_of_fit import (
    compute_fit_statistics,
    compute_ranking_statistics,
    find_constant_combination,
)
from .statistics.nesting import ModelSketch
from .statistics.profile_likelihood import ProfileLikelihood
from .summary import Summary

_FIRTH_LR_TEST_RESTRICTION = "Firth's penalty differs from one model to another"


def build_summary(
    fit: Fit, sampling: SamplingDesign, lineage: Lineage, order: ClassOrder, ci: str, alpha: float
) -> Summary:
    terms = create_terms(fit, [feature.name for feature in lineage.features], order)
    identification = identify_parameters(fit, terms.contrasts)
    constant_combination = find_constant_combination(fit)
    rank = identification.rank
    covariance = compute_parameter_covariance(
        fit, fit.data.layout, [identification], sampling, rank
    )
    covariance = covariance.apply_contrasts(terms.contrasts)
    missing_std_errs = _find_missing_std_errs(fit, identification, terms, covariance)
    lr_test_restriction = find_lr_test_restriction(
        fit, sampling, bool(identification.is_at_bound.any())
    )
    statistics = compute_fit_statistics(
        fit, identification, sampling, constant_combination, lr_test_restriction is None
    )
    if sampling.cov_type == "quasi":
        covariance = scale_covariance(
            covariance, statistics["dispersion"], statistics["_deviance_df"]
        )
    for reason, mask in missing_std_errs.items():
        statistics[reason] = list(compress(terms.names, mask))
    lacks_std_err = np.any([*missing_std_errs.values()], 0)
    has_lr_test = lr_test_restriction is None and not fit.spec.firth
    columns = fit.estimator._get_columns()
    interactions = lineage.find_interactions()
    feature_groups = index_groups(feature.group for feature in lineage.features)
    summary = Summary(
        title=notes.create_title(fit, order),
        notes=[],
        terms=terms.names,
        term_groups=_get_term_groups(terms, lineage, constant_combination),
        reference_levels=lineage.reference_levels,
        coef=terms.contrasts @ fit.params.numpy(),
        std_err=np.sqrt(np.where(lacks_std_err, np.nan, covariance.compute_variances())),
        interval_kind="posterior" if fit.is_penalized else "confidence",
        ci=ci,
        alpha=alpha,
        cov_type=sampling.cov_type,
        weight_type=sampling.weight_type,
        reference=order.reference,
        modelled_class=order.labels[1] if fit.family == "binary" else None,
        n_observations=sampling.unit_count if sampling.is_survey else fit.n_observations,
        _covariance=covariance,
        _predictor=Predictor.create(fit.family, columns, terms.columns, order, lineage),
        _sketch=ModelSketch.build(fit, identification) if has_lr_test else None,
        _is_firth=fit.spec.firth,
        _has_named_inputs=lineage.inputs[:1] != ["x0"],
        _lr_test_restriction=_FIRTH_LR_TEST_RESTRICTION if fit.spec.firth else lr_test_restriction,
        _brant_tests=compute_brant_tests(fit, sampling, rank, feature_groups, interactions),
        _interactions=interactions,
        _is_weighted=bool(fit.weights.min() < fit.weights.max()),
        **compute_ranking_statistics(fit),
        **statistics,
    )
    if ci == "profile":
        summary = _add_profile_results(summary, ProfileLikelihood(fit, identification), terms)
    elif sampling.cov_type == "quasi":
        summary = _add_f_tests(summary, ProfileLikelihood(fit, identification), terms)
    return replace(
        summary,
        notes=notes.create_notes(summary, fit, sampling, lineage, constant_combination is not None),
    )


def _find_missing_std_errs(
    fit: Fit, identification: Identification, terms: Terms, covariance: Covariance
) -> dict[str, Any]:
    """Map each reason for a missing standard error, as `Summary` names it, to a mask of terms."""
    contrasts = terms.contrasts
    is_collinear = identification.null_model_inverse.find_undetermined(contrasts)
    is_undetermined = is_collinear | identification.inverse.find_undetermined(contrasts)
    is_fixed = abs(contrasts) @ fit.is_free.astype(float) == 0
    is_constrained = abs(contrasts) @ (fit.is_free & ~identification.is_at_bound).astype(float) == 0
    is_understated = covariance.find_understated() | (covariance.compute_variances() < 0)
    return {
        "unidentified": is_collinear,
        "separated": is_undetermined & ~is_collinear,
        "fixed": is_fixed,
        "at_bound": is_constrained & ~is_fixed,
        "too_few_clusters": is_understated & ~is_undetermined & ~is_constrained,
    }


def _get_term_groups(
    terms: Terms, lineage: Lineage, constant_combination: NDArray[Any] | None
) -> list[str | None]:
    groups: list[str | None] = [feature.group for feature in lineage.features]
    if constant_combination is not None:
        used_indices = np.flatnonzero(
            abs(constant_combination) > 1e-6 * abs(constant_combination).max()
        )
        if len(used_indices) == 1:  # a column of ones is an intercept, and has no odds ratio
            groups[used_indices[0]] = None
    return [None if column < 0 else groups[column] for column in terms.columns]


def _add_profile_results(summary: Summary, profile: ProfileLikelihood, terms: Terms) -> Summary:
    """Add the profile intervals and tests. A summary stores no rows, so it cannot refit later."""
    limits = np.full((2, len(terms.names)), np.nan)
    tests = [NO_TEST] * len(terms.names)
    for row in np.flatnonzero(~np.isnan(summary.std_err)):
        contrast = terms.contrasts[[row]].toarray()
        limits[:, row] = profile.compute_interval(contrast, summary.alpha)
        tests[row] = profile.compute_lr_test(contrast)
    statistics, _, p_values = np.transpose(tests)
    z = np.copysign(np.sqrt(statistics), summary.coef)
    columns = {"z": z, "p_value": p_values, "ci_low": limits[0], "ci_high": limits[1]}

    def compute_joint_test(rows: list[int]) -> HypothesisTest:
        return tests[rows[0]] if len(rows) == 1 else _compute_lr_test(summary, profile, terms, rows)

    group_tests = summary._test_groups(compute_joint_test)
    return replace(summary, _profile_columns=columns, _profile_tests=group_tests)


def _add_f_tests(summary: Summary, profile: ProfileLikelihood, terms: Terms) -> Summary:
    """Refit without each group of terms, and store the F tests for `term_tests`."""
    tests = [
        (name, compute_f_test(test.statistic, test.df, summary.deviance, summary.residual_df))
        for name, test in summary._test_groups(partial(_compute_lr_test, summary, profile, terms))
    ]
    return replace(summary, _profile_tests=tests)


def _compute_lr_test(
    summary: Summary, profile: ProfileLikelihood, terms: Terms, rows: list[int]
) -> HypothesisTest:
    """Test that the identified combinations of the table's `rows` are zero."""
    basis = summary._covariance.map(lambda part: part[rows]).compute_testable_basis()
    return profile.compute_lr_test(basis @ terms.contrasts[rows]) if len(basis) else NO_TEST
