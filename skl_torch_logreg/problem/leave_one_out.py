"""Each row's logits under the model that is fitted without it."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ..operators.data import LocalData
from ..operators.logits import compute_model_logits
from ..operators.placement import take_rows
from ..operators.shard import Point
from ..options import get_options
from ..sensitivity.fold_deletion import estimate_fold_deletion
from ..sensitivity.randomized_row_deletion import estimate_row_deletion
from ..sensitivity.row_deletion import QuadraticModel, RowDeletion, compute_row_deletion
from .dataset import LocalDataset
from .devices import CPU
from .path import Grid, solve_paths
from .solve_options import SolveOptions
from .training_set import Model, TrainingSet

MAX_EXPLICIT_PARAMETERS = 3000
_MAX_EXPLICIT_WORK = 1e11  # multiplications, in the product of X with a root of the covariance
_ALWAYS_EXPLICIT_PARAMETERS = 1000
_MAX_REFIT_COUNT = 100
_MAX_OMITTED_FRACTION = 0.02  # of the rows, in one refit
_MIN_REFIT_LOGIT_CHANGE = 0.25
_MAX_RELIABLE_LOGIT_CHANGE = 1.0
_MIN_CHEAP_REFIT_LOSS_FRACTION = 2e-3
_MIN_COSTLY_REFIT_LOSS_FRACTION = 2e-2
_MIN_REFIT_LEVERAGE = 0.99


@dataclass
class LeaveOneOut:
    """Arrays have one row for each row of X. Logits have one column for two classes."""

    model: Model  # of all the rows
    fitted_logits: Tensor
    logits: Tensor
    leverages: Tensor
    squared_steps: Tensor  # the squared norm of the parameters' step, in the metric of the Hessian
    unreliable_indices: NDArray[Any]  # of the rows where one step may be far off
    deleted_fractions: NDArray[Any]  # of each row's weight


def estimate_leave_one_out(
    training_set: TrainingSet,
    model: Model,
    probe_count: int,
    is_for_score: bool = False,
    deleted_fractions: NDArray[Any] | None = None,
) -> LeaveOneOut:
    """One Newton step from `model`, the optimum of `training_set`, which is on the CPU.

    `probe_count` applies only if the model is too large for an explicit Hessian. With
    `is_for_score`, each probe deletes a fold of rows. That estimates a mean over the rows more
    accurately, and each row's leverage and step less accurately. Only a score may have
    `deleted_fractions`, which delete part of each row's weight.
    """
    if not training_set.is_present.all():
        raise ValueError(
            "Leave-one-out estimates need a positive weight in every class, but all weights are "
            f"zero in class {training_set.dataset.classes[~training_set.is_present].tolist()}."
        )
    if deleted_fractions is None:
        deleted_fractions = np.ones(training_set.dataset.shape[0])
    quadratic = _create_quadratic_model(training_set, model, torch.from_numpy(deleted_fractions))
    estimate = estimate_fold_deletion if is_for_score else estimate_row_deletion
    changes, leverages = _delete_rows(quadratic) or estimate(quadratic, probe_count)
    logits, loss = quadratic.logits, quadratic.loss
    gradients = loss.compute_value_and_residual(logits)[1]
    gradients += loss.compute_curvature(logits).multiply(changes.clone())
    squared_steps = (changes * gradients).sum(1).relu_() * training_set.weight_unit
    indices = _select_unreliable_rows(training_set, logits, changes, leverages)
    return LeaveOneOut(
        model, logits, logits + changes, leverages, squared_steps, indices, deleted_fractions
    )


def _create_quadratic_model(
    training_set: TrainingSet, model: Model, deleted_fractions: Tensor
) -> QuadraticModel:
    objective = training_set.objective.with_dtype(torch.float64)
    shard = cast(LocalData, objective.data).shard
    layout = objective.layout
    penalty = objective.penalty
    params = training_set.from_model(model)
    logits = torch.cat([block.compute_logits(Point(params)) for block in shard.blocks])

    def to_matrix(values: Tensor) -> Tensor:
        """Append a row of zeros if the model has no intercept."""
        return pad(values, (0, layout.output_count - layout.intercept_count)).view(
            -1, layout.output_count
        )

    is_free = penalty.compute_free_set_mask(params)
    if penalty.bounds is not None:  # rounding, as to float32, can move a coefficient off its bound
        for bounds in penalty.bounds:
            is_free &= params != _round_coefficients(training_set, bounds)
    is_kept = layout.split(is_free)[0].any(1)
    is_kept[0] = True  # a design needs at least one column
    features = is_kept.nonzero()[:, 0]
    design = shard.design if is_kept.all() else shard.design.select_columns(features)
    indices = layout.get_parameter_indices(features)
    penalty = penalty.select_parameters(indices)
    if (norm_hessian := penalty.compute_norm_hessian(params[indices])) is not None:
        norm_hessian = norm_hessian.pad(layout.output_count - layout.intercept_count)
    ridge, is_free = to_matrix(penalty.ridge), to_matrix(is_free[indices])
    return QuadraticModel(
        design, shard.loss, logits, deleted_fractions[:, None], ridge, is_free, norm_hessian
    )


def _round_coefficients(training_set: TrainingSet, params: Tensor) -> Tensor:
    prior = 0.0 if training_set.prior is None else training_set.prior
    return (params + prior).to(training_set.dtype).double() - prior


def _delete_rows(model: QuadraticModel) -> RowDeletion | None:
    """None if `model` is too large for an explicit Hessian."""
    (row_count, output_count), width = model.logits.shape, len(model.ridge)
    reduced_width = width - int(model.find_reducible_columns().sum()) + row_count
    is_wide = reduced_width < width
    parameter_count = min(width, reduced_width) * output_count
    entry_count = row_count * reduced_width if is_wide else model.design.statistics.stored_count
    is_explicit = parameter_count <= MAX_EXPLICIT_PARAMETERS and (
        parameter_count <= _ALWAYS_EXPLICIT_PARAMETERS
        or entry_count * output_count * parameter_count <= _MAX_EXPLICIT_WORK
    )
    if not is_explicit:
        return None
    return compute_row_deletion(model.reduce_to_row_space() if is_wide else model)


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Shape (row_count, class_count)."""
    return (pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).log_softmax(1)


