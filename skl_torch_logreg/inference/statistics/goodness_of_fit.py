"""Goodness-of-fit statistics: likelihood, deviance, information criteria and concordance."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import entr
from torch.nn.functional import pad

from ...metrics import concordance, ks_statistic
from ...objective.penalty import Penalty
from ...objective.tolerance import Tolerance
from ...problem.targets import compute_log_multinomial_coefficient
from ...solvers.driver import Solver
from ...solvers.factorization import MIN_PIVOT
from ...solvers.generalized_inverse import GeneralizedInverse, compute_squared_row_norms
from ...solvers.objective import Objective
from ..covariance.dispersion import compute_dispersion, compute_f_test
from ..covariance.factored_matrix import HypothesisTest
from ..covariance.sampling_design import SamplingDesign
from ..model.fit import Fit
from ..model.identification import Identification

_NULL_TOLERANCE = Tolerance(1e-12)
_MAX_NULL_ITERATIONS = 100


def compute_fit_statistics(
    fit: Fit,
    identification: Identification,
    sampling: SamplingDesign,
    constant_combination: NDArray[Any] | None,
    has_lr_test: bool,
) -> dict[str, Any]:
    """Return the statistics, keyed by the attribute names of `Summary`."""
    rank = identification.rank
    # Each penalised parameter counts by the fraction of its information that is from the data.
    param_count = rank - float(fit.ridge @ compute_squared_row_norms(identification.inverse.root))
    dispersion, deviance_df = compute_dispersion(fit, sampling, param_count)
    statistics = {"n_params": param_count, "dispersion": dispersion, "_deviance_df": deviance_df}
    if fit.is_class_weighted:  # a class-weighted objective is not a likelihood
        return statistics
    has_constant = fit.spec.fit_intercept or constant_combination is not None
    loss = fit.weight_unit * fit.likelihood.compute_loss()
    null_loss = fit.weight_unit * _compute_null_loss(fit, has_constant)
    statistics["pseudo_r2"] = 1 - loss / null_loss
    if sampling.is_survey:  # only a ratio is invariant to the scale of the weights
        return statistics
    saturated_loss, log_multinomial_coefficient = _compute_grouped_constants(fit)
    deviance = 2 * (loss - saturated_loss)
    statistics.update(deviance=deviance, null_deviance=2 * (null_loss - saturated_loss))
    is_quasi = sampling.cov_type == "quasi"
    if not (is_quasi or sampling.lacks_variance):  # these assume the binomial variance
        log_likelihood = log_multinomial_coefficient - loss
        statistics["log_likelihood"] = log_likelihood
        statistics["aic"] = 2 * (param_count - log_likelihood)
        statistics["bic"] = math.log(fit.n_observations) * param_count - 2 * log_likelihood
    null_param_count = len(fit.classes) - 1 if has_constant else 0
    if has_lr_test and (df := rank - null_param_count) > 0:
        deviance_change = statistics["null_deviance"] - deviance
        if fit.spec.firth:
            deviance_change = _compute_firth_lr_statistic(fit, rank, constant_combination)
        test = HypothesisTest.from_statistic(max(deviance_change, 0), df)
        if is_quasi:
            test = compute_f_test(test.statistic, df, deviance, deviance_df)
        statistics.update(lr_statistic=test.statistic, lr_df=df, lr_p_value=test.p_value)
    return statistics


def _compute_grouped_constants(fit: Fit) -> tuple[float, float]:
    """For proportions, return the saturated model's loss and the log multinomial coefficient.

    These constants make the deviance and the likelihood equal those of R's binomial family.
    """
    if (proportions := fit.dataset.proportions) is None:
        return 0.0, 0.0
    log_coefficient = compute_log_multinomial_coefficient(fit.weights, proportions) or 0.0
    return float(fit.weights @ entr(proportions).sum(1)), log_coefficient


def compute_ranking_statistics(fit: Fit) -> dict[str, Any]:
    if len(fit.dataset.classes) != 2 or not fit.dataset.compute_class_totals().all():
        return {}
    is_event = (fit.data.shard.loss.labels == 1).numpy()
    logits = fit.likelihood.logits[:, 0].numpy()
    weights = fit.dataset.weights
    if fit.dataset.proportions is not None:  # expand each row into one weighted row for each class
        weights = (fit.dataset.proportions.T * fit.weights).ravel()
        is_event = np.repeat([False, True], len(logits))
        logits = np.tile(logits, 2)
    return {
        "concordance": concordance(is_event, logits, sample_weight=weights),
        "ks": ks_statistic(is_event, logits, sample_weight=weights),
    }


def find_constant_combination(fit: Fit) -> NDArray[Any] | None:
    """For a model without an intercept, find the combination of columns that is 1 in every row.

    That is a column of ones, or the indicators of all a category's levels. Return None if there is
    none.
    """
    if fit.spec.fit_intercept:
        return None
    layout = fit.data.layout
    shard = fit.data.shard
    weights = shard.loss.apply_sample_weight(torch.ones(shard.design.shape[0], 1).double())
    gram = shard.design.compute_grams(weights)[0].numpy()
    is_free = fit.is_free[: layout.coef_count : layout.output_count]
    combination = GeneralizedInverse(gram[:-1, :-1], is_free).solve(gram[-1, :-1])
    unexplained_fraction = 1 - combination @ gram[-1, :-1] / gram[-1, -1]
    return combination if unexplained_fraction < MIN_PIVOT[torch.float64] else None


def _compute_null_loss(fit: Fit, has_constant: bool) -> float:
    """As in R, the null model keeps the intercepts, if there are any, and the offsets."""
    offsets = torch.where(torch.from_numpy(fit.is_free), 0.0, fit.params)
    if not has_constant:
        return (
            Objective(fit.data, Penalty(torch.zeros_like(offsets)))
            .evaluate(offsets - fit.prior)
            .value
        )
    if not offsets.any():
        return fit.objective.null_value
    layout = fit.data.layout
    layout = replace(layout, intercept_count=layout.intercept_count or layout.output_count)
    data = replace(fit.data, layout=layout, shard=replace(fit.data.shard, layout=layout))
    coef = (offsets - fit.prior)[: layout.coef_count]
    lower, upper = (
        pad(coef, (0, layout.intercept_count), value=sign * math.inf) for sign in (-1, 1)
    )
    penalty = Penalty(torch.zeros_like(lower), bounds=(lower, upper))
    solver = Solver(Objective(data, penalty), _NULL_TOLERANCE)
    solver.run(_MAX_NULL_ITERATIONS)
    return solver.state.value


def _compute_firth_lr_statistic(
    fit: Fit, rank: int, constant_combination: NDArray[Any] | None
) -> float:
    """Twice the increase in penalised log-likelihood over the optimum with all slopes at zero.

    In that null model all rows have one probability, and the prior adds rank / 2 rows to each
    class.
    """
    class_totals = fit.data.class_totals * fit.weight_unit + rank / 2
    null_params = torch.zeros_like(fit.params)
    intercept = fit.data.loss_type.compute_null_intercepts(class_totals)
    if fit.spec.fit_intercept:
        null_params[-1:] = intercept
    elif constant_combination is not None:
        null_params = intercept * torch.from_numpy(constant_combination)
    null_value = fit.objective.evaluate(null_params - fit.prior).value
    return 2 * fit.weight_unit * (null_value - fit.state.value)
