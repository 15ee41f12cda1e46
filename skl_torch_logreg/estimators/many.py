"""Fitting many problems in one call."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning

from ..objective.result import Status
from ..problem.devices import CPU, resolve_device
from ..problem.dispatch import prefers_kernel
from ..problem.fallback import DeviceError, is_auto, run_with_cpu_fallback
from ..problem.features import require_in_process, warn_if_requires_grad
from ..problem.memory import require_memory
from ..problem.prior import validate_prior_sign
from ..problem.problem_lists import ProblemList, is_nested_list
from ..problem.problem_set import ProblemSet
from ..problem.solve import solve
from ..problem.solve_options import SolveOptions
from ..problem.spec import ModelSpecification
from ..problem.stacks import Stack, read_batches
from .base import LogisticEstimator
from .convergence import collect_warnings, emit_warning, format_list, warn_unless_converged
from .reporters import track_progress
from .templates import copy_prototype, create_template, read_estimators

_OVERHEAD_BYTES_PER_MODEL = 6000  # attributes and history, excluding the coefficients


class _Group(NamedTuple):
    """Each data set of `stack` is fitted by each template, in order of decreasing alpha."""

    templates: list[Any]
    stack: Stack
    problem_indices: NDArray[Any]  # (stack.count, len(templates))


def fit_many[Estimator: LogisticEstimator](
    estimator: Estimator | Sequence[Estimator],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    verbose: int = 0,
) -> list[Estimator]:
    """Fit B problems, batched or along regularisation paths where that is faster.

    Each argument is either shared by the problems, or has one entry for each: as a list, or along
    a first axis of length B. Weights that count rows give bootstraps, and shuffled targets a
    permutation test. Problems with the same X object, y and weights, whose estimators differ only
    in `alpha` or `C`, are solved as one path.

    Parameters
    ----------
    estimator : an estimator of this package, or a list of B of them
        They are not modified. Their parameters may differ.
    X : matrix of shape (n, d), array or tensor of shape (B, n, d), or a list of B matrices
        A matrix is an array-like, a tensor, a frame or a sparse matrix. Those of a list may differ
        in shape and type.
    y : array-like of shape (n,) or (B, n), or a list of B array-likes
        The problems need not have the same classes. Targets that have a column for each label or
        class have that axis last.
    sample_weight : array-like of shape (n,) or (B, n), or a list of B, default=None
        An entry of a list may be None.
    verbose : int, default=0
        1 shows a progress bar. So does `verbose=1` on an estimator.

    Returns
    -------
    list of B estimators
        If one problem cannot be fitted, its estimator is left unfitted, and a `FitFailedWarning`
        gives its index and the reason. Other warnings name their problems too.
    """
    require_in_process(X, "fit_many")
    warn_if_requires_grad(X=X, sample_weight=sample_weight)
    with torch.no_grad():  # so that the problems' own fits do not repeat the warning
        return _create_fitter(estimator, X, y, sample_weight).run(verbose)


def _create_fitter(estimator: Any, X: Any, y: Any, sample_weight: Any) -> "_GroupFitter":
    is_list = isinstance(estimator, list | tuple)
    if not (is_list or any(map(is_nested_list, (X, y, sample_weight)))):
        template = create_template(estimator)
        stack = Stack.read(X, y, sample_weight, getattr(template, "target_type", "labels"))
        return MultiProblemFitter(template, stack, "problem", str)
    estimators: Any = estimator if is_list else [estimator]
    templates, points = read_estimators(estimators)
    target_type = getattr(templates[0], "target_type", "labels") if templates else "labels"
    problems = ProblemList.read(X, y, sample_weight, target_type, len(points) if is_list else None)
    groups = [
        _Group([templates[index] for index in template_indices], stack, problem_indices)
        for template_indices, stack, problem_indices in problems.group_paths(
            points if is_list else points * len(problems.X)
        )
    ]
    return _GroupFitter(groups, "problem", str)


class _GroupFitter:
    """Solves each group together. A problem that is invalid or unsupported gets its own `fit`."""

    def __init__(
        self, groups: list[_Group], problem_kind: str, format_index: Callable[[int], str]
    ) -> None:
        """Warnings identify a problem by `problem_kind` and `format_index(problem_index)`."""
        self._groups, self._problem_kind, self._format_index = groups, problem_kind, format_index
        self._problem_count = sum(group.problem_indices.size for group in groups)
        self._models: dict[int, Any] = {}
        self._indices_by_warning: dict[tuple[type[Warning], str], list[int]] = defaultdict(list)
        self._errors: dict[int, ValueError] = {}
        self._solver_errors: dict[int, Exception] = {}
        self._starts: NDArray[Any] | None = None
        feature_total = sum(
            group.problem_indices.size * group.stack.X.shape[-1] for group in groups
        )
        feature_count = feature_total // max(self._problem_count, 1)
        _require_model_memory(self._problem_count, feature_count, 1, problem_kind)

    def run(
        self, verbose: int = 0, starts: NDArray[Any] | None = None, allows_failures: bool = True
    ) -> list[Any]:
        """`starts` holds a binary model's coefficients and then its intercept, for each problem."""
        self._starts, self._max_error_count = starts, self._problem_count if allows_failures else 1
        verbose = verbose or any(group.templates[0].verbose for group in self._groups)
        with track_progress(self._problem_count, verbose) as self._update_progress:
            for group in self._groups:
                self._fit_group(group)
        for (category, message), problem_indices in self._indices_by_warning.items():
            names = list(map(self._format_index, sorted(problem_indices)))
            emit_warning(f"In {self._problem_kind} {format_list(names)}: {message}", category)
        return [self._models[problem_index] for problem_index in range(self._problem_count)]

    def _fit_group(self, group: _Group) -> None:
        device, prototypes = group.templates[0].device, []
        if group.problem_indices.size > 1 and group.templates[0]._supports_batch_fit():
            # Each problem's own `fit` reports an error in its data or its parameters.
            with suppress(ValueError):
                prototypes = run_with_cpu_fallback(device, partial(_create_prototypes, group))
        if prototypes:
            run_with_cpu_fallback(device, partial(self._fit_batches, group, prototypes))
        for data_index, path in enumerate(group.problem_indices.tolist()):
            if all(problem_index in self._models for problem_index in path):
                continue
            data, previous_model = group.stack.get_problem(data_index), None
            for template, problem_index in zip(group.templates, path, strict=True):
                if problem_index not in self._models:
                    self._fit_problem(template, data, problem_index, previous_model)
                previous_model = self._models[problem_index]
            if path[0] in self._solver_errors and self._errors.keys().isdisjoint(path):
                raise self._solver_errors[path[0]]  # the input is not the cause

    def _fit_batches(self, group: _Group, prototypes: list[Any]) -> None:
        first = prototypes[0]
        has_proportions = first._has_proportions()
        is_plain = not (group.stack.has_stacked_y or first.class_weight is not None)
        if first.firth or (has_proportions and not is_plain):  # only `fit` validates or reads these
            return
        for offset, chunk in group.stack.iterate_chunks():
            for indices, classes, batch in read_batches(chunk, has_proportions, first.class_weight):
                output_count = batch.family.output_count
                remaining_count = (group.stack.count - offset) * len(prototypes)
                _require_model_memory(
                    remaining_count, chunk.X.shape[-1], output_count, self._problem_kind
                )
                if _has_valid_prior_sign(first.prior_coef, group.stack, offset + indices, classes):
                    problem_indices = group.problem_indices[offset + indices]
                    self._fit_batch(prototypes, problem_indices, classes, batch)

    def _fit_batch(
        self,
        prototypes: list[Any],
        problem_indices: NDArray[Any],
        classes: NDArray[Any],
        batch: ProblemSet,
    ) -> None:
        """`problem_indices` has a row for each entry of `batch`, and a column per prototype."""
        output_count = batch.family.output_count
        first = prototypes[0]
        spec, alphas = _create_path_spec(prototypes, classes[0])
        X = batch.X if batch.is_shared else batch.X[0]
        options = SolveOptions(CPU, first.max_iter, on_progress=self._update_progress)
        # A GPU has no batched method for other penalties, so "auto" prefers the CPU kernels.
        if spec.is_ridge or not (is_auto(first.device) and prefers_kernel(batch, spec, alphas)):
            fit_count = batch.count if spec.is_ridge else 1
            device = resolve_device(first.device, X, fit_count * output_count, 1, spec.is_ridge)
            options = replace(options, device=device)
        if self._starts is None:
            starts = _compute_common_start(batch, spec, alphas, options)
        else:
            starts = self._starts[problem_indices, None]

        def record_error(index: int, error: Exception) -> None:
            self._solver_errors[problem_indices.item(index, 0)] = error

        solutions = solve(batch, spec, alphas, replace(options, on_error=record_error), starts)
        for key in filter(
            lambda key: solutions.has_result(*key), np.ndindex(problem_indices.shape)
        ):
            result, problem_index = solutions.get_result(*key), problem_indices.item(key)
            model = self._models[problem_index] = copy_prototype(prototypes[key[1]])
            model.classes_, model.device_ = classes[key[0]].copy(), str(options.device)
            model._stream = {"n_rows": batch.X.shape[-2]}
            model._set_attributes_from_result(result, batch.X.shape[-2])
            if result.status is not Status.CONVERGED:
                with self._collect_warnings(problem_index):
                    warn_unless_converged(result, model._get_columns(), first.max_iter)

    @contextmanager
    def _collect_warnings(self, problem_index: int) -> Iterator[None]:
        with collect_warnings() as collected:
            yield
        for key in collected:
            self._indices_by_warning[key].append(problem_index)

    def _fit_problem(
        self, template: Any, data: tuple[Any, ...], problem_index: int, previous_model: Any
    ) -> None:
        """Call `fit`, with a warm start from `previous_model` if that is fitted."""
        model = self._models[problem_index] = clone(template).set_params(verbose=0)
        is_warm = previous_model is not None and previous_model.__sklearn_is_fitted__()
        if is_warm:
            model.coef_, model.intercept_ = previous_model.coef_, previous_model.intercept_
            model.warm_start = True
        elif self._starts is not None:
            model.coef_, model.intercept_ = (
                self._starts[[problem_index], :-1],
                self._starts[problem_index, -1:],
            )
        with self._collect_warnings(problem_index):
            try:
                model.fit(*data)
            except DeviceError:  # not specific to this problem
                raise
            except ValueError as error:
                self._errors[problem_index] = error
                model = self._models[problem_index] = clone(template)
                emit_warning(f"The estimator is left unfitted. {error}", FitFailedWarning)
        model.verbose = template.verbose
        if is_warm:
            model.warm_start = template.warm_start
        self._update_progress()
        if len(self._errors) >= self._max_error_count:
            raise self._errors[min(self._errors)]


