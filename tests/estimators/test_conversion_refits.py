"""A converted estimator predicts and refits as the original does, or raises."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifier, TorchLogisticClassifierCV, convert_to_sklearn

X, y = make_classification(120, 5, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
Y = np.column_stack((y == 0, np.arange(120) % 3 == 0)).astype(int)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("alias", [False, True, "exposure"])
@pytest.mark.parametrize("multi_class", ["auto", "ovr"])
def test_conversion_keeps_metadata_requests(multi_class, alias, is_fitted):
    metadata = {"sample_weight": 1.0 + 9 * (y == 0)}
    metadata |= {"exposure": 1.0 + 9 * (y == 1)} if alias == "exposure" else {}
    with config_context(enable_metadata_routing=True):
        model = TorchLogisticClassifier(multi_class=multi_class)
        model.set_fit_request(sample_weight=alias).set_score_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=True), model)
        converted = convert_to_sklearn(pipeline.fit(X, y, **metadata) if is_fitted else pipeline)
        assert b"skl_torch_logreg" not in pickle.dumps(converted)
        results = [clone(each).fit(X, y, **metadata) for each in (converted, pipeline)]
        scores = [each.score(X, y, sample_weight=metadata["sample_weight"]) for each in results]
    assert_allclose(*(each.predict_proba(X) for each in results), atol=3e-3)
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize("is_fitted", [False, True])
def test_one_vs_rest_with_class_weights_is_rejected(is_fitted):
    model = TorchLogisticClassifier(multi_class="ovr", class_weight={0: 1, 1: 5, 2: 1})
    with pytest.raises(TypeError, match="'ovr' with a dict as class_weight"):
        convert_to_sklearn(model.fit(X, y) if is_fitted else model)
    assert_allclose(model.fit(X, y).to_sklearn().predict_proba(X), model.predict_proba(X))


OVR = TorchLogisticClassifier(multi_class="ovr")


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize(
    "search",
    [
        GridSearchCV(OVR, {"alpha": [300, 3]}),
        GridSearchCV(Pipeline([("model", OVR)]), [{"model__alpha": [1000, 3]}]),
        GridSearchCV(Pipeline([("model", "passthrough")]), {"model": [OVR], "model__alpha": [9]}),
        RandomizedSearchCV(OVR, {"alpha": loguniform(1, 300)}, n_iter=2, random_state=0),
    ],
)
def test_search_over_a_one_vs_rest_model_selects_the_same_model(search, is_fitted):
    search = clone(search).set_params(cv=2, scoring="neg_log_loss")
    converted = convert_to_sklearn(search.fit(X, y) if is_fitted else search).fit(X, y)
    assert_allclose(converted.predict_proba(X), search.fit(X, y).predict_proba(X), atol=3e-3)


@pytest.mark.parametrize(
    ("model", "grid"),
    [(TorchLogisticClassifier(), {"bounds": [(0, None)]}), (OVR, {"class_weight": [{1: 5}]})],
)
def test_search_over_an_unsupported_parameter_is_rejected(model, grid):
    with pytest.raises(TypeError, match=f"the search over '{next(iter(grid))}'"):
        convert_to_sklearn(GridSearchCV(model, grid))


@pytest.mark.parametrize(
    "params",
    [{"bounds": (0, None)}, {"solver": "liblinear"}, {"validation_fraction": 0.3}],
    ids=str,
)
def test_unsupported_option_allows_predictions_but_no_refit(params):
    model = TorchLogisticClassifier(**params)
    name = next(iter(params))
    with pytest.raises(TypeError, match=f"no equivalent of {name}"):
        convert_to_sklearn(model)
    for estimator in (model, GridSearchCV(model, {"alpha": [1]}, cv=2, error_score="raise")):
        converted = convert_to_sklearn(clone(estimator).fit(X, y))
        assert converted.predict_proba(X).shape == (120, 3)
        with pytest.raises(ValueError, match=f"cannot refit a model with {name}"):
            converted.fit(X, y)


@pytest.mark.parametrize(
    "model",
    [
        TorchLogisticClassifier(multi_class="multinomial"),
        TorchLogisticClassifierCV(alphas="auto", cv=2),
        TorchLogisticClassifierCV(refit="1se", cv=2),
    ],
)
def test_option_that_determines_the_penalty_converts_only_after_a_fit(model):
    with pytest.raises(TypeError, match="Fit the estimator before converting it"):
        convert_to_sklearn(model)
    model = clone(model).fit(X, y == 0)
    converted = convert_to_sklearn(model).fit(X, y == 0)
    assert_allclose(converted.predict_proba(X), model.predict_proba(X), atol=3e-3)


def test_multilabel_search_converts_with_its_splits_and_penalties():
    search = TorchLogisticClassifierCV(alphas=[300, 30, 3], cv=3, target_type="multilabel")
    converted = convert_to_sklearn(search).fit(X, Y)
    search.fit(X, Y)
    assert_allclose([each.scores_ for each in converted.estimators_], search.scores_, atol=1e-3)
    with pytest.raises(ValueError, match="a penalty for each label"):
        search.to_sklearn().fit(X, Y)


@pytest.mark.parametrize("features", [X, pd.DataFrame(X, columns=list("abcde"))])
def test_single_label_keeps_its_axis(features):
    model = TorchLogisticClassifier(target_type="multilabel").fit(features, Y[:, :1])
    for converted in (model.to_sklearn(), model.to_sklearn().fit(features, Y[:, :1])):
        assert_array_equal(converted.predict(features), model.predict(features))
        for method in ("predict_proba", "decision_function"):
            actual, expected = (getattr(each, method)(features) for each in (converted, model))
            assert actual.shape == (120, 1)
            assert_allclose(actual, expected, atol=1e-2)
