"""A row of proportions is one weighted row of each class."""

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose
from reference_data import objective
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold
from skorch.callbacks import EpochTimer

from skl_torch_logreg import SeparationWarning, TorchLogisticClassifierCV, summarize
from skl_torch_logreg import TorchLogisticClassifier as Classifier


def make_grouped_problem(n_classes=2, n_rows=80, n_features=4):
    """Return X, class counts, proportions and trial counts."""
    rng = np.random.default_rng(0)
    X, trials = rng.normal(size=(n_rows, n_features)), rng.integers(1, 12, n_rows)
    counts = rng.multinomial(
        trials, softmax(X @ rng.normal(size=(n_features, n_classes)) * 2 / n_features**0.5, 1)
    )
    proportions = counts / trials[:, None]
    return X, counts, proportions[:, 1] if n_classes == 2 else proportions, trials


def expand_counts(X, counts):
    return X.repeat(counts.shape[1], 0), np.tile(range(counts.shape[1]), len(X)), counts.ravel()


def make_proportions_model(**params):
    return Classifier(target_type="proportions", **params)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("solver", ["kernel", "torch"])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"C": np.inf},
        {"C": 0.05, "l1_ratio": 1},
        {"class_weight": "balanced", "fit_intercept": False},
        {"class_weight": {0: 3, 1: 0.5}, "bounds": (-0.3, None)},
    ],
)
def test_equals_the_expanded_rows(params, solver, n_classes, request):
    if solver == "torch":
        request.getfixturevalue("torch_solver")
    X, counts, y, trials = make_grouped_problem(n_classes)
    model, expanded_data = (
        make_proportions_model(**params).fit(X, y, trials),
        expand_counts(X, counts),
    )
    expected = Classifier(**params).fit(*expanded_data)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    loss = log_loss(
        expanded_data[1], expected.predict_proba(expanded_data[0]), sample_weight=expanded_data[2]
    )
    assert model.score(X, y, trials) == pytest.approx(-loss, rel=1e-4)
    assert model.optimality_gap_ < 1e-6


@pytest.mark.parametrize(
    ("n_classes", "form"), [(2, sp.csr_array), (12, np.float32), (2, np.float32)]
)
def test_large_problems(n_classes, form):
    X, counts, y, trials = make_grouped_problem(n_classes, 12_000, 90)
    model, (*expanded_data, sample_weight) = (
        make_proportions_model().fit(form(X), y, trials),
        expand_counts(X, counts),
    )
    min_objective = objective(
        Classifier(tol=1e-6).fit(*expanded_data, sample_weight),
        *expanded_data,
        weights=sample_weight,
    )
    assert (
        1 - min_objective / objective(model, *expanded_data, weights=sample_weight)
        <= model.optimality_gap_ + 1e-8
    )


