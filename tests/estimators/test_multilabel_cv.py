"""A multilabel search equals a binary search on each label, with the same splits."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn
import torch
from mock_gpu import install_mock_gpu
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import GroupKFold, KFold
from sklearn.utils import get_tags

from skl_torch_logreg import (
    LogisticRegressionCV,
    TorchLogisticClassifierCV,
    convert_to_sklearn,
    summarize,
)
from skl_torch_logreg.estimators import label_search
from skl_torch_logreg.plot import RegularizationPathDisplay
from skl_torch_logreg.problem import path

ALPHAS = [100.0, 10.0, 1.0, 0.1]


def make_problem():
    """The labels differ in signal strength and prevalence, so they need different penalties."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 6)) * (rng.random((150, 6)) < 0.7)
    logits = X @ rng.normal(size=(6, 3)) * [0.1, 1, 4] + [0, -1, 1]
    return X, (logits + rng.logistic(size=logits.shape) > 0).astype(int)


def make_search(**params):
    defaults = {"alphas": ALPHAS, "cv": KFold(3), "target_type": "multilabel"}
    return TorchLogisticClassifierCV(**defaults | params)


def score_brier(estimator, X, y, sample_weight=None):
    return -brier_score_loss(y, estimator.predict_proba(X)[:, 1], sample_weight=sample_weight)


def assert_equals_binary_searches(search, X, Y, labels=None, **fit_params):
    for label in range(Y.shape[1]) if labels is None else labels:
        expected = clone(search).set_params(target_type="labels").fit(X, Y[:, label], **fit_params)
        for name in ("alpha_", "C_", "l1_ratio_", "alphas_", "Cs_"):
            assert_allclose(getattr(search, name)[label], getattr(expected, name), rtol=1e-9)
        for name in ("scores_", "coefs_paths_", "coef_path_", "intercept_path_"):
            assert getattr(search, name)[label].shape == getattr(expected, name).shape
            assert_allclose(getattr(search, name)[label], getattr(expected, name), 1e-4, 1e-4)
        assert_allclose(search.coef_[[label]], expected.coef_, atol=1e-4)
        assert_allclose(search.intercept_[[label]], expected.intercept_, atol=1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"refit": False, "l1_ratios": [0, 1], "fit_intercept": False},
        {"refit": "1se", "alphas": "auto", "l1_ratios": [1], "class_weight": "balanced"},
        {"alphas": "auto"},
        {"alphas": "auto", "class_weight": {0: 1, 1: 3}},
        {"alphas": 10, "Cs": [0.1, 1.0], "scoring": "roc_auc"},
        {"scoring": score_brier, "class_weight": "balanced", "n_jobs": 2},
        {"alphas": [10.0, 1.0], "bounds": (0, None), "scoring": "accuracy"},
    ],
)
def test_matches_binary_searches(params, is_weighted):
    X, Y = make_problem()
    weights = np.random.default_rng(1).integers(0, 4, len(X)) if is_weighted else None
    search = make_search(**params).fit(X, Y, weights)
    assert_equals_binary_searches(search, X, Y, sample_weight=weights)


def test_matches_sklearn_on_sparse_input():
    X, Y = make_problem()
    search = make_search().fit(sp.csr_array(X), sp.csr_array(Y))
    assert len(set(search.alpha_)) > 1 and search.optimality_gap_ < 1e-6
    for label, y in enumerate(Y.T):
        expected = linear_model.LogisticRegressionCV(
            alphas=ALPHAS, cv=KFold(3), scoring="neg_log_loss", solver="newton-cholesky", tol=1e-12
        ).fit(X, y)
        assert search.alpha_[label] == pytest.approx(expected.alpha_)
        assert_allclose(search.scores_[label], expected.scores_, atol=1e-5)
        assert_allclose(search.coef_[[label]], expected.coef_, atol=1e-5)


@pytest.mark.parametrize(("max_entries", "expected_counts"), [(2**22, [12]), (4000, [8, 4])])
def test_solves_labels_in_bounded_batches(monkeypatch, max_entries, expected_counts):
    (X, Y), problem_counts, solve = make_problem(), [], path.solve

    def record_batch(batch, *arguments):
        problem_counts.append(batch.count)
        return solve(batch, *arguments)

    monkeypatch.setattr(path, "solve", record_batch)
    monkeypatch.setattr(label_search, "MAX_CHUNK_ENTRIES", max_entries)
    search = make_search(alphas="auto", l1_ratios=[1]).fit(X, Y)
    assert problem_counts == expected_counts
    assert_equals_binary_searches(search, X, Y)


