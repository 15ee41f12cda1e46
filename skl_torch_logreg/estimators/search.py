"""Scoring a grid of penalties on each fold, and selecting the best."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing  # public, despite its name
from sklearn.utils.parallel import Parallel, delayed

from ..operators.placement import take_rows
from ..problem.dataset import LocalDataset
from ..problem.devices import CPU
from ..problem.memory import require_memory
from ..problem.path import Grid, Paths, complete_path, solve_paths_in_batches, split_model
from ..problem.training_set import Model
from .fold_scores import average_row_metric, is_row_metric, score_models
from .reporters import track_progress

Fold = tuple[NDArray[Any], NDArray[Any]]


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
    splits: list[Fold]
    scoring: Any
    score_params: dict[str, Any]

    def get_row_sets(self) -> list[NDArray[Any]]:
        """The indices of all the rows, then those of each fold's training rows."""
        all_indices = np.arange(self.dataset.shape[0])
        return [all_indices, *(all_indices[train_indices] for train_indices, _ in self.splits)]

    def search(
        self, grid: Grid, device: torch.device, refit: Any, n_jobs: int | None, verbose: int
    ) -> SearchResult:
        fit_count = (len(self.splits) + 1) * grid.alphas.size * grid.l1_ratios.size
        require_path_memory(fit_count, len(self.dataset.classes), self.dataset.shape[1])
        self.validate_test_weights()
        with track_progress(fit_count, verbose) as update_progress:
            (paths,) = solve_paths_in_batches([self.dataset], [grid], self.get_row_sets(), device)
            update_progress(int(paths.is_done.sum()))
            scores = self.complete_and_score(paths, grid, device, n_jobs, update_progress)
        return select_model(grid, paths, scores, refit)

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
            test_indices = row_sets[0][self.splits[set_index - 1][1]]
            return self._score_test_rows(paths.models[set_index], test_indices)

        solve_remaining_path(0)
        parallel = Parallel(n_jobs, require="sharedmem")
        return np.stack(parallel(map(delayed(score_fold), range(1, len(row_sets)))))

    def _select_training_rows(
        self, train_indices: NDArray[Any], device: torch.device
    ) -> LocalDataset:
        """On a GPU, give the test rows zero weight instead of copying X, to save memory."""
        dataset = self.dataset
        if device == CPU or not isinstance(dataset.X, torch.Tensor):
            return dataset.take(train_indices)
        return replace(dataset, weights=dataset.compute_subset_weights(train_indices))

    def validate_test_weights(self) -> None:
        weights = self.score_params.get("sample_weight")
        for fold_index, (_, test_indices) in enumerate(self.splits):
            if weights is not None and not np.asarray(weights)[test_indices].any():
                raise ValueError(
                    f"All the test rows of fold {fold_index} have a sample_weight of zero, so it "
                    "cannot be scored. Remove those rows, or shuffle the folds."
                )

    def _score_test_rows(self, models: NDArray[Any], test_indices: NDArray[Any]) -> NDArray[Any]:
        params = {
            name: _safe_indexing(value, test_indices)
            if np.shape(value)[:1] == self.dataset.shape[:1]
            else value
            for name, value in self.score_params.items()
        }
        dataset = self.dataset.take(test_indices)
        if self.class_weights is not None and dataset.proportions is not None:
            dataset = dataset.apply_class_weights(self.class_weights)
        return score_models(self.scoring, models, dataset, params)


def score_completed_paths(
    validators: list[CrossValidator], all_paths: list[Paths]
) -> dict[int, NDArray[Any]]:
    """The scores, by index, of the searches that need neither more fits nor a scikit-learn scorer.

    The validators share X and the splits, so one matrix product for each fold serves them all.
    """
    first, indices = validators[0], [i for i, paths in enumerate(all_paths) if paths.is_done.all()]
    if not (indices and is_row_metric(first.scoring, first.score_params)):
        return {}
    weights = [validators[i].score_params.get("sample_weight") for i in indices]
    all_indices, scores = np.arange(first.dataset.shape[0]), []
    for set_index, (_, test_selection) in enumerate(first.splits, 1):
        test_indices = all_indices[test_selection]
        scores.append(
            average_row_metric(
                first.scoring,
                np.stack([all_paths[i].models[set_index] for i in indices]),
                take_rows(first.dataset.X, test_indices),
                [validators[i].dataset.labels[test_indices] for i in indices],
                [None if w is None else np.asarray(w)[test_indices] for w in weights],
            )
        )
    return dict(zip(indices, np.stack(scores, 1), strict=True))


def select_model(grid: Grid, paths: Paths, scores: NDArray[Any], refit: Any) -> SearchResult:
    if not refit:
        return SearchResult(grid, paths, scores, *_average_best_fold_models(grid, paths, scores))
    return SearchResult(grid, paths, scores, *_select_by_mean_score(grid, paths, scores, refit))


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
