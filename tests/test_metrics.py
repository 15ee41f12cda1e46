import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import make_classification
from sklearn.metrics import make_scorer, roc_auc_score
from sklearn.model_selection import cross_validate
from sklearn.naive_bayes import GaussianNB

from skl_torch_logreg import TorchLogisticClassifier
from skl_torch_logreg.metrics import concordance, ks_scorer, ks_statistic, somers_d, somers_d_scorer

METRICS = [ks_statistic, concordance, somers_d]


def create_tied_sample(row_count=300):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    return y, (y + rng.normal(size=row_count)).round(1), rng.integers(4, size=row_count)


def test_known_values():
    y = [0, 0, 0, 1, 1]
    scores = [0.1, 0.4, 0.6, 0.4, 0.9]
    assert_allclose(concordance(y, scores), [4 / 6, 1 / 6, 1 / 6, 3 / 6])
    assert ks_statistic(y, scores) == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    ("scores", "expected_ks", "expected_concordance"),
    [
        ([1, 2, 3, 4], 1, (1, 0, 0, 1)),
        ([4, 3, 2, 1], 1, (0, 1, 0, -1)),
        ([5, 5, 5, 5], 0, (0, 0, 1, 0)),
        ([-np.inf, np.inf, np.inf, np.inf], 0.5, (0.5, 0, 0.5, 0.5)),
    ],
)
def test_extreme_rankings(scores, expected_ks, expected_concordance):
    assert ks_statistic([0, 0, 1, 1], scores) == expected_ks
    assert concordance([0, 0, 1, 1], scores) == expected_concordance


def test_concordance_counts_every_weighted_pair():
    y, scores, _ = create_tied_sample()
    weights = np.random.default_rng(1).exponential(size=len(y))
    signs = np.sign(np.subtract.outer(scores[y == 1], scores[y == 0]))
    pair_weights = np.outer(weights[y == 1], weights[y == 0])
    expected = [pair_weights[signs == sign].sum() / pair_weights.sum() for sign in (1, -1, 0)]
    assert_allclose(concordance(y, scores, sample_weight=weights)[:3], expected)


def test_large_sample_matches_scipy_and_roc_auc():
    y, scores, _ = create_tied_sample(400_000)
    expected = stats.ks_2samp(scores[y == 1], scores[y == 0]).statistic
    assert ks_statistic(y, scores) == pytest.approx(expected)
    assert somers_d(y, scores) == pytest.approx(2 * roc_auc_score(y, scores) - 1)


@pytest.mark.parametrize("metric", METRICS)
def test_sample_weight_is_equivalent_to_repeated_rows(metric):
    y, scores, weights = create_tied_sample()
    expected = metric(y.repeat(weights), scores.repeat(weights))
    assert_allclose(metric(y, scores, sample_weight=weights), expected)
    assert_allclose(metric(y, scores, sample_weight=weights * 1e-200), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_pos_label_defaults_to_the_greater_label(metric):
    y, scores, _ = create_tied_sample()
    assert metric(np.array(["bad", "good"])[y], scores) == metric(y, scores)
    assert metric(np.array(["good", "bad"])[y], scores, pos_label="bad") == metric(y, scores)
    assert metric(1 - y, scores, pos_label=0) == metric(y, scores)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series, torch.tensor])
def test_input_container_types(convert):
    y, scores, weights = create_tied_sample()
    result = concordance(convert(y), convert(scores), sample_weight=convert(weights))
    assert result == concordance(y, scores, sample_weight=weights)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("y", "scores", "options", "message"),
    [
        ([1, 1], [1, 2], {}, "two classes. Got 1"),
        ([0, 1, 2], [1, 2, 3], {}, "two classes. Got 3"),
        ([0, np.nan], [1, 2], {}, "NaN"),
        ([0, 1], [1, np.nan], {}, "y_score contains NaN"),
        ([0, 1], [[0.6, 0.4], [0.3, 0.7]], {}, "one score per row"),
        ([], [], {}, "one score per row"),
        ([0, 1], [1, 2, 3], {}, "inconsistent numbers"),
        ([0, 1], [1, 2], {"pos_label": 2}, "pos_label=2"),
        ([0, 1], [1, 2], {"sample_weight": [1, -1]}, "Negative"),
        ([0, 1], [1, 2], {"sample_weight": [1, 0]}, r"zero in class \[1\]"),
        ([0, 1], [1, 2], {"sample_weight": [1, 1, 1]}, "sample_weight"),
    ],
)
def test_invalid_input_raises(metric, y, scores, options, message):
    with pytest.raises(ValueError, match=message):
        metric(y, scores, **options)


@pytest.mark.parametrize("model", [TorchLogisticClassifier(), GaussianNB()])
def test_scorers_in_cross_validation(model):
    X, y = make_classification(200, 5, flip_y=0.3, random_state=0)
    y = np.array(["no", "yes"])[y]
    scoring = {"ks": ks_scorer, "d": pickle.loads(pickle.dumps(somers_d_scorer)), "auc": "roc_auc"}
    result = cross_validate(
        model, X, y, scoring=scoring, return_estimator=True, return_indices=True
    )
    assert_allclose(result["test_d"], 2 * result["test_auc"] - 1)
    row_indices = result["indices"]["test"][0]
    scores = result["estimator"][0].predict_proba(X[row_indices])[:, 1]
    is_positive = y[row_indices] == "yes"
    expected = stats.ks_2samp(scores[is_positive], scores[~is_positive]).statistic
    assert result["test_ks"][0] == pytest.approx(expected)


def test_scorer_accepts_routed_sample_weight_and_pos_label():
    y, scores, weights = create_tied_sample()
    X = scores[:, None]
    row_indices = np.arange(len(y))
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(somers_d, response_method="decision_function", pos_label=0)
        result = cross_validate(
            TorchLogisticClassifier().set_fit_request(sample_weight=False),
            X,
            y,
            cv=[(row_indices, row_indices)],
            scoring=scorer.set_score_request(sample_weight=True),
            params={"sample_weight": weights},
        )
    expected = 2 * roc_auc_score(y, scores, sample_weight=weights) - 1
    assert_allclose(result["test_score"], expected)
