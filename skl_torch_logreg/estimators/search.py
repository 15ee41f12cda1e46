"""Scoring a grid of penalties on each fold, and selecting the best."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.parallel import Parallel, delayed

from ..operators.placement import take_rows
from ..problem.dataset import LocalDataset
from ..problem.devices import CPU
from ..problem.grids import compute_next_alphas
from ..problem.memory import require_memory
from ..problem.path import Grid, Paths, complete_path, solve_paths_in_batches, split_model
from ..problem.training_set import Model
from .fold_scores import average_row_metric, is_row_metric, score_models
from .folds import Fold, select_row_params
from .reporters import track_progress


@dataclass
class SearchResult:
    grid: Grid
    paths: Paths
    scores: NDArray[Any]  # (n_folds, n_l1_ratios, n_alphas)
    alpha_indices: NDArray[Any]  # the selected index, or each fold's best if refit=False
    l1_ratio: float
    model: Model  # fitted to all rows, or the mean of each fold's best if refit=False


@dataclass
class CrossValidator:
    dataset: LocalDataset
    class_weights: NDArray[Any] | None  # class weights for the test scores
    folds: list[Fold]
    scoring: Any
    score_params: dict[str, Any]

    def get_row_sets(self) -> list[NDArray[Any]]:
        """The weight multipliers of all the rows, then those of each fold's training rows."""
        return [np.ones(self.dataset.shape[0]), *(fold.train_multipliers for fold in self.folds)]

    def search(
        self, grid: Grid, device: torch.device, refit: Any, n_jobs: int | None, verbose: int
    ) -> SearchResult:
        self.validate_test_weights()
        paths, scores = self._score_grid(grid, device, n_jobs, verbose)
        return self.select(grid, paths, scores, device, refit, n_jobs)

    def select(
        self,
        grid: Grid,
        paths: Paths,
        scores: NDArray[Any],
        device: torch.device,
        refit: Any,
        n_jobs: int | None,
    ) -> SearchResult:
        """Continue an automatic grid for as long as it needs, and then select the best point."""
        if not np.isfinite(scores).any():
            raise ValueError(
                f"scoring={self.scoring!r} is not finite in any fold, so no penalty can be "
                "selected. A score such as ROC AUC needs every class in a test fold. Use fewer "
                "folds, stratified folds, or scoring='neg_log_loss'."
            )
        while (
            alphas := compute_next_alphas(grid, compute_mean_and_standard_error(scores)[0])
        ) is not None:
            next_paths, next_scores = self._score_grid(replace(grid, alphas=alphas), device, n_jobs)
            paths.extend(next_paths)
            scores = np.concatenate((scores, next_scores), 2)
            grid = replace(grid, alphas=np.concatenate((grid.alphas, alphas)))
        if not refit:
            return SearchResult(
                grid, paths, scores, *_average_best_fold_models(grid, paths, scores)
            )
        return SearchResult(grid, paths, scores, *_select_by_mean_score(grid, paths, scores, refit))

    def _score_grid(
        self, grid: Grid, device: torch.device, n_jobs: int | None, verbose: int = 0
    ) -> tuple[Paths, NDArray[Any]]:
        fit_count = (len(self.folds) + 1) * grid.alphas.size * grid.l1_ratios.size
        require_path_memory(fit_count, len(self.dataset.classes), self.dataset.shape[1])
        with track_progress(fit_count, verbose) as update_progress:
            (paths,) = solve_paths_in_batches([self.dataset], [grid], self.get_row_sets(), device)
            update_progress(int(paths.is_done.sum()))
            return paths, self.complete_and_score(paths, grid, device, n_jobs, update_progress)

    def complete_and_score(
        self,
        paths: Paths,
        grid: Grid,
        device: torch.device,
        n_jobs: int | None,
        on_fit: Callable[..., Any] = lambda count=1: None,
    ) -> NDArray[Any]:
        """Fit the points that `paths` lacks, and return the scores of each fold.

        The folds are independent, so the result does not depend on `n_jobs`.
        """
        row_sets = self.get_row_sets()

        def solve_remaining_path(set_index: int) -> None:
            if not paths.is_done[set_index].all():
                dataset = (
                    self._select_training_rows(row_sets[set_index], device)
                    if set_index
                    else self.dataset
                )
                complete_path(paths, set_index, dataset, grid, device, on_fit)

        def score_fold(set_index: int) -> NDArray[Any]:
            solve_remaining_path(set_index)
            return self._score_test_rows(paths.models[set_index], self.folds[set_index - 1])

        solve_remaining_path(0)
        parallel = Parallel(n_jobs, require="sharedmem")
        return np.stack(parallel(map(delayed(score_fold), range(1, len(row_sets)))))

    def _select_training_rows(
        self, multipliers: NDArray[Any], device: torch.device
    ) -> LocalDataset:
        """On a GPU, give the test rows zero weight instead of copying X, to save memory."""
        dataset = self.dataset
        if device == CPU or not isinstance(dataset.X, torch.Tensor):
            dataset = dataset.take(np.flatnonzero(multipliers))
            multipliers = multipliers[multipliers > 0]
        return dataset if (multipliers == 1).all() else dataset.scale_weights(multipliers)

    def validate_test_weights(self) -> None:
        weights = self.score_params.get("sample_weight")
        for fold_index, fold in enumerate(self.folds):
            if weights is not None and not np.asarray(weights)[fold.test_indices].any():
                raise ValueError(
                    f"All the test rows of fold {fold_index} have a sample_weight of zero, so it "
                    "cannot be scored. Remove those rows, or shuffle the folds."
                )

    def select_test_params(self, fold: Fold) -> dict[str, Any]:
        params = select_row_params(self.score_params, self.dataset.shape[0], fold.test_indices)
        if fold.test_multipliers is None:
            return params
        return params | {"sample_weight": params["sample_weight"] * fold.test_multipliers}

    def _score_test_rows(self, models: NDArray[Any], fold: Fold) -> NDArray[Any]:
        params, dataset = self.select_test_params(fold), self.dataset.take(fold.test_indices)
        if self.class_weights is not None and dataset.proportions is not None:
            dataset = dataset.apply_class_weights(self.class_weights)
        return score_models(self.scoring, models, dataset, params)


