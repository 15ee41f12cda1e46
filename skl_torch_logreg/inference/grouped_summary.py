"""Building the `Summary` of a model with random intercepts or strata."""

import math
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..grouped.base import GroupedEstimator
from ..grouped.conditional import TorchConditionalClassifier
from ..grouped.mixed_problem import MixedProblem
from ..grouped.table import GroupedTable
from ..objective.result import Status
from ..problem.dataset import LocalDataset
from ..problem.devices import CPU, isolate_torch_modes
from ..problem.spec import ModelSpecification
from ..solvers.generalized_inverse import GeneralizedInverse
from .covariance.factored_matrix import Covariance, HypothesisTest
from .covariance.sampling_design import SamplingDesign
from .model.terms import ClassOrder
from .preprocessing.feature_lineage import Lineage, validate_categories
from .reporting import notes
from .results.predictor import Predictor
from .summary import Summary

_LOGISTIC_VARIANCE = math.pi**2 / 3
_MAX_LOG_LIKELIHOOD_CHANGE = 0.005
_MAX_ITERATIONS = 100


@dataclass
class _Refit:
    """The rows of the matrices are the features that are not offsets, and then any intercept."""

    title: str
    coef: NDArray[Any]
    root: NDArray[Any]
    null_space: NDArray[Any]
    log_likelihood: float
    notes: list[str]
    statistics: dict[str, Any]
    variance_count: int = 0
    separating_columns: list[int] = field(default_factory=list)


def summarize_grouped(
    estimator: GroupedEstimator,
    lineage: Lineage,
    data: tuple[Any, Any, Any, Any],
    weight_type: str,
    alpha: float,
    reference: Any,
) -> Summary:
    """`data` has X, the estimator's input, y and the weights."""
    X, features, y, sample_weight = data
    table = estimator._read_table(features)
    layout = table.layout
    dataset = estimator._read_targets(table, y, sample_weight)
    lineage.features = [lineage.features[index] for index in layout.feature_indices]
    validate_categories(X, lineage)
    sampling = SamplingDesign.read(dataset, None, "nonrobust", weight_type, None, None)
    is_conditional = isinstance(estimator, TorchConditionalClassifier)
    if sampling.is_survey or (is_conditional and sample_weight is not None):
        raise ValueError(
            "Random intercepts take only weights that count observations, and strata take none."
        )
    labels = estimator.classes_.tolist()
    order = ClassOrder.from_classes(labels, y if dataset.proportions is None else None, reference)
    sign = 1 if order.labels == labels else -1
    table.validate_finite()
    with isolate_torch_modes(CPU, dataset):
        if isinstance(estimator, TorchConditionalClassifier):
            refit = _refit_conditional(estimator, table, dataset)
        else:
            refit = _refit_mixed(estimator, table, dataset, sign, alpha)
    feature_count = len(table.features)
    constants = ["intercept"] * (len(refit.coef) - feature_count)

    def to_terms(values: NDArray[Any], offset_value: float = 0.0) -> NDArray[Any]:
        slopes = layout.insert_offsets(values[:feature_count], offset_value)
        return np.concatenate((values[feature_count:], slopes))

    names = constants + [feature.name for feature in lineage.features]
    root = to_terms(refit.root)
    covariance = Covariance(root, np.ones(root.shape[1]), to_terms(refit.null_space), root[:, :0])
    is_unidentified = covariance.find_undetermined()
    directions = to_terms(np.eye(len(refit.coef))[:, refit.separating_columns])
    directions *= np.linalg.norm(root, axis=1, keepdims=True) + 1
    covariance = replace(covariance, null_space=np.hstack((covariance.null_space, directions)))
    is_fixed = to_terms(np.zeros(len(refit.coef)), 1.0) > 0
    std_err = np.where(is_fixed, np.nan, covariance.compute_std_errs())
    coef = np.append(getattr(estimator, "intercept_", [])[: len(constants)], estimator.coef_)
    if (abs(coef - to_terms(refit.coef)) > 0.1 * std_err).any() or not (
        abs(refit.log_likelihood - estimator.log_likelihood_) < _MAX_LOG_LIKELIHOOD_CHANGE
    ):
        raise ValueError(
            "The model was not fitted to this data, or did not converge. Pass the X, y and "
            "sample_weight that were passed to fit, or refit with a larger max_iter."
        )
    spec = ModelSpecification(alpha=estimator._fit_params["alpha"])
    param_count = len(refit.coef) - refit.null_space.shape[1] + refit.variance_count
    param_count -= spec.alpha * np.square(refit.root[:feature_count]).sum()
    row_count = float(dataset.compute_class_totals().sum())
    term_columns = np.array([-1] * len(constants) + layout.feature_indices, int)
    predictor = Predictor.create("binary", layout.columns, term_columns, order, lineage)
    summary = Summary(
        title=notes.create_binary_title(refit.title, order),
        notes=[],
        terms=names,
        term_groups=[None] * len(constants) + [feature.group for feature in lineage.features],
        reference_levels=lineage.reference_levels,
        coef=sign * coef,
        std_err=std_err,
        unidentified=list(compress(names, is_unidentified)),
        separated=list(compress(names, directions.any(1) & ~is_unidentified)),
        fixed=list(compress(names, is_fixed)),
        at_bound=[],
        too_few_clusters=[],
        interval_kind="posterior" if spec.alpha else "confidence",
        ci="wald",
        alpha=alpha,
        cov_type="nonrobust",
        weight_type=sampling.weight_type,
        reference=order.reference,
        modelled_class=order.labels[1],
        n_observations=row_count,
        n_params=float(param_count),
        log_likelihood=estimator.log_likelihood_,
        aic=2 * (param_count - estimator.log_likelihood_),
        bic=math.log(row_count) * param_count - 2 * estimator.log_likelihood_,
        _covariance=covariance,
        _predictor=replace(predictor, grouping_indices=tuple(layout.grouping_indices)),
        _lr_test_restriction="its rows are grouped",
        _brant_tests="It is not ordinal.",
        _interactions=lineage.find_interactions(),
        **refit.statistics,
    )
    common_notes = notes.create_common_notes(summary, labels, lineage)
    interval_note = notes.create_interval_note(summary, spec)
    return replace(summary, notes=[interval_note, *refit.notes, *common_notes])


