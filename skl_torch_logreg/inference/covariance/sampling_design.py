"""The sampling design: the type of the weights, the clusters, the strata and the subpopulation."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing, indexable

from ...lazy_imports import to_host
from ...problem.dataset import LocalDataset
from ...problem.frames import get_column_names
from ...problem.grouping import Grouping


@dataclass
class SamplingDesign:
    """`dataset` holds the subpopulation. The groupings cover the whole sample."""

    dataset: LocalDataset  # sampling weights are scaled to a mean of one
    subpopulation: NDArray[Any]  # a boolean mask over the whole sample
    cov_type: str
    weight_type: str | None  # None if there are neither weights nor strata
    clusterings: list[Grouping]  # zero, one or two
    strata: Grouping | None

    @classmethod
    def read(
        cls,
        dataset: LocalDataset,
        subpopulation: NDArray[Any] | None,
        cov_type: str,
        weight_type: str,
        groups: Any,
        strata: Any,
    ) -> Self:
        if subpopulation is None:
            subpopulation = np.ones(dataset.shape[0], bool)
        resolved_type = _resolve_weight_type(dataset, weight_type, strata is not None)
        row_count = len(subpopulation)
        if resolved_type == "sampling" and dataset.weights is not None and dataset.weights.any():
            dataset = replace(
                dataset, weights=dataset.weights / dataset.weights[dataset.weights > 0].mean()
            )
        if cov_type == "auto":
            needs_sandwich = resolved_type != "sampling" and _lacks_trials(dataset)
            cov_type = "HC0" if needs_sandwich else "nonrobust"
        if resolved_type == "sampling" and groups is not None and cov_type == "nonrobust":
            cov_type = "cluster"
        if (cov_type == "cluster") != (groups is not None):
            raise ValueError(
                "cov_type='cluster' and groups require each other. Pass both or neither."
            )
        clusterings = [
            Grouping.read(part, "groups", row_count)
            for part in _split_clusterings(groups, row_count)
        ]
        sampling = cls(dataset, subpopulation, cov_type, resolved_type, clusterings, None)
        if any(sampling.count_groups(clusters) < 2 for clusters in clusterings):
            raise ValueError("cov_type='cluster' needs at least 2 groups that have weight.")
        if strata is not None:
            if resolved_type == "frequency" or cov_type in ("HC1", "HC3") or len(clusterings) > 1:
                raise ValueError(
                    "strata describe a survey, so they cannot be combined with frequency weights, "
                    "'HC1', 'HC3' or two-way clusters."
                )
            strata = Grouping.read(strata, "strata", row_count)
            # Surveys often reuse cluster labels in different strata.
            clusterings = [strata.intersect(clusters) for clusters in clusterings]
        return replace(sampling, clusterings=clusterings, strata=strata)

    def sum_weights(self, grouping: Grouping) -> NDArray[Any]:
        """Each group's total weight in the subpopulation."""
        codes = grouping.codes[self.subpopulation]
        return np.bincount(codes, self.dataset.weights, len(grouping.labels))

    def count_groups(self, grouping: Grouping) -> int:
        """The number of groups with positive weight in the subpopulation."""
        return int(np.count_nonzero(self.sum_weights(grouping)))

    @property
    def is_survey(self) -> bool:
        return self.weight_type == "sampling"

    @property
    def is_robust(self) -> bool:
        return self.is_survey or self.cov_type not in ("nonrobust", "quasi")

    @property
    def lacks_variance(self) -> bool:
        """Whether the rows are proportions for which a sandwich replaces an unknown variance."""
        return self.is_robust and not self.is_survey and _lacks_trials(self.dataset)

    @property
    def unit_counts(self) -> NDArray[Any]:
        """The number of independent units in each row.

        A row of proportions is one unit, regardless of its number of trials.
        """
        weights = self.dataset.weights
        if weights is None:
            return np.ones(self.dataset.shape[0])
        is_one_unit = self.is_survey or self.dataset.proportions is not None
        return np.sign(weights) if is_one_unit else weights

    @property
    def unit_count(self) -> float:
        return float(self.unit_counts.sum())

    def compute_unit_fractions(self) -> NDArray[Any]:
        """The fraction of each row's weight that one unit has, or 0 for a row without weight."""
        return 1 / np.where(self.unit_counts > 0, self.unit_counts, np.inf)

    def compute_residual_df(self, equation_param_count: int) -> float:
        """The degrees of freedom of a survey's t distribution, as in R's svyglm and svyolr."""
        if not self.is_survey:
            return math.inf
        unit_count = min(map(self.count_groups, self.clusterings), default=self.unit_count)
        stratum_count = 1 if self.strata is None else self.count_groups(self.strata)
        return max(unit_count - stratum_count + 1 - equation_param_count, 0)


