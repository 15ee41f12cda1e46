"""Concept drift detection, by a CUSUM test on the loss of each mini-batch before its step."""

from dataclasses import dataclass

import numpy as np

# In standard deviations of one row's loss. For Gaussian losses, the false alarm rate is of the
# order of exp(-2 * _ALLOWANCE * _THRESHOLD).
_ALLOWANCE = 0.15
_THRESHOLD = 70.0
_MAX_INCREMENT = 0.4 * _THRESHOLD  # so that an alarm needs three mini-batches, not one outlier
_MIN_DEVIATION = 0.5  # the sample variance underestimates the loss of a rare class
_MIN_ROW_COUNT = 500


@dataclass(frozen=True)
class DriftDetector:
    """The loss statistics since the last alarm."""

    row_count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    statistic: float = 0.0

    def update(self, minibatches: list[tuple[int, float]]) -> "DriftDetector | None":
        """Add each mini-batch's size and mean loss. Return None if the loss has increased."""
        sizes, losses = map(np.array, zip(*minibatches, strict=True))
        statistic, chunk_size = 0.0, int(sizes.sum())
        if self.row_count >= _MIN_ROW_COUNT:
            deviation = max(self.variance**0.5, _MIN_DEVIATION)
            increments = sizes * ((losses - self.mean) / deviation - _ALLOWANCE)
            sums = np.minimum(increments, _MAX_INCREMENT).cumsum() + self.statistic
            statistics = sums - np.minimum(np.minimum.accumulate(sums), 0.0)
            if statistics.max() > _THRESHOLD:
                return None
            statistic = float(statistics[-1])
        # Weights that grow linearly discount the high losses at the start of a stream.
        rate = 2 * chunk_size / (self.row_count + 2 * chunk_size)
        mean = self.mean + rate * (float(sizes @ losses) / chunk_size - self.mean)
        variance = self.variance
        if statistic < _MAX_INCREMENT:  # a change in the mean must not inflate the variance
            variance += rate * (float(sizes @ (losses - mean) ** 2) / len(sizes) - variance)
        return DriftDetector(self.row_count + chunk_size, mean, variance, statistic)
