"""Penalties centred on `prior_coef`, against offsets in statsmodels and an independent solver."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import torch
from group_reference import compute_relative_gap, create_random_problem
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from skorch.callbacks import EarlyStopping

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV, TorchOrdinalClassifier, fit_many, summarize


def create_prior(*shape):
    return np.random.default_rng(1).normal(0.2, 0.5, shape)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_equals_a_glm_with_the_prior_as_offset(l1_ratio, executor, get_results):
    (X, y), prior = simulate(300, 6), create_prior(1, 6)
    X = X + 3
    model = Classifier(alpha=12, l1_ratio=l1_ratio, prior_coef=prior, tol=1e-7).fit(X, y)
    assert get_results()[-1].methods[-1].executor == executor
    glm = sm.GLM(y, sm.add_constant(X - X.mean(0)), sm.families.Binomial(), offset=X @ prior[0])
    strengths = np.r_[0, np.full(6, 12 / 300)]
    differences = glm.fit_regularized(alpha=strengths, L1_wt=l1_ratio, cnvrg_tol=1e-12, maxiter=999)
    assert_allclose(model.coef_[0], prior[0] + differences.params[1:], atol=2e-4)


@pytest.mark.filterwarnings("ignore::skl_torch_logreg.SeparationWarning")
@pytest.mark.parametrize("seed", range(100, 114))
def test_certificate_bounds_the_gap_on_random_problems(seed, executor):
    model, *data = create_random_problem(seed, has_groups=False, has_prior=True)
    max_gap = 1e-5 if data[0].dtype == np.float32 else 1e-6
    assert model.fit(*data).optimality_gap_ <= max_gap
    assert compute_relative_gap(model, *data) <= model.optimality_gap_ + 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("class_count", [2, 3])
def test_strong_lasso_returns_the_prior_exactly(class_count, dtype, executor):
    X, y = simulate(100, 5, class_count)
    prior = create_prior(1 if class_count == 2 else 3, 5)
    model = Classifier(alpha=1e9, l1_ratio=1, prior_coef=prior).fit((X + 50).astype(dtype), y)
    assert_array_equal(model.coef_, prior.astype(dtype))
    assert_allclose(model.predict_proba(X + 50).mean(0), np.bincount(y) / 100, atol=2e-3)


def test_unpenalised_optimum_is_a_fixed_point():
    X, y = simulate(400, 5, 3)
    earlier = Classifier(alpha=0).fit(X, y)
    model = Classifier(alpha=50, prior_coef=earlier.coef_).fit(X, y)
    assert_allclose(model.coef_, earlier.coef_, atol=1e-5)


@pytest.mark.parametrize("shape", [(40, 600, 2), (60, 400, 4), (30_000, 40, 2), (4000, 60, 6)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ridge_is_stationary_on_large_problems(shape, dtype):
    X, y = simulate(*shape)
    prior = create_prior(1 if shape[2] == 2 else shape[2], shape[1]) / 4
    model = Classifier(alpha=30, prior_coef=prior).fit(X.astype(dtype), y)
    residuals = (model.predict_proba(X) - np.eye(shape[2])[y])[:, -len(prior) :]
    gradient = residuals.T @ X + 30 * (model.coef_ - prior)
    assert model.optimality_gap_ <= 1e-5
    assert abs(gradient).max() < 0.02 * np.sqrt(shape[0])
    assert abs(residuals.T @ X + 30 * model.coef_).max() > 0.02 * np.sqrt(shape[0])


def test_coefficients_without_data_keep_their_prior():
    X, y = simulate(120, 4, 3)
    X = sp.hstack([sp.csr_array(X), sp.csr_array((120, 200))], format="csr")
    prior = create_prior(3, 204)
    model = Classifier(prior_coef=prior, bounds=(-0.5, None)).fit(X, y, sample_weight=y != 1)
    assert_array_equal(model.coef_[:, 4:], prior[:, 4:].clip(-0.5))
    assert_array_equal(model.coef_[1], prior[1].clip(-0.5))
    assert model.coef_.min() == -0.5


def test_ordinal_model_takes_its_own_coef_shape():
    X, y = simulate(200, 5, 4)
    model = TorchOrdinalClassifier(alpha=20, l1_ratio=0.5, prior_coef=create_prior(5)).fit(X + 9, y)
    assert compute_relative_gap(model, X + 9, y) <= model.optimality_gap_ <= 1e-6


def test_proportions_equal_their_expanded_rows():
    X, y = simulate(100, 4)
    fractions, model = 0.1 + 0.7 * y, Classifier(alpha=5, prior_coef=create_prior(4), tol=1e-7)
    expected = clone(model).fit(
        np.tile(X, (2, 1)), np.repeat([0, 1], 100), np.r_[1 - fractions, fractions]
    )
    model.set_params(target_type="proportions").fit(X, fractions)
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("params", [{"target_type": "multilabel"}, {"multi_class": "ovr"}])
def test_each_label_has_its_own_row(params):
    (X, y), prior = simulate(150, 5, 3), create_prior(3, 5)
    Y = np.eye(3, dtype=int)[y]
    model = Classifier(alpha=10, prior_coef=prior, **params).fit(
        X, y if "multi_class" in params else Y
    )
    for label in range(3):
        expected = Classifier(alpha=10, prior_coef=prior[label]).fit(X, Y[:, label])
        assert_allclose(model.coef_[label], expected.coef_[0], atol=1e-6)


def test_multilabel_search_equals_binary_searches():
    (X, y), prior = simulate(120, 5, 3), create_prior(4, 5)
    Y, params = np.eye(4, dtype=int)[y], {"alphas": [100, 10, 1], "cv": KFold(3)}
    search = TorchLogisticClassifierCV(**params, prior_coef=prior, target_type="multilabel")
    search.fit(X, Y)
    for label in range(3):
        expected = TorchLogisticClassifierCV(**params, prior_coef=prior[label]).fit(X, Y[:, label])
        assert_allclose(search.scores_[label], expected.scores_, atol=1e-4)
        assert_allclose(search.coef_[label], expected.coef_[0], atol=1e-4)
    assert_array_equal(search.coef_[3], prior[3])  # the constant label


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_search_scores_equal_those_of_single_fits(l1_ratio, executor):
    (X, y), prior = simulate(120, 5, 3), create_prior(3, 5)
    search = TorchLogisticClassifierCV(
        alphas="auto", l1_ratios=[l1_ratio], cv=KFold(2), prior_coef=prior
    ).fit(X, y)
    assert_allclose(search.coef_path_[0, 0], prior, atol=0.02 * (1 - l1_ratio))
    assert (search.coef_path_[0, 1] != prior).any()
    for index in (3, 20):
        model = Classifier(alpha=search.alphas_[index], l1_ratio=l1_ratio, prior_coef=prior)
        loss = log_loss(y[:60], model.fit(X[60:], y[60:]).predict_proba(X[:60]))
        assert_allclose(-search.scores_[0, 0, index], loss, rtol=2e-3)


def test_fit_many_equals_single_fits_on_a_large_shared_matrix():
    X, y = simulate(3000, 80)
    weights = np.random.default_rng(0).poisson(1, (30, 3000))
    model = Classifier(alpha=300, prior_coef=create_prior(80) / 3)
    expected = clone(model).fit(X, y, weights[7]).coef_
    assert_allclose(fit_many(model, X, y, weights)[7].coef_, expected, atol=2e-3)


@pytest.mark.parametrize("to_input", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_minibatches_approach_the_optimum(solver, to_input):
    X, y = simulate(600, 6, 3)
    X = X + (5 if to_input is np.asarray else 0)
    model = Classifier(alpha=60, l1_ratio=0.5, prior_coef=create_prior(3, 6), solver=solver)
    model.set_params(max_iter=30, random_state=0).fit(to_input(X), y)
    assert compute_relative_gap(model, X, y) < 2e-3


@pytest.mark.parametrize("to_input", [np.asarray, sp.csr_array])
def test_stream_approaches_the_optimum(to_input):
    X, y = simulate(6000, 6)
    X = X + (5 if to_input is np.asarray else 0)
    model = Classifier(alpha=2000, prior_coef=create_prior(6), random_state=0)
    for rows in np.array_split(np.arange(6000), 20):
        model.partial_fit(to_input(X[rows]), y[rows], classes=[0, 1])
    assert compute_relative_gap(model, X, y) < 0.03


def test_callbacks_and_warm_starts_reach_the_same_optimum():
    X, y = simulate(200, 5, 3)
    model = Classifier(alpha=10, prior_coef=create_prior(3, 5), warm_start=True)
    expected = model.fit(X, y).coef_.copy()
    assert model.fit(X, y).n_iter_[0] == 1
    with_callback = clone(model).set_params(callbacks=[EarlyStopping("train_loss", 50)])
    assert_allclose(with_callback.fit(X, y).coef_, expected, atol=1e-4)


def test_summary_is_the_laplace_posterior_around_the_prior():
    (X, y), prior = simulate(200, 3), np.array([2.0, -1.0, 0.5])
    X = X + np.array([0, 1e4, 0])
    model = Classifier(alpha=25, prior_coef=prior).fit(X, y)
    summary = summarize(model, X, y)
    probabilities, design = expit(model.decision_function(X)), sm.add_constant(X - X.mean(0))
    information = (design.T * probabilities * (1 - probabilities)) @ design + np.diag(
        [0, 25, 25, 25]
    )
    assert_allclose(summary.coef, np.r_[model.intercept_, model.coef_[0]], rtol=1e-9)
    assert_allclose(
        summary.std_err[1:], np.sqrt(np.diag(np.linalg.inv(information)))[1:], rtol=1e-6
    )
    assert_allclose(summary.log_likelihood, -log_loss(y, probabilities, normalize=False))
    null_loss = log_loss(y, np.full(200, y.mean()), normalize=False)
    assert_allclose(summary.null_deviance, 2 * null_loss)
    assert "around prior_coef" in " ".join(summary.notes)


@pytest.mark.parametrize(
    "prior",
    [
        [0.5, 0, -1],
        [[0.5, 0, -1]],
        {"c": -1, "a": 0.5},
        pd.Series({"c": -1, "b": 0, "a": 0.5}),
        pd.DataFrame({"c": [-1], "b": [0], "a": [0.5]}),
        sp.csr_array([[0.5, 0, -1]]),
        torch.tensor([[0.5, 0, -1]], requires_grad=True),
    ],
)
def test_forms_of_prior_coef(prior):
    X, y = simulate(50, 3)
    model = Classifier(alpha=1e6, l1_ratio=1, prior_coef=prior)
    assert_array_equal(model.fit(pd.DataFrame(X, columns=list("abc")), y).coef_, [[0.5, 0, -1]])


@pytest.mark.parametrize(
    ("prior", "params", "message"),
    [
        (np.zeros((3, 4)), {}, r"each of the 3 features, but has shape \(3, 4\)"),
        (0.5, {}, r"shape of coef_.*has shape \(\)"),
        (np.zeros(3), {}, r"which is \(3, 3\) for this y, but has shape \(1, 3\)"),
        (np.zeros((2, 3)), {"multi_class": "ovr"}, r"which is \(3, 3\)"),
        (np.zeros((2, 3)), {"solver": "adam"}, r"which is \(3, 3\)"),
        (np.diag([0, np.nan, 0]), {}, "must be finite .* for column 'b'"),
        ([["x"] * 3] * 3, {}, "prior_coef must hold numbers"),
        ({"d": 1}, {}, r"not in X: \['d'\]"),
        (np.full((3, 3), 1e200), {}, r"at most 1e\+38"),
    ],
)
def test_invalid_prior_names_the_cause(prior, params, message):
    X, y = simulate(50, 3, 3)
    with pytest.raises(ValueError, match=message):
        Classifier(prior_coef=prior, **params).fit(pd.DataFrame(X, columns=list("abc")), y)
