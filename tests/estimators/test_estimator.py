"""The contract with scikit-learn, torch and pickle."""

import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import skorch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import objective, simulate
from sklearn import linear_model
from sklearn.base import clone
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.utils.estimator_checks import parametrize_with_checks

from skl_torch_logreg import (
    LogisticRegression,
    LogisticRegressionCV,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
)
from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg.objective.penalty import Penalty
from skl_torch_logreg.problem.spec import ModelSpecification

ESTIMATORS = [Classifier(), TorchLogisticClassifierCV(Cs=2), TorchOrdinalClassifier()]
parametrize_estimators = pytest.mark.parametrize(
    "estimator", ESTIMATORS, ids=lambda e: type(e).__name__
)


def get_expected_failures(estimator):
    is_ordinal = isinstance(estimator, TorchOrdinalClassifier)
    return {"check_classifiers_classes": "string labels are unordered"} if is_ordinal else {}


@pytest.mark.filterwarnings("ignore:The least populated class")
@parametrize_with_checks(
    [*ESTIMATORS, Classifier(l1_ratio=0.5), LogisticRegression(), LogisticRegressionCV(Cs=2)],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_parameters_shapes_and_dtypes_match_scikit_learn(n_classes, dtype):
    X, y = simulate(50, 4, n_classes)
    X = X.astype(dtype)
    expected = linear_model.LogisticRegression(solver="newton-cg").fit(X, y)
    actual = LogisticRegression(**expected.get_params()).fit(X, y)
    for name in ("coef_", "intercept_", "n_iter_", "classes_"):
        assert_array_equal(getattr(actual, name) * 0, getattr(expected, name) * 0, strict=True)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        assert_array_equal(
            getattr(actual, name)(X) * 0, getattr(expected, name)(X) * 0, strict=True
        )


@parametrize_estimators
@pytest.mark.parametrize("n_classes", [2, 3])
def test_module_maps_raw_features_to_logits(estimator, n_classes):
    X, y = simulate(80, 3, n_classes)
    X += 1000
    model = clone(estimator).set_params(device=torch.device("cpu")).fit(X, y)
    assert isinstance(model.net_, skorch.NeuralNet)
    assert model.device_ == "cpu"
    assert model.history_ is model.net_.history_
    assert_allclose(model.net_.predict_proba(X), model.predict_proba(X))
    logits = model.module_(torch.tensor(X))
    assert_allclose(logits.detach(), model.decision_function(X))
    logits.sum().backward()
    assert model.module_.weight.grad.shape == model.module_.weight.shape


def test_history_has_one_epoch_per_iteration(capsys):
    X, y = simulate(100, 3)
    model = Classifier(verbose=1).fit(X, y)
    n_iter, losses = model.n_iter_[0], model.history_[:, "train_loss"]
    assert model.history_[:, "epoch"] == list(range(1, n_iter + 1))
    assert np.diff(losses).max() < 1e-15
    assert losses[-1] == pytest.approx(objective(model, X, y) / 100)
    assert f"{n_iter}/{n_iter}" in capsys.readouterr().err
    Classifier().fit(X, y)
    assert capsys.readouterr() == ("", "")


def test_predictions_and_module_use_modified_coefficients():
    X, y = simulate(50, 3)
    model = Classifier().fit(X, y)
    model.coef_, model.intercept_ = np.array([[1.0, 0, -1]]), np.array([2.0])
    model.coef_[0, 0] = 3
    expected = X @ [3, 0, -1] + 2
    assert_allclose(model.sparsify().decision_function(X), expected)
    assert_allclose(model.module_(torch.tensor(X)).detach(), expected)


def test_warm_start_needs_one_iteration():
    X, y = simulate(200, 4, 3)
    model = Classifier(warm_start=True).fit(X + 1e4, y)
    assert model.fit(X + 1e4, y).n_iter_[0] == 1


class StopImmediately(FitCallback):
    def setup(self, estimator, context): ...
    def teardown(self, estimator, context): ...
    def on_fit_task_begin(self, estimator, context): ...
    def on_fit_task_end(self, estimator, context):
        return True


def test_scikit_learn_callbacks():
    X, y = simulate(100, 3)
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    model = Classifier(C=np.inf).set_callbacks(monitor).fit(X, y)
    log_records = monitor.get_logs().train_scores
    logged_scores = [
        record["neg_log_loss"] for record in log_records if record["task_name"] == "iter"
    ]
    assert_allclose(np.negative(logged_scores), model.history_[:, "train_loss"])
    assert Classifier().set_callbacks(StopImmediately()).fit(X, y).n_iter_[0] == 1


@parametrize_estimators
def test_pickle_contains_no_torch_skorch_or_internal_objects(estimator):
    X, y = simulate(5000, 3, 3)
    model = clone(estimator).fit(X, y)
    serialized = pickle.dumps(model)
    strings = [arg for _, arg, _ in pickletools.genops(serialized) if isinstance(arg, str)]
    assert not [
        string for string in strings if string.startswith(("torch", "skorch", "skl_torch_logreg."))
    ]
    assert len(serialized) < 8000
    restored = pickle.loads(serialized)
    assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
    assert restored.history_[:, "train_loss"] == model.history_[:, "train_loss"]
    assert_allclose(restored.module_(torch.tensor(X)).detach(), model.decision_function(X))


def test_setstate_with_unavailable_device_or_newer_format_version():
    X, y = simulate(50, 3)
    state = Classifier().fit(X, y).__getstate__()
    model = Classifier()
    model.__setstate__({**state, "device": "cuda:99", "device_": "cuda:99"})
    assert_allclose(model.module_(torch.tensor(X)).detach(), model.decision_function(X))
    with pytest.raises(ValueError, match="Upgrade"):
        model.__setstate__({**state, "_format_version": 1000})


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].joinpath("saved").glob("format[13]_*.pickle")),
    ids=lambda path: path.stem,
)
def test_saved_models_load(path):
    model, X, probabilities = pickle.loads(path.read_bytes())
    assert_allclose(model.predict_proba(X), probabilities, rtol=1e-12)
    assert_allclose(model.net_.predict_proba(X), probabilities, rtol=1e-12)
    assert len(model.history_) > 0
    assert np.isnan(model.optimality_gap_) == ("format1" in path.stem or "stream" in path.stem)
    assert clone(model).get_params() == model.get_params()
    assert repr(model).startswith(type(model).__name__)
    assert model.solver_
    if hasattr(model, "Cs_"):
        assert_allclose(model.alpha_ * model.C_, 1)
        assert_allclose(model.alphas_ * model.Cs_, 1)
        refitted = clone(model).fit(X, np.arange(len(X)) % 2)
        assert type(refitted.scores_) is type(model.scores_)
        assert model.coef_path_.shape[1:] == (len(model.Cs_), *model.coef_.shape)
        assert model.intercept_path_.shape == model.coef_path_.shape[:-1]
    if "stream" in path.stem:
        assert model.partial_fit(X, model.predict(X)).history_[-1, "epoch"] == 2


