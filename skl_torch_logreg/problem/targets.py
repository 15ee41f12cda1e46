"""Validation and encoding of y and the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse
from scipy.special import gammaln
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_array, column_or_1d

from ..lazy_imports import to_host
from .frames import get_categorical_type

MAX_SPARSE_CLASSES = 10_000  # with more, and under two rows each, y is rejected as an ID column
_MAX_LINEAR_SCAN_CLASSES = 4
_SUM_TOLERANCE = 2e-3  # for rows of proportions, which may be rounded or float16
# A softmax rounds its denominator and its quotients, each by up to half the machine epsilon.
_BFLOAT16_EPSILON = 2.0**-7


def factorize(y: Any, row_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sorted classes, and each row's index into them."""
    _require_y(y)
    if hasattr(y, "factorize") and y.dtype.kind == "O":  # pandas hashes strings quickly
        codes, uniques = y.factorize(use_na_sentinel=False)
        classes, ranks = _encode_labels(_to_column(uniques))
        labels = ranks[codes]
    else:
        classes, labels = _encode_labels(_to_column(to_host(y)))
    _require_length(len(labels), row_count)
    return classes, labels


def find_class_indices(observed_classes: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    class_indices = {label: index for index, label in enumerate(classes.tolist())}
    if unknown := [label for label in observed_classes.tolist() if label not in class_indices]:
        raise ValueError(f"y has labels that are not in classes: {unknown}.")
    return np.array([class_indices[label] for label in observed_classes.tolist()])


def read_proportions(y: Any, row_count: int) -> NDArray[Any]:
    """Return shape (n_rows, n_classes). A 1-D `y` is the proportion of class 1 of two."""
    proportions = _read_numeric_matrix(y, row_count, np.float64)
    proportions = proportions.toarray() if issparse(proportions) else proportions
    if not 0 <= proportions.min() <= proportions.max() <= 1:
        if np.array_equal(codes := np.unique(proportions), codes.round()) and codes[0] >= 0:
            raise ValueError(
                f"Proportions must lie in [0, 1], but y holds integers up to {codes[-1]:.0f}. For "
                "counts, pass successes / trials as y and the trials as sample_weight. If you "
                "called cross_val_predict, it has label-encoded y: loop over the splits instead, "
                "and call fit and predict_proba on each."
            )
        row = np.flatnonzero(((proportions < 0) | (proportions > 1)).any(1))[0]
        raise ValueError(
            f"Proportions must lie in [0, 1], but row {row} of y is {proportions[row].tolist()}. "
            "For counts, pass successes / trials as y and the trials as sample_weight."
        )
    if proportions.shape[1] == 1:
        return np.hstack((1 - proportions, proportions))
    totals = proportions.sum(1, keepdims=True)
    inexact_rows = np.flatnonzero(abs(totals - 1) > _SUM_TOLERANCE)
    tolerances = np.where(
        _is_bfloat16(proportions[inexact_rows]).all(1), _BFLOAT16_EPSILON, _SUM_TOLERANCE
    )
    if len(invalid_rows := inexact_rows[abs(totals[inexact_rows, 0] - 1) > tolerances]):
        raise ValueError(
            f"Each row of proportions must sum to one, but row {invalid_rows[0]} of y sums to "
            f"{totals[invalid_rows[0], 0]:g}. For labels that do not exclude each other, use "
            "target_type='multilabel'."
        )
    normalized: NDArray[Any] = proportions / totals
    return normalized


def _is_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    """Whether each value has at most 8 significant bits, which widening its dtype preserves."""
    is_representable: NDArray[Any] = np.frexp(values)[0] % (_BFLOAT16_EPSILON / 2) == 0
    return is_representable


def compute_log_multinomial_coefficient(
    trials: NDArray[Any], proportions: NDArray[Any], rtol: float = 0.0
) -> float | None:
    """The sum over the rows, or None unless each `trials * proportions` is about an integer."""
    counts = trials[:, None] * proportions
    if not np.allclose(counts, counts.round(), rtol=rtol, atol=1e-3):
        return None
    return float(gammaln(trials + 1).sum() - gammaln(counts.round() + 1).sum())


def read_indicators(y: Any, row_count: int) -> csr_array:
    """The transpose of y, a matrix of zeros and ones with a column for each label."""
    if np.ndim(to_host(y)) == 1:
        raise ValueError(
            "target_type='multilabel' needs y as a matrix of zeros and ones, with a column for "
            "each label, but y has one axis. MultiLabelBinarizer makes one from lists of labels."
        )
    matrix = _read_numeric_matrix(y, row_count, "numeric")
    indicators = csr_array(matrix.T if issparse(matrix) else np.ascontiguousarray(matrix.T))
    if not indicators.has_canonical_format:
        indicators = indicators.copy()
        indicators.sum_duplicates()
    values = indicators.data
    if (is_invalid := (values != 0) & (values != 1)).any():
        raise ValueError(
            f"target_type='multilabel' needs y to hold only 0 and 1, but it holds "
            f"{values[is_invalid][0]}. For proportions, use target_type='proportions'."
        )
    return indicators.astype(np.uint8)


def _read_numeric_matrix(y: Any, row_count: int, dtype: Any) -> Any:
    """y as a dense or sparse matrix of finite numbers."""
    _require_y(y)
    array = check_array(to_host(y), True, dtype=dtype, ensure_2d=False, input_name="y")
    _require_length(array.shape[0], row_count)
    return array.reshape(row_count, -1)


def _require_y(y: Any) -> None:
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")


def _require_length(length: int, row_count: int) -> None:
    if length != row_count:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {row_count} rows "
            f"and y has {length}."
        )