@pytest.mark.parametrize(
    "params", [{}, {"refit": False}, {"fit_intercept": False}, {"alphas": "auto"}]
)
def test_constant_and_rare_labels(params):
    X, Y = make_problem()
    Y = np.column_stack([np.zeros(150), np.ones(150), np.arange(150) < 2, Y[:, 1]]).astype(int)
    search = make_search(**params).fit(X, Y)
    assert_array_equal(search.predict_proba(X)[:, :2], Y[:, :2])
    assert np.isnan(search.scores_[:2]).all() and np.isfinite(search.scores_[2:]).all()
    assert not search.coefs_paths_[2, 0, ..., :6].any()  # the first training fold has no positive
    assert_equals_binary_searches(search, X, Y, labels=[2, 3])
    assert_array_equal(make_search(**params).fit(X, Y[:, :2]).predict(X), Y[:, :2])


def test_gpu_search_matches_the_cpu():
    X, Y = make_problem()
    expected = make_search(device="cpu").fit(X, Y)
    with install_mock_gpu():
        search = make_search().fit(torch.from_numpy(X).cuda(), torch.from_numpy(Y).cuda())
    assert search.device_ == "cuda:0"
    assert_array_equal(search.alpha_, expected.alpha_)
    assert_allclose(search.coef_, expected.coef_, atol=1e-3)


def test_routes_groups_to_the_splitter():
    (X, Y), groups = make_problem(), np.arange(150) % 7
    with sklearn.config_context(enable_metadata_routing=True):
        search = make_search(cv=GroupKFold(3)).fit(X, Y, groups=groups)
        assert_equals_binary_searches(search, X, Y, groups=groups)


@pytest.mark.parametrize("label_count", [1, 2, 3])
@pytest.mark.parametrize("search_type", [TorchLogisticClassifierCV, LogisticRegressionCV])
def test_predictions_and_export(search_type, label_count):
    X, Y = make_problem()
    Y = Y[:, :label_count]
    search = search_type(alphas=ALPHAS, target_type="multilabel").fit(X, Y)
    probabilities = search.predict_proba(X)
    assert probabilities.shape == Y.shape and search.scores_.shape == (label_count, 5, 1, 4)
    assert get_tags(search).classifier_tags.multi_label
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict_proba(X), probabilities)
    assert_allclose(search.module_(torch.from_numpy(X)).sigmoid().detach(), probabilities)
    converted = convert_to_sklearn(search)
    assert [model.alpha for model in converted.estimators_] == search.alpha_.tolist()
    for label, model in enumerate(converted.estimators_):
        assert_allclose(model.predict_proba(X)[:, 1], probabilities[:, label])
    expected = -log_loss(Y.ravel(), probabilities.ravel())
    if search_type is LogisticRegressionCV:
        expected = (search.predict(X) == Y).mean()
    assert search.score(X, Y) == pytest.approx(expected)
    assert search.set_params(target_type="labels").fit(X, Y[:, 0]).predict(X).shape == (150,)


def test_plots_one_label():
    X, Y = make_problem()
    search = make_search().fit(X, np.column_stack([Y, np.zeros(150)]))
    display = RegularizationPathDisplay.from_estimator(search, class_label=2)
    assert_array_equal(display.coefs, search.coef_path_[2, 0, :, 0])
    assert display.best_C == search.C_[2] and search.penalty == "l2"
    for label, message in [(None, "from 0 to 3"), (3, "it is constant")]:
        with pytest.raises(ValueError, match=message):
            RegularizationPathDisplay.from_estimator(search, class_label=label)


def test_errors_and_warnings_name_the_cause():
    X, Y = make_problem()
    search = make_search().fit(X, Y)
    with pytest.raises(ValueError, match="one label at a time"):
        summarize(search, X, Y)
    with pytest.raises(ValueError, match="y has 2 labels, but the model was fitted to 3"):
        search.score(X, Y[:, :2])
    with pytest.raises(ValueError, match="y has one axis"):
        search.fit(X, Y[:, 0])
    with pytest.raises(ValueError, match="NaN"):
        search.fit(np.where(X > 2, np.nan, X), Y)
    assert search.predict(X).shape == Y.shape
    with pytest.raises(ValueError, match="class_weight must be positive for both"):
        make_search(class_weight={0: 0, 1: 1}).fit(X, Y)
    with pytest.raises(ValueError, match="test rows of fold 0 have a sample_weight of zero"):
        search.fit(X, Y, np.arange(150) >= 50)
    with pytest.raises(ValueError, match="use_legacy_attributes=True has no layout"):
        LogisticRegressionCV(target_type="multilabel", use_legacy_attributes=True).fit(X, Y)
    with pytest.warns(ConvergenceWarning, match=r"In label .*2: .*max_iter=1"):
        make_search(alphas=[0.1], max_iter=1).fit(X, Y)
