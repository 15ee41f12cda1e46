"""Goodness-of-fit statistics: likelihood, deviance, information criteria and concordance."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtrc, entr, gammaln
from torch.nn.functional import pad

from ...metrics import concordance, ks_statistic
from ...objective.penalty import Penalty
from ...objective.tolerance import Tolerance
from ...problem.dataset import LocalDataset
from ...solvers.driver import Solver
from ...solvers.factorization import MIN_PIVOT
from ...solvers.generalized_inverse import GeneralizedInverse
from ...solvers.objective import Objective
from ..model.fit import Fit
from ..model.identification import Identification

_NULL_TOLERANCE = Tolerance(1e-12)
_MAX_NULL_ITERATIONS = 100


def compute_likelihood_statistics(
    fit: Fit,
    identification: Identification,
    constant_combination: NDArray[Any] | None,
    is_survey: bool,
    has_lr_test: bool,
) -> dict[str, float]:
    """Return the statistics, keyed by the attribute names of `Summary`."""
    # Each penalised parameter counts by the fraction of its information that is from the data.
    param_count = identification.rank - float(
        np.einsum("i,ij,ij->", fit.ridge, *[identification.inverse.root] * 2)
    )
    if fit.is_class_weighted:
        return {"n_params": param_count}  # a class-weighted objective is not a likelihood
    has_constant = fit.spec.fit_intercept or constant_combination is not None
    loss = fit.weight_unit * fit.likelihood.compute_loss()
    null_loss = fit.weight_unit * _compute_null_loss(fit, has_constant)
    if is_survey:  # only a ratio is invariant to the scale of the weights
        return {"n_params": param_count, "pseudo_r2": 1 - loss / null_loss}
    saturated_loss, log_multinomial_coefficient = _compute_grouped_constants(fit.dataset)
    deviance = 2 * (loss - saturated_loss)
    null_deviance = 2 * (null_loss - saturated_loss)
    log_likelihood = log_multinomial_coefficient - loss
    statistics = {
        "n_params": param_count,
        "log_likelihood": log_likelihood,
        "deviance": deviance,
        "null_deviance": null_deviance,
        "aic": 2 * (param_count - log_likelihood),
        "bic": math.log(fit.n_observations) * param_count - 2 * log_likelihood,
        "pseudo_r2": 1 - loss / null_loss,
    }
    null_param_count = len(fit.classes) - 1 if has_constant else 0
    df = identification.rank - null_param_count
    if has_lr_test and df > 0:
        lr_statistic = null_deviance - deviance
        if fit.spec.firth:
            lr_statistic = _compute_firth_lr_statistic(
                fit, identification.rank, constant_combination
            )
        lr_statistic = max(lr_statistic, 0)
        statistics.update(
            lr_statistic=lr_statistic, lr_df=df, lr_p_value=float(chdtrc(df, lr_statistic))
        )
    return statistics


def _compute_grouped_constants(dataset: LocalDataset) -> tuple[float, float]:
    """For proportions, return the saturated model's loss and the log multinomial coefficient.

    These constants make the deviance and the likelihood equal those of R's binomial family.
    """
    if dataset.proportions is None:
        return 0.0, 0.0
    trials = np.ones(dataset.shape[0]) if dataset.weights is None else dataset.weights
    counts = trials[:, None] * dataset.proportions
    are_integers = np.allclose(counts, counts.round(), rtol=0, atol=1e-3)
    log_multinomial_coefficient = (
        gammaln(trials + 1).sum() - gammaln(counts.round() + 1).sum() if are_integers else 0.0
    )
    return float(trials @ entr(dataset.proportions).sum(1)), float(log_multinomial_coefficient)


def compute_ranking_statistics(fit: Fit) -> dict[str, Any]:
    if len(fit.dataset.classes) != 2 or not fit.dataset.compute_class_totals().all():
        return {}
    is_event = (fit.data.shard.loss.labels == 1).numpy()
    logits = fit.likelihood.logits[:, 0].numpy()
    weights = fit.dataset.weights
    if fit.dataset.proportions is not None:  # expand each row into one weighted row for each class
        weights = (fit.dataset.proportions.T * (1.0 if weights is None else weights)).ravel()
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
