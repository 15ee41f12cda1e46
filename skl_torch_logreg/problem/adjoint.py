"""The adjoint system `hessian @ adjoint = rhs` at the optimum of each problem in a ridge batch.

Parameters, right-hand sides and solutions are float64 tensors of shape (problems, outputs,
features + 1), with the intercepts last.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.tolerance import Tolerance
from ..objective.tuning import TUNING
from ..operators.row_space import compute_dual_coef, factorize_rows
from ..operators.tensors import MAX_COPIED_ENTRIES, MAX_SCRATCH_ENTRIES, split_range
from ..options import get_options
from ..sensitivity.hessian_system import solve_hessian_system
from ..sensitivity.small_hessian_systems import SmallHessianSystems
from ..solvers.precision import MIN_FLOAT32_GAP
from .problem_set import ProblemSet
from .spec import ModelSpecification
from .torch_executor import create_data, create_objective, create_shared_operator
from .training_set import TrainingSet

# Of a row's squared norm times its weight over alpha. `factorize_rows` perturbs the system by
# 1e-12 times this ratio.
_MAX_ROW_SPACE_CONDITION = 1e7
CPU_CHUNK_ENTRIES = 2**19  # of a temporary that should stay in cache


@dataclass
class AdjointSystem:
    batch: ProblemSet
    spec: ModelSpecification
    tolerance: Tolerance
    params: Tensor
    rhs: Tensor  # for a multinomial model, with zero mean over the classes

    def solve(self) -> tuple[Tensor, NDArray[Any]]:
        """Return the solutions, and whether each met the tolerance."""
        (row_count, feature_count), output_count = self.batch.X.shape[-2:], self.rhs.shape[1]
        is_shared, entry_count = self.batch.is_shared, row_count * feature_count
        max_entries = CPU_CHUNK_ENTRIES if self.rhs.is_cpu else MAX_COPIED_ENTRIES
        if not is_shared and self.batch.count > (chunk_size := max(max_entries // entry_count, 1)):
            return self._solve_chunks(chunk_size)
        use_count = output_count * (self.batch.count if is_shared else 1)
        is_wide = feature_count >= 1.5 * row_count and entry_count <= MAX_COPIED_ENTRIES
        is_wide &= row_count <= TUNING.row_space_rows_per_output * use_count
        if is_wide and (result := self._solve_in_row_space()) is not None:
            return result
        size = output_count * (feature_count + 1)
        work, cholesky_work = row_count * size, (row_count + size / 3) * size**2
        is_small = work <= get_options().max_batched_adjoint_work
        work_factor, overhead = get_options().adjoint_cg_costs
        if is_small and cholesky_work <= work_factor * work + overhead / self.batch.count:
            chunk_size = max_entries // max(work, size**2, row_count * output_count**2)
            solve = self._solve_by_cholesky
        elif is_shared and output_count == 1 < self.batch.count:
            chunk_size, solve = MAX_SCRATCH_ENTRIES // (row_count + size), self._solve_with_shared_X
        elif is_small:
            chunk_size, solve = max_entries // entry_count, self._solve_by_conjugate_gradients
        else:
            return self._solve_remaining(torch.empty_like(self.rhs), np.zeros(len(self.rhs), bool))
        if self.batch.count > max(chunk_size, 1):
            return self._solve_chunks(chunk_size)
        return self._solve_remaining(*solve())

    def _solve_chunks(self, chunk_size: int) -> tuple[Tensor, NDArray[Any]]:
        solution = torch.empty_like(self.rhs)
        has_converged = np.empty(self.batch.count, bool)
        for part in split_range(self.batch.count, chunk_size):
            batch = self.batch.select_problems(part)
            chunk = replace(self, batch=batch, params=self.params[part], rhs=self.rhs[part])
            solution[part], has_converged[part] = chunk.solve()
        return solution, has_converged

    def _solve_in_row_space(self) -> tuple[Tensor, NDArray[Any]] | None:
        """Outside the row space of X, the Hessian is the ridge. None if X is ill-conditioned."""
        X, alpha, weights = self.batch.X.double(), self.spec.alpha, self.batch.weights
        factor = factorize_rows([X])
        max_weight = 1.0 if weights is None else weights.max()
        if not factor.square().sum(-1).max().item() * max_weight < _MAX_ROW_SPACE_CONDITION * alpha:
            return None
        # A shared factor takes all the problems' vectors as right-hand sides of one system.
        vectors = torch.cat((self.params, self.rhs), 1)
        products = vectors[..., :-1].reshape(*X.shape[:-2], -1, X.shape[-1]) @ X.mT
        reduced = torch.linalg.solve_triangular(factor, products.mT, upper=False).mT
        reduced = torch.cat((reduced.reshape(*vectors.shape[:2], -1), vectors[..., -1:]), -1)
        params, rhs = reduced.chunk(2, 1)
        reduced_batch = replace(self.batch, X=factor)
        solution, has_converged = replace(self, batch=reduced_batch, params=params, rhs=rhs).solve()
        correction = (solution - rhs / alpha)[..., :-1].reshape(*X.shape[:-2], -1, X.shape[-2])
        coef = (compute_dual_coef(factor, correction.mT).mT @ X).view(*rhs.shape[:2], -1)
        coef.add_(self.rhs[..., :-1], alpha=1 / alpha)
        return torch.cat((coef, solution[..., -1:]), -1), has_converged

    def _create_small_systems(self) -> SmallHessianSystems:
        X = self.batch.X.double()
        logits = (self.params[..., :-1] @ X.mT).add_(self.params[..., -1:]).mT
        curvature = self.batch.create_loss(X.device).compute_curvature(logits)
        return SmallHessianSystems(X, curvature, self.spec.alpha, self.rhs)

    def _solve_by_cholesky(self) -> tuple[Tensor, NDArray[Any]]:
        return self._create_small_systems().solve_by_cholesky()

    def _solve_by_conjugate_gradients(self) -> tuple[Tensor, NDArray[Any]]:
        dtype = torch.float64 if self.tolerance.relative < MIN_FLOAT32_GAP else self.batch.X.dtype
        return self._create_small_systems().solve_by_conjugate_gradients(self.tolerance, dtype)

    def _solve_with_shared_X(self) -> tuple[Tensor, NDArray[Any]]:
        """For binary problems. One product with X serves them all."""
        batch, device = self.batch, self.rhs.device
        data = create_data(batch, self.spec, create_shared_operator(batch, device), device)
        solution, has_converged = solve_hessian_system(
            create_objective(data, self.spec), self.params[:, 0], self.rhs[:, 0], self.tolerance
        )
        return solution[:, None], has_converged

    def _solve_remaining(
        self, solution: Tensor, has_converged: NDArray[Any]
    ) -> tuple[Tensor, NDArray[Any]]:
        """Solve each system that has not converged on its own `TrainingSet`, in place."""
        output_count = self.rhs.shape[1]
        for index in np.flatnonzero(~has_converged).tolist():
            training_set = TrainingSet(*self.batch.get_problem(index, self.spec), self.rhs.device)
            centering = training_set.data.centering
            flat_solution, has_converged[index] = solve_hessian_system(
                training_set.objective,
                centering.to_centered_params(self.params[index].T.flatten().clone()),
                centering.to_centered_gradient(
                    self.rhs[index].T.flatten() / training_set.weight_unit
                ),
                self.tolerance,
            )
            solution[index] = centering.to_original_params(flat_solution).view(-1, output_count).T
        return solution, has_converged
