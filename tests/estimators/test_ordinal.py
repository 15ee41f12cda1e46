"""The proportional-odds model."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate_ordinal
from scipy.optimize import approx_fprime
from scipy.special import expit
from sklearn.exceptions import DataConversionWarning
from sklearn.model_selection import KFold, cross_val_predict
from statsmodels.miscmodels.ordinal_model import OrderedModel

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg import TorchOrdinalClassifier as Ordinal

LEVELS = np.array(["poor", "fair", "good", "excellent"])


def compute_level_probabilities(X, coef, thresholds):
    cumulative_probabilities = expit(thresholds - (X @ coef)[:, None])
    return np.diff(cumulative_probabilities, prepend=0, append=1)


def test_a_warm_start_reaches_the_optimum_of_a_cold_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = np.digitize(X @ [1.0, -1.0, 0.5] + rng.logistic(size=200), [-1, 0, 1])
    model = Ordinal(alpha=30, warm_start=True).fit(X, y)
    model.set_params(alpha=1).fit(X, y)
    assert_allclose(model.coef_, Ordinal().fit(X, y).coef_, atol=1e-5)


def test_matches_statsmodels():
    X, y = simulate_ordinal(400, 3)
    reference = OrderedModel(y, X, distr="logit")
    result = reference.fit(method="newton", disp=0)
    model = Ordinal(C=np.inf).fit(X, y)
    assert_allclose(model.coef_, result.params[:3], atol=1e-6)
    assert_allclose(
        model.thresholds_, reference.transform_threshold_params(result.params)[1:-1], atol=1e-6
    )
    assert_allclose(model.predict_proba(X), result.predict(X), atol=1e-6)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "l1_ratio"),
    [(200, 5, 0), (200, 5, 1), (40_000, 30, 0), (400, 500, 0), (50, 300, 0), (400, 500, 0.5)],
)
@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])
def test_optimality_conditions(n_rows, n_features, l1_ratio, convert_input):
    X, y = simulate_ordinal(n_rows, n_features)
    sample_weight = np.random.default_rng(0).uniform(0, 2, n_rows)
    with torch.device("meta"):
        model = Ordinal(C=0.1, l1_ratio=l1_ratio, tol=1e-8).fit(convert_input(X), y, sample_weight)

    def compute_smooth_objective(params):
        likelihoods = compute_level_probabilities(X, params[:n_features], params[n_features:])[
            np.arange(n_rows), y
        ]
        return (
            -0.1 * sample_weight @ np.log(likelihoods)
            + (1 - l1_ratio) / 2 * params[:n_features] @ params[:n_features]
        )

    params = np.r_[model.coef_, model.thresholds_]
    gradient = (
        approx_fprime(params, compute_smooth_objective, 1e-6)
        + approx_fprime(params, compute_smooth_objective, -1e-6)
    ) / 2
    l1_strength = l1_ratio * (np.arange(n_features + 3) < n_features)
    violation = np.where(
        params == 0, abs(gradient) - l1_strength, abs(gradient + l1_strength * np.sign(params))
    )
    assert violation.max() < 1e-4


@pytest.mark.parametrize("source", ["order", "pandas", "polars"])
def test_ordered_string_labels(source):
    X, y = simulate_ordinal(200, 3)
    labels = {
        "order": LEVELS[y],
        "pandas": pd.Series(pd.Categorical(LEVELS[y], LEVELS, ordered=True)),
        "polars": pl.Series(LEVELS[y], dtype=pl.Enum(LEVELS.tolist())),
    }[source]
    model = Ordinal(order=list(LEVELS) if source == "order" else None).fit(X, labels)
    numeric_model = Ordinal().fit(X, y)
    assert_array_equal(model.order_, LEVELS)
    assert_array_equal(model.classes_, np.sort(LEVELS))
    assert_allclose(model.predict_proba(X), numeric_model.predict_proba(X)[:, LEVELS.argsort()])
    assert_array_equal(model.predict(X), LEVELS[numeric_model.predict(X)])


@pytest.mark.parametrize(
    ("order", "message"),
    [(None, r"no order. Pass order=\["), (["poor", "good"], "order lacks"), (["poor"] * 2, "once")],
)
def test_string_labels_without_a_valid_order_raise(order, message):
    X, y = simulate_ordinal(50, 2)
    with pytest.raises(ValueError, match=message):
        Ordinal(order=order).fit(X, LEVELS[y])


@pytest.mark.parametrize("missing_level", [0, 1, 3])
def test_zero_weight_level_has_zero_probability(missing_level):
    X, y = simulate_ordinal(200, 3)
    subset_probabilities = (
        Ordinal().fit(X[y != missing_level], y[y != missing_level]).predict_proba(X)
    )
    weighted_probabilities = Ordinal().fit(X, y, y != missing_level).predict_proba(X)
    assert_allclose(
        weighted_probabilities, np.insert(subset_probabilities, missing_level, 0, axis=1), atol=1e-7
    )


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_level_missing_from_a_fold():
    X, y = simulate_ordinal(90, 2)
    y[(y == 1) & (np.arange(90) >= 30)] = 2
    model = Ordinal(order=[0, 1, 2, 3])
    probabilities = cross_val_predict(model, X, y, cv=KFold(3), method="predict_proba")
    assert_allclose(probabilities.sum(1), 1)
    assert not probabilities[:30, 1].any()


def test_two_levels_are_a_binary_model():
    X, y = simulate_ordinal(100, 3, 2)
    expected = TorchLogisticClassifier().fit(X, y).decision_function(X)
    assert_allclose(Ordinal(order=[1, 0]).fit(X, y).decision_function(X), expected, atol=1e-6)


@pytest.mark.parametrize("label_format", ["fractions", "cut", "cut series", "frame"])
def test_label_formats(label_format):
    X, ranks = simulate_ordinal(300, 3)
    string_labels = pd.Categorical.from_codes(ranks, ["low", "mid", "high", "top"], ordered=True)
    y = {
        "fractions": 3 + ranks / 2,
        "cut": pd.cut(ranks * 5, [-1, 2, 7, 12, 100]),
        "cut series": pd.cut(pd.Series(ranks * 5), [-1, 2, 7, 12, 100]),
        "frame": pd.DataFrame({"grade": string_labels}),
    }[label_format]
    expected = Ordinal().fit(X, ranks)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataConversionWarning)
        model = Ordinal().fit(X, y)
        assert model.score(X, y) == expected.score(X, ranks)
    assert_allclose(model.coef_, expected.coef_)
    assert_allclose(model.thresholds_, expected.thresholds_)
