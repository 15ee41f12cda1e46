"""`validate_bootstrap`, against a reference loop that uses scikit-learn's metrics and SciPy."""

from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectFpr, SelectKBest
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from skl_torch_logreg import (
    Formula,
    LogisticRegression,
    SeparationWarning,
    TorchOrdinalClassifier,
    validate_bootstrap,
)
from skl_torch_logreg.inference.diagnostics import optimism

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(120, 3)), columns=["u", "v", "w"])
X["diet"] = RNG.choice(["a", "b", "c"], 120)
Y = pd.Series(np.where(X["u"] + RNG.logistic(size=120) > 0.5, "yes", "no"))
FEATURES = X[["u", "v", "w"]].to_numpy()
RESAMPLE_COUNT = 8


def compute_expected_metrics(model, data, y):
    logits = model.decision_function(data)
    labels = y == "yes"
    design = np.column_stack((np.ones(len(y)), logits))
    slope = optimize.fsolve(lambda coef: design.T @ (labels - expit(design @ coef)), [0, 0])[1]
    return np.array([roc_auc_score(labels, logits), brier_score_loss(labels, expit(logits)), slope])


def assert_matches_loop(frame, model, data):
    rng = np.random.default_rng(0)
    differences = []
    for _ in range(RESAMPLE_COUNT):
        rows = rng.integers(len(Y), size=len(Y))
        with suppress(ValueError):  # a level is missing from the resample
            fitted = clone(model).fit(data.iloc[rows], Y.iloc[rows])
            training = compute_expected_metrics(fitted, data.iloc[rows], Y.iloc[rows])
            differences.append(training - compute_expected_metrics(fitted, data, Y))
    apparent = compute_expected_metrics(clone(model).fit(data, Y), data, Y)
    assert (frame["n_resamples"] == len(differences)).all()
    assert_allclose(frame["apparent"], apparent, atol=1e-4)
    assert_allclose(frame["corrected"], apparent - np.mean(differences, axis=0), atol=1e-4)


def create_encoder(numeric_step):
    return make_column_transformer((OneHotEncoder(), ["diet"]), (numeric_step, ["u", "v"]))


@pytest.mark.parametrize(
    ("steps", "params", "is_batched"),
    [
        ([Formula("u * diet + I(v**2)")], {"alpha": 0}, True),
        ([Formula("u + diet")], {"alpha": 5, "class_weight": "balanced"}, True),
        ([Formula("u + v + w")], {"l1_ratio": 1, "class_weight": {"yes": 2}}, True),
        ([Formula("u + diet")], {"alpha": 0, "firth": True}, True),
        ([create_encoder("passthrough")], {}, True),
        ([create_encoder(StandardScaler())], {}, False),
        ([Formula("bs(u, df=4) + diet")], {}, False),
        ([Formula("scale(u) + diet")], {}, False),
        ([Formula("u + v + w"), SelectKBest(k=2)], {}, False),
        ([Formula("u + v"), FunctionTransformer(lambda values: 2 * values)], {}, False),
    ],
)
def test_metrics_match_reference_loop(steps, params, is_batched, monkeypatch):
    spy = Mock(wraps=optimism.fit_many)
    monkeypatch.setattr(optimism, "fit_many", spy)
    model = make_pipeline(*steps, LogisticRegression(tol=1e-12, **params))
    assert_matches_loop(validate_bootstrap(model, X, Y, n_resamples=RESAMPLE_COUNT), model, X)
    assert any(call.args[1].ndim == 2 for call in spy.call_args_list) == is_batched
    assert not model[-1].__sklearn_is_fitted__()


@pytest.mark.filterwarnings("ignore:No features were selected")
def test_selector_without_output_is_refitted():
    data = X.assign(u=X["w"])
    model = make_pipeline(create_encoder(SelectFpr(alpha=0.05)), LogisticRegression(tol=1e-12))
    assert clone(model).fit(data, Y)[-1].n_features_in_ == 3
    assert_matches_loop(validate_bootstrap(model, data, Y, n_resamples=RESAMPLE_COUNT), model, data)


def test_missing_level_is_handled_as_in_reference_loop():
    data = X.assign(diet=["rare", *X["diet"][1:]])
    model = make_pipeline(Formula("u + diet"), LogisticRegression(tol=1e-12))
    with pytest.warns(FitFailedWarning, match="of 8 bootstrap resamples failed.*not seen in fit"):
        frame = validate_bootstrap(model, data, Y, n_resamples=RESAMPLE_COUNT)
    assert_matches_loop(frame, model, data)
    model.set_params(formula__handle_unknown="most_common")
    assert_matches_loop(validate_bootstrap(model, data, Y, n_resamples=RESAMPLE_COUNT), model, data)


def test_result_depends_only_on_seed(monkeypatch):
    def run_validation(features=FEATURES, estimator_type=LogisticRegression, **options):
        model = estimator_type(tol=1e-12)
        return validate_bootstrap(model, features, Y == "yes", n_resamples=5, **options)

    expected = run_validation()
    assert not np.allclose(run_validation(random_state=1), expected)
    for features in (sparse.coo_array(FEATURES), torch.tensor(FEATURES), FEATURES.tolist()):
        assert_allclose(run_validation(features), expected, atol=1e-4)
    assert_allclose(run_validation(estimator_type=TorchOrdinalClassifier), expected, atol=1e-4)
    monkeypatch.setattr(optimism, "MAX_BATCH_ENTRIES", 2 * len(Y))
    assert_allclose(run_validation(), expected, atol=1e-4)


def test_separated_and_single_class_resamples_are_reported():
    features = np.arange(8.0)[:, None]
    y = [0, 0, 0, 0, 0, 1, 0, 1]
    with pytest.warns((SeparationWarning, FitFailedWarning)) as records:
        frame = validate_bootstrap(LogisticRegression(alpha=0), features, y, n_resamples=30)
    assert len(records) == 3
    for record, text in zip(records, ["one class", "Separation", "no finite"], strict=True):
        assert text in str(record.message)
    assert 30 > frame.loc["auc", "n_resamples"] > frame.loc["calibration_slope", "n_resamples"] > 0
    assert np.isfinite(frame).all(axis=None)


def test_constant_model_has_no_calibration_slope():
    with pytest.warns(FitFailedWarning, match="no finite calibration slope"):
        frame = validate_bootstrap(LogisticRegression(), 0 * FEATURES, Y, n_resamples=3)
    assert_allclose(frame.loc[["auc", "calibration_slope"], "corrected"], [0.5, np.nan])


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (linear_model.LogisticRegression(), Y, {}, "an estimator from skl_torch_logreg"),
        (LogisticRegression(), X["diet"], {}, "needs 2 classes, but y has 3"),
        (LogisticRegression(target_type="proportions"), Y, {}, "target_type='proportions'"),
        (LogisticRegression(), Y, {"n_resamples": 0}, "positive integer"),
        (LogisticRegression(), Y[1:], {}, "inconsistent numbers of samples"),
    ],
)
def test_invalid_arguments_raise(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        validate_bootstrap(model, FEATURES, y, **options)
