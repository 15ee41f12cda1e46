"""`cv="approximate_loo"`, against exact leave-one-out."""

import pickle

import numpy as np
import pytest
import sklearn
from matplotlib import pyplot as plt
from pairwise import parametrize_pairs
from scipy.sparse import csr_array
from sklearn.datasets import make_classification
from sklearn.metrics import brier_score_loss, get_scorer, log_loss
from sklearn.preprocessing import normalize

from skl_torch_logreg import (
    LogisticRegressionCV,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    convert_to_sklearn,
    fit_many,
)
from skl_torch_logreg.plot import RegularizationPathDisplay
from skl_torch_logreg.problem import leave_one_out


def create_data(row_count=100, feature_count=10, class_count=2):
    return make_classification(
        row_count, feature_count, n_informative=5, n_classes=class_count, random_state=1
    )


def create_search(**params):
    return TorchLogisticClassifierCV(**{"cv": "approximate_loo", "alphas": [30, 3, 0.3]} | params)


def predict_exact_loo(X, y, weights, **params):
    subsets = weights * (1 - np.eye(len(y)))
    models = fit_many(TorchLogisticClassifier(**params), X, y, sample_weight=subsets)
    return np.vstack([model.predict_proba(X[[index]]) for index, model in enumerate(models)])


@pytest.mark.parametrize("feature_count", [10, 200])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("class_count", [2, 3])
def test_best_score_is_within_three_percent_of_exact(class_count, l1_ratio, feature_count):
    X, y = create_data(100, feature_count, class_count)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    search = create_search(alphas=[100, 10, 3], l1_ratios=[l1_ratio]).fit(X, y, weights)
    params = {"alpha": search.alpha_, "l1_ratio": l1_ratio}
    expected = log_loss(y, predict_exact_loo(X, y, weights, **params), sample_weight=weights)
    assert -search.scores_.max() == pytest.approx(expected, rel=0.03)
    expected_coef = TorchLogisticClassifier(**params).fit(X, y, weights).coef_
    np.testing.assert_allclose(search.coef_, expected_coef, atol=5e-3)


@pytest.mark.parametrize("class_count", [2, 5])
def test_randomized_scores_agree_with_explicit_hessian(class_count, monkeypatch):
    X, y = create_data(1000, 50, class_count)
    expected = create_search().fit(X, y).scores_
    monkeypatch.setattr(leave_one_out, "MAX_EXPLICIT_PARAMETERS", 0)
    actual = create_search().fit(csr_array(X.astype(np.float32)), y).scores_
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def create_documents(row_count, class_count, word_count=300, length=30):
    """Unit rows of word counts. Words follow Zipf's law, and a fifth depend on the class."""
    rng, y = np.random.default_rng(0), np.arange(row_count) % class_count
    words = (word_count ** rng.random((row_count, length))).astype(int)
    words += (rng.random(words.shape) < 0.2) * (y[:, None] + 1) * word_count
    entries = np.ones(words.size), (np.arange(row_count).repeat(length), words.ravel())
    return normalize(csr_array(entries)), y


@pytest.mark.parametrize("class_count", [2, 3])
def test_randomized_score_of_separable_documents_is_within_three_percent_of_exact(
    class_count, monkeypatch, set_options
):
    X, y = create_documents(300, class_count)
    monkeypatch.setattr(leave_one_out, "MAX_EXPLICIT_PARAMETERS", 0)
    set_options(refits_rows=False)
    expected = log_loss(y, predict_exact_loo(X, y, 1.0, alpha=0.03))
    assert -create_search(alphas=[0.03]).fit(X, y).scores_.item() == pytest.approx(expected, 0.03)


@pytest.mark.parametrize(
    "params",
    [{"l1_ratios": [1]}, {"fit_intercept": False}, {"bounds": (-0.1, None)}, {}],
    ids=str,
)
def test_randomized_scores_handle_constraints_offsets_and_zero_weights(params, monkeypatch):
    X, y = create_data(1000, 50, 3)
    X, weights = X + 3, np.random.default_rng(0).integers(3, size=len(y))
    expected = create_search(alphas=[30, 3], **params).fit(X, y, weights).scores_
    monkeypatch.setattr(leave_one_out, "MAX_EXPLICIT_PARAMETERS", 0)
    actual = create_search(alphas=[30, 3], **params).fit(X, y, weights).scores_
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def score_brier(estimator, X, y):
    return -brier_score_loss(y == "b", estimator.predict_proba(X)[:, 1])


@pytest.mark.parametrize("scoring", ["neg_brier_score", score_brier])
def test_scorers_receive_leave_one_out_predictions(scoring):
    X, y = create_data()
    search = create_search(alphas=[3], scoring=scoring).fit(X, np.array(["a", "b"])[y])
    expected = -brier_score_loss(y, predict_exact_loo(X, y, 1.0, alpha=3)[:, 1])
    assert search.scores_.item() == pytest.approx(expected, abs=2e-4)


