"""The classifier that chooses its penalty by cross-validation."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.callback import CallbackSupportMixin
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from ..lazy_imports import to_host
from ..objective.links import MultilabelLink
from ..operators.placement import compress_to_csr, move_if_memory_allows
from ..problem.dataset import Dataset, LocalDataset, require_local
from ..problem.devices import CPU, isolate_torch_modes
from ..problem.fallback import record_gpu_use
from ..problem.features import require_in_process, to_solver_matrix
from ..problem.grids import compute_automatic_alphas
from ..problem.path import Grid
from ..problem.shard_lists import join_row_values
from ..problem.solve_options import SolveOptions
from ..problem.spec import ModelSpecification, is_unset
from ..problem.targets import compute_class_weights
from ..problem.trainer import ExactTrainer
from ..problem.training_set import TrainingSet
from ..public_path import use_public_path
from ..sklearn_private import Interval, StrOptions, fit_context
from ..type_aliases import (
    Bounds,
    ClassWeight,
    Device,
    FeatureGroups,
    Features,
    PenaltyGrid,
    PerFeature,
    PriorCoef,
    Scoring,
    Seed,
    Splits,
)
from .base import EXACT_SOLVERS, LogisticEstimator
from .coefficients import LogisticCoefficients
from .convergence import warn_unless_converged
from .fold_scores import score_models
from .folds import (
    Fold,
    create_row_folds,
    create_unit_folds,
    has_fixed_splits,
    read_counts,
    reject_frequency_table,
    select_row_params,
)
from .label_search import LabelSearch, score_labels
from .leave_one_out_search import LeaveOneOutValidator
from .mirror import MirroredAttribute
from .one_vs_rest import BinaryLabels
from .search import CrossValidator, SearchResult
from .search_parameters import (
    APPROXIMATE_LOO,
    resolve_grid,
    validate_leave_one_out,
    validate_number_list,
)

_GRID_CONSTRAINTS = [Interval(Integral, 1, None, closed="left"), "array-like", StrOptions({"auto"})]


@use_public_path
class TorchLogisticClassifierCV(LogisticCoefficients):
    """Logistic regression with `alpha` and `l1_ratio` chosen by cross-validation.

    Each fit on each fold reaches its certified optimum.

    Parameters
    ----------
    alphas : int, array-like of shape (n_alphas,) or "auto", default=10
        The values of `alpha` to try, or how many to space in log scale from 1e4 to 1e-4. "auto"
        takes a fine grid from the data, which for a lasso starts where the first coefficient
        enters. It continues for as long as its weakest penalty scores best.
    Cs : int, array-like of shape (n_alphas,) or "auto", optional
        The same grid, given as `1 / alpha`. Set either `alphas` or `Cs`.
    l1_ratios : array-like of shape (n_l1_ratios,), default=(0.0,)
        The values of `l1_ratio` to try, from 0 (a ridge) to 1 (a lasso).
    fit_intercept : bool, default=True
        Whether to add an intercept, which by default is not penalised.
    cv : int, splitter, iterable of splits or "approximate_loo", default=None
        The default is five stratified folds, or fewer if no class has five rows. Multilabel targets
        share one set of folds, which are not stratified. "approximate_loo" fits one path, and
        scores an estimate of each row's leave-one-out prediction as a single fold.
    dual : bool, default=False
        Accepted and ignored. It does not change the model.
    scoring : str, callable or None, default="neg_log_loss"
        The score to maximise, which `score` uses too. None is accuracy.
    solver : str, default="auto"
        With "auto" or any of scikit-learn's names, the problem's shape selects an exact method.
    tol : float, default=1e-4
        The default gives a relative optimality gap of at most 1e-6 (1e-5 in float32). The gap
        scales with `tol**2`, down to rounding error.
    max_iter : int, default=100
        The iteration limit of each fit.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights by class, in the fits and in the test scores. "balanced" is
        computed once, from all the rows.
    n_jobs : int, default=None
        The number of threads for folds that are fitted one by one. It does not change the result.
    verbose : int, default=0
        A positive value shows a progress bar.
    refit : bool or "1se", default=True
        True keeps the fit to all the rows at the best mean score, and "1se" the one at the largest
        `alpha` within one standard error of that score. False averages each fold's best model.
    intercept_scaling : float, default=1
        With `solver="liblinear"`, `intercept_ / intercept_scaling` is penalised.
    random_state : int, RandomState or None, default=None
        Seeds the folds of `weight_type="frequency"`. It has no other effect.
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
    target_type : {"labels", "multilabel", "proportions"}, default="labels"
        The type of y. "multilabel" is a matrix of 0 and 1, and selects a penalty for each column.
        "proportions" is a vector of values from 0 to 1, or a matrix whose rows sum to one.
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
        What a fold holds out. "frequency" splits the k observations that a weight of k counts, and
        "sampling" holds out whole rows. "auto" is "sampling", but raises an error if the data are
        evidently a frequency table.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. The columns of `predict_proba` follow this order.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the units of X. For two classes, those of the log-odds of
        `classes_[1]`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, which are zero if `fit_intercept` is False.
    alpha_, C_, l1_ratio_ : float
        The selected penalty.
    alphas_, Cs_ : ndarray of shape (n_alphas,)
        The strengths that were tried.
    l1_ratios_ : ndarray of shape (n_l1_ratios,)
        The L1 fractions that were tried.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        Each fold's test score at each penalty.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas, 1 or n_classes, n_features + 1)
        Each fold's model at each penalty. The intercept comes last, if there is one.
    n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        The number of iterations of each model in `coefs_paths_`.
    optimality_gaps_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        The `optimality_gap_` of each model in `coefs_paths_`, on its fold's training rows.
    coef_path_ : ndarray of shape (n_l1_ratios, n_alphas, 1 or n_classes, n_features)
        The coefficients that are fitted to all the rows, at each penalty.
    intercept_path_ : ndarray of shape (n_l1_ratios, n_alphas, 1 or n_classes)
        The intercepts of `coef_path_`.
    optimality_gap_ : float
        A certified upper bound on `(objective - minimum) / objective` for these coefficients.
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

    Notes
    -----
    With `target_type="multilabel"`, the attributes from `alpha_` to `intercept_path_`, except
    `l1_ratios_`, have a leading label axis.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from sklearn.preprocessing import scale
    >>> from skl_torch_logreg import TorchLogisticClassifierCV
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> search = TorchLogisticClassifierCV(alphas=[100, 1, 0.01]).fit(scale(X), y)
    >>> search.alpha_, search.scores_.shape
    (1.0, (5, 1, 3))
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **LogisticEstimator._parameter_constraints,
        **LogisticCoefficients._shared_constraints,
        "alphas": _GRID_CONSTRAINTS,
        "Cs": [*_GRID_CONSTRAINTS, StrOptions({"deprecated"})],
        "l1_ratios": ["array-like", None],
        "cv": ["cv_object", StrOptions({APPROXIMATE_LOO})],
        "scoring": [StrOptions(set(get_scorer_names())), callable, None],
        "refit": ["boolean", StrOptions({"1se"})],
        "target_type": [StrOptions({"labels", "multilabel", "proportions"})],
        "solver": [StrOptions(EXACT_SOLVERS)],
        "weight_type": [StrOptions({"auto", "frequency", "sampling"})],
    }

    # These override the read-only, deprecated properties of scikit-learn's class.
    C_ = MirroredAttribute()
    Cs_ = MirroredAttribute()

    def __init__(
        self,
        *,
        alphas: PenaltyGrid = 10,
        Cs: PenaltyGrid = "deprecated",
        l1_ratios: ArrayLike | None = (0.0,),
        fit_intercept: bool = True,
        cv: Splits | None = None,
        dual: bool | str = False,
        scoring: Scoring = "neg_log_loss",
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool | str = True,
        intercept_scaling: float | str = 1.0,
        random_state: Seed = None,
        device: Device = "auto",
        penalty_factor: PerFeature = None,
        bounds: Bounds = None,
        feature_groups: FeatureGroups = None,
        prior_coef: PriorCoef = None,
        target_type: str = "labels",
        weight_type: str = "auto",
    ) -> None:
        self.alphas = alphas
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.dual = dual
        self.scoring = scoring
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.device = device
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.feature_groups = feature_groups
        self.prior_coef = prior_coef
        self.target_type = target_type
        self.weight_type = weight_type

    @fit_context
    def fit(
        self,
        X: Features,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Score the grid on each fold, and then fit the selected penalty.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The labels, or the matrix or proportions that `target_type` selects.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight, in the fits and in the test scores.
        **params : dict
            With metadata routing enabled, the metadata for the splitter, such as `groups`, and for
            the scorer and the callbacks.

        Returns
        -------
        Self
            The fitted estimator.
        """
        l1_ratios = validate_number_list(
            "l1_ratios", self._get_l1_ratios(), lambda r: 0 <= r <= 1, "from 0 to 1"
        )
        if isinstance(self.cv, str):
            validate_leave_one_out(self.cv, self.refit, self.target_type)
        with self._rollback_on_error():
            if self.target_type == "multilabel":
                return self._fit_multilabel(X, y, sample_weight, l1_ratios, params)
            dataset = require_local(self._read_dataset(X, y, sample_weight), "Cross-validation")
            self.classes_ = dataset.classes
            if self._holds_out_units(dataset.weights) and dataset.proportions is not None:
                row_count = dataset.shape[0]
                dataset, indices = dataset.expand_proportions()
                params = select_row_params(params, row_count, indices)
            spec, class_weights, routed_params = self._configure_search(dataset, params)
            cv = int(self._count_max_class(dataset).clip(2, 5)) if self.cv is None else self.cv
            folds = self._create_folds(cv, X, dataset.y, dataset, routed_params)
            scoring = self._get_scoring(), routed_params["scorer"]["score"]
            validator = CrossValidator(dataset, class_weights, folds, *scoring)
            if isinstance(cv, str):
                validator = LeaveOneOutValidator(dataset, class_weights, folds, *scoring)
                if self._holds_out_units(dataset.weights):
                    validator.deleted_fractions = 1 / read_counts(dataset.weights).clip(1)
            # `cv` may be a generator, so a retry must reuse its splits.
            callback_arguments = X, y, routed_params["callback"]
            fit_grid = partial(self._fit_grid, validator, spec, l1_ratios, callback_arguments)
            return self._run_search(dataset, l1_ratios, fit_grid)

    def _fit_multilabel(
        self, X: Any, y: Any, sample_weight: Any, l1_ratios: NDArray[Any], params: dict[str, Any]
    ) -> Self:
        matrix = self._read_features(require_in_process(X, "Cross-validation"), reset=True)
        row_count = matrix.shape[0]
        labels = BinaryLabels.from_indicator_matrix(y, sample_weight, row_count, self.class_weight)
        routed_params = self._route_metadata("fit", labels.weights, params)
        cv = min(max(row_count, 2), 5) if self.cv is None else self.cv
        dataset = labels.combine(to_solver_matrix(matrix))
        folds = self._create_folds(cv, X, to_host(y), dataset, routed_params)
        self.classes_ = labels.classes
        search = LabelSearch(self, labels, folds, l1_ratios, params)
        run_search = partial(search.run, (X, y, routed_params["callback"]))
        return self._run_search(labels.create_dataset(dataset.X, 0), l1_ratios, run_search)

    def _configure_search(
        self, dataset: LocalDataset, params: dict[str, Any]
    ) -> tuple[ModelSpecification, NDArray[Any] | None, Any]:
        """The spec without `alpha` and `l1_ratio`, the class weights, and the routed metadata.

        The class weights are the same in every fold.
        """
        spec, class_weights = self._create_base_spec(), None
        if self.class_weight is not None:
            class_weights = compute_class_weights(
                self.class_weight, dataset.classes, dataset.compute_class_totals()
            )
            weights_by_class = dict(zip(dataset.classes.tolist(), class_weights, strict=True))
            spec = replace(spec, class_weight=weights_by_class)
        test_weights = self._get_test_weights(dataset, class_weights)
        return spec, class_weights, self._route_metadata("fit", test_weights, params)

    def _get_test_weights(self, dataset: LocalDataset, class_weights: NDArray[Any] | None) -> Any:
        """`sample_weight * class_weight[y]`, unless a custom scorer accepts no weights."""
        if class_weights is None or not _accepts_sample_weight(self._get_scoring()):
            return dataset.weights
        return dataset.apply_class_weights(class_weights).weights

    def _fit_grid(
        self,
        validator: CrossValidator,
        spec: ModelSpecification,
        l1_ratios: NDArray[Any],
        callback_arguments: Any,
        dataset: LocalDataset,
        options: SolveOptions,
    ) -> None:
        """`callback_arguments` is (X, y, routed metadata), for scikit-learn's callbacks."""
        validator = replace(validator, dataset=dataset)
        grid = self._create_grid(dataset, spec, l1_ratios, options.device)
        search_result = validator.search(grid, options, self.refit, self.verbose)
        self._fit_selected_model(search_result, dataset, options.device, callback_arguments)

    def _run_search(
        self, dataset: LocalDataset, l1_ratios: NDArray[Any], search: Callable[..., None]
    ) -> Self:
        """Call `search` with `dataset` on the selected device, and with the `SolveOptions`."""

        def run_search() -> None:
            device = self._select_device(dataset, is_ridge=not l1_ratios.any())
            with self._explain_numeric_errors(dataset), isolate_torch_modes(device, dataset):
                prepared = self._prepare_dataset(dataset, device)
                self._validate_finite(prepared.X)  # a row may be in no training set
                search(prepared, SolveOptions(device, self.max_iter, self.n_jobs))

        return self._fit_with_cpu_fallback(run_search)

    def _create_grid(
        self,
        dataset: LocalDataset,
        spec: ModelSpecification,
        l1_ratios: NDArray[Any],
        device: torch.device,
    ) -> Grid:
        if grids := resolve_grid(self.alphas, self.Cs):
            return Grid(spec, l1_ratios, grids[0])
        training_set = TrainingSet(dataset, spec, device)
        return Grid(
            spec, l1_ratios, *compute_automatic_alphas(training_set, l1_ratios, self.max_iter)
        )

    def _fit_selected_model(
        self,
        search_result: SearchResult,
        dataset: LocalDataset,
        device: torch.device,
        callback_arguments: Any,
    ) -> None:
        """A refit starts at the optimum, and runs one iteration for its history and gap."""
        for failure in search_result.paths.convergence_failures:
            warn_unless_converged(failure, self._get_columns(), self.max_iter)
        alphas, model = search_result.grid.alphas, search_result.model
        self.alphas_, self.Cs_ = resolve_grid(self.alphas, self.Cs) or (alphas, 1 / alphas)
        self._set_selected_penalty(search_result.alpha_indices)
        l1_ratio = search_result.l1_ratio if self.alpha_ else 0.0
        spec = replace(search_result.grid.spec, alpha=self.alpha_, l1_ratio=l1_ratio)
        if self.refit:
            self._fit_exactly(dataset, spec, device, model, callback_arguments)
        else:
            with self._create_reporters(callback_arguments):
                trainer = ExactTrainer(TrainingSet(dataset, spec, device), model)
                self._set_attributes_from_result(trainer.create_result(model), 0)
        self._set_search_attributes(search_result)

    def _set_selected_penalty(self, indices: NDArray[Any]) -> None:
        """Average the grid at `indices`: over `Cs_` if `Cs` is set, else over `alphas_`."""
        self.alpha_: Any
        if is_unset(self.Cs):
            self.alpha_ = float(self.alphas_[indices].mean())
            self.C_ = 1 / self.alpha_ if self.alpha_ else np.inf
        else:
            self.C_ = float(self.Cs_[indices].mean())
            self.alpha_ = 1 / self.C_

    def score(
        self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: object
    ) -> float:
        """Compute the score that `scoring` names.

        Parameters
        ----------
        X : {array-like, sparse matrix, DataFrame, tensor} of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The true targets, as for `fit`.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the score.
        **params : dict
            With metadata routing enabled, the metadata for the scorer.

        Returns
        -------
        float
            The score, or for multilabel targets its mean over the labels.
        """
        y = join_row_values(X, y, "y")
        sample_weight = join_row_values(X, sample_weight, "sample_weight")
        routed_params = self._route_metadata("score", to_host(sample_weight), params)
        score_params = routed_params["scorer"]["score"]
        if self._get_link() is MultilabelLink:
            return score_labels(self, X, y, score_params)
        if not self._has_proportions():
            return float(
                get_scorer(self._get_scoring())(self, to_host(X), to_host(y), **score_params)
            )
        dataset = require_local(self._read_dataset(X, y, None, reset=False), "score")
        model = np.column_stack(self._get_dense_parameters())[None, None]
        return float(score_models(self._get_scoring(), model, dataset, score_params)[0, 0])

    def _holds_out_units(self, weights: NDArray[Any] | None) -> bool:
        return self.weight_type == "frequency" and weights is not None

    def _count_max_class(self, dataset: LocalDataset) -> Any:
        """The number of observations in the largest class."""
        weights = dataset.weights if self._holds_out_units(dataset.weights) else None
        return np.bincount(dataset.labels, weights).max()

    def _create_folds(
        self, cv: Any, X: Any, y: Any, dataset: LocalDataset, routed_params: Any
    ) -> list[Fold]:
        """Leave-one-out has none."""
        split_params, weights = routed_params["splitter"]["split"], dataset.weights
        is_choice_open = self.weight_type == "auto" and not (split_params or has_fixed_splits(cv))
        if is_choice_open and weights is not None and dataset.proportions is None:
            reject_frequency_table(dataset.X, dataset.labels, weights)
        if self._holds_out_units(weights) and not (
            "sample_weight" in routed_params["scorer"]["score"]
            and _accepts_sample_weight(self._get_scoring())
        ):
            raise ValueError("weight_type='frequency' needs a scorer that receives sample_weight.")
        if isinstance(cv, str):
            return []
        if self._holds_out_units(weights):
            return create_unit_folds(cv, y, weights, self.random_state, split_params)
        splits = check_cv(cv, y, classifier=True).split(X, y, **split_params)
        return create_row_folds(splits, dataset.shape[0])

    def _prepare_dataset(self, dataset: LocalDataset, device: torch.device) -> LocalDataset:
        """Move X to `device`, or make it sparse if it is mostly zeros, once for all folds."""
        if getattr(dataset.X, "is_cuda", False):
            record_gpu_use()  # X was read before `_fit_with_cpu_fallback` began
        X = move_if_memory_allows(dataset.X, device, len(dataset.classes))
        # A user's scorer must see a dense X if it was given one.
        allows_compression = (
            device == CPU and len(dataset.classes) == 2 and not callable(self.scoring)
        )
        compressed = compress_to_csr(X) if allows_compression else None
        return replace(dataset, X=X if compressed is None else compressed)

    def _get_l1_ratios(self) -> Any:
        return (0.0,) if self.l1_ratios is None else self.l1_ratios

    def _get_scoring(self) -> Any:
        return self.scoring or "accuracy"

    def _set_search_attributes(self, search_result: SearchResult) -> None:
        dtype = search_result.paths.models.dtype
        self.l1_ratios_ = search_result.grid.l1_ratios
        self.l1_ratio_: Any = search_result.l1_ratio
        self.scores_: Any = search_result.scores.astype(dtype)
        paths, feature_count = search_result.paths, self.n_features_in_
        self.coefs_paths_: Any = paths.models[1:, ..., : feature_count + self.fit_intercept]
        self.n_iter_, self.optimality_gaps_ = paths.n_iter[1:], paths.gaps[1:]
        self.coef_path_ = paths.models[0, ..., :feature_count]
        self.intercept_path_ = paths.models[0, ..., feature_count].copy()

    def _get_fold_scores(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """`l1_ratios_` and `scores_`, in the layout that this class documents."""
        return self.l1_ratios_, self.scores_

    def _get_fitted_penalty(self) -> tuple[float, float]:
        """If the attributes have an entry for each class or label, the first."""
        return float(np.ravel(self.alpha_)[0]), float(np.ravel(self.l1_ratio_)[0])

    def _get_label_penalties(self) -> list[tuple[float, float]]:
        return list(zip(self.alpha_.tolist(), self.l1_ratio_.tolist(), strict=True))

    def _create_spec(self, dataset: Dataset, y: Any = None) -> ModelSpecification:
        alpha, l1_ratio = self._get_fitted_penalty()
        return self._create_base_spec(alpha=alpha, l1_ratio=l1_ratio)

    @property
    def penalty(self) -> Any:
        """The selected penalty type. `SelectFromModel` derives its default threshold from it."""
        if not np.any(self.l1_ratio_):
            return "l2"
        return "l1" if np.all(self.l1_ratio_ == 1) else "elasticnet"

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how metadata reaches the splitter, the scorer and the callbacks.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
            The routing of `fit` and `score`.
        """
        splitter_mapping = MethodMapping().add(caller="fit", callee="split")
        scorer_mapping = MethodMapping().add(caller="fit", callee="score")
        scorer_mapping.add(caller="score", callee="score")
        router: MetadataRouter = CallbackSupportMixin.get_metadata_routing(self)
        router.add(splitter=self.cv, method_mapping=splitter_mapping)
        return router.add(scorer=get_scorer(self._get_scoring()), method_mapping=scorer_mapping)


def _accepts_sample_weight(scoring: Any) -> bool:
    parameters = inspect.signature(get_scorer(scoring)).parameters.values()
    return any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in parameters)
