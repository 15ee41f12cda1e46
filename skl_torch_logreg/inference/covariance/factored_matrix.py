"""A factored covariance matrix, and the standard errors, intervals and Wald tests it gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from ...solvers.generalized_inverse import compute_squared_row_norms

_MIN_NULL_FRACTION = 1e-8  # of a variance; above the rounding error
_MAX_UNDERSTATED_FRACTION = 0.01  # of a variance, that a sandwich estimator may omit
_MIN_RELATIVE_EIGENVALUE = 1e-13  # relative to the largest eigenvalue


class HypothesisTest(NamedTuple):
    """A statistic on the chi-squared scale, its degrees of freedom, and the p-value."""

    statistic: float
    df: float
    p_value: float

    @classmethod
    def from_statistic(cls, statistic: float, df: float, residual_df: float = math.inf) -> Self:
        if residual_df == math.inf:
            return cls(float(statistic), df, float(chdtrc(df, statistic)))
        return cls(float(statistic), df, float(fdtrc(df, residual_df or math.nan, statistic / df)))


NO_TEST = HypothesisTest(math.nan, math.nan, math.nan)


def compute_type_2_tests(
    test_indices: Callable[[list[int]], HypothesisTest],
    groups: dict[str, list[int]],
    interactions: dict[str, list[str]],
    residual_df: float,
) -> list[tuple[str, HypothesisTest]]:
    """Test each of `groups` in the model without its `interactions`, as R's car::Anova does.

    `test_indices` is a Wald or likelihood-ratio test of the coefficients at some indices. Both
    statistics are additive over nested hypotheses.
    """

    def test_group(name: str) -> HypothesisTest:
        indices = [index for other in interactions.get(name, ()) for index in groups.get(other, ())]
        joint_test = test_indices(groups[name] + indices)
        interaction_test = test_indices(indices) if indices else NO_TEST
        if interaction_test is NO_TEST:  # if the joint test exists, the interactions add no rank
            return joint_test
        if not (df := joint_test.df - interaction_test.df) > 0:
            return NO_TEST
        statistic = max(joint_test.statistic - interaction_test.statistic, 0.0)
        return HypothesisTest.from_statistic(statistic, df, residual_df)

    return [(name, test_group(name)) for name in groups]


@dataclass(frozen=True)
class Covariance:
    """`root @ diag(signs) @ root.T`. Each of the three matrices has a row for each estimate.

    The factored form gives accurate variances even where large terms cancel, as those of the
    intercept and a column of timestamps do. The estimates may have several axes, except in
    `to_matrix` and in the tests.
    """

    root: NDArray[Any]
    signs: NDArray[Any]  # negative only if the covariance is a difference, as for two-way clusters
    null_space: NDArray[Any]  # directions that are not identified
    single_cluster_directions: NDArray[Any]  # their variance is absent from a sandwich
    residual_df: float = math.inf

    def with_sandwich(self, root: NDArray[Any], meat: NDArray[Any]) -> Self:
        """Replace the matrix by `bread @ meat @ bread`, where `bread` is `root @ root.T`."""
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ meat @ root)
        is_nonzero = abs(eigenvalues) > _MIN_RELATIVE_EIGENVALUE * abs(eigenvalues).max(initial=0)
        root = root @ (eigenvectors[:, is_nonzero] * np.sqrt(abs(eigenvalues[is_nonzero])))
        return replace(self, root=root, signs=np.sign(eigenvalues[is_nonzero]))

    def map(self, linear_map: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        """The covariance of a linear function of the estimates."""
        return replace(
            self,
            root=linear_map(self.root),
            null_space=linear_map(self.null_space),
            single_cluster_directions=linear_map(self.single_cluster_directions),
        )

    def apply_contrasts(self, contrasts: Any) -> Self:
        return self.map(lambda part: contrasts @ part)

    def to_matrix(self) -> NDArray[Any]:
        return (self.root * self.signs) @ self.root.T

    def compute_variances(self) -> NDArray[Any]:
        return np.einsum("...j,...j,j->...", self.root, self.root, self.signs)

    def find_undetermined(self) -> NDArray[Any]:
        omitted_variances = compute_squared_row_norms(self.single_cluster_directions)
        total_variances = compute_squared_row_norms(self.root) + omitted_variances
        return compute_squared_row_norms(self.null_space) > _MIN_NULL_FRACTION * total_variances

    def find_understated(self) -> NDArray[Any]:
        omitted_variances = compute_squared_row_norms(self.single_cluster_directions)
        return omitted_variances > _MAX_UNDERSTATED_FRACTION * compute_squared_row_norms(self.root)

    def compute_std_errs(self) -> NDArray[Any]:
        variances = self.compute_variances()
        is_valid = (variances >= 0) & ~self.find_undetermined() & ~self.find_understated()
        return np.sqrt(np.where(is_valid, variances, np.nan))

    def compute_testable_basis(self) -> NDArray[Any]:
        """Return rows that span the identified linear combinations of the estimates.

        For the indicators of all a category's levels, those are the differences between levels.
        """
        parts = self.root, self.null_space, self.single_cluster_directions
        scale = sum(map(compute_squared_row_norms, parts)) ** -0.5
        if not self.null_space.size:
            return np.diag(scale)
        singular_vectors, singular_values, _ = np.linalg.svd(self.null_space * scale[:, None])
        null_rank = np.count_nonzero(singular_values**2 > _MIN_NULL_FRACTION)
        return singular_vectors[:, null_rank:].T * scale

    def compute_wald_test(self, estimates: NDArray[Any]) -> HypothesisTest:
        """Test that `estimates` are all zero. Return NO_TEST if their covariance is singular."""
        basis = self.compute_testable_basis()
        tested_covariance = self.apply_contrasts(basis)
        if not len(basis) or tested_covariance.find_understated().any():
            return NO_TEST
        eigenvalues, eigenvectors = np.linalg.eigh(tested_covariance.to_matrix())
        if not eigenvalues[0] > _MIN_RELATIVE_EIGENVALUE * abs(eigenvalues[-1]):
            return NO_TEST
        statistic = ((basis @ estimates @ eigenvectors) ** 2 / eigenvalues).sum()
        return HypothesisTest.from_statistic(statistic, len(basis), self.residual_df)

    def compute_p_values(self, z: NDArray[Any]) -> NDArray[Any]:
        return 2 * stdtr(self._df, -abs(z))

    def compute_critical_value(self, alpha: float) -> float:
        return float(-stdtrit(self._df, alpha / 2))

    @property
    def _df(self) -> float:
        return min(self.residual_df, 1e18) or math.nan  # older SciPy rejects an infinite df