def _refit_conditional(
    estimator: TorchConditionalClassifier, table: GroupedTable, dataset: LocalDataset
) -> _Refit:
    likelihood = estimator._create_likelihood(table, dataset, CPU)
    result = likelihood.maximize(ModelSpecification.tol, _MAX_ITERATIONS)
    optimum = likelihood.optimum
    root = GeneralizedInverse(optimum.state, np.ones(len(optimum.params), bool)).root
    informative_count = sum(block.columns.shape[2] for block in likelihood.blocks)
    texts = [f"The likelihood is conditional on the cases in {informative_count:,} strata."]
    if omitted_count := likelihood.stratum_count - informative_count:
        texts[0] += f" {omitted_count:,} more have only one class, and so no information."
    if likelihood.basis.null_space.size:
        texts.append("A term that is constant within every stratum is collinear with the strata.")
    loss, null_loss = -likelihood.compute_log_likelihood(), float(likelihood.start.value)
    statistics = {"deviance": 2 * loss, "null_deviance": 2 * null_loss}
    if null_loss:
        statistics["pseudo_r2"] = 1 - loss / null_loss
    if len(optimum.params) and not estimator._fit_params["alpha"]:
        test = HypothesisTest.from_statistic(max(2 * (null_loss - loss), 0), len(optimum.params))
        statistics.update(lr_statistic=test.statistic, lr_df=test.df, lr_p_value=test.p_value)
    return _Refit(
        "Conditional logistic regression",
        result.coef[0],
        likelihood.basis.matrix @ root,
        likelihood.basis.null_space,
        -loss,
        texts,
        statistics,
        separating_columns=list(result.separating_columns),
    )


def _refit_mixed(
    estimator: Any, table: GroupedTable, dataset: LocalDataset, sign: int, alpha: float
) -> _Refit:
    problem = MixedProblem(table, dataset, estimator._fit_params, CPU)
    if problem.fit_without_effects().status is Status.SEPARATED:
        raise ValueError(
            "The classes are separated, so no finite estimate exists. Use a penalty (alpha > 0), "
            "or remove the features that the warning of fit names."
        )
    coef = estimator.coef_[0, ~table.layout.is_offset]
    problem.start(coef, estimator.intercept_, estimator.random_std_, estimator.quadrature_points_)
    fit = problem.fit
    fit.maximize(ModelSpecification.tol, _MAX_ITERATIONS)
    stds = estimator.random_std_
    total_variance = np.square(stds).sum() + _LOGISTIC_VARIANCE
    std_errs = problem.split_levels(fit.point.state.hessian.compute_variances()[0].sqrt())
    limits = problem.compute_std_limits(ndtri(1 - alpha / 2))
    deviations = {}
    effects = {}
    for index, name in enumerate(table.layout.grouping_names):
        levels = estimator.levels_[index].copy()
        deviations[name] = (
            stds[index],
            *limits[index],
            stds[index] ** 2 / total_variance,
            len(levels),
        )
        effects[name] = levels, sign * estimator.random_effects_[index], std_errs[index]
    method = f"adaptive quadrature at {estimator.quadrature_points_} points"
    if estimator.quadrature_points_ == 1:
        method = "Laplace's approximation, which is biased if the levels have few rows"
    texts = [
        f"The random intercepts are integrated out by {method}. Odds ratios compare rows of the "
        "same levels. The intervals of the standard deviations are from the profile likelihood."
    ]
    texts += [
        f"The variance of {name} is estimated as zero: its levels differ no more than by chance."
        for name in compress(deviations, stds == 0)
    ]
    uncentering = problem.uncentering[: problem.uncentering.shape[1]]
    icc = float(np.square(stds).sum() / total_variance)
    return _Refit(
        "Logistic regression with random intercepts",
        uncentering @ fit.get_coef(),
        uncentering @ fit.compute_covariance_root(),
        uncentering @ fit.basis.null_space,
        problem.compute_log_likelihood(),
        texts,
        {"icc": icc, "_deviations": deviations, "_effects": effects},
        len(stds),
    )
