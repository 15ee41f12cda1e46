"""One Newton step from the optimum towards the optimum without a row, for every row at once.

Let Z be a row's Jacobian of logits, g and W the gradient and Hessian of its loss in the logits, and
H the objective's Hessian on the free set. With S = Z inv(H) Z', deleting the row changes its logits
by about S inv(I - W S) g. The trace of W S is the row's leverage.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..objective.layout import Layout
from ..objective.losses import Loss
from ..objective.norm_hessian import NormHessian
from ..operators.dense import DenseDesign
from ..operators.design import Design
from ..operators.row_space import factorize_design
from ..operators.tensors import split_range
from ..solvers.generalized_inverse import GeneralizedInverse
from ..solvers.leverage import compute_hat_matrices, compute_logit_covariances

_BLOCK_ENTRIES = 2**17  # in a temporary that should stay in cache
_MIN_BLOCK_ROWS = 128
_MIN_COMPLEMENT = 1e-10  # added to I - W S, which is singular at a leverage of 1


class RowDeletion(NamedTuple):
    logit_changes: Tensor  # (row_count, output_count)
    leverages: Tensor  # (row_count,)


@dataclass
class QuadraticModel:
    """The objective near its optimum. The last row of `ridge` and `is_free` is the intercept's."""

    design: Design
    loss: Loss
    logits: Tensor  # (row_count, output_count)
    deleted_fractions: Tensor  # (row_count, 1), of each row's weight
    ridge: Tensor  # (feature_count + 1, output_count)
    is_free: Tensor  # of the same shape
    norm_hessian: NormHessian | None = None  # of a group lasso, for the flattened parameters

    def find_reducible_columns(self) -> Tensor:
        """A mask of the columns that have a ridge and are free in every class, without groups."""
        return (self.is_free & (self.ridge > 0)).all(1)[:-1] & (self.norm_hessian is None)

    def reduce_to_row_space(self) -> "QuadraticModel":
        """Replace the reducible columns by `row_count` columns that give the same S."""
        is_reducible, (row_count, output_count) = self.find_reducible_columns(), self.logits.shape
        scales = torch.where(is_reducible, self.ridge[:-1, 0].rsqrt(), 0.0)
        columns = factorize_design(self.design, scales)
        if not is_reducible.all():
            others = self.design.select_columns((~is_reducible).nonzero()[:, 0])
            columns = torch.cat((columns, others.to_dense(torch.float64)), 1)
        is_kept = torch.cat((~is_reducible, is_reducible.new_ones(1)))
        ones = self.ridge.new_ones(row_count, output_count)
        return replace(
            self,
            design=DenseDesign(columns, columns.device),
            ridge=torch.cat((ones, self.ridge[is_kept])),
            is_free=torch.cat((ones.bool(), self.is_free[is_kept])),
        )


def compute_row_deletion(model: QuadraticModel) -> RowDeletion:
    """Use an explicit Hessian, whose memory is quadratic in the parameter count."""
    row_count, output_count = model.logits.shape
    layout = Layout(model.design.shape[1], output_count, output_count)
    root = _compute_covariance_root(model, layout)
    block_row_count = max(_BLOCK_ENTRIES // (output_count * root.shape[1]), _MIN_BLOCK_ROWS)
    loss = model.loss.with_weights(model.deleted_fractions[:, 0])
    residuals = loss.compute_value_and_residual(model.logits)[1]
    identity = torch.eye(output_count, dtype=torch.float64) * (1 + _MIN_COMPLEMENT)
    changes, leverages = torch.empty_like(residuals), residuals.new_empty(row_count)
    for rows in split_range(row_count, block_row_count):
        covariances = compute_logit_covariances(model.design.select_rows(rows), layout, root)
        curvature = loss.select_rows(rows).compute_curvature(model.logits[rows])
        hat = compute_hat_matrices(curvature, covariances)
        if output_count == 1:
            adjusted = residuals[rows, :, None] / (identity - hat.clamp_max_(1.0))
        else:
            adjusted = torch.linalg.solve_ex(identity - hat, residuals[rows, :, None])[0]
        changes[rows] = (covariances * adjusted.mT).sum(2)
        leverages[rows] = hat.diagonal(0, 1, 2).sum(1)
    return RowDeletion(changes, leverages)


def _compute_covariance_root(model: QuadraticModel, layout: Layout) -> Tensor:
    """R with R R' a generalised inverse of H. A null direction of H changes no probability."""
    hessian = model.loss.compute_curvature(model.logits).assemble_hessian(
        model.design, torch.float64
    )
    hessian.diagonal().add_(model.ridge.flatten())
    if model.norm_hessian is not None:
        hessian += model.norm_hessian.compute_matrix(torch.arange(len(hessian)))
    inverse = GeneralizedInverse(hessian.numpy(), model.is_free.flatten().numpy())
    root = pad(torch.from_numpy(inverse.root), (0, 0 if inverse.rank else 1))
    root = root.view(-1, layout.output_count, root.shape[1])
    return (root - root.mean(1, keepdim=True) if layout.output_count > 1 else root).flatten(0, 1)
