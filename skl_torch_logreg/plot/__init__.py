"""Plots of fitted models, as scikit-learn Displays. Plotting requires matplotlib."""

from .history import HistoryDisplay
from .odds_ratio import OddsRatioDisplay
from .random_effects import RandomEffectsDisplay
from .regularization_path import RegularizationPathDisplay
from .sigmoid import SigmoidDisplay

__all__ = [
    "HistoryDisplay",
    "OddsRatioDisplay",
    "RandomEffectsDisplay",
    "RegularizationPathDisplay",
    "SigmoidDisplay",
]
