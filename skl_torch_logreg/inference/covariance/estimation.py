"""The covariance of the solvers' parameters, under each `cov_type`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...objective.layout import Layout
from ..model.fit import Fit
from ..model.identification import Identification
from .factored_matrix import Covariance
from .leverage import compute_jackknife_residuals, find_single_cluster_directions
from .sampling_design import SamplingDesign
from .sandwich import RowGradients, compute_meat


def compute_parameter_covariance(
    fit: Fit, layout: Layout, models: list[Identification], sampling: SamplingDesign, rank: int
) -> Covariance:
    """The joint covariance of `models` on the rows of `fit`, whose own rank is `rank`.

    `layout` interleaves their parameters. Only a sandwich has covariances between two models.
    """
    root = _interleave_blocks([model.inverse.root for model in models])
    null_space = _interleave_blocks([model.null_space for model in models])
    scale = fit.weight_unit**-0.5
    covariance = Covariance(root * scale, np.ones(root.shape[1]), null_space * scale, root[:, :0])
    if not sampling.is_robust:
        return covariance
    residuals = np.hstack([_compute_sandwich_residuals(model, sampling) for model in models])
    meat = compute_meat(RowGradients(fit.data.shard.design, layout, residuals), sampling, rank)
    directions = [find_single_cluster_directions(model, sampling) for model in models]
    return replace(
        covariance.with_sandwich(root, meat),
        single_cluster_directions=_interleave_blocks(directions) * scale,
        residual_df=sampling.compute_residual_df(fit.count_equation_params(rank)),
    )


def _compute_sandwich_residuals(model: Identification, sampling: SamplingDesign) -> NDArray[Any]:
    if sampling.cov_type == "HC3":
        return compute_jackknife_residuals(model, sampling)
    return model.likelihood.compute_residuals()


def _interleave_blocks(matrices: list[NDArray[Any]]) -> NDArray[Any]:
    """The block-diagonal matrix of `matrices`, with the blocks' rows interleaved."""
    if len(matrices) == 1:  # it may be too large to copy
        return matrices[0]
    identity = np.eye(len(matrices))
    return np.hstack([np.kron(matrix, identity[:, [k]]) for k, matrix in enumerate(matrices)])
