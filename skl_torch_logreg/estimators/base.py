"""The estimators' base class: fitted attributes, the skorch net, and pickling."""

from ..lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from skorch.history import History
from torch import Tensor

from ..lazy_imports import TorchDevice
from ..nn.history import create_records
from ..nn.modules import LogisticModule
from ..nn.net import LogisticNet
from ..nn.training import Reporter, Training
from ..objective.family import Family
from ..objective.result import SolverResult
from ..operators.tensors import as_tensor
from ..problem.dataset import Dataset
from ..problem.devices import resolve_device
from ..problem.fallback import is_gpu_error, run_with_cpu_fallback
from ..problem.problem_set import ProblemSet
from ..problem.solve import solve
from ..problem.solve_options import SolveOptions
from ..problem.spec import ModelSpecification
from ..problem.trainer import ExactTrainer
from ..problem.training_set import Model
from ..sklearn_private import Interval, SklearnHooks, StrOptions
from .convergence import warn_unless_converged
from .conversion import CONVERSION_ROOT, convert_classifier
from .inputs import PER_FEATURE_PARAMETERS
from .mirror import LazyHistory, Mirror, MirroredAttribute, ModelArrays, compute_checksum, to_arrays
from .prediction import PredictionMixin
from .reporters import ProgressBar, SklearnCallbackReporter
from .serialization import restore_state, serialize_state

_LOGGER = logging.getLogger(__name__)

STOCHASTIC_SOLVERS = {"sgd", "adam"}
EXACT_SOLVERS = {
    "auto",
    "lbfgs",
    "liblinear",
    "newton-cd",
    "newton-cd-gram",
    "newton-cg",
    "newton-cholesky",
    "sag",
    "saga",
}


def format_type_error(model: Any, caller: str) -> str:
    if hasattr(model, "_grouping_parameter"):
        return f"{caller} treats the rows as independent, so it takes no {type(model).__name__}."
    hint = " Pass its best_estimator_." if hasattr(model, "best_estimator_") else ""
    return (
        f"{caller} takes an estimator from skl_torch_logreg, or a Pipeline that ends in one. "
        f"Got {type(model).__module__}.{type(model).__name__}.{hint}"
    )


