"""Solving a batch with the compiled kernels. Its problems are tasks on a thread pool."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse, vstack

from ..kernels.bundles import Bundle
from ..kernels.newton import Tolerances
from ..kernels.paths import PATH_BUNDLES, Settings
from ..lazy_imports import to_host
from ..objective.layout import Layout
from ..objective.result import KERNEL_METHODS
from ..objective.tolerance import Tolerance
from ..objective.tuning import TUNING
from ..operators.placement import compress_to_csr, find_modes, take_rows
from ..operators.tensors import split_range
from ..operators.threads import run_interruptibly, run_tasks
from .penalties import compute_column_penalties
from .prior import round_prior
from .problem_set import BatchResult, ProblemSet
from .spec import ModelSpecification, Support

SUPPORT = Support(
    {"binary", "multinomial"},
    {"alpha", "l1_ratio", "penalty_factor", "feature_groups", "fit_intercept", "intercept_scaling"}
    | {"prior_coef", "prior_intercept"},
)
_POLISH_TOLERANCE = 1e-20  # on the relative decrease, which leaves the coefficients ten digits
_MAX_COPIED_BYTES = 2**27  # over the threads' dense copies of X, unless two of those exceed it
_MAX_UNINTERRUPTED_WORK = 2.5e6  # of one kernel call, which then takes up to about a second
_SPARSE_SAVED_SECONDS_PER_ENTRY = 1e-8  # of a dense X that is mostly zeros, in each fit


def get_bundle(spec: ModelSpecification, is_dense: bool) -> Bundle:
    penalty_type = "group" if spec.has_groups else "lasso" if spec.l1_ratio else "smooth"
    return PATH_BUNDLES["dense" if is_dense else "sparse", penalty_type]


def uses_dense_kernel(X: Any) -> bool:
    return not issparse(X) or X.shape[0] * X.shape[1] <= TUNING.max_densified_entries


def solve_with_kernel(
    batch: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    tolerance: Tolerance,
    max_iter: int,
    starts: NDArray[Any] | None,
) -> BatchResult:
    """`starts` is broadcast over the problems, and covers the first alphas. Gaps are unchecked."""
    is_float32 = batch.is_float32
    if batch.proportions is not None:
        batch = _expand_proportions(batch)
    layout, row_count = batch.get_layout(spec), batch.labels.shape[1]
    penalty = compute_column_penalties(spec, layout)
    params = np.zeros((batch.count, len(alphas), layout.output_count, penalty.shape[1]))
    start_count = 0 if starts is None else starts.shape[1]
    if starts is not None:
        params[:, :start_count] = starts
    statistics = np.zeros((batch.count, len(alphas), 4))
    statistics[..., 2] = np.inf
    statistics[:: batch.tie_stride, :, 3] = spec.l1_ratio == 1
    losses = np.empty((batch.count, len(alphas), min(max_iter, TUNING.max_kernel_iterations)))
    is_single = batch.count * len(alphas) == 1
    max_work = TUNING.max_polished_work if is_single else TUNING.max_polished_work / 10
    is_polished = tolerance.is_strict and row_count * layout.size**2 <= max_work
    tolerances = Tolerances(
        float(tolerance.relative_target),
        float(tolerance.absolute),
        _POLISH_TOLERANCE if is_polished else 1.0,
    )
    weights = np.ones((1, row_count)) if batch.weights is None else batch.weights
    may_center = bool(spec.fit_intercept) and not penalty[:, -1].any()
    sparse_X = _convert_to_sparse(batch.X, spec.fit_intercept, may_center)
    entry_count = row_count * penalty.shape[1]
    saved_seconds = _SPARSE_SAVED_SECONDS_PER_ENTRY * entry_count * batch.count * len(alphas)
    is_dense = sparse_X is None or not get_bundle(spec, False).request_or_record(saved_seconds)
    is_cancelled = np.zeros(1, bool)
    groups = _convert_groups(spec, layout)
    arrays = penalty, groups, _convert_prior(spec, is_float32), _freeze(alphas, np.float64)
    flags = bool(spec.fit_intercept), may_center, is_float32, start_count
    settings = Settings(*arrays, *flags, tolerances, is_cancelled)
    shared_X = sparse_X
    if is_dense:
        shared_X = _convert_to_dense(batch.X) if batch.is_shared else None
    (kernel,) = get_bundle(spec, is_dense).kernels

    def solve_part(part: slice) -> None:
        data = (
            shared_X or _convert_to_dense(batch.X[part]),
            _freeze(batch.labels if len(batch.labels) == 1 else batch.labels[part], np.int64),
            _freeze(weights if len(weights) == 1 else weights[part], np.float64),
        )
        outputs = params[part].reshape(-1, len(alphas), layout.size), statistics[part], losses[part]
        kernel(*data, settings, outputs)

    max_threads = max(_MAX_COPIED_BYTES // (8 * entry_count), 2) if is_dense else math.inf
    thread_count = int(min(torch.get_num_threads(), max_threads))
    # Several tasks for each thread balance the load, and bound the converted part of a stack.
    part_size = max(min(batch.count // (4 * thread_count), TUNING.task_entries // entry_count), 1)
    tasks = [partial(solve_part, part) for part in split_range(batch.count, part_size)]
    work = part_size * entry_count * layout.output_count * len(alphas)
    if work * (TUNING.repeated_work_factor if spec.l1_ratio else 1) > _MAX_UNINTERRUPTED_WORK:
        run_interruptibly(partial(run_tasks, tasks, thread_count), partial(is_cancelled.fill, True))
    else:
        run_tasks(tasks, thread_count)
    integers = statistics[..., :2].astype(np.int32)
    gaps = statistics[..., 2]
    has_ties = statistics[..., 3] != 0
    return BatchResult(
        params, gaps, integers[..., 0], integers[..., 1], KERNEL_METHODS, losses, has_ties
    )


def _freeze(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """A read-only, contiguous array. numba would compile again for any other kind."""
    view = np.ascontiguousarray(values, dtype).view()
    view.setflags(write=False)
    return view


def _convert_groups(spec: ModelSpecification, layout: Layout) -> tuple[NDArray[Any], ...] | None:
    """The arrays that `kernels.norms` describes. The intercepts form one more group."""
    if spec.feature_groups is None or not spec.has_groups:
        return None
    labels = np.append(spec.feature_groups, np.full(int(spec.fit_intercept), -1))
    _, first_columns, indices = np.unique(labels, return_index=True, return_inverse=True)
    first_positions = np.tile(first_columns[indices], layout.output_count)
    indptr = np.append(0, np.bincount(first_positions, minlength=layout.size).cumsum())
    return indptr.astype(np.uint32), first_positions.argsort(stable=True).astype(np.uint32)


def _convert_prior(spec: ModelSpecification, is_float32: bool) -> NDArray[Any]:
    if (prior := round_prior(spec, is_float32)) is None:
        return np.empty(0)
    return (prior if spec.fit_intercept else prior[:, :-1]).ravel()


def _convert_to_sparse(X: Any, has_intercept: bool, may_center: bool) -> tuple[Any, ...] | None:
    """CSC arrays and the offsets that were subtracted, or None if a dense kernel is faster."""
    offsets = np.zeros(X.shape[-1] + has_intercept)
    if X.ndim == 2 and not issparse(X):  # standardised indicators are sparse but for their modes
        modes = find_modes(X, None) if may_center else None
        if (compressed := compress_to_csr(X if modes is None else X.double(), modes)) is None:
            return None
        X, offsets[: X.shape[1]] = compressed, 0.0 if modes is None else modes.numpy()
    if uses_dense_kernel(X):
        return None
    ones = csr_array(np.ones((int(has_intercept), X.shape[0])))
    columns = vstack((X.T.tocsr(), ones), format="csr", dtype=float)
    columns.sum_duplicates()
    # Unsigned indices spare numba its test for negative ones.
    indptr, indices = columns.indptr.astype(np.uint32), columns.indices.astype(np.uint32)
    return (indptr, indices, columns.data), offsets


def _convert_to_dense(X: Any) -> tuple[Any, ...]:
    """The entries, and the strides of the problem axis, the rows and the columns."""
    values = np.asarray(X.toarray() if issparse(X) else to_host(X), np.float64)
    if not values.flags.forc:
        values = values.copy()
    strides = (0, *values.strides)[-3:]
    return _freeze(values.ravel("K"), np.float64), *(stride // 8 for stride in strides)


def _expand_proportions(batch: ProblemSet) -> ProblemSet:
    """A row of proportions is equivalent to one weighted row for each class."""
    assert batch.proportions is not None
    sources, labels = batch.proportions.nonzero()
    weights = batch.proportions[None, sources, labels]
    if batch.weights is not None:
        weights = weights * batch.weights[:, sources]
    X = take_rows(batch.X, sources) if batch.is_shared else batch.X[:, sources]
    return replace(batch, X=X, labels=labels[None], weights=weights, proportions=None)
