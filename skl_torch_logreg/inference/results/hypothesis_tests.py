"""Wald and likelihood-ratio tests of several coefficients of a summary."""

from functools import partial
from typing import Any

from ...estimators.convergence import format_list
from ..covariance.dispersion import compute_f_test
from ..covariance.factored_matrix import NO_TEST, HypothesisTest
from .estimates import Estimates, format_term, index_groups


def compute_term_tests(summary: Estimates) -> list[tuple[str, HypothesisTest]]:
    _require_p_values(summary)
    if summary._profile_tests is not None:
        return summary._profile_tests
    return summary._test_groups(partial(_test_rows, summary), summary._covariance.residual_df)


def compute_wald_test(summary: Estimates, terms: Any) -> HypothesisTest:
    _require_p_values(summary)
    if summary._is_firth and summary.ci == "profile":
        raise ValueError(
            "Wald tests mislead on the sparse data for which Firth's correction is used. "
            "term_tests() gives penalised likelihood-ratio tests. To get Wald's regardless, pass "
            "ci='wald' to summarize."
        )
    rows = _find_rows(summary, terms)
    untestable = summary._find_untestable_rows()
    if untestable_terms := [
        f"{format_term(summary.terms[row])} ({untestable[row]})"
        for row in rows
        if row in untestable
    ]:
        raise ValueError(
            "A Wald test needs standard errors, which these terms lack: "
            f"{format_list(untestable_terms)}. The notes under the table give the reasons."
        )
    if (result := _test_rows(summary, rows)) is NO_TEST:
        raise ValueError(
            f"The data cannot test these {len(rows)} coefficients together: they are collinear "
            "with other terms, or there are too few clusters."
        )
    return result


def compute_lr_test(larger: Estimates, smaller: Estimates) -> HypothesisTest:
    if not isinstance(smaller, Estimates):
        raise ValueError(
            f"lr_test takes the smaller model's Summary. Got {type(smaller).__name__}."
        )
    for role, summary in (("larger", larger), ("smaller", smaller)):
        if summary._lr_test_restriction is not None:
            raise ValueError(
                f"The {role} model has no likelihood-ratio test, because "
                f"{summary._lr_test_restriction}. Use wald_test or term_tests instead."
            )
    if smaller.cov_type == "quasi" != larger.cov_type:
        raise ValueError(
            f"The smaller model has cov_type='quasi', but the larger has {larger.cov_type!r}. An F "
            "test takes its dispersion from the larger model, so pass cov_type='quasi' for it too."
        )
    _require_nested(larger, smaller)
    deviance_change = smaller.deviance - larger.deviance
    df = round(larger.n_params - smaller.n_params)
    if larger.cov_type == "quasi":
        return compute_f_test(max(deviance_change, 0.0), df, larger.deviance, larger.residual_df)
    return HypothesisTest.from_statistic(max(deviance_change, 0.0), df)


def _require_nested(larger: Estimates, smaller: Estimates) -> None:
    larger_predictor = larger._predictor
    smaller_predictor = smaller._predictor
    assert larger._sketch is not None and smaller._sketch is not None
    # The likelihood is invariant to the reference class, but not to the order of ordinal levels.
    container_type = list if larger_predictor.family == "ordinal" else set
    larger_outcome = larger_predictor.family, container_type(larger_predictor.classes)
    smaller_outcome = smaller_predictor.family, container_type(smaller_predictor.classes)
    if larger_outcome != smaller_outcome or not larger._sketch.has_same_rows(smaller._sketch):
        raise ValueError(
            "The two models must be of one family, and fitted to the same rows and outcome, in the "
            f"same order and with the same weights. They have {larger.n_observations:,.10g} and "
            f"{smaller.n_observations:,.10g} observations."
        )
    if larger.n_params <= smaller.n_params:
        raise ValueError(
            f"The argument must be the smaller model, but it has {smaller.n_params:g} parameters "
            f"and this one has {larger.n_params:g}."
        )
    extra_inputs = [
        name for name in smaller_predictor.used_inputs if name not in larger_predictor.used_inputs
    ]
    is_named = larger._has_named_inputs and smaller._has_named_inputs
    if not larger._sketch.contains(smaller._sketch):
        reason = "its logits are not in the span of the larger model's columns"
        if extra_inputs and is_named:
            reason = f"it uses {format_list(extra_inputs)}"
    elif smaller.deviance < larger.deviance * (1 - 1e-5):
        reason = "it fits better"
    else:
        return
    raise ValueError(
        f"The smaller model is not nested in the larger: {reason}. Compare them by aic or bic."
    )


def _require_p_values(summary: Estimates) -> None:
    if summary.interval_kind == "posterior":
        raise ValueError("A penalised fit has no p-values. Refit with alpha=0.")


def _test_rows(summary: Estimates, rows: list[int]) -> HypothesisTest:
    return summary._covariance.map(lambda part: part[rows]).compute_wald_test(summary.coef[rows])


def _find_rows(summary: Estimates, terms: Any) -> list[int]:
    """Return the row indices for `terms`. A name selects a group, a row, or a row per class."""
    rows_by_name: dict[Any, list[int]] = {}
    for row, term in enumerate(summary.terms):
        for name in (term, term[1]) if isinstance(term, tuple) else (term,):
            rows_by_name.setdefault(name, []).append(row)
    rows_by_name |= index_groups(summary.term_groups)
    names = [terms] if isinstance(terms, str | tuple) and terms in rows_by_name else terms
    names = [names] if isinstance(names, str) else list(names)
    if not names or (unknown_names := [name for name in names if name not in rows_by_name]):
        raise ValueError(
            f"{unknown_names if names else names} does not name terms of the model, which are "
            f"{format_list(list(index_groups(summary.term_groups)))}."
        )
    return sorted({row for name in names for row in rows_by_name[name]})
