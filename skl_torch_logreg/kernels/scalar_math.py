"""The array namespace of `objective.formulas`, for the scalars of a compiled loop.

libm's functions are opaque calls. These are branch-free polynomials, so loops over them vectorise.
Their relative error is at most about 1e-15 times the magnitude of the argument.
"""

import math

import numpy as np

from ..objective import formulas
from ..objective.formulas import MIN_EXPONENT
from .decorators import inlined, interpret_as

inf = math.inf
copysign = math.copysign

_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))

for _formula in vars(formulas).values():
    if getattr(_formula, "__module__", None) == formulas.__name__ and callable(_formula):
        inlined(_formula)


@inlined
def where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


@inlined
def clip(value: float, lower: float, upper: float) -> float:
    value = lower if value < lower else value
    return upper if value > upper else value


@inlined
def _compute_power_of_two(exponent: np.int32) -> float:
    return np.int64((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)


@inlined
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for index in range(len(coefficients)):
        total = total * x + coefficients[index]
    return total


@inlined
@interpret_as(lambda x: np.exp(np.maximum(x, MIN_EXPONENT)))
def exp(x: float) -> float:
    """For x <= 0. An x below `MIN_EXPONENT` counts as that."""
    x = MIN_EXPONENT if x < MIN_EXPONENT else x  # unlike max, this propagates NaN
    exponent = np.int32(x * (1 / math.log(2)) - 0.5)
    remainder = x - exponent * math.log(2)
    return _evaluate_polynomial(_EXP_SERIES, remainder) * _compute_power_of_two(exponent)


@inlined
@interpret_as(lambda x: np.log1p(x))
def log1p(x: float) -> float:
    """For x >= 0, as k * log(2) + 2 * atanh((m - 1) / (m + 1)), where 1 + x = m * 2**k."""
    bits = np.float64((1.0 + x) * math.sqrt(2)).view(np.int64)
    exponent = np.int32((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS)
    power = _compute_power_of_two(exponent)
    ratio = where(exponent == 0, x, x + 1.0 - power) / (x + 1.0 + power)
    return exponent * math.log(2) + ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@inlined
def softplus(x: float) -> float:
    return where(x < 0.0, 0.0, x) + log1p(exp(-abs(x)))


@inlined
def sigmoid(x: float) -> float:
    odds = exp(-abs(x))
    return where(x < 0.0, odds, 1.0) / (1.0 + odds)
