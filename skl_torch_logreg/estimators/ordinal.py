"""The proportional-odds classifier."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, column_or_1d
from torch import Tensor

from ..lazy_imports import to_host
from ..nn.modules import LogisticModule, OrdinalModule
from ..objective.links import compute_ordinal_decision
from ..problem.dataset import Dataset
from ..problem.shard_lists import join_row_values
from ..problem.spec import ModelSpecification
from ..problem.targets import compute_class_ranks, get_category_order, read_weights
from ..sklearn_private import StrOptions
from .base import STOCHASTIC_SOLVERS
from .coefficients import as_float_array
from .mirror import MirroredAttribute
from .single_model import SingleModelEstimator


class TorchOrdinalClassifier(SingleModelEstimator):
    """Ordinal logistic regression: logit P(y <= j) = `thresholds_[j]` - x . `coef_`.

    Parameters
    ----------
    order : list of labels, default=None
        The levels, from lowest to highest. Not needed for numeric labels or an ordered pandas
        Categorical.
    solver : {"auto", "sgd", "adam"}, default="auto"

    The other parameters are those of `TorchLogisticClassifier`. The thresholds are not penalised.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow it, as metrics assume.
    order_ : ndarray of shape (n_classes,)
        The same labels, from the lowest level to the highest.
    coef_ : ndarray of shape (n_features,)
    thresholds_ : ndarray of shape (n_classes - 1,)
        Between consecutive entries of `order_`.
    """

    __module__ = "skl_torch_logreg"  # pickles name the public path, which will not move

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SingleModelEstimator._parameter_constraints,
        "order": ["array-like", None],
        "solver": [StrOptions({"auto"} | STOCHASTIC_SOLVERS)],
    }

    _is_ordinal = True

    thresholds_ = MirroredAttribute()

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        order: Any = None,
        alpha: float = 1.0,
        C: float | str = "deprecated",
        l1_ratio: float | None = 0.0,
        tol: float = 1e-4,
        class_weight: dict[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        device: "str | torch.device" = "auto",
        penalty_factor: Any = None,
        bounds: Any = None,
        feature_groups: Any = None,
        prior_coef: Any = None,
        lr: float | str = "auto",
        batch_size: int | str = "auto",
        callbacks: list[Any] | None = None,
        validation_fraction: float | None = None,
    ) -> None:
        self.penalty = penalty
        self.order = order
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.tol = tol
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.device = device
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.feature_groups = feature_groups
        self.prior_coef = prior_coef
        self.lr = lr
        self.batch_size = batch_size
        self.callbacks = callbacks
        self.validation_fraction = validation_fraction

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, weighted by `sample_weight`."""
        y = join_row_values(X, y, "y")
        sample_weight = join_row_values(X, sample_weight, "sample_weight")
        # `accuracy_score` rejects levels that are fractions or intervals.
        predicted, labels = np.asarray(to_host(self.predict(X))), column_or_1d(to_host(y))
        check_consistent_length(predicted, labels)
        return float(
            np.average(predicted == labels, weights=read_weights(sample_weight, len(labels)))
        )

    def _create_spec(self, dataset: Dataset, y: Any = None) -> ModelSpecification:
        if y is not None:
            order = get_category_order(y) if self.order is None else self.order
            self.order_ = dataset.classes[compute_class_ranks(dataset.classes, order).argsort()]
        alpha, l1_ratio = self._get_fitted_penalty()
        return self._create_base_spec(alpha=alpha, l1_ratio=l1_ratio, ranks=self.order_.argsort())

    def _get_affine_parameters(self) -> tuple[Any, NDArray[Any]]:
        return as_float_array(self.coef_).reshape(1, -1), -as_float_array(self.thresholds_)

    def _create_fitted_attributes(
        self, coef: NDArray[Any], intercept: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
        return {"coef_": coef[0], "thresholds_": -intercept}

    def _create_module(self, coef: Tensor, intercept: Tensor) -> LogisticModule:
        return OrdinalModule(
            coef, intercept, torch.from_numpy(self.order_.argsort()).to(coef.device)
        )

    def _compute_decision_function(self, logits: Any) -> Any:
        return compute_ordinal_decision(logits, self.order_.argsort().tolist())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on classes that have no order
        return tags
