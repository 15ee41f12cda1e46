"""Scoring a grid of penalties by approximate leave-one-out, from one path on all the rows."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..problem.devices import CPU
from ..problem.leave_one_out import LeaveOneOut, estimate_leave_one_out, refit_unreliable_rows
from ..problem.path import Grid, Paths, solve_paths
from ..problem.solve_options import SolveOptions
from ..problem.starts import split_model
from ..problem.training_set import TrainingSet
from .fold_scores import score_models
from .reporters import track_progress
from .search import CrossValidator, require_path_memory

# A sparse product with 16 vectors costs little more than one with 8.
_MIN_BINARY_PROBE_COUNT, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 16, 8, 64
_TINY_LOGIT_CHANGE, _MAX_SCORE_CHANGE = 1e-9, 1e-5
_SAMPLE_COUNT = 200_000  # probes times logits: small problems can afford more probes


@dataclass
class LeaveOneOutValidator(CrossValidator):
    """`folds` is empty. The result has one fold, whose models are those of all the rows."""

    deleted_fractions: NDArray[Any] | None = None  # of each row's weight; None is all of it

    def _score_grid(
        self, grid: Grid, options: SolveOptions, verbose: int = 0
    ) -> tuple[Paths, NDArray[Any]]:
        self._reject_ranking_score()
        fit_count = grid.alphas.size * grid.l1_ratios.size
        require_path_memory(2 * fit_count, len(self.dataset.classes), self.dataset.shape[1])
        with track_progress(2 * fit_count, verbose) as update_progress:
            options = replace(options, on_progress=update_progress)
            (paths,) = solve_paths([self.dataset], [grid], self.get_row_sets(), options)
            scores = self._score_path(paths, grid, options)
        for name in ("models", "n_iter", "gaps", "has_all_classes"):
            setattr(paths, name, getattr(paths, name).repeat(2, 0))
        return paths, scores[None]

    def _reject_ranking_score(self) -> None:
        """Deleting a row moves the intercept away from its label, which reverses any tie.

        A score that compares rows is one that an arbitrarily small move of that kind changes.
        """
        labels, class_count = self.dataset.labels, len(self.dataset.classes)
        logits = np.tile(np.sqrt(np.arange(class_count)) / math.e, (len(labels), 1))
        moved = logits + _TINY_LOGIT_CHANGE * (labels[:, None] == np.arange(class_count))
        probes = (np.diff(values) if class_count == 2 else values for values in (logits, moved))
        with warnings.catch_warnings(action="ignore"):  # about classes that are never predicted
            before, after = (self._score_logits(torch.from_numpy(probe)) for probe in probes)
        if not np.isclose(before, after, _MAX_SCORE_CHANGE, _MAX_SCORE_CHANGE, equal_nan=True):
            raise ValueError(
                f"scoring={self.scoring!r} compares the predictions of different rows, which "
                "cv='approximate_loo' takes from different models, and that biases it. Use cv=5, "
                "or a mean over the rows, such as 'neg_log_loss' or 'neg_brier_score'."
            )

    def _score_path(self, paths: Paths, grid: Grid, options: SolveOptions) -> NDArray[Any]:
        """Score each point by one step. Then refit rows near the best, until it is stable."""
        training_set, models = TrainingSet(self.dataset, grid.spec, CPU), paths.models[0]
        logit_count = self.dataset.shape[0] * models.shape[2]
        min_count = _MIN_BINARY_PROBE_COUNT if models.shape[2] == 1 else _MIN_PROBE_COUNT
        probe_count = min(max(_SAMPLE_COUNT // logit_count // 8 * 8, min_count), _MAX_PROBE_COUNT)
        scores = np.full(models.shape[:2], np.nan)

        def create_problem(index: tuple[int, ...]) -> TrainingSet:
            alpha, l1_ratio = grid.alphas[index[1]], grid.l1_ratios[index[0]]
            return training_set.with_penalty(float(alpha), float(l1_ratio))

        @torch.inference_mode()
        def estimate_logits(index: tuple[int, ...]) -> LeaveOneOut:
            model = split_model(models[index])
            return estimate_leave_one_out(
                create_problem(index), model, probe_count, True, self.deleted_fractions
            )

        for ratio_index, ratio_scores in enumerate(scores):
            estimates, refined_indices = {}, set()
            for alpha_index in range(len(grid.alphas)):
                estimate = estimate_logits((ratio_index, alpha_index))
                ratio_scores[alpha_index] = self._score_logits(estimate.logits)
                if len(estimate.unreliable_indices):
                    estimates[alpha_index] = estimate
                else:
                    refined_indices.add(alpha_index)
                options.on_progress(1)
            while indices := _find_indices_near_best(grid.alphas, ratio_scores) - refined_indices:
                for alpha_index in indices:
                    index, estimate = (ratio_index, alpha_index), estimates.pop(alpha_index)
                    with torch.inference_mode():
                        refit_unreliable_rows(estimate, create_problem(index), options.max_iter)
                    ratio_scores[alpha_index] = self._score_logits(estimate.logits)
                refined_indices |= indices
        return scores

    def _score_logits(self, logits: Tensor) -> float:
        """A scorer receives the logits as X, and a classifier with identity coefficients."""
        dataset = replace(self.dataset, X=logits)
        if self.class_weights is not None and dataset.proportions is not None:
            dataset = dataset.apply_class_weights(self.class_weights)
        identity = np.eye(logits.shape[1], logits.shape[1] + 1)[None, None]
        return float(score_models(self.scoring, identity, dataset, self.score_params)[0, 0])


def _find_indices_near_best(alphas: NDArray[Any], scores: NDArray[Any]) -> set[int]:
    """The best alpha, its neighbours, and the nearest to half and to twice its value."""
    best_alpha = alphas[np.nan_to_num(scores, nan=-np.inf).argmax()]
    values = np.unique(alphas)
    position = int(np.searchsorted(values, best_alpha))
    targets = *values[max(position - 1, 0) : position + 2], best_alpha / 2, best_alpha * 2
    return {int(abs(alphas - target).argmin()) for target in targets}
