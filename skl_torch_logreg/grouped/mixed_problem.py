"""Conversion between a table with grouping columns and the parameters of a `MarginalFit`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ..estimators.convergence import emit_warning
from ..objective.errors import OutOfRangeError
from ..objective.result import SolverResult, Status
from ..problem.dataset import LocalDataset
from ..problem.grouping import Grouping
from ..problem.problem_set import ProblemSet
from ..problem.solve import solve
from ..problem.solve_options import SolveOptions
from ..problem.spec import ModelSpecification
from ..problem.targets import compute_log_multinomial_coefficient
from .levels import Levels
from .marginal_fit import MAX_POINT_COUNT, MAX_STD, MarginalFit
from .table import GroupedTable

MAX_CROSSED_LEVELS = 5000  # in all the grouping columns but the largest
_ATTENUATION = 0.346  # random intercepts divide an ordinary fit by sqrt(1 + this * variance)


class MixedProblem:
    """`fit` has centred features, then any intercept, and the grouping columns by falling size."""

    def __init__(
        self, table: GroupedTable, dataset: LocalDataset, params: Any, device: torch.device
    ) -> None:
        self._params = params
        self._device = device
        self._names = table.layout.grouping_names
        offsets, groupings = table.offsets, table.groupings
        if dataset.weights is not None and not dataset.weights.all():
            table.validate_finite()
            rows = np.flatnonzero(dataset.weights)
            dataset = dataset.take(rows)
            offsets = None if offsets is None else offsets[rows]
            groupings = [Grouping.read(g.labels[g.codes[rows]], "", len(rows)) for g in groupings]
        self._dataset = dataset
        self.labels = [grouping.labels for grouping in groupings]
        self._order = np.argsort([-len(labels) for labels in self.labels], stable=True)
        self._validate_levels()
        weights = np.ones(dataset.shape[0]) if dataset.weights is None else dataset.weights
        proportions = dataset.labels if dataset.proportions is None else dataset.proportions[:, 1]
        self._log_constant = _sum_log_binomial_coefficients(weights, dataset.proportions)
        self._mean_logit = logit(np.average(proportions, weights=weights))
        self._mean_offset = 0.0 if offsets is None else np.average(offsets, weights=weights)
        self._has_intercept = params["fit_intercept"]
        feature_count = dataset.shape[1]
        columns = torch.ones(
            feature_count + self._has_intercept, len(weights), dtype=torch.float64, device=device
        )
        columns[:feature_count] = dataset.X.T
        norms = torch.linalg.vector_norm(columns, dim=1).numpy(force=True)
        if not np.isfinite(norms).all():
            raise OutOfRangeError
        center = columns[:feature_count].mean(1) * self._has_intercept
        columns[:feature_count] -= center[:, None]
        # From the coefficients of `columns` to those of X and the intercept.
        self.uncentering = np.eye(feature_count + 1, len(columns))
        self.uncentering[-1, :feature_count] = -center.numpy(force=True)
        ridge = np.where(np.arange(len(columns)) < feature_count, float(params["alpha"]), 0.0)
        self.is_identified = np.array([np.bincount(g.codes, weights).max() > 1 for g in groupings])
        self.fit = MarginalFit(
            columns,
            None if offsets is None else columns.new_tensor(offsets),
            columns.new_tensor(proportions),
            columns.new_tensor(weights),
            Levels([groupings[index].codes for index in self._order], device),
            ridge,
            norms,
            table.resolution,
            self.is_identified[self._order],
        )

    def _validate_levels(self) -> None:
        point_count = self._params["quadrature_points"]
        if len(self.labels) > 1 and point_count not in (1, "auto"):
            raise ValueError(
                f"quadrature_points={point_count} needs one grouping column, but there are "
                f"{len(self.labels)}. Use 1 or 'auto', which give Laplace's approximation."
            )
        level_count = sum(len(self.labels[index]) for index in self._order[1:])
        if level_count > MAX_CROSSED_LEVELS:
            raise ValueError(
                f"The grouping columns other than the largest have {level_count:,} levels in all, "
                f"but the limit is {MAX_CROSSED_LEVELS:,}."
            )

    def start(self, coef: NDArray[Any], intercept: Any, stds: Any, point_count: int) -> None:
        params = np.append(coef, intercept - self.uncentering[-1, : len(coef)] @ coef)
        self.fit.likelihood.point_count = point_count
        self.fit.start(params[: self.uncentering.shape[1]], stds[self._order] ** 2)

    def solve(self, tol: float, max_iter: int) -> SolverResult:
        """An ordinary fit gives the start. It is separated exactly if this model is."""
        result = self.fit_without_effects()
        scale = math.sqrt(1 + _ATTENUATION * self.is_identified.sum())
        intercept = scale * result.intercept - self._mean_offset
        point_count = self._params["quadrature_points"]
        is_adaptive = point_count == "auto" and len(self.labels) == 1
        stds = np.ones(len(self.labels))
        self.start(
            scale * result.coef[0], intercept, stds, 1 if point_count == "auto" else point_count
        )
        status: Status | None = self.fit.maximize(tol, max_iter)
        if result.status is Status.SEPARATED:
            status = result.status
        elif is_adaptive:
            status = self.fit.refine_quadrature(tol, max_iter)
        self._warn_about_variances(status is None)
        params = self.uncentering @ self.fit.get_coef()
        return replace(
            result,
            coef=params[None, :-1],
            intercept=params[-1:],
            status=status or Status.CONVERGED,
            iteration_count=self.fit.iteration_count,
        )

    def fit_without_effects(self) -> SolverResult:
        if not self._dataset.shape[1]:
            intercept = np.array([self._mean_logit])
            return SolverResult(np.zeros((1, 0)), intercept, Status.CONVERGED, 0.0, 0, ())
        spec = ModelSpecification(float(self._params["alpha"]), fit_intercept=self._has_intercept)
        problems = ProblemSet.from_dataset(self._dataset, spec)
        options = SolveOptions(self._device, 100)
        return solve(problems, spec, np.array([spec.alpha]), options).get_result(0, 0)

    def _warn_about_variances(self, has_inexact_integral: bool) -> None:
        for name, std, is_identified in zip(
            self._names, self.get_stds(), self.is_identified, strict=True
        ):
            if not is_identified:
                emit_warning(
                    f"Each level of {name!r} has one observation, so its variance is not "
                    "identified, and is set to zero.",
                    UserWarning,
                )
            elif has_inexact_integral or std > 0.999 * MAX_STD:
                emit_warning(
                    f"The fit failed to converge within {MAX_POINT_COUNT} quadrature points and a "
                    f"standard deviation of {MAX_STD:g}. That of {name!r} has reached {std:.3g}, "
                    "so its levels predict y almost perfectly.",
                    ConvergenceWarning,
                )

    def get_stds(self) -> NDArray[Any]:
        return self.fit.get_stds(self.fit.point.params)[self._order.argsort()]

    def compute_std_limits(self, quantile: float) -> list[list[float]]:
        return [self.fit.compute_std_limits(index, quantile) for index in self._order.argsort()]

    def split_levels(self, values: Tensor) -> list[NDArray[Any]]:
        """An array for each grouping column, which is zero if its variance is."""
        parts = values.split(self.fit.likelihood.levels.counts)
        return [
            parts[index].numpy(force=True) * np.sign(std)
            for index, std in zip(self._order.argsort(), self.get_stds(), strict=True)
        ]

    def compute_log_likelihood(self) -> float:
        coef = (self.uncentering @ self.fit.get_coef())[:-1]
        penalty = self._params["alpha"] * coef @ coef / 2
        return float(self._log_constant + penalty - self.fit.point.value)


def _sum_log_binomial_coefficients(trials: NDArray[Any], proportions: Any) -> float:
    if proportions is None:
        return 0.0
    if (total := compute_log_multinomial_coefficient(trials, proportions, rtol=1e-6)) is None:
        raise ValueError(
            "Random intercepts need whole numbers of successes and failures. Pass successes / "
            "trials as y, without rounding, and the trials as sample_weight."
        )
    return total
