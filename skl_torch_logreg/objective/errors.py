"""Errors in the values of X. The estimators translate them into messages."""


class OutOfRangeError(ArithmeticError):
    """A sum over X is not finite, or has underflowed."""


class OutlierError(ArithmeticError):
    """Outlier rows are so large that column differences in the other rows are lost to rounding."""
