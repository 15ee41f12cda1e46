"""Regularisation paths, on the full dataset and on each fold."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..objective.result import SolverResult, Status
from .batch import ProblemBatch
from .dataset import LocalDataset
from .devices import isolate_torch_modes
from .dispatch import solve_batch
from .spec import ModelSpecification
from .targets import compute_class_weights
from .trainer import ExactTrainer
from .training_set import ABSENT_CLASS_LOGIT, Model, TrainingSet

_LOGGER = logging.getLogger(__name__)
_GRID_TOLERANCE = 1e-12  # relative, between two grids that are proportional but for rounding


@dataclass
class Grid:
    spec: ModelSpecification
    l1_ratios: NDArray[Any]
    alphas: NDArray[Any]
    max_iter: int
    min_alpha: float | None = None  # an automatic grid continues at least to this


class Paths:
    """Each array is indexed by row subset, l1_ratio and alpha. Subset 0 is the full dataset."""

    def __init__(self, rows: LocalDataset, grid: Grid, n_sets: int) -> None:
        shape, n_classes = (n_sets, len(grid.l1_ratios), len(grid.alphas)), len(rows.classes)
        model_shape = 1 if n_classes == 2 else n_classes, rows.shape[1] + 1  # intercept last
        self.models = np.zeros((*shape, *model_shape), np.float32 if rows.is_float32 else float)
        self.n_iter, self.gaps = np.zeros(shape, np.int32), np.full(shape, np.nan)
        self.is_done = np.zeros(shape, bool)
        self.has_all_classes = np.ones(n_sets, bool)
        # The first failure of each subset.
        self.convergence_failures: list[SolverResult | None] = [None] * n_sets

    def extend(self, other: "Paths") -> None:
        """Append the alphas of `other`."""
        for name in ("models", "n_iter", "gaps", "is_done"):
            setattr(self, name, np.concatenate((getattr(self, name), getattr(other, name)), 2))
        self.convergence_failures += other.convergence_failures


def solve_paths_in_batches(
    datasets: list[LocalDataset],
    grids: list[Grid],
    subsets: list[NDArray[Any]],
    device: torch.device,
) -> list[Paths]:
    """Return each dataset's paths, with the grid points that `solve_batch` certifies.

    The datasets share X, and the grids differ only in `alphas`, the class weights and the prior.
    Each of `subsets` multiplies the rows' weights.
    """
    all_paths = [Paths(*pair, len(subsets)) for pair in zip(datasets, grids, strict=True)]
    for group in _group_proportional_grids(grids):
        grid = grids[next(iter(group))]
        batch = _concatenate_batches(
            [
                ProblemBatch.from_rows(datasets[i], grids[i].spec.class_weight, subsets)
                for i in group
            ],
            list(group.values()),
        )
        _store_certified_fits([all_paths[i] for i in group], batch, grid, device)
    return all_paths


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


def _concatenate_batches(batches: list[ProblemBatch], weight_scales: list[float]) -> ProblemBatch:
    """Scaling a problem's weights and its alphas by the same factor preserves its optima."""
    first = batches[0]
    if len(batches) == 1:
        return first
    labels = np.concatenate([batch.labels for batch in batches]).repeat(first.count, 0)
    weights = np.concatenate([np.asarray(batch.weights) for batch in batches])
    weights *= np.repeat(weight_scales, first.count)[:, None]
    return replace(first, count=len(labels), labels=labels, weights=weights)


def _store_certified_fits(
    all_paths: list[Paths], batch: ProblemBatch, grid: Grid, device: torch.device
) -> None:
    """`batch` has one problem for each subset of each of `all_paths`, in that order."""
    order, subset_count = (-grid.alphas).argsort(), batch.count // len(all_paths)
    # `complete_path` gives a subset with one class a constant model, even without an intercept.
    has_one_class = np.count_nonzero(batch.compute_class_totals(), axis=1) < 2
    for ratio_index, l1_ratio in enumerate(grid.l1_ratios.tolist()):
        spec = replace(grid.spec, l1_ratio=l1_ratio)
        result = solve_batch(batch, spec, grid.alphas[order], device, grid.max_iter)
        if result is None:
            continue
        result.gaps[has_one_class] = np.nan
        key, is_done = (slice(None), ratio_index, order), ~np.isnan(result.gaps)
        result.params[~is_done] = 0.0
        for index, paths in enumerate(all_paths):
            problems = slice(index * subset_count, (index + 1) * subset_count)
            paths.models[..., : result.params.shape[-1]][key] = result.params[problems]
            paths.n_iter[key] = result.iteration_counts[problems]
            paths.gaps[key] = result.gaps[problems]
            paths.is_done[key] = is_done[problems]


