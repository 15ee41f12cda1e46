"""Intervals, marginal effects and odds ratios for raw rows. These modules import pandas."""
