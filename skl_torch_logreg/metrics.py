"""Ranking metrics for binary targets: Kolmogorov-Smirnov, concordance and Somers' D."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import make_scorer
from sklearn.utils.validation import check_consistent_length

from .lazy_imports import to_host
from .problem.targets import factorize, read_weights
from .type_aliases import Label

__all__ = ["Concordance", "concordance", "ks_scorer", "ks_statistic", "somers_d", "somers_d_scorer"]


class Concordance(NamedTuple):
    """Fractions of all pairs of one positive and one negative row.

    Parameters
    ----------
    concordant : float
        The fraction in which the positive row has the higher score.
    discordant : float
        The fraction in which it has the lower score.
    tied : float
        The fraction with equal scores. These three sum to one.
    somers_d : float
        The difference `concordant - discordant`.

    Examples
    --------
    >>> from skl_torch_logreg.metrics import concordance
    >>> concordance([0, 0, 1], [0.2, 0.7, 0.7]).tied
    0.5
    """

    concordant: float
    discordant: float
    tied: float
    somers_d: float


def ks_statistic(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
) -> float:
    """Compute the Kolmogorov-Smirnov distance between the two classes' scores.

    It is two-sided, as in `scipy.stats.ks_2samp`, so a reversed ranking scores as well as the right
    one.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        Labels of two classes.
    y_score : array-like of shape (n_samples,)
        Probabilities or decision scores of the positive class. Only equal ones are ties.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts a row k times.
    pos_label : label, default=None
        The positive class. By default it is the greater label, as in `classes_[1]`.

    Returns
    -------
    float
        The maximum absolute difference between the classes' empirical distribution functions, from
        0 to 1.

    Examples
    --------
    >>> from skl_torch_logreg.metrics import ks_statistic
    >>> ks_statistic([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.5
    """
    positive_pmf, negative_pmf = _compute_score_distributions(
        y_true, y_score, sample_weight, pos_label
    )
    return min(float(np.abs(np.cumsum(positive_pmf - negative_pmf)).max()), 1.0)


def concordance(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
) -> Concordance:
    """Compute the fractions of pairs whose positive row has the higher, lower or same score.

    A pair's weight is the product of its rows' weights.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        Labels of two classes.
    y_score : array-like of shape (n_samples,)
        Probabilities or decision scores of the positive class. Only equal ones are ties.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts a row k times.
    pos_label : label, default=None
        The positive class. By default it is the greater label, as in `classes_[1]`.

    Returns
    -------
    Concordance
        The three fractions, and Somers' D.

    Examples
    --------
    >>> from skl_torch_logreg.metrics import concordance
    >>> concordance([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    Concordance(concordant=0.75, discordant=0.25, tied=0.0, somers_d=0.5)
    """
    positive_pmf, negative_pmf = _compute_score_distributions(
        y_true, y_score, sample_weight, pos_label
    )
    concordant = _compute_exceedance_probability(positive_pmf, negative_pmf)
    discordant = _compute_exceedance_probability(negative_pmf, positive_pmf)
    return Concordance(
        concordant,
        discordant,
        _compute_dot_product(positive_pmf, negative_pmf),
        concordant - discordant,
    )


def somers_d(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
) -> float:
    """Compute Somers' D, which is the Gini coefficient of credit scoring.

    Parameters
    ----------
    y_true : array-like of shape (n_samples,)
        Labels of two classes.
    y_score : array-like of shape (n_samples,)
        Probabilities or decision scores of the positive class. Only equal ones are ties.
    sample_weight : array-like of shape (n_samples,), default=None
        A weight of k counts a row k times.
    pos_label : label, default=None
        The positive class. By default it is the greater label, as in `classes_[1]`.

    Returns
    -------
    float
        The fraction of concordant pairs minus that of discordant ones, from -1 to 1. It equals
        `2 * AUC - 1`.

    Examples
    --------
    >>> from skl_torch_logreg.metrics import somers_d
    >>> somers_d([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.5
    """
    return concordance(y_true, y_score, sample_weight=sample_weight, pos_label=pos_label).somers_d


# Prefer `decision_function`, since probabilities that round to 0 or 1 would count as ties.
_RESPONSE_METHODS = ("decision_function", "predict_proba")
ks_scorer = make_scorer(ks_statistic, response_method=_RESPONSE_METHODS)
somers_d_scorer = make_scorer(somers_d, response_method=_RESPONSE_METHODS)


def _compute_exceedance_probability(upper_pmf: NDArray[Any], lower_pmf: NDArray[Any]) -> float:
    """Return P(a > b) for scores a and b whose distributions are `upper_pmf` and `lower_pmf`."""
    probability = _compute_dot_product(upper_pmf[1:], np.cumsum(lower_pmf[:-1]))
    return min(probability, 1.0)  # the rounded sum may exceed 1


def _compute_dot_product(left: NDArray[Any], right: NDArray[Any]) -> float:
    """Avoid `@`, whose BLAS threads busy-wait afterwards and compete with the next fit for CPU."""
    return float(np.einsum("i,i", left, right))


def _compute_score_distributions(
    y_true: Any, y_score: Any, sample_weight: Any, pos_label: Any
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the positive and the negative class's proportions at each unique score, ascending."""
    scores = _read_scores(y_score)
    check_consistent_length(y_true, scores)
    classes, class_indices = factorize(y_true, len(scores))
    positive_index = _find_positive_index(classes.tolist(), pos_label)
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    sample_weight = read_weights(sample_weight, len(scores))
    bin_indices = ranks + len(unique_scores) * class_indices.astype(np.intp)
    bin_count = 2 * len(unique_scores)
    histogram = np.bincount(bin_indices, sample_weight, minlength=bin_count).reshape(2, -1)
    class_totals = histogram.sum(axis=1)
    if not class_totals.all():
        raise ValueError(
            f"sample_weight is all zero in class {classes[class_totals == 0].tolist()}."
        )
    proportions = histogram / class_totals[:, None]
    return proportions[positive_index], proportions[1 - positive_index]


def _read_scores(y_score: Any) -> NDArray[Any]:
    scores = np.asarray(to_host(y_score), dtype=np.float64)
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if scores.ndim != 1 or not len(scores):
        raise ValueError(
            "y_score must contain one score per row of a binary target, such as "
            f"predict_proba(X)[:, 1]. Got shape {scores.shape}."
        )
    if np.isnan(scores).any():  # infinite values are valid, since they can be ranked
        raise ValueError("y_score contains NaN.")
    return scores


def _find_positive_index(classes: list[Any], pos_label: Any) -> int:
    if len(classes) != 2:
        raise ValueError(f"y_true must have two classes. Got {len(classes)}: {classes[:10]}.")
    if pos_label is None:
        return 1
    if pos_label not in classes:
        raise ValueError(f"pos_label={pos_label!r} is not one of the classes, {classes}.")
    return classes.index(pos_label)
