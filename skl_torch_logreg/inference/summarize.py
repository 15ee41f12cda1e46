"""The entry point that computes the coefficient table of a fitted model."""

from numbers import Real
from typing import Any

from .summary import Summary

_OPTION_VALUES = {
    "cov_type": ("auto", "nonrobust", "HC0", "HC1", "HC3", "cluster", "quasi"),
    "weight_type": ("auto", "frequency", "sampling"),
    "ci": ("auto", "wald", "profile"),
}


def summarize(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    weight_type: str = "auto",
    cov_type: str = "auto",
    groups: Any = None,
    strata: Any = None,
    subpopulation: Any = None,
    ci: str = "auto",
    alpha: float = 0.05,
    reference: Any = None,
) -> Summary:
    """Standard errors, intervals, p-values and measures of fit for a fitted model.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted binary, multinomial or ordinal estimator of this package, or a Pipeline that ends
        in one. With `alpha=0` it gets confidence intervals and p-values; with an L2 penalty,
        Laplace posterior intervals.
    X : array-like, data frame, sparse matrix or tensor of shape (n_samples, n_features)
    y : array-like of shape (n_samples,)
    sample_weight : array-like of shape (n_samples,), default=None
        X, y and `sample_weight` as passed to `fit`. With `subpopulation`, for the whole sample.
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
        A frequency weight of k counts a row k times. Sampling weights, from a survey or from
        inverse probabilities, get design-based errors. "auto" selects "sampling" if there are
        `strata` or non-integer weights, and "frequency" for weights of 0 and 1 or for the trials of
        proportions. For any other integer weights it raises a ValueError.
    cov_type : {"auto", "nonrobust", "HC0", "HC1", "HC3", "cluster", "quasi"}, default="auto"
        The inverse of the information, or a sandwich over rows or over `groups`. For proportions,
        "quasi" multiplies that inverse by the dispersion, as R's quasibinomial family does.
        "auto" means "HC0" for proportions without numbers of trials, and otherwise "nonrobust".
    groups : array-like of shape (n_samples,) or (n_samples, 2), default=None
        Each row's cluster, or its two clusters, for `cov_type="cluster"`. In a survey, its primary
        sampling unit.
    strata : array-like of shape (n_samples,), default=None
        Each row's stratum in a survey.
    subpopulation : boolean array-like of shape (n_samples,), default=None
        The rows that the model was fitted to. The other rows contribute only their `groups` and
        `strata` to a survey's design, so their X, y and `sample_weight` may be missing.
    ci : {"auto", "wald", "profile"}, default="auto"
        "profile" gives profile-likelihood intervals and likelihood-ratio p-values. "auto" means
        "profile" for `firth=True`, and otherwise "wald".
    alpha : float, default=0.05
        The confidence level of the intervals is 1 - alpha.
    reference : label, default=None
        The class that the others are compared with, in a binary or multinomial model. None is the
        first category of a categorical `y`, and otherwise the first of `classes_`.

    Returns
    -------
    Summary

    Raises
    ------
    ValueError
        If the results would be invalid: for example under an L1 penalty, after a step that learns
        from y, or on data for which the model is not the optimum.
    """
    _validate_options(alpha, cov_type=cov_type, weight_type=weight_type, ci=ci)
    # The builder imports slow parts of scikit-learn, which most fits never need.
    from .summary_builder import build_summary

    design_options = {
        "cov_type": cov_type,
        "weight_type": weight_type,
        "groups": groups,
        "strata": strata,
    }
    return build_summary(
        model, X, y, sample_weight, subpopulation, design_options, ci, float(alpha), reference
    )


def _validate_options(alpha: Any, **options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, str) or value not in _OPTION_VALUES[name]:
            raise ValueError(f"{name} must be one of {_OPTION_VALUES[name]}. Got {value!r}.")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ValueError(f"alpha must lie strictly between 0 and 1. Got {alpha!r}.")
