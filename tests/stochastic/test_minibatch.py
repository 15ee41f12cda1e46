"""Minibatch training, skorch's callbacks, and `partial_fit`."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import objective, simulate, simulate_ordinal
from reference_solver import get_alpha
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale
from skorch.callbacks import BatchScoring, Checkpoint, EarlyStopping, EpochScoring, LRScheduler

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchOrdinalClassifier

parametrize_solvers = pytest.mark.parametrize("solver", ["sgd", "adam"])


@parametrize_solvers
@pytest.mark.parametrize(
    ("class_count", "convert_input", "params"),
    [
        (2, np.asarray, {}),
        (3, lambda X: X * [1e-2, 1, 1e3, 1, 1] + 50, {"batch_size": -1, "max_iter": 200}),
        (3, sp.csr_array, {"C": 0.05, "max_iter": 20}),
        (2, np.asarray, {"C": 0.02, "l1_ratio": 0.8, "bounds": (None, 0.3)}),
    ],
)
def test_minibatch_solver_minimizes_the_same_objective_as_the_exact_solver(
    solver, class_count, convert_input, params
):
    X, y = simulate(500, 5, class_count)
    X = convert_input(X)
    sample_weight = np.random.default_rng(0).uniform(0, 9, 500)
    with torch.device("meta"):
        model = Classifier(**{"max_iter": 40, **params}, solver=solver, random_state=0).fit(
            X, y, sample_weight
        )
    exact_model = clone(model).set_params(solver="auto").fit(X, y, sample_weight)
    actual_objective, min_objective = (
        objective(fitted, X, y, 1 / get_alpha(fitted), fitted.l1_ratio, sample_weight)
        for fitted in (model, exact_model)
    )
    assert min_objective <= actual_objective < min_objective * 1.002
    assert model.history_[-1, "train_loss"] == pytest.approx(
        actual_objective / sample_weight.sum(), rel=0.01
    )


@parametrize_solvers
def test_ordinal_minibatch_fit_matches_exact_fit(solver):
    X, y = simulate_ordinal(600, 4, 6)
    model = TorchOrdinalClassifier(solver=solver, max_iter=30, random_state=0).fit(X, y)
    assert_allclose(
        model.predict_proba(X), TorchOrdinalClassifier().fit(X, y).predict_proba(X), atol=0.02
    )


def test_explicit_lr_matches_gradient_descent():
    X, y = simulate(50, 2)
    X = scale(X)
    model = Classifier(C=np.inf, solver="sgd", lr=0.3, batch_size=-1, max_iter=5).fit(X, y)
    design_matrix = np.c_[X, np.ones(50)]
    params = np.zeros(3)
    for _ in range(5):
        params -= 0.3 * design_matrix.T @ (expit(design_matrix @ params) - y) / 50
    assert_allclose(np.r_[model.coef_[0], model.intercept_], params)


@parametrize_solvers
def test_random_state_makes_a_fit_reproducible(solver):
    X, y = simulate(100, 3)
    model, same_seed_model, other_seed_model = (
        Classifier(solver=solver, max_iter=2, batch_size=32, random_state=seed).fit(X, y)
        for seed in (0, 0, 1)
    )
    assert_array_equal(model.coef_, same_seed_model.coef_)
    assert not np.array_equal(model.coef_, other_seed_model.coef_)
    assert model.history_[-1, "batches", :, "train_batch_size"] == [32, 32, 32, 4]


@pytest.mark.parametrize("solver", ["auto", "adam"])
def test_validation_scores(solver):
    X, y = simulate(300, 4, 3)
    assert "valid_loss" not in Classifier(solver=solver, max_iter=20).fit(X, y).history_[-1]
    scorers = [EpochScoring("neg_log_loss", name="loglik"), EpochScoring("accuracy", name="acc")]
    model = Classifier(solver=solver, max_iter=20, validation_fraction=0.25, callbacks=scorers)
    history = model.fit(X, y).history_
    assert_allclose(history[:, "valid_loss"], np.negative(history[:, "loglik"]))
    assert_allclose(history[:, "valid_acc"], history[:, "acc"])
    assert sum(history[0, "batches", :, "train_batch_size"]) == 225


def test_early_stopping_restores_the_best_epoch():
    X, y = simulate(80, 40)
    early_stopping = EarlyStopping(patience=3, load_best=True)
    params = {"C": 1e4, "solver": "adam", "lr": 0.05, "validation_fraction": 0.4, "random_state": 0}
    model = clone(Classifier(callbacks=[early_stopping], **params)).fit(X, y)
    best_epoch = int(np.argmin(model.history_[:, "valid_loss"])) + 1
    assert model.n_iter_[0] == best_epoch + 3
    assert_allclose(model.coef_, Classifier(max_iter=best_epoch, **params).fit(X, y).coef_)
    assert model.callbacks[0].misses_ == 0


def test_scheduler_sets_the_learning_rate():
    X, y = simulate(60, 2)
    params = {"solver": "sgd", "lr": 0.5, "batch_size": -1}
    scheduler = LRScheduler("StepLR", step_size=2, gamma=0.0)
    model = Classifier(max_iter=5, callbacks=[("rate", scheduler)], **params).fit(X, y)
    assert model.history_[:, "event_lr"] == [0.5, 0.5, 0, 0, 0]
    assert_allclose(model.coef_, Classifier(max_iter=2, **params).fit(X, y).coef_)


@pytest.mark.parametrize("solver", ["auto", "sgd"])
def test_checkpoint_and_batch_scoring(solver, tmp_path):
    X, y = simulate(60, 2)
    callbacks = [
        Checkpoint(monitor=None, dirname=tmp_path),
        BatchScoring("accuracy", on_train=True),
    ]
    model = Classifier(solver=solver, max_iter=10, callbacks=callbacks).fit(X, y)
    assert_array_equal(torch.load(tmp_path / "params.pt", weights_only=True)["weight"], model.coef_)
    assert model.history_[-1, "accuracy"] == pytest.approx(model.score(X, y), abs=0.05)


def fit_in_chunks(model, X, y, chunk_size):
    for start in range(0, len(y), chunk_size):
        model.partial_fit(
            X[start : start + chunk_size], y[start : start + chunk_size], classes=np.unique(y)
        )
    return model


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (Classifier(), simulate(9000, 20, decay=0.5)),
        (Classifier(solver="sgd"), simulate(9000, 10, 4)),
        (Classifier(l1_ratio=1), simulate(9000, 60, 3, density=0.2)),
        (TorchOrdinalClassifier(), simulate_ordinal(9000, 10)),
    ],
)
def test_single_pass_accuracy_is_within_one_percentage_point_of_batch_fit(model, problem):
    X, y = problem
    X = X if sp.issparse(X) else X * 100 + 2000
    streamed_model = fit_in_chunks(clone(model).set_params(random_state=0), X[:5000], y[:5000], 500)
    batch_model = clone(model).set_params(solver="auto").fit(X[:5000], y[:5000])
    assert streamed_model.score(X[5000:], y[5000:]) > batch_model.score(X[5000:], y[5000:]) - 0.01
    assert streamed_model.history_[:, "epoch"] == list(range(1, 11))


def test_stream_of_single_rows():
    X, y = simulate(300, 3, 3)
    model = fit_in_chunks(Classifier(), X + 100, y, 1)
    assert log_loss(y, model.predict_proba(X + 100)) < 1.1 * log_loss(
        y, Classifier().fit(X, y).predict_proba(X)
    )


def test_stream_continues_after_pickling_and_after_fit():
    X, y = simulate(400, 3)
    model = fit_in_chunks(Classifier(random_state=0), X[:200], y[:200], 100)
    restored = pickle.loads(pickle.dumps(model))
    assert_array_equal(restored.partial_fit(X, y).coef_, model.partial_fit(X, y).coef_)
    exact_model = Classifier(random_state=0).fit(X, y)
    assert_allclose(
        exact_model.coef_.copy(), exact_model.partial_fit(X[:50], y[:50]).coef_, atol=0.15
    )


def test_invalid_partial_fit_input_raises():
    X, y = simulate(40, 2)
    with pytest.raises(ValueError, match="classes must be passed"):
        Classifier().partial_fit(X, y)
    with pytest.raises(ValueError, match="balanced"):
        Classifier(class_weight="balanced").partial_fit(X, y, classes=[0, 1])
    model = Classifier().partial_fit(X, y, classes=[0, 1])
    with pytest.raises(ValueError, match=r"not in classes: \[2\]"):
        model.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="not the same"):
        model.partial_fit(X, y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan, y)


def test_divergence_error_names_lr():
    with pytest.raises(ValueError, match="diverged at lr"):
        Classifier(C=1e-3, solver="sgd", lr=1e6).fit(*simulate(100, 2))


def create_unscaled_problem(seed, row_count=3000):
    """The features are age, income and capital gain, which is below 1 in 90% of rows."""
    rng = np.random.default_rng(seed)
    age = rng.normal(40, 12, row_count)
    income = rng.lognormal(10.8, 0.5, row_count)
    capital_gain = rng.choice([0, 1, 1e5], row_count, p=[0.8, 0.1, 0.1]) * rng.random(row_count)
    logits = (age - 40) / 12 + (income - 55_000) / 30_000 + capital_gain / 5e4
    return np.c_[age, income, capital_gain], (logits + rng.logistic(size=row_count) > 0).astype(int)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("params", [{}, {"l1_ratio": 1}, {"C": np.inf}])
@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])
def test_single_row_updates_preserve_accuracy(seed, params, convert_input):
    X, y = create_unscaled_problem(seed)
    model = Classifier(random_state=0, **params).fit(X, y)
    initial_accuracy = model.score(X, y)
    for start in range(40):
        model.partial_fit(convert_input(X[start : start + 1]), y[start : start + 1])
        assert model.score(X, y) > initial_accuracy - 0.02


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("first_chunk_size", [1, 2, 3])
@parametrize_solvers
def test_stream_with_a_small_first_chunk(seed, first_chunk_size, solver):
    X, y = create_unscaled_problem(seed)
    model = Classifier(solver=solver, random_state=0)
    fit_in_chunks(
        model.partial_fit(X[:first_chunk_size], y[:first_chunk_size], classes=[0, 1]),
        X[first_chunk_size:],
        y[first_chunk_size:],
        500,
    )
    assert model.score(X, y) > Classifier().fit(X, y).score(X, y) - 0.02


@pytest.mark.parametrize(("class_count", "chunk_size"), [(2, 100), (3, 250), (2, 1)])
def test_stream_that_is_sorted_by_label_warns(class_count, chunk_size):
    X, y = simulate(600, 3, class_count)
    order = y.argsort()
    with pytest.warns(ConvergenceWarning, match="sorted by label.*Shuffle"):
        fit_in_chunks(Classifier(), X[order], y[order], chunk_size)


def test_shuffled_stream_with_a_rare_class_does_not_warn_and_has_bounded_pickle_size():
    X, y = simulate(8000, 3)
    y[::700] = 2
    short_stream_model, long_stream_model = (
        fit_in_chunks(Classifier(), X[:row_count], y[:row_count], 20) for row_count in (200, 8000)
    )
    assert len(long_stream_model.history_) == 400
    assert len(pickle.dumps(long_stream_model)) < 1.5 * len(pickle.dumps(short_stream_model))
    assert (
        pickle.loads(pickle.dumps(long_stream_model)).partial_fit(X, y).history_[-1, "epoch"] == 401
    )


def test_assigned_coefficients_with_mismatched_shape_raise():
    model = Classifier()
    model.classes_ = [0, 1]
    model.coef_ = np.ones((1, 5))
    model.intercept_ = 0.0
    with pytest.raises(ValueError, match="does not suit 2 classes and 3 features"):
        model.partial_fit(*simulate(40, 3))
