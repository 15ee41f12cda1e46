"""A fitted model depends on its fit and on its coefficients, and on nothing set later."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference_data import simulate
from scipy.special import expit
from sklearn.model_selection import GridSearchCV, cross_val_predict

from skl_torch_logreg import (
    LogisticRegression,
    LogisticRegressionCV,
    TorchOrdinalClassifier,
    summarize,
)


@pytest.mark.parametrize(
    "params",
    [
        {"multi_class": "ovr"},
        {"target_type": "multilabel"},
        {"target_type": "proportions"},
        {"alpha": 0, "fit_intercept": False, "class_weight": "balanced", "bounds": (0, 1)},
    ],
    ids=str,
)
def test_set_params_changes_nothing_until_the_next_fit(params):
    X, y = simulate(200, 3, 3)
    expected = LogisticRegression().fit(X, y)
    changed = LogisticRegression().fit(X, y).set_params(**params)
    for model in (changed, pickle.loads(pickle.dumps(changed))):
        assert_array_equal(model.predict_proba(X), expected.predict_proba(X))
        assert_array_equal(model.net_.predict(X), expected.predict(X))
        assert model.score(X, y) == expected.score(X, y)
        assert model.to_sklearn().get_params() == expected.to_sklearn().get_params()
        assert_array_equal(summarize(model, X, y).std_err, summarize(expected, X, y).std_err)


EDITS = {
    "assignment": lambda model: setattr(model, "coef_", model.coef_ * 2),
    "in place": lambda model: model.coef_.put(0, 3.0),
    "module": lambda model: model.module_.bias.data.add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("estimator", [LogisticRegression, TorchOrdinalClassifier])
def test_edited_coefficients_have_no_gap(estimator, edit):
    model = estimator().fit(*simulate(100, 3, 3))
    assert pickle.loads(pickle.dumps(model)).optimality_gap_ == model.optimality_gap_ < 1e-6
    EDITS[edit](model)
    assert np.isnan(model.optimality_gap_)
    assert np.isnan(pickle.loads(pickle.dumps(model)).optimality_gap_)


def test_sparsify_keeps_the_gap():
    model = LogisticRegression(l1_ratio=1).fit(*simulate(100, 5, 3))
    assert model.sparsify().optimality_gap_ == model.densify().optimality_gap_ < 1e-6


def simulate_low_rates():
    X, _ = simulate(300, 3)
    return X, np.random.default_rng(0).binomial(200, expit(X[:, 0] / 2 - 3)) / 200


def test_searches_choose_by_log_loss_for_proportions():
    X, rates = simulate_low_rates()
    alphas = [1e6, 1e3, 1e-2]
    search = GridSearchCV(LogisticRegression(target_type="proportions"), {"alpha": alphas})
    assert search.fit(X, rates).best_params_ == {"alpha": 1e-2}
    predicted = search.predict_proba(X)[:, 1]
    expected = np.mean(rates * np.log(predicted) + (1 - rates) * np.log1p(-predicted))
    assert search.score(X, rates) == pytest.approx(expected)
    path = LogisticRegressionCV(alphas=alphas, target_type="proportions")
    assert path.fit(X, rates).alpha_ == 1e-2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cross_val_predict_with_proportions_is_explained():
    model = LogisticRegression(target_type="proportions")
    with pytest.raises(ValueError, match="cross_val_predict, it has label-encoded y: loop"):
        cross_val_predict(model, *simulate_low_rates(), method="predict_proba")