def compute_off_label_mass(
    proportions: NDArray[Any], labels: NDArray[Any], is_binary: bool
) -> NDArray[Any]:
    """Return `proportions` minus the one-hot `labels`. See `Loss.off_label_mass`."""
    off_label_mass, label_entries = proportions.copy(), (np.arange(len(labels)), labels)
    off_label_mass[label_entries] = 0.0
    # `proportion - 1` would lose small proportions to cancellation.
    off_label_mass[label_entries] = -off_label_mass.sum(1)
    return off_label_mass[:, 1:] if is_binary else off_label_mass


def check_classes(classes: NDArray[Any], row_count: int, is_ordinal: bool) -> None:
    # Levels may be fractions or intervals. Mostly unique numbers are a regression target.
    is_level = classes.dtype.kind == "f" or not isinstance(classes[0], Number)
    has_levels = is_ordinal and is_level and len(classes) <= max(20, row_count // 2)
    if classes.dtype.kind not in "biuU" and not has_levels:
        # Tiling avoids scikit-learn's warning that every label is unique.
        with _add_target_type_hint():
            check_classification_targets(np.tile(classes, 3))
    if len(classes) > MAX_SPARSE_CLASSES and row_count < 2 * len(classes):
        raise ValueError(
            f"y has {len(classes):,} classes in {row_count:,} rows, under two rows each. It looks "
            "like an ID column, not a target."
        )


def _to_column(y: Any) -> NDArray[Any]:
    if type(y) is np.ndarray and y.ndim == 1:
        return y
    with _add_target_type_hint():
        column: NDArray[Any] = column_or_1d(y.toarray() if issparse(y) else y, warn=True)
    return column


@contextmanager
def _add_target_type_hint() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"{error} If y holds values from 0 to 1, use a TorchLogisticClassifier with "
            "target_type='proportions'. If it has a column of 0 and 1 for each label, use "
            "target_type='multilabel'."
        ) from None


