"""The entry point that computes the coefficient table of a fitted model."""

from numbers import Real
from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from ..grouped.base import GroupedEstimator
from ..problem.devices import CPU, isolate_torch_modes
from ..problem.features import require_in_process
from ..type_aliases import Features, Label
from .covariance.sampling_design import SamplingDesign, read_subpopulation, select_rows
from .grouped_summary import summarize_grouped
from .model.fit import Fit, read_training_dataset
from .model.terms import ClassOrder
from .preprocessing.feature_lineage import Lineage, get_input_names, validate_categories
from .preprocessing.pipelines import split_pipeline, transform_features, validate_steps
from .request_validation import validate_estimator, validate_fit
from .summary import Summary
from .summary_builder import build_summary

_OPTION_VALUES = {
    "cov_type": ("auto", "nonrobust", "HC0", "HC1", "HC3", "cluster", "quasi"),
    "weight_type": ("auto", "frequency", "sampling"),
    "ci": ("auto", "wald", "profile"),
}


def summarize(
    model: BaseEstimator,
    X: Features,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_type: str = "auto",
    cov_type: str = "auto",
    groups: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    subpopulation: ArrayLike | None = None,
    ci: str = "auto",
    alpha: float = 0.05,
    reference: Label = None,
) -> Summary:
    """Compute standard errors, intervals, p-values and measures of fit for a fitted model.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted estimator of this package that is not multilabel, or a Pipeline that ends in one.
        With `alpha=0` it gets confidence intervals and p-values; with an L2 penalty,
        Laplace posterior intervals.
    X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
        The features, as passed to `fit`. With `subpopulation`, X, y and `sample_weight` are those
        of the whole sample.
    y : array-like of shape (n_samples,)
        The targets, as passed to `fit`.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights, as passed to `fit`.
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
    subpopulation : array-like of bool, of shape (n_samples,), default=None
        The rows that the model was fitted to. The other rows contribute only their `groups` and
        `strata` to a survey's design, so their X, y and `sample_weight` may be missing.
    ci : {"auto", "wald", "profile"}, default="auto"
        The kind of interval. "profile" gives profile-likelihood intervals and likelihood-ratio
        p-values. "auto" means "profile" for `firth=True`, and otherwise "wald".
    alpha : float, default=0.05
        The confidence level of the intervals is 1 - alpha.
    reference : label, default=None
        The class that the others are compared with, in a binary or multinomial model. None is the
        first category of a categorical `y`, and otherwise the first of `classes_`.

    Returns
    -------
    Summary
        The coefficient table, which also gives tests and effects. Print it to read it.

    Raises
    ------
    ValueError
        If the results would be invalid: for example under an L1 penalty, after a step that learns
        from y, or on data for which the model is not the optimum.

    Examples
    --------
    The event occurs in 2 of 10 unexposed rows, and in 5 of 10 exposed ones.

    >>> from skl_torch_logreg import LogisticRegression, summarize
    >>> X, y = [[0]] * 10 + [[1]] * 10, [1] * 2 + [0] * 8 + [1] * 5 + [0] * 5
    >>> summary = summarize(LogisticRegression(alpha=0).fit(X, y), X, y)
    >>> summary.to_frame().loc["x0", ["odds_ratio", "std_err", "p_value"]].round(2).tolist()
    [4.0, 1.01, 0.17]
    """
    _validate_options(alpha, cov_type=cov_type, weight_type=weight_type, ci=ci)
    transformers, estimator = split_pipeline(model, accepts_grouped=True)
    is_grouped = isinstance(estimator, GroupedEstimator)
    if not is_grouped:
        validate_estimator(estimator)
    elif not (cov_type in ("auto", "nonrobust") and ci != "profile" and groups is strata is None):
        raise ValueError(
            f"{type(estimator).__name__} models the groups itself, and has Wald intervals. Leave "
            "cov_type, groups, strata and ci at their defaults."
        )
    X = require_in_process(X, "summarize")
    if subpopulation is not None:
        subpopulation = read_subpopulation(subpopulation)
        X = select_rows(X, subpopulation, "X")
        y = select_rows(y, subpopulation, "y")
        sample_weight = select_rows(sample_weight, subpopulation, "sample_weight")
    validate_steps(transformers, X, y)
    features = transform_features(transformers, X, estimator._get_columns())
    lineage = Lineage(transformers, get_input_names(X, transformers), estimator._get_columns())
    if is_grouped:
        data = X, features, y, sample_weight
        return summarize_grouped(estimator, lineage, data, weight_type, float(alpha), reference)
    dataset = read_training_dataset(estimator, features, y, sample_weight, "summarize")
    validate_categories(X, lineage)
    sampling = SamplingDesign.read(dataset, subpopulation, cov_type, weight_type, groups, strata)
    with estimator._explain_numeric_errors(dataset), isolate_torch_modes(CPU, dataset):
        fit = Fit(estimator, sampling.dataset, estimator._create_spec(dataset))
        if ci == "auto":
            ci = "profile" if fit.spec.firth else "wald"
        validate_fit(fit, sampling, ci)
        order = ClassOrder.resolve(fit, y, reference)
        return build_summary(fit, sampling, lineage, order, ci, float(alpha))


def _validate_options(alpha: Any, **options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, str) or value not in _OPTION_VALUES[name]:
            raise ValueError(f"{name} must be one of {_OPTION_VALUES[name]}. Got {value!r}.")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ValueError(f"alpha must lie strictly between 0 and 1. Got {alpha!r}.")
