"""Scoring a grid of penalties on each fold, and selecting the best."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.parallel import Parallel, delayed

from ..operators.placement import take_rows
from ..problem.dataset import LocalDataset
from ..problem.devices import CPU
from ..problem.grids import compute_next_alphas
from ..problem.memory import require_memory
from ..problem.path import Grid, Paths, solve_paths
from ..problem.solve_options import SolveOptions
from ..problem.starts import split_model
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

    def search(self, grid: Grid, options: SolveOptions, refit: Any, verbose: int) -> SearchResult:
        self.validate_test_weights()
        return self.select(grid, *self._score_grid(grid, options, verbose), options, refit)

    def select(
        self, grid: Grid, paths: Paths, scores: NDArray[Any], options: SolveOptions, refit: Any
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
            next_paths, next_scores = self._score_grid(replace(grid, alphas=alphas), options)
            paths.extend(next_paths)
            scores = np.concatenate((scores, next_scores), 2)
            grid = replace(grid, alphas=np.concatenate((grid.alphas, alphas)))
        if not refit:
            return SearchResult(
                grid, paths, scores, *_average_best_fold_models(grid, paths, scores)
            )
        return SearchResult(grid, paths, scores, *_select_by_mean_score(grid, paths, scores, refit))

    def _score_grid(
        self, grid: Grid, options: SolveOptions, verbose: int = 0
    ) -> tuple[Paths, NDArray[Any]]:
        fit_count = (len(self.folds) + 1) * grid.alphas.size * grid.l1_ratios.size
        require_path_memory(fit_count, len(self.dataset.classes), self.dataset.shape[1])
        with track_progress(fit_count, verbose) as update_progress:
            options = replace(options, on_progress=update_progress)
            (paths,) = solve_paths([self.dataset], [grid], self.get_row_sets(), options)
        return paths, self.score_paths(paths, options.thread_count)

    def score_paths(self, paths: Paths, thread_count: int | None) -> NDArray[Any]:
        score_fold = delayed(self._score_test_rows)
        parallel = Parallel(thread_count, require="sharedmem")
        return np.stack(parallel(map(score_fold, paths.models[1:], self.folds)))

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


def score_label_paths(
    validators: list[CrossValidator], all_paths: list[Paths], thread_count: int | None
) -> list[NDArray[Any]]:
    """The validators share X and the folds, so one matrix product can score all of a fold."""
    first = validators[0]
    if not is_row_metric(first.scoring, first.score_params):
        pairs = zip(validators, all_paths, strict=True)
        return [validator.score_paths(paths, thread_count) for validator, paths in pairs]
    scores = []
    for set_index, fold in enumerate(first.folds, 1):
        scores.append(
            average_row_metric(
                first.scoring,
                np.stack([paths.models[set_index] for paths in all_paths]),
                take_rows(first.dataset.X, fold.test_indices),
                [validator.dataset.labels[fold.test_indices] for validator in validators],
                [other.select_test_params(fold).get("sample_weight") for other in validators],
            )
        )
    return list(np.stack(scores, 1))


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
