"""The binary and multinomial classifier."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ..problem.dataset import Dataset
from ..problem.devices import CPU
from ..problem.features import require_in_process, to_solver_matrix
from ..problem.memory import require_memory
from ..problem.shard_lists import require_single_matrix
from ..problem.spec import ModelSpecification
from ..public_path import use_public_path
from ..sklearn_private import StrOptions
from ..type_aliases import (
    Bounds,
    Callbacks,
    ClassWeight,
    Device,
    FeatureGroups,
    PerFeature,
    PriorCoef,
    Seed,
)
from .base import EXACT_SOLVERS, STOCHASTIC_SOLVERS
from .coefficients import LogisticCoefficients
from .one_vs_rest import BinaryLabels, fit_binary_models
from .single_model import SingleModelEstimator


@use_public_path
class TorchLogisticClassifier(SingleModelEstimator, LogisticCoefficients):
    """Binary and multinomial logistic regression, fitted to its certified optimum.

    It minimises `sum(weight * loss) + alpha * (r * |coef|_1 + (1 - r) / 2 * |coef|^2)`, where `r`
    is `l1_ratio`.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet"} or None, optional
        If given, "l1" and "l2" override `l1_ratio`, and None overrides `alpha` and `C`.
    alpha : float, default=1.0
        The strength of the penalty. Zero is no penalty.
    C : float, optional
        The inverse of `alpha`. Set either `alpha` or `C`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty, from 0 (a ridge) to 1 (a lasso).
    dual : bool, default=False
        Accepted and ignored. It does not change the model.
    tol : float, default=1e-4
        The default gives a relative optimality gap of at most 1e-6 (1e-5 in float32). The gap
        scales with `tol**2`, down to rounding error.
    fit_intercept : bool, default=True
        Whether to add an intercept, which by default is not penalised.
    intercept_scaling : float, default=1
        With `solver="liblinear"`, `intercept_ / intercept_scaling` is penalised.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class. "balanced" gives every class the same total.
    random_state : int, RandomState or None, default=None
        Seeds the mini-batches and the validation split. The exact solvers are deterministic.
    solver : str, default="auto"
        With "auto" or any of scikit-learn's names, the problem's shape selects an exact method.
        "sgd" and "adam" train by mini-batches.
    max_iter : int, default=100
        The iteration limit of an exact solver, or the number of epochs.
    verbose : int, default=0
        A positive value shows a progress bar.
    warm_start : bool, default=False
        Whether to start from the previous fit, if it had the same classes and columns.
    n_jobs : int, default=None
        Accepted and ignored. `torch.set_num_threads` sets the number of threads.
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
    prior_intercept : array-like of the shape of `intercept_`, default=None
        With `prior_coef`, the penalty also applies to `intercept_ - prior_intercept`.
    prior_classes : array-like of shape (n_classes,), default=None
        The sorted labels that become `classes_`, even if y lacks some. `update_model` sets all
        three priors.
    firth : bool, default=False
        Whether to apply Firth's bias reduction, which needs two classes and `alpha=0`.
    lr : float or "auto", default="auto"
        The learning rate of "sgd" and "adam", on standardised features.
    batch_size : int or "auto", default="auto"
        The number of rows in a mini-batch of "sgd" and "adam". -1 is all the rows.
    callbacks : list of skorch callbacks, default=None
        Called before and after each epoch. Their changes to the module take effect.
    validation_fraction : float, default=None
        The fraction of rows held out for `valid_loss` and `valid_acc` in `history_`.
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        The type of y. "multilabel" is a matrix of 0 and 1, and fits a binary model for each column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.
    multi_class : {"auto", "multinomial", "ovr"}, default="auto"
        With "ovr", each of three or more classes is fitted against the rest. "multinomial" differs
        from "auto" only for two classes, where it halves the ridge, as it did in scikit-learn.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the units of X. For two classes, those of the log-odds of
        `classes_[1]`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, which are zero if `fit_intercept` is False.
    n_iter_ : ndarray of shape (1,)
        The number of iterations. With a binary model for each label or class, it has an entry for
        each.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients. It is
        NaN after mini-batches, for Firth's model, for separated data, and if over 6,000 parameters
        have no penalty.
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
    >>> from sklearn.datasets import load_breast_cancer
    >>> from skl_torch_logreg import TorchLogisticClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = TorchLogisticClassifier().fit(X, y)
    >>> model.optimality_gap_ < 1e-6
    True
    >>> model.predict(X[[0, 20]])
    array([0, 1])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SingleModelEstimator._parameter_constraints,
        **LogisticCoefficients._shared_constraints,
        "solver": [StrOptions(EXACT_SOLVERS | STOCHASTIC_SOLVERS)],
        "firth": ["boolean"],
        "prior_intercept": ["array-like", Real, None],
        "prior_classes": ["array-like", None],
        "target_type": [StrOptions({"labels", "multilabel", "proportions"})],
        "multi_class": [StrOptions({"auto", "multinomial", "ovr", "deprecated"})],
    }

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        alpha: float = 1.0,
        C: float | str = "deprecated",
        l1_ratio: float | None = 0.0,
        dual: bool | str = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float | str = 1,
        class_weight: ClassWeight = None,
        random_state: Seed = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: Device = "auto",
        penalty_factor: PerFeature = None,
        bounds: Bounds = None,
        feature_groups: FeatureGroups = None,
        prior_coef: PriorCoef = None,
        prior_intercept: ArrayLike | None = None,
        prior_classes: ArrayLike | None = None,
        firth: bool = False,
        lr: float | str = "auto",
        batch_size: int | str = "auto",
        callbacks: Callbacks = None,
        validation_fraction: float | None = None,
        target_type: str = "labels",
        multi_class: str = "auto",
    ) -> None:
        self.penalty = penalty
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.device = device
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.feature_groups = feature_groups
        self.prior_coef = prior_coef
        self.prior_intercept = prior_intercept
        self.prior_classes = prior_classes
        self.firth = firth
        self.lr = lr
        self.batch_size = batch_size
        self.callbacks = callbacks
        self.validation_fraction = validation_fraction
        self.target_type = target_type
        self.multi_class = multi_class

    def _fit(self, X: Any, y: Any, sample_weight: Any, metadata: Any) -> None:
        if self._has_proportions() and self.multi_class == "ovr":
            raise ValueError("multi_class='ovr' does not support target_type='proportions'.")
        if (labels := self._read_binary_labels(X, y, sample_weight)) is None:
            super()._fit(X, y, sample_weight, metadata)
        else:
            self._fit_binary_models(X, labels)

    def _read_binary_labels(self, X: Any, y: Any, sample_weight: Any) -> BinaryLabels | None:
        """The targets of the binary models, or None if a single model is fitted."""
        if self.target_type != "multilabel" and self.multi_class != "ovr":
            return None
        operation = "A model for each label"
        require_single_matrix(X, operation)
        row_count = np.shape(require_in_process(X, operation))[0]
        if self.target_type == "multilabel":
            return BinaryLabels.from_indicator_matrix(
                y, sample_weight, row_count, self.class_weight
            )
        labels = BinaryLabels.from_class_labels(
            y, sample_weight, row_count, self.class_weight, self._get_prior_classes()
        )
        return labels if len(labels.classes) > 2 else None

    def _fit_binary_models(self, X: Any, labels: BinaryLabels) -> None:
        get_start = self._create_warm_start()
        matrix = self._read_features(X, reset=True)
        self._validate_finite(matrix)
        self.classes_ = labels.classes
        starts = None if (model := get_start()) is None else np.column_stack(model)
        named_features = matrix if self._get_columns().known_names is None else X
        fit_binary_models(self, to_solver_matrix(matrix), named_features, labels, starts)

    def _get_fitted_penalty(self) -> tuple[float, float]:
        """A softmax over two classes splits the log-odds between them, which halves a ridge.

        It also divides the norm of a group, which spans both classes, by the square root of two.
        """
        alpha, l1_ratio = super()._get_fitted_penalty()
        if self._get_fit_params()["multi_class"] != "multinomial" or len(self.classes_) != 2:
            return alpha, l1_ratio
        has_groups = self._get_fit_params().get("feature_groups") is not None
        ridge, lasso = (1 - l1_ratio) / 2, l1_ratio * (0.5**0.5 if has_groups else 1.0)
        return alpha * (ridge + lasso), lasso / (ridge + lasso)

    def _supports_batch_fit(self) -> bool:
        is_single_model = self.target_type != "multilabel" and self.multi_class != "ovr"
        uses_base_fit = type(self).fit is SingleModelEstimator.fit  # a subclass may override it
        return (
            is_single_model
            and uses_base_fit
            and self.prior_classes is None  # a batch reads its classes from y
            and not self._trains_by_epochs()
        )

    def _create_batch_spec(self) -> ModelSpecification:
        alpha, l1_ratio = self._get_fitted_penalty()
        return self._create_base_spec(
            alpha=alpha, l1_ratio=l1_ratio, firth=self._get_fit_params()["firth"]
        )

    def _create_spec(self, dataset: Dataset, y: Any = None) -> ModelSpecification:
        spec = self._create_batch_spec()
        if spec.firth:
            self._validate_firth(spec, dataset)
        return spec

    def _validate_firth(self, spec: ModelSpecification, dataset: Dataset) -> None:
        for is_met, requirement in (
            (spec.alpha == 0, f"alpha=0, since it replaces the penalty. Got alpha={spec.alpha:g}"),
            (len(dataset.classes) <= 2, f"a binary target. y has {len(dataset.classes)} classes"),
            (spec.bounds is None, "bounds=None"),
            (self.solver in EXACT_SOLVERS, f"an exact solver. Got solver={self.solver!r}"),
        ):
            if not is_met:
                raise ValueError(f"firth=True needs {requirement}.")
        feature_count = dataset.shape[1]
        subject = f"firth=True with {feature_count:,} features"
        require_memory(64 * feature_count**2, CPU, subject, "Use alpha > 0 instead.")