class MultiProblemFitter(_GroupFitter):
    """Fits a copy of `template` to each problem of `stack`."""

    def __init__(
        self,
        template: Any,
        stack: Stack,
        problem_kind: str,
        format_index: Callable[[int], str],
        priors: NDArray[Any] | None = None,
    ) -> None:
        """`priors` has a `prior_coef` for each problem. Only the targets may then be stacked."""
        # This precedes the allocation of the indices, which may itself exceed the memory.
        _require_model_memory(stack.count, stack.X.shape[-1], 1, problem_kind)
        groups = [_Group([template], stack, np.arange(stack.count)[:, None])]
        if priors is not None:
            groups = [
                _Group(
                    [clone(template).set_params(prior_coef=prior)],
                    replace(stack, y=stack.y[[index]], count=1),
                    np.array([[index]]),
                )
                for index, prior in enumerate(priors)
            ]
        super().__init__(groups, problem_kind, format_index)


def _require_model_memory(
    model_count: int, feature_count: int, output_count: int, problem_kind: str
) -> None:
    byte_count = model_count * (_OVERHEAD_BYTES_PER_MODEL + 8 * output_count * feature_count)
    subject = f"Storing {model_count:,} models of {feature_count:,} features"
    require_memory(byte_count, CPU, subject, f"Fit fewer {problem_kind}s at a time.")


