"""A cross-validated search for each label of a multilabel target, solved in shared batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from ..operators.placement import Matrix
from ..problem.dataset import LocalDataset
from ..problem.features import require_in_process, to_solver_matrix
from ..problem.grids import get_grid_size
from ..problem.path import Grid, solve_paths
from ..problem.solve_options import SolveOptions
from .fold_scores import score_models
from .folds import Fold
from .one_vs_rest import BinaryLabels, LabelModels, copy_as_binary
from .reporters import track_progress
from .search import CrossValidator, require_path_memory, score_label_paths
from .search_parameters import resolve_grid

MAX_CHUNK_ENTRIES = 2**22  # in the weights and the paths of the labels that are solved together
# The position of each attribute's alpha axis, if it has one.
_LABEL_ATTRIBUTES = {
    **dict.fromkeys(("alpha_", "C_", "l1_ratio_")),
    **dict.fromkeys(("alphas_", "Cs_", "scores_", "n_iter_", "optimality_gaps_"), -1),
    **dict.fromkeys(("coef_path_", "coefs_paths_"), -3),
    "intercept_path_": -2,
}


class _BinarySearch(NamedTuple):
    """One label's search. It runs on a copy of the estimator, so it equals a binary `fit`."""

    estimator: Any
    validator: CrossValidator
    grid: Grid


