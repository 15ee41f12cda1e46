"""Parametrization that covers each pair of values without the full product."""

from itertools import product

import pytest


def parametrize_pairs(**values_by_name):
    """Parametrizes three arguments, so that any two of them take every combination of values.

    The last argument must have the fewest values. It cycles over the product of the other two.
    """
    first, second, third = map(list, values_by_name.values())
    assert len(third) <= min(len(first), len(second))
    cases = [
        (first[i], second[j], third[(i + j) % len(third)])
        for i, j in product(range(len(first)), range(len(second)))
    ]
    return pytest.mark.parametrize(tuple(values_by_name), cases)
