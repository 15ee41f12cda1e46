"""Scoring a fold's models on its test rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import get_scorer
from torch import Tensor

from ..lazy_imports import to_host
from ..nn.modules import compute_accuracies, gather_at_targets
from ..objective.links import LogisticLink
from ..operators.logits import compute_model_logits
from ..operators.placement import Matrix
from ..operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ..problem.dataset import LocalDataset
from ..sklearn_private import bind_class_labels
from .classifier import TorchLogisticClassifier


def score_models(
    scoring: Any, models: NDArray[Any], test_set: LocalDataset, params: dict[str, Any]
) -> NDArray[Any]:
    """One score per model. `models` has the layout of `Paths.models[set_index]`."""
    flat_models = models.reshape(-1, *models.shape[2:])
    if is_row_metric(scoring, params):
        weights = [params.get("sample_weight")]
        scores = average_row_metric(scoring, models[None], test_set.X, [test_set.targets], weights)
    else:
        scores = _score_with_sklearn(scoring, flat_models, test_set, params)
    return scores.reshape(models.shape[:2])


def _compute_log_likelihoods(decision: Tensor, targets: Tensor) -> Tensor:
    min_log_probability = np.log(
        torch.finfo(decision.dtype).eps
    )  # where scikit-learn's log_loss clips
    return gather_at_targets(
        LogisticLink.compute_log_probabilities(decision).clamp_min_(min_log_probability), targets
    ).double()


# scikit-learn's metrics spend longer validating input than a warm-started fit takes.
_ROW_METRICS = {"neg_log_loss": _compute_log_likelihoods, "accuracy": compute_accuracies}


def is_row_metric(scoring: Any, params: dict[str, Any]) -> bool:
    """Whether `average_row_metric` can replace the scorer that would receive `params`."""
    return isinstance(scoring, str) and scoring in _ROW_METRICS and set(params) <= {"sample_weight"}


def average_row_metric(
    scoring: str, models: NDArray[Any], X: Matrix, targets: list[NDArray[Any]], weights: list[Any]
) -> NDArray[Any]:
    """Score the grid of models `models[i]` on `targets[i]`. `weights[i]` may be None."""
    row_count, flat_models = X.shape[0], models.reshape(-1, *models.shape[3:])
    target_indices = np.arange(len(models)).repeat(len(flat_models) // len(models))
    target_matrix = np.stack(targets, 1)
    weight_matrix = np.column_stack([np.ones(row_count) if w is None else w for w in weights])
    group_size, scores = MAX_SCRATCH_ENTRIES // 2 // (row_count * flat_models.shape[1]), []
    for part in split_range(len(flat_models), group_size):
        indices = target_indices[part]
        row_scores = _score_rows(
            _ROW_METRICS[scoring], flat_models[part], X, target_matrix.take(indices, 1)
        )
        scores.append(np.average(row_scores, 0, weight_matrix.take(indices, 1)))
    return np.concatenate(scores).reshape(models.shape[:3])


def _score_rows(
    metric: Callable[[Tensor, Tensor], Tensor],
    models: NDArray[Any],
    X: Matrix,
    targets: NDArray[Any],
) -> NDArray[Any]:
    """Shape (n_rows, n_models), like the leading axes of `targets`, from one matrix product."""
    decision = LogisticLink.compute_decision(compute_model_logits(X, models).flatten(0, 1))
    return metric(decision, torch.from_numpy(targets).flatten(0, 1)).view(-1, len(models)).numpy()


def _score_with_sklearn(
    scoring: Any, models: NDArray[Any], test_set: LocalDataset, params: dict[str, Any]
) -> NDArray[Any]:
    scorer = bind_class_labels(get_scorer(scoring), test_set.classes)
    if test_set.proportions is not None and isinstance(scoring, str):
        weights = params.get("sample_weight")
        test_set = replace(test_set, weights=None if weights is None else np.asarray(weights))
        test_set = test_set.expand_proportions()[0]  # scikit-learn's metrics need labels
        params = params | {"sample_weight": test_set.weights}
    X, y, scores = to_host(test_set.X), test_set.y, []
    for model in models:
        estimator = TorchLogisticClassifier()
        estimator.classes_ = test_set.classes
        estimator.coef_ = model[:, :-1]
        estimator.intercept_ = model[:, -1]
        scores.append(scorer(estimator, X, y, **params))
    return np.array(scores, dtype=float)
