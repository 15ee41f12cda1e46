"""The one route from problems to their exact solutions."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray

from ..objective.result import SolverResult
from .devices import isolate_torch_modes
from .dispatch import Plan, create_plan, solve_batch
from .fallback import DeviceError
from .problem_set import BatchResult, ProblemSet
from .solve_options import SolveOptions
from .spec import ModelSpecification
from .starts import Starts, extrapolate_model, select_start, split_model
from .trainer import ExactTrainer
from .training_set import Model, TrainingSet


@dataclass
class Solutions:
    """A result for each problem and alpha, except where `on_error` has ignored an error."""

    problems: ProblemSet
    batch: BatchResult | None = None
    torch_results: dict[tuple[int, int], SolverResult] = field(default_factory=dict)

    def is_certified_in_batch(self, problem_index: int, alpha_index: int) -> bool:
        batch = self.batch
        return batch is not None and not math.isnan(batch.gaps.item(problem_index, alpha_index))

    def has_result(self, *key: int) -> bool:
        return key in self.torch_results or self.is_certified_in_batch(*key)

    def get_batch_result(self, problem_index: int, alpha_index: int) -> SolverResult:
        assert self.batch is not None
        dtype = np.float32 if self.problems.is_float32 else np.float64
        return self.batch.get_result(problem_index, alpha_index, self.problems.X.shape[-1], dtype)

    def get_result(self, problem_index: int, alpha_index: int) -> SolverResult:
        result = self.torch_results.get((problem_index, alpha_index))
        return result or self.get_batch_result(problem_index, alpha_index)

    def get_model(self, problem_index: int, alpha_index: int) -> NDArray[Any]:
        """The coefficients, with the intercepts as the last column."""
        result = self.get_result(problem_index, alpha_index)
        return np.column_stack((result.coef, result.intercept))


def solve(
    problems: ProblemSet,
    spec: ModelSpecification,
    alphas: NDArray[Any],
    options: SolveOptions,
    starts: Starts = None,
) -> Solutions:
    """Solve each problem at each of the decreasing `alphas`.

    The fastest executor that is ready runs first. The torch solver then finishes each fit that it
    has not certified.
    """
    while True:  # repeated once if a kernel becomes ready
        plan = create_plan(problems, spec, alphas, options, starts is not None)
        start_time = time.perf_counter()
        batch = solve_batch(plan, problems, spec, alphas, options, starts)
        solutions, indices = Solutions(problems, batch), list(range(problems.count))
        if batch is not None:
            is_unfinished = np.isnan(batch.gaps)
            options.on_progress(is_unfinished.size - np.count_nonzero(is_unfinished))
            plan.record_torch_time(time.perf_counter() - start_time)
            indices = sorted(set((is_unfinished | batch.has_ties).nonzero()[0].tolist()))
        if not indices or _PathSolver(solutions, plan, spec, alphas, options, starts).run(indices):
            return solutions


@dataclass
class _PathSolver:
    """Finishes each problem's path on the torch solver, which prepares its data once."""

    solutions: Solutions
    plan: Plan
    spec: ModelSpecification
    alphas: NDArray[Any]
    options: SolveOptions
    starts: Starts
    _is_kernel_ready: bool = False
    _last_fit_seconds: float = 0.0

    def run(self, indices: list[int]) -> bool:
        """False if it has stopped because compiling a kernel for the remaining fits was faster."""
        self._finish_problem(indices[0])  # it can be the reference of the others' starts
        if len(indices) > 1:
            parallel = Parallel(self.options.thread_count, require="sharedmem")
            parallel(map(delayed(self._finish_problem), indices[1:]))
        return not self._is_kernel_ready

    def _finish_problem(self, index: int) -> None:
        if self._is_kernel_ready:
            return
        dataset, spec = self.solutions.problems.get_problem(index, self.spec)
        try:
            with isolate_torch_modes(self.options.device, dataset):
                self._finish_path(index, TrainingSet(dataset, spec, self.options.device))
        except (ValueError, ArithmeticError) as error:
            if isinstance(error, DeviceError):  # not specific to this problem
                raise
            self.options.on_error(index, error)

    def _finish_path(self, index: int, training_set: TrainingSet) -> None:
        solutions, options = self.solutions, self.options
        for alpha_index, alpha in enumerate(self.alphas.tolist()):
            key = index, alpha_index
            if solutions.is_certified_in_batch(*key):
                if solutions.batch is not None and solutions.batch.has_ties[key]:
                    problem = training_set.with_penalty(alpha, self.spec.l1_ratio)
                    result = solutions.get_batch_result(*key)
                    solutions.torch_results[key] = problem.select_minimum_norm_result(result)
                continue
            if self._is_kernel_ready:
                return
            start_time = time.perf_counter()
            problem = training_set.with_penalty(alpha, self.spec.l1_ratio)
            trainer = self._create_trainer(problem, *key)
            result = options.train(trainer) if options.train else trainer.run(options.max_iter)
            if index % solutions.problems.tie_stride == 0:
                result = problem.select_minimum_norm_result(result)
            solutions.torch_results[key] = result
            options.on_progress(1)
            self._record_fit_time(time.perf_counter() - start_time)

    def _record_fit_time(self, seconds: float) -> None:
        """The shorter of two fits predicts the others, since a first one includes imports."""
        fit_count = self.solutions.problems.count * len(self.alphas)
        remaining_count = fit_count - len(self.solutions.torch_results)
        self.plan.record_torch_time(seconds)
        if self.plan.request_kernel(remaining_count * min(seconds, self._last_fit_seconds)):
            self._is_kernel_ready = True
        self._last_fit_seconds = seconds

    def _create_trainer(self, problem: TrainingSet, index: int, alpha_index: int) -> ExactTrainer:
        """Continue from a batch executor's iterate, unless the previous fit is a better start."""
        solutions = self.solutions
        has_iterate = solutions.batch is not None and not self.options.needs_iterates
        if has_iterate and (index, alpha_index - 1) not in solutions.torch_results:
            result = solutions.get_batch_result(index, alpha_index)
            is_finite = result.iteration_count > 0 and np.isfinite(result.losses[-1])
            # Without a penalty, only the torch solver's own steps can name separating columns.
            may_separate = problem.spec.has_free_coefs
            if is_finite and not (may_separate and result.iteration_count < self.options.max_iter):
                trainer = ExactTrainer(
                    problem, split_model(solutions.get_model(index, alpha_index))
                )
                trainer.continue_from(result)
                return trainer
        start = select_start(self.starts, index, alpha_index)
        return ExactTrainer(problem, start or self._predict_model(index, alpha_index))

    def _predict_model(self, index: int, alpha_index: int) -> Model | None:
        """The previous solution plus the first problem's change, if they differ only in weights.

        Otherwise the problem's own path is extrapolated.
        """
        get_model, problems = self.solutions.get_model, self.solutions.problems
        if index and problems.differs_only_in_weights and self.solutions.has_result(0, alpha_index):
            model = get_model(0, alpha_index)
            if alpha_index:
                model += get_model(index, alpha_index - 1) - get_model(0, alpha_index - 1)
            return split_model(model)
        if alpha_index == 0:
            return None
        first_index = max(alpha_index - 2, 0)
        models = [get_model(index, previous) for previous in range(first_index, alpha_index)]
        return split_model(extrapolate_model(models, self.alphas[first_index : alpha_index + 1]))
