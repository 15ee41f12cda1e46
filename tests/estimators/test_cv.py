"""The cross-validated classifier."""

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg import TorchLogisticClassifierCV as ClassifierCV


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"refit": False, "fit_intercept": False},
        {"scoring": "accuracy", "class_weight": "balanced"},
        {"scoring": "balanced_accuracy"},
        {"class_weight": {0: 5.0, 1: 0.5}},
    ],
)
def test_matches_scikit_learn(params, n_classes):
    X, y = simulate(150, 5, n_classes)
    sample_weight = np.random.default_rng(0).uniform(0.5, 2, 150)
    params = {"alphas": [1, 100, 0.01], "cv": 3, "scoring": "neg_log_loss", **params}
    model = ClassifierCV(**params).fit(X, y, sample_weight)
    expected = LogisticRegressionCV(**params, solver="newton-cholesky", tol=1e-12).fit(
        X, y, sample_weight
    )
    for name in (
        "alpha_",
        "l1_ratio_",
        "alphas_",
        "scores_",
        "coefs_paths_",
        "coef_",
        "intercept_",
    ):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-5, err_msg=name)
    assert model.n_iter_.shape == expected.n_iter_.shape
    assert model.score(X, y) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])
def test_matches_a_grid_search_over_both_axes(convert_input):
    X, y = simulate(200, 8, 3)
    common_params = {"penalty_factor": np.arange(8) / 4, "bounds": (-0.5, None)}
    grid = {"C": [0.03, 0.3, 3], "l1_ratio": [0, 0.5, 1]}
    model = ClassifierCV(Cs=grid["C"], l1_ratios=grid["l1_ratio"], **common_params).fit(
        convert_input(X), y
    )
    search = GridSearchCV(
        TorchLogisticClassifier(**common_params), grid, scoring="neg_log_loss"
    ).fit(X, y)
    assert_allclose(
        model.scores_.mean(0).T.ravel(), search.cv_results_["mean_test_score"], atol=1e-5
    )
    assert {"C": model.C_, "l1_ratio": model.l1_ratio_} == search.best_params_
    assert_allclose(model.predict_proba(X), search.predict_proba(X), atol=1e-5)


@pytest.mark.usefixtures("two_threads")
def test_n_jobs_preserves_results_and_progress_bar_counts_fits(capsys):
    X, y = simulate(300, 40, 5)
    threaded = ClassifierCV(Cs=3, n_jobs=2, verbose=1).fit(X, y)
    assert "18/18" in capsys.readouterr().err
    assert_allclose(threaded.coefs_paths_, ClassifierCV(Cs=3).fit(X, y).coefs_paths_, atol=1e-10)


def test_groups_with_metadata_routing():
    X, y = simulate(120, 3)
    groups = np.arange(120) % 6
    model = ClassifierCV(Cs=3, cv=GroupKFold(3))
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        model.fit(X, y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        model.fit(X, y, groups=groups)
    expected = ClassifierCV(Cs=3, cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y)
    assert_array_equal(model.scores_, expected.scores_)


def test_callable_scorer_with_string_labels():
    X, y = simulate(90, 3)
    string_labels = np.array(["no", "yes"])[y]
    model_with_scorer = ClassifierCV(
        Cs=3, scoring=lambda model, X, y: -log_loss(y, model.predict_proba(X))
    )
    assert_allclose(
        model_with_scorer.fit(X, string_labels).scores_, ClassifierCV(Cs=3).fit(X, y).scores_
    )


@pytest.mark.parametrize(
    "params",
    [
        {"Cs": [1, -1]},
        {"alphas": [-1]},
        {"alphas": [np.inf]},
        {"Cs": []},
        {"l1_ratios": [2]},
        {"l1_ratios": ["a"]},
    ],
)
def test_invalid_grid_error_names_the_parameter(params):
    with pytest.raises(ValueError, match=f"{next(iter(params))} must be a list of numbers"):
        ClassifierCV(**params).fit(*simulate(40, 2))


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_training_fold_with_a_single_class(n_classes, refit):
    X, y = simulate(200, 3, n_classes)
    y[:60] = 0
    search = ClassifierCV(Cs=3, cv=TimeSeriesSplit(3), refit=refit).fit(X, y)
    assert np.isfinite(search.scores_).all()
    assert np.isnan(search.optimality_gaps_[0]).all()
    assert abs(search.intercept_).max() < 5


@pytest.mark.filterwarnings("ignore:The least populated class")
def test_single_positive_sample():
    X, _ = simulate(50, 3)
    assert ClassifierCV(Cs=3).fit(X, np.arange(50) == 7).optimality_gap_ < 1e-6


@pytest.mark.filterwarnings("ignore:Only one class is present")
def test_fold_with_undefined_score_is_ignored():
    X, y = simulate(300, 3)
    folds = list(KFold(3).split(X))
    single_class_fold = (folds[0][0], np.flatnonzero(y == 1)[:20])
    search = ClassifierCV(Cs=[1e-4, 1], l1_ratios=[1], scoring="roc_auc")
    assert search.set_params(cv=[*folds, single_class_fold]).fit(X, y).C_ == 1


def test_zero_weight_test_fold_error_names_the_fold():
    X, y = simulate(90, 3)
    with pytest.raises(ValueError, match="test rows of fold 1 have a sample_weight of zero"):
        ClassifierCV(cv=KFold(3)).fit(X, y, np.repeat([1, 0, 1], 30))


def test_score_on_bfloat16():
    X, y = simulate(90, 3)
    X = torch.tensor(X).bfloat16()
    search = ClassifierCV(Cs=2).fit(X, y)
    assert search.score(X, y) == pytest.approx(search.score(X.float().numpy(), y))
