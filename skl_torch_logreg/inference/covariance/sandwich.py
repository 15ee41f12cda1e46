"""The meat of a sandwich covariance: the scatter of the gradient between independent units."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from ...objective.layout import Layout
from ...operators.design import Design
from ...operators.sparse import SparseDesign
from ...operators.tensors import MAX_SCRATCH_ENTRIES, split_range
from ...problem.grouping import Grouping
from .sampling_design import SamplingDesign


class RowGradients:
    """Each row's gradient, which is its residuals times its features and is never materialised."""

    def __init__(self, design: Design, layout: Layout, residuals: NDArray[Any]) -> None:
        self._design = design
        self._layout = layout
        self._residuals = residuals
        entries_per_row = (
            design.statistics.stored_count / design.shape[0] * layout.output_count
            + layout.intercept_count
        )
        self._block_row_count = max(int(MAX_SCRATCH_ENTRIES / max(entries_per_row, 1)), 1)

    def compute_scatter(self, codes: NDArray[Any], row_scales: NDArray[Any]) -> NDArray[Any]:
        """Sum t t' over the groups `codes`, where t sums a group's gradients times `row_scales`."""
        residuals = self._residuals * row_scales[:, None]
        order = np.argsort(codes, kind="stable")
        param_count = self._layout.size
        block_starts = np.searchsorted(codes[order], codes[order[:: self._block_row_count]])
        scatter = np.zeros((param_count, param_count))
        for rows in np.split(order, np.unique(block_starts)[1:]):  # no group spans two blocks
            groups = np.cumsum(np.diff(codes[rows], prepend=codes[rows[0]]) > 0)
            totals: Any = sum(
                self._sum_by_group(rows[part], groups[part], groups[-1] + 1, residuals)
                for part in split_range(len(rows), self._block_row_count)
            )
            if sparse.issparse(totals) and 8 * totals.nnz > np.prod(totals.shape):
                totals = totals.toarray()
            scatter += totals.T @ totals
        # The totals are ordered by output, and the solvers' parameters by feature.
        layout = self._layout
        permutation = np.arange(param_count)
        permutation[: layout.coef_count] = (
            permutation[: layout.coef_count].reshape(layout.output_count, -1).T.ravel()
        )
        return scatter[np.ix_(permutation, permutation)]

    def _sum_by_group(
        self, rows: NDArray[Any], groups: NDArray[Any], group_count: int, residuals: NDArray[Any]
    ) -> Any:
        layout = self._layout
        residuals = residuals[rows]
        design = self._design.select_rows(torch.from_numpy(rows))
        X = (
            design.matrix
            if isinstance(design, SparseDesign)
            else design.to_dense(torch.float64).numpy()
        )
        csr_structure = np.arange(len(rows)), np.searchsorted(groups, np.arange(group_count + 1))

        def create_sum_matrix(weights: NDArray[Any]) -> sparse.csr_array:
            return sparse.csr_array((weights.copy(), *csr_structure), (group_count, len(rows)))

        output_residuals = layout.sum_per_output(torch.from_numpy(residuals)).numpy()
        parts = [create_sum_matrix(column) @ X for column in output_residuals.T]
        intercepts = create_sum_matrix(np.ones(len(rows))) @ residuals[:, : layout.intercept_count]
        if sparse.issparse(X):
            return sparse.hstack((*parts, sparse.csr_array(intercepts)), format="csr")
        return np.hstack((*parts, intercepts))


def compute_meat(
    gradients: RowGradients, sampling: SamplingDesign, param_count: int
) -> NDArray[Any]:
    """The result is in units of `weight_unit ** 2`, which cancel against the bread's."""
    cov_type = sampling.cov_type
    if cov_type == "cluster":
        first_clustering, *other_clusterings = sampling.clusterings
        total = _compute_between_unit_scatter(gradients, first_clustering, sampling)
        for second_clustering in other_clusterings:
            # The two one-way scatters both count the rows that share both clusters.
            total += _compute_between_unit_scatter(gradients, second_clustering, sampling)
            total -= _compute_between_unit_scatter(
                gradients, first_clustering.intersect(second_clustering), sampling
            )
        if sampling.is_survey:
            return total
        return total * (sampling.unit_count - 1) / _count_residual_units(sampling, param_count)
    if sampling.is_survey and cov_type in ("nonrobust", "HC0"):
        row_indices = np.arange(len(sampling.subpopulation))
        return _compute_between_unit_scatter(
            gradients, Grouping(row_indices, row_indices), sampling
        )
    # A weight of k represents k rows, each with 1 / k of the gradient.
    row_scales = np.sqrt(sampling.compute_unit_fractions())
    scatter = gradients.compute_scatter(np.arange(len(row_scales)), row_scales)
    if cov_type == "HC1":
        scatter *= sampling.unit_count / _count_residual_units(sampling, param_count)
    return scatter


def _count_residual_units(sampling: SamplingDesign, param_count: int) -> float:
    if sampling.unit_count <= param_count:
        raise ValueError(
            f"cov_type={sampling.cov_type!r} needs more observations than the {param_count} "
            f"parameters, but there are {sampling.unit_count:g}."
        )
    return sampling.unit_count - param_count


def _compute_between_unit_scatter(
    gradients: RowGradients, units: Grouping, sampling: SamplingDesign
) -> NDArray[Any]:
    """The units' scatter about the mean of their stratum, times n / (n - 1) for n units in it."""
    strata = np.zeros_like(units.codes) if sampling.strata is None else sampling.strata.codes
    stratum_of_unit = np.empty(len(units.labels), int)
    stratum_of_unit[units.codes] = strata
    # In a survey, a unit with zero weight was sampled, and lies outside the subpopulation.
    units_per_stratum = np.bincount(
        stratum_of_unit, (sampling.sum_weights(units) > 0) | sampling.is_survey
    )
    strata = strata[sampling.subpopulation]
    unit_counts = units_per_stratum[strata]
    if sampling.strata is not None and unit_counts.min() < 2:
        stratum_label = sampling.strata.labels.tolist()[strata[unit_counts.argmin()]]
        raise ValueError(
            f"Stratum {stratum_label!r} has only one sampling unit, so its variance cannot be "
            "estimated. Merge it with a similar stratum."
        )
    uncentered_scatter = gradients.compute_scatter(
        units.codes[sampling.subpopulation], np.sqrt(unit_counts / (unit_counts - 1))
    )
    return uncentered_scatter - gradients.compute_scatter(strata, np.sqrt(1 / (unit_counts - 1)))
