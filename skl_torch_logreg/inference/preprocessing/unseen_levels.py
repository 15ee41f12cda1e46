"""Finding the rows whose level a Pipeline did not see in `fit`, and encodes as another level."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from ...formula.transformer import Formula
from .pipelines import iterate_steps


def find_unseen_levels(transformers: list[Any], X: Any, row_count: int) -> NDArray[Any]:
    """Return a mask of the rows of X, which has `row_count` rows, that have such a level."""
    is_unseen = np.zeros(row_count, bool)
    for step, get_input in iterate_steps(transformers, X):
        if isinstance(step, FrozenEstimator):
            is_unseen |= find_unseen_levels([step.estimator], get_input(), row_count)
        elif isinstance(step, Formula):
            is_unseen |= step._design.find_unseen_levels(step._create_table(get_input()))
        elif _accepts_unseen_levels(step):
            columns = np.asarray(get_input(), dtype=object).T
            for column, levels in zip(columns, step.categories_, strict=True):
                is_unseen |= ~pd.Index(column, dtype=object).isin(levels.tolist())
    return is_unseen


def _accepts_unseen_levels(step: Any) -> bool:
    """An encoder with explicit `categories` may have pooled the other levels in `fit` too."""
    is_encoder = isinstance(step, OneHotEncoder | OrdinalEncoder)
    return is_encoder and step.handle_unknown != "error" and isinstance(step.categories, str)
