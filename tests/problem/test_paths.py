"""The full-data regularization path, the automatic grid, and the selection of C."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_data import simulate
from reference_solver import estimate_relative_gap
from sklearn.base import clone

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV as ClassifierCV
from skl_torch_logreg import fit_many


@pytest.mark.parametrize(
    ("shape", "l1_ratio"),
    [
        ({"n": 200, "d": 10, "decay": 0.7}, 0),
        ({"n": 200, "d": 10, "decay": 0.7}, 1),
        ({"n": 300, "d": 6, "n_classes": 3}, 1),
        ({"n": 60, "d": 300}, 0),
        ({"n": 60, "d": 300}, 0.9),
        ({"n": 3000, "d": 120, "density": 0.05}, 1),
        ({"n": 600, "d": 700, "density": 0.08}, 1),
    ],
)
@pytest.mark.usefixtures("two_threads")
def test_problem_batches_certify_each_path_point_on_its_training_rows(shape, l1_ratio, get_results):
    X, y = simulate(**shape)
    sample_weight = np.random.default_rng(0).uniform(0.5, 3, len(y))
    train, test = np.r_[10 : len(y), 10:20], np.arange(10)  # rows 10-19 occur twice
    Cs, folds = (
        np.geomspace(0.3, 0.02, 12),
        [(train, test), (test.tolist() + train[20:].tolist(), test)],
    )
    search = ClassifierCV(Cs=Cs, l1_ratios=[l1_ratio], cv=folds).fit(X, y, sample_weight)
    assert [result.methods[0].executor for result in get_results()] == ["kernel"]  # the refit
    for j in (0, 5):
        model = Classifier(C=Cs[j], l1_ratio=l1_ratio)
        model.coef_, model.intercept_ = search.coef_path_[0, j], search.intercept_path_[0, j]
        assert estimate_relative_gap(model, X, y, sample_weight) <= 1e-6
        fold_params = search.coefs_paths_[0, 0, j]
        model.coef_, model.intercept_ = fold_params[:, :-1], fold_params[:, -1]
        gap = estimate_relative_gap(model, X[train], y[train], sample_weight[train])
        assert gap - 1e-10 <= search.optimality_gaps_[0, 0, j] <= 1e-6


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"l1_ratios": [0.4], "class_weight": "balanced"},
        {"fit_intercept": False},
        {"penalty_factor": [0, 2, 0.5, 1, 1]},
        {"bounds": (0, None)},
    ],
)
def test_automatic_lasso_grid_starts_where_the_first_coefficient_enters(params, n_classes):
    X, y = simulate(200, 5, n_classes, decay=0.5)
    X, sample_weight = 7 * X + 3, np.random.default_rng(0).uniform(1, 4, 200)
    search = ClassifierCV(**{"Cs": "auto", "l1_ratios": [1], "cv": 2} | params).fit(
        X, y, sample_weight
    )
    penalized = slice("penalty_factor" in params, None)
    assert abs(search.coef_path_[0, 0][:, penalized]).max() < 1e-7
    shared_params = {name: value for name, value in params.items() if name != "l1_ratios"}
    next_model = Classifier(C=search.Cs_[0] * 1.01, l1_ratio=search.l1_ratio_, **shared_params)
    assert next_model.fit(X, y, sample_weight).coef_[:, penalized].any()
    assert len(search.Cs_) == 50


def test_automatic_ridge_grid_scales_with_X_and_contains_the_best_C():
    X, y = simulate(200, 20)
    unscaled, scaled = (ClassifierCV(Cs="auto").fit(X * scale, y) for scale in (1, 1e4))
    assert_allclose(scaled.Cs_ * 1e8, unscaled.Cs_)
    assert unscaled.Cs_[2] < unscaled.C_ < unscaled.Cs_[-3]
    assert len(ClassifierCV(Cs="auto", l1_ratios=[0, 1]).fit(X * 0, y).Cs_) == 1


def test_one_standard_error_rule():
    X, y = simulate(200, 30)
    params = {"Cs": np.geomspace(10, 0.01, 30), "l1_ratios": [0.5, 1]}
    best_search, search = (ClassifierCV(**params, refit=refit).fit(X, y) for refit in (True, "1se"))
    scores = search.scores_[:, params["l1_ratios"].index(best_search.l1_ratio_)]
    mean_scores, best_index = scores.mean(0), scores.mean(0).argmax()
    is_within = mean_scores >= mean_scores[best_index] - scores[:, best_index].std(ddof=1) / 5**0.5
    assert search.C_ == params["Cs"][is_within].min() < best_search.C_
    assert search.l1_ratio_ == best_search.l1_ratio_
    expected = Classifier(C=search.C_, l1_ratio=search.l1_ratio_).fit(X, y)
    assert_allclose(search.coef_, expected.coef_, atol=1e-5)


@pytest.mark.parametrize(
    ("l1_ratio", "alphas"), [(1, [1.2, 1.1, 0.99, 0.98]), (0, [1e14, 1e13, 1, 0.1])]
)
def test_path_continues_after_points_that_needed_no_hessian(l1_ratio, alphas, get_results):
    """The first two points are certified at their starts, before any Hessian is computed."""
    X, y = simulate(400, 60)
    alphas = np.multiply(alphas, abs(X.T @ (y - y.mean())).max())
    models = fit_many([Classifier(alpha=a, l1_ratio=l1_ratio) for a in alphas], X, y)
    assert {method.executor for result in get_results() for method in result.methods} == {"kernel"}
    for model in models:
        assert_allclose(model.coef_, clone(model).fit(X, y).coef_, atol=1e-3)