def complete_path(
    paths: Paths,
    subset_index: int,
    rows: LocalDataset,
    grid: Grid,
    device: torch.device,
    on_fit: Callable[..., Any],
) -> None:
    """Fit the remaining grid points of one subset, in order of decreasing alpha.

    Subset 0 provides warm starts for the others, so it must be completed first.
    """
    totals = rows.compute_class_totals()
    is_present = totals * compute_class_weights(grid.spec.class_weight, rows.classes, totals) > 0
    paths.has_all_classes[subset_index] = is_present.all()
    if is_present.sum() == 1 < len(is_present):  # the model ignores X, and predicts that class
        bias = np.where(is_present, 0.0, ABSENT_CLASS_LOGIT)
        paths.models[subset_index, ..., -1] = np.diff(bias) if len(bias) == 2 else bias
        on_fit(paths.n_iter[subset_index].size)
        return
    has_reference = subset_index > 0 and paths.has_all_classes[0]
    with isolate_torch_modes(device, rows), torch.inference_mode():
        training_set, order = TrainingSet(rows, grid.spec, device), (-grid.alphas).argsort()
        for ratio_index, l1_ratio in enumerate(grid.l1_ratios.tolist()):
            models = paths.models[subset_index, ratio_index]
            reference_models = paths.models[0, ratio_index] if has_reference else None
            for position in np.flatnonzero(~paths.is_done[subset_index, ratio_index, order]):
                alpha_index = order[position]
                start = _compute_warm_start(
                    models, reference_models, grid.alphas, order[: position + 1]
                )
                problem = training_set.with_penalty(float(grid.alphas[alpha_index]), l1_ratio)
                trainer = ExactTrainer(problem, None if start is None else split_model(start))
                _fit_grid_point(
                    trainer, grid.max_iter, paths, (subset_index, ratio_index, alpha_index)
                )
                on_fit()


def _compute_warm_start(
    models: NDArray[Any],
    reference_models: NDArray[Any] | None,
    alphas: NDArray[Any],
    order: NDArray[Any],
) -> NDArray[Any] | None:
    """Return a warm start for `alphas[order[-1]]` from the solutions at `order[:-1]`.

    It is the previous solution plus the change in `reference_models` between the same two alphas.
    Without a reference, `models` is extrapolated.
    """
    *solved, alpha_index = order
    if not solved:
        return None if reference_models is None else reference_models[alpha_index]
    if reference_models is not None:
        start: NDArray[Any] = models[solved[-1]] + (
            reference_models[alpha_index] - reference_models[solved[-1]]
        )
        return start
    return extrapolate_models(models[solved[-2:]], alphas[solved[-2:]], alphas[[alpha_index]])[0]


def extrapolate_models(
    models: NDArray[Any], model_alphas: NDArray[Any], alphas: NDArray[Any]
) -> NDArray[Any]:
    """Extrapolate one or two `models` to each of `alphas`, linearly in log(alpha).

    The step in log(alpha) is at most the larger of 1 and the spacing of `model_alphas`.
    A coefficient that has become zero stays zero.
    """
    first, last = models[0], models[-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_spacing = np.log(model_alphas[0] / model_alphas[-1])
        step_sizes = np.log(model_alphas[-1] / alphas) / log_spacing
        max_step_size = max(1.0, 1 / log_spacing)
    step_sizes = np.where(np.isfinite(step_sizes), step_sizes.clip(0, max_step_size), 0.0)
    starts: NDArray[Any] = last + np.multiply.outer(step_sizes.astype(last.dtype), last - first)
    starts *= (last != 0) | (first == 0)
    return starts


def _fit_grid_point(
    trainer: ExactTrainer, max_iter: int, paths: Paths, index: tuple[int, int, int]
) -> None:
    trainer.solver.run(max_iter)
    result = trainer.finish(None)
    _LOGGER.debug("%s", result)
    paths.n_iter[index], paths.gaps[index] = result.iteration_count, result.gap
    paths.models[index] = np.column_stack((result.coef, result.intercept))
    if result.status is not Status.CONVERGED:
        paths.convergence_failures[index[0]] = paths.convergence_failures[index[0]] or result


def split_model(model: NDArray[Any]) -> Model:
    """Return views of the coefficients and the intercepts."""
    tensor = torch.from_numpy(model)
    return tensor[:, :-1], tensor[:, -1]
