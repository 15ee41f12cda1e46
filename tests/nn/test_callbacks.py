"""Every skorch callback works as documented, or raises an error that names it."""

import io
import pickle
import sys
import threading
from unittest.mock import MagicMock

import numpy as np
import pytest
import scipy.sparse as sp
import skorch
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from reference_data import objective, simulate, simulate_ordinal
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale
from skorch import callbacks as cb
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from skl_torch_logreg import TorchLogisticClassifier as Classifier
from skl_torch_logreg import TorchOrdinalClassifier

X, Y = simulate(200, 3)
X = X * [1, 10, 0.1] + [0, 3000, 0]
parametrize_solvers = pytest.mark.parametrize("solver", ["auto", "sgd", "adam"])
parametrize_stochastic_solvers = pytest.mark.parametrize("solver", ["sgd", "adam"])


def fit_classifier(solver, *callbacks, data=(X, Y), **params):
    params = {"max_iter": 100 if solver == "auto" else 4, "random_state": 0, **params}
    return Classifier(solver=solver, callbacks=list(callbacks), **params).fit(*data)


def make_constant_initializer(patterns, value, **params):
    return cb.Initializer(
        patterns, fn=lambda parameter: torch.nn.init.constant_(parameter, value), **params
    )


def test_every_skorch_callback_is_tested():
    with open(__file__, encoding="utf-8") as file:
        source = file.read()
    assert [name for name in cb.__all__ if f"cb.{name}" not in source] == []


@pytest.mark.parametrize("callback", [cb.GradientNormClipping(1.0), cb.InputShapeSetter()])
def test_unsupported_callback_error_names_the_class(callback):
    with pytest.raises(ValueError, match=f"{type(callback).__name__} is not supported: "):
        fit_classifier("adam", ("named", callback))


def test_ineffective_callback_warns():
    class Spy(cb.Callback):
        def on_grad_computed(self, net, **kwargs): ...

    with pytest.warns(UserWarning, match="LRScheduler has no effect"):
        fit_classifier("auto", cb.LRScheduler())
    with pytest.warns(UserWarning, match="Spy.on_grad_computed is never called"):
        fit_classifier("adam", Spy())


@parametrize_solvers
def test_read_only_callbacks_do_not_change_the_fit(solver, torch_solver):
    monitored_model = fit_classifier(
        solver, cb.EpochTimer, cb.BatchScoring("accuracy", on_train=True)
    )
    assert_array_equal(monitored_model.coef_, fit_classifier(solver).coef_)
    assert (
        monitored_model.history_[:, "train_loss"]
        == fit_classifier(solver).history_[:, "train_loss"]
    )


@parametrize_solvers
def test_scoring_and_printing(solver, capsys):
    scorers = (
        cb.BatchScoring("accuracy", name="by_batch"),
        cb.EpochScoring("accuracy", name="by_epoch"),
        cb.PassthroughScoring("valid_loss"),
    )
    model = fit_classifier(
        solver, *scorers, cb.PrintLog(), cb.ProgressBar(), validation_fraction=0.3
    )
    history = model.history_
    assert history[:, "by_batch"] == history[:, "by_epoch"] == history[:, "valid_acc"]
    assert history[-1, "valid_loss"] == pytest.approx(history[-1, "batches", -1, "valid_loss"])
    assert len(capsys.readouterr().out.splitlines()) == len(history) + 2
    progress_bar = dict(model.net_.callbacks_)["ProgressBar"].pbar_
    assert progress_bar.n == progress_bar.total == len(history[-1, "batches"])


