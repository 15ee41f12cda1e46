"""Finding the collinear, separated and bounded parameters, and inverting the information."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ...estimators.base import STOCHASTIC_SOLVERS
from ...objective.errors import OutOfRangeError
from ...objective.penalty import Penalty
from ...solvers.generalized_inverse import GeneralizedInverse
from ...solvers.objective import Objective
from .fit import Fit
from .likelihood import Likelihood

# In log-likelihood, a gap of g leaves each coefficient within sqrt(2 g) standard errors.
_MAX_LOG_LIKELIHOOD_GAP = 0.005
_MAX_SATURATION_ROUNDS = 30
_MIN_BINDING_GAP = 1e-6  # in log-likelihood
# A separated parameter's information is below this fraction of the null model's.
_MIN_RELATIVE_INFORMATION = 1e-90


@dataclass
class Identification:
    likelihood: Likelihood  # without the rows that are predicted perfectly
    inverse: GeneralizedInverse  # of that likelihood's information plus the prior's
    null_model_inverse: GeneralizedInverse  # its null space has only the collinear directions
    is_at_bound: NDArray[Any]  # for each parameter; both inverses treat these as fixed

    @property
    def rank(self) -> int:
        return self.null_model_inverse.rank

    @property
    def null_space(self) -> NDArray[Any]:
        return self.inverse.compute_null_space(self.null_model_inverse.diagonal)


def identify_parameters(fit: Fit, contrasts: csr_array) -> Identification:
    """Validate that `fit` is optimal or diverges by separation, and invert its information."""
    likelihood = fit.likelihood
    gradient = fit.state.gradient.numpy()
    information = _compute_information(fit, likelihood)
    is_at_bound = _find_binding_bounds(fit, information.diagonal())
    is_free = fit.is_free & ~is_at_bound
    inverse = GeneralizedInverse(information, is_free)
    validate_optimum(fit, inverse.estimate_gap(gradient))
    may_separate = fit.objective.may_separate
    saturated = (
        likelihood.saturate_diverging_logits(inverse.solve(-gradient)) if may_separate else None
    )
    if saturated is None and not inverse.find_undetermined(contrasts).any():
        return Identification(likelihood, inverse, inverse, is_at_bound)
    # The null model saturates no row, so only collinearity makes its information singular.
    null_params = Objective(fit.data, Penalty(fit.objective.penalty.ridge)).compute_null_params()
    null_likelihood = Likelihood.from_params(fit.data.shard, null_params)
    null_model_inverse = GeneralizedInverse(_compute_information(fit, null_likelihood), is_free)
    validate_optimum(fit, null_model_inverse.estimate_gap(gradient))
    if saturated is not None:
        likelihood, inverse = _saturate_separated_rows(fit, saturated, null_model_inverse, is_free)
    return Identification(likelihood, inverse, null_model_inverse, is_at_bound)


def _find_binding_bounds(fit: Fit, curvatures: NDArray[Any]) -> NDArray[Any]:
    """Return a mask of the parameters that are at a bound with a significant outward gradient."""
    bounds = fit.objective.penalty.bounds
    if bounds is None:
        return np.zeros_like(fit.is_free)
    params = fit.params.numpy()
    gradient = fit.state.gradient.numpy()
    descent_bounds = (
        np.where(gradient > 0, bounds[0].numpy(), bounds[1].numpy()) + fit.prior.numpy()
    )
    is_binding = fit.weight_unit * gradient**2 > 2 * _MIN_BINDING_GAP * curvatures
    # A float32 model stores a bound only to float32 precision.
    return fit.is_free & is_binding & np.isclose(params, descent_bounds, rtol=1e-6, atol=0)


def _saturate_separated_rows(
    fit: Fit, likelihood: Likelihood, null_model_inverse: GeneralizedInverse, is_free: NDArray[Any]
) -> tuple[Likelihood, GeneralizedInverse]:
    """Saturate the logits of perfectly predicted rows until the others have a finite optimum."""
    ridge_gradient = fit.ridge * fit.state.params.numpy()
    for _ in range(_MAX_SATURATION_ROUNDS):
        min_diagonal = _MIN_RELATIVE_INFORMATION * null_model_inverse.diagonal
        inverse = GeneralizedInverse(_compute_information(fit, likelihood, min_diagonal), is_free)
        _, gradient = likelihood.compute_loss_and_gradient(np.zeros_like(ridge_gradient))
        saturated = likelihood.saturate_diverging_logits(inverse.solve(-gradient - ridge_gradient))
        if saturated is None:
            return likelihood, inverse
        likelihood = saturated
    raise ValueError(
        "The classes are separated, so no finite estimate exists. Use a penalty (alpha > 0), or "
        "firth=True for a binary model."
    )


def _compute_information(fit: Fit, likelihood: Likelihood, min_diagonal: Any = 0.0) -> NDArray[Any]:
    information = likelihood.compute_information()
    diagonal = information.diagonal() + fit.ridge
    if not np.isfinite(diagonal).all():
        raise OutOfRangeError
    np.fill_diagonal(information, np.where(diagonal > min_diagonal, diagonal, 0.0))
    return information


def validate_optimum(fit: Fit, gap: float) -> None:
    """Raise ValueError if `gap`, the objective's excess over its minimum, is too large."""
    gap_tolerance = 3 * fit.default_tolerance.compute_target_gap(fit.objective.null_value)
    if not gap <= max(gap_tolerance, _MAX_LOG_LIKELIHOOD_GAP / fit.weight_unit):
        raise ValueError(
            "The model was not fitted to this data, or did not converge: its coefficients are not "
            f"the optimum for X, y and sample_weight. {_suggest_remedy(fit.estimator.get_params())}"
        )


def _suggest_remedy(params: dict[str, Any]) -> str:
    if params.get("validation_fraction"):
        return "validation_fraction held rows out of the fit. Refit without it."
    if params["solver"] in STOCHASTIC_SOLVERS:
        return "Mini-batch training does not reach the optimum. Call fit with solver='auto'."
    if not params.get("refit", True):
        return "refit=False averages the folds' models. Use refit=True."
    return (
        "Pass the rows and the weights that were passed to fit, or select those rows with "
        "subpopulation. If they are the same, refit with the default tol, a larger max_iter, no "
        "early stopping, and fit instead of partial_fit."
    )