@pytest.mark.parametrize("solver", ["auto", "adam"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.usefixtures("two_threads")
def test_fit_ignores_torch_modes_and_preserves_global_state(solver, mode):
    X, y = simulate(12_000, 90, 4)
    X = X.astype(np.float32)
    model = Classifier(solver=solver, max_iter=50 if solver == "auto" else 1, random_state=0)
    expected = clone(model).fit(X, y).predict_proba(X)
    state = (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype())
    with mode():
        assert_array_equal(model.fit(X, y).predict_proba(X), expected)
    assert state == (
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
    )
    assert not model.module_.weight.is_inference()


@parametrize_estimators
def test_failed_or_interrupted_fit_leaves_the_model_unchanged(estimator, monkeypatch):
    X, y = simulate(80, 3)
    model = clone(estimator).fit(X, y)
    initial_pickle = pickle.dumps(model)
    other_X, other_y = simulate(80, 5, 3)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(other_X * np.nan, other_y)

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelSpecification, "is_ridge", property(raise_interrupt))
    monkeypatch.setattr(Penalty, "compute_value", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(other_X, other_y)
    assert pickle.dumps(model) == initial_pickle


@pytest.mark.usefixtures("two_threads")
def test_concurrent_fit_and_predict():
    problems = [simulate(40_000, 30, 2 + seed % 2, seed) for seed in range(4)]
    models = [Classifier().fit(*problem) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        threaded_models = list(pool.map(lambda problem: Classifier().fit(*problem), problems))
        predicted = list(pool.map(models[1].predict_proba, [X for X, _ in problems]))
    for model, threaded_model, (X, _), probabilities in zip(
        models, threaded_models, problems, predicted, strict=True
    ):
        assert_allclose(threaded_model.coef_, model.coef_, atol=1e-9)
        assert_allclose(probabilities, models[1].predict_proba(X))
