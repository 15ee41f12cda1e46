"""The proportional-odds classifier."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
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
from ..public_path import use_public_path
from ..sklearn_private import StrOptions
from ..type_aliases import (
    Bounds,
    Callbacks,
    ClassWeight,
    Device,
    FeatureGroups,
    Features,
    PerFeature,
    PriorCoef,
    Seed,
)
from .base import STOCHASTIC_SOLVERS
from .coefficients import as_float_array
from .mirror import MirroredAttribute
from .single_model import SingleModelEstimator


@use_public_path
class TorchOrdinalClassifier(SingleModelEstimator):
    """Ordinal logistic regression, with proportional odds.

    The model is `logit P(y <= level j) = thresholds_[j] - x @ coef_`. The penalty is that of
    `TorchLogisticClassifier`, and does not apply to the thresholds.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet"} or None, optional
        If given, "l1" and "l2" override `l1_ratio`, and None overrides `alpha` and `C`.
    order : array-like of shape (n_classes,), default=None
        The labels, from the lowest level to the highest. It is not needed for numeric labels or an
        ordered categorical.
    alpha : float, default=1.0
        The strength of the penalty. Zero is no penalty.
    C : float, optional
        The inverse of `alpha`. Set either `alpha` or `C`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty, from 0 (a ridge) to 1 (a lasso).
    tol : float, default=1e-4
        The default gives a relative optimality gap of at most 1e-6 (1e-5 in float32). The gap
        scales with `tol**2`, down to rounding error.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class. "balanced" gives every class the same total.
    random_state : int, RandomState or None, default=None
        Seeds the mini-batches and the validation split. The exact solvers are deterministic.
    solver : {"auto", "sgd", "adam"}, default="auto"
        With "auto", the fit is exact. "sgd" and "adam" train by mini-batches.
    max_iter : int, default=100
        The iteration limit of an exact solver, or the number of epochs.
    verbose : int, default=0
        A positive value shows a progress bar.
    warm_start : bool, default=False
        Whether to start from the previous fit, if it had the same classes and columns.
    device : str or torch.device, default="auto"
        One of "auto", "cpu", "cuda" and "cuda:N". "auto" uses a GPU if that is likely to be faster,
        and continues on the CPU if it fails.
    penalty_factor : array-like of shape (n_features,) or dict by column name, default=None
        Scales each feature's penalty. Zero leaves a feature unpenalised.
    bounds : (lower, upper) or dict of such pairs by column name, default=None
        Limits on the coefficients. Each side is None, a number, one value for each feature, or a
        dict by column name.
    feature_groups : array-like of shape (n_features,), dict, callable or "terms", default=None
        Each column's group label. A dict or a function maps a column's name to it, and "terms"
        groups by the terms of a `Formula`. A group's L1 term is
        `sqrt(n_columns) * norm(coef[:, group])`, so its columns enter the model together.
    prior_coef : array-like of the shape of `coef_`, dict or callable, default=None
        The penalty applies to `coef_ - prior_coef`, and so shrinks towards these values. A dict or
        a function maps a column's name to its value.
    lr : float or "auto", default="auto"
        The learning rate of "sgd" and "adam", on standardised features.
    batch_size : int or "auto", default="auto"
        The number of rows in a mini-batch of "sgd" and "adam". -1 is all the rows.
    callbacks : list of skorch callbacks, default=None
        Called before and after each epoch. Their changes to the module take effect.
    validation_fraction : float, default=None
        The fraction of rows held out for `valid_loss` and `valid_acc` in `history_`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    order_ : ndarray of shape (n_classes,)
        The same labels, from the lowest level to the highest.
    coef_ : ndarray of shape (n_features,)
        A positive coefficient moves a row towards the higher levels.
    thresholds_ : ndarray of shape (n_classes - 1,)
        The thresholds between consecutive entries of `order_`.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients. It is
        NaN after mini-batches, for separated data, and if over 6,000 parameters have no penalty.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of the columns, if X had them.
    solver_ : str
        The method that finished the fit, by the nearest of scikit-learn's solver names.
    device_ : str
        The device on which the fit ran.
    history_ : skorch.history.History
        One row for each iteration or epoch.

    Examples
    --------
    >>> from skl_torch_logreg import TorchOrdinalClassifier
    >>> X = [[1], [2], [3], [4], [5], [6]]
    >>> y = ["poor", "poor", "fair", "fair", "good", "good"]
    >>> model = TorchOrdinalClassifier(order=["poor", "fair", "good"]).fit(X, y)
    >>> model.predict([[0], [3.5], [7]]).tolist()
    ['poor', 'fair', 'good']
    """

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
        order: ArrayLike | None = None,
        alpha: float = 1.0,
        C: float | str = "deprecated",
        l1_ratio: float | None = 0.0,
        tol: float = 1e-4,
        class_weight: ClassWeight = None,
        random_state: Seed = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        device: Device = "auto",
        penalty_factor: PerFeature = None,
        bounds: Bounds = None,
        feature_groups: FeatureGroups = None,
        prior_coef: PriorCoef = None,
        lr: float | str = "auto",
        batch_size: int | str = "auto",
        callbacks: Callbacks = None,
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

    def score(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features. A list of row shards and a Dask collection are accepted too.
        y : array-like of shape (n_samples,)
            The true targets, as for `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the score.

        Returns
        -------
        float
            The weighted fraction of rows whose level is predicted exactly.
        """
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
