"""Formatting estimates with a number of digits that depends on their precision."""

import math


def format_to_precision(precision: float, *values: float) -> list[str]:
    """Format `values` with enough decimals for two digits of `precision`, and at least two."""
    decimals = max(2, 1 - math.floor(math.log10(precision))) if 0 < precision < 1 else 2
    return [_format_decimal(value, decimals) for value in values]


def _format_decimal(value: float, decimals: int) -> str:
    if abs(value) >= 1e5 or (decimals > 5 and 0 < abs(value) < 1e-3):
        return f"{value:.2e}"
    return f"{value:z.{min(decimals, 12 if abs(value) < 10 else 2)}f}"


def format_odds_ratio(ratio: float, low: float, high: float) -> list[str]:
    """Format `ratio` and its interval, with enough decimals to resolve the width and `low`."""
    return format_to_precision(min(high - low, low), ratio, low, high)
