"""The estimators passed to `fit_many`: validation, deduplication, and fast copies."""

from copy import deepcopy
from numbers import Number
from typing import Any

import numpy as np
from sklearn.base import clone

from ..problem.path_groups import PathPoint
from ..problem.spec import resolve_penalty
from ..sklearn_private import validate_parameter_constraints
from .base import LogisticEstimator
from .inputs import PER_FEATURE_PARAMETERS
from .single_model import SingleModelEstimator


def read_estimators(argument: Any) -> tuple[list[Any], list[PathPoint]]:
    """Return a template for each distinct set of parameters, and a point for each estimator."""
    is_list = isinstance(argument, list | tuple)
    templates: list[Any] = []
    points: list[PathPoint] = []
    points_by_key: dict[object, PathPoint] = {}
    path_keys: dict[object, object] = {}  # by the identities of the parameters, which is faster
    first_templates: dict[object, Any] = {}
    unfitted_estimators = []  # keeps alive the objects whose `id` is in a key
    for index, estimator in enumerate(argument if is_list else [argument]):
        _require_estimator(estimator, name := f"estimator[{index}]" if is_list else "estimator")
        unfitted = clone(estimator) if estimator.__sklearn_is_fitted__() else estimator
        unfitted_estimators.append(unfitted)
        state = dict(vars(unfitted))
        strengths = {key: state.pop(key) for key in ("alpha", "C") if key in state}
        identities = type(unfitted), *state, *map(id, state.values())
        if (path_key := path_keys.get(identities)) is None:
            # The hash of a nested tuple is recomputed at each lookup, unlike that of a frozenset.
            path_key = path_keys[identities] = frozenset([(type(unfitted), _to_hashable(state))])
        key = path_key, _to_hashable(strengths)
        if (point := points_by_key.get(key)) is None:
            try:
                if path_key in first_templates:
                    template = _copy_with_strengths(first_templates[path_key], strengths)
                else:
                    template = first_templates[path_key] = clone(unfitted)
                    template._validate_params()
                alpha = _get_path_alpha(template)
            except ValueError as error:
                raise type(error)(f"In {name}: {error}") from None
            point = points_by_key[key] = PathPoint(
                path_key if alpha else len(templates), alpha, len(templates)
            )
            templates.append(template)
        points.append(point)
    return templates, points


def _copy_with_strengths(template: Any, strengths: dict[str, Any]) -> Any:
    """A template is cloned before any fit, so two of them can share their other parameters."""
    duplicate = object.__new__(type(template))
    duplicate.__dict__ = vars(template) | strengths
    validate_parameter_constraints(
        template._parameter_constraints, strengths, type(template).__name__
    )
    return duplicate


def copy_prototype(prototype: Any) -> Any:
    """Like `clone`, which is too slow for small fits, but keeps the column metadata of X."""
    model = object.__new__(type(prototype))
    state = model.__dict__ = vars(prototype).copy()
    for name in ("class_weight", *PER_FEATURE_PARAMETERS):
        state[name] = state[name] if state[name] is None else deepcopy(state[name])
    if "feature_names_in_" in state:
        state["feature_names_in_"] = state["feature_names_in_"].copy()
    return model


def _require_estimator(estimator: Any, name: str) -> None:
    if not isinstance(estimator, LogisticEstimator):
        raise TypeError(
            f"fit_many takes estimators of skl_torch_logreg, but {name} is a "
            f"{type(estimator).__name__}. For a Pipeline, transform X first and pass the last step."
        )


def _get_path_alpha(template: Any) -> float:
    """The effective alpha, or zero if `template` is never part of a path."""
    if not isinstance(template, SingleModelEstimator) or template._is_ordinal:
        return 0.0
    alpha, _ = resolve_penalty(template.alpha, template.C, template.l1_ratio, template.penalty)
    return 0.0 if template._trains_by_epochs() else alpha


def _to_hashable(value: Any) -> object:
    """Equal only for equal values of the same type. Unknown types are compared by identity."""
    if value is None or isinstance(value, str | Number):
        return type(value), value
    if isinstance(value, dict):
        return (
            type(value),
            tuple(map(_to_hashable, value)),
            tuple(map(_to_hashable, value.values())),
        )
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_to_hashable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return id(value)
