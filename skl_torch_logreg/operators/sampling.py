"""Importance sampling of rows. Samples affect the speed of a fit, never its certificate."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..objective.tensor_math import compute_cumulative_sums


@lru_cache(maxsize=16)
def _generate_stratified_points(sample_count: int, device: torch.device) -> Tensor:
    """Deterministic stratified sample: one point in each of `sample_count` strata of [0, 1).

    Stratification handles sorted data, and the jitter avoids aliasing on periodic data.
    """
    points = (
        np.arange(sample_count) + np.random.default_rng(0).random(sample_count)
    ) / sample_count
    return torch.from_numpy(points).to(device)


def _locate(importance: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Invert the distribution along the last axis. Also returns the importance per point."""
    cumulative_importance = compute_cumulative_sums(importance)
    total = cumulative_importance[..., -1:]
    index = torch.searchsorted(cumulative_importance, total * points, right=True)
    return index.clamp_max_(importance.shape[-1] - 1), total / len(points)


def sample_distinct_indices(importance: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
    """Up to `sample_count` distinct rows, and the weights that make sums over them unbiased."""
    index, spacing = _locate(
        importance, _generate_stratified_points(sample_count, importance.device)
    )
    index, counts = index.unique_consecutive(return_counts=True)
    return index, (counts * spacing / importance[index]).nan_to_num_(0.0, 0.0)


def sample_capped_indices(importance: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
    """A systematic sample of indices along the last axis, and weights that make sums unbiased.

    `importance` is capped in place, so that few entries are drawn more than once. The sample is
    then almost exact if fewer than `sample_count` entries matter.
    """
    for _ in range(3):
        importance.clamp_max_(importance.sum(1, keepdim=True) / sample_count)
    points = torch.arange(0.5, sample_count, dtype=torch.float64, device=importance.device)
    index, spacing = _locate(importance, points / sample_count)
    return index, (spacing.to(importance.dtype) / importance.gather(1, index)).nan_to_num_(0.0, 0.0)