def test_loggers_use_the_original_handles(tmp_path, monkeypatch):
    for name in ("neptune", "neptune.types"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    writer, wandb, sacred, client, neptune = handles = [MagicMock() for _ in range(5)]
    for handle in handles:
        handle.lock = threading.Lock()  # prevents deepcopy, as in real handles
    wandb.dir = tmp_path
    loggers = (
        cb.TensorBoard(writer),
        cb.WandbLogger(wandb),
        cb.SacredLogger(sacred),
        cb.MlflowLogger(MagicMock(), client),
        cb.NeptuneLogger(neptune, close_after_train=False),
    )
    loss = fit_classifier("adam", *loggers, validation_fraction=0.3).history_[-1, "train_loss"]
    writer.add_scalar.assert_any_call(tag="Loss/train_loss", scalar_value=loss, global_step=4)
    assert wandb.log.call_args.args[0]["train_loss"] == loss
    assert (tmp_path / "best_model.pth").exists()
    sacred.log_scalar.assert_any_call("train_loss", loss, 4)
    assert ("train_loss", loss) in [call.args[1:] for call in client.log_metric.call_args_list]
    assert client.log_artifact.call_count == 4
    neptune["training"]["train"]["epoch"]["loss"].append.assert_any_call(loss)


@parametrize_solvers
def test_initializer_sets_initial_parameters(solver):
    batch_losses = []

    class Spy(cb.Callback):
        def on_batch_end(self, net, loss, **kwargs):
            batch_losses.append(float(loss))

    data = scale(X), Y
    params = {"max_iter": 1, "batch_size": -1, "C": np.inf, "data": data}
    early_stopping = cb.EarlyStopping("train_loss", patience=0)
    default_model, initialized_model = (
        fit_classifier(solver, early_stopping, **params),
        fit_classifier(
            solver, make_constant_initializer("*", 3.0), Spy(), early_stopping, **params
        ),
    )
    assert not np.allclose(default_model.coef_, initialized_model.coef_, atol=0.01)
    if solver != "auto":
        assert batch_losses[0] == pytest.approx(
            log_loss(Y, 1 / (1 + np.exp(-3 * data[0].sum(1) - 3)))
        )


def test_exact_fit_converges_after_parameters_are_overwritten():
    model = fit_classifier("auto", make_constant_initializer("weight", 0.01, at=3))
    assert model.history_[2, "train_loss"] > model.history_[1, "train_loss"]
    assert model.optimality_gap_ < 1e-6
    assert_allclose(model.coef_, fit_classifier("auto").coef_, atol=1e-6)


@parametrize_solvers
@pytest.mark.parametrize("convert_input", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("frozen", ["weight", "bias", "*"])
def test_freezer_keeps_parameters_constant(solver, convert_input, n_classes, frozen):
    features, y = simulate(200, 3, n_classes)
    data = convert_input(features * [1, 0, 1] + [0, 0, 500]), y
    model = fit_classifier(
        solver, make_constant_initializer(frozen, 0.25), cb.Freezer(frozen), data=data
    )
    assert (model.coef_ == 0.25).all() == (frozen != "bias")
    assert (model.intercept_ == 0.25).all() == (frozen != "weight")


def test_frozen_bias_is_an_offset_and_the_gap_is_for_the_unconstrained_problem():
    model = fit_classifier(
        "auto", make_constant_initializer("bias", 2.0), cb.Freezer("bias"), C=np.inf
    )
    expected = sm.Logit(Y, X, offset=np.full(200, 2.0)).fit(disp=0)
    assert_allclose(model.coef_[0], expected.params, atol=1e-5)
    unconstrained_model = fit_classifier("auto", C=np.inf)
    gap = 1 - objective(unconstrained_model, X, Y, np.inf) / objective(model, X, Y, np.inf)
    assert 1e-3 < gap <= model.optimality_gap_


@pytest.mark.parametrize("solver", ["auto", "adam"])
def test_frozen_thresholds(solver):
    params = {"solver": solver, "callbacks": [cb.Freezer("bias")], "max_iter": 30}
    features, y = simulate_ordinal(300, 3)
    model = TorchOrdinalClassifier(**params).fit(features, y)
    cumulative_proportions = np.bincount(y).cumsum()[:-1] / 300
    assert_allclose(
        model.thresholds_, np.log(cumulative_proportions / (1 - cumulative_proportions))
    )
    assert model.score(features, y) > np.bincount(y).max() / 300


@parametrize_solvers
def test_unfreezer_resumes_parameter_updates(solver):
    nonzero_flags = []
    spy = cb.ParamMapper(
        "weight", schedule=lambda net: lambda parameter: nonzero_flags.append(parameter.any())
    )
    model = fit_classifier(
        solver, cb.Freezer("weight"), cb.Unfreezer("weight", at=9), spy, max_iter=60
    )
    assert [bool(flag) for flag in nonzero_flags[8:10]] == [False, True]
    assert objective(model, X, Y) < 1.01 * objective(fit_classifier("auto"), X, Y)


@parametrize_solvers
def test_callback_update_in_the_last_epoch_is_preserved(solver):
    class Clamp(cb.Callback):
        def on_epoch_end(self, net, **kwargs):
            net.module_.weight.data[0, 0] = 0

    model = fit_classifier(solver, Clamp(), max_iter=5)
    assert model.coef_[0, 0] == 0
    assert not model.optimality_gap_ < 1e-3


@parametrize_stochastic_solvers
@pytest.mark.parametrize("lr", [0.05, "auto"])
def test_resuming_from_a_checkpoint_continues_the_run(solver, lr, tmp_path):
    class Crash(cb.Callback):
        def on_epoch_begin(self, net, **kwargs):
            if len(net.history) == 4:
                raise OverflowError("mine")

    checkpoint = cb.Checkpoint(monitor=None, dirname=tmp_path)
    with pytest.raises(OverflowError, match="mine"):
        fit_classifier(solver, cb.LoadInitState(checkpoint), checkpoint, Crash(), lr=lr, max_iter=7)
    resumed = fit_classifier(
        solver, cb.LoadInitState(checkpoint), lr=lr, max_iter=4, random_state=None
    )
    uninterrupted = fit_classifier(solver, lr=lr, max_iter=7)
    assert resumed.history_[:, "epoch"] == list(range(1, 8))
    assert_allclose(
        resumed.history_[:, "train_loss"], uninterrupted.history_[:, "train_loss"], rtol=1e-8
    )
    assert_allclose(resumed.coef_, uninterrupted.coef_, rtol=1e-8)


def test_exact_fit_resumes_from_a_train_end_checkpoint(tmp_path):
    checkpoint = cb.TrainEndCheckpoint(dirname=tmp_path, f_pickle="net.pkl")
    first_model = fit_classifier("auto", checkpoint)
    assert (
        fit_classifier("auto", cb.LoadInitState(checkpoint)).n_iter_[0]
        == first_model.n_iter_[0] + 1
    )
    saved_model = pickle.loads((tmp_path / "train_end_net.pkl").read_bytes())
    assert_allclose(saved_model.predict_proba(X), first_model.predict_proba(X))


def test_checkpoint_writes_to_the_users_buffer():
    buffer = io.BytesIO()
    disabled_outputs = dict.fromkeys(["f_optimizer", "f_criterion", "f_history"])
    model = fit_classifier("adam", cb.TrainEndCheckpoint(f_params=buffer, **disabled_outputs))
    assert_array_equal(
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)["weight"], model.coef_
    )


@pytest.mark.parametrize("callback_name", ["early", "checkpoint"])
def test_restoring_the_best_float32_epoch_does_not_warn(callback_name, tmp_path):
    features, y = simulate(80, 40)
    callbacks = {
        "early": cb.EarlyStopping(patience=50, load_best=True),
        "checkpoint": cb.Checkpoint(dirname=tmp_path, load_best=True),
    }
    params = {"C": 1e3, "validation_fraction": 0.4, "data": (features.astype("f4"), y)}
    model, default_model = (
        fit_classifier("auto", callbacks[callback_name], **params),
        fit_classifier("auto", **params),
    )
    assert abs(model.coef_).max() < abs(default_model.coef_).max() / 1.5
    assert model.optimality_gap_ > 0.1


SCHEDULERS = {
    "one cycle": cb.LRScheduler(OneCycleLR, max_lr=0.3, total_steps=9, step_every="batch"),
    "cyclic": cb.LRScheduler(
        CyclicLR, base_lr=0.01, max_lr=0.3, step_size_up=2, step_every="batch"
    ),
    "restarts": cb.LRScheduler(cb.WarmRestartLR, base_period=2),
    "steps": cb.LRScheduler("StepLR", step_size=3, gamma=0.5),
    "plateau": cb.LRScheduler(ReduceLROnPlateau, patience=0, threshold=0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("is_stream", [False, True], ids=["fit", "partial_fit"])
def test_scheduler_matches_skorch_neural_net(name, is_stream):
    features, scheduler = scale(X), SCHEDULERS[name]
    common_params = {"lr": 0.2, "batch_size": -1, "callbacks": [scheduler]}
    model = Classifier(C=np.inf, solver="sgd", max_iter=4, **common_params)
    module = torch.nn.Linear(3, 1, dtype=torch.float64)
    torch.nn.init.zeros_(module.weight), torch.nn.init.zeros_(module.bias)
    net_params = {"max_epochs": 1 if is_stream else 4, "train_split": None, "verbose": 0}
    net = clone(skorch.NeuralNet(module, torch.nn.BCEWithLogitsLoss, **net_params, **common_params))
    for _ in range(4 if is_stream else 1):
        net.partial_fit(features, Y[:, None] * 1.0)
        if is_stream:
            model = pickle.loads(pickle.dumps(model.partial_fit(features, Y, classes=[0, 1])))
        else:
            model.fit(features, Y)
    assert_allclose(model.coef_, net.module_.weight.detach(), rtol=1e-9)


def test_adam_supports_one_cycle_scheduler():
    scheduler = cb.LRScheduler(OneCycleLR, max_lr=0.3, total_steps=130, step_every="batch")
    assert objective(fit_classifier("adam", scheduler, max_iter=10), X, Y) < 1.01 * objective(
        fit_classifier("auto"), X, Y
    )


def test_partial_fit_keeps_parameters_frozen_and_loads_initial_state_once(tmp_path):
    checkpoint = cb.TrainEndCheckpoint(dirname=tmp_path)
    initial_model = fit_classifier("adam", checkpoint)
    model = Classifier(callbacks=[cb.LoadInitState(checkpoint), cb.Freezer("bias", at=5)])
    for _ in range(3):
        model.partial_fit(X, Y, classes=[0, 1])
    assert model.history_[-1, "epoch"] == 7
    assert_array_equal(model.intercept_, initial_model.intercept_)
    assert not np.array_equal(model.coef_, initial_model.coef_)
