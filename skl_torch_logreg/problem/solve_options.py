"""The options of `solve` that do not change the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..objective.result import SolverResult
from .trainer import ExactTrainer


def _raise_error(problem_index: int, error: Exception) -> None:
    raise error


@dataclass(frozen=True)
class SolveOptions:
    device: torch.device
    max_iter: int
    thread_count: int | None = None  # for the problems that the torch solver fits one at a time
    on_progress: Callable[[Any], Any] = int  # receives the number of newly finished fits
    on_error: Callable[[int, Exception], None] = _raise_error  # for a problem's invalid data
    train: Callable[[ExactTrainer], SolverResult] | None = None  # replaces `ExactTrainer.run`
    needs_iterates: bool = False  # if so, `train` starts again instead of continuing a kernel
