"""Solving a batch of ridge problems with the torch solver's problem axis, in bounded memory."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..lazy_imports import to_host
from ..objective.errors import OutOfRangeError
from ..objective.tolerance import Tolerance
from ..objective.tuning import TUNING
from ..operators.data import LocalData
from ..operators.hardware import get_scratch_entry_count, is_float32_exact
from ..operators.placement import move_to_device
from ..operators.problem_axis import SharedOperator, StackedOperator
from ..operators.shard import Shard
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ..options import get_options
from ..solvers.driver import Solver
from ..solvers.objective import Objective
from ..solvers.selector import BATCH_METHODS
from .penalties import ParameterBroadcaster, create_penalty
from .problem_set import BatchResult, ProblemSet
from .spec import ModelSpecification, Support
from .starts import extrapolate_model

SUPPORT = Support(
    {"binary", "multinomial"},
    {"alpha", "penalty_factor", "feature_groups", "fit_intercept", "intercept_scaling"},
)
_GPU_CHUNK_ENTRIES = 2**25
# A larger intercept cancels the offsets of some columns, which only a single fit subtracts.
_MAX_INTERCEPT = 1e3


def solve_with_torch(
    batch: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    tolerance: Tolerance,
    max_iter: int,
    starts: NDArray[Any] | None,
    device: torch.device,
) -> BatchResult:
    """The arguments are those of `solve_with_kernel`."""
    layout, shape = batch.get_layout(spec), (batch.count, len(alphas))
    max_iter = min(max_iter, TUNING.max_batch_iterations)
    result = BatchResult(
        np.zeros((*shape, layout.output_count, layout.size // layout.output_count)),
        np.full(shape, np.inf),
        np.zeros(shape, np.int32),
        np.zeros(shape, np.int32),
        tuple(candidate.method for candidate in BATCH_METHODS),
        np.empty((*shape, max_iter)),
        np.zeros(shape, bool),
    )
    start_count = 0 if starts is None else starts.shape[1]
    if starts is not None:
        result.params[:, :start_count] = starts
    totals = batch.compute_class_totals()
    indices = np.flatnonzero(totals.all(1))  # a class without weight has no finite intercept
    operator = create_shared_operator(batch, device)
    for part in (
        split_range(len(indices), _get_chunk_size(batch, spec, device)) if len(indices) else ()
    ):
        chosen = indices[part]
        # A value of X that is not finite fails its chunk, whose problems are then fitted singly.
        with suppress(OutOfRangeError):
            data = create_data(batch.select_problems(chosen), spec, operator, device)
            for point in np.flatnonzero(alphas).tolist():
                recent = slice(max(point - 2, 0), point + 1)
                paths = result.params[chosen, recent]
                start = _compute_start(paths, alphas[recent], point < start_count, device)
                objective = create_objective(data, replace(spec, alpha=float(alphas[point])))
                objective.cache.has_orthogonal_columns = batch.has_orthogonal_columns
                solver = Solver(objective, tolerance, start, _round if batch.is_float32 else None)
                solver.run(max_iter)
                _record(result, (chosen, point), solver, totals[chosen].sum(1))
    if spec.fit_intercept:
        result.gaps[~(abs(result.params[..., -1]).max(-1) < _MAX_INTERCEPT)] = np.inf
    return result


def _compute_start(
    paths: NDArray[Any], alphas: NDArray[Any], is_given: bool, device: torch.device
) -> Tensor | None:
    """For the last of `alphas`. `paths` has the earlier solutions, and then any given start."""
    *solutions, start = paths.swapaxes(0, 1)
    if not (is_given or solutions):
        return None
    start = start if is_given else extrapolate_model(solutions, alphas)
    return torch.from_numpy(start).to(device).mT.flatten(1)


def _round(params: Tensor) -> Tensor:
    return params.float().double()


def _record(result: BatchResult, key: Any, solver: Solver, total_weights: NDArray[Any]) -> None:
    output_count = solver.objective.layout.output_count
    if solver.tolerance.requires_certificate:
        result.gaps[key] = solver.certify_result()
    result.params[key] = to_host(solver.state.params.unflatten(1, (-1, output_count)).mT)
    result.iteration_counts[key] = len(solver.values)
    result.method_indices[key] = result.methods.index(solver.selector.methods[-1])
    if solver.values:
        result.losses[*key, : len(solver.values)] = np.transpose(solver.values / total_weights)


def _get_chunk_size(batch: ProblemSet, spec: ModelSpecification, device: torch.device) -> int:
    layout, row_count = batch.get_layout(spec), batch.labels.shape[1]
    entry_count = row_count * layout.output_count + layout.size
    if not batch.is_shared:
        entry_count += row_count * layout.feature_count // 4
    if device.type == "cpu":
        return min(MAX_SCRATCH_ENTRIES // entry_count, get_options().max_cpu_chunk_size)
    return get_scratch_entry_count(device, 4 * _GPU_CHUNK_ENTRIES) // 4 // entry_count


def create_shared_operator(batch: ProblemSet, device: torch.device) -> SharedOperator | None:
    if not batch.is_shared:
        return None
    output_count = batch.family.output_count * batch.count
    return SharedOperator(move_to_device(batch.X, device, None, output_count))


def create_data(
    batch: ProblemSet, spec: ModelSpecification, operator: Any, device: torch.device
) -> LocalData:
    """`operator` is the result of `create_shared_operator`."""
    layout, totals = batch.get_layout(spec), batch.compute_class_totals().copy()
    operator = operator or StackedOperator(batch.X.to(device))
    return LocalData(
        shard=Shard(operator, batch.create_loss(device), layout),
        layout=layout,
        loss_type=batch.family.loss_type,
        class_totals=torch.from_numpy(totals).to(device),
        total_weight=totals.sum() / batch.count,
        statistics=operator.statistics,
        dtype=torch.float64,
        resolution=torch.finfo(torch.float32 if batch.is_float32 else torch.float64).eps,
        allows_float32=is_float32_exact(device) and not operator.statistics.is_sparse,
        center=None,
    )


def create_objective(data: LocalData, spec: ModelSpecification) -> Objective:
    broadcaster = ParameterBroadcaster(data.layout, None, data.class_totals.device)
    return Objective(data, create_penalty(spec, 1.0, broadcaster))
