"""Tracing each of the model's features through a Pipeline, to the columns of X it depends on."""

import re
from collections import Counter
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, PolynomialFeatures

from ...formula.transformer import Formula
from ...problem.columns import Columns
from ...problem.frames import get_categorical_type, get_column_names


@dataclass(frozen=True)
class Feature:
    name: str
    group: str  # the formula's term, or the column that an encoder expanded
    sources: frozenset[str]  # the columns of X that it depends on
    powers: Counter[str] | None = None  # of each factor, if it is known to be their product

    def get_powers(self) -> Counter[str]:
        return self.powers or Counter([self.group])


class Lineage:
    """`features` is the estimator's input. Each feature that cannot be traced is its own group."""

    def __init__(self, transformers: list[Any], inputs: list[str], columns: Columns) -> None:
        self.levels: dict[str, list[Any]] = {}  # by column of X, with the reference first
        self.reference_levels: dict[str, str] = {}  # by group, in the format of the feature names
        self.incomplete_factors: list[Any] = []  # a Formula's, with a level that no row has
        self.transformers = transformers
        self.inputs = inputs
        self._all_inputs = frozenset(self.inputs)
        input_features = [Feature(name, name, frozenset([name])) for name in self.inputs]
        features = self._trace_steps(transformers, input_features)
        names = list(map(columns.get_label, range(columns.count)))
        if len(features) != columns.count:
            features = self._create_untraced_features(names)
        elif columns.names is not None:
            features = _rename_features(features, names)
        self.features = features

    @property
    def used_inputs(self) -> list[str]:
        used_inputs = _merge_sources(self.features)
        return [name for name in self.inputs if name in used_inputs]

    def find_interactions(self) -> dict[str, list[str]]:
        """Map each group that is marginal to others, as `a` is to `a:b`, to those groups."""
        powers: dict[str, Counter[str]] = {}  # those common to all the features of a group
        for feature in self.features:
            feature_powers = feature.get_powers()
            powers[feature.group] = powers.get(feature.group, feature_powers) & feature_powers
        groups_by_factor: dict[str, list[str]] = {}
        for group, group_powers in powers.items():
            for factor in group_powers:
                groups_by_factor.setdefault(factor, []).append(group)
        interactions = {}
        for group, group_powers in powers.items():
            candidates = min(map(groups_by_factor.__getitem__, group_powers), key=len, default=[])
            if others := [other for other in candidates if group_powers < powers[other]]:
                interactions[group] = others
        return interactions

    def _create_untraced_features(self, names: Any) -> list[Feature]:
        return [Feature(str(name), str(name), self._all_inputs) for name in names]

    def _trace_steps(self, steps: list[Any], inputs: list[Feature]) -> list[Feature]:
        for step in steps:
            inputs = inputs if step in (None, "passthrough") else self._trace_step(step, inputs)
        return inputs

    def _trace_step(self, step: Any, inputs: list[Feature]) -> list[Feature]:
        """Return the output features of `step`, or none if it does not name them."""
        if isinstance(step, FrozenEstimator):
            return self._trace_step(step.estimator, inputs)
        if isinstance(step, Pipeline):
            return self._trace_steps([part for _, part in step.steps], inputs)
        input_names: Any = getattr(step, "feature_names_in_", None)
        if input_names is not None and len(inputs) != len(input_names):
            inputs = self._create_untraced_features(input_names)
        if input_names is None and inputs:
            input_names = [feature.name for feature in inputs]
        try:
            names = [str(name) for name in step.get_feature_names_out(input_names)]
        except AttributeError:
            if not isinstance(step, ColumnTransformer):
                return []
            output_count = max(output_slice.stop for output_slice in step.output_indices_.values())
            names = [f"x{index}" for index in range(output_count)]
        if not inputs:
            return self._create_untraced_features(names)
        inputs_by_name = dict(zip(input_names, inputs, strict=True))
        if isinstance(step, Formula):
            return self._trace_formula(step, inputs_by_name, names)
        if isinstance(step, ColumnTransformer):
            return self._trace_column_transformer(step, inputs_by_name, names)
        if isinstance(step, OneHotEncoder | OrdinalEncoder):
            self._record_levels(step, inputs)
        features = _trace_by_markers(step, inputs, names)
        if isinstance(step, PolynomialFeatures):
            return [
                replace(feature, powers=_multiply_features(inputs, exponents))
                for feature, exponents in zip(features, step.powers_, strict=True)
            ]
        return features

    def _trace_formula(
        self, formula: Formula, inputs: dict[str, Feature], names: list[str]
    ) -> list[Feature]:
        design = formula._design
        sources: dict[str, frozenset[str]] = {}
        factor_keys: dict[str, set[str]] = {}
        for term, part in design.subterms:
            factor_keys.setdefault(term, set()).update(key for key, _ in part)
            columns = [name for key, _ in part for name in design.factors[key].input_columns]
            sources[term] = sources.get(term, frozenset()) | _merge_sources(
                inputs[column] for column in columns
            )
            factor = design.factors[part[0][0]]
            if part == [(factor.expression, True)] and factor.reference_index is not None:
                self.reference_levels[term] = factor.get_column_names(False)[factor.reference_index]
        for term, group_columns in design.grouping_terms.items():
            factor_keys[term] = {term}
            sources[term] = _merge_sources(inputs[column] for column in group_columns)
        self.incomplete_factors += [
            factor for factor in design.factors.values() if factor.unobserved_levels
        ]
        for name, levels in formula.levels_.items():
            if name in inputs:
                self.levels[inputs[name].group] = levels
        return [
            Feature(name, term, sources[term], Counter(factor_keys[term]))
            for name, term in zip(names, formula.terms_, strict=True)
        ]

    def _trace_column_transformer(
        self, step: ColumnTransformer, inputs: dict[str, Feature], names: list[str]
    ) -> list[Feature]:
        features = self._create_untraced_features(names)
        input_names = np.array(list(inputs), dtype=object)
        for key, transformer, selection in step.transformers_:
            output_slice = step.output_indices_[key]
            if output_slice.stop == output_slice.start:
                continue
            selected = [inputs[name] for name in _resolve_selection(input_names, selection)]
            output_names = names[output_slice]
            outputs = self._trace_steps([transformer], selected)
            outputs = outputs or [
                Feature(name, name, _merge_sources(selected)) for name in output_names
            ]
            features[output_slice] = _rename_features(outputs, output_names)
        return features

    def _record_levels(self, encoder: Any, inputs: list[Feature]) -> None:
        dropped_indices = getattr(encoder, "drop_idx_", None)
        for index, (feature, levels) in enumerate(zip(inputs, encoder.categories_, strict=True)):
            reference_index = None if dropped_indices is None else dropped_indices[index]
            if reference_index is not None:
                self.reference_levels[feature.group] = f"{feature.name}_{levels[reference_index]}"
            levels = levels.tolist()
            self.levels[feature.group] = [levels.pop(reference_index or 0), *levels]


