"""The penalty's nonsmooth term: a sum of absolute values, or a sum of the norms of groups.

Each function compiles for one of the two, by the type of its first argument `groups`. That is None
for the lasso, or the arrays (indptr, members) of a sparse matrix whose row j lists the parameters
of the group that starts at parameter j. The rows of a group's other parameters are empty.

A group's parameters have the same `lasso` and `ridge`, and `positions` hold only whole groups.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from ..objective.formulas import compute_dual_shrinkage, compute_fenchel_gap, compute_group_gap
from . import scalar_math as xp
from .decorators import dispatch, inlined
from .linalg import Array

type Groups = Any

by_norm = partial(dispatch, lambda groups: 0 if groups.name == "none" else 1)


@inlined
def get_member_range(groups: Groups, position: int) -> range:
    """The range in `groups[1]` of the group that starts at `position`. It may be empty."""
    return range(groups[0][position], groups[0][position + 1])


@inlined
def dot_group(groups: Groups, position: int, left: Array, right: Array) -> float:
    total = 0.0
    for entry in get_member_range(groups, position):
        total += left[groups[1][entry]] * right[groups[1][entry]]
    return total


def _compute_lasso_value(groups: None, lasso: Array, positions: Array, params: Array) -> float:
    value = 0.0
    for j in positions:
        value += lasso[j] * abs(params[j])
    return value


def _compute_group_value(groups: Groups, lasso: Array, positions: Array, params: Array) -> float:
    value = 0.0
    for j in positions:
        value += lasso[j] * math.sqrt(dot_group(groups, j, params, params))
    return value


def _compute_lasso_change(
    groups: None, lasso: Array, positions: Array, params: Array, step: Array
) -> float:
    """The change over `step`, exact even when it is far below the value's rounding error."""
    change = 0.0
    for j in positions:
        old, new = params[j], params[j] + step[j]
        difference = math.copysign(1.0, old) * step[j] if new * old > 0.0 else abs(new) - abs(old)
        change += lasso[j] * difference
    return change


def _compute_group_change(
    groups: Groups, lasso: Array, positions: Array, params: Array, step: Array
) -> float:
    change = 0.0
    for first in positions:
        old_square = new_square = square_change = 0.0
        for entry in get_member_range(groups, first):
            j = groups[1][entry]
            old, new = params[j], params[j] + step[j]
            old_square += old * old
            new_square += new * new
            square_change += step[j] * (old + new)
        if square_change != 0.0:
            norm_sum = math.sqrt(old_square) + math.sqrt(new_square)
            change += lasso[first] * square_change / norm_sum
    return change


def _compute_lasso_gap(
    groups: None, problem: Any, params: Array, gradient: Array, positions: Array
) -> tuple[float, float]:
    """The Fenchel gap, and the shrinkage. `gradient` counts as zero on unpenalised parameters."""
    ridge, lasso = problem.ridge, problem.lasso
    max_ratio = 0.0
    for index in range(len(positions)):
        j = np.uint64(positions[index])
        if abs(gradient[j]) > lasso[j] and lasso[j] > 0.0 and ridge[j] == 0.0:
            max_ratio = max(max_ratio, abs(gradient[j]) / lasso[j])
    shrinkage = compute_dual_shrinkage(xp, max_ratio)
    gap = 0.0
    for index in range(len(positions)):
        j = np.uint64(positions[index])
        is_inactive = params[j] == 0.0 and abs(gradient[j]) <= lasso[j]
        if not is_inactive and ridge[j] + lasso[j] > 0.0:
            shrunk = gradient[j] + shrinkage * (ridge[j] * params[j] - gradient[j])
            gap += abs(compute_fenchel_gap(xp, params[j], shrunk, ridge[j], lasso[j], None))
    return gap, shrinkage


def _compute_group_gap(
    groups: Groups, problem: Any, params: Array, gradient: Array, positions: Array
) -> tuple[float, float]:
    ridge, lasso = problem.ridge, problem.lasso
    max_ratio = 0.0
    for j in positions:
        if lasso[j] > 0.0 and ridge[j] == 0.0:
            ratio = math.sqrt(dot_group(groups, j, gradient, gradient)) / lasso[j]
            max_ratio = max(max_ratio, ratio)
    shrinkage = compute_dual_shrinkage(xp, max_ratio)
    gap = 0.0
    for first in positions:
        entries = get_member_range(groups, first)
        param_square = correlation_square = product = 0.0
        for entry in entries:
            j = groups[1][entry]
            correlation = (1.0 - shrinkage) * (gradient[j] - ridge[j] * params[j])
            param_square += params[j] * params[j]
            correlation_square += correlation * correlation
            product += params[j] * correlation
        if len(entries) > 0 and lasso[first] > 0.0:
            norms = math.sqrt(param_square), math.sqrt(correlation_square)
            gap += abs(compute_group_gap(xp, *norms, product, ridge[first], lasso[first]))
    return gap, shrinkage


def _compute_lasso_priorities(
    groups: None, lasso: Array, params: Array, gradient: Array, out: Array
) -> None:
    """Infinity for a nonzero or unpenalised parameter. Above one, a parameter is not optimal."""
    for j in range(len(params)):
        is_nonzero = (params[j] != 0.0) | (lasso[j] == 0.0)
        out[j] = math.inf if is_nonzero else abs(gradient[j]) / lasso[j]


def _compute_group_priorities(
    groups: Groups, lasso: Array, params: Array, gradient: Array, out: Array
) -> None:
    for j in range(len(params)):
        entries = get_member_range(groups, j)
        if len(entries) > 0:
            is_nonzero = dot_group(groups, j, params, params) > 0.0 or lasso[j] == 0.0
            ratio = math.sqrt(dot_group(groups, j, gradient, gradient)) / lasso[j]
            for entry in entries:
                out[groups[1][entry]] = math.inf if is_nonzero else ratio


def _project_lasso(
    groups: None, lasso: Array, positions: Array, reference: Array, params: Array
) -> None:
    """Zero each penalised part of `params` that does not point the same way as in `reference`."""
    for j in positions:
        params[j] = params[j] if (lasso[j] == 0.0) | (params[j] * reference[j] > 0.0) else 0.0


def _project_groups(
    groups: Groups, lasso: Array, positions: Array, reference: Array, params: Array
) -> None:
    for j in positions:
        if lasso[j] > 0.0 and not dot_group(groups, j, params, reference) > 0.0:
            for entry in get_member_range(groups, j):
                params[groups[1][entry]] = 0.0


compute_norm_value = by_norm(_compute_lasso_value, _compute_group_value)
compute_norm_change = by_norm(_compute_lasso_change, _compute_group_change)
compute_penalty_gap = by_norm(_compute_lasso_gap, _compute_group_gap)
compute_priorities = by_norm(_compute_lasso_priorities, _compute_group_priorities)
project_onto_orthant = by_norm(_project_lasso, _project_groups)
