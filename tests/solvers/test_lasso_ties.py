"""Where a lasso has many optima, every route returns the one of least Euclidean norm."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from reference_solver import estimate_relative_gap
from scipy.sparse import csr_array
from scipy.special import expit

from skl_torch_logreg import (
    LogisticRegression,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
)
from skl_torch_logreg.options import KernelMode, override_options
from skl_torch_logreg.problem import solve


def simulate_one_hot(class_count, row_count=300):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(size)[rng.integers(size, size=row_count)] for size in (2, 2, 3, 4, 6)])
    X = np.column_stack((X, X[:, 5], rng.normal(size=row_count)))
    logits = X @ rng.normal(size=(X.shape[1], class_count))
    return X, (logits - logits.mean(0) + rng.gumbel(size=logits.shape)).argmax(1)


def test_duplicate_and_complementary_columns_share_a_coefficient(executor):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=200).astype(float)
    y = rng.random(200) < expit(2 * x - 1)
    single = LogisticRegression(l1_ratio=1).fit(x[:, None], y)
    model = LogisticRegression(l1_ratio=1).fit(np.column_stack((x, x, 1 - x, x / 2)), y)
    assert_allclose(model.coef_[0], single.coef_.item() * np.array([1, 1, -1, 0]) / 3, 1e-6)


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (2, {}),
        (2, {"fit_intercept": False}),
        (2, {"bounds": (-0.5, 0.7)}),
        (2, {"prior_coef": np.linspace(-1, 1, 19), "class_weight": "balanced"}),
        (3, {}),
        (4, {"penalty_factor": [1] * 18 + [0]}),
    ],
)
def test_it_is_the_limit_of_an_elastic_net(class_count, params, executor):
    X, y = simulate_one_hot(class_count)
    model = LogisticRegression(alpha=2, l1_ratio=1, **params).fit(X, y)
    limit = LogisticRegression(alpha=2, l1_ratio=1 - 1e-4, tol=1e-7, **params).fit(X, y)
    assert_allclose(model.coef_[:, :18], limit.coef_[:, :18], atol=3e-3)
    if "class_weight" not in params:
        assert estimate_relative_gap(model, X, y) <= model.optimality_gap_ + 1e-10 <= 1e-6


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("convert", [np.asarray, csr_array, np.float32])
def test_features_depend_on_neither_the_route_nor_the_order_of_the_rows(class_count, convert):
    X, y = simulate_one_hot(class_count)
    X, order = convert(X), np.random.default_rng(1).permutation(len(y))
    expected = LogisticRegression(alpha=2, l1_ratio=1).fit(X, y).coef_
    for mode in (KernelMode.COMPILE, KernelMode.OFF):
        with override_options(kernel_mode=mode):
            model = LogisticRegression(alpha=2, l1_ratio=1).fit(X[order], y[order])
            search = TorchLogisticClassifierCV(alphas=[9, 2], l1_ratios=[1], cv=2).fit(X, y)
            batch = fit_many(model, X, np.stack([y[::-1], y]))
        for coef in (model.coef_, search.coef_path_[0, 1], batch[1].coef_):
            assert_array_equal(coef != 0, expected != 0)
            assert_allclose(coef, expected, atol=3e-3)


def test_ordinal_thresholds_absorb_the_shift():
    X, y = simulate_one_hot(3)
    model = TorchOrdinalClassifier(alpha=2, l1_ratio=1).fit(X, y)
    limit = TorchOrdinalClassifier(alpha=2, l1_ratio=1 - 1e-4, tol=1e-7).fit(X, y)
    assert_allclose(model.coef_, limit.coef_, atol=3e-3)
    assert_allclose(model.thresholds_, limit.thresholds_, atol=3e-3)


def test_one_hot_churn_selects_the_same_features_with_any_executor(get_shared_path):
    table = pd.read_csv(get_shared_path("telco_churn.csv.gz")).dropna()
    y = table.pop(table.columns[-1])
    X = pd.get_dummies(table.loc[:, table.nunique() < 100], dtype=float)
    masks = []
    for mode in (KernelMode.COMPILE, KernelMode.OFF):
        with override_options(kernel_mode=mode):
            masks.append(LogisticRegression(C=0.05, l1_ratio=1).fit(X, y).coef_ != 0)
    assert_array_equal(*masks)


def test_a_unique_optimum_stays_in_the_kernel(spy):
    preparations = spy(solve, "TrainingSet")
    for shape in ((200, 10), (40, 300), (200, 10, 3)):
        LogisticRegression(alpha=3, l1_ratio=1).fit(*simulate(*shape))
    assert not preparations


def test_gap_covers_the_rounding_of_the_selected_optimum():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 1))
    X = np.hstack((x + 1e5, x + 1e5, rng.normal(size=(200, 2)))).astype(np.float32)
    y = rng.random(200) < expit(3 * x[:, 0])
    model = LogisticRegression(l1_ratio=1).fit(X, y)
    assert estimate_relative_gap(model, X, y) <= model.optimality_gap_ + 1e-10
