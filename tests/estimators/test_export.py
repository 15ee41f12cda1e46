"""Serving a fitted model without this package: scikit-learn, ONNX and torch.export."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from skl2onnx import to_onnx
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from skl_torch_logreg import (
    LogisticRegression,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    convert_to_sklearn,
)

SERVING_SCRIPT = """
import pickle, sys
model, X = pickle.load(sys.stdin.buffer)
probabilities = model.predict_proba(X)
assert not {"torch", "skorch", "skl_torch_logreg"} & set(sys.modules)
pickle.dump(probabilities, sys.stdout.buffer)
"""


def load_scaled_wine(n_classes):
    X, y = load_wine(return_X_y=True, as_frame=True)
    X[:] = scale(X)
    return X, np.array(["a", "b", "c"])[np.minimum(y, n_classes - 1)]


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("estimator", [TorchLogisticClassifier, TorchLogisticClassifierCV])
def test_to_sklearn_preserves_predictions(estimator, n_classes):
    X, y = load_scaled_wine(n_classes)
    model = estimator().fit(X, y)
    exported = model.to_sklearn()
    assert type(exported) is linear_model.LogisticRegression
    assert_array_equal(exported.feature_names_in_, X.columns)
    assert_array_equal(exported.predict(X), model.predict(X))
    assert_allclose(exported.predict_proba(X), model.predict_proba(X), atol=1e-12)
    assert not np.shares_memory(exported.coef_, model.coef_)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
def test_to_sklearn_refits_to_the_same_model(l1_ratio):
    X, y = load_scaled_wine(2)
    model = TorchLogisticClassifier(C=0.1, l1_ratio=l1_ratio, class_weight="balanced", tol=1e-9)
    exported = clone(model.fit(X, y).to_sklearn())
    exported.set_params(tol=1e-10, max_iter=10**4, random_state=0).fit(X, y)
    assert_allclose(exported.coef_, model.coef_, atol=1e-5)


@pytest.mark.parametrize(
    "params",
    [{}, {"C": 10}, {"l1_ratio": 1}, {"l1_ratio": 0.5}, {"solver": "saga", "dual": True}],
    ids=str,
)
def test_to_sklearn_refits_unscaled_data_without_warnings(params):
    X, y = load_breast_cancer(return_X_y=True)
    model = TorchLogisticClassifier(**params).fit(X, y)
    assert np.mean(model.to_sklearn().fit(X, y).predict(X) == model.predict(X)) > 0.95


def test_to_sklearn_requires_a_fitted_model():
    with pytest.raises(NotFittedError):
        TorchLogisticClassifier().to_sklearn()


def test_to_sklearn_serves_without_torch():
    X, y = load_scaled_wine(3)
    model = TorchLogisticClassifier().fit(X, y)
    request = pickle.dumps((model.to_sklearn(), X))
    response = subprocess.check_output([sys.executable, "-c", SERVING_SCRIPT], input=request)
    assert_allclose(pickle.loads(response), model.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        TorchLogisticClassifier(),
        LogisticRegression(l1_ratio=1, class_weight="balanced"),
        LogisticRegression(bounds=(0, None)),
        LogisticRegression(multi_class="ovr"),
        TorchLogisticClassifierCV(alphas=3),
        GridSearchCV(LogisticRegression(), {"alpha": [1, 10]}),
    ],
    ids=["ridge", "lasso", "bounds", "ovr", "cv", "grid search"],
)
def test_converted_pipeline_exports_to_onnx(estimator, n_classes):
    X, y = load_wine(return_X_y=True)
    X, y = X.astype(np.float32), np.array(["a", "b", "c"])[np.minimum(y, n_classes - 1)]
    pipeline = make_pipeline(StandardScaler(), clone(estimator)).fit(X, y)
    graph = to_onnx(convert_to_sklearn(pipeline), X[:1], options={"zipmap": False})
    labels, probabilities = ReferenceEvaluator(graph).run(None, {"X": X})
    assert_array_equal(labels, pipeline.predict(X))
    assert_allclose(probabilities, pipeline.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("is_ordinal", [False, True], ids=["logistic", "ordinal"])
def test_module_exports_with_a_dynamic_batch(is_ordinal, n_classes):
    X, y = load_scaled_wine(n_classes)
    X = X.to_numpy()
    ordinal = TorchOrdinalClassifier(order=["c", "a", "b"])
    model = (ordinal if is_ordinal else TorchLogisticClassifier()).fit(X, y)
    program = torch.export.export(
        model.module_, (torch.tensor(X[:4]),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    for rows in (X[:1], X):
        logits = program.module()(torch.tensor(rows)).detach().numpy()
        assert logits.shape == model.decision_function(rows).shape
        assert_allclose(logits, model.decision_function(rows), atol=1e-10)


@pytest.mark.parametrize(
    "params",
    [
        {"bounds": (0, None)},
        {"penalty_factor": np.arange(13)},
        {"feature_groups": np.arange(13) // 2, "l1_ratio": 1},
        {"prior_coef": np.ones(13)},
    ],
)
def test_conversion_refuses_an_unfitted_model_that_it_would_change(params):
    X, y = load_scaled_wine(2)
    search = GridSearchCV(TorchLogisticClassifier(**params), {"alpha": [1, 2]}, cv=2)
    with pytest.raises(TypeError, match=f"no equivalent of {next(iter(params))}"):
        convert_to_sklearn(search)
    assert_array_equal(convert_to_sklearn(search.fit(X, y)).predict(X), search.predict(X))
