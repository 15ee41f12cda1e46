"""Regularisation paths, on the full dataset and on each fold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..objective.result import SolverResult, Status
from .dataset import LocalDataset
from .problem_set import ProblemSet
from .solve import solve
from .solve_options import SolveOptions
from .spec import ModelSpecification
from .starts import Starts
from .training_set import ABSENT_CLASS_LOGIT

_GRID_TOLERANCE = 1e-12  # relative, between two grids that are proportional but for rounding


@dataclass
class Grid:
    spec: ModelSpecification
    l1_ratios: NDArray[Any]
    alphas: NDArray[Any]
    min_alpha: float | None = None  # an automatic grid continues at least to this


@dataclass
class Paths:
    """Each array is indexed by row subset, l1_ratio and alpha. Subset 0 is the full dataset."""

    models: NDArray[Any]  # with the intercepts last
    n_iter: NDArray[Any]
    gaps: NDArray[Any]
    has_all_classes: NDArray[Any]  # by subset
    convergence_failures: list[SolverResult]

    def extend(self, other: "Paths") -> None:
        """Append the alphas of `other`."""
        for name in ("models", "n_iter", "gaps"):
            setattr(self, name, np.concatenate((getattr(self, name), getattr(other, name)), 2))
        self.convergence_failures += other.convergence_failures


def solve_paths(
    datasets: list[LocalDataset],
    grids: list[Grid],
    subsets: list[NDArray[Any]],
    options: SolveOptions,
    starts: Starts = None,
) -> list[Paths]:
    """Return each dataset's paths. Each of `subsets` multiplies the rows' weights.

    The datasets share X, and the grids differ only in `alphas`, the class weights and the prior.
    """
    all_paths: dict[int, Paths] = {}
    for group in _group_proportional_grids(grids):
        parts = [ProblemSet.from_subsets(datasets[i], grids[i].spec, subsets) for i in group]
        problems = _concatenate_problems(parts, list(group.values()))
        arrays, failures = _solve_grid(problems, grids[next(iter(group))], options, starts)
        for position, index in enumerate(group):
            indices = range(position * len(subsets), (position + 1) * len(subsets))
            models, n_iter, gaps, has_all_classes = (
                part[indices.start : indices.stop] for part in arrays
            )
            dataset_failures = [failures[key] for key in indices if key in failures]
            all_paths[index] = Paths(models, n_iter, gaps, has_all_classes, dataset_failures)
    return [all_paths[index] for index in range(len(grids))]


def _group_proportional_grids(grids: list[Grid]) -> list[dict[int, float]]:
    """Each group maps a grid's index to the ratio of the group's first `alphas` to its own."""
    groups: list[dict[int, float]] = []
    for index, grid in enumerate(grids):
        for group in groups:
            alphas = grids[next(iter(group))].alphas
            scale = alphas.max() / grid.alphas.max() if grid.alphas.any() else 1.0
            if (
                grid.spec.prior_coef is None
                and alphas.shape == grid.alphas.shape
                and (abs(scale * grid.alphas - alphas) <= _GRID_TOLERANCE * alphas).all()
            ):
                group[index] = scale
                break
        else:
            groups.append({index: 1.0})
    return groups


def _concatenate_problems(batches: list[ProblemSet], weight_scales: list[float]) -> ProblemSet:
    """Scaling a problem's weights and its alphas by the same factor preserves its optima."""
    first = batches[0]
    if len(batches) == 1:
        return first
    labels = np.concatenate([batch.labels for batch in batches]).repeat(first.count, 0)
    weights = np.concatenate([np.asarray(batch.weights) for batch in batches])
    weights *= np.repeat(weight_scales, first.count)[:, None]
    return replace(first, count=len(labels), labels=labels, weights=weights)


def _solve_grid(
    problems: ProblemSet, grid: Grid, options: SolveOptions, starts: Starts
) -> tuple[tuple[NDArray[Any], ...], dict[int, SolverResult]]:
    """The arrays of `Paths` for all the problems, and each problem's first failure."""
    shape = problems.count, len(grid.l1_ratios), len(grid.alphas)
    model_shape = problems.family.output_count, problems.X.shape[1] + 1
    models = np.zeros((*shape, *model_shape), np.float32 if problems.is_float32 else float)
    n_iter, gaps = np.zeros(shape, np.int32), np.full(shape, np.nan)
    is_present, order = problems.compute_class_totals() > 0, (-grid.alphas).argsort()
    failures: dict[int, SolverResult] = {}

    def store_constant_model(index: int, error: Exception) -> None:
        """A subset with one class predicts it, whatever X is."""
        if not is_present[index].sum() == 1 < problems.class_count:
            raise error
        bias = np.where(is_present[index], 0.0, ABSENT_CLASS_LOGIT)
        models[index, ..., -1] = np.diff(bias) if len(bias) == 2 else bias

    options = replace(options, on_error=store_constant_model)
    for ratio_index, l1_ratio in enumerate(grid.l1_ratios.tolist()):
        spec = replace(grid.spec, l1_ratio=l1_ratio)
        solutions = solve(problems, spec, grid.alphas[order], options, starts)
        if (batch := solutions.batch) is not None:
            indices = np.flatnonzero(is_present.all(1))
            key: Any = indices[:, None], ratio_index, order
            models[..., : batch.params.shape[-1]][key] = batch.params[indices]
            n_iter[key] = batch.iteration_counts[indices]
            gaps[key] = batch.gaps[indices]
        for (index, position), result in solutions.torch_results.items():
            key = index, ratio_index, order[position]
            models[key] = solutions.get_model(index, position)
            n_iter[key] = result.iteration_count
            gaps[key] = result.gap
            if result.status is not Status.CONVERGED:
                failures.setdefault(index, result)
    return (models, n_iter, gaps, is_present.all(1)), failures
