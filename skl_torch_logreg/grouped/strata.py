"""The conditional loss of strata that have equally many rows, and equally many cases."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

_BLOCK_ENTRIES = 2**18  # so that a block's temporaries stay in cache
_MAX_NODE_COUNT = 40  # of `_integrate`, for a stratum of any size
_NEGLIGIBLE_EXPONENT = 45.0


@dataclass
class StratumBlock:
    """Each stratum's cases come first. Its first row is subtracted from all of its rows."""

    columns: Tensor  # (feature_count, rows in a stratum, stratum_count)
    offsets: Tensor | None  # (rows in a stratum, stratum_count)
    case_count: int

    def multiply(self, params: Tensor) -> Tensor:
        return (params @ self.columns.flatten(1)).view(self.columns.shape[1:])

    def evaluate(self, params: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The negative log-likelihood, its gradient and its Hessian."""
        logits = self.multiply(params)
        if self.offsets is not None:
            logits += self.offsets
        if self.case_count > 1:
            return self._integrate(logits)
        log_probabilities = logits.log_softmax(0)
        weighted = self.columns * log_probabilities.exp()
        means = weighted.sum(1)
        hessian = weighted.flatten(1) @ self.columns.flatten(1).T
        return -log_probabilities[0].sum(), means.sum(1), hessian.addmm_(means, means.T, alpha=-1)

    def _integrate(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The denominator is the probability of `case_count` cases among independent rows.

        That is a mean of their characteristic function over roots of unity. By Bernstein's
        inequality, 10 standard deviations of the count plus 30 roots make it exact to rounding, and
        only those near 1 contribute. A root's conjugate doubles its real part.
        """
        case_count = self.case_count
        logits = _center_case_count(logits, case_count)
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
        weights = factors.prod(1) * roots[:, 0] ** -case_count
        weights[1:] *= 2
        totals = weights.real.sum(0)
        weights /= totals
        loss = (totals / root_count).log().sum()
        loss -= logsigmoid(logits[:case_count]).sum() + logsigmoid(-logits[case_count:]).sum()
        residuals = (weights[:, None] * probabilities).real.sum(0)
        curvatures = (weights[:, None] * probabilities * (1 - probabilities)).real.sum(0)
        sums = torch.einsum("jis,lis->jls", self.columns.to(roots.dtype), probabilities)
        sums -= (sums * weights).real.sum(1, keepdim=True)
        hessian = (self.columns * curvatures).flatten(1) @ self.columns.flatten(1).T
        hessian += ((sums * weights).flatten(1) @ sums.flatten(1).T).real
        residuals[:case_count] -= 1
        return loss, self.columns.flatten(1) @ residuals.flatten(), hessian


def _center_case_count(logits: Tensor, case_count: int) -> Tensor:
    """Shift each stratum's logits, which preserves its loss, until it expects about that count."""
    logits = logits - logits.topk(case_count + 1, 0).values[-2:].mean(0)
    while True:
        probabilities = logits.sigmoid()
        shortfalls = case_count - probabilities.sum(0)
        is_far = shortfalls.abs() > 0.25
        if not is_far.any():
            return logits
        steps = shortfalls / (probabilities * (1 - probabilities)).sum(0)
        logits += steps.clamp_(-1, 1).where(is_far, 0.0)


def create_blocks(
    columns: Tensor, offsets: Tensor | None, strata: NDArray[Any], is_case: NDArray[Any]
) -> Iterator[StratumBlock]:
    """`columns` is the transpose of X. A stratum without a case or a control has no information."""
    order = (2 * strata.astype(np.int64) + ~is_case).argsort(kind="stable")
    sizes = np.bincount(strata)
    case_counts = np.bincount(strata[is_case], minlength=len(sizes))
    starts = sizes.cumsum() - sizes
    keys = sizes * len(strata) + case_counts
    for key in np.unique(keys[(case_counts > 0) & (case_counts < sizes)]).tolist():
        size, case_count = divmod(key, len(strata))
        width = max(len(columns), 1 if case_count == 1 else 2 * min(size, _MAX_NODE_COUNT))
        selected_starts = starts[keys == key]
        block_size = max(_BLOCK_ENTRIES // (size * width), 1)
        for first in range(0, len(selected_starts), block_size):
            positions = selected_starts[first : first + block_size] + np.arange(size)[:, None]
            indices = torch.from_numpy(order[positions]).to(columns.device)
            block = columns.gather(1, indices.view(1, -1).expand(len(columns), -1))
            block = block.view(len(columns), *indices.shape)
            block -= block[:, :1].clone()
            yield StratumBlock(block, None if offsets is None else offsets[indices], case_count)
