"""`LogisticRegression` and `LogisticRegressionCV` as drop-in replacements for scikit-learn's."""

import inspect
import pydoc
import re
import subprocess
import sys
import warnings
from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from sklearn import linear_model
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel

import skl_torch_logreg
from skl_torch_logreg import (
    LogisticRegression,
    LogisticRegressionCV,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    summarize,
)
from skl_torch_logreg.plot import RegularizationPathDisplay

DROP_IN_CLASSES = [LogisticRegression, LogisticRegressionCV]
LAYOUTS = [{}, {"use_legacy_attributes": True}]
PENALTIES = {
    "default": {},
    "lasso": {"l1_ratios": [1], "solver": "saga"},
    "elastic net": {"l1_ratios": np.array([0.2, 0.8]), "solver": "saga"},
    "averaged": {"refit": False, "fit_intercept": False, "scoring": "neg_log_loss"},
}


@pytest.fixture
def ignore_warnings():
    """Suppress warnings, for deprecations in third-party libraries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.mark.parametrize("estimator_class", DROP_IN_CLASSES)
def test_subclasses_scikit_learn_and_documents_every_parameter(estimator_class):
    assert issubclass(estimator_class, getattr(linear_model, estimator_class.__name__))
    assert inspect.getdoc(estimator_class).splitlines()[0] in pydoc.render_doc(estimator_class)
    entries = re.findall(r"(?m)^(\w[\w, ]*?)(?: : .*)?\n {4}\S", inspect.getdoc(estimator_class))
    assert set(estimator_class().get_params()) <= {
        name for entry in entries for name in entry.split(", ")
    }


def test_version():
    assert skl_torch_logreg.__version__ == version("skl-torch-logreg")


def test_cv_signature_extends_scikit_learns():
    def get_signature(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    actual = get_signature(LogisticRegressionCV)
    expected = get_signature(linear_model.LogisticRegressionCV)
    assert actual[: len(expected)] == expected
    extra_names = [name for name, *_ in actual[len(expected) :]]
    assert extra_names == [
        "penalty",
        "device",
        "penalty_factor",
        "bounds",
        "feature_groups",
        "prior_coef",
        "target_type",
    ]
    assert repr(clone(LogisticRegressionCV(Cs=3))) == "LogisticRegressionCV(Cs=3)"


@pytest.mark.parametrize("solver", ["auto", "newton-cd", "newton-cd-gram", "liblinear"])
@pytest.mark.parametrize("estimator_class", DROP_IN_CLASSES)
def test_scikit_learns_parameters_are_accepted(estimator_class, solver):
    params = getattr(linear_model, estimator_class.__name__)(solver=solver).get_params()
    model = estimator_class(**params).fit(*simulate(60, 3))
    assert model.optimality_gap_ < 1e-6
    assert model.solver_ == "newton-cholesky"


@pytest.mark.parametrize(("alpha", "C"), [(0, np.inf), (0.25, 4), (50, 0.02)])
@pytest.mark.parametrize("estimator", [TorchLogisticClassifier, TorchOrdinalClassifier])
def test_alpha_is_the_inverse_of_C(estimator, alpha, C):
    X, y = simulate(200, 4, 3)
    assert_array_equal(estimator(alpha=alpha).fit(X, y).coef_, estimator(C=C).fit(X, y).coef_)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(alpha=2, C=0.5),
        TorchOrdinalClassifier(alpha=2, C=1),
        LogisticRegressionCV(alphas=3, Cs=3),
        TorchLogisticClassifierCV(alphas=np.ones(2), Cs=10),
    ],
    ids=repr,
)
def test_alpha_conflicts_with_C(model):
    with pytest.raises(ValueError, match=r"either 'alphas?' or 'Cs?', but not both"):
        model.fit(*simulate(60, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("estimator_class", [LogisticRegressionCV, TorchLogisticClassifierCV])
def test_cv_weights_test_scores_by_class_weight(estimator_class, dtype):
    X, _ = simulate(400, 10)
    y = X[:, 0] + np.random.default_rng(1).logistic(size=400) > 3
    X = X.astype(dtype)
    params = {"class_weight": "balanced", "scoring": "neg_log_loss", "solver": "newton-cholesky"}
    actual = estimator_class(**params).fit(X, y)
    expected = linear_model.LogisticRegressionCV(**params, tol=1e-6).fit(X, y)
    assert actual.alpha_ == pytest.approx(expected.alpha_)
    for name in ("scores_", "coefs_paths_", "coef_", "intercept_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=5e-3, strict=True)


def assert_attribute_close(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    assert np.shape(actual) == np.shape(expected)
    if np.asarray(expected).dtype != object:
        assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("grid", ["alphas", "Cs"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_cv_has_scikit_learns_attributes(n_classes, penalty, layout, grid, ignore_warnings):
    X, y = simulate(120, 4, n_classes)
    y = np.array(["a", "b", "c"])[y]
    params = {grid: [0.2, 1.0, 5.0], "cv": 3, **PENALTIES[penalty], **layout}
    actual = LogisticRegressionCV(**params).fit(X, y)
    expected = linear_model.LogisticRegressionCV(**params, tol=1e-9, max_iter=5000).fit(X, y)
    penalty_attributes = "alpha_", "alphas_", "C_", "Cs_", "l1_ratios_"
    for name in (*penalty_attributes, "scores_", "coefs_paths_", "coef_", "intercept_"):
        assert_attribute_close(getattr(actual, name), getattr(expected, name))
    assert np.shape(actual.l1_ratio_) == np.shape(expected.l1_ratio_)
    assert actual.n_iter_.shape == expected.n_iter_.shape
    assert actual.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-4)


@pytest.mark.parametrize("l1_ratios", [None, [0.0, 1.0]])
def test_plot_export_and_summary_accept_the_legacy_layout(l1_ratios):
    X, y = simulate(120, 4, 3)
    params = {"Cs": [0.1, 1.0, 10.0], "scoring": "neg_log_loss", "l1_ratios": l1_ratios}
    params |= {"penalty": "elasticnet"} if l1_ratios else {}
    legacy = LogisticRegressionCV(**params, use_legacy_attributes=True).fit(X, y)
    params.pop("penalty", None)
    current = TorchLogisticClassifierCV(**params).fit(X, y)
    actual, expected = map(RegularizationPathDisplay.from_estimator, (legacy, current))
    assert_array_equal(actual.coefs, expected.coefs)
    assert_array_equal(actual.scores, expected.scores)
    assert legacy.to_sklearn().get_params() == current.to_sklearn().get_params()
    if not l1_ratios:
        assert_array_equal(summarize(legacy, X, y).std_err, summarize(current, X, y).std_err)


@pytest.mark.parametrize(
    "search",
    [
        LogisticRegressionCV(Cs=[0.3], penalty="l1"),
        TorchLogisticClassifierCV(Cs=[0.3], l1_ratios=[1]),
    ],
)
def test_select_from_model_keeps_a_cross_validated_lassos_features(search):
    selector = SelectFromModel(search).fit(*simulate(200, 20))
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_assigned_coefficients_define_a_fitted_model(n_classes):
    """Federated learning assigns `coef_` and `intercept_`."""
    X, y = simulate(200, 4, n_classes)
    fitted, model = LogisticRegression().fit(X, y), LogisticRegression(warm_start=True)
    model.classes_ = list(range(n_classes))
    model.coef_, model.intercept_ = fitted.coef_.tolist(), fitted.intercept_.tolist()
    assert_allclose(model.to_sklearn().predict_proba(X), fitted.predict_proba(X))
    assert_allclose(summarize(model, X, y).std_err, summarize(fitted, X, y).std_err)
    assert_array_equal(model.net_.predict(X), model.predict(X))
    assert model.fit(X, y).n_iter_[0] == 1


@pytest.mark.parametrize("estimator_class", DROP_IN_CLASSES)
def test_eli5(estimator_class, ignore_warnings, import_or_skip):
    eli5 = import_or_skip("eli5")
    X, y = simulate(100, 3)
    model = estimator_class().fit(X, y)
    feature_weights = eli5.explain_weights(model).targets[0].feature_weights
    actual = {entry.feature: entry.weight for entry in feature_weights.pos + feature_weights.neg}
    assert [actual[f"x{j}"] for j in range(3)] == model.coef_[0].tolist()
    assert eli5.explain_prediction(model, X[0]).targets[0].proba == model.predict_proba(X[:1]).max()


def test_imbalanced_learn(ignore_warnings, import_or_skip):
    import_or_skip("imblearn")
    from imblearn.ensemble import BalancedBaggingClassifier
    from imblearn.over_sampling import SMOTE
    from imblearn.pipeline import make_pipeline

    X, _ = simulate(300, 3)
    y = X[:, 0] + np.random.default_rng(1).logistic(size=300) > 2
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    for wrap_model in (
        lambda model: make_pipeline(SMOTE(random_state=0), model),
        lambda model: BalancedBaggingClassifier(model, 3, random_state=0),
    ):
        actual, expected = (
            wrap_model(model).fit(X, y).predict_proba(X)
            for model in (LogisticRegression(), reference)
        )
        assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("estimator_class", DROP_IN_CLASSES)
def test_skops(estimator_class, ignore_warnings):
    from skops import io

    X, y = simulate(100, 3, 3)
    model = estimator_class().fit(X, y)
    serialized, name = io.dumps(model), f"skl_torch_logreg.{estimator_class.__name__}"
    assert io.get_untrusted_types(data=serialized) == [name]
    assert_array_equal(io.loads(serialized, [name]).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("serialization", ["cloudpickle", "skops"])
@pytest.mark.parametrize("estimator_class", DROP_IN_CLASSES)
def test_mlflow(estimator_class, serialization, tmp_path, ignore_warnings, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc
    import mlflow.sklearn

    X, y = simulate(100, 3)
    model, path = estimator_class().fit(X, y), tmp_path / "model"
    options = {"serialization_format": serialization, "pip_requirements": []}
    if serialization == "skops":
        options["skops_trusted_types"] = [f"skl_torch_logreg.{estimator_class.__name__}"]
    mlflow.sklearn.save_model(model, path, **options)
    assert_array_equal(mlflow.sklearn.load_model(str(path)).coef_, model.coef_)
    assert_array_equal(mlflow.pyfunc.load_model(str(path)).predict(X), model.predict(X))


def test_missing_private_name_fails_at_import():
    code = (
        "import sklearn.base; del sklearn.base._fit_context;"
        "from skl_torch_logreg import LogisticRegression"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: cannot import name '_fit_context'" in result.stderr
