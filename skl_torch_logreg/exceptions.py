"""The package's own warnings."""

from sklearn.exceptions import ConvergenceWarning


class SeparationWarning(ConvergenceWarning):
    """Unpenalised features separate the classes, so no finite estimate exists.

    The message names the features. Remove or merge them, use a penalty, or set `firth=True`.

    Examples
    --------
    >>> import warnings
    >>> from skl_torch_logreg import LogisticRegression
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = LogisticRegression(alpha=0).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> caught[0].category.__name__
    'SeparationWarning'
    """