def compute_row_losses(dataset: LocalDataset, logits: Tensor) -> NDArray[Any]:
    """Each row's log loss, without its weight."""
    log_probabilities = compute_log_probabilities(logits).numpy()
    if dataset.proportions is None:
        return -log_probabilities[np.arange(len(logits)), dataset.labels]
    losses: NDArray[Any] = -(dataset.proportions * log_probabilities).sum(1)
    return losses


def _get_weighted_dataset(training_set: TrainingSet) -> LocalDataset:
    return cast(LocalDataset, training_set.dataset).apply_class_weights(training_set.class_weights)


def refit_unreliable_rows(estimate: LeaveOneOut, training_set: TrainingSet, max_iter: int) -> None:
    """Replace `estimate.logits` by those of refits in the rows where one step may be far off.

    If there are too many such rows to omit one at a time, each refit omits a few of them.
    """
    dataset, indices = _get_weighted_dataset(training_set), estimate.unreliable_indices
    if not len(indices):
        return
    spec, row_count = replace(training_set.spec, class_weight=None), dataset.shape[0]
    grid = Grid(spec, np.array([spec.l1_ratio]), np.array([spec.alpha]))
    budget = get_options().max_total_refit_work / _estimate_refit_work(training_set)
    min_count = len(indices) / (_MAX_OMITTED_FRACTION * row_count)
    refit_count = min(math.ceil(max(min(budget, _MAX_REFIT_COUNT), min_count)), len(indices))
    # Rows with similar losses, such as duplicates, go to different refits.
    refit_indices = np.arange(len(indices)) % refit_count
    subsets = np.ones((refit_count, row_count))
    subsets[refit_indices, indices] -= estimate.deleted_fractions[indices]
    options = SolveOptions(CPU, max_iter)
    (paths,) = solve_paths([dataset], [grid], list(subsets), options, estimate.model)
    logits = compute_model_logits(take_rows(dataset.X, indices), paths.models[:, 0, 0]).double()
    estimate.logits[indices] = logits[np.arange(len(indices)), refit_indices]


def _estimate_refit_work(training_set: TrainingSet) -> int:
    """The number of stored entries in X, times the number of outputs."""
    return max(training_set.data.statistics.stored_count, 1) * training_set.data.layout.output_count


def _select_unreliable_rows(
    training_set: TrainingSet, fitted_logits: Tensor, changes: Tensor, leverages: Tensor
) -> NDArray[Any]:
    """The rows whose step affects the total loss, and if refits are cheap, any with a long step.

    The error of a Newton step is of second order in its length.
    """
    dataset = _get_weighted_dataset(training_set)
    weights = 1.0 if dataset.weights is None else dataset.weights
    losses = weights * compute_row_losses(dataset, fitted_logits + changes)
    increases = losses - weights * compute_row_losses(dataset, fitted_logits)
    output_count = changes.shape[1]
    lengths = changes[:, 0].abs() if output_count == 1 else changes.amax(1) - changes.amin(1)
    is_unreliable = lengths.numpy() > _MIN_REFIT_LOGIT_CHANGE
    is_cheap = _estimate_refit_work(training_set) <= get_options().max_cheap_refit_work
    fraction = _MIN_CHEAP_REFIT_LOSS_FRACTION if is_cheap else _MIN_COSTLY_REFIT_LOSS_FRACTION
    # A few enormous estimates must not hide the other rows.
    min_increase = fraction * np.minimum(losses, 10 * weights).sum()
    is_unreliable &= increases > min_increase
    is_long = lengths.numpy() > _MAX_RELIABLE_LOGIT_CHANGE
    # A long step runs past the points at which a lasso or a bound would stop the coefficients.
    is_overshooting = not training_set.objective.penalty.is_smooth and (
        increases[is_long].sum() > min_increase
    )
    if is_cheap or is_overshooting:
        is_unreliable |= is_long
        is_unreliable |= leverages.numpy() > _MIN_REFIT_LEVERAGE * max(output_count - 1, 1)
    indices = np.flatnonzero(is_unreliable & get_options().refits_rows)
    return indices[np.argsort(-increases[indices])]
