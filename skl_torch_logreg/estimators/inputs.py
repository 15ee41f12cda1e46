"""Reading and validating the data and the model parameters of an estimator."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.utils.validation import validate_data

from ..lazy_imports import is_tensor
from ..objective.errors import OutlierError, OutOfRangeError
from ..operators.row_shards import RowShards
from ..problem.columns import Columns, get_formula_column_names, validate_reserved_columns
from ..problem.dataset import Dataset, LocalDataset
from ..problem.feature_groups import read_feature_groups, validate_group_options, validate_terms
from ..problem.features import (
    compute_column_magnitudes,
    has_finite_sum,
    is_dask,
    is_float_csr,
    is_float_ndarray,
    raise_outlier_error,
    require_in_process,
    to_matrix,
    to_solver_matrix,
    warn_if_requires_grad,
)
from ..problem.offsets import add_offsets, validate_offset_sign
from ..problem.prior import add_prior, read_prior_classes, validate_prior_sign, validate_prior_units
from ..problem.shard_lists import (
    is_shard_list,
    join_row_values,
    reject_data_loader,
    require_single_matrix,
    select_nonempty_shards,
    validate_shard_storage,
)
from ..problem.spec import ModelSpecification, read_bounds, read_penalty_factor
from ..problem.targets import check_classes

PER_FEATURE_PARAMETERS = ("penalty_factor", "bounds", "feature_groups", "prior_coef")
# The parameters that define the fitted model.
_MODEL_PARAMETERS = (
    *("alpha", "C", "l1_ratio", "penalty", "firth", "class_weight"),
    *("fit_intercept", "intercept_scaling", "solver", "tol", "target_type", "multi_class"),
    *("prior_intercept", "prior_classes"),
    *PER_FEATURE_PARAMETERS,
)


class InputMixin(ABC):
    """Converts X, y and the weights to a `Dataset`, and parameters to a `ModelSpecification`."""

    _is_ordinal: ClassVar[bool] = False

    @abstractmethod
    def _get_affine_parameters(self) -> tuple[Any, NDArray[Any]]:
        """`coef`, of shape (n_outputs, n_features) and possibly sparse, and `intercept`."""

    def _get_fit_params(self) -> dict[str, Any]:
        """The model's parameters as of the last fit, which `set_params` does not change."""
        return self.__dict__.get("_fit_params", self.__dict__)

    def _record_fit_params(self) -> None:
        state = self.__dict__
        self._fit_params = {name: state[name] for name in _MODEL_PARAMETERS if name in state}

    def _read_features(self, X: Any, reset: bool) -> Any:
        """`X` as an array, tensor or CSR matrix. Column names are validated, but not values."""
        if reset:
            warn_if_requires_grad(X=X)
            validate_reserved_columns(X, type(self).__name__)
            self.__dict__.pop("_formula_column_names", None)
            if (names := get_formula_column_names(X)) is not None:
                self._formula_column_names = names
                validate_prior_units(self._get_fit_params().get("prior_coef"), X)
        if (is_float_ndarray(X) or is_float_csr(X)) and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == getattr(self, "n_features_in_", X.shape[1]):
                return X if isinstance(X, np.ndarray) else csr_array(X)
        reject_data_loader(X)
        require_single_matrix(X, type(self).__name__)
        matrix = to_matrix(X, type(self).__name__)
        named_features = X if hasattr(X, "columns") else matrix
        validate_data(self, named_features, reset=reset, skip_check_array=True)
        if reset:
            validate_terms(self._get_fit_params().get("feature_groups"), X, self._get_columns())
        return matrix

    def _read_shards(self, X: Any, reset: bool) -> Any:
        """The list of row shards `X` as `RowShards`, which shares their memory."""
        parts: dict[int, Any] = {}
        if reset:
            warn_if_requires_grad(X=X)
        for index, shard in select_nonempty_shards(X).items():
            shard = shard.detach() if is_tensor(shard) else shard
            if parts and not hasattr(shard, "columns"):  # its shape is already validated
                matrix = shard if is_float_ndarray(shard) else to_matrix(shard, type(self).__name__)
            else:
                matrix = self._read_features(shard, reset and not parts)
            parts[index] = to_solver_matrix(matrix)
        validate_shard_storage(parts)
        return RowShards(list(parts.values()))

    def _has_proportions(self) -> bool:
        return self._get_fit_params().get("target_type") == "proportions"

    def _read_dataset(self, X: Any, y: Any, sample_weight: Any, reset: bool = True) -> Dataset:
        dataset: Dataset
        if reset:
            warn_if_requires_grad(sample_weight=sample_weight)
        read_matrix = self._read_shards if is_shard_list(X) else self._read_features
        y = join_row_values(X, y, "y")
        sample_weight = join_row_values(X, sample_weight, "sample_weight")
        if self._has_proportions():
            matrix = read_matrix(require_in_process(X, "target_type='proportions'"), reset)
            dataset = LocalDataset.from_proportions(matrix, y, sample_weight)
        elif is_dask(X):
            from .. import distributed

            self._read_features(distributed.create_placeholder_row(X), reset)
            dataset = distributed.read_dataset(X, y, sample_weight)
        else:
            dataset = LocalDataset.read(read_matrix(X, reset), y, sample_weight)
        check_classes(dataset.classes, dataset.shape[0], self._is_ordinal)
        classes = self._get_prior_classes()
        if classes is not None and not np.array_equal(classes, dataset.classes):
            require_in_process(X, "A y whose labels differ from prior_classes")
            dataset = cast(LocalDataset, dataset).with_classes(classes)
        if reset and not self._is_ordinal:
            validate_prior_sign(self._get_fit_params().get("prior_coef"), y, dataset.classes)
            validate_offset_sign(self._get_columns(), y, dataset.classes)
        return dataset

    def _get_prior_classes(self) -> NDArray[Any] | None:
        argument = self._get_fit_params().get("prior_classes")
        return None if argument is None else read_prior_classes(argument)

    def _get_columns(self) -> Columns:
        """A model with manually assigned coefficients has no `n_features_in_`."""
        feature_count = (
            getattr(self, "n_features_in_", None) or self._get_affine_parameters()[0].shape[1]
        )
        formula_names = getattr(self, "_formula_column_names", None)
        return Columns(feature_count, getattr(self, "feature_names_in_", None), formula_names)

    def _validate_finite(self, X: Any) -> None:
        """Raise on NaN or inf in `X`, for values that a fit or prediction may never read."""
        if not has_finite_sum(X):
            self._get_columns().validate_finite(compute_column_magnitudes(X))

    def _is_multinomial(self) -> bool:
        return False

    def _create_base_spec(self, **spec_fields: Any) -> ModelSpecification:
        columns = self._get_columns()
        params = self._get_fit_params()
        spec = ModelSpecification(
            penalty_factor=read_penalty_factor(params["penalty_factor"], columns),
            bounds=read_bounds(params["bounds"], columns),
            feature_groups=read_feature_groups(params.get("feature_groups"), columns),
            class_weight=params["class_weight"],
            tol=params["tol"],
            **spec_fields,
        )
        spec = add_offsets(spec, columns, self._is_multinomial())
        spec = add_prior(spec, params.get("prior_coef"), params.get("prior_intercept"), columns)
        validate_group_options(spec, columns, self._is_multinomial())
        return spec

    def _explain_numeric_errors(self, dataset: Dataset) -> AbstractContextManager[None]:
        return explain_numeric_errors(dataset, self._get_columns)


@contextmanager
def explain_numeric_errors(dataset: Dataset, get_columns: Callable[[], Columns]) -> Iterator[None]:
    """Convert the solvers' range and outlier errors to errors that name the column of X."""
    try:
        yield
    except OutOfRangeError:
        get_columns().raise_range_error(dataset.compute_column_magnitudes())
    except OutlierError:
        raise_outlier_error(dataset.X, dataset.compute_column_magnitudes(), get_columns())
