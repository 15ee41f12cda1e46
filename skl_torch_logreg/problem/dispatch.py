"""Choosing an executor for a set of problems, and running a batch executor."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.bundles import Bundle
from ..lazy_imports import to_host
from ..objective.tuning import TUNING
from ..operators.placement import is_dense
from ..operators.row_shards import RowShards
from ..operators.row_space import compute_dual_coef, factorize_rows
from ..operators.tensors import MAX_COPIED_ENTRIES, MAX_SCRATCH_ENTRIES
from ..operators.threads import limit_threads
from ..options import Executor, get_options
from ..solvers.certifier import add_rounding_margin
from . import kernel_executor, torch_executor
from .devices import CPU, disable_autocast, resolve_device
from .fallback import is_auto
from .features import is_dask
from .kernel_executor import get_bundle, solve_with_kernel, uses_dense_kernel
from .principal_axes import compute_path_starts, is_worth_rotating
from .problem_set import BatchResult, ProblemSet
from .solve_options import SolveOptions
from .spec import ModelSpecification, create_tolerance
from .starts import Starts, stack_starts
from .torch_executor import solve_with_torch

_LOGGER = logging.getLogger(__name__)
_SAVED_FRACTION = 0.8  # of the time on torch, where a kernel is the fastest executor
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class Shape(NamedTuple):
    problem_count: int
    alpha_count: int
    row_count: int
    feature_count: int
    output_count: int
    nonzero_count: int | None  # if X is sparse
    is_shared: bool
    family_name: str


class Plan(NamedTuple):
    executor: Executor
    uses_row_space: bool = False
    missing_bundle: Bundle | None = None  # which would be faster if it were compiled

    def record_torch_time(self, seconds: float) -> None:
        if self.missing_bundle is not None:
            self.missing_bundle.record_lost_time(_SAVED_FRACTION * seconds)

    def request_kernel(self, remaining_seconds: float) -> bool:
        """Whether the missing kernel has become ready, for fits with this time left on torch."""
        bundle, saved_seconds = self.missing_bundle, _SAVED_FRACTION * remaining_seconds
        return bundle is not None and saved_seconds > 0 and bundle.request(saved_seconds)


def create_plan(
    problems: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    options: SolveOptions,
    has_starts: bool,
) -> Plan:
    if not _supports_batch_executors(problems, spec, options):
        return Plan(Executor.TORCH)
    shape = _get_shape(problems, alphas)
    is_plain_ridge = spec.is_ridge and spec.prior_coef is None and alphas.all()
    # The row space has no use for starts, but saves more than they do if it is shared.
    needs_starts = has_starts and not (problems.count > 1 and problems.differs_only_in_weights)
    uses_row_space = bool(is_plain_ridge and not needs_starts and _is_wide(shape))
    if uses_row_space:
        shape = shape._replace(feature_count=shape.row_count)
    plan = Plan(
        get_options().executor or select_executor(shape, spec, options.device), uses_row_space
    )
    if plan.executor is Executor.KERNEL:
        bundle = get_bundle(spec, uses_dense_kernel(problems.X))
        if not bundle.request(0.0):
            plan = Plan(_select_torch_executor(shape, spec), uses_row_space, bundle)
    _LOGGER.debug("%s runs on %s", shape, plan.executor.value)
    return plan


def select_batch_device(
    requested: Any, problems: ProblemSet, spec: ModelSpecification, alphas: NDArray[Any]
) -> torch.device:
    """A GPU batches only ridge problems, so for other penalties "auto" prefers the kernels."""
    X = problems.X if problems.is_shared else problems.X[0]
    family = problems.family
    if spec.is_ridge:
        return resolve_device(requested, X, problems.count * family.output_count)
    is_kernel = select_executor(_get_shape(problems, alphas), spec, CPU) is Executor.KERNEL
    if is_auto(requested) and is_kernel and kernel_executor.SUPPORT.includes(family.name, spec):
        return CPU
    return resolve_device(requested, X, family.output_count, allows_float32=False)


def _get_shape(problems: ProblemSet, alphas: NDArray[Any]) -> Shape:
    X, proportions = problems.X, problems.proportions
    return Shape(
        problems.count,
        len(alphas),
        X.shape[-2] if proportions is None else int(np.count_nonzero(proportions)),
        X.shape[-1],
        problems.family.output_count,
        None if is_dense(X) else X.nnz,
        problems.is_shared,
        problems.family.name,
    )


def _supports_batch_executors(
    problems: ProblemSet, spec: ModelSpecification, options: SolveOptions
) -> bool:
    """The torch solver also reports the errors in a problem."""
    X = problems.X
    is_supported = kernel_executor.SUPPORT.includes(problems.family.name, spec)
    if not (is_supported and options.max_iter) or is_dask(X):
        return False
    if isinstance(X, RowShards):  # the kernels work on a contiguous copy of any X
        max_entry_count = MAX_SCRATCH_ENTRIES if spec.is_ridge else MAX_COPIED_ENTRIES
        if options.device != CPU or X.numel() > max_entry_count:
            return False
    output_count = problems.family.output_count
    is_valid_prior = spec.prior_coef is None or len(spec.prior_coef) == output_count
    return problems.class_count >= 2 and is_valid_prior


def _has_problem_axis(shape: Shape, spec: ModelSpecification) -> bool:
    is_repeated_ridge = shape.problem_count > 1 and not spec.has_free_coefs
    return is_repeated_ridge and torch_executor.SUPPORT.includes(shape.family_name, spec)


def _select_torch_executor(shape: Shape, spec: ModelSpecification) -> Executor:
    # A large multinomial fit saturates a GPU alone, and several would only take more memory.
    entry_count = shape.row_count * shape.feature_count * shape.output_count
    is_small = shape.output_count == 1 or entry_count <= MAX_COPIED_ENTRIES
    return Executor.TORCH_BATCH if is_small and _has_problem_axis(shape, spec) else Executor.TORCH


def select_executor(shape: Shape, spec: ModelSpecification, device: torch.device) -> Executor:
    """The fastest executor, if every kernel is compiled."""
    if device.type != "cpu":
        return _select_torch_executor(shape, spec)
    entry_count = shape.row_count * shape.feature_count
    can_copy = shape.nonzero_count is not None or entry_count <= MAX_COPIED_ENTRIES
    if shape.nonzero_count is not None:
        entry_count = min(entry_count, int(TUNING.sparse_entry_cost * shape.nonzero_count))
    parameter_count = shape.feature_count * shape.output_count
    work = entry_count * shape.output_count + parameter_count
    can_copy &= parameter_count <= MAX_COPIED_ENTRIES // 4
    is_repeated = shape.problem_count * shape.alpha_count > 1
    # Interpreter overhead dominates paths, lasso fits and multinomial fits.
    is_iterative = is_repeated or spec.l1_ratio > 0 or shape.output_count > 1
    max_work = TUNING.max_kernel_work * (TUNING.repeated_work_factor if is_iterative else 1)
    if spec.l1_ratio:
        is_wide = shape.feature_count > shape.row_count
        is_faster = is_repeated or work <= max_work or is_wide or spec.has_groups
        return Executor.KERNEL if can_copy and is_faster else Executor.TORCH
    if spec.has_free_coefs:
        work = max(work, shape.row_count * parameter_count**2 // 100)
    # One matrix product serves many binary problems much faster than a kernel serves each.
    shares_products = _has_problem_axis(shape, spec) and shape.is_shared and shape.output_count == 1
    if shares_products and work * min(shape.problem_count, 40) > 10 * TUNING.max_kernel_work:
        return Executor.TORCH_BATCH
    return Executor.KERNEL if can_copy and work <= max_work else Executor.TORCH


def solve_batch(
    plan: Plan,
    batch: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    options: SolveOptions,
    initial_models: Starts,
) -> BatchResult | None:
    """Run the batch executor of `plan`, if it has one. An uncertified fit has a NaN gap."""
    if plan.executor is Executor.TORCH:
        return None
    if isinstance(batch.X, RowShards):
        batch = replace(batch, X=batch.X.to(CPU))
    if batch.weights is not None and not batch.is_finite:  # a kernel skips rows without weight
        return None
    device, max_iter, uses_row_space = options.device, options.max_iter, plan.uses_row_space
    layout, starts = batch.get_layout(spec), stack_starts(initial_models, spec.fit_intercept)
    is_float32 = batch.is_float32
    tolerance = create_tolerance(spec, layout, is_float32, 1.0)
    solve: Callable[..., BatchResult] = solve_with_kernel
    if plan.executor is Executor.TORCH_BATCH:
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
    batch: ProblemSet,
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
    reduced_spec = replace(spec, penalty_factor=None)
    reduced = solve(replace(batch, X=factor), reduced_spec, alphas, tolerance, max_iter, None)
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
