"""Testing whether a transformer learns from y, by refitting copies of it on other targets."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from ...lazy_imports import to_host

# A step that selects one of two columns repeats its choice under each permutation with probability
# 1/2, so one permutation is not enough.
_PERMUTATION_COUNT = 20
_RELATIVE_TOLERANCE = 1e-9


def learns_from_target(step: Any, X: Any, y: Any) -> bool:
    """Whether the output of `step` depends on the `y` that it is fitted to.

    A step that never reads y costs one refit. Raises ValueError if the test is inconclusive.
    """
    if _ignores_target(step, X):
        return False
    try:
        expected = _refit_and_transform(step, X, y)
    except Exception as error:
        _raise_inconclusive_error(step, f"refitting a copy raised {error!r}")
    if not are_equal(_refit_and_transform(step, X, y), expected):
        _raise_inconclusive_error(step, "it reads y, and two fits to the same data differ")
    rng = np.random.default_rng(0)
    for _ in range(_PERMUTATION_COUNT):
        permuted = _permute_rows(y, rng)
        try:
            actual = _refit_and_transform(step, X, permuted)
        except Exception:  # only y differs from the refit that succeeded
            return True
        if not are_equal(actual, expected):
            return True
    return False


def _ignores_target(step: Any, X: Any) -> bool:
    """Refit with a mock y that records every access, even if the step catches the exception."""
    accesses: list[None] = []

    def record_access(*_: Any) -> NoReturn:
        accesses.append(None)
        raise TypeError("summarize passed a mock y, to test whether this step reads y.")

    methods = ("getattribute", "getitem", "len", "iter", "bool", "eq", "ne")
    mock_type = type("MockTarget", (), {f"__{name}__": record_access for name in methods})
    with suppress(Exception):
        _refit_and_transform(step, X, mock_type())
        return not accesses
    return False


def _refit_and_transform(step: Any, X: Any, y: Any) -> Any:
    """Fit a seeded copy of `step` as a Pipeline would, and return its transform of `X`."""
    try:
        step_copy = clone(step)
    except (TypeError, RuntimeError, AttributeError):  # it does not follow the get_params protocol
        step_copy = deepcopy(step)
    else:
        params = step_copy.get_params()
        if seed_names := [
            name for name in params if name.endswith("random_state") and params[name] is None
        ]:
            step_copy.set_params(**dict.fromkeys(seed_names, 0))
    with preserve_numpy_random_state():
        fit_step = step_copy.fit_transform if hasattr(step_copy, "fit_transform") else step_copy.fit
        fit_step(deepcopy(X), y)
        return step_copy.transform(deepcopy(X))


@contextmanager
def preserve_numpy_random_state() -> Iterator[None]:
    state = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(state)


def _permute_rows(y: Any, rng: np.random.Generator) -> Any:
    permutation = rng.permutation(len(y))
    if hasattr(y, "iloc"):  # with a permuted index, pandas would align y back to X
        return y.iloc[permutation].set_axis(y.index)
    return y[permutation] if hasattr(y, "shape") else _safe_indexing(y, permutation)


def are_equal(actual: Any, expected: Any) -> bool:
    """Compare two outputs of `transform`, which may be sparse or hold text."""
    if np.shape(actual) != np.shape(expected):
        return False
    if sparse.issparse(actual) or sparse.issparse(expected):
        difference = sparse.csr_array(actual, dtype=float) - sparse.csr_array(expected, dtype=float)
        magnitude = abs(sparse.csr_array(expected, dtype=float)).max()
        return bool(abs(difference).max() <= _RELATIVE_TOLERANCE * magnitude)
    actual, expected = (np.asarray(to_host(output)) for output in (actual, expected))
    try:
        actual = actual.astype(float)
        expected = expected.astype(float)
    except (TypeError, ValueError):
        return np.array_equal(actual.astype(str), expected.astype(str))
    magnitude = np.nan_to_num(abs(expected), posinf=0).max(0)
    return np.allclose(actual, expected, 0, _RELATIVE_TOLERANCE * magnitude, equal_nan=True)


def _raise_inconclusive_error(step: Any, reason: str) -> NoReturn:
    raise ValueError(
        f"summarize cannot test whether the step {type(step).__name__} learns from y, because "
        f"{reason}. If it does not, wrap the fitted step in FrozenEstimator. If it does, refit "
        "without it, or fit it on other rows before freezing it."
    )
