"""The covariance of the solvers' parameters, under each `cov_type`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model.fit import Fit
from ..model.identification import Identification
from .factored_matrix import Covariance
from .leverage import compute_jackknife_residuals, find_single_cluster_directions
from .sampling_design import SamplingDesign
from .sandwich import RowGradients, compute_meat


def compute_parameter_covariance(
    fit: Fit, identification: Identification, sampling: SamplingDesign
) -> Covariance:
    root = identification.inverse.root
    null_space = identification.null_space
    scale = fit.weight_unit**-0.5
    if not sampling.is_robust:
        return Covariance(root * scale, np.ones(root.shape[1]), null_space * scale, root[:, :0])
    gradients = RowGradients(
        fit.data.shard.design, fit.data.layout, compute_sandwich_residuals(identification, sampling)
    )
    whitened_meat = root.T @ compute_meat(gradients, sampling, identification.rank) @ root
    single_cluster_directions = find_single_cluster_directions(identification, sampling)
    covariance = Covariance.from_sandwich(
        root, whitened_meat, null_space * scale, single_cluster_directions * scale
    )
    residual_df = sampling.compute_residual_df(fit.count_equation_params(identification.rank))
    return replace(covariance, residual_df=residual_df)


def compute_sandwich_residuals(
    identification: Identification, sampling: SamplingDesign
) -> NDArray[Any]:
    if sampling.cov_type == "HC3":
        return compute_jackknife_residuals(identification, sampling)
    return identification.likelihood.compute_residuals()
