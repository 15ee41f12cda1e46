"""Products of a `QuadraticModel`'s X and Hessian with several parameter vectors at once.

Parameters have shape (feature_count + 1, vector_count, output_count), and per-row values have shape
(row_count, vector_count, output_count).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..objective.centering import Centering
from ..objective.layout import Layout
from ..operators.blocked import BlockedOperator
from ..operators.tensors import split_range
from ..solvers.conjugate_gradients import CGState, run_conjugate_gradients
from .row_deletion import QuadraticModel

_MAX_ITERATIONS = 300
_MAX_BATCH_ENTRIES = 2**21  # in the parameters or the logits of the vectors solved together


def apply_to_flat_params(function: Callable[[Tensor], Tensor], params: Tensor) -> Tensor:
    """`function` takes a matrix with one flat parameter vector in each column."""
    return function(params.mT.flatten(0, 1)).unflatten(0, (len(params), -1)).mT


class HessianProducts:
    def __init__(self, model: QuadraticModel) -> None:
        self.model = model
        self.operator = BlockedOperator(model.design)
        self.curvature = model.loss.compute_curvature(model.logits)
        self.weights = weights = self.curvature.compute_output_curvature()
        sums, squares = self.operator.compute_moments(weights)
        totals = weights.sum(0)
        self.loss_diagonal = torch.cat((squares, totals[None]))
        # The solves need two digits, but squares of unscaled columns could overflow float32.
        is_in_range = (self.loss_diagonal + model.ridge).max() < 1e12
        self.dtype = torch.float32 if is_in_range else torch.float64
        loss = replace(model.loss, dtype=self.dtype)
        self._rounded_curvature = loss.compute_curvature(model.logits.to(self.dtype))
        # The preconditioner centres the free columns, through each output's free intercept.
        is_centered = model.is_free[:-1] & model.is_free[-1] & (totals > 0)
        means = torch.where(is_centered, sums / totals, 0.0)
        self._means = means.to(self.dtype)
        mean_fractions = (sums * means / squares).nan_to_num_(0.0).clamp_max_(1 - 1e-6)
        self._centered_fractions = (1 - pad(mean_fractions, (0, 0, 0, 1))).to(self.dtype)[:, None]
        self._ridge = self._penalty_diagonal = model.ridge.to(self.dtype)[:, None]
        if model.norm_hessian is not None:
            norm_diagonal = model.norm_hessian.compute_diagonal().view_as(self._ridge)
            self._penalty_diagonal = self._ridge + norm_diagonal.to(self.dtype)

    def split_vectors(self, vector_count: int) -> Iterator[range]:
        """The batches of vectors to solve together."""
        entry_count = max(self.model.ridge.numel(), self.model.logits.numel())
        parts = split_range(vector_count, _MAX_BATCH_ENTRIES // entry_count)
        return (range(vector_count)[part] for part in parts)

    def invert_diagonal(self, loss_diagonal: Tensor) -> Tensor:
        """The inverse of the Hessian's diagonal on the free set, and zero elsewhere."""
        diagonal = loss_diagonal + self._penalty_diagonal
        return diagonal.reciprocal_().nan_to_num_(0.0, 0.0).mul_(self.model.is_free[:, None])

    def solve(
        self, rhs: Tensor, should_stop: Callable[[CGState], bool], row_scales: Tensor | None = None
    ) -> Tensor:
        """Conjugate gradients on flat vectors. They form one system, so they share the step sizes.

        `row_scales`, of shape (row_count, vector_count, 1), multiplies each row's curvature.
        """
        loss_diagonal = self.loss_diagonal.to(self.dtype)[:, None]
        if row_scales is not None:
            weights = self.weights.to(self.dtype)[:, None] * row_scales
            squares = self.operator.compute_squared_sums(weights.flatten(1))
            loss_diagonal = torch.cat((squares.unflatten(1, rhs.shape[1:]), weights.sum(0)[None]))
        inverse_diagonal = self.invert_diagonal(loss_diagonal * self._centered_fractions)
        output_count = rhs[0].numel()  # as one model that has the outputs of all the vectors
        layout = Layout(len(rhs) - 1, output_count, output_count)
        centering = Centering(layout, self._means.repeat(1, rhs.shape[1]))

        def multiply_hessian(vector: Tensor) -> Tensor:
            params = vector.view_as(rhs)
            changes = self.multiply(params)
            self._rounded_curvature.multiply(changes.transpose(0, 1))
            if row_scales is not None:
                changes *= row_scales
            product = self.multiply_transposed(changes)
            if (norm_hessian := self.model.norm_hessian) is not None:
                product += apply_to_flat_params(norm_hessian.multiply, params)
            return product.addcmul_(params, self._ridge).flatten()

        def precondition(vector: Tensor) -> Tensor:
            params = centering.to_centered_gradient(vector.clone())
            params.view_as(rhs).mul_(inverse_diagonal)
            return centering.to_original_params(params)

        return run_conjugate_gradients(
            multiply_hessian, precondition, rhs.flatten(), _MAX_ITERATIONS, should_stop
        ).solution.view_as(rhs)

    def multiply(self, params: Tensor) -> Tensor:
        return self.operator.multiply_affine(params.flatten(1)).unflatten(1, params.shape[1:])

    def multiply_transposed(self, per_row: Tensor) -> Tensor:
        sums = self.operator.multiply_affine_transposed(per_row.flatten(1))
        return sums.unflatten(1, per_row.shape[1:])
