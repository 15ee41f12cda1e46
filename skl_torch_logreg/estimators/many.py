"""Fitting many problems in one call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning

from ..objective.result import Status
from ..problem.dispatch import select_batch_device
from ..problem.fallback import DeviceError, run_with_cpu_fallback
from ..problem.features import require_in_process, warn_if_requires_grad
from ..problem.memory import require_model_memory
from ..problem.offsets import find_offset_names
from ..problem.path_groups import PathGroup, group_paths
from ..problem.prior import validate_prior_sign
from ..problem.problem_set import ProblemSet
from ..problem.solve import solve
from ..problem.solve_options import SolveOptions
from ..problem.spec import ModelSpecification
from ..problem.stacks import ProblemAxis, Stack, read_batches
from ..type_aliases import Features
from .base import LogisticEstimator
from .convergence import WarningGroups, emit_warning, warn_unless_converged
from .reporters import track_progress
from .templates import copy_prototype, read_estimators

_MEMORY_HINT = "Fit fewer problems at a time."


def fit_many[Estimator: LogisticEstimator](
    estimator: Estimator | Sequence[Estimator],
    X: Features | Sequence[Features],
    y: ArrayLike,
    sample_weight: ArrayLike | Sequence[ArrayLike | None] | None = None,
    *,
    verbose: int = 0,
) -> list[Estimator]:
    """Fit B problems, batched or along regularisation paths where that is faster.

    Each argument is either shared by the problems, or has one entry for each: as a list, or along a
    first axis of length B. Weights that count rows give bootstraps, and shuffled targets a
    permutation test. Problems with the same X object, y and weights, whose estimators differ only
    in `alpha` or `C`, are solved as one path.

    Parameters
    ----------
    estimator : estimator or list of B estimators
        Estimators of this package, which are not modified. Their parameters may differ.
    X : matrix of shape (n, d), array or tensor of shape (B, n, d), or list of B matrices
        A matrix is an array-like, a tensor, a frame or a sparse matrix. Those of a list may differ
        in shape and type.
    y : array-like of shape (n,) or (B, n), or list of B array-likes
        The problems need not have the same classes. Targets that have a column for each label or
        class have that axis last.
    sample_weight : array-like of shape (n,) or (B, n), or list of B array-likes, default=None
        An entry of a list may be None.
    verbose : int, default=0
        A positive value shows a progress bar. So does `verbose=1` on an estimator.

    Returns
    -------
    list of B estimators
        If one problem cannot be fitted, its estimator is left unfitted, and a `FitFailedWarning`
        gives its index and the reason. Other warnings name their problems too.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import LogisticRegression, fit_many
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> counts = np.random.default_rng(0).poisson(size=(20, len(y)))
    >>> models = fit_many(LogisticRegression(), X, y, sample_weight=counts)
    >>> len(models), models[0].coef_.shape
    (20, (1, 30))
    """
    require_in_process(X, "fit_many")
    warn_if_requires_grad(X=X, sample_weight=sample_weight)
    templates, points = read_estimators(estimator)
    target_type = getattr(templates[0], "target_type", "labels") if templates else "labels"
    counts = {"estimator": len(points)} if isinstance(estimator, list | tuple) else {}
    stack = Stack.read(X, y, sample_weight, target_type, counts)
    # This precedes the grouping, whose indices may themselves exceed the memory.
    require_model_memory(stack.count, 1, stack.get_problem(0)[0].shape[1], _MEMORY_HINT)
    verbose = verbose or any(template.verbose for template in templates)
    # Without gradients, the problems' own fits do not repeat the warning about them.
    with torch.no_grad(), track_progress(stack.count, verbose) as update_progress:
        fitter = _GroupFitter(update_progress)
        for group in group_paths(stack, points):
            fitter.fit_group(group, [templates[index] for index in group.template_indices])
    if len(fitter.errors) == stack.count:
        raise fitter.errors[0]
    fitter.warnings.emit("problem", range(stack.count))
    return [fitter.models[index] for index in range(stack.count)]


@dataclass
class _GroupFitter:
    """Solves each group together. A problem that is invalid or unsupported gets its own `fit`."""

    update_progress: Callable[..., Any]
    models: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, ValueError] = field(default_factory=dict)
    warnings: WarningGroups = field(default_factory=WarningGroups)
    _solver_errors: dict[int, Exception] = field(default_factory=dict)

    def fit_group(self, group: PathGroup, templates: list[Any]) -> None:
        device, prototypes = templates[0].device, []
        if group.problem_indices.size > 1 and templates[0]._supports_batch_fit():
            create_prototypes = partial(_create_prototypes, templates, group.stack)
            # Each problem's own `fit` reports an error in its data or its parameters.
            with suppress(ValueError):
                prototypes = run_with_cpu_fallback(device, create_prototypes)
        if prototypes:
            run_with_cpu_fallback(device, partial(self._fit_batches, group, prototypes))
        for data_index, path in enumerate(group.problem_indices.tolist()):
            if all(problem_index in self.models for problem_index in path):
                continue
            data, previous_model = group.stack.get_problem(data_index), None
            for template, problem_index in zip(templates, path, strict=True):
                if problem_index not in self.models:
                    self._fit_problem(template, data, problem_index, previous_model)
                previous_model = self.models[problem_index]
            if path[0] in self._solver_errors and self.errors.keys().isdisjoint(path):
                raise self._solver_errors[path[0]]  # the input is not the cause

    def _fit_batches(self, group: PathGroup, prototypes: list[Any]) -> None:
        first = prototypes[0]
        has_proportions = first._has_proportions()
        is_plain = not isinstance(group.stack.y, ProblemAxis) and first.class_weight is None
        if (
            first.firth
            or (has_proportions and not is_plain)
            or find_offset_names(first._get_columns())
        ):
            return  # only `fit` validates or reads these
        for offset, chunk in group.stack.iterate_chunks():
            for indices, classes, batch in read_batches(chunk, has_proportions, first.class_weight):
                output_count = batch.family.output_count
                remaining_count = (group.stack.count - offset) * len(prototypes)
                require_model_memory(remaining_count, output_count, batch.X.shape[-1], _MEMORY_HINT)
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
        first = prototypes[0]
        spec, alphas = _create_path_spec(prototypes, classes[0])
        device = select_batch_device(first.device, batch, spec, alphas)
        options = SolveOptions(device, first.max_iter, on_progress=self.update_progress)
        starts = _compute_common_start(batch, spec, alphas, options)

        def record_error(index: int, error: Exception) -> None:
            self._solver_errors[problem_indices.item(index, 0)] = error

        solutions = solve(batch, spec, alphas, replace(options, on_error=record_error), starts)
        for key in np.ndindex(problem_indices.shape):
            if not solutions.has_result(*key):
                continue
            result, problem_index = solutions.get_result(*key), problem_indices.item(key)
            model = self.models[problem_index] = copy_prototype(prototypes[key[1]])
            model.classes_, model.device_ = classes[key[0]].copy(), str(options.device)
            model._stream = {"n_rows": batch.X.shape[-2]}
            model._set_attributes_from_result(result, batch.X.shape[-2])
            if result.status is not Status.CONVERGED:
                with self.warnings.collect(problem_index):
                    warn_unless_converged(result, model._get_columns(), first.max_iter)

    def _fit_problem(
        self, template: Any, data: list[Any], problem_index: int, previous_model: Any
    ) -> None:
        """Call `fit`, with a warm start from `previous_model` if that is fitted."""
        model = self.models[problem_index] = clone(template).set_params(verbose=0)
        is_warm = previous_model is not None and previous_model.__sklearn_is_fitted__()
        if is_warm:
            model.coef_, model.intercept_ = previous_model.coef_, previous_model.intercept_
            model.warm_start = True
        with self.warnings.collect(problem_index):
            try:
                model.fit(*data)
            except DeviceError:  # not specific to this problem
                raise
            except ValueError as error:
                self.errors[problem_index] = error
                model = self.models[problem_index] = clone(template)
                emit_warning(f"The estimator is left unfitted. {error}", FitFailedWarning)
        model.verbose = template.verbose
        if is_warm:
            model.warm_start = template.warm_start
        self.update_progress()


def _create_prototypes(templates: list[Any], stack: Stack) -> list[Any]:
    """For each template, an unfitted estimator that has the column metadata of X."""
    prototypes = []
    first = clone(templates[0])
    first._read_features(stack.get_problem(0)[0], reset=True)
    first._create_base_spec()  # validates the per-feature parameters against X
    for template in templates:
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