@dataclass
class LabelSearch:
    estimator: Any
    labels: BinaryLabels
    folds: list[Fold]
    l1_ratios: NDArray[Any]
    params: dict[str, Any]  # the metadata that `fit` received

    def run(self, callback_arguments: Any, dataset: LocalDataset, options: SolveOptions) -> None:
        """Set the estimator's fitted attributes. Constant labels are not searched."""
        estimator, X, callback_reporter = self.estimator, dataset.X, None
        if estimator._has_sklearn_callbacks():
            callback_reporter = estimator._create_callback_reporter(*callback_arguments)
        models = LabelModels(estimator, X, self.labels)
        ones = np.ones(get_grid_size(self.l1_ratios))
        alphas, Cs = resolve_grid(estimator.alphas, estimator.Cs) or (ones, ones)
        attributes = self._create_constant_attributes(models.coef, models.intercept, alphas, Cs)
        path_entries = len(alphas) * len(self.l1_ratios) * X.shape[1]
        chunk_size = MAX_CHUNK_ENTRIES // ((len(self.folds) + 1) * (X.shape[0] + path_entries))
        with track_progress(len(models.indices), estimator.verbose) as update_progress:
            for chunk in models.split_indices(chunk_size):
                searches = [self._create_search(X, k, models, options.device) for k in chunk]
                for label, model in _fit_searches(searches, chunk.tolist(), models, options):
                    _store_label(attributes, label, model)
                    models.add(label, model)
                    update_progress()
        vars(estimator).update(attributes, l1_ratios_=self.l1_ratios)
        models.store()
        if callback_reporter is not None:
            callback_reporter.close()

    def _create_search(
        self, X: Matrix, label: int, models: LabelModels, device: torch.device
    ) -> _BinarySearch:
        estimator = copy_as_binary(self.estimator, **models.get_priors(label))
        dataset = self.labels.create_dataset(X, label)
        spec, class_weights, routed_params = estimator._configure_search(dataset, self.params)
        if class_weights is not None and not class_weights.all():
            raise ValueError(
                "class_weight must be positive for both 0 and 1, or no label has two classes. "
                f"Got class_weight={estimator.class_weight}."
            )
        scoring, score_params = estimator._get_scoring(), routed_params["scorer"]["score"]
        validator = CrossValidator(dataset, class_weights, self.folds, scoring, score_params)
        validator.validate_test_weights()
        grid = estimator._create_grid(dataset, spec, self.l1_ratios, device)
        return _BinarySearch(estimator, validator, grid)

    def _create_constant_attributes(
        self, coef: NDArray[Any], intercept: NDArray[Any], alphas: NDArray[Any], Cs: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
        """`_LABEL_ATTRIBUTES` for constant labels: no scores, and the first point of the grid."""
        (label_count, feature_count), fold_count = coef.shape, len(self.folds)
        grid_shape = len(self.l1_ratios), len(alphas)
        fit_count = label_count * (fold_count + 1) * len(self.l1_ratios) * len(alphas)
        require_path_memory(fit_count, 2, feature_count)
        models = np.column_stack((coef, intercept))[:, None, None, None]
        paths = np.tile(models, (1, *grid_shape, 1, 1))
        width = feature_count + self.estimator.fit_intercept
        score_shape = label_count, fold_count, *grid_shape
        return {
            "alpha_": np.full(label_count, alphas[0]),
            "C_": np.full(label_count, Cs[0]),
            "l1_ratio_": np.full(label_count, self.l1_ratios[0]),
            "alphas_": np.tile(alphas, (label_count, 1)),
            "Cs_": np.tile(Cs, (label_count, 1)),
            "scores_": np.full(score_shape, np.nan, coef.dtype),
            "n_iter_": np.zeros(score_shape, np.int32),
            "optimality_gaps_": np.full(score_shape, np.nan),
            "coefs_paths_": paths[:, None, ..., :width].repeat(fold_count, 1),
            "coef_path_": paths[..., :-1],
            "intercept_path_": paths[..., -1].copy(),
        }


def _fit_searches(
    searches: list[_BinarySearch], labels: list[int], models: LabelModels, options: SolveOptions
) -> Iterator[tuple[int, Any]]:
    """Solve the searches together, and yield each label with its fitted estimator."""
    _, validators, grids = map(list, zip(*searches, strict=True))
    datasets = [validator.dataset for validator in validators]
    all_paths = solve_paths(datasets, grids, validators[0].get_row_sets(), options)
    all_scores = score_label_paths(validators, all_paths, options.thread_count)
    for index, (estimator, validator, grid) in enumerate(searches):
        with models.warnings.collect(labels[index]):
            result = validator.select(
                grid, all_paths[index], all_scores[index], options, estimator.refit
            )
            estimator._fit_selected_model(result, validator.dataset, options.device, None)
        yield labels[index], estimator


def _store_label(attributes: dict[str, NDArray[Any]], label: int, model: Any) -> None:
    """Automatic grids differ in length, so the shorter ones repeat their last point."""
    for name, axis in _LABEL_ATTRIBUTES.items():
        values = getattr(model, name)
        if axis is not None and values.shape[axis] != attributes[name].shape[axis]:
            indices = np.arange(max(values.shape[axis], attributes[name].shape[axis]))
            if len(indices) > attributes[name].shape[axis]:
                attributes[name] = attributes[name].take(indices, axis, mode="clip")
            values = values.take(indices, axis, mode="clip")
        attributes[name][label] = values


def extract_label(estimator: Any, label: int) -> Any:
    """A binary estimator with one label's coefficients, paths and scores."""
    binary = copy_as_binary(estimator)
    vars(binary).update({name: getattr(estimator, name)[label] for name in _LABEL_ATTRIBUTES})
    coef, intercept = estimator._get_dense_parameters()
    binary._set_coefficients(coef[[label]], intercept[[label]], np.nan)
    return binary


def score_labels(estimator: Any, X: Any, y: Any, score_params: dict[str, Any]) -> float:
    """The mean of the labels' binary scores, without those that are NaN."""
    check_is_fitted(estimator)
    matrix = estimator._read_features(require_in_process(X, "score"), reset=False)
    matrix = to_solver_matrix(matrix)
    estimator._validate_finite(matrix)
    labels = BinaryLabels.from_indicator_matrix(y, None, matrix.shape[0], None)
    models = np.column_stack(estimator._get_dense_parameters())[:, None, None, None]
    if len(labels.classes) != len(models):
        raise ValueError(
            f"y has {len(labels.classes)} labels, but the model was fitted to {len(models)}."
        )
    scoring = estimator._get_scoring()
    scores = np.array(
        [
            score_models(scoring, model, labels.create_dataset(matrix, label), score_params)
            for label, model in enumerate(models)
        ]
    )
    return np.nan if np.isnan(scores).all() else float(np.nanmean(scores))
