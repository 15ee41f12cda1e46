"""From logits to decision scores, probabilities and class indices, for arrays and for tensors."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

from ..lazy_imports import is_tensor

type Values = Any  # an array or a tensor

_ARRAY_MATH = SimpleNamespace(
    sigmoid=special.expit,
    log_sigmoid=special.log_expit,
    softmax=lambda scores: special.softmax(scores, 1),
    log_softmax=lambda scores: special.log_softmax(scores, 1),
    find_largest=lambda scores: scores.argmax(1),
    find_positive=lambda scores: (scores > 0).astype(np.int64),
    concatenate=np.concatenate,
    full_like=np.full_like,
    expm1=np.expm1,
    log=np.errstate(divide="ignore", invalid="ignore")(lambda values: np.log(values)),
)


def _get_namespace(values: Values) -> Any:
    if not is_tensor(values):
        return _ARRAY_MATH
    from . import tensor_math

    return tensor_math


class LogisticLink:
    """Scores have shape (n,) for two classes, and otherwise (n, n_classes)."""

    @staticmethod
    def compute_decision(logits: Values) -> Values:
        return logits[..., 0] if logits.shape[-1] == 1 else logits

    @staticmethod
    def compute_probabilities(decision: Values) -> Values:
        xp = _get_namespace(decision)
        return xp.sigmoid(_stack_signs(decision)) if decision.ndim == 1 else xp.softmax(decision)

    @staticmethod
    def compute_log_probabilities(decision: Values) -> Values:
        xp = _get_namespace(decision)
        if decision.ndim == 1:
            return xp.log_sigmoid(_stack_signs(decision))
        return xp.log_softmax(decision)

    @staticmethod
    def predict_indices(decision: Values) -> Values:
        xp = _get_namespace(decision)
        return xp.find_positive(decision) if decision.ndim == 1 else xp.find_largest(decision)


class OneVsRestLink(LogisticLink):
    """Each score is the log-odds of one class against the rest. The probabilities are rescaled."""

    @staticmethod
    def compute_probabilities(decision: Values) -> Values:
        xp = _get_namespace(decision)
        return xp.softmax(xp.log_sigmoid(decision))

    @staticmethod
    def compute_log_probabilities(decision: Values) -> Values:
        xp = _get_namespace(decision)
        return xp.log_softmax(xp.log_sigmoid(decision))


class MultilabelLink(LogisticLink):
    """Each score is the log-odds of one label. They have shape (n, n_labels), even for one."""

    @staticmethod
    def compute_decision(logits: Values) -> Values:
        return logits

    @staticmethod
    def compute_probabilities(decision: Values) -> Values:
        return _get_namespace(decision).sigmoid(decision)

    @staticmethod
    def compute_log_probabilities(decision: Values) -> Values:
        return _get_namespace(decision).log_sigmoid(decision)

    @staticmethod
    def predict_indices(decision: Values) -> Values:
        return _get_namespace(decision).find_positive(decision)


def compute_ordinal_decision(logits: Values, ranks: Values) -> Values:
    """From the logits of P(y > level) to log-probabilities, or for two levels to log-odds.

    `ranks` holds each sorted label's index in the order of the levels.
    """
    xp = _get_namespace(logits)
    infinity = xp.full_like(logits[..., :1], np.inf)
    lower, upper = xp.concatenate((infinity, logits), -1), xp.concatenate((logits, -infinity), -1)
    # sigmoid(a) - sigmoid(b), as a product that does not cancel in the tails
    by_level = xp.log_sigmoid(lower) + xp.log_sigmoid(-upper) + xp.log(-xp.expm1(upper - lower))
    by_class = by_level[..., ranks]
    return by_class[..., 1] - by_class[..., 0] if by_class.shape[-1] == 2 else by_class


def _stack_signs(log_odds: Values) -> Values:
    column = log_odds[:, None]
    return _get_namespace(column).concatenate((-column, column), 1)
