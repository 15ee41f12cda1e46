"""Warm starts along a path. A model is an array with the intercepts as its last column."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..lazy_imports import to_host
from .training_set import Model

# An array of shape (problems or 1, the first alphas, outputs, width), or a single fit's `Model`.
type Starts = NDArray[Any] | Model | None


def stack_starts(starts: Starts, has_intercept: bool) -> NDArray[Any] | None:
    """`starts` in the layout of `BatchResult.params`."""
    if isinstance(starts, tuple):
        return np.column_stack([to_host(part) for part in starts[: 1 + has_intercept]])[None, None]
    return starts if starts is None or has_intercept else starts[..., :-1]


def select_start(starts: Starts, problem_index: int, alpha_index: int) -> Model | None:
    if not isinstance(starts, np.ndarray):
        return starts
    if alpha_index >= starts.shape[1]:
        return None
    return split_model(starts[problem_index % len(starts), alpha_index])


def extrapolate_model(models: list[NDArray[Any]], alphas: NDArray[Any]) -> NDArray[Any]:
    """Extrapolate one or two `models` to the last of `alphas`, linearly in log(alpha).

    The step in log(alpha) is at most the larger of 1 and the spacing of the models' alphas.
    A coefficient that has become zero stays zero.
    """
    first, last = models[0], models[-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_spacing = np.log(alphas[0] / alphas[-2])
        step_size = np.log(alphas[-2] / alphas[-1]) / log_spacing
        max_step_size = max(1.0, 1 / log_spacing)
    step_size = float(min(step_size, max_step_size)) if np.isfinite(step_size) else 0.0
    start: NDArray[Any] = last + step_size * (last - first)
    start[(last == 0) & (first != 0)] = 0.0
    return start


def split_model(model: NDArray[Any]) -> Model:
    """Return views of the coefficients and the intercepts."""
    tensor = torch.from_numpy(model)
    return tensor[:, :-1], tensor[:, -1]