def _encode_labels(y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """np.unique with its inverse, without sorting all rows, which can be slower than the fit."""
    if y.dtype.kind == "O":
        return _encode_object_labels(y)
    classes = np.unique(y[:: len(y) // 500 | 1])
    if len(classes) <= _MAX_LINEAR_SCAN_CLASSES:
        labels, n_matched = np.zeros(len(y), np.uint8), 0
        for index, label in enumerate(classes):
            is_label = y == label
            labels += is_label * np.uint8(index)
            n_matched += int(np.count_nonzero(is_label))
        if n_matched == len(y):
            assert_finite_labels(classes)
            return classes, labels
    classes = np.unique(y)
    assert_finite_labels(classes)
    return classes, np.searchsorted(classes, y)


def _encode_object_labels(y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    values = y.tolist()
    try:
        ranks = {label: rank for rank, label in enumerate(sorted(set(values)))}
    except TypeError as error:
        type_names = ", ".join(sorted({type(label).__name__ for label in values}))
        raise ValueError(
            f"y has missing values (NaN) or labels of mixed types: {type_names}."
        ) from error
    classes = np.array(list(ranks), dtype=object)
    assert_finite_labels(classes)
    return classes, np.fromiter(map(ranks.__getitem__, values), np.int32, len(values))


def assert_finite_labels(classes: NDArray[Any]) -> None:
    if classes.dtype.kind in "fO":
        assert_all_finite(classes, input_name="y")


def read_weights(sample_weight: Any, *shape: int) -> NDArray[Any] | None:
    if sample_weight is None:
        return None
    values = to_host(sample_weight)
    values = np.full(shape, values) if isinstance(values, Number) else values
    weights: NDArray[Any] = check_array(
        values, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight"
    )
    if weights.shape != shape:
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {shape}.")
    if weights.min() < 0:
        raise ValueError("Negative values in data passed to `sample_weight`.")
    return weights


def require_positive_weight(weights: NDArray[Any]) -> None:
    if not weights.any():
        raise ValueError("All sample weights are zero, but at least one must be non-zero.")


def compute_class_weights(
    class_weight: Any, classes: NDArray[Any], totals: NDArray[Any]
) -> NDArray[Any]:
    """Each class's multiplier, given the sums of the sample weights."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        mean_total = totals.sum() / np.count_nonzero(totals)
        balanced: NDArray[Any] = np.divide(
            mean_total, totals, np.zeros(len(totals)), where=totals > 0
        )
        return balanced
    labels = classes.tolist()
    unweighted = [label for label in labels if label not in class_weight]
    # A key may be missing from a fold, but an unknown key plus an unweighted class is a typo.
    if unweighted and len(labels) - len(unweighted) != len(class_weight):
        raise ValueError(f"The classes, {unweighted}, are not in class_weight {class_weight}.")
    class_weights = np.array([class_weight.get(label, 1.0) for label in labels], dtype=float)
    if not (np.isfinite(class_weights) & (class_weights >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative. Got {class_weight}.")
    return class_weights


def get_category_order(y: Any) -> Any:
    """The levels of `y` if it has an ordered categorical dtype, and otherwise None."""
    categorical_type = get_categorical_type(y)
    return categorical_type.levels if categorical_type and categorical_type.is_ordered else None


def compute_class_ranks(classes: NDArray[Any], order: Any) -> NDArray[Any]:
    """Return each class's rank in `order`, skipping levels that are not in `classes`."""
    if order is None:
        if classes.dtype.kind not in "biuf":
            raise ValueError(
                f"The labels {classes[:10].tolist()} have no order. Pass order=[lowest, ..., "
                "highest], or give y as numbers or as an ordered pandas Categorical."
            )
        return np.arange(len(classes))
    level_indices = {level: index for index, level in enumerate(order)}
    if len(level_indices) != len(order):
        raise ValueError(f"order must name each level once. Got {list(order)}.")
    if missing := [label for label in classes.tolist() if label not in level_indices]:
        raise ValueError(f"order lacks these labels of y: {missing}.")
    return np.argsort(np.argsort([level_indices[label] for label in classes.tolist()]))