def _rename_features(features: list[Feature], names: list[str]) -> list[Feature]:
    return [replace(feature, name=name) for feature, name in zip(features, names, strict=True)]


def get_input_names(X: Any, steps: list[Any]) -> list[str]:
    """Return the column names that the first step uses. A list of documents has none."""
    accepts_any_name = bool(steps) and isinstance(steps[0], Formula)
    labels = get_column_names(X)
    if labels is not None and (accepts_any_name or all(isinstance(label, str) for label in labels)):
        return list(map(str, labels))
    shape = X.shape if hasattr(X, "shape") else (len(X), *np.shape(X[0]))
    return [f"x{column}" for column in range(shape[1] if len(shape) == 2 else 0)]


def _resolve_selection(names: Any, selection: Any) -> list[str]:
    """Return the `names` that a ColumnTransformer's `selection` selects."""
    if isinstance(selection, slice) and str in (type(selection.start), type(selection.stop)):
        start_index, last_index = (
            None if end is None else names.tolist().index(end)
            for end in (selection.start, selection.stop)
        )
        selection = slice(start_index, None if last_index is None else last_index + 1)
    if isinstance(selection, slice):
        return list(names[selection])
    selection = np.atleast_1d(selection).tolist()
    return selection if isinstance(selection[0], str) else list(names[selection])


def _trace_by_markers(step: Any, inputs: list[Feature], names: list[str]) -> list[Feature]:
    """Pass unique markers as input names, and find each output's inputs from its name."""
    unnamed_step = copy(step)
    markers = [f"\1{index}\2" for index in range(len(inputs))]
    vars(unnamed_step).pop("feature_names_in_", None)
    try:
        marked_names = unnamed_step.get_feature_names_out(markers)
    except ValueError:  # a nested transformer requires the fitted names
        marked_names = names
    features = []
    all_sources = _merge_sources(inputs)
    for name, marked_name in zip(names, marked_names, strict=True):
        used_inputs = [
            inputs[int(index)] for index in set(re.findall("\1(\\d+)\2", str(marked_name)))
        ]
        if len(used_inputs) == 1:
            features.append(replace(used_inputs[0], name=name))
        else:
            features.append(Feature(name, name, _merge_sources(used_inputs) or all_sources))
    return features


def _multiply_features(inputs: list[Feature], exponents: Any) -> Counter[str]:
    """The power of each factor in the product of `inputs` raised to `exponents`."""
    indices = np.repeat(np.arange(len(inputs)), exponents)
    return sum((inputs[index].get_powers() for index in indices), Counter())


def _merge_sources(features: Any) -> frozenset[str]:
    """Features often share one large set, which is returned instead of a copy."""
    source_sets = {feature.sources for feature in features}
    return source_sets.pop() if len(source_sets) == 1 else frozenset().union(*source_sets)


def validate_categories(X: Any, lineage: Lineage) -> None:
    """Raise ValueError for an unordered categorical column that the model read as numeric."""
    unencoded_columns = {
        feature.group
        for feature in lineage.features
        if feature.name.rpartition("__")[2] == feature.group
    }
    for name, label in zip(lineage.inputs, get_column_names(X) or (), strict=False):
        is_unencoded = name in unencoded_columns and name not in lineage.levels
        dtype = get_categorical_type(X[label]) if is_unencoded else None
        if dtype and not dtype.is_ordered and len(dtype.levels) > 2:
            raise ValueError(
                f"Column {name!r} is an unordered category, but the model read its levels as "
                "numbers and fitted one slope. Encode it with Formula or OneHotEncoder, or "
                "convert it to a numeric dtype to keep the slope."
            )