def _lacks_trials(dataset: LocalDataset) -> bool:
    """Whether some row is a fraction, although no row has more than one trial."""
    proportions = dataset.proportions
    if proportions is None or (dataset.weights is not None and dataset.weights.max() > 1):
        return False
    return bool((proportions.max(1) < 1).any())


def _resolve_weight_type(dataset: LocalDataset, weight_type: str, has_strata: bool) -> str | None:
    """Resolve "auto" where the input allows only one weight type, and raise otherwise."""
    if weight_type != "auto":
        return weight_type
    if has_strata:
        return "sampling"
    if dataset.weights is None:
        return None
    if not np.allclose(dataset.weights.round(), dataset.weights, rtol=1e-12, atol=0):
        return "sampling"
    # Weights of 0 and 1 select rows, and the weights of proportions are numbers of trials.
    if dataset.proportions is not None or dataset.weights.max().round() <= 1:
        return "frequency"
    raise ValueError(
        "sample_weight holds integers, which can be counts or rounded survey weights, and the "
        "standard errors depend on which. Pass weight_type='frequency' if a weight of k means k "
        "identical observations, or weight_type='sampling' for survey or inverse-probability "
        "weights."
    )


def _split_clusterings(groups: Any, row_count: int) -> list[Any]:
    """Return one array for each clustering. Two-way `groups` are two columns or two arrays."""
    if groups is None:
        return []
    if isinstance(groups, tuple | list) and len(groups) == 2 < row_count:
        return list(groups)
    if (names := get_column_names(groups)) and len(names) <= 2:
        return [groups[name] for name in names]
    labels = np.asarray(to_host(groups))
    return list(labels.T) if labels.shape in ((row_count, 1), (row_count, 2)) else [labels]


def read_subpopulation(subpopulation: Any) -> NDArray[Any]:
    """Validate `subpopulation`, and return it as a boolean array."""
    mask = np.asarray(to_host(subpopulation))
    if mask.dtype == object and all(isinstance(value, bool | np.bool_) for value in mask.flat):
        mask = mask.astype(bool)
    if mask.dtype != bool or mask.ndim != 1:
        raise ValueError(
            "subpopulation must be a boolean mask with True or False for each row of X, and no "
            f"missing values. Got dtype {mask.dtype} and shape {mask.shape}."
        )
    if not mask.any():
        raise ValueError("subpopulation is False in every row.")
    return mask


def select_rows(values: Any, mask: NDArray[Any], parameter: str) -> Any:
    """The rows of `values` where `mask` is True. None and scalars are returned unchanged."""
    if values is None or np.isscalar(values):
        return values
    (values,) = indexable(to_host(values))
    row_count = values.shape[0] if hasattr(values, "shape") else len(values)
    if row_count != len(mask):
        raise ValueError(
            f"subpopulation has {len(mask):,} rows, but {parameter} has {row_count:,}. Pass X, y, "
            "sample_weight, groups and strata for the whole sample."
        )
    return _safe_indexing(values, np.flatnonzero(mask))
