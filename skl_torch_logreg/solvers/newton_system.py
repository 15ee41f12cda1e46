"""Factorisations of the exact Hessian that remain accurate for ill-conditioned X."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..objective.layout import Layout
from ..objective.norm_hessian import NormHessian
from ..objective.penalty import Penalty
from .basis import COLLINEARITY_TOLERANCE, Basis, find_basis
from .conjugate_gradients import LinearMap
from .factorization import (
    DAMPING,
    MIN_DIAGONAL,
    MIN_PIVOT,
    compute_damped_cholesky,
    compute_min_pivot,
    solve,
    try_cholesky,
)
from .objective import Objective, State
from .precision import Float64RequiredError

# A relative curvature far below the resolution of the data. As a ridge, it distributes an effect
# over collinear columns. As a floor, it gives saturated columns a nonzero norm.
_NEGLIGIBLE_CURVATURE = 1e-30


@dataclass
class SmoothSystem:
    """For objectives without a lasso term or bounds."""

    layout: Layout
    cholesky_factor: Tensor
    basis: Basis | None = None
    is_damped: bool = False

    @classmethod
    def from_state(
        cls, objective: Objective, state: State, dtype: torch.dtype, basis: Basis | None = None
    ) -> "SmoothSystem":
        """Factorise in the original columns if that is accurate, else in an orthogonalised basis.

        The `basis` of an earlier system is reused while it needs no damping.
        """
        if basis is None:
            system = cls.from_hessian(
                objective, objective.compute_hessian(state.point, dtype), dtype
            )
        elif (system := cls.from_basis(objective, state, basis)).is_damped:
            system = None
        return system or cls.from_basis(objective, state, find_basis_at_state(objective, state))

    @classmethod
    def from_hessian(
        cls, objective: Objective, hessian: Tensor, dtype: torch.dtype
    ) -> "SmoothSystem | None":
        layout = objective.layout
        if layout.output_count > 1:  # steps are centred over classes, so their mean has no ridge
            _get_diagonal_blocks(hessian, layout.output_count).sub_(
                objective.penalty.ridge[:: layout.output_count] / layout.output_count
            )
        regularize_softmax_null_space(hessian, layout.output_count)
        cholesky_factor, is_accurate = try_cholesky(hessian, dtype)
        if not is_accurate and dtype == torch.float32:
            raise Float64RequiredError
        return cls(layout, cholesky_factor) if is_accurate else None

    @classmethod
    def from_basis(cls, objective: Objective, state: State, basis: Basis) -> "SmoothSystem":
        layout = objective.layout
        squared_norms = objective.layout.expand_to_parameters(basis.squared_norms)
        ridge = basis.transform_diagonal_hessian(
            objective.penalty.ridge + _NEGLIGIBLE_CURVATURE * squared_norms
        )
        hessian = _compute_masked_loss_hessian(objective, state, basis)
        # A sample can omit all nonzeros of a rare column, whose step would then be unbounded.
        is_unsampled = (
            (hessian.diagonal() == 0)
            & ~basis.null_parameter_mask
            & objective.penalty.is_unpenalized
        )
        hessian += layout.center_class_coefficients(ridge.reshape(-1)).view_as(ridge)
        hessian.diagonal().add_(squared_norms * (basis.fixed_parameter_mask | is_unsampled))
        regularize_softmax_null_space(hessian, layout.output_count)
        cholesky_factor = compute_damped_cholesky(hessian)
        is_damped = bool(compute_min_pivot(cholesky_factor, hessian) < MIN_PIVOT[hessian.dtype])
        return cls(layout, cholesky_factor, basis, is_damped)

    def solve(self, gradient: Tensor, ridge_gradient: Tensor | None = None) -> Tensor:
        """Return the inverse Hessian times `gradient`, whose ridge term is `ridge_gradient`.

        Along collinear columns, the other terms are rounding error.
        """
        basis = self.basis
        if basis is None:
            return self.layout.center_class_coefficients(solve(self.cholesky_factor, gradient))
        solution = solve(
            self.cholesky_factor, basis.transform_denoised_gradient(gradient, ridge_gradient)
        )
        return self.layout.center_class_coefficients(basis.to_original_params(solution))


@dataclass
class FreeSetSystem:
    """For objectives in which the lasso or a bound fixes some parameters.

    Those constraints act on the raw coefficients, so this system cannot change variables. If the
    Hessian is ill-conditioned, it uses QR on a square root instead, as in least squares.
    """

    hessian: Tensor
    root: Tensor | None = None  # the Hessian is root.T @ root, plus `diagonal`
    diagonal: Tensor | None = None
    basis: Basis | None = None

    @classmethod
    def from_state(cls, objective: Objective, state: State) -> "FreeSetSystem":
        layout, basis = objective.layout, find_basis_at_state(objective, state)
        squared_norms = layout.expand_to_parameters(basis.squared_norms)
        if basis.replacement is None:
            hessian = objective.compute_hessian(state.point, torch.float64)
            hessian.diagonal().add_(squared_norms, alpha=_NEGLIGIBLE_CURVATURE)
            return cls(hessian, basis=basis)
        hessian = _compute_masked_loss_hessian(objective, state, basis)
        # The lasso must be able to move along collinear columns and the softmax null space, so
        # their damping is below the curvature of any direction that the data resolves.
        curvature_ratios = layout.sum_per_feature(hessian.diagonal()) / basis.squared_norms[:-1]
        min_ratio = (
            curvature_ratios.nan_to_num_(1.0).masked_fill_(basis.is_null[:-1], 1.0).min().div_(1000)
        )
        damping = min_ratio.clamp_(COLLINEARITY_TOLERANCE**2, DAMPING)
        root = basis.inverse_transform_gradient(
            _compute_projected_root(hessian, layout.output_count)
        ).T
        hessian = root.T @ root
        diagonal = (
            objective.penalty.ridge
            + damping * hessian.diagonal()
            + _NEGLIGIBLE_CURVATURE * squared_norms
        )
        hessian.diagonal().add_(diagonal.clamp_min_(MIN_DIAGONAL))
        return cls(hessian, root, diagonal, basis)

    def move_to_host(self) -> "FreeSetSystem":
        parts = (self.hessian, self.root, self.diagonal)
        hessian, root, diagonal = (part if part is None else part.cpu() for part in parts)
        assert hessian is not None
        return FreeSetSystem(hessian.contiguous(), root, diagonal)

    def factorize(self, free_set: Tensor, norm_hessian: NormHessian | None = None) -> Tensor:
        """The lower Cholesky factor of the Hessian plus `norm_hessian`, on `free_set`."""
        if self.root is None or self.diagonal is None:
            hessian = self.hessian.index_select(0, free_set).index_select(1, free_set)
            if norm_hessian is not None:
                hessian += norm_hessian.compute_matrix(free_set)
            return compute_damped_cholesky(hessian)
        roots = [self.root[:, free_set], self.diagonal[free_set].sqrt().diag()]
        if norm_hessian is not None:
            roots.append(norm_hessian.compute_root(free_set))
        upper: Tensor = torch.linalg.qr(torch.cat(roots), mode="r").R
        return upper.T

    def create_solver(self, penalty: Penalty, params: Tensor) -> LinearMap:
        """A product with the inverse Hessian on the free set at `params`, and zero elsewhere."""
        free_set = penalty.compute_free_set_mask(params).nonzero()[:, 0]
        cholesky_factor = self.factorize(free_set, penalty.compute_norm_hessian(params))
        return lambda vector: torch.zeros_like(vector).index_copy_(
            0, free_set, solve(cholesky_factor, vector[free_set])
        )

    def multiply(self, vector: Tensor) -> Tensor:
        if self.root is None or self.diagonal is None:
            return self.hessian @ vector
        return (self.root @ vector) @ self.root + self.diagonal * vector


def find_basis_at_state(objective: Objective, state: State) -> Basis:
    return find_basis(
        objective.data,
        objective.penalty,
        objective.apply_curvature_floor(state, _NEGLIGIBLE_CURVATURE),
    )


def regularize_softmax_null_space(hessian: Tensor, output_count: int) -> Tensor:
    """Add curvature, in place, along the softmax null space (equal shifts of all classes).

    It is proportional to each class's curvature, so that small curvatures are not lost to rounding.
    Leading axes index problems.
    """
    if output_count > 1:
        curvatures, proportions = _compute_class_curvatures(hessian, output_count)
        _get_diagonal_blocks(hessian, output_count).addcmul_(
            curvatures.mT.unsqueeze(-2), proportions.mT.unsqueeze(-3)
        )
    return hessian


def _compute_projected_root(hessian: Tensor, output_count: int) -> Tensor:
    """L with L @ L.T = `hessian`, without regularisation along the softmax null space."""
    proportions = _compute_class_curvatures(hessian, output_count)[1]
    cholesky_factor = compute_damped_cholesky(regularize_softmax_null_space(hessian, output_count))
    if output_count == 1:
        return cholesky_factor
    by_class = cholesky_factor.reshape(*proportions.shape, -1)
    return (by_class - proportions[..., None] * by_class.sum(1, keepdim=True)).flatten(0, 1)


def _compute_class_curvatures(hessian: Tensor, output_count: int) -> tuple[Tensor, Tensor]:
    curvatures = (
        hessian.diagonal(0, -2, -1).unflatten(-1, (-1, output_count)).clamp_min(MIN_DIAGONAL)
    )
    return curvatures, curvatures / curvatures.sum(-1, keepdim=True)


def _get_diagonal_blocks(hessian: Tensor, output_count: int) -> Tensor:
    """A view of each column's block, of shape (n_outputs, n_outputs, n_columns)."""
    shape = -1, output_count
    return hessian.unflatten(-1, shape).unflatten(-3, shape).diagonal(0, -4, -2)


def _compute_masked_loss_hessian(objective: Objective, state: State, basis: Basis) -> Tensor:
    hessian = objective.compute_loss_hessian(state.point, torch.float64, basis)
    return hessian.masked_fill_(basis.null_parameter_mask, 0.0).masked_fill_(
        basis.null_parameter_mask[:, None], 0.0
    )
