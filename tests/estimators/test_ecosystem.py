"""In third-party tools, the classifier matches a converged LogisticRegression."""

import warnings

import joblib
import numpy as np
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier, StackingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import LogisticRegression, TorchLogisticClassifier


def make_problem(n_classes):
    X, y = make_classification(240, 7, n_informative=4, n_classes=n_classes, random_state=0)
    return X, y, np.random.default_rng(0).uniform(0.2, 3.0, len(y))


def make_reference_model(**params):
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **params)


def make_log_loss_scorer():
    scorer = get_scorer("neg_log_loss")
    is_routing = sklearn.get_config()["enable_metadata_routing"]
    return scorer.set_score_request(sample_weight=True) if is_routing else scorer


WRAPPERS = {
    "calibrated": lambda model: CalibratedClassifierCV(model, cv=3),
    "rfecv": lambda model: RFECV(model, cv=3, step=2, scoring=make_log_loss_scorer()),
    "select": SelectFromModel,
    "one_vs_rest": OneVsRestClassifier,
    "stacking": lambda model: StackingClassifier(
        [("weak", clone(model).set_params(alpha=100)), ("plain", model)], clone(model), cv=3
    ),
    "bagging": lambda model: BaggingClassifier(model, 4, max_features=0.8, random_state=0),
    "halving": lambda model: HalvingGridSearchCV(
        model, {"alpha": [1000, 30, 1.0]}, cv=3, scoring=make_log_loss_scorer(), random_state=0
    ),
}
WEIGHTED_ONLY_BY_ROUTING = {"rfecv", "one_vs_rest"}


def compute_wrapper_output(wrapper, model, n_classes, is_routing):
    X, y, sample_weight = make_problem(n_classes)
    is_weighted = is_routing or wrapper not in WEIGHTED_ONLY_BY_ROUTING
    with sklearn.config_context(enable_metadata_routing=is_routing):
        if is_routing:
            model.set_fit_request(sample_weight=True)
        meta_estimator = WRAPPERS[wrapper](model)
        meta_estimator.fit(X, y, **({"sample_weight": sample_weight} if is_weighted else {}))
        if wrapper == "select":
            return np.append(meta_estimator.get_support(), meta_estimator.threshold_)
        return meta_estimator.predict_proba(X)


@pytest.mark.parametrize("is_routing", [False, True], ids=["no_routing", "routing"])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_meta_estimator_matches_scikit_learn(wrapper, n_classes, is_routing):
    actual = compute_wrapper_output(
        wrapper, TorchLogisticClassifier(tol=1e-9), n_classes, is_routing
    )
    assert_allclose(
        actual,
        compute_wrapper_output(wrapper, make_reference_model(), n_classes, is_routing),
        atol=1e-6,
    )


def test_select_from_model_selects_nonzero_lasso_coefficients():
    X, y = make_classification(240, 12, n_informative=4, n_redundant=0, random_state=0)
    lasso_params = {"alpha": 10, "l1_ratio": 1.0}
    saga = linear_model.LogisticRegression(solver="saga", tol=1e-10, max_iter=10**4, **lasso_params)
    selector = SelectFromModel(LogisticRegression(**lasso_params)).fit(X, y)
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)
    assert_array_equal(selector.get_support(), SelectFromModel(saga).fit(X, y).get_support())
    assert 0 < selector.get_support().sum() < X.shape[1]


def compute_grid_search_scores(model, grid, n_jobs=None):
    X, y, _ = make_problem(3)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), model),
        {f"logisticregression__{name}": values for name, values in grid.items()},
        scoring="neg_log_loss",
        cv=3,
        n_jobs=n_jobs,
        error_score="raise",
    )
    return search.fit(X, y).cv_results_["mean_test_score"]


def test_grid_search_over_device():
    grid = {"device": ["auto", "cpu", torch.device("cpu")]}
    expected = compute_grid_search_scores(make_reference_model(), {"alpha": [1.0]}).repeat(3)
    assert_allclose(
        compute_grid_search_scores(LogisticRegression(tol=1e-9), grid), expected, rtol=1e-7
    )


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_parallel_grid_search_equals_serial(backend):
    grid = {"C": [0.01, 1.0, 100.0], "l1_ratio": [0.0, 0.5]}
    with joblib.parallel_config(backend):
        parallel = compute_grid_search_scores(LogisticRegression(), grid, n_jobs=2)
    assert_allclose(
        parallel, compute_grid_search_scores(LogisticRegression(), grid, n_jobs=1), rtol=1e-10
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_shap_linear_explainer(n_classes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # shap uses deprecated matplotlib APIs
        import shap

    X, y, _ = make_problem(n_classes)
    model = TorchLogisticClassifier(tol=1e-9).fit(X, y)
    actual = shap.LinearExplainer(model, X[:100])(X)
    expected = shap.LinearExplainer(make_reference_model().fit(X, y), X[:100])(X)
    assert_allclose(actual.values, expected.values, atol=1e-6)
    assert_allclose(
        actual.values.sum(1) + actual.base_values, model.decision_function(X), atol=1e-9
    )
