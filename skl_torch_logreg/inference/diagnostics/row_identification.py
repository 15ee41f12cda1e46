"""Finding the rows whose logits the other rows do not determine."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ...objective.layout import Layout
from ...operators.data import LocalData
from ...operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ...problem.leave_one_out import MAX_EXPLICIT_PARAMETERS
from ...problem.training_set import TrainingSet
from ...solvers.generalized_inverse import GeneralizedInverse
from ...solvers.leverage import compute_logit_covariances

_MIN_CANDIDATE_LEVERAGE = 0.99


def find_unidentified_rows(training_set: TrainingSet, leverages: NDArray[Any]) -> NDArray[Any]:
    """Return a mask of the rows outside the span of the other rows, in the unpenalised columns.

    The fit's `leverages` are inexact where it saturates, as it does at such a row. They are used
    only if there are too many unpenalised columns for a Gram matrix.
    """
    data = cast(LocalData, training_set.objective.with_dtype(torch.float64).data)
    column_indices = _find_unpenalized_columns(training_set)
    if not len(column_indices):
        return np.zeros(len(leverages), bool)
    if len(column_indices) > MAX_EXPLICIT_PARAMETERS:
        return leverages > _MIN_CANDIDATE_LEVERAGE * max(data.layout.output_count - 1, 1)
    design = data.shard.design
    if len(column_indices) < design.shape[1]:
        design = design.select_columns(column_indices)
    is_free = np.append(np.ones(len(column_indices), bool), training_set.spec.has_free_intercept)
    has_weight = data.shard.loss.apply_sample_weight(torch.ones(len(leverages), 1).double()) > 0

    def invert_gram(is_included: torch.Tensor) -> GeneralizedInverse:
        return GeneralizedInverse(design.compute_grams(is_included.double())[0].numpy(), is_free)

    root = torch.from_numpy(invert_gram(has_weight).root)
    layout = Layout(design.shape[1], 1, 1)
    row_slices = split_range(len(leverages), MAX_SCRATCH_ENTRIES // len(is_free))
    norms = [
        compute_logit_covariances(design.select_rows(part), layout, root) for part in row_slices
    ]
    is_candidate = (torch.cat(norms)[:, 0] > _MIN_CANDIDATE_LEVERAGE) & has_weight
    is_unidentified = is_candidate[:, 0].numpy().copy()
    if is_unidentified.any():  # an outlier also has a leverage near 1, but lies in the span
        rows = design.select_rows(is_candidate.nonzero()[:, 0]).to_dense(torch.float64).numpy()
        contrasts = csr_array(np.column_stack((rows, np.ones(len(rows)))))
        inverse = invert_gram(has_weight & ~is_candidate)
        is_unidentified[is_unidentified] = inverse.find_undetermined(contrasts)
    return is_unidentified


def _find_unpenalized_columns(training_set: TrainingSet) -> torch.Tensor:
    """Return their indices among the solver's columns, without those that equal bounds fix."""
    spec = training_set.spec
    is_unpenalized = np.full(training_set.feature_count, spec.alpha == 0)
    if spec.penalty_factor is not None:
        is_unpenalized |= spec.penalty_factor == 0
    if spec.bounds is not None:
        is_unpenalized &= np.not_equal(*spec.bounds)
    mask = torch.from_numpy(is_unpenalized)
    return (mask if training_set.columns is None else mask[training_set.columns]).nonzero()[:, 0]
