"""The conditional loss of strata that have equally many rows."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..kernels.grouped import evaluate_strata
from ..kernels.linalg import TILE
from ..operators.tensors import split_range
from ..operators.threads import run_tasks

_BLOCK_ENTRIES = 2**18  # so that a block's temporaries stay in cache
_MAX_NODE_COUNT = 40  # of `_integrate`, for a stratum of any size
_NEGLIGIBLE_EXPONENT = 45.0


@dataclass
class StratumBlock:
    """Each stratum's cases come first. Its first row is subtracted from all of its rows."""

    columns: Tensor  # (feature_count, rows in a stratum, stratum_count)
    offsets: Tensor | None  # (rows in a stratum, stratum_count)
    case_counts: NDArray[Any]  # either all are 1, or none is

    def get_case_mask(self) -> Tensor:
        is_case = np.arange(self.columns.shape[1])[:, None] < self.case_counts
        return torch.from_numpy(is_case).to(self.columns.device)

    def compute_range_factor(self) -> float:
        """Times the root of a column's curvature at zero, it bounds the range of the cases' sum."""
        size = self.columns.shape[1]
        min_pair_count = (self.case_counts * (size - self.case_counts)).min()
        return size * math.sqrt((size - 1) / min_pair_count)

    def multiply(self, params: Tensor) -> Tensor:
        return (params @ self.columns.flatten(1)).view(self.columns.shape[1:])

    def evaluate(self, params: NDArray[Any], uses_kernel: bool) -> tuple[Any, ...]:
        """The negative log-likelihood, its gradient and its Hessian, on the host."""
        if not uses_kernel or self.case_counts[0] > 1:
            terms = self._evaluate_tensors(self.columns.new_tensor(params))
            return tuple(term.numpy(force=True) for term in terms)
        columns = self.columns.numpy()
        count = len(columns)
        logits = (
            np.zeros(columns.shape[1:]) if self.offsets is None else self.offsets.numpy().copy()
        )
        gradient = np.zeros(count)
        hessian = np.zeros((-(-count // TILE) * TILE,) * 2)
        loss = evaluate_strata(columns, logits, params, gradient, hessian)
        return loss, gradient, hessian[:count, :count]

    def _evaluate_tensors(self, params: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.multiply(params)
        if self.offsets is not None:
            logits += self.offsets
        if self.case_counts[0] > 1:
            return self._integrate(logits)
        log_probabilities = logits.log_softmax(0)
        weighted = self.columns * log_probabilities.exp()
        means = weighted.sum(1)
        hessian = weighted.flatten(1) @ self.columns.flatten(1).T
        return -log_probabilities[0].sum(), means.sum(1), hessian.addmm_(means, means.T, alpha=-1)

    def _integrate(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The denominator is the probability of the case count among independent rows.

        That is a mean of their characteristic function over roots of unity. By Bernstein's
        inequality, 10 standard deviations of the count plus 30 roots make it exact to rounding, and
        only those near 1 contribute. A root's conjugate doubles its real part.
        """
        is_case = self.get_case_mask()
        case_counts = is_case.sum(0)
        logits = _center_case_counts(logits, case_counts)
        positive = logits.sigmoid()
        negative = (-logits).sigmoid()
        min_variance, max_variance = map(float, (positive * negative).sum(0).aminmax())
        root_count = min(len(logits) + 1, int(10 * math.sqrt(max_variance)) + 30) | 1
        angles = 2 * np.pi / root_count * np.arange(root_count // 2 + 1)
        angles = angles[min_variance * (1 - np.cos(angles)) < _NEGLIGIBLE_EXPONENT]
        roots = torch.from_numpy(np.exp(1j * angles)).to(logits.device)[:, None, None]
        probabilities = positive * roots
        factors = probabilities + negative
        probabilities /= factors
        weights = (
            factors.prod(1) * logits.new_tensor(-np.outer(angles, self.case_counts)).mul(1j).exp()
        )
        weights[1:] *= 2
        totals = weights.real.sum(0)
        weights /= totals
        loss = (totals / root_count).log().sum()
        loss -= logsigmoid(logits.where(is_case, -logits)).sum()
        residuals = (weights[:, None] * probabilities).real.sum(0)
        curvatures = (weights[:, None] * probabilities * (1 - probabilities)).real.sum(0)
        sums = torch.einsum("jis,lis->jls", self.columns.to(roots.dtype), probabilities)
        sums -= (sums * weights).real.sum(1, keepdim=True)
        hessian = (self.columns * curvatures).flatten(1) @ self.columns.flatten(1).T
        hessian += ((sums * weights).flatten(1) @ sums.flatten(1).T).real
        residuals -= is_case.double()
        return loss, self.columns.flatten(1) @ residuals.flatten(), hessian


def _center_case_counts(logits: Tensor, case_counts: Tensor) -> Tensor:
    """Shift each stratum's logits, which preserves its loss, until it expects about that count."""
    logits = logits - logits.sort(0, True).values.gather(
        0, torch.stack((case_counts - 1, case_counts))
    ).mean(0)
    while True:
        probabilities = logits.sigmoid()
        shortfalls = case_counts - probabilities.sum(0)
        is_far = shortfalls.abs() > 0.25
        if not is_far.any():
            return logits
        steps = shortfalls / (probabilities * (1 - probabilities)).sum(0)
        logits += steps.clamp_(-1, 1).where(is_far, 0.0)


def create_blocks(
    features: NDArray[Any],
    offsets: NDArray[Any] | None,
    strata: NDArray[Any],
    is_case: NDArray[Any],
    device: torch.device,
) -> list[StratumBlock]:
    """`features` is the transpose of X. A stratum with one class has no information."""
    order = (2 * strata + ~is_case).argsort(kind="stable")
    sizes = np.bincount(strata)
    case_counts = np.bincount(strata[is_case], minlength=len(sizes))
    starts = sizes.cumsum() - sizes
    is_informative = (case_counts > 0) & (case_counts < sizes)
    keys = np.where(case_counts > 1, -sizes, sizes) * is_informative

    def create_block(members: NDArray[Any], size: int) -> StratumBlock:
        indices = order[starts[members] + np.arange(size)[:, None]]
        is_by_column = features.flags.c_contiguous
        values = features.take(indices, 1) if is_by_column else features[:, indices].copy()
        values -= values[:, :1].copy()
        columns = torch.from_numpy(values).to(device)
        block_offsets = None if offsets is None else torch.from_numpy(offsets[indices]).to(device)
        return StratumBlock(columns, block_offsets, case_counts[members])

    tasks = []
    for key in np.unique(keys[is_informative]).tolist():
        size = abs(key)
        width = max(len(features), 1 if key > 0 else min(size, _MAX_NODE_COUNT))
        members = np.flatnonzero(keys == key)
        for part in split_range(len(members), _BLOCK_ENTRIES // (size * width)):
            tasks.append(partial(create_block, members[part], size))
    return run_tasks(tasks, torch.get_num_threads() if device.type == "cpu" else 1)
