"""Column names of X, for per-column parameters and error messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..lazy_imports import to_host
from .frames import get_column_names

# A `Formula` marks the columns that are not ordinary features by these prefixes of their names.
RANDOM_INTERCEPT_PREFIX = "(1 | "
STRATA_PREFIX = "strata("
OFFSET_PREFIX = "offset("
RESERVED_PREFIXES = RANDOM_INTERCEPT_PREFIX, STRATA_PREFIX, OFFSET_PREFIX
_CLASS_NAMES = {
    RANDOM_INTERCEPT_PREFIX: "TorchMixedEffectsClassifier",
    STRATA_PREFIX: "TorchConditionalClassifier",
}

_MAX_MAGNITUDE = 1e150  # beyond this and its reciprocal, squares exceed float64's range
# A level or an index, as in `race[Black]:bs(age, df=4)[1]`. It ends before the next factor.
_SUFFIX_PATTERN = r"(?:\[(?:(?!\]:).)*\])?"

_FACTOR_PATTERN = re.compile(r"(.+?)\[(?:(?!\]:).)*\](?=:|\Z)", re.DOTALL)
_NO_NAMES_HINT = (
    "X has no column names. Pass a data frame; in a Pipeline, call set_output(transform='pandas')."
)


def get_formula_column_names(X: Any) -> NDArray[Any] | None:
    """Return the names that a `Formula` has attached to its output, if X is such an output."""
    names = getattr(X, "__dict__", {}).get("formula_column_names")
    return names if names is not None and X.shape[1:] == names.shape else None


def validate_reserved_columns(X: Any, estimator_name: str, allowed_prefix: str = "") -> None:
    """Reject another class's grouping column, and a name that a ColumnTransformer prefixed."""
    for name in map(str, get_column_names(X) or ()):
        if name.partition("__")[2].startswith(RESERVED_PREFIXES):
            raise ValueError(
                f"A step has renamed the column {name!r}, so it would get an ordinary coefficient. "
                "Its Formula must directly precede the estimator."
            )
        for prefix, required in _CLASS_NAMES.items():
            if prefix != allowed_prefix and name.startswith(prefix):
                raise ValueError(
                    f"{estimator_name} cannot fit the grouping term {name}. Use {required}."
                )


@dataclass(frozen=True)
class Columns:
    count: int
    names: NDArray[Any] | None  # of a data frame
    formula_names: NDArray[Any] | None = None  # of an array that a `Formula` has returned

    @property
    def known_names(self) -> NDArray[Any] | None:
        return self.formula_names if self.names is None else self.names

    @property
    def keys(self) -> list[Any]:
        """The column names if known, otherwise the indices."""
        return list(range(self.count) if self.known_names is None else self.known_names)

    def get_label(self, column: int) -> str:
        return f"x{column}" if self.known_names is None else str(self.known_names[column])

    def read_values(self, argument: Any, parameter_name: str, default: float) -> NDArray[Any]:
        """Expand a scalar, sequence, mapping or function to floats. None becomes `default`."""
        argument = self.expand_names(argument, parameter_name)
        try:
            entries = np.asarray(to_host(argument))
            if entries.dtype == object:
                entries = np.where(np.equal(entries, np.array(None)), default, entries)
            values = entries.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{parameter_name} must hold numbers. Got {argument!r}.") from error
        if values.shape not in ((), (self.count,)):
            raise ValueError(
                f"{parameter_name} needs one value for each of the {self.count} features, but "
                f"has shape {values.shape}."
            )
        return np.full(self.count, values)

    def expand_names(self, argument: Any, parameter_name: str) -> Any:
        """Convert values by name to a list with an entry for each column. Others are unchanged."""
        if callable(argument):
            return list(map(argument, self._require_names(f"A function as {parameter_name}")))
        if hasattr(argument, "to_dict") and all(isinstance(key, str) for key in argument.keys()):  # noqa: SIM118
            argument = argument.to_dict()  # match a pandas Series by label, not by position
        is_mapping = isinstance(argument, Mapping)
        return self._expand_mapping(argument, parameter_name) if is_mapping else argument

    def get_terms(self, purpose: str) -> list[str]:
        """Each column's name, without suffixes such as `[Black]`."""
        return [_FACTOR_PATTERN.sub(r"\1", name) for name in self._require_names(purpose)]

    def _require_names(self, purpose: str) -> NDArray[Any]:
        if self.known_names is None:
            raise ValueError(f"{purpose} needs the names of the columns. {_NO_NAMES_HINT}")
        return self.known_names

    def _expand_mapping(self, mapping: Mapping[Any, Any], parameter_name: str) -> list[Any]:
        """Return each column's value in `mapping`, or None. A column's key overrides its term's."""
        column_indices = {key: index for index, key in enumerate(self.keys)}
        if self.names is None:
            column_indices |= {index: index for index in range(self.count)}
        term_indices = {
            key: self._find_term_columns(key) for key in mapping if key not in column_indices
        }
        if unknown := sorted(
            (key for key, indices in term_indices.items() if not indices), key=str
        ):
            hint = (
                _NO_NAMES_HINT
                if self.known_names is None
                else f"The columns of X start with {self.keys[:10]}. If they vary between folds, "
                "pass a function of the column's name, such as the dict's get method."
            )
            raise ValueError(f"{parameter_name} names columns that are not in X: {unknown}. {hint}")
        values = {index: mapping[key] for key, indices in term_indices.items() for index in indices}
        values |= {column_indices[key]: mapping[key] for key in mapping if key in column_indices}
        return [values.get(index) for index in range(self.count)]

    def _find_term_columns(self, term: Any) -> list[int]:
        """Return the indices of the columns named `term`, apart from suffixes such as `[Black]`."""
        if self.known_names is None or not isinstance(term, str):
            return []
        factors = (re.escape(factor) + _SUFFIX_PATTERN for factor in term.split(":"))
        pattern = re.compile(":".join(factors), re.DOTALL)
        return [index for index, name in enumerate(self.known_names) if pattern.fullmatch(name)]

    def validate_finite(self, magnitudes: NDArray[Any]) -> None:
        if np.isnan(magnitudes).any():
            self._raise_column_error(
                np.isnan(magnitudes), "NaN", "Impute it, for example with SimpleImputer."
            )
        if np.isinf(magnitudes).any():
            self._raise_column_error(
                np.isinf(magnitudes), "infinity", "Replace it with a finite value."
            )

    def raise_range_error(self, magnitudes: NDArray[Any]) -> NoReturn:
        """Raise a ValueError naming the column that made sums over X overflow or underflow."""
        self.validate_finite(magnitudes)
        is_tiny = (magnitudes > 0) & (magnitudes < 1 / _MAX_MAGNITUDE)
        if is_tiny.any() and magnitudes.max() < _MAX_MAGNITUDE:
            self._raise_column_error(
                is_tiny, "values too small to square in float64", "Rescale it."
            )
        description = f"values up to {magnitudes.max():.3g}, too large to compute with"
        self._raise_column_error(magnitudes == magnitudes.max(), description, "Rescale it.")

    def _raise_column_error(
        self, is_invalid: NDArray[Any], description: str, hint: str
    ) -> NoReturn:
        count_suffix = f" and {is_invalid.sum() - 1} more" if is_invalid.sum() > 1 else ""
        key = self.keys[is_invalid.argmax()]
        raise ValueError(
            f"Input X contains {description}. See column {key!r}{count_suffix}. {hint}"
        ) from None
