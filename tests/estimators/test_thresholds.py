"""scikit-learn's threshold classifiers, wrapping this package's estimators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import linear_model
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import balanced_accuracy_score, fbeta_score, make_scorer, recall_score
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import TorchLogisticClassifier, TorchLogisticClassifierCV
from skl_torch_logreg.metrics import ks_statistic

X, y = make_classification(400, 5, weights=[0.85], class_sep=0.7, random_state=0)
STRING_LABELS = np.array(["well", "ill"])[y]  # the positive class sorts first
# P(y=1) is 0.25 at x=0 and 0.75 at x=1.
BINARY_FEATURE_DATA = [[0]] * 4 + [[1]] * 4, [0, 0, 0, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1]),
        ({"threshold": 0.24}, [1, 1]),
        ({"threshold": 0.26}, [0, 1]),
        ({"threshold": 0.76}, [0, 0]),
        ({"threshold": 0.24, "pos_label": 0}, [0, 0]),
        ({"threshold": np.log(3) - 0.01, "response_method": "decision_function"}, [0, 1]),
        ({"threshold": np.log(3) + 0.01, "response_method": "decision_function"}, [0, 0]),
    ],
)
def test_fixed_threshold_on_known_probabilities(options, expected):
    model = FixedThresholdClassifier(TorchLogisticClassifier(C=np.inf), **options).fit(
        *BINARY_FEATURE_DATA
    )
    assert_array_equal(model.predict([[0], [1]]), expected)


@pytest.mark.parametrize("estimator", [TorchLogisticClassifier(), TorchLogisticClassifierCV(Cs=3)])
def test_lower_threshold_on_a_frozen_pipeline_increases_recall(estimator):
    fitted_model = make_pipeline(StandardScaler(), estimator).fit(X, STRING_LABELS)
    low_threshold_model = FixedThresholdClassifier(
        FrozenEstimator(fitted_model), threshold=0.1, pos_label="ill"
    )
    is_positive = low_threshold_model.fit(X, STRING_LABELS).predict(X) == "ill"
    assert_array_equal(is_positive, fitted_model.predict_proba(X)[:, 0] >= 0.1)
    assert recall_score(y, is_positive) > recall_score(y, fitted_model.predict(X) == "ill")


@pytest.mark.parametrize("response_method", ["predict_proba", "decision_function"])
@pytest.mark.parametrize(
    "scoring", ["balanced_accuracy", make_scorer(fbeta_score, beta=2, pos_label="ill")]
)
def test_tuned_threshold_matches_scikit_learn(scoring, response_method):
    actual, expected = (
        TunedThresholdClassifierCV(model, scoring=scoring, response_method=response_method, cv=3)
        for model in (
            TorchLogisticClassifier(tol=1e-8),
            linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12),
        )
    )
    actual.fit(X, STRING_LABELS)
    expected.fit(X, STRING_LABELS)
    assert actual.best_threshold_ == pytest.approx(expected.best_threshold_, abs=1e-5)
    assert_array_equal(actual.predict(X), expected.predict(X))


def test_max_balanced_accuracy_matches_the_ks_statistic():
    fitted_model = TorchLogisticClassifier().fit(X, y)
    probabilities = fitted_model.predict_proba(X)[:, 1]
    tuned_model = TunedThresholdClassifierCV(
        fitted_model, thresholds=np.sort(probabilities), cv="prefit", refit=False
    )
    accuracy = balanced_accuracy_score(y, tuned_model.fit(X, y).predict(X))
    assert accuracy == pytest.approx((1 + ks_statistic(y, probabilities)) / 2)
