"""The problem that a fitted estimator solved, rebuilt on the CPU in float64."""

import math
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ...estimators.base import LogisticEstimator
from ...objective.errors import OutOfRangeError
from ...objective.penalty import Penalty
from ...operators.data import LocalData
from ...operators.shard import Point
from ...problem.dataset import LocalDataset, require_local
from ...problem.devices import CPU
from ...problem.spec import ModelSpecification
from ...problem.training_set import TrainingSet
from ...solvers.objective import Objective, State
from .likelihood import Likelihood


@dataclass(eq=False)
class _PriorObjective(Objective):
    """`evaluate` takes the parameters themselves, not their differences from the prior."""

    differences: Objective
    prior: torch.Tensor

    @classmethod
    def from_differences(cls, objective: Objective, prior: torch.Tensor) -> Objective:
        bounds = objective.penalty.bounds
        penalty = replace(
            objective.penalty, bounds=bounds and (bounds[0] + prior, bounds[1] + prior)
        )
        data = cast(LocalData, objective.data)
        shard = replace(data.shard, loss=replace(data.shard.loss, offsets=None))
        return cls(replace(data, shard=shard), penalty, objective, prior)

    def evaluate(self, params: torch.Tensor) -> State:
        return replace(self.differences.evaluate(params - self.prior), point=Point(params))


class Fit:
    """`params` are the solvers', for centred columns. Sums are in units of `weight_unit`."""

    def __init__(
        self, estimator: LogisticEstimator, dataset: LocalDataset, spec: ModelSpecification
    ) -> None:
        self.estimator = estimator
        self.dataset = dataset
        self.spec = spec
        # Empty columns are kept, since each has a row in the table.
        training_set = TrainingSet(dataset, spec, CPU, keeps_columns=True)
        self._family = training_set.family
        self.weight_unit = training_set.weight_unit
        self.n_observations = float(dataset.compute_class_totals().sum())
        self.is_class_weighted = bool(
            (training_set.class_weights[dataset.compute_class_totals() > 0] != 1).any()
        )
        ordered_classes = (
            dataset.classes if spec.ranks is None else dataset.classes[spec.ranks.argsort()]
        )
        self.classes = ordered_classes[training_set.is_present].tolist()
        self.default_tolerance = training_set.create_tolerance(
            replace(spec, tol=ModelSpecification.tol)
        )
        objective = training_set.objective.with_dtype(torch.float64)
        params = training_set.compute_initial_params(estimator._get_model_tensors())
        self.prior: NDArray[Any] | float = 0.0  # the mean of the normal prior
        if (prior := training_set.prior) is not None:
            objective, params = _PriorObjective.from_differences(objective, prior), params + prior
            self.prior = prior.numpy()
        self._set_objective(objective, params)

    def with_objective(self, objective: Objective, params: torch.Tensor) -> "Fit":
        """Return a copy with another `objective` and `params`, on the same dataset."""
        other = copy(self)
        other._set_objective(objective, params)
        return other

    def _set_objective(self, objective: Objective, params: torch.Tensor) -> None:
        self.objective = objective
        self.params = params
        penalty = objective.penalty
        self.data = cast(LocalData, objective.data)
        self.is_free = np.ones(len(self.params), bool)
        if penalty.bounds is not None:
            self.is_free = torch.ne(*penalty.bounds).numpy()
        self.ridge = np.where(self.is_free, penalty.ridge.numpy(), 0.0)
        self.likelihood = Likelihood.from_params(self.data, self.params)
        self.state = self.objective.evaluate(self.params)
        if not self.state.gradient.isfinite().all() or math.isnan(self.state.value):
            raise OutOfRangeError

    def compute_null_params(self) -> torch.Tensor:
        """The parameters of the model that predicts the same probabilities for every row."""
        return replace(
            self.objective, penalty=Penalty(self.objective.penalty.ridge)
        ).compute_null_params()

    def count_equation_params(self, rank: int) -> int:
        """Count how many of the `rank` identified parameters belong to one log-odds equation."""
        equation_count = len(self.classes) - 1
        if self.family == "ordinal":  # the equations share their slopes
            return rank - equation_count + 1
        return math.ceil(rank / equation_count)

    @property
    def is_penalized(self) -> bool:
        return bool(self.ridge.any())

    @property
    def family(self) -> str:
        return "ordinal" if self.spec.ranks is not None else self._family.name


def read_training_dataset(
    model: LogisticEstimator, X: Any, y: Any, sample_weight: Any
) -> LocalDataset:
    dataset = require_local(model._read_dataset(X, y, sample_weight, reset=False), "summarize")
    classes = np.asarray(model.classes_).tolist()
    feature_count = model._get_columns().count
    if dataset.classes.tolist() != classes or dataset.shape[1] != feature_count:
        raise ValueError(
            f"The model was not fitted to this data: its classes are {classes[:10]} and it has "
            f"{feature_count} features, but y has {dataset.classes[:10].tolist()} and X "
            f"{dataset.shape[1]}."
        )
    return dataset
