"""`fit_many` with lists of estimators and of matrices: each model matches its own `fit`."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import simulate, simulate_ordinal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.utils.class_weight import compute_sample_weight
from test_fit_many import CASES, assert_gap_certified, make_bootstrap_weights

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchLogisticClassifierCV, TorchOrdinalClassifier, fit_many
from skl_torch_logreg.estimators import many
from skl_torch_logreg.problem import dispatch, solve

ALPHAS = [1.0, 10.0, 0.3, 3.0]  # deliberately unsorted


def assert_matches_fit(model, estimator, X, y, sample_weight=None):
    expected = clone(estimator).fit(X, y, sample_weight)
    assert type(model) is type(expected)
    assert vars(model).keys() == vars(expected).keys()
    assert repr(model.get_params()) == repr(expected.get_params())
    assert_array_equal(model.classes_, expected.classes_, strict=True)
    assert model.coef_.dtype == expected.coef_.dtype
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=3e-3)


def assert_path_certified(models, X, targets):
    for model, (y, alpha) in zip(models, product(targets, ALPHAS), strict=True):
        assert model.alpha == model.to_sklearn().alpha == alpha
        assert_gap_certified(model, X, y)
        assert len(model.history_) == model.n_iter_[0] > 0
        rows = np.arange(len(y))
        loss = -model.predict_log_proba(X)[rows, y].sum()
        coef, ratio = model.coef_, model.l1_ratio
        penalty = alpha * (ratio * abs(coef).sum() + (1 - ratio) / 2 * (coef**2).sum())
        assert model.history_[-1, "train_loss"] == pytest.approx((loss + penalty) / len(y), 1e-3)


def fit_paths(X, targets, **params):
    """Each problem gets its own copy of y, so only equal values identify a path."""
    problems = list(product(targets, ALPHAS))
    estimators = [Classifier(alpha=alpha, **params) for _, alpha in problems]
    return fit_many(estimators, [X] * len(problems), [y.copy() for y, _ in problems])


@pytest.mark.parametrize("case", ["small", "many classes", "wide", "lasso", "sparse"])
def test_targets_and_alphas_on_one_matrix_are_one_batch_of_paths(case, spy):
    calls, (shape, params) = spy(many, "solve"), CASES[case]
    X, y = simulate(**shape)
    targets = [y, y[::-1], np.roll(y, 1)]
    models = fit_paths(X, targets, l1_ratio=params.get("l1_ratio", 0))
    ((problems, solutions),) = calls
    assert problems.is_shared and solutions.batch.gaps.shape == (3, 4)
    assert not solutions.torch_results
    assert_path_certified(models, X, targets)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.usefixtures("torch_batch")
def test_paths_on_the_problem_axis(fit_intercept, dtype, get_results):
    X, y = simulate(300, 40)
    X, targets = X.astype(dtype) + 2, [y, y[::-1], np.roll(y, 1)]
    models = fit_paths(X, targets, fit_intercept=fit_intercept)
    assert {result.methods[-1].executor for result in get_results()} == {"torch"}
    assert_path_certified(models, X, targets)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.usefixtures("torch_batch")
def test_starts_on_the_principal_axes_are_near_the_optimum(class_weight, spy):
    calls = spy(dispatch, "compute_path_starts")
    X, y = simulate(300, 40, decay=0.5)
    X, targets = X + 5, [y, y[::-1], (X[:, 0] > np.quantile(X[:, 0], 0.97)).astype(int)]
    models = fit_paths(X, targets, class_weight=class_weight)
    ((_, starts),) = calls
    coef = np.reshape([model.coef_ for model in models], (3, 4, -1))[:, np.argsort(ALPHAS)[::-1]]
    assert_allclose(starts[:, :, 0, :-1], coef, atol=3e-3)
    for model, (target, _) in zip(models, product(targets, ALPHAS), strict=True):
        assert_gap_certified(model, X, target, compute_sample_weight(class_weight, target))


@pytest.mark.parametrize("scale", [1e-25, 1e4, 1e25])
@pytest.mark.usefixtures("torch_batch")
def test_starts_on_the_principal_axes_tolerate_extreme_columns(scale):
    X, y = simulate(200, 10)
    X[:, 0], X[:, 1], targets = X[:, 0] * scale, 3.0, [y, y[::-1]]
    for model, (target, alpha) in zip(fit_paths(X, targets), product(targets, ALPHAS), strict=True):
        assert_matches_fit(model, Classifier(alpha=alpha), X, target)


def test_torch_solver_prepares_each_path_once_and_warm_starts_it(torch_solver, spy):
    preparations, trainers = spy(solve, "TrainingSet"), spy(solve, "ExactTrainer")
    X, y = simulate(400, 30, 5)
    models = fit_paths(X, [y, y[::-1]])
    assert (len(preparations), len(trainers)) == (2, 8)
    assert [bool(trainer.params.any()) for _, trainer in trainers] == [False, True, True, True] * 2
    assert_path_certified(models, X, [y, y[::-1]])


def test_estimators_may_differ_in_any_parameter_and_in_class():
    X, y = simulate_ordinal(150, 3, 3)
    fitted = Classifier(alpha=7.0, warm_start=True).fit(X[:, :2], y)
    variants = [
        {},
        {"l1_ratio": 1},
        {"fit_intercept": False},
        {"class_weight": {0: 5}},
        {"class_weight": {1: 5}},
        {"penalty_factor": np.array([1.0, 0, 9])},
        {"penalty_factor": np.array([9.0, 0, 1])},
        {"bounds": (0, None)},
        {"multi_class": "ovr"},
        {"solver": "adam", "max_iter": 2, "random_state": 0},
    ]
    strengths = [{"alpha": 20.0}, {"C": 0.5}]
    estimators = [Classifier(**a, **b) for a, b in product(strengths, variants)]
    estimators += [TorchOrdinalClassifier(**strength) for strength in strengths]
    estimators += [Classifier(C=np.inf), TorchLogisticClassifierCV(Cs=2, cv=2), fitted, fitted]
    models = fit_many(estimators, X, y)
    for model, estimator in zip(models, estimators, strict=True):
        assert_matches_fit(model, estimator, X, y)
    assert models[-1] is not models[-2] and fitted.n_features_in_ == 2
    assert not hasattr(estimators[0], "coef_")


def test_matrices_may_differ_in_shape_and_type():
    converters = [
        np.asarray,
        np.float32,
        torch.from_numpy,
        sp.csr_array,
        np.ndarray.tolist,
        lambda X: pd.DataFrame(X).add_prefix("a"),
        lambda X: pd.DataFrame(X).add_prefix("b"),
    ]
    problems = []
    for seed, (convert, shape) in enumerate(product(converters, [(60, 3), (60, 3), (45, 5)] * 2)):
        X, y = simulate(*shape, seed=seed)
        labels = np.array(["no", "yes"])[y] if seed % 5 == 0 else y
        weights = [None, np.linspace(1, 3, len(y)), 2.0, None][seed % 4]
        problems.append((convert(X), labels, weights))
    models = fit_many(Classifier(), *zip(*problems, strict=True))
    for model, problem in zip(models, problems, strict=True):
        assert_matches_fit(model, Classifier(), *problem)


def test_matrices_of_one_shape_are_batched_along_their_paths(spy):
    calls = spy(many, "solve")
    matrices, y = [simulate(80, 4, seed=seed)[0] for seed in range(3)], simulate(80, 4)[1]
    problems = list(product(ALPHAS, matrices))
    models = fit_many([Classifier(C=C) for C, _ in problems], [X for _, X in problems], y)
    assert [solutions.batch.gaps.shape for _, solutions in calls] == [(3, 4)]
    for model, (C, X) in zip(models, problems, strict=True):
        assert_matches_fit(model, Classifier(C=C), X, y)


def test_a_list_of_weights_may_hold_scalars():
    X, y = simulate(60, 3)
    weights = [None, *np.full(2, 2.0).tolist(), 3, 4.0]
    for model, weight in zip(fit_many(Classifier(), X, y, weights), [1, 2, 2, 3, 4], strict=True):
        assert_allclose(model.coef_, Classifier(C=weight).fit(X, y).coef_, atol=1e-5)


def test_a_list_of_estimators_combines_with_stacked_arrays():
    X, y = simulate(100, 3)
    weights = make_bootstrap_weights(100, 2)[[0, 0, 1, 1]]
    estimators = [Classifier(alpha=alpha, multi_class="multinomial") for alpha in (1, 30) * 2]
    for model, estimator, row in zip(
        fit_many(estimators, X, np.tile(y, (4, 1)), weights), estimators, weights, strict=True
    ):
        assert_matches_fit(model, estimator, X, y, row)


@pytest.mark.parametrize("target_type", ["multilabel", "proportions"])
def test_paths_of_other_target_types(target_type):
    (X, y), (other_X, other_y) = simulate(90, 3, 3), simulate(70, 4, 3)
    encoding = np.eye(3) if target_type == "multilabel" else np.eye(3) * 0.7 + 0.1
    data = [(X, encoding[y])] * 2 + [(other_X, encoding[other_y])] * 2
    estimators = [Classifier(alpha=alpha, target_type=target_type) for alpha in ALPHAS]
    models = fit_many(estimators, *zip(*data, strict=True))
    for model, estimator, problem in zip(models, estimators, data, strict=True):
        assert_matches_fit(model, estimator, *problem)


def test_warnings_and_failures_name_the_index_in_the_lists():
    (X, y), (other_X, other_y) = simulate(80, 3), simulate(50, 4)
    estimators = [Classifier(alpha=alpha) for alpha in (1, 2, 3, 4, 5)]
    matrices = [X, other_X * np.nan, X, other_X, other_X]
    with pytest.warns(FitFailedWarning) as caught:
        models = fit_many(estimators, matrices, [y, other_y, y, 0 * other_y, 0 * other_y])
    messages = sorted(str(warning.message) for warning in caught)
    assert messages[0].startswith("In problem 1: ") and "NaN" in messages[0]
    assert messages[1].startswith("In problem 3, 4: ") and "one class" in messages[1]
    assert [hasattr(model, "coef_") for model in models] == [True, False, True, False, False]
    estimators = [Classifier(max_iter=1), Classifier(), Classifier(max_iter=1, alpha=2)]
    with pytest.warns(ConvergenceWarning, match="In problem 0, 2: .*max_iter=1"):
        assert_gap_certified(fit_many(estimators, X, y)[1], X, y)
    estimators = [Classifier(penalty_factor=[1, 2, 3], alpha=alpha) for alpha in ALPHAS]
    with pytest.warns(FitFailedWarning, match="In problem 2, 3: .*penalty_factor"):
        fit_many(estimators, [X, X, other_X, other_X], [y, y, other_y, other_y])


def test_invalid_lists_raise():
    (X, y), estimator = simulate(30, 2), Classifier()
    for arguments, message in (
        (([estimator] * 3, [X, X], y), "numbers of problems.*'estimator': 3, 'X': 2"),
        ((estimator, [X, X], [y, y, y]), "numbers of problems.*'X': 2, 'y': 3"),
        ((estimator, X, [y, y], [None]), "numbers of problems.*'y': 2, 'sample_weight': 1"),
        (([], X, y), "no problems"),
        (([estimator], [], y), "no problems"),
        ((estimator, [X, X[:9]], y), r"problem 1, X has 9 rows, but y has shape \(30,\)"),
        ((estimator, [X, X[:9]], [y, y[:9]], np.ones(30)), "problem 1.*sample_weight has shape"),
        ((estimator, X, y, [None, np.array(3.0)]), r"problem 1.*sample_weight has shape \(\)"),
        ((estimator, [X, X[0]], y), r"problem 1, X must have shape \(n, d\)"),
        (([estimator, Classifier(alpha=-1)], X, y), r"estimator\[1\].*'alpha'"),
        (([estimator, Classifier(alpha=2, C=2)], X, y), r"estimator\[1\].*not both"),
    ):
        with pytest.raises(ValueError, match=message):
            fit_many(*arguments)
    with pytest.raises(TypeError, match=r"estimator\[1\] is a str"):
        fit_many([estimator, "ridge"], X, y)
