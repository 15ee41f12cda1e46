"""Logistic regression for scikit-learn, on torch: right by default, and fast."""

from .lazy_imports import LAZY_MODULES

__lazy_modules__ = LAZY_MODULES

from .differentiable import fit_differentiable
from .estimators.classifier import TorchLogisticClassifier
from .estimators.conversion import convert_to_sklearn
from .estimators.cv import TorchLogisticClassifierCV
from .estimators.logistic_regression import LogisticRegression
from .estimators.logistic_regression_cv import LogisticRegressionCV
from .estimators.many import fit_many
from .estimators.ordinal import TorchOrdinalClassifier
from .estimators.updating import update_model
from .exceptions import SeparationWarning
from .formula.transformer import Formula
from .grouped.conditional import TorchConditionalClassifier
from .grouped.mixed_effects import TorchMixedEffectsClassifier
from .inference.diagnostics.bootstrap_validation import validate_bootstrap
from .inference.diagnostics.influence import compute_influence
from .inference.summarize import summarize
from .inference.summary import Summary

__version__ = "0.4.0"

__all__ = [
    "Formula",
    "LogisticRegression",
    "LogisticRegressionCV",
    "SeparationWarning",
    "Summary",
    "TorchConditionalClassifier",
    "TorchLogisticClassifier",
    "TorchLogisticClassifierCV",
    "TorchMixedEffectsClassifier",
    "TorchOrdinalClassifier",
    "compute_influence",
    "convert_to_sklearn",
    "fit_differentiable",
    "fit_many",
    "summarize",
    "update_model",
    "validate_bootstrap",
]
