"""Leave-one-out logits for a score, from one Newton step without each of K random folds of rows.

A row's logits change by the step that deletes its whole fold. The other rows of the fold add
noise, with about 1 / K of the logits' sampling variance. An estimated leverage would instead add
noise in proportion to the row's residual, and the rows with large residuals dominate a score.
"""

import numpy as np
import torch
from torch import Tensor

from ..solvers.conjugate_gradients import CGState
from .hessian_products import HessianProducts
from .row_deletion import QuadraticModel, RowDeletion

# Of a deleted row's curvature. It bounds the step of an unpenalised column with no other row.
_KEPT_CURVATURE = 1e-4
# Conjugate gradients may miss these fractions of the increase in the loss, and of the fitted loss.
_INCREASE_TOLERANCE, _LOSS_TOLERANCE = 1.5e-2, 5e-3


def estimate_fold_deletion(model: QuadraticModel, fold_count: int) -> RowDeletion:
    """`fold_count` is at least 2. Leverages are rough, and serve only to find those near 1."""
    products, folds = HessianProducts(model), _assign_folds(model.loss.labels, fold_count)
    fitted_loss, residuals = model.loss.compute_value_and_residual(model.logits)
    changes = torch.zeros_like(residuals)
    for batch in products.split_vectors(fold_count):
        is_deleted = (folds[:, None] == torch.arange(batch.start, batch.stop))[..., None]
        batch_loss = fitted_loss.item() * len(batch) / fold_count
        steps = _solve_steps(products, residuals, is_deleted, batch_loss)
        changes += products.multiply(steps).mul_(is_deleted).sum(1)
    changes *= _compute_bias_correction(model, changes, fitted_loss, fold_count)
    variances = (changes * residuals).sum(1).div_(residuals.square().sum(1)).nan_to_num_(0.0, 0.0)
    odds = variances.relu_() * products.weights.sum(1)
    return RowDeletion(changes, odds / (1 + odds))


def _assign_folds(labels: Tensor, fold_count: int) -> Tensor:
    """Spread each class evenly over the folds, with a fixed seed."""
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels.numpy()))
    return torch.from_numpy(order.argsort() % fold_count)


def _solve_steps(
    products: HessianProducts, residuals: Tensor, is_deleted: Tensor, fitted_loss: float
) -> Tensor:
    """The parameters' step for each fold.

    Twice the decrease of the quadratic is the first-order increase in the deleted rows' loss.
    """
    fractions = is_deleted * products.model.deleted_fractions.to(products.dtype)[:, None]
    rhs = products.multiply_transposed(residuals.to(products.dtype)[:, None] * fractions)
    row_scales = (1 - fractions).clamp_min_(_KEPT_CURVATURE)

    def should_stop(state: CGState) -> bool:
        tolerance = _INCREASE_TOLERANCE * 2 * state.decrease + _LOSS_TOLERANCE * fitted_loss
        return 2 * state.estimate_error() <= tolerance

    return products.solve(rhs, should_stop, row_scales)


def _compute_bias_correction(
    model: QuadraticModel, changes: Tensor, fitted_loss: Tensor, fold_count: int
) -> float:
    """The factor on `changes` that removes the loss caused by the other rows of each fold.

    Asymptotically, with p effective parameters, deleting single rows increases the total loss by p,
    and deleting K folds by p + p / (2 * (K - 1)). One Newton step finds the factor.
    """
    loss, residuals = model.loss.compute_value_and_residual(model.logits + changes)
    excess = (loss - fitted_loss) / (2 * fold_count - 1)
    return 1 - (excess / (residuals * changes).sum()).item() if excess > 0 else 1.0