class LogisticEstimator(PredictionMixin, SklearnHooks, ClassifierMixin, BaseEstimator, ABC):
    """Predictions use the NumPy attributes, which are synchronised with `module_` both ways."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "tol": [Interval(Real, 0, None, closed="left")],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "random_state": ["random_state"],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "verbose": ["verbose"],
        "device": [str, TorchDevice],
        **dict.fromkeys(PER_FEATURE_PARAMETERS, "no_validation"),  # validated against X
    }

    coef_ = MirroredAttribute()
    history_ = LazyHistory()

    @property
    def optimality_gap_(self) -> float:
        """A certified upper bound on `(objective - minimum) / objective`.

        It is NaN if the fit has no certificate, or if the coefficients have changed since.
        """
        if "optimality_gap_" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} has no attribute 'optimality_gap_'")
        is_unchanged = self._checksum == compute_checksum(*self._get_dense_parameters())
        return self.__dict__["optimality_gap_"] if is_unchanged else math.nan

    def _set_coefficients(self, coef: NDArray[Any], intercept: NDArray[Any], gap: float) -> None:
        self.__dict__.pop("_mirror", None)
        self.__dict__.update(self._create_fitted_attributes(coef, intercept), optimality_gap_=gap)
        self._checksum = compute_checksum(coef, intercept)

    @abstractmethod
    def _create_spec(self, dataset: Dataset, y: Any = None) -> ModelSpecification:
        """The model to fit to `y`, or without `y`, the model that was fitted."""

    @abstractmethod
    def _create_fitted_attributes(
        self, coef: NDArray[Any], intercept: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
        """The inverse of `_get_affine_parameters`: the fitted attributes, by name."""

    @abstractmethod
    def _create_module(self, coef: Tensor, intercept: Tensor) -> LogisticModule: ...

    # Fitting

    def _supports_batch_fit(self) -> bool:
        """Whether `fit_many` may use the batch solver instead of calling `fit`."""
        return False

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore the previous attributes if the fit raises or is interrupted."""
        self._sync_from_module()
        previous_state = dict(vars(self))
        self._record_fit_params()
        try:
            yield
        except BaseException:
            self.__dict__ = previous_state | self._get_callback_state()  # needed for teardown
            raise

    def _fit_with_cpu_fallback(self, fit: Callable[[], None]) -> Self:
        """Call `fit`. After a GPU failure, retry on the CPU if `device` allows it."""

        def fit_atomically() -> None:
            with self._rollback_on_error():
                fit()

        run_with_cpu_fallback(self.device, fit_atomically)
        return self

    def _select_device(
        self, dataset: Dataset, is_ridge: bool, minibatch_count: int = 1
    ) -> torch.device:
        output_count = Family.select(len(dataset.classes), self._is_ordinal).output_count
        device = resolve_device(
            self.device, dataset.X, output_count, minibatch_count, allows_float32=is_ridge
        )
        self.device_ = str(device)
        return device

    def _create_callback_reporter(self, X: Any, y: Any, metadata: Any) -> SklearnCallbackReporter:
        context = self._create_callback_context(max(self.max_iter, 1) + 1)
        return SklearnCallbackReporter(
            context, self._create_fitted_attributes, metadata, estimator=self, X=X, y=y
        )

    @contextmanager
    def _create_reporters(self, callback_arguments: Any) -> Iterator[list[Reporter]]:
        with ExitStack() as stack:
            reporters: list[Reporter] = []
            if self.verbose and callback_arguments is not None:
                reporters.append(bar := ProgressBar(self.max_iter))
                stack.callback(bar.close)
            if callback_arguments is None or not self._has_sklearn_callbacks():
                yield reporters
                return
            callback_reporter = self._create_callback_reporter(*callback_arguments)
            yield [*reporters, callback_reporter]
            callback_reporter.close()

    def _set_attributes_from_training(
        self, training: Training, net: LogisticNet | None = None
    ) -> Any:
        """Set the fitted attributes. An exact fit returns its result, and warns if it failed."""
        trainer, history, result = training.trainer, training.history, None
        model = trainer.get_model() if net is None else net.module_.get_parameters()
        if isinstance(trainer, ExactTrainer):
            result = trainer.create_result(model if net or not trainer.solver.values else None)
            if not training.is_stopped:
                warn_unless_converged(result, self._get_columns(), self.max_iter)
            self._set_attributes_from_result(result, 0)
        else:
            self._set_coefficients(*to_arrays(model), math.nan)
            self.solver_ = self.solver if self.solver in STOCHASTIC_SOLVERS else "adam"
        self.history_ = history
        self.n_iter_ = np.array([training.record["epoch"] if history else 0], dtype=np.int32)
        if net is not None:
            self._mirror = Mirror(net.module_, net)
        return result

    def _set_attributes_from_result(self, result: SolverResult, row_count: int) -> None:
        _LOGGER.debug("%s", result)
        self._set_coefficients(result.coef, result.intercept, result.gap)
        self.__dict__.update(
            solver_=result.methods[-1].solver,
            history_=(result.losses, row_count),
            n_iter_=np.array([result.iteration_count], np.int32),
        )

    def _fit_exactly(
        self,
        dataset: Dataset,
        spec: ModelSpecification,
        device: torch.device,
        start: Model | None,
        callback_arguments: Any,
    ) -> None:
        """`callback_arguments` is (X, y, routed metadata), or None to report no progress."""
        has_callbacks = callback_arguments is not None and self._has_sklearn_callbacks()

        def train(trainer: ExactTrainer) -> Any:
            trainer.solver.allows_continuation = not has_callbacks  # for early stopping
            history = History(create_records(trainer.get_losses(), dataset.shape[0]))
            epoch_count, decide = self.max_iter - len(history), self._compute_decision_function
            with self._create_reporters(callback_arguments) as reporters:
                training = Training(trainer, epoch_count, decide, reporters, None, history)
                training.run()
                return self._set_attributes_from_training(training)

        problems = ProblemSet.from_dataset(dataset, spec)
        solve_problem = partial(solve, problems, spec, np.array([spec.alpha]), starts=start)
        options = SolveOptions(device, self.max_iter, train=train, needs_iterates=has_callbacks)
        with self._explain_numeric_errors(dataset):
            solutions = solve_problem(options)
        result = solutions.get_result(0, 0)
        if not solutions.is_certified_in_batch(0, 0):  # `train` has set the other attributes
            self._set_coefficients(result.coef, result.intercept, result.gap)
            return
        self._set_attributes_from_result(result, dataset.shape[0])
        if has_callbacks:
            self._replay_iterations(
                lambda max_iter: solve_problem(SolveOptions(device, max_iter)).get_result(0, 0),
                self._create_callback_reporter(*callback_arguments),
                dataset.shape[0],
            )
        if self.verbose and callback_arguments is not None:
            ProgressBar(self.max_iter).replay(self.history_)

    def _replay_iterations(
        self,
        refit: Callable[[int], SolverResult],
        reporter: SklearnCallbackReporter,
        row_count: int,
    ) -> None:
        """Kernels cannot run callbacks, so each iterate is recomputed by a truncated fit."""

        def get_model(iteration_count: int) -> ModelArrays:
            if iteration_count == 0:
                coef, intercept = self._get_dense_parameters()
                return np.zeros_like(coef), np.zeros_like(intercept)
            result = refit(iteration_count)
            return result.coef, result.intercept

        for iteration in range(1, self.n_iter_[0] + 1):
            reporter.begin_iteration(partial(get_model, iteration - 1))
            if reporter.end_iteration(partial(get_model, iteration)):
                self._set_attributes_from_result(refit(iteration), row_count)
                break
        reporter.close()

    # The module and the net

    @property
    def module_(self) -> LogisticModule:
        """A plain torch module that maps raw features to `decision_function`'s scores."""
        return self._get_synced_mirror().module

    @property
    def net_(self) -> LogisticNet:
        """The skorch net around `module_`."""
        mirror = self._get_synced_mirror()
        if mirror.net is None:
            history = getattr(self, "history_", History())
            mirror.net = LogisticNet.from_module(mirror.module, self.classes_)
            mirror.net.history, mirror.net.has_proportions = history, self._has_proportions()
        return mirror.net

    def _get_synced_mirror(self) -> Mirror:
        check_is_fitted(self)
        arrays = self._get_dense_parameters()
        if "_mirror" not in vars(self) or not self._mirror.try_write(arrays):
            self._mirror = run_with_cpu_fallback(
                self.device,
                lambda: Mirror(
                    self._copy_to_module(self._get_model_tensors(), self._get_model_device())
                ),
            )
        return self._mirror

    def _copy_to_module(self, model: Model, device: torch.device) -> LogisticModule:
        with torch.inference_mode(False):
            return self._create_module(*(tensor.to(device, copy=True) for tensor in model))

    def _sync_from_module(self) -> None:
        if (mirror := self.__dict__.get("_mirror")) is None:
            return
        if mirror.net is not None:
            self.__dict__["history_"] = mirror.net.history
        try:
            changed_arrays = mirror.read_changes()
        except Exception as error:
            if not is_gpu_error(error) or getattr(self, "device_", "cpu") == "cpu":
                raise
            del self.__dict__["_mirror"]  # e.g. after a fork; the NumPy attributes stay valid
            return
        if changed_arrays is not None:
            self.__dict__.update(self._create_fitted_attributes(*changed_arrays))

    def _get_dense_parameters(self) -> ModelArrays:
        coef, intercept = self._get_affine_parameters()
        coef = coef.toarray() if issparse(coef) else coef
        return coef, np.resize(intercept, max(len(coef), len(intercept))).astype(coef.dtype)

    def _get_model_tensors(self) -> Model:
        coef, intercept = self._get_dense_parameters()
        return as_tensor(coef), as_tensor(intercept)

    # scikit-learn's and Python's protocols

    def __dir__(self) -> list[str]:
        # Tools that list the fitted attributes must not find any before the fit.
        hidden = {name for name in dir(type(self)) if name.endswith("_") and name[0] != "_"}
        hidden -= {*vars(self), *(("net_", "module_") if self.__sklearn_is_fitted__() else ())}
        return [name for name in super().__dir__() if name not in hidden]

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = ClassifierMixin.__sklearn_tags__(self)  # skips scikit-learn's solver limits
        tags.input_tags.sparse = tags.classifier_tags.multi_class = True
        tags.array_api_support = False
        return tags

    def __copy__(self) -> Self:
        self._sync_from_module()
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = {
            name: value for name, value in vars(self).items() if name != "_mirror"
        }
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if CONVERSION_ROOT.get() is not None:
            return convert_classifier(self)
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__setstate__(deepcopy(self.__getstate__(), memo))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        self._sync_from_module()
        state = {name: value for name, value in vars(self).items() if name != "_checksum"}
        if "optimality_gap_" in state:
            state["optimality_gap_"] = self.optimality_gap_
        return serialize_state(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(restore_state(state, self._get_defaults()))
        if "optimality_gap_" in self.__dict__:
            self._checksum = compute_checksum(*self._get_dense_parameters())
            if "_fit_params" not in state:  # formats 1 and 3
                self._record_fit_params()
