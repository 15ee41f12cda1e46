"""The Newton step of `row_deletion.py`, estimated from Hessian products alone.

A row's logits change by T g, where T = S inv(I - W S). Each probe perturbs the rows' gradients by
noise of covariance W and the penalty's gradient by noise whose covariance is its Hessian, and
solves for the response of the parameters. If u is the response of a row's logits and r is its noise
minus W u, then cov(u) W = T cov(r). T is modelled as a scalar times its value under a diagonal
Hessian, and the trace of that identity gives the scalar.
"""

import torch
from torch import Tensor

from .hessian_products import HessianProducts, apply_to_flat_params
from .row_deletion import QuadraticModel, RowDeletion

_TINY = 1e-300
_MIN_COMPLEMENT = 1e-3  # of a leverage under the diagonal Hessian
_RELATIVE_TOLERANCE = 5e-4  # of the decrease of the quadratic in conjugate gradients


class _ProbeSolver(HessianProducts):
    def __init__(self, model: QuadraticModel) -> None:
        super().__init__(model)
        self.generator = torch.Generator().manual_seed(0)

    def compute_diagonal_variances(self) -> Tensor:
        """T for each logit, if the Hessian were its diagonal minus the row's own terms.

        With a = x ** 2 / diagonal, that is sum(a / (1 - W a)). The formula here matches its first
        derivative in W, and is exact if the nonzero entries of a are equal.
        """
        inverse_diagonal, variances = self.invert_diagonal(self.loss_diagonal[:, None])[:, 0], []
        for rows, block in self.operator.blocks:
            squares = block.compute_abs_power(2, torch.float64)
            first = squares.multiply_affine(inverse_diagonal)
            fourth_powers = squares.compute_abs_power(2, torch.float64)
            second = fourth_powers.multiply_affine(inverse_diagonal.square())
            complement = 1 - self.weights[rows] * second / first.clamp_min(_TINY)
            variances.append(first / complement.clamp_min(_MIN_COMPLEMENT))
        return torch.cat(variances)

    def sample_responses(self, probe_count: int) -> tuple[Tensor, Tensor]:
        """The logits' responses u, and the rows' noise: (row_count, probe_count, output_count)."""
        ridge = self.model.ridge.to(self.dtype)[:, None]
        signs = self._sample_signs(len(self.weights), probe_count).transpose(0, 1)
        noise = self.curvature.multiply_root(signs).transpose(0, 1).to(self.dtype)
        rhs = self._sample_signs(len(ridge), probe_count).mul_(ridge.sqrt())
        if (norm_hessian := self.model.norm_hessian) is not None:
            signs = self._sample_signs(len(ridge), probe_count)
            rhs += apply_to_flat_params(norm_hessian.multiply_root, signs)
        rhs += self.multiply_transposed(noise)
        solution = self.solve(rhs, lambda state: state.has_slowed(_RELATIVE_TOLERANCE))
        return self.multiply(solution).double(), noise.double()

    def _sample_signs(self, length: int, probe_count: int) -> Tensor:
        shape = length, probe_count, self.model.logits.shape[1]
        return torch.randint(2, shape, generator=self.generator, dtype=self.dtype).mul_(2).sub_(1)


def estimate_row_deletion(model: QuadraticModel, probe_count: int) -> RowDeletion:
    """`probe_count` is at least 2. The probes have a fixed seed, so the result is reproducible."""
    solver, output_count = _ProbeSolver(model), model.logits.shape[1]
    variances = solver.compute_diagonal_variances()
    numerators, denominators = [], []
    for probes in solver.split_vectors(probe_count):
        responses, noise = solver.sample_responses(len(probes))
        gradient_changes = responses.clone()
        solver.curvature.multiply(gradient_changes.transpose(0, 1))
        numerators.append((responses * gradient_changes).sum(2).relu_())
        denominators.append(((noise - gradient_changes).square_() * variances[:, None]).sum(2))
    numerator = torch.cat(numerators, 1)
    odds = (variances * solver.weights).sum(1)
    variances *= _estimate_ratios(numerator, torch.cat(denominators, 1), odds)[:, None]
    changes = variances * model.loss.compute_value_and_residual(model.logits)[1]
    if output_count > 1:
        return RowDeletion(changes, numerator.mean(1).clamp_max_(output_count - 1))
    odds = solver.curvature.multiply(variances)[:, 0]
    return RowDeletion(changes, odds / (1 + odds))


def _estimate_ratios(numerators: Tensor, denominators: Tensor, odds: Tensor) -> Tensor:
    """Each row's ratio of means over the probes, shrunk towards a trend in its `odds`, W T.

    Sampling noise would bias a convex loss upwards. The covariance between two halves of the probes
    estimates the variance of the true ratios about the trend, and the shrinkage restores it.
    """
    halves = slice(None), slice(0, None, 2), slice(1, None, 2)
    logarithms = torch.stack(
        [(numerators[:, half].sum(1) / denominators[:, half].sum(1)).log() for half in halves], 1
    )
    is_sampled = logarithms.isfinite().all(1, keepdim=True)
    logarithms = logarithms.where(is_sampled, 0.0)
    leverages = odds / (1 + odds)
    weights = leverages * is_sampled[:, 0]
    weights /= weights.sum().clamp_min(_TINY)
    covariates = torch.stack((torch.ones_like(odds), leverages, leverages.square()), 1)
    weighted = covariates.T * weights
    projection = torch.linalg.pinv(weighted @ covariates, 1e-10) @ weighted
    trends = covariates @ (projection @ logarithms)
    residuals, first, second = (logarithms - trends).where(is_sampled, 0.0).unbind(1)
    # The noise grows with the leverage, so each row has its own shrinkage.
    signal_variance = (weights @ (first * second)).relu()
    total_variances = (covariates @ (projection @ residuals.square())).maximum(signal_variance)
    shrinkage = (signal_variance / total_variances.clamp_min(_TINY)).sqrt()
    # The logarithm of a mean has a bias of order 1 / probe_count, which a jackknife removes.
    return (2 * trends[:, 0] - trends[:, 1:].mean(1) + residuals * shrinkage).exp()
