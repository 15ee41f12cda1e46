"""Recomputing the cross-fitted features that a `TargetEncoder` gave the estimator in `fit`."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import TargetEncoder

from .pipelines import iterate_steps
from .target_leakage import are_equal, preserve_numpy_random_state


def compute_training_features(transformers: list[Any], X: Any, y: Any) -> tuple[Any, bool]:
    """Return the estimator's input for the training rows, and whether it is that of `fit`.

    An encoder's `transform` would leak each row's label into its features. Its `fit_transform`
    does not, but unseeded folds cannot be drawn again, so seeded folds replace them.
    """
    is_reproducible = True
    with preserve_numpy_random_state():
        np.random.seed(0)
        for transformer in transformers:
            if any(isinstance(step, TargetEncoder) for step, _ in iterate_steps([transformer], X)):
                transformer = deepcopy(transformer)
            for step, get_input in iterate_steps([transformer], X):
                if isinstance(step, TargetEncoder):
                    is_reproducible &= _enable_cross_fitting(step, get_input(), y)
            X = transformer.transform(X)
    return X, is_reproducible


def _enable_cross_fitting(encoder: TargetEncoder, X: Any, y: Any) -> bool:
    """Replace the `transform` of `encoder`, and return whether its folds are deterministic."""
    refitted = clone(encoder)
    is_deterministic = are_equal(refitted.fit_transform(X, y), refitted.fit_transform(X, y))
    if not are_equal(refitted.transform(X), encoder.transform(X)):
        raise ValueError(
            "The model was not fitted to this data: X and y give other encodings than those of "
            "its TargetEncoder."
        )
    encoder.transform = partial(refitted.fit_transform, y=y)
    return is_deterministic
