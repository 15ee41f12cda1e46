"""Choosing an executor for a batch of problems, and running it."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..lazy_imports import to_host
from ..objective.tuning import TUNING
from ..operators.row_space import compute_dual_coef, factorize_rows
from ..operators.tensors import MAX_COPIED_ENTRIES
from ..operators.threads import limit_threads
from ..solvers.certifier import add_rounding_margin
from .batch import BatchResult, ProblemBatch
from .devices import disable_autocast
from .features import has_finite_sum
from .kernel_executor import (
    get_kernel_name,
    is_worth_compiling,
    solve_with_kernel,
    uses_dense_kernel,
)
from .principal_axes import compute_path_starts, is_worth_rotating
from .spec import ModelSpecification, create_tolerance
from .torch_executor import solve_with_torch

_LOGGER = logging.getLogger(__name__)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class Executor(Enum):
    KERNEL = "kernel"
    TORCH_BATCH = "torch, with a problem axis"
    TORCH = "torch, one fit at a time"


class Shape(NamedTuple):
    problem_count: int
    alpha_count: int
    row_count: int
    feature_count: int
    output_count: int
    nonzero_count: int | None  # if X is sparse
    is_shared: bool


def select_executor(shape: Shape, spec: ModelSpecification, device: torch.device) -> Executor:
    if spec.requires_single_fit:
        return Executor.TORCH
    has_problem_axis = shape.problem_count > 1 and spec.is_ridge and spec.prior_coef is None
    if device.type != "cpu":
        # A large multinomial fit saturates a GPU alone, and several would only take more memory.
        entry_count = shape.row_count * shape.feature_count * shape.output_count
        is_faster = has_problem_axis and (
            shape.output_count == 1 or entry_count <= MAX_COPIED_ENTRIES
        )
        return Executor.TORCH_BATCH if is_faster else Executor.TORCH
    entry_count = shape.row_count * shape.feature_count
    can_copy = shape.nonzero_count is not None or entry_count <= MAX_COPIED_ENTRIES
    if shape.nonzero_count is not None:
        entry_count = min(entry_count, int(TUNING.sparse_entry_cost * shape.nonzero_count))
    parameter_count = shape.feature_count * shape.output_count
    work = entry_count * shape.output_count + parameter_count
    can_copy &= parameter_count <= MAX_COPIED_ENTRIES // 4
    is_repeated = shape.problem_count * shape.alpha_count > 1
    # These take many short steps, each of which is slow to interpret.
    is_iterative = is_repeated or spec.l1_ratio > 0 or shape.output_count > 1
    max_work = TUNING.max_kernel_work * (TUNING.repeated_work_factor if is_iterative else 1)
    if spec.l1_ratio:
        # Without groups, a multinomial working set always has an explicit Hessian.
        max_support = parameter_count
        if spec.l1_ratio == 1:
            max_support = min(parameter_count, shape.row_count * shape.output_count)
        is_matrix_free = shape.output_count == 1 or spec.has_groups
        is_tractable = is_matrix_free or max_support <= TUNING.max_kernel_parameters
        is_wide = shape.feature_count > shape.row_count
        is_faster = is_repeated or work <= max_work or is_wide or spec.has_groups
        return Executor.KERNEL if can_copy and is_tractable and is_faster else Executor.TORCH
    if spec.has_free_coefs:
        work = max(work, shape.row_count * parameter_count**2 // 100)
    # One matrix product serves many binary problems much faster than a kernel serves each.
    shares_products = has_problem_axis and shape.is_shared and shape.output_count == 1
    if shares_products and work * min(shape.problem_count, 40) > 10 * TUNING.max_kernel_work:
        return Executor.TORCH_BATCH
    return Executor.KERNEL if can_copy and work <= max_work else Executor.TORCH


def solve_batch(
    batch: ProblemBatch,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    device: torch.device,
    max_iter: int,
    starts: NDArray[Any] | None = None,
    records_all_losses: bool = False,
) -> BatchResult | None:
    """Solve each problem along `alphas`, or return None if single torch fits would be faster.

    A fit whose gap is NaN has to be continued by a single torch fit. `starts` is laid out like
    `BatchResult.params`, and may cover only the first alphas. Without `records_all_losses`, the
    losses are valid only at the last alpha.
    """
    X, layout = batch.X, batch.get_layout(spec)
    if batch.class_count < 2 or max_iter == 0:
        return None
    if spec.prior_coef is not None and len(spec.prior_coef) != layout.n_outputs:
        return None  # a single fit reports the error
    row_count, feature_count = X.shape[-2:]
    nonzero_count = None if isinstance(X, Tensor) else X.nnz
    if batch.proportions is not None:
        row_count = int(np.count_nonzero(batch.proportions))
    shape = Shape(
        batch.count,
        len(alphas),
        row_count,
        feature_count,
        layout.n_outputs,
        nonzero_count,
        X.ndim == 2,
    )
    is_plain_ridge = spec.is_ridge and spec.prior_coef is None and alphas.all()
    uses_row_space = is_plain_ridge and starts is None and _is_wide(shape)
    executor = select_executor(
        shape._replace(feature_count=row_count) if uses_row_space else shape, spec, device
    )
    if executor is Executor.KERNEL and batch.count * len(alphas) == 1:
        name = get_kernel_name(spec, uses_dense_kernel(X))
        executor = executor if is_worth_compiling(name) else Executor.TORCH
    _LOGGER.debug("%s runs on %s", shape, executor.value)
    if executor is Executor.TORCH:
        return None
    if batch.weights is not None and not has_finite_sum(X):  # a kernel skips rows without weight
        return None
    is_float32 = batch.is_float32
    tolerance = create_tolerance(spec, layout, is_float32, 1.0)
    solve: Callable[..., BatchResult] = partial(
        solve_with_kernel, records_all_losses=records_all_losses
    )
    if executor is Executor.TORCH_BATCH:
        solve = partial(_solve_in_inference_mode, device=device)
        is_cold = device.type == "cpu" and starts is None and not uses_row_space
        if is_cold and is_worth_rotating(batch, spec, alphas):
            starts = compute_path_starts(solve, batch, spec, alphas, tolerance, max_iter)
    if uses_row_space:
        result = _solve_in_row_space(solve, batch, spec, alphas, tolerance, max_iter, device)
    else:
        result = solve(batch, spec, alphas, tolerance, max_iter, starts)
    has_free_coefs = spec.has_free_coefs or not alphas.all()
    resolution = _FLOAT32_EPSILON if is_float32 else math.ulp(1.0)
    gaps = add_rounding_margin(result.gaps, resolution if has_free_coefs else 0.0)
    result.gaps = np.where(gaps <= tolerance.get_relative_tolerance(is_float32), gaps, np.nan)
    return result


def _solve_in_inference_mode(*arguments: Any, device: torch.device) -> BatchResult:
    with torch.inference_mode(), disable_autocast(device), np.errstate(all="ignore"):
        return solve_with_torch(*arguments, device=device)  # type: ignore[misc]


def _is_wide(shape: Shape) -> bool:
    """Whether the products between all pairs of rows cost less than they save."""
    if shape.nonzero_count is not None or shape.feature_count < 1.5 * shape.row_count:
        return False
    use_count = (
        shape.output_count * shape.alpha_count * (shape.problem_count if shape.is_shared else 1)
    )
    can_copy = shape.row_count * shape.feature_count <= MAX_COPIED_ENTRIES
    return can_copy and shape.row_count <= TUNING.row_space_rows_per_output * use_count


def _solve_in_row_space(
    solve: Callable[..., BatchResult],
    batch: ProblemBatch,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    tolerance: Any,
    max_iter: int,
    device: torch.device,
) -> BatchResult:
    X: Tensor = batch.X
    (row_count, feature_count), is_serial = X.shape[-2:], X.numel() < TUNING.max_kernel_work / 10
    scales = None if spec.penalty_factor is None else torch.from_numpy(spec.penalty_factor**-0.5)
    with torch.inference_mode(), limit_threads(is_serial):
        scaled = X.to(device, torch.float64)
        scaled = scaled if scales is None else scaled * scales.to(device)
        factor = factorize_rows([scaled])
    reduced_plan = replace(spec, penalty_factor=None)
    reduced = solve(replace(batch, X=factor), reduced_plan, alphas, tolerance, max_iter, None)
    with torch.inference_mode(), limit_threads(is_serial):
        params = torch.from_numpy(reduced.params).to(device)
        # A shared factor takes all the problems' coefficients as right-hand sides of one system.
        reduced_coef = params[..., :row_count].reshape(*factor.shape[:-2], -1, row_count)
        coef = compute_dual_coef(factor, reduced_coef.mT).mT @ scaled
        coef = coef if scales is None else coef * scales.to(device)
        coef = coef.reshape(*params.shape[:-1], feature_count)
        starts = to_host(torch.cat((coef, params[..., row_count:]), -1))
    remaining = max_iter - int(reduced.iteration_counts.max())
    result = solve(batch, spec, alphas, replace(tolerance, allows_polish=False), remaining, starts)
    # The history is that of the reduced problem, which has the same objective.
    result.iteration_counts, result.losses = reduced.iteration_counts, reduced.losses
    result.method_indices = reduced.method_indices
    return result
