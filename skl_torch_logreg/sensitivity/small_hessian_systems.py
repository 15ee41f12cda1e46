"""Hessian systems of a batch of small ridge problems, solved on a centred copy of each X.

Right-hand sides and solutions have shape (problems, outputs, features + 1), with the intercepts
last. As in `hessian_system.py`, multinomial ones have zero mean over the classes.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.curvature import Curvature
from ..objective.tolerance import Tolerance
from ..operators.problem_axis import StackedOperator
from ..solvers.conjugate_gradients import LinearMap
from ..solvers.factorization import invert, solve, try_cholesky
from ..solvers.newton_system import regularize_softmax_null_space
from .hessian_system import MAX_BATCH_ITERATIONS, solve_to_tolerance

# These bound the cost of building a preconditioner, relative to that of the products it saves.
_MAX_CLASS_BLOCK_WIDTH, _MAX_POOLED_WIDTH_PER_OUTPUT = 70, 250


class SmallHessianSystems:
    """The columns are centred by their curvature-weighted means, which decouples the intercepts."""

    def __init__(self, X: Tensor, curvature: Curvature, alpha: float, rhs: Tensor) -> None:
        self._curvature, self._alpha = curvature, alpha
        self._output_curvature = curvature.compute_output_curvature()
        self._row_weights = weights = self._output_curvature.sum(-1, keepdim=True)
        self._means = (weights.mT @ X).div_(weights.sum(1, keepdim=True)).nan_to_num_(0.0)
        self._design = X.new_ones(*weights.shape[:2], rhs.shape[2])
        torch.sub(X, self._means, out=self._design[..., :-1])
        self._rhs = rhs.clone(memory_format=torch.contiguous_format)
        self._rhs[..., :-1].addcmul_(rhs[..., -1:], self._means, value=-1)

    def solve_by_cholesky(self) -> tuple[Tensor, NDArray[Any]]:
        """Return the solutions, and a mask of the valid ones."""
        operator = StackedOperator(self._design[..., :-1])
        hessians = self._curvature.assemble_hessian(operator, torch.float64)
        output_count = self._rhs.shape[1]
        regularize_softmax_null_space(hessians[:, -output_count:, -output_count:], output_count)
        hessians.diagonal(0, 1, 2)[:, :-output_count].add_(self._alpha)
        factor, is_valid = try_cholesky(hessians, torch.float64)
        solution = solve(factor, self._rhs.mT.flatten(1)).unflatten(1, (-1, output_count)).mT
        return self._to_original_params(solution), is_valid

    def solve_by_conjugate_gradients(
        self, tolerance: Tolerance, dtype: torch.dtype
    ) -> tuple[Tensor, NDArray[Any]]:
        """Return the solutions, and whether each met `tolerance`. Products with X use `dtype`."""
        design, shape = self._design.to(dtype), self._rhs.shape
        ridge = self._rhs.new_full(shape[2:], self._alpha)
        ridge[-1] = 0.0
        precondition, is_valid = self._create_preconditioner(design, ridge)

        def multiply_hessian(vectors: Tensor) -> Tensor:
            params = vectors.view(shape)
            changes = self._curvature.multiply(torch.bmm(params.to(dtype), design.mT).double().mT)
            products = torch.bmm(changes.mT.to(dtype), design).double()
            return products.addcmul_(params, ridge).flatten(1)

        solution, has_converged = solve_to_tolerance(
            multiply_hessian,
            lambda vectors: _center_classes(precondition(vectors.view(shape))).flatten(1),
            self._rhs.flatten(1),
            tolerance,
            MAX_BATCH_ITERATIONS,
        )
        return self._to_original_params(solution), has_converged & is_valid

    def _create_preconditioner(self, design: Tensor, ridge: Tensor) -> tuple[LinearMap, Any]:
        """The Hessian's block for each class, one pooled block for them all, or its diagonal.

        The second result is a mask of the problems whose blocks are valid.
        """
        problem_count, output_count, width = shape = self._rhs.shape
        weights = self._output_curvature.mT
        if width > _MAX_CLASS_BLOCK_WIDTH:  # each row's mean eigenvalue
            weights = self._row_weights.mT / max(output_count - 1, 1)
        if width > min(_MAX_POOLED_WIDTH_PER_OUTPUT * output_count, 2 * design.shape[1]):
            return (weights @ self._design.square()).add_(ridge).reciprocal_().mul, True
        scaled = (design[:, None] * weights.sqrt().to(design.dtype)[..., None]).flatten(0, 1)
        blocks = torch.bmm(scaled.mT, scaled)
        blocks.diagonal(0, 1, 2).add_(ridge)
        factors, is_valid = try_cholesky(blocks, blocks.dtype)
        inverses = invert(factors).double()

        def precondition(vectors: Tensor) -> Tensor:
            return torch.bmm(vectors.view(len(inverses), -1, width), inverses).view(shape)

        return precondition, is_valid.reshape(problem_count, -1).all(1)

    def _to_original_params(self, flat_solution: Tensor) -> Tensor:
        solution = _center_classes(flat_solution.reshape(self._rhs.shape))
        solution[..., -1:].sub_(solution[..., :-1] @ self._means.mT)
        return solution


def _center_classes(params: Tensor) -> Tensor:
    """In place."""
    output_count = params.shape[1]
    if output_count > 1:
        params.sub_(params.sum(1, keepdim=True), alpha=1 / output_count)
    return params
