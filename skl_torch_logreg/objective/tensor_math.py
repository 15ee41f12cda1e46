"""The array namespace of `formulas` and `links` for tensors, and two GPU-safe reductions."""

import torch
from torch import Tensor

clip = torch.clip
concatenate = torch.concatenate
copysign = torch.copysign
exp = torch.exp
expm1 = torch.expm1
full_like = torch.full_like
inf = torch.inf
log = torch.log
log1p = torch.log1p
sigmoid = torch.sigmoid
where = torch.where
log_sigmoid = torch.nn.functional.logsigmoid


def softmax(scores: Tensor) -> Tensor:
    if scores.shape[1] > 32:
        return scores.softmax(1)
    odds = (scores - scores.amax(1, keepdim=True)).exp()  # torch's own is slow on few classes
    return odds / odds.sum(1, keepdim=True)


def log_softmax(scores: Tensor) -> Tensor:
    return scores.log_softmax(1)


def find_largest(scores: Tensor) -> Tensor:
    return scores.max(1).indices  # argmax is up to forty times slower on column-major scores


def find_positive(scores: Tensor) -> Tensor:
    return (scores > 0).long()


def softplus(values: Tensor) -> Tensor:
    return torch.logaddexp(values, values.new_zeros(()))


def compute_row_medians(matrix: Tensor) -> Tensor:
    """The lower median of each row, as a column. CUDA's median raises in deterministic mode."""
    if matrix.is_cpu:
        return matrix.median(1, keepdim=True).values
    return matrix.sort(1).values[:, (matrix.shape[1] - 1) // 2, None]


def compute_cumulative_sums(values: Tensor) -> Tensor:
    """Along the last axis, in float64. CUDA's cumsum raises in deterministic mode."""
    source = values.cpu() if torch.are_deterministic_algorithms_enabled() else values
    return source.cumsum(-1, dtype=torch.float64).to(values.device)