def score_completed_paths(
    validators: list[CrossValidator], all_paths: list[Paths]
) -> dict[int, NDArray[Any]]:
    """The scores, by index, of the searches that need neither more fits nor a scikit-learn scorer.

    The validators share X and the folds, so one matrix product for each fold serves them all.
    """
    first, indices = validators[0], [i for i, paths in enumerate(all_paths) if paths.is_done.all()]
    if not (indices and is_row_metric(first.scoring, first.score_params)):
        return {}
    scores = []
    for set_index, fold in enumerate(first.folds, 1):
        scores.append(
            average_row_metric(
                first.scoring,
                np.stack([all_paths[i].models[set_index] for i in indices]),
                take_rows(first.dataset.X, fold.test_indices),
                [validators[i].dataset.labels[fold.test_indices] for i in indices],
                [validators[i].select_test_params(fold).get("sample_weight") for i in indices],
            )
        )
    return dict(zip(indices, np.stack(scores, 1), strict=True))


def require_path_memory(fit_count: int, class_count: int, feature_count: int) -> None:
    subject = (
        f"Storing {fit_count} models of {class_count:,} classes and {feature_count:,} features"
    )
    byte_count = 16 * fit_count * (class_count - 1) * feature_count
    require_memory(byte_count, CPU, subject, "Use fewer alphas or folds.")


def compute_mean_and_standard_error(scores: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The mean over the folds, which are the first axis, and its standard error.

    A fold that cannot be scored, such as one class under ROC AUC, is excluded.
    """
    is_scored = _is_scored(scores)
    valid_scores = scores[is_scored] if is_scored.any() else scores
    with np.errstate(invalid="ignore"):
        return valid_scores.mean(0), valid_scores.std(0) / np.sqrt(max(len(valid_scores) - 1, 1))


def select_best_and_1se(alphas: NDArray[Any], scores: NDArray[Any]) -> tuple[int, int]:
    """The indices of the best alpha, and of the largest within one standard error of it."""
    mean, standard_error = compute_mean_and_standard_error(scores)
    best_index = int(np.nan_to_num(mean, nan=-np.inf).argmax())
    is_within = mean >= mean[best_index] - standard_error[best_index]
    largest_index = int(np.where(is_within, alphas, -1).argmax()) if is_within.any() else best_index
    return best_index, largest_index


def _is_scored(scores: NDArray[Any]) -> NDArray[Any]:
    return ~np.isnan(scores).reshape(len(scores), -1).all(1)


def _find_best_indices(scores: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The best (l1_ratio, alpha) indices per grid. Ties go to the first; NaN ranks last."""
    flat_scores = np.nan_to_num(scores, nan=-np.inf).swapaxes(1, 2).reshape(len(scores), -1)
    alpha_indices, ratio_indices = np.divmod(flat_scores.argmax(1), scores.shape[1])
    return ratio_indices, alpha_indices


def _select_by_mean_score(
    grid: Grid, paths: Paths, scores: NDArray[Any], refit: Any
) -> tuple[NDArray[Any], float, Model]:
    (ratio_index,), (alpha_index,) = _find_best_indices(
        compute_mean_and_standard_error(scores)[0][None]
    )
    if refit == "1se":
        alpha_index = select_best_and_1se(grid.alphas, scores[:, ratio_index])[1]
    model = split_model(paths.models[0, ratio_index, alpha_index].copy())
    return np.array([alpha_index]), float(grid.l1_ratios[ratio_index]), model


def _average_best_fold_models(
    grid: Grid, paths: Paths, scores: NDArray[Any]
) -> tuple[NDArray[Any], float, Model]:
    # The intercept of a class that is absent from a fold would dominate the mean.
    is_usable = _is_scored(scores) & paths.has_all_classes[1:]
    fold_indices = np.flatnonzero(is_usable) if is_usable.any() else np.arange(len(scores))
    ratio_indices, alpha_indices = _find_best_indices(scores[fold_indices])
    model = split_model(paths.models[fold_indices + 1, ratio_indices, alpha_indices].mean(0))
    return alpha_indices, float(grid.l1_ratios[ratio_indices].mean()), model
