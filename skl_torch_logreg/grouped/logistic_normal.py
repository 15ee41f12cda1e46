"""The mean of a probability whose logit has a normal distribution."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_marginal_log_odds(logits: NDArray[Any], std: float) -> NDArray[Any]:
    """The log-odds of the mean of `expit(logits + std * z)`, for a standard normal z.

    The trapezoid rule converges exponentially here, at a rate that the sigmoid's poles set. The
    smaller of the two probabilities is computed, relative to `exp(-abs(logits))`.
    """
    step_size = 0.7 / max(std, 1.0)
    nodes = np.arange(-8.0, 8.0 + min(std, 5.0), step_size)
    weights = np.exp(-(nodes**2) / 2)
    odds = np.exp(-abs(logits))
    ratios = sum(w / (np.exp(-std * z) + odds) for z, w in zip(nodes, weights, strict=True))
    log_probabilities = np.log(ratios / weights.sum()) - abs(logits)
    return np.sign(logits) * abs(np.log1p(-np.exp(log_probabilities)) - log_probabilities)
