"""The optimum of least Euclidean norm, where a lasso has many.

All the optima have the same probabilities and gradient. They differ only in the tied parameters,
whose gradients equal their lasso weights, and only along directions that change no probability.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import null_space
from scipy.optimize import nnls
from torch import Tensor

from ..lazy_imports import to_host
from ..objective.group_penalty import GroupPenalty
from ..objective.tuning import TUNING
from ..operators.shard import Block
from .generalized_inverse import GeneralizedInverse
from .objective import Objective

type Array = NDArray[Any]

_ROUNDING_TOLERANCE = 1e-6  # relative; the dependence of float32 columns is no more exact
_MAX_RELATIVE_INCREASE = 1e-8  # of the objective, from rounding errors
_MAX_GRAM_PASSES = 2  # up to this cost, a Gram matrix of all the columns beats copying some


def select_minimum_norm_optimum(
    objective: Objective, params: Tensor, round_params: Callable[[Tensor], Tensor]
) -> tuple[Tensor, float] | None:
    """That optimum and its objective's relative increase, or None if `params` are to be kept."""
    penalty, layout = objective.penalty, objective.layout
    if penalty.lasso is None or isinstance(penalty, GroupPenalty) or penalty.ridge.any():
        return None
    if params.count_nonzero() > TUNING.max_tied_parameters:
        return None
    objective = objective.with_dtype(torch.float64)
    state = objective.evaluate(params)
    is_tied = (state.gradient.abs() - penalty.lasso).abs() < TUNING.tie_margin * penalty.lasso
    is_tied |= penalty.compute_free_set_mask(params)
    # An ordinal model's thresholds move together, and a shift of softmax intercepts is no change.
    is_tied[layout.coef_count + 1 :] &= not layout.has_shared_output
    is_tied[-1] &= layout.output_count == 1 or not objective.has_free_intercepts
    indices = is_tied.nonzero()[:, 0]
    if not 1 < len(indices) <= TUNING.max_tied_parameters:
        return None
    directions = _find_null_directions(objective, indices)
    if not directions.size:
        return None
    signs = params.sign().where(params != 0, -state.gradient.sign()) * (penalty.lasso > 0)
    lower, upper = penalty.bounds or (params - torch.inf, params + torch.inf)
    limits = lower.where(signs <= 0, lower.relu()), upper.where(signs >= 0, upper.clamp_max(0))
    vectors = to_host(torch.stack((params, signs * penalty.lasso, *limits))[:, indices])
    optimum = params.index_copy(0, indices, params.new_tensor(_minimize_norm(directions, *vectors)))
    if layout.has_shared_output:
        optimum[layout.coef_count + 1 :] += (optimum - params)[layout.coef_count]
    increase = objective.compute_value(round_params(optimum)) / state.value - 1
    return (optimum, max(increase, 0.0)) if increase <= _MAX_RELATIVE_INCREASE else None


def _compute_gram(block: Block) -> Tensor:
    return block.design.compute_grams(block.loss.get_row_weights())[0]


def _find_null_directions(objective: Objective, indices: Tensor) -> Array:
    """A basis of the changes in the parameters at `indices` that change no probability."""
    layout = objective.layout
    features = (indices[indices < layout.coef_count] // layout.output_count).unique()
    if not len(features):
        return np.empty((len(indices), 0))
    data, costs = objective.data, objective.costs
    if costs.estimate_hessian_cost() <= _MAX_GRAM_PASSES * costs.evaluation_cost:
        features = torch.arange(layout.feature_count, device=indices.device)
    else:
        data = data.with_columns(features, None)
    gram = to_host(data.sum_blocks(_compute_gram))
    columns, outputs = np.divmod(to_host(indices), layout.output_count)
    columns = to_host(features).searchsorted(columns)
    matrix = gram[np.ix_(columns, columns)]
    if layout.output_count > 1:
        matrix *= (outputs[:, None] == outputs) - 1 / layout.output_count
    diagonal = matrix.diagonal()
    directions = GeneralizedInverse(matrix, np.ones(len(matrix), bool)).compute_null_space(diagonal)
    is_noise = directions**2 * diagonal[:, None] < _ROUNDING_TOLERANCE**2
    return np.where(is_noise & (diagonal[:, None] > 0), 0.0, directions)


def _minimize_norm(
    directions: Array, params: Array, slopes: Array, lower: Array, upper: Array
) -> Array:
    """Move along `directions`, within the limits and at a constant `slopes @ params`.

    The norm covers the parameters that have a slope. With an orthonormal basis, this is Lawson and
    Hanson's least distance problem, whose dual is a nonnegative least squares problem.
    """
    is_penalized = slopes != 0
    _, singular_values, right = np.linalg.svd(directions[is_penalized], full_matrices=False)
    is_kept = singular_values > 1e-12 * singular_values.max(initial=0.0)
    basis = directions @ right[is_kept].T / singular_values[is_kept]
    if np.linalg.norm(slopes @ basis) > _ROUNDING_TOLERANCE * np.linalg.norm(slopes):
        basis = basis @ null_space((slopes @ basis)[None])
    is_moving = abs(basis).max(1, initial=0.0) > 1e-9
    scale = abs(params[is_moving & is_penalized]).max(initial=0.0)
    if scale == 0:
        return params
    center = params - basis @ (basis.T @ (params * is_penalized))
    constraints = np.vstack((basis, -basis))
    # The margin keeps the problem feasible where the limits leave a direction no room.
    limits = np.concatenate((lower - center, center - upper)) / scale - 1e-11
    is_binding = np.tile(is_moving, 2) & np.isfinite(limits)
    dual_matrix = np.vstack((constraints[is_binding].T, limits[is_binding]))
    target = np.append(np.zeros(basis.shape[1]), 1.0)
    residual = dual_matrix @ nnls(dual_matrix, target, maxiter=100 * len(limits))[0] - target
    with np.errstate(all="ignore"):
        optimum = center - scale * basis @ residual[:-1] / residual[-1]
    optimum[is_penalized & (abs(optimum) < _ROUNDING_TOLERANCE * scale)] = 0.0
    return np.where(is_moving, optimum.clip(lower, upper), params)
