"""The leverage of rows and clusters, which makes a sandwich estimator understate variances."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ...solvers.leverage import compute_hat_matrices, compute_logit_covariances
from ..model.identification import Identification
from .sampling_design import SamplingDesign

_SINGULARITY_TOLERANCE = 1e-8


def compute_jackknife_residuals(
    identification: Identification, sampling: SamplingDesign
) -> NDArray[Any]:
    """For HC3, approximate each row's residual under the fit without that row.

    With one logit that is r / (1 - h), for a leverage h. With several, h is a small matrix.
    """
    likelihood = identification.likelihood
    shard = likelihood.shard
    root = torch.from_numpy(identification.inverse.root)
    residuals = likelihood.compute_residuals()
    unit_loss = shard.loss.with_weights(torch.from_numpy(sampling.compute_unit_fractions()))
    row_count, logit_count = residuals.shape
    entries_per_row = max(logit_count * root.shape[1], logit_count**2, shard.design.shape[1])
    for rows in split_range(row_count, MAX_SCRATCH_ENTRIES // entries_per_row):
        covariances = compute_logit_covariances(shard.design.select_rows(rows), shard.layout, root)
        curvature = unit_loss.select_rows(rows).compute_curvature(likelihood.logits[rows])
        complement = np.eye(logit_count) - compute_hat_matrices(curvature, covariances).numpy()
        if (determinants := np.linalg.det(complement)).min() < _SINGULARITY_TOLERANCE:
            raise ValueError(
                f"cov_type='HC3' is undefined, since row {rows.start + determinants.argmin()} "
                "alone determines a coefficient. Merge its level with another, or use 'HC1'."
            )
        residuals[rows] = np.linalg.solve(complement, residuals[rows, :, None])[..., 0]
    return residuals


def find_single_cluster_directions(
    identification: Identification, sampling: SamplingDesign
) -> NDArray[Any]:
    """Find the directions that change the logits of one cluster only, such as its indicator's.

    At the optimum every cluster's gradient is zero along them, so their sandwich variance is zero.
    """
    partitions = [clusters.codes[sampling.subpopulation] for clusters in sampling.clusterings]
    if not partitions and sampling.dataset.proportions is not None:
        partitions = [np.arange(sampling.dataset.shape[0])]
    directions = [_find_partition_directions(identification, codes) for codes in partitions]
    return np.hstack([identification.inverse.root[:, :0], *directions])


def _find_partition_directions(identification: Identification, codes: NDArray[Any]) -> NDArray[Any]:
    """Find the single-cluster directions of the partition `codes`.

    Multiply each cluster's logits by a random number t. Exactly those directions stay in the span
    of the model. With I(t) the information under weights t, whitened so that I(1) is the identity,
    they are the null space of I(t ** 2) - I(t) ** 2.
    """
    root = identification.inverse.root
    rng = np.random.default_rng(0)
    residual_information = np.zeros((root.shape[1],) * 2)
    for _ in range(2):  # in one draw, two clusters could get almost equal multipliers
        multipliers = rng.random(codes.max() + 1)[codes]
        first_moment, second_moment = (
            root.T @ identification.likelihood.with_weights(weights).compute_information() @ root
            for weights in (multipliers, multipliers**2)
        )
        residual_information += second_moment - first_moment @ first_moment
    eigenvalues, eigenvectors = np.linalg.eigh(residual_information)
    return root @ eigenvectors[:, eigenvalues < _SINGULARITY_TOLERANCE]
