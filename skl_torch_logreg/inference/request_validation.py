"""Rejecting the models and options for which standard errors would be invalid."""

from ..estimators.base import LogisticEstimator
from ..objective.links import LogisticLink
from ..problem.devices import CPU
from ..problem.memory import require_memory
from .covariance.sampling_design import SamplingDesign
from .model.fit import Fit

_BYTES_PER_ENTRY = 56  # of the covariance matrix: about seven float64 arrays of its size coexist


def validate_estimator(estimator: LogisticEstimator) -> None:
    if estimator._get_link() is not LogisticLink:
        raise ValueError(
            "A multilabel or one-vs-rest model is several binary models, each with a separate "
            "table. Fit and summarize one label at a time."
        )
    coef, intercept = estimator._get_affine_parameters()
    param_count = coef.shape[0] * coef.shape[1] + len(intercept)
    subject = f"The covariance matrix of {param_count:,} parameters"
    require_memory(
        _BYTES_PER_ENTRY * param_count**2, CPU, subject, "Use fewer features or classes."
    )


def validate_fit(fit: Fit, sampling: SamplingDesign, ci: str) -> None:
    if sampling.cov_type == "quasi":
        _validate_quasi(fit, sampling, ci)
    if fit.objective.penalty.lasso is not None:
        raise ValueError(
            "An L1 or elastic-net fit has no valid standard errors, because the penalty selected "
            "the features. Refit the selected features with alpha=0 on rows that were not used for "
            "the selection, or use l1_ratio=0 for posterior intervals."
        )
    is_maximum_likelihood = not (fit.is_penalized or fit.spec.firth)
    if fit.is_class_weighted and not (is_maximum_likelihood and sampling.is_robust):
        raise ValueError(
            "class_weight does not count observations, so the usual standard errors would be "
            "wrong. Refit without it, or pass cov_type='HC0' for a fit with alpha=0 and "
            "firth=False."
        )
    if sampling.is_survey and not is_maximum_likelihood:
        raise ValueError(
            "Sampling weights and strata need a maximum-likelihood fit, and weights that are not "
            "integers are treated as sampling weights. Refit with alpha=0 and firth=False, or "
            "pass weight_type='frequency' if the weights do count observations."
        )
    if sampling.lacks_variance and (ci == "profile" or not is_maximum_likelihood):
        raise ValueError(
            "Proportions without numbers of trials have no known variance. They get robust errors, "
            "which need alpha=0, firth=False and ci='wald'. Otherwise fit with the trials as "
            "sample_weight, or pass cov_type='nonrobust' to treat each row as one binomial trial."
        )
    if sampling.is_robust and not is_maximum_likelihood:
        raise ValueError(
            f"cov_type={sampling.cov_type!r} needs a maximum-likelihood fit. Refit with alpha=0 "
            "and firth=False, or use cov_type='nonrobust'."
        )
    if ci == "profile" and (fit.is_penalized or sampling.is_robust):
        raise ValueError(
            "ci='profile' relies on the likelihood itself, so it cannot be combined with a "
            "penalty, a robust cov_type or sampling weights. Use ci='wald'."
        )


def find_lr_test_restriction(fit: Fit, sampling: SamplingDesign, is_at_bound: bool) -> str | None:
    """Return why the deviance of `fit` cannot be compared with another's, or None."""
    reasons = {
        "it is penalised": fit.is_penalized,
        "its weights do not count observations": sampling.is_survey or fit.is_class_weighted,
        "its rows are clustered": bool(sampling.clusterings),
        "its proportions have no numbers of trials": sampling.lacks_variance,
        "a coefficient is at a bound": is_at_bound,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _validate_quasi(fit: Fit, sampling: SamplingDesign, ci: str) -> None:
    """Raise ValueError if `cov_type="quasi"` does not apply to this fit."""
    if fit.dataset.proportions is None:
        raise ValueError(
            "cov_type='quasi' needs grouped counts, because single outcomes do not identify a "
            "dispersion. Fit with target_type='proportions' and the numbers of trials as "
            "sample_weight, or use cov_type='cluster' with groups."
        )
    if sampling.is_survey:
        raise ValueError(
            "cov_type='quasi' cannot be combined with strata or sampling weights, whose "
            "design-based errors already allow for overdispersion. If sample_weight holds numbers "
            "of trials that are not integers, pass weight_type='frequency'."
        )
    if fit.is_penalized or fit.spec.firth or fit.is_class_weighted:
        raise ValueError(
            "cov_type='quasi' needs a maximum-likelihood fit. Refit with alpha=0, firth=False and "
            "class_weight=None."
        )
    if ci == "profile":
        raise ValueError(
            "ci='profile' needs a likelihood, which cov_type='quasi' does not have. Use ci='wald'. "
            "term_tests() then gives F tests of the deviance."
        )
