"""Starting points for the ridge paths of many binary targets on one dense X.

A ridge is invariant under rotation. In the eigenbasis of the covariance of X, a diagonal matrix
approximates the Hessian of every target at every alpha, so one eigendecomposition preconditions
them all. The rotation is in float32, so its solutions must still be certified on X itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..objective.tolerance import Tolerance
from ..operators.tensors import MAX_COPIED_ENTRIES, matmul
from .devices import CPU, disable_autocast
from .problem_set import BatchResult, ProblemSet
from .spec import ModelSpecification

_SAVED_PRODUCTS_PER_FIT = 60  # with X or its transpose, for correlated columns
_EIGENDECOMPOSITION_COST = 3  # relative to the rotation of a square matrix


def is_worth_rotating(batch: ProblemSet, spec: ModelSpecification, alphas: NDArray[Any]) -> bool:
    """Whether `batch` has paths for distinct targets, and enough fits to amortise the rotation."""
    X = batch.X
    if not (isinstance(X, Tensor) and X.is_cpu and batch.is_shared and batch.class_count == 2):
        return False
    is_uniform_ridge = spec.penalty_factor is None and spec.intercept_scaling is None
    if not (is_uniform_ridge and len(batch.labels) > 1 and len(alphas) > 1 and alphas.all()):
        return False
    row_count, feature_count = X.shape
    cost = feature_count * (1 + _EIGENDECOMPOSITION_COST * feature_count / row_count)
    saving = _SAVED_PRODUCTS_PER_FIT * batch.count * len(alphas)
    return cost <= saving and X.numel() <= 4 * MAX_COPIED_ENTRIES


@torch.inference_mode()
def compute_path_starts(
    solve: Callable[..., BatchResult],
    batch: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    tolerance: Tolerance,
    max_iter: int,
) -> NDArray[Any] | None:
    """Approximate optima laid out like `BatchResult.params`, or None if float32 overflows."""
    with disable_autocast(CPU):
        X, feature_count = batch.X.double(), batch.X.shape[1]
        center = X.mean(0) * spec.fit_intercept
        X = (X - center).float()
        if not (covariance := matmul(X.T, X)).isfinite().all():
            return None
        axes = torch.linalg.eigh(covariance)[1]
        rotated = replace(batch, X=matmul(X, axes), has_orthogonal_columns=True)
    tolerance = Tolerance(tolerance.relative / 4, requires_certificate=False)
    params = torch.from_numpy(solve(rotated, spec, alphas, tolerance, max_iter, None).params)
    coef = params[..., :feature_count] @ axes.double().T
    starts = torch.cat((coef, params[..., feature_count:] - coef @ center[:, None]), -1)
    return starts.numpy() if starts.isfinite().all() else None
