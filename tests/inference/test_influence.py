"""`compute_influence`, against R, an explicit hat matrix and exact refits."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skl_torch_logreg import (
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    compute_influence,
)
from skl_torch_logreg.problem import leave_one_out

R_COLUMNS = ["leverage", "cooks_distance", "deviance_residual", "pearson_residual"]
FEATURES = pd.DataFrame(
    {"x": np.arange(1.0, 13), "z": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]}, list("abcdefghijkl")
)
LABELS = np.array([0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 0, 1])


def create_data(row_count, feature_count, class_count):
    X, y = make_classification(
        row_count, feature_count, n_informative=4, n_classes=class_count, random_state=0
    )
    return X, y, np.random.default_rng(0).uniform(0.5, 2, row_count)


@pytest.mark.parametrize("is_collinear", [False, True])
def test_labels_agree_with_r(is_collinear):
    # f <- glm(y ~ x + z, binomial, control = glm.control(1e-14))
    # cbind(hatvalues(f), cooks.distance(f), residuals(f), residuals(f, "pearson"))[c(1, 3, 11), ]
    expected = [
        [0.338072684, 0.0564891807, -0.630158347, -0.46864990],
        [0.310012330, 0.3868375537, 1.430550772, 1.33498623],
        [0.298588744, 0.5884025699, -1.651152067, -1.70543010],
    ]
    X = FEATURES.assign(total=FEATURES.x + FEATURES.z) if is_collinear else FEATURES
    model = make_pipeline(StandardScaler(), TorchLogisticClassifier(alpha=0, tol=1e-7))
    influence = compute_influence(model.fit(X, LABELS), X, LABELS)
    assert list(influence) == [*R_COLUMNS, "loo_log_loss"]
    np.testing.assert_allclose(influence.loc[["a", "c", "k"], R_COLUMNS], expected, rtol=1e-5)


def test_grouped_counts_agree_with_r():
    # f <- glm(s / n ~ x, binomial, weights = n, control = glm.control(1e-14)), with n = z + 1
    # cbind(hatvalues(f), cooks.distance(f), residuals(f), residuals(f, "pearson"))[c(1, 6, 10), ]
    expected = [
        [0.246962732, 0.00837379994, 0.191921822, 0.196099753],
        [0.211518772, 0.17885070168, 1.043937008, 1.025362010],
        [0.114278902, 0.07656584072, 1.366265356, 1.025289441],
    ]
    X = FEATURES[["x"]]
    trials = FEATURES.z + 1
    y = np.array([1, 0, 2, 1, 2, 7, 1, 5, 3, 4, 5, 8]) / trials
    model = TorchLogisticClassifier(alpha=0, tol=1e-7, target_type="proportions")
    influence = compute_influence(model.fit(X, y, trials), X, y, trials)
    np.testing.assert_allclose(influence.iloc[[0, 5, 9]][R_COLUMNS], expected, rtol=1e-5)


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("feature_count", [8, 90])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "params", [{}, {"l1_ratio": 0.3}, {"fit_intercept": False}, {"bounds": (-0.2, None)}], ids=str
)
def test_leverage_and_cooks_distance_equal_their_definitions(
    params, class_count, feature_count, to_matrix
):
    X, y, weights = create_data(30, feature_count, class_count)
    penalty_factor = np.linspace(0, 2, feature_count)
    model = TorchLogisticClassifier(alpha=3, penalty_factor=penalty_factor, **params)
    model.fit(to_matrix(X), y, weights)
    output_count = len(model.coef_)
    ridge = 3 * (1 - params.get("l1_ratio", 0)) * penalty_factor
    is_free = (model.coef_.T != 0) & (model.coef_.T != -0.2)
    is_free[0] |= class_count > 2  # a shift of the unpenalised column releases its bound
    is_free = np.append(is_free, [model.fit_intercept] * output_count)
    jacobians = [np.kron(np.append(row, 1), np.eye(output_count))[:, is_free] for row in X]
    probabilities = model.predict_proba(X)[:, -output_count:]
    residuals = weights[:, None] * (probabilities - np.eye(class_count)[y][:, -output_count:])
    curvatures = [
        w * (np.diag(p) - np.outer(p, p)) for w, p in zip(weights, probabilities, strict=True)
    ]
    hessian = np.vstack(jacobians).T @ block_diag(*curvatures) @ np.vstack(jacobians)
    hessian += np.diag(np.append(ridge, 0).repeat(output_count)[is_free])
    inverse = np.linalg.pinv(hessian, 1e-11, hermitian=True)
    leverages = []
    distances = []
    for Z, W, gradient in zip(jacobians, curvatures, residuals, strict=True):
        leverages.append(np.trace(W @ Z @ inverse @ Z.T))
        step = np.linalg.pinv(hessian - Z.T @ W @ Z, 1e-11, hermitian=True) @ Z.T @ gradient
        distances.append(step @ hessian @ step)
    influence = compute_influence(model, to_matrix(X), y, weights)
    np.testing.assert_allclose(influence.leverage, leverages, rtol=1e-5)
    np.testing.assert_allclose(influence.cooks_distance * sum(leverages), distances, rtol=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
def test_loo_log_loss_agrees_with_scikit_learn_refits(class_count):
    X, y, weights = create_data(60, 8, class_count)
    X[0] = 6 * X[0]
    weights[1] = 0
    params = {"class_weight": dict.fromkeys(range(class_count), 1) | {0: 2}}
    model = TorchLogisticClassifier(**params).fit(X, y, weights)
    expected = []
    for index in range(len(y)):
        refit = LogisticRegression(solver="newton-cholesky", **params)
        refit.fit(X, y, np.where(np.arange(len(y)) == index, 0.0, weights))
        expected.append(-refit.predict_log_proba(X[[index]])[0, y[index]])
    actual = compute_influence(model, X, y, weights).loo_log_loss
    np.testing.assert_allclose(actual, expected, rtol=0.03, atol=0.03)


def test_multinomial_residuals_sum_to_their_statistics():
    X, y, _ = create_data(60, 8, 3)
    model = TorchLogisticClassifierCV(alphas=[1, 10]).fit(X, y)
    probabilities = softmax(model.decision_function(X), 1)[np.arange(60), y]
    influence = compute_influence(model, X, y)
    np.testing.assert_allclose(influence.deviance_residual**2, -2 * np.log(probabilities))
    np.testing.assert_allclose(influence.pearson_residual**2, 1 / probabilities - 1)


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("class_count", [2, 4])
def test_randomized_estimate_agrees_with_explicit_hessian(
    class_count, l1_ratio, to_matrix, monkeypatch, set_options
):
    X, y, weights = create_data(600, 60, class_count)
    model = TorchLogisticClassifier(alpha=3, l1_ratio=l1_ratio).fit(X, y, weights)
    set_options(refits_rows=False)
    expected = compute_influence(model, X, y, weights)
    monkeypatch.setattr(leave_one_out, "MAX_EXPLICIT_PARAMETERS", 0)
    actual = compute_influence(model, to_matrix(X), y, weights)
    assert not np.allclose(actual.leverage, expected.leverage)
    assert actual.loo_log_loss.mean() == pytest.approx(expected.loo_log_loss.mean(), rel=0.02)
    assert actual.leverage.sum() == pytest.approx(expected.leverage.sum(), rel=0.05)
    assert actual.corrwith(expected).min() > 0.9


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TorchOrdinalClassifier(), "not an ordinal"),
        (TorchLogisticClassifier(alpha=0, firth=True), "firth=True"),
        (LogisticRegression(), "compute_influence takes an estimator from skl_torch_logreg"),
    ],
)
def test_unsupported_models_raise(model, message):
    with pytest.raises(ValueError, match=message):
        compute_influence(model.fit(FEATURES, LABELS), FEATURES, LABELS)


@pytest.mark.parametrize("y", [1 - LABELS, LABELS + 1])
def test_other_data_raises(y):
    with pytest.raises(ValueError, match="not fitted to this data"):
        compute_influence(TorchLogisticClassifier().fit(FEATURES, LABELS), FEATURES, y)