def test_class_weights_and_routed_weights_equal_sample_weights():
    X, y = create_data()
    expected = create_search().fit(X, y, 1.0 + 2 * y).scores_
    np.testing.assert_allclose(create_search(class_weight={1: 3}).fit(X, y).scores_, expected, 1e-4)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=True)
        routed = create_search(scoring=scorer).fit(X, y, sample_weight=1.0 + 2 * y)
    np.testing.assert_allclose(routed.scores_, expected, 1e-4)


def test_proportions_of_zero_and_one_equal_labels():
    X, y = create_data()
    actual = create_search(target_type="proportions").fit(X, y.astype(float)).scores_
    np.testing.assert_allclose(actual, create_search().fit(X, y).scores_, 1e-4)


def test_attributes_have_one_fold():
    X, y = create_data()
    search = pickle.loads(pickle.dumps(create_search(l1_ratios=[0, 1]).fit(X, y)))
    assert (
        search.scores_.shape == search.n_iter_.shape == search.optimality_gaps_.shape == (1, 2, 3)
    )
    np.testing.assert_array_equal(search.coefs_paths_[0, ..., :-1], search.coef_path_)
    legacy = LogisticRegressionCV(cv="approximate_loo", Cs=3, use_legacy_attributes=True)
    assert legacy.fit(X, y).scores_[1].shape == (1, 3, 1)
    with pytest.raises(TypeError, match="no equivalent of cv='approximate_loo'"):
        convert_to_sklearn(create_search())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cv": "loo"}, "approximate_loo"),
        ({"refit": "1se"}, "several folds"),
        ({"target_type": "multilabel"}, "does not support target_type='multilabel'"),
        ({"class_weight": {0: 0, 1: 1, 2: 1}}, "positive weight in every class"),
    ],
)
def test_unsupported_parameters_raise(params, message):
    with pytest.raises(ValueError, match=message):
        create_search(**params).fit(*create_data(class_count=3))


def test_rows_are_refitted_where_one_step_is_poor(set_options):
    X, y = create_data(40, 200)
    expected = log_loss(y, predict_exact_loo(X, y, 1.0, alpha=0.05, l1_ratio=1))
    search = create_search(alphas=[0.05], l1_ratios=[1])
    assert -search.fit(X, y).scores_.item() == pytest.approx(expected, rel=0.03)
    set_options(refits_rows=False)
    assert -search.fit(X, y).scores_.item() != pytest.approx(expected, rel=0.1)


def test_plot_has_no_standard_error():
    X, y = create_data()
    ax = RegularizationPathDisplay.from_estimator(create_search().fit(X, y)).score_ax_
    labels = ax.get_legend_handles_labels()[1]
    plt.close(ax.figure)
    assert len(labels) == 2 and labels[0] == "held-out score"


GROUPS_AND_PRIORS = {
    "groups": lambda shape: {"feature_groups": np.arange(shape[1]) // 3},
    "prior": lambda shape: {"prior_coef": np.random.default_rng(0).normal(0, 0.3, shape)},
    "bounded prior": lambda shape: {"prior_coef": np.full(shape, 0.3), "bounds": (-0.1, 0.4)},
}


@parametrize_pairs(name=GROUPS_AND_PRIORS, class_count=[2, 3], fit_intercept=[True, False])
def test_one_step_follows_groups_and_priors(
    class_count, name, fit_intercept, monkeypatch, set_options
):
    """Without refits, the estimated increase over the training loss is near the exact one."""
    X, y = create_data(300, 15, class_count)
    params = GROUPS_AND_PRIORS[name]((1 if class_count == 2 else 3, 15))
    params |= {"fit_intercept": fit_intercept}
    exact_loss = log_loss(y, predict_exact_loo(X, y, 1.0, alpha=5, l1_ratio=0.9, **params))
    tolerance = 0.15 if name == "groups" else 0.3  # single coefficients enter and leave more often
    set_options(refits_rows=False)
    for max_explicit_parameters in (3000, 0):
        monkeypatch.setattr(leave_one_out, "MAX_EXPLICIT_PARAMETERS", max_explicit_parameters)
        search = create_search(alphas=[5], l1_ratios=[0.9], **params).fit(X, y)
        training_loss = log_loss(y, search.predict_proba(X))
        increase = -search.scores_.item() - training_loss
        assert increase == pytest.approx(exact_loss - training_loss, rel=tolerance)


def test_lasso_on_separable_documents_refits_more_rows_than_its_budget(set_options):
    X, y = create_documents(600, 2, word_count=1500)
    set_options(max_cheap_refit_work=0)
    set_options(max_total_refit_work=0)
    search = create_search(alphas=[0.03], l1_ratios=[1]).fit(X, y)
    expected = log_loss(y, predict_exact_loo(X, y, 1.0, alpha=0.03, l1_ratio=1))
    assert -search.scores_.item() == pytest.approx(expected, rel=0.03)
