"""One Newton step from the optimum towards the optimum without a row, for every row at once.

Let Z be a row's Jacobian of logits, g and W the gradient and Hessian of its loss in the logits, and
H the objective's Hessian on the free set. With S = Z inv(H) Z', deleting the row changes its logits
by about S inv(I - W S) g. The trace of W S is the row's leverage.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..objective.curvature import MultinomialCurvature
from ..objective.losses import Loss
from ..objective.norm_hessian import NormHessian
from ..operators.dense import DenseDesign
from ..operators.design import Design
from ..operators.row_space import factorize_rows
from ..operators.sparse import SparseDesign
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range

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

    def drop_fixed_columns(self) -> "QuadraticModel":
        is_kept = self.is_free.any(1)
        is_kept[0] = is_kept[-1] = True  # a design needs at least one column
        if is_kept.all():
            return self
        design = self.design.select_columns(is_kept[:-1].nonzero()[:, 0])
        indices = is_kept.repeat_interleave(self.ridge.shape[1]).nonzero()[:, 0]
        return replace(
            self,
            design=design,
            ridge=self.ridge[is_kept],
            is_free=self.is_free[is_kept],
            norm_hessian=self.norm_hessian and self.norm_hessian.select_parameters(indices),
        )

    def find_reducible_columns(self) -> Tensor:
        """A mask of the columns that have a ridge and are free in every class, without groups."""
        return (self.is_free & (self.ridge > 0)).all(1)[:-1] & (self.norm_hessian is None)

    def reduce_to_row_space(self) -> "QuadraticModel":
        """Replace the reducible columns by `row_count` columns that give the same S."""
        is_reducible, (row_count, output_count) = self.find_reducible_columns(), self.logits.shape
        scales = torch.where(is_reducible, self.ridge[:-1, 0].rsqrt(), 0.0)
        columns = _factorize_scaled_rows(self.design, scales)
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


def _factorize_scaled_rows(design: Design, scales: Tensor) -> Tensor:
    row_count, feature_count = design.shape
    if isinstance(design, SparseDesign):
        scaled = design.standardize(scales * 0, scales, torch.float64).matrix
        row_gram = torch.from_numpy((scaled @ scaled.T).toarray())
        row_gram.diagonal().mul_(1 + 1e-12).add_(1e-300)  # rows may repeat, or be zero
        cholesky_factor: Tensor = torch.linalg.cholesky_ex(row_gram)[0]
        return cholesky_factor
    return factorize_rows(
        design.select_columns(part).to_dense(torch.float64) * scales[part]
        for part in split_range(feature_count, MAX_SCRATCH_ENTRIES // row_count)
    )


def compute_row_deletion(model: QuadraticModel) -> RowDeletion:
    """Use an explicit Hessian, whose memory is quadratic in the parameter count."""
    (row_count, output_count), root = model.logits.shape, _compute_covariance_root(model)
    loss = model.loss.with_weights(model.deleted_fractions[:, 0])
    residuals = loss.compute_value_and_residual(model.logits)[1]
    changes, leverages = torch.empty_like(residuals), residuals.new_empty(row_count)
    identity = torch.eye(output_count, dtype=torch.float64) * (1 + _MIN_COMPLEMENT)
    for rows in split_range(row_count, max(_BLOCK_ENTRIES // root.shape[1], _MIN_BLOCK_ROWS)):
        whitened = model.design.select_rows(rows).multiply_affine(root)
        if output_count == 1:
            changes[rows, 0] = torch.linalg.vector_norm(whitened, dim=1).square_()
            continue
        whitened = whitened.unflatten(1, (output_count, -1))
        covariances = whitened @ whitened.mT
        curvature = loss.select_rows(rows).compute_curvature(model.logits[rows])
        hat = torch.stack([curvature.multiply(c.clone()) for c in covariances.unbind(2)], 2)
        adjusted = torch.linalg.solve_ex(identity - hat, residuals[rows, :, None])[0]
        changes[rows] = (covariances @ adjusted)[..., 0]
        leverages[rows] = hat.diagonal(0, 1, 2).sum(1)
    if output_count == 1:  # `changes` holds S
        hat = loss.compute_curvature(model.logits).multiply(changes.clone()).clamp_max_(1.0)
        changes, leverages = changes * residuals / (identity - hat), hat[:, 0]
    return RowDeletion(changes, leverages)


def _compute_hessian(model: QuadraticModel) -> Tensor:
    curvature = model.loss.compute_curvature(model.logits)
    width, output_count = model.ridge.shape
    if isinstance(curvature, MultinomialCurvature):
        blocks = model.ridge.new_zeros(width, output_count, width, output_count)
        for first in range(output_count - 1):
            others = torch.arange(first + 1, output_count)
            weights = curvature.compute_edge_weights(torch.full_like(others, first), others)
            for second, gram in enumerate(model.design.compute_grams(weights), first + 1):
                blocks[:, first, :, second] = blocks[:, second, :, first] = -gram
                blocks[:, first, :, first] += gram
                blocks[:, second, :, second] += gram
        hessian = blocks.view(model.ridge.numel(), -1)
    else:
        hessian = model.design.compute_grams(curvature.compute_output_curvature())[0]
    hessian.diagonal().add_(model.ridge.flatten())
    if model.norm_hessian is not None:
        hessian += model.norm_hessian.compute_matrix(torch.arange(len(hessian)))
    return hessian


def _compute_covariance_root(model: QuadraticModel) -> Tensor:
    """R with R R' = inv(H), of shape (feature_count + 1, output_count * free_count).

    A tiny ridge makes H invertible. It leaves S unchanged, since a direction in the null space of H
    changes no probability.
    """
    hessian = _compute_hessian(model)
    indices = (model.is_free.flatten() & (hessian.diagonal() > 0)).nonzero()[:, 0]
    scales = hessian.diagonal()[indices].rsqrt()
    hessian = hessian[indices[:, None], indices].mul_(scales).mul_(scales[:, None])
    for exponent in range(-13, 1):
        hessian.diagonal().fill_(1 + 10.0**exponent)
        factor, error_code = torch.linalg.cholesky_ex(hessian, upper=True)
        if not error_code:
            break
    width, output_count = model.ridge.shape
    root = hessian.new_zeros(width * output_count, max(len(indices), 1))
    root[indices, : len(indices)] = torch.linalg.solve_triangular(
        factor, scales.diag(), upper=True, left=False
    )
    root = root.view(width, output_count, -1)
    return (root - root.mean(1, keepdim=True) if output_count > 1 else root).flatten(1)
