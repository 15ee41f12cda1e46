"""The package's own warnings."""

from sklearn.exceptions import ConvergenceWarning


class SeparationWarning(ConvergenceWarning):
    """Unpenalised features separate the classes, so no finite estimate exists."""
