"""The data of a summary, separate from its tests, effects and rendering."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...metrics import Concordance
from ...type_aliases import Label
from ..covariance.factored_matrix import NO_TEST, Covariance, HypothesisTest, compute_type_2_tests

if TYPE_CHECKING:
    from ..statistics.nesting import ModelSketch
    from .predictor import Predictor

NamedTests = list[tuple[str, HypothesisTest]]
TableColumns = dict[str, NDArray[Any]]


def format_term(term: Any) -> str:
    return f"{term[0]}: {term[1]}" if isinstance(term, tuple) else str(term)


def index_groups(groups: Iterable[str | None]) -> dict[str, list[int]]:
    """Map each group, except None, to its indices in `groups`."""
    indices: dict[str, list[int]] = {}
    for index, group in enumerate(groups):
        if group is not None:
            indices.setdefault(group, []).append(index)
    return indices


def compute_odds_ratios(log_odds: NDArray[Any], columns: TableColumns) -> TableColumns:
    """Exponentiate `log_odds`, and the limits of their intervals in `columns`."""
    with np.errstate(over="ignore"):
        return {
            "odds_ratio": np.exp(log_odds),
            "odds_ratio_low": np.exp(columns["ci_low"]),
            "odds_ratio_high": np.exp(columns["ci_high"]),
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimates:
    """The fields of `Summary`, which documents the public ones."""

    title: str
    notes: list[str]
    terms: list[Any]
    term_groups: list[str | None]
    reference_levels: dict[str, str]
    coef: NDArray[Any]
    std_err: NDArray[Any]
    unidentified: list[Any]
    separated: list[Any]
    fixed: list[Any]
    at_bound: list[Any]
    too_few_clusters: list[Any]
    interval_kind: Literal["confidence", "posterior"]
    ci: str
    alpha: float
    cov_type: str
    weight_type: str | None
    reference: Label
    modelled_class: Label
    n_observations: float
    n_params: float
    log_likelihood: float = math.nan
    deviance: float = math.nan
    null_deviance: float = math.nan
    aic: float = math.nan
    bic: float = math.nan
    pseudo_r2: float = math.nan
    dispersion: float = math.nan
    lr_statistic: float = math.nan
    lr_df: float = math.nan
    lr_p_value: float = math.nan
    concordance: Concordance | None = None
    ks: float | None = None
    icc: float = math.nan

    _covariance: Covariance
    _predictor: "Predictor"
    _sketch: "ModelSketch | None" = None  # None if there is no likelihood-ratio test
    _is_firth: bool = False
    _has_named_inputs: bool = True
    _lr_test_restriction: str | None  # why `lr_test` does not apply, or None if it does
    _brant_tests: NamedTests | str  # or the reason why the test does not apply
    _interactions: dict[str, list[str]]  # the groups that contain each group, if there are any
    _is_weighted: bool = False  # whether the rows of the fit have unequal weights
    _deviance_df: float = math.nan  # NaN unless the rows are grouped counts
    _profile_columns: TableColumns | None = None
    _profile_tests: NamedTests | None = None  # the likelihood-ratio or F test of each group
    # By grouping column: the rows of `random_deviations`, and the levels, estimates and errors.
    _deviations: dict[str, tuple[float, ...]] | None = None
    _effects: dict[str, tuple[NDArray[Any], ...]] | None = None

    @property
    def is_feature(self) -> NDArray[Any]:
        """A mask of shape (n_terms,), which is False for intercepts and thresholds."""
        return np.array([group is not None for group in self.term_groups])

    @property
    def residual_df(self) -> float:
        """The residual degrees of freedom.

        With sampling weights, those of the t and F tests. For grouped counts, those of the
        deviance, which the tests use under `cov_type="quasi"`. Otherwise infinity.
        """
        return self._covariance.residual_df if math.isnan(self._deviance_df) else self._deviance_df

    def _get_remarks(self) -> dict[Any, str]:
        """Map each term without a standard error to the reason."""
        return {
            **dict.fromkeys(self.too_few_clusters, "too few clusters"),
            **dict.fromkeys(self.at_bound, "at bound"),
            **dict.fromkeys(self.fixed, "fixed"),
            **dict.fromkeys(self.unidentified, "not identified"),
            **dict.fromkeys(self.separated, "separated"),
        }

    def _find_untestable_rows(self) -> dict[int, str]:
        """Map untestable row indices to the reason. Collinear terms have testable differences."""
        remarks = self._get_remarks()
        collinear_terms = set(self.unidentified)
        return {
            row: remarks[term]
            for row, term in enumerate(self.terms)
            if term in remarks and term not in collinear_terms
        }

    def _test_groups(
        self, test_rows: Callable[[list[int]], HypothesisTest], residual_df: float = math.inf
    ) -> NamedTests:
        """The Type II test of each group, given a test that some rows of the table are zero."""
        untestable = self._find_untestable_rows()

        def test_if_possible(rows: list[int]) -> HypothesisTest:
            return NO_TEST if untestable.keys() & rows else test_rows(rows)

        groups = index_groups(self.term_groups)
        return compute_type_2_tests(test_if_possible, groups, self._interactions, residual_df)

    def _compute_wald_columns(self, values: NDArray[Any], std_err: NDArray[Any]) -> TableColumns:
        with np.errstate(divide="ignore", invalid="ignore"):
            z = values / (np.nan if self.interval_kind == "posterior" else std_err)
        half_width = self._covariance.compute_critical_value(self.alpha) * std_err
        return {
            "std_err": std_err,
            "z": z,
            "p_value": self._covariance.compute_p_values(z),
            "ci_low": values - half_width,
            "ci_high": values + half_width,
        }

    def _get_table_columns(self) -> TableColumns:
        columns = {"coef": self.coef, **self._compute_wald_columns(self.coef, self.std_err)}
        columns |= self._profile_columns or {}
        arbitrary_terms = {*self.unidentified, *self.separated}
        is_arbitrary = np.array([term in arbitrary_terms for term in self.terms])
        return columns | compute_odds_ratios(np.where(is_arbitrary, np.nan, self.coef), columns)
