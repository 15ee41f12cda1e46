"""The problem that a fitted estimator solved, rebuilt on the CPU in float64."""

import math
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...estimators.base import LogisticEstimator
from ...objective.errors import OutOfRangeError
from ...operators.data import LocalData
from ...problem.dataset import LocalDataset, require_local
from ...problem.devices import CPU
from ...problem.spec import ModelSpecification
from ...problem.training_set import TrainingSet
from ...solvers.objective import Objective
from .likelihood import Likelihood


class Fit:
    """`params` are for centred columns. Sums are in units of `weight_unit`.

    `objective` and `state` take the differences of `params` from `prior`, the prior's mean.
    """

    def __init__(
        self, estimator: LogisticEstimator, dataset: LocalDataset, spec: ModelSpecification
    ) -> None:
        self.estimator = estimator
        self.dataset = dataset
        self.spec = spec
        self.weights = np.ones(dataset.shape[0]) if dataset.weights is None else dataset.weights
        # Empty columns are kept, since each has a row in the table.
        training_set = TrainingSet(dataset, spec, CPU, keeps_columns=True)
        self.family = "ordinal" if training_set.is_ordinal else training_set.family.name
        self.weight_unit = training_set.weight_unit
        class_totals = dataset.compute_class_totals()
        self.n_observations = float(class_totals.sum())
        self.is_class_weighted = bool((training_set.class_weights[class_totals > 0] != 1).any())
        ordered_classes = (
            dataset.classes if spec.ranks is None else dataset.classes[spec.ranks.argsort()]
        )
        self.classes = ordered_classes[training_set.is_present].tolist()
        self.default_tolerance = training_set.create_tolerance(
            replace(spec, tol=ModelSpecification.tol)
        )
        objective = training_set.objective.with_dtype(torch.float64)
        params = training_set.compute_initial_params(estimator._get_model_tensors())
        self._set_objective(objective, params, training_set.prior)

    def with_objective(self, objective: Objective, params: Tensor) -> "Fit":
        """Return a copy with another `objective` and `params`, on the same dataset."""
        other = copy(self)
        other._set_objective(objective, params, None)
        return other

    def _set_objective(self, objective: Objective, params: Tensor, prior: Tensor | None) -> None:
        self.objective = objective
        self.prior = torch.zeros_like(params) if prior is None else prior
        self.params = params + self.prior
        penalty = objective.penalty
        self.data = cast(LocalData, objective.data)
        self.is_free = np.ones(len(self.params), bool)
        if penalty.bounds is not None:
            self.is_free = torch.ne(*penalty.bounds).numpy()
        self.ridge = np.where(self.is_free, penalty.ridge.numpy(), 0.0)
        self.is_penalized = bool(self.ridge.any())
        self.likelihood = Likelihood.from_params(self.data.shard, self.params)
        self.state = objective.evaluate(params)
        if not self.state.gradient.isfinite().all() or math.isnan(self.state.value):
            raise OutOfRangeError

    def count_equation_params(self, rank: int) -> int:
        """Count how many of the `rank` identified parameters belong to one log-odds equation."""
        equation_count = len(self.classes) - 1
        if self.family == "ordinal":  # the equations share their slopes
            return rank - equation_count + 1
        return math.ceil(rank / equation_count)


def read_training_dataset(
    model: LogisticEstimator, X: Any, y: Any, sample_weight: Any, caller: str
) -> LocalDataset:
    dataset = require_local(model._read_dataset(X, y, sample_weight, reset=False), caller)
    classes = np.asarray(model.classes_).tolist()
    feature_count = model._get_columns().count
    if dataset.classes.tolist() != classes or dataset.shape[1] != feature_count:
        raise ValueError(
            f"The model was not fitted to this data: its classes are {classes[:10]} and it has "
            f"{feature_count} features, but y has {dataset.classes[:10].tolist()} and X "
            f"{dataset.shape[1]}."
        )
    return dataset
