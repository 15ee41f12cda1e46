"""The binary and multinomial classifier."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch

from ..problem.dataset import Dataset
from ..problem.devices import CPU
from ..problem.features import require_in_process, to_solver_matrix
from ..problem.memory import require_memory
from ..problem.shard_lists import require_single_matrix
from ..problem.spec import ModelSpecification
from ..sklearn_private import StrOptions
from .base import EXACT_SOLVERS, STOCHASTIC_SOLVERS
from .coefficients import LogisticCoefficients
from .one_vs_rest import BinaryLabels, fit_binary_models
from .single_model import SingleModelEstimator


class TorchLogisticClassifier(SingleModelEstimator, LogisticCoefficients):
    """Logistic regression: a replacement for scikit-learn's that reaches the optimum by default.

    It minimises `sum(weight * loss) + alpha * (r * |coef|_1 + (1 - r) / 2 * |coef|^2)`, where `r`
    is `l1_ratio`.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet"} or None, optional
        If given, "l1" and "l2" override `l1_ratio`, and None overrides `alpha` and `C`.
    alpha : float, default=1.0
        The strength of the penalty. Zero is no penalty.
    C : float, optional
        `1 / alpha`. Set either `alpha` or `C`.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty, from 0 to 1.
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
        "auto" and all of scikit-learn's names choose an exact method from the problem's shape.
        "sgd" and "adam" train by mini-batches.
    max_iter : int, default=100
        The iteration limit of an exact solver, or the number of epochs.
    verbose : int, default=0
        1 shows a progress bar.
    warm_start : bool, default=False
        Start from the previous fit, if it had the same classes and columns.
    n_jobs : int, default=None
        Accepted and ignored. `torch.set_num_threads` sets the number of threads.
    device : str or torch.device, default="auto"
        "auto", "cpu", "cuda" or "cuda:N".
    penalty_factor : array-like of shape (n_features,) or dict by column name, default=None
        Scales each feature's penalty. Zero leaves a feature unpenalised.
    bounds : (lower, upper) or dict of such pairs by column name, default=None
        Each side is None, a number, one value per feature, or a dict by column name.
    feature_groups : array-like, dict or function of a column's name, or "terms", default=None
        Each column's group label. A group's L1 term is `sqrt(n_columns) * norm(coef[:, group])`,
        so its columns enter the model together. "terms" groups by the terms of a `Formula`.
    prior_coef : array-like of the shape of `coef_`, or dict or function of a name, default=None
        The penalty applies to `coef_ - prior_coef`, and so shrinks towards these values.
    prior_intercept : array-like of the shape of `intercept_`, default=None
        With `prior_coef`, the penalty also applies to `intercept_ - prior_intercept`.
    prior_classes : array-like of shape (n_classes,), default=None
        The sorted labels that become `classes_`, even if y lacks some. `update_model` sets all
        three priors.
    firth : bool, default=False
        Firth's bias reduction, for two classes and `alpha=0`.
    lr : float or "auto", default="auto"
        The learning rate of "sgd" and "adam", on standardised features.
    batch_size : int or "auto", default="auto"
        Rows per mini-batch of "sgd" and "adam". -1 is all rows.
    callbacks : list of skorch callbacks, default=None
        Called before and after each epoch. Their changes to the module take effect.
    validation_fraction : float, default=None
        The fraction of rows held out for `valid_loss` and `valid_acc` in `history_`.
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        The type of y. "multilabel" is a matrix of 0 and 1, and fits one binary model per column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.
    multi_class : {"auto", "multinomial", "ovr"}, default="auto"
        "ovr" fits each of three or more classes against the rest. "multinomial" differs from
        "auto" only for two classes, where it halves the ridge, as it did in scikit-learn.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
        With a binary model for each label or class, it has an entry for each.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients. It is
        NaN after mini-batches, for Firth's model, for separated data, and if over 6,000
        parameters have no penalty.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if X had column names.
    solver_ : str
        The method that finished the fit.
    device_ : str
        The device of the fit.
    history_ : skorch.history.History
        One row per iteration.
    net_ : skorch.NeuralNet
    module_ : torch.nn.Module
    """

    __module__ = "skl_torch_logreg"  # pickles name the public path, which will not move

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
        class_weight: dict[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "auto",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: "str | torch.device" = "auto",
        penalty_factor: Any = None,
        bounds: Any = None,
        feature_groups: Any = None,
        prior_coef: Any = None,
        prior_intercept: Any = None,
        prior_classes: Any = None,
        firth: bool = False,
        lr: float | str = "auto",
        batch_size: int | str = "auto",
        callbacks: list[Any] | None = None,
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