def _create_prototypes(group: _Group) -> list[Any]:
    """For each template, an unfitted estimator that has the column metadata of X."""
    X, prototypes = (
        group.stack.get_problem(0)[0] if group.stack.has_stacked_X else group.stack.X,
        [],
    )
    first = clone(group.templates[0])
    first._read_features(X, reset=True)
    first._create_base_spec()  # validates the per-feature parameters against X
    for template in group.templates:
        prototypes.append(prototype := copy_prototype(first))
        prototype.alpha, prototype.C = template.alpha, template.C
        prototype._record_fit_params()
    return prototypes


def _has_valid_prior_sign(
    prior_coef: Any, stack: Stack, indices: NDArray[Any], classes: NDArray[Any]
) -> bool:
    """If not, each problem's own `fit` reports the error."""
    if prior_coef is None:
        return True
    try:
        for index, problem_classes in zip(indices.tolist(), classes, strict=True):
            validate_prior_sign(prior_coef, stack.get_problem(index)[1], problem_classes)
    except ValueError:
        return False
    return True


def _create_path_spec(
    prototypes: list[Any], classes: NDArray[Any]
) -> tuple[ModelSpecification, NDArray[Any]]:
    """The specification of the first prototype, and the effective alpha of each."""
    for prototype in prototypes:
        prototype.classes_ = classes
    alphas = np.array([prototype._get_fitted_penalty()[0] for prototype in prototypes])
    return prototypes[0]._create_batch_spec(), alphas


def _compute_common_start(
    batch: ProblemSet, spec: ModelSpecification, alphas: NDArray[Any], options: SolveOptions
) -> NDArray[Any] | None:
    """Warm-start problems that differ only in sample weights from the mean weights' fit."""
    row_count, feature_count = batch.X.shape[-2:]
    is_tall = batch.count > 1 and feature_count <= row_count
    if batch.weights is None or not (batch.differs_only_in_weights and is_tall):
        return None
    mean_problem = replace(batch, count=1, weights=batch.weights.mean(0)[None])
    options = replace(options, on_progress=int, on_error=lambda index, error: None)
    solutions = solve(mean_problem, spec, alphas, options)
    keys = [(0, alpha_index) for alpha_index in range(len(alphas))]
    is_valid = all(
        solutions.has_result(*key) and solutions.get_result(*key).status is Status.CONVERGED
        for key in keys
    )
    return np.stack([solutions.get_model(*key) for key in keys])[None] if is_valid else None
