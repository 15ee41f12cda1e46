"""Saved models predict without torch or numba, and convert to scikit-learn's classes."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skl_torch_logreg import (
    Formula,
    LogisticRegression,
    LogisticRegressionCV,
    TorchConditionalClassifier,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchMixedEffectsClassifier,
    TorchOrdinalClassifier,
    convert_to_sklearn,
)

METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
SERVING_SCRIPT = f"""
import copy, pickle, sys
import skl_torch_logreg
from sklearn.base import clone

results = []
for model, X, y in pickle.load(sys.stdin.buffer):
    repr(model), clone(model), copy.deepcopy(model), model.score(X, y)
    model = pickle.loads(pickle.dumps(model))
    results.append([getattr(model, method)(X) for method in {METHODS}])
assert not sys.modules.keys() & {{"torch", "numba", "skorch"}}
pickle.dump(results, sys.stdout.buffer)
"""


def simulate(row_count=300, class_count=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    latent = X @ [1.0, -2.0, 0.5, 0.0] + rng.logistic(size=row_count)
    return X, latent.argsort().argsort() * class_count // row_count


def test_loading_and_predicting_import_neither_torch_nor_numba():
    X, y = simulate()
    frame, labels = pd.DataFrame(X, columns=list("abcd")), np.array(["low", "mid", "high"])[y]
    indicators, large_X = np.eye(3, dtype=int)[y], np.tile(X, (1000, 1)).astype(np.float32)
    fitted = [
        (model.fit(features, target), features, target)
        for model, features, target in [
            (LogisticRegression(), frame, labels),
            (TorchLogisticClassifier(l1_ratio=1), csr_array(X), y == 0),
            (TorchLogisticClassifier(target_type="multilabel"), X, indicators),
            (TorchLogisticClassifier(target_type="proportions"), X, y / 2),
            (TorchLogisticClassifier(multi_class="ovr"), X, y),
            (TorchLogisticClassifier(solver="adam", max_iter=2), X, y),
            (TorchOrdinalClassifier(order=["low", "mid", "high"]), frame, labels),
            (TorchLogisticClassifierCV(alphas=2), X, y),
            (LogisticRegressionCV(alphas=2), X.tolist(), y),
            (make_pipeline(Formula("a * b + bs(c, df=4)"), LogisticRegression()), frame, y),
            (TorchConditionalClassifier("d"), frame.round(), y == 0),
            (TorchMixedEffectsClassifier([3]), X.round(), y == 0),
        ]
    ]
    fitted.append((LogisticRegression().partial_fit(X, y, classes=range(3)), X, y))
    fitted.append((LogisticRegression(l1_ratio=1).fit(X, y).sparsify(), X, y))
    fitted.append((LogisticRegression().fit(large_X[:300], y), large_X, np.tile(y, 1000)))
    process = subprocess.run(
        [sys.executable, "-c", SERVING_SCRIPT], input=pickle.dumps(fitted), capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    for (model, features, _), results in zip(fitted, pickle.loads(process.stdout), strict=True):
        assert_array_equal(results[0], model.predict(features))
        for method, actual in zip(METHODS[1:], results[1:], strict=True):
            expected = getattr(model, method)(features)
            assert actual.dtype == expected.dtype
            assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    "model", [LogisticRegression(), LogisticRegression(multi_class="ovr"), TorchOrdinalClassifier()]
)
def test_arrays_and_tensors_give_the_same_predictions_in_the_tails(model, class_count):
    X, y = simulate(class_count=class_count)
    model, X = clone(model).fit(X, y), X * np.logspace(0, 4, len(X))[:, None]
    for method in METHODS:
        actual, expected = getattr(model, method)(X), getattr(model, method)(torch.from_numpy(X))
        assert np.isfinite(actual).all()
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def create_pipeline(model):
    selector = SelectFromModel(LogisticRegression(l1_ratio=1, alpha=8))
    return make_pipeline(StandardScaler(), selector, model)


@pytest.mark.parametrize(
    "create_estimator",
    [
        lambda: create_pipeline(LogisticRegressionCV(alphas=3)),
        lambda: GridSearchCV(
            create_pipeline(LogisticRegression(C=2)), {"logisticregression__C": [0.1, 1]}
        ),
        lambda: GridSearchCV(
            make_pipeline(LogisticRegression()),
            {
                "logisticregression": [
                    TorchLogisticClassifierCV(alphas="auto"),
                    LogisticRegression(),
                ]
            },
        ),
        lambda: CalibratedClassifierCV(
            create_pipeline(LogisticRegression(multi_class="ovr")), cv=2
        ),
        lambda: CalibratedClassifierCV(FrozenEstimator(LogisticRegression().fit(*simulate()))),
        lambda: StackingClassifier(
            [("a", LogisticRegression())], TorchLogisticClassifier(alpha=0.1)
        ),
    ],
)
def test_conversion_replaces_classifiers_at_any_depth(create_estimator):
    X, y = simulate()
    estimator = create_estimator().fit(X, y)
    converted = convert_to_sklearn(estimator)
    assert type(converted) is type(estimator)
    assert b"skl_torch_logreg" not in pickle.dumps(converted)
    assert b"skl_torch_logreg" in pickle.dumps(estimator)
    assert_allclose(converted.predict_proba(X), estimator.predict_proba(X), atol=1e-10)


def test_an_unfitted_classifier_converts_to_the_same_model():
    X, y = simulate()
    model = LogisticRegression(penalty="l1", alpha=5, fit_intercept=False, class_weight={0: 2})
    converted = convert_to_sklearn(make_pipeline(FunctionTransformer(lambda X: X), model))[-1]
    assert type(converted) is linear_model.LogisticRegression
    converted.set_params(tol=1e-10).fit(X, y == 0)
    assert_allclose(converted.coef_, model.fit(X, y == 0).coef_, atol=1e-4)


def test_converting_an_ordinal_model_names_it():
    with pytest.raises(TypeError, match="no equivalent of TorchOrdinalClassifier"):
        convert_to_sklearn(make_pipeline(StandardScaler(), TorchOrdinalClassifier()))


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("estimator", [LogisticRegression, TorchOrdinalClassifier])
def test_an_exported_module_takes_any_batch_size(estimator, class_count):
    X, y = simulate(class_count=class_count)
    model, batch = estimator().fit(X, y), torch.export.Dim("batch")
    program = torch.export.export(
        model.module_, (torch.tensor(X[:2]),), dynamic_shapes=[{0: batch}]
    )
    for row_count in (1, 7, 300):
        actual = program.module()(torch.tensor(X[:row_count])).detach()
        assert_allclose(actual, model.decision_function(X[:row_count]))
