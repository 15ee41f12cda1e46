"""Reading `feature_groups`, and checking that the other parameters suit it."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing

from ..lazy_imports import to_host
from .columns import Columns
from .spec import ModelSpecification

_TERMS = "terms"


def read_feature_groups(argument: Any, columns: Columns) -> NDArray[Any] | None:
    """Each feature's group, numbered from zero. A feature without a label is a group of its own."""
    if argument is None:
        return None
    if (
        isinstance(argument, np.ndarray)
        and argument.dtype.kind in "iuU"
        and argument.shape == (columns.count,)
    ):
        return np.unique(argument, return_inverse=True)[1]
    indices_by_label: dict[Hashable, int] = {}
    labels = _read_labels(argument, columns)
    keys = (object() if label is None else label for label in labels)
    return np.array([indices_by_label.setdefault(key, len(indices_by_label)) for key in keys])


def _read_labels(argument: Any, columns: Columns) -> list[Any]:
    if isinstance(argument, str):
        if argument != _TERMS:
            raise ValueError(
                f"The only string that feature_groups accepts is {_TERMS!r}. Got {argument!r}."
            )
        return columns.get_terms(f"feature_groups={_TERMS!r}")
    argument = columns.expand_names(argument, "feature_groups")
    labels = np.asarray(to_host(argument), dtype=object)
    if labels.shape != (columns.count,):
        raise ValueError(
            f"feature_groups needs one label for each of the {columns.count} features, but has "
            f"shape {labels.shape}."
        )
    for index, label in enumerate(labels):
        if not _is_label(label):
            raise ValueError(
                f"feature_groups has {label!r} for column {columns.keys[index]!r}, which is not a "
                "label. Use a number or a string, or None for a column that is in no group."
            )
    return list(labels)


def validate_terms(argument: Any, X: Any, columns: Columns) -> None:
    """Raise if "terms" would miss the groups of a data frame that no `Formula` has named."""
    if not (isinstance(argument, str) and argument == _TERMS) or (names := columns.names) is None:
        return
    if columns.formula_names is not None:
        return
    hint = (
        "Pass a function from a column's name to its group, such as "
        "`lambda name: name.rpartition('_')[0] or name`, or encode the columns with Formula."
    )
    has_no_level = names == columns.get_terms(_TERMS)
    if has_no_level.all():
        raise ValueError(
            f"feature_groups={_TERMS!r} would group no columns, since it needs names such as "
            f"'race[Black]', but those of X start with {columns.keys[:5]}. {hint}"
        )
    for index, pair in enumerate(pairwise(names)):
        has_same_prefix = pair[0].partition("_")[:2] == pair[1].partition("_")[:2]
        is_candidate = has_same_prefix and has_no_level[index : index + 2].any()
        if is_candidate and _are_exclusive_indicators(X, [index, index + 1]):
            raise ValueError(
                f"feature_groups={_TERMS!r} would not group the one-hot columns {pair}. {hint}"
            )


def _are_exclusive_indicators(X: Any, indices: list[int]) -> bool:
    """Whether each column has two values, and no row has the higher value in all of them."""
    values = np.asarray(_safe_indexing(X, indices, axis=1), float)
    is_high = values == values.max(0)
    return bool((is_high != (values == values.min(0))).all() and not is_high.all(1).any())


def _is_label(value: Any) -> bool:
    """NaN and `pandas.NA` are not equal to themselves, so they identify no group."""
    is_equal: object = isinstance(value, Hashable) and value == value
    return is_equal is True or is_equal is np.True_


def validate_group_options(
    spec: ModelSpecification, columns: Columns, is_multinomial: bool
) -> None:
    if spec.feature_groups is not None:
        _validate_penalty_factors(spec.feature_groups, spec.penalty_factor, columns)
        _validate_bounds(spec, spec.feature_groups, columns, is_multinomial)


def _validate_penalty_factors(
    groups: NDArray[Any], factors: NDArray[Any] | None, columns: Columns
) -> None:
    first_columns = np.unique(groups, return_index=True)[1][groups]
    if factors is not None and (is_unequal := factors != factors[first_columns]).any():
        index = is_unequal.argmax()
        pairs = [f"{factors[i]:g} for {columns.keys[i]!r}" for i in (first_columns[index], index)]
        raise ValueError(
            "penalty_factor must be equal within each group of feature_groups, but is "
            f"{' and '.join(pairs)}."
        )


def _validate_bounds(
    spec: ModelSpecification, groups: NDArray[Any], columns: Columns, is_multinomial: bool
) -> None:
    """A norm's proximal operator has a closed form only on a cone around the penalty's centre."""
    if spec.bounds is None:
        return
    is_grouped = (np.bincount(groups)[groups] > 1) | is_multinomial
    if spec.penalty_factor is not None:
        is_grouped &= spec.penalty_factor > 0
    bounds = np.stack(spec.bounds)[:, None]
    center = 0.0 if spec.prior_coef is None else spec.prior_coef
    if (is_invalid := is_grouped & (np.isfinite(bounds) & (bounds != center)).any((0, 1))).any():
        index = is_invalid.argmax()
        allowed = "0" if spec.prior_coef is None else "its prior_coef"
        raise ValueError(
            f"Column {columns.keys[index]!r} has bounds ({spec.bounds[0][index]:g}, "
            f"{spec.bounds[1][index]:g}), but with feature_groups each bound of a coefficient in "
            f"a group must be None or {allowed}. To use other bounds, give the column a group of "
            "its own and a penalty_factor of 0."
        )
