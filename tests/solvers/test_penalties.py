"""Lasso, elastic net, penalty factors and bounds, verified by optimality conditions."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import (
    assert_optimal,
    compute_loss_gradient,
    fit_sklearn_reference,
    objective,
    simulate,
)

from skl_torch_logreg import TorchLogisticClassifier as Classifier


def append_duplicate_columns(X, y):
    """Exact and near duplicates, as in text features."""
    rng = np.random.default_rng(1)
    if sp.issparse(X):
        near_duplicates = X[:, :200].copy()
        near_duplicates.data *= 1 + 1e-3 * rng.normal(size=near_duplicates.nnz)
        return sp.hstack([X, X[:, :200], near_duplicates], format="csr"), y
    return np.c_[X, X[:, :3], X[:, :3] + 1e-4 * rng.normal(size=(len(y), 3))], y


PROBLEMS = {
    "small": lambda: (*simulate(200, 12), 0.1),
    "multinomial": lambda: (*simulate(300, 10, 4, decay=1.0), 0.1),
    "wide": lambda: (*simulate(50, 2000), 1.0),
    "tall": lambda: (*simulate(40_000, 30, decay=1.0), 0.003),
    "duplicates": lambda: (*append_duplicate_columns(*simulate(300, 8, 3)), 1.0),
    "many classes": lambda: (*simulate(1000, 80, 8), 0.1),
    "sparse duplicates": lambda: (
        *append_duplicate_columns(*simulate(2500, 3000, density=0.01)),
        3.0,
    ),
    "sparse multinomial": lambda: (*simulate(600, 800, 4, density=0.02), 2.0),
}


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize("name", PROBLEMS)
def test_optimality_conditions(name, l1_ratio):
    X, y, C = PROBLEMS[name]()
    sample_weight = np.random.default_rng(0).uniform(0.2, 2, len(y))
    with torch.device("meta"):  # any tensor on the default device would fail
        model = Classifier(C=C, l1_ratio=l1_ratio).fit(X, y, sample_weight)
    strict_model = Classifier(C=C, l1_ratio=l1_ratio, tol=1e-9).fit(X, y, sample_weight)
    assert_optimal(strict_model, X, y, C, l1_ratio, sample_weight)
    actual_objective, min_objective = (
        objective(fitted, X, y, C, l1_ratio, sample_weight) for fitted in (model, strict_model)
    )
    assert actual_objective < min_objective * (1 + 1e-6)
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size or name == "duplicates"


def test_matches_saga():
    X, y = simulate(150, 6, 3)
    expected = fit_sklearn_reference(X, y, solver="saga", C=0.1, l1_ratio=0.7, random_state=0)
    model = Classifier(C=0.1, l1_ratio=0.7, solver="lbfgs").fit(X, y)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalty_factor_and_bounds(l1_ratio, n_classes):
    X, y = simulate(300, 6, n_classes)
    penalty_factor = np.array([0, 0.5, 1, 3, 0, 1])
    lower, upper = (
        np.array([0, 0, -0.1, -np.inf, -np.inf, 0.3]),
        np.array([1, np.inf, 0.1, 0, np.inf, 0.3]),
    )
    model = Classifier(C=0.1, l1_ratio=l1_ratio, penalty_factor=penalty_factor)
    assert_optimal(model.fit(X, y), X, y, 0.1, l1_ratio, factor=penalty_factor)
    model.set_params(bounds=(lower, upper)).fit(X, y)
    assert_optimal(model, X, y, 0.1, l1_ratio, factor=penalty_factor, bounds=(lower, upper))


def test_sign_constraint_on_wide_sparse_data():
    X, y = simulate(500, 4000, density=0.002)
    assert_optimal(Classifier(bounds=(0, None)).fit(X, y), X, y, bounds=(0, np.inf))


def test_empty_column_respects_its_bounds():
    X, y = simulate(50, 5000, density=0.001)
    assert Classifier(bounds=(0.01, 1)).fit(X, y).coef_.min() == 0.01


def test_column_with_equal_bounds_is_an_offset():
    X, y = simulate(300, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "exposure"])
    model = Classifier(C=np.inf, bounds={"exposure": (1, 1)}).fit(frame, y)
    expected = sm.Logit(y, sm.add_constant(X[:, :2]), offset=X[:, 2]).fit(disp=0).params
    assert_allclose([*model.intercept_, *model.coef_[0]], [*expected, 1], atol=1e-7)


def test_options_by_column_name():
    X, y = simulate(100, 3)
    frame = pd.DataFrame(X, columns=list("abc"))
    expected = Classifier(penalty_factor=[1, 9, 1], bounds=([0, -9, -9], [9, 9, 0])).fit(X, y)
    for penalty_factor, bounds in [
        ({"b": 9}, {"a": (0, None), "c": (None, 0)}),
        (pd.Series({"c": 1, "a": 1, "b": 9}), ({"a": 0}, {"c": 0})),
    ]:
        assert_allclose(
            Classifier(penalty_factor=penalty_factor, bounds=bounds).fit(frame, y).coef_,
            expected.coef_,
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"penalty_factor": [1, 1]}, "penalty_factor needs one value for each of the 3"),
        ({"penalty_factor": [1, -1, 1]}, "penalty_factor must be finite and not negative"),
        ({"penalty_factor": [1, np.nan, 1]}, "penalty_factor must be finite"),
        ({"penalty_factor": "strong"}, "penalty_factor must hold numbers"),
        ({"penalty_factor": {"z": 0}}, r"penalty_factor names columns that are not in X: \['z'\]"),
        ({"bounds": ([0, 0], 1)}, "bounds needs one value"),
        ({"bounds": (1, [2, 0, 2])}, "bounds leave no value for column 'b'"),
        ({"bounds": (np.nan, 1)}, "bounds leave no value"),
        ({"bounds": {"z": (0, 1)}}, "bounds names columns"),
        ({"bounds": 0}, "bounds must be a pair"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "l1_ratio must be specified"),
    ],
)
def test_invalid_option_error_names_the_parameter(params, message):
    X, y = simulate(30, 3)
    with pytest.raises(ValueError, match=message):
        Classifier(**params).fit(pd.DataFrame(X, columns=list("abc")), y)


def test_weak_lasso_with_many_classes_on_unscaled_columns():
    X, y = simulate(4000, 80, 12)
    X = (X + 3) * np.logspace(-4, 4, 80)
    default_model, strict_model = (
        Classifier(C=30, l1_ratio=1, tol=tol).fit(X, y) for tol in (1e-4, 1e-7)
    )
    gradient = compute_loss_gradient(strict_model, X, y)[0] * 30
    assert (abs(gradient) < 1 + 1e-3 * X.std(0) + 0.01).all()
    assert objective(default_model, X, y, 30, 1) < objective(strict_model, X, y, 30, 1) * (1 + 1e-6)


@pytest.mark.parametrize("bounds", [(0, None), (None, -1)])
def test_one_sided_bounds_preserve_unpenalised_softmax_probabilities(bounds):
    X, y = simulate(300, 4, 3)
    unbounded = Classifier(C=np.inf).fit(X + 1e4, y)
    bounded = Classifier(C=np.inf, bounds=bounds).fit(X + 1e4, y)
    assert (bounded.coef_ == bounded.coef_.clip(*bounds)).all()
    assert_allclose(bounded.predict_proba(X + 1e4), unbounded.predict_proba(X + 1e4), atol=1e-8)