@pytest.mark.parametrize("n_classes", [3, 4])
def test_class_with_all_zero_proportions(n_classes):
    X, counts, _, trials = make_grouped_problem(n_classes - 1)
    counts = np.insert(counts, 1, 0, axis=1)
    model = make_proportions_model().fit(X, counts / trials[:, None], trials)
    expected = Classifier().fit(*expand_counts(X, counts))
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_saturated_model_reproduces_the_proportions_without_a_warning():
    y = np.array([1e-9, 0.25, 0.5, 1 - 1e-7])
    model = make_proportions_model(C=np.inf, tol=1e-8).fit(np.eye(4), y)
    assert_allclose(model.predict_proba(np.eye(4)), np.c_[1 - y, y], rtol=1e-3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_only_exactly_zero_proportions_cause_separation(n_classes):
    X, counts, y, trials = make_grouped_problem(n_classes)
    X = np.c_[X, (counts[:, 1] == 0) & (X[:, 0] > 0)]
    with pytest.warns(SeparationWarning, match="x4"):
        model = make_proportions_model(C=np.inf).fit(X, y, trials)
    summary = summarize(model, X, y, sample_weight=trials)
    assert summary.separated == (["x4"] if n_classes == 2 else [(1, "x4")])


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_summary_matches_the_binomial_glm(cov_type):
    X, counts, y, trials = make_grouped_problem()
    model = make_proportions_model(C=np.inf).fit(X, y, trials)
    summary = summarize(model, X, y, sample_weight=trials, cov_type=cov_type)
    expected = sm.GLM(counts[:, ::-1], sm.add_constant(X), sm.families.Binomial()).fit(
        cov_type=cov_type
    )
    assert_allclose([summary.coef, summary.std_err], [expected.params, expected.bse], rtol=1e-5)
    actual = summary.deviance, summary.null_deviance, summary.log_likelihood, summary.aic
    assert_allclose(actual, [expected.deviance, expected.null_deviance, expected.llf, expected.aic])
    expanded_X, labels, sample_weight = expand_counts(X, counts)
    auc = roc_auc_score(labels, model.decision_function(expanded_X), sample_weight=sample_weight)
    assert summary.concordance.somers_d == pytest.approx(2 * auc - 1)


def test_firth():
    X, counts, y, trials = make_grouped_problem(n_rows=12)
    expected = Classifier(C=np.inf, firth=True).fit(*expand_counts(X, counts))
    assert_allclose(
        make_proportions_model(C=np.inf, firth=True).fit(X, y, trials).coef_,
        expected.coef_,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("n_classes", "scoring"),
    [(2, "neg_log_loss"), (3, "neg_log_loss"), (3, "accuracy"), (2, "roc_auc")],
)
def test_cross_validation_equals_that_of_the_expanded_rows(n_classes, scoring):
    X, counts, y, trials = make_grouped_problem(n_classes)
    params, expanded_data = {"Cs": [0.01, 1], "scoring": scoring}, expand_counts(X, counts)
    search = TorchLogisticClassifierCV(**params, cv=4, target_type="proportions").fit(X, y, trials)
    expected = TorchLogisticClassifierCV(**params, cv=KFold(4), weight_type="sampling")
    expected.fit(*expanded_data)
    assert_allclose(search.scores_, expected.scores_, atol=1e-6)
    assert search.score(X, y, trials) == pytest.approx(expected.score(*expanded_data))


def test_mini_batches_streams_and_validation():
    X, counts, y, _ = make_grouped_problem(3, 3000)
    expanded_X, labels, sample_weight = expand_counts(X, counts / counts.sum(1, keepdims=True))
    validated_model = make_proportions_model(
        validation_fraction=0.2, callbacks=[EpochTimer()], random_state=0
    ).fit(X, y)
    streamed_model = make_proportions_model(random_state=0)
    for _ in range(5):
        streamed_model.partial_fit(X, y)
    models = (
        make_proportions_model().fit(X, y),
        make_proportions_model(solver="adam", max_iter=10, random_state=0).fit(X, y),
        streamed_model,
    )
    min_loss, *other_losses = (
        log_loss(labels, model.predict_proba(expanded_X), sample_weight=sample_weight)
        for model in models
    )
    assert_allclose(other_losses, min_loss, rtol=0.01)
    assert validated_model.history_[-1, "valid_loss"] == pytest.approx(min_loss, rel=0.1)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.1, 1.5, 0.2], r"lie in \[0, 1\], but row 1"),
        ([0.1, np.nan, 0.2], "NaN"),
        ([[0.5, 0.5], [0.2, 0.2], [1, 0]], "row 1 of y sums to 0.4"),
        ([0.1, 0.2], "inconsistent numbers"),
        ([0, 0, 0], "at least 2 classes"),
    ],
)
def test_invalid_proportions_raise(y, message):
    with pytest.raises(ValueError, match=message):
        make_proportions_model().fit(np.eye(3), y)


def test_continuous_target_error_suggests_proportions():
    with pytest.raises(ValueError, match=r"Unknown label type.*target_type='proportions'"):
        Classifier().fit(np.eye(3), [0.1, 0.5, 0.7])


@pytest.mark.parametrize(
    "convert", [lambda y: y, lambda y: y.float(), lambda y: y.double().numpy()]
)
def test_bfloat16_softmax_is_accepted(convert):
    X = np.random.default_rng(0).normal(size=(500, 3))
    exponentials = torch.from_numpy(2 * X).bfloat16().exp()
    for y in (
        torch.from_numpy(2 * X).bfloat16().softmax(1),
        exponentials / exponentials.sum(1, True),
    ):
        totals = y.double().sum(1, keepdim=True)
        assert (totals - 1).abs().max() > 0.0025
        model = Classifier(target_type="proportions")
        expected = model.fit(X, y.double() / totals).coef_
        assert_allclose(model.fit(X, convert(y)).coef_, expected)


@pytest.mark.parametrize(
    ("row", "dtype"),
    [([0.5, 0.49], torch.bfloat16), ([0.5, 0.52], torch.bfloat16), ([0.5, 0.497], torch.float32)],
)
def test_row_sum_beyond_the_resolution_is_refused(row, dtype):
    y = torch.tensor([[0.25, 0.75], row], dtype=dtype)
    with pytest.raises(ValueError, match="must sum to one, but row 1 of y"):
        Classifier(target_type="proportions").fit(np.eye(2), y)
