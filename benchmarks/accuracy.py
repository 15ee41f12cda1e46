"""Comparing at equal accuracy: a baseline gets the loosest tolerance that reaches the optimum."""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from harness import duration, seconds, speed_up, timed

from skl_torch_logreg import TorchLogisticClassifier

_BLOCK_ROWS = 20_000
_TIMING_NOISE = 0.05  # seconds


class Optimum:
    """The lowest objective that any model has reached, computed apart from every library."""

    def __init__(self, X, y, C=1.0, l1_ratio=0.0):
        self.X, self.C, self.l1_ratio = X, C, l1_ratio
        self.device = X.device if torch.is_tensor(X) else "cpu"
        self.labels = torch.tensor(np.unique(y.tolist(), return_inverse=True)[1]).to(self.device)
        self.allowed = 1e-5 if X.dtype in (np.float32, torch.float32) else 1e-6
        exact = TorchLogisticClassifier(C=C, l1_ratio=l1_ratio, tol=1e-6, max_iter=1000)
        self.lowest = self.objective(exact.fit(X, y))

    def objective(self, model):
        coef, intercept = (
            torch.as_tensor(part, dtype=torch.float64, device=self.device)
            for part in (model.coef_, model.intercept_)
        )
        coef, loss = torch.atleast_2d(coef), 0.0
        for start in range(0, len(self.labels), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            scores = _product(self.X[rows], coef) + intercept
            if len(coef) == 1:
                scores = torch.nn.functional.pad(scores, (1, 0))
            loss += torch.nn.functional.cross_entropy(scores, self.labels[rows], reduction="sum")
        penalty = self.l1_ratio * coef.abs().sum() + (1 - self.l1_ratio) / 2 * coef.square().sum()
        return float(self.C * loss + penalty)

    def gap(self, model):
        value = self.objective(model)
        self.lowest = min(self.lowest, value)
        return value / self.lowest - 1

    def is_reached_by(self, model):
        return self.gap(model) <= self.allowed

    def describe_gap(self, model):
        gap = self.gap(model)
        return f"{gap:.0e}" + ("" if gap <= self.allowed else " (missed)")


def _product(X, coef):
    return X.double() @ coef.T if torch.is_tensor(X) else torch.from_numpy(X @ coef.numpy().T)


@dataclass
class Finish:
    """A baseline's time. If it gave up, the time of its last fit, which was still not accurate."""

    name: str
    seconds: float
    tol: float
    is_accurate: bool

    def __str__(self):
        time = duration(self.seconds) if self.is_accurate else f"over {duration(self.seconds)}"
        return f"{time} ({self.name}, tol {self.tol:.0e})"

    def against(self, ours):
        return ("" if self.is_accurate else "over ") + speed_up(ours, self.seconds)


def fastest(baselines, is_accurate, limit, best=None):
    """The best of `baselines`, a dict of functions that fit at a tolerance, and of `best`."""
    for name, fit in baselines.items():
        timeout = min(limit, best.seconds + _TIMING_NOISE) if best and best.is_accurate else limit
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # baselines warn at the tolerances that they cannot meet
            finish = _at_loosest_tolerance(name, fit, is_accurate, timeout)
        best = min(filter(None, (best, finish)), key=lambda f: (not f.is_accurate, f.seconds))
    return best


def _at_loosest_tolerance(name, fit, is_accurate, timeout):
    fit(1.0)  # imports and compilation are not counted
    for tol in 10.0 ** -np.arange(1, 13):
        elapsed, model = timed(partial(fit, tol))
        if is_accurate(model):
            loosest = 3 * tol if is_accurate(fit(3 * tol)) else tol
            return Finish(name, seconds(partial(fit, loosest)), loosest, True)
        if elapsed > timeout:
            break
    return Finish(name, elapsed, tol, False)
