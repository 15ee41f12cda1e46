"""What the estimators of grouped rows share: reading the table, fitting safely, and pickling."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from abc import ABC, abstractmethod
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ..estimators.convergence import warn_unless_converged
from ..estimators.inputs import explain_numeric_errors
from ..estimators.serialization import restore_state, serialize_state
from ..lazy_imports import TorchDevice, to_host
from ..objective.links import LogisticLink
from ..objective.result import SolverResult
from ..problem.columns import Columns, validate_reserved_columns
from ..problem.dataset import LocalDataset
from ..problem.devices import isolate_torch_modes, resolve_device
from ..problem.fallback import run_with_cpu_fallback
from ..problem.features import require_in_process
from ..problem.frames import get_column_names
from ..problem.offsets import validate_offset_sign
from ..problem.targets import check_classes
from ..sklearn_private import Interval, ParameterHooks
from ..type_aliases import Features
from .table import GroupedTable, TableLayout

MAX_FEATURE_COUNT = 2000


class GroupedEstimator(ParameterHooks, ClassifierMixin, BaseEstimator, ABC):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "alpha": [Interval(Real, 0, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "device": [str, TorchDevice],
    }
    _grouping_parameter: ClassVar[str]
    _grouping_prefix: ClassVar[str]  # of the columns that a `Formula` makes for that parameter

    @abstractmethod
    def _fit_table(
        self, table: GroupedTable, dataset: LocalDataset, device: torch.device
    ) -> SolverResult:
        """Set the attributes that are particular to the model."""

    @abstractmethod
    def _compute_log_odds(self, table: GroupedTable, logits: NDArray[Any]) -> NDArray[Any]:
        """`logits` are those of `coef_` alone."""

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Self:
        """An error or an interrupt leaves the previous attributes."""
        previous_state = dict(vars(self))
        try:
            table = self._read_table(X, reset=True)
            dataset = self._read_targets(table, y, sample_weight)
            self.classes_ = dataset.classes
            self._fit_params = {name: getattr(self, name) for name in self._get_defaults()}
            del self._fit_params["device"]
            result = run_with_cpu_fallback(self.device, lambda: self._run_solver(table, dataset))
            warn_unless_converged(result, table.columns, self.max_iter)
        except BaseException:
            self.__dict__ = previous_state
            raise
        self.coef_ = table.layout.insert_offsets(result.coef[0], 1.0)[None]
        self.n_iter_ = np.array([result.iteration_count], np.int32)
        return self

    def _run_solver(self, table: GroupedTable, dataset: LocalDataset) -> SolverResult:
        device = resolve_device(self.device, dataset.X, 1, allows_float32=False)
        self.device_ = str(device)
        with (
            explain_numeric_errors(dataset, lambda: table.columns),
            isolate_torch_modes(device, dataset),
        ):
            return self._fit_table(table, dataset, device)

    def _read_table(self, X: Any, reset: bool = False) -> GroupedTable:
        X = GroupedTable.convert(require_in_process(to_host(X), type(self).__name__))
        names = get_column_names(X)
        if reset and names and set(map(type, names)) == {str} and len(set(names)) == len(names):
            self.feature_names_in_ = np.array(names, object)  # `validate_data` is much slower
            self.n_features_in_ = len(names)
        else:
            validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            validate_reserved_columns(X, type(self).__name__, self._grouping_prefix)
            keys = getattr(self, self._grouping_parameter)
            self._grouping_indices = TableLayout.find_grouping_indices(
                self._get_columns(), keys, self._grouping_parameter, self._grouping_prefix
            )
        layout = self._get_layout()
        if len(layout.feature_indices) > MAX_FEATURE_COUNT:
            raise ValueError(
                f"X has {len(layout.feature_indices):,} features, but the limit of "
                f"{type(self).__name__} is {MAX_FEATURE_COUNT:,}."
            )
        return GroupedTable.read(X, layout)

    def _read_targets(self, table: GroupedTable, y: Any, sample_weight: Any) -> LocalDataset:
        has_proportions = getattr(self, "target_type", None) == "proportions"
        read = LocalDataset.from_proportions if has_proportions else LocalDataset.read
        dataset = read(table.features.T, y, sample_weight)
        check_classes(dataset.classes, dataset.shape[0], is_ordinal=False)
        class_count = np.count_nonzero(dataset.compute_class_totals())
        if not class_count == len(dataset.classes) == 2:
            raise ValueError(
                f"Only binary classification is supported. {type(self).__name__} needs 2 classes "
                f"with non-zero weight, but y has {len(dataset.classes)} class(es), and "
                f"{class_count} with weight."
            )
        validate_offset_sign(table.layout.columns, y, dataset.classes)
        return dataset

    def _get_columns(self) -> Columns:
        return Columns(self.n_features_in_, getattr(self, "feature_names_in_", None))

    def _get_layout(self) -> TableLayout:
        return TableLayout(self._get_columns(), self._grouping_indices)

    def decision_function(self, X: Features) -> NDArray[Any]:
        """Compute each row's log-odds.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.

        Returns
        -------
        ndarray of shape (n_samples,)
            The log-odds of `classes_[1]` in `predict_proba`.
        """
        return self._compute_log_odds(*self._compute_logits(X))

    def _compute_logits(self, X: Any) -> tuple[GroupedTable, NDArray[Any]]:
        check_is_fitted(self)
        table = self._read_table(X)
        table.validate_finite()
        logits = np.ravel(self.coef_)[~table.layout.is_offset] @ table.features
        return table, logits if table.offsets is None else logits + table.offsets

    def predict_proba(self, X: Features) -> NDArray[Any]:
        """Compute each row's class probabilities.

        With random intercepts, a level that `fit` has not seen is integrated out. With strata, the
        probability of `chosen_class_` is that of being chosen among the stratum's rows in X.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The probabilities, in the order of `classes_`.
        """
        return LogisticLink.compute_probabilities(self.decision_function(X))

    def predict_log_proba(self, X: Features) -> NDArray[Any]:
        """Compute the logarithms of the probabilities.

        Parameters
        ----------
        X : {array-like, DataFrame} of shape (n_samples, n_columns)
            The features and the grouping columns, with the rows in any order.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The log-probabilities, in the order of `classes_`.
        """
        return LogisticLink.compute_log_probabilities(self.decision_function(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return serialize_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(restore_state(state, self._get_defaults()))
