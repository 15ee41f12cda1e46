"""Every use of scikit-learn's private API. A name that has moved fails at import."""

import inspect
from copy import copy
from functools import cache
from typing import Any, ClassVar

from sklearn import config_context, get_config
from sklearn.base import _fit_context
from sklearn.callback import CallbackSupportMixin
from sklearn.callback._callback_support import callback_management_context
from sklearn.metrics._scorer import _BaseScorer
from sklearn.utils import Bunch
from sklearn.utils._metadata_requests import _raise_for_params
from sklearn.utils._param_validation import (
    Interval,
    Options,
    StrOptions,
    validate_parameter_constraints,
)
from sklearn.utils._set_output import _get_output_config as get_output_config
from sklearn.utils.metadata_routing import process_routing

__all__ = [
    "Interval",
    "Options",
    "ParameterHooks",
    "SklearnHooks",
    "StrOptions",
    "bind_class_labels",
    "copy_metadata_requests",
    "fit_context",
    "get_output_config",
    "get_tuned_positive_label",
    "validate_parameter_constraints",
]

# Validates the parameters before `fit`, and tears down scikit-learn's callbacks after it.
fit_context = _fit_context(prefer_skip_nested_validation=True)


class ParameterHooks:
    """Overrides of the private methods of `BaseEstimator`.

    Caching the signature, and validating only the parameters that differ from their defaults,
    saves a tenth of the time of a small fit.
    """

    _parameter_constraints: ClassVar[dict[str, Any]]

    @classmethod
    @cache
    def _get_defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls).parameters.values()
        return dict(sorted((p.name, p.default) for p in parameters if p.kind != p.VAR_KEYWORD))

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return list(cls._get_defaults())

    def _validate_params(self) -> None:
        changed = {
            name: value
            for name, default in self._get_defaults().items()
            if (value := getattr(self, name)) is not default
        }
        validate_parameter_constraints(self._parameter_constraints, changed, type(self).__name__)


class SklearnHooks(ParameterHooks, CallbackSupportMixin):
    """Calls of the private methods for callbacks and metadata routing."""

    # `LogisticRegression` overrides this to warn unless the solver is "lbfgs".
    set_callbacks = CallbackSupportMixin.set_callbacks

    def _has_sklearn_callbacks(self) -> bool:
        return hasattr(self, "_skl_callbacks")

    def _create_callback_context(self, max_subtasks: int) -> Any:
        # Tear down the callbacks of an attempt that a GPU failure has interrupted.
        with callback_management_context(self):
            pass
        return self._init_callback_context(max_subtasks=max_subtasks)

    def _get_callback_state(self) -> dict[str, Any]:
        """The attributes in which scikit-learn keeps its callbacks."""
        return {name: value for name, value in vars(self).items() if "_callback" in name}

    def _route_metadata(self, method: str, sample_weight: Any, params: dict[str, Any]) -> Bunch:
        """The metadata for each consumer: the callbacks, and a search's splitter and scorer."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        if get_config()["enable_metadata_routing"]:
            return process_routing(self, method, **weights, **params)
        _raise_for_params(params, self, method)
        return Bunch(
            callback=self._get_manual_callback_params(sample_weight),
            splitter={"split": {}},
            scorer={"score": weights},
        )


def copy_metadata_requests(source: Any, target: Any) -> None:
    """Repeat the `set_*_request` calls of `source` on `target`, for the methods that it has."""
    if not hasattr(source, "_metadata_request"):
        return
    with config_context(enable_metadata_routing=True):
        for method in ("fit", "partial_fit", "score"):
            requests = getattr(source._metadata_request, method).requests
            set_request = getattr(target, f"set_{method}_request", None)
            if set_request and "sample_weight" in inspect.signature(set_request).parameters:
                set_request(sample_weight=requests.get("sample_weight"))


def get_tuned_positive_label(tuned: Any) -> Any:
    """The class whose score a `TunedThresholdClassifierCV` thresholds, or None for the default."""
    return tuned._curve_scorer._get_pos_label()


def bind_class_labels(scorer: Any, classes: Any) -> Any:
    """A copy of `scorer` whose metric receives all `classes`, since a test fold may lack some."""
    if not isinstance(scorer, _BaseScorer):
        return scorer
    accepted = inspect.signature(scorer._score_func).parameters
    known = {"labels": classes} | ({"pos_label": classes[-1]} if len(classes) == 2 else {})
    bound = copy(scorer)
    bound._kwargs = {name: known[name] for name in known if name in accepted} | scorer._kwargs
    return bound
