"""Fits succeed when the GPU fails, has little memory or is slow."""

import gc
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from mock_gpu import CONSUMER_THROUGHPUT, GPU_DEVICE, MockGPU
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.callback import FitCallback
from sklearn.metrics import average_precision_score, get_scorer_names, make_scorer
from sklearn.model_selection import KFold, cross_val_score, cross_validate
from skorch.callbacks import Callback
from test_cuda import (
    FAMILIES,
    assert_gpu_matches_cpu,
    measure_peak_gpu_bytes,
    mock_gpu,  # noqa: F401
    only_mock_gpu,
    simulate,
)

from skl_torch_logreg import (
    SeparationWarning,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
)
from skl_torch_logreg.estimators import prediction
from skl_torch_logreg.objective.layout import Layout
from skl_torch_logreg.operators import compiled, hardware
from skl_torch_logreg.operators.design import MatrixStatistics
from skl_torch_logreg.operators.hardware import measure_throughput as unpatched_measure_throughput
from skl_torch_logreg.operators.sparse import SparseDesign
from skl_torch_logreg.problem import devices
from skl_torch_logreg.solvers.costs import Costs

# ruff: noqa: F811

MB = 2**20
falls_back = pytest.mark.filterwarnings("ignore:The GPU failed")
FAILURES = {
    "too_old": torch.AcceleratorError(
        "CUDA error: no kernel image is available for execution on the device"
    ),
    "busy": torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    "forked": RuntimeError("Cannot re-initialize CUDA in forked subprocess."),
    "no_workspace": RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR"),
    "full": torch.OutOfMemoryError("CUDA out of memory."),
}


def run_partial_fit(X, y, device):
    model = TorchLogisticClassifier(device=device, random_state=0)
    return model.partial_fit(X, y, classes=range(3))


FIT_FUNCTIONS = {
    "fit": lambda X, y, device: TorchLogisticClassifier(device=device).fit(X, y),
    "ordinal": lambda X, y, device: TorchOrdinalClassifier(device=device).fit(X, y),
    "ovr": lambda X, y, device: TorchLogisticClassifier(device=device, multi_class="ovr").fit(X, y),
    "stream": run_partial_fit,
    "cv": lambda X, y, device: TorchLogisticClassifierCV(
        Cs=2, cv=KFold(3).split(X), device=device, n_jobs=1
    ).fit(X, y),
    "many": lambda X, y, device: fit_many(TorchLogisticClassifier(device=device), X, [y] * 3)[2],
}


@pytest.fixture
def auto_prefers_gpu(monkeypatch):
    """Makes device="auto" select the GPU for any input size."""
    for module in (devices, prediction):
        monkeypatch.setattr(module, "estimate_gpu_time_saving", lambda *_: 1e9)


@only_mock_gpu
@pytest.mark.usefixtures("auto_prefers_gpu")
@pytest.mark.parametrize("fit_name", FIT_FUNCTIONS)
@pytest.mark.parametrize(
    ("failure", "progress"), [*((name, 0) for name in FAILURES), ("full", 0.5), ("busy", 0.98)]
)
def test_auto_falls_back_to_the_cpu_when_the_gpu_fails(failure, progress, fit_name, mock_gpu):
    fit = partial(FIT_FUNCTIONS[fit_name], *simulate(3))
    expected = fit("cpu")
    assert fit("auto").device_ == "cuda:0"
    n_allocations = mock_gpu.n_allocations
    for device in ("auto", "cuda"):
        mock_gpu.failure, mock_gpu.n_allocations = FAILURES[failure], 0
        mock_gpu.allocations_before_failure = int(progress * n_allocations)
        if device == "cuda":
            with pytest.raises(ValueError, match=r"(?s)GPU failed under device='cuda'.*'auto'"):
                fit(device)
        else:
            with pytest.warns(RuntimeWarning, match=re.escape(str(FAILURES[failure]))):
                model = fit(device)
            assert model.device_ == "cpu"
            assert_array_equal(model.coef_, expected.coef_)


class FailOnEpochEnd(Callback):
    def __init__(self, inject_failure):
        self.inject_failure = inject_failure

    def on_epoch_end(self, net, **_):
        self.inject_failure()


class LifecycleRecorder(FitCallback):
    def __init__(self, inject_failure):
        self.inject_failure, self.events = inject_failure, []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        self.inject_failure()


@only_mock_gpu
@pytest.mark.usefixtures("auto_prefers_gpu")
@pytest.mark.parametrize("solver", ["auto", "adam"])
@falls_back
def test_skorch_callbacks_are_reset_on_cpu_fallback(solver, mock_gpu):
    callback = FailOnEpochEnd(lambda: setattr(mock_gpu, "failure", FAILURES["full"]))
    make_estimator = partial(TorchLogisticClassifier, solver=solver, max_iter=9, random_state=0)
    X, y = simulate(3)
    actual, expected = (
        make_estimator(device=device, callbacks=[callback]).fit(X, y) for device in ("auto", "cpu")
    )
    assert actual.device_ == actual.net_.device == "cpu"
    assert actual.history_[:, "train_loss"] == expected.history_[:, "train_loss"]


@only_mock_gpu
@pytest.mark.usefixtures("auto_prefers_gpu")
@falls_back
def test_sklearn_callbacks_are_torn_down_after_each_attempt(mock_gpu):
    callback = LifecycleRecorder(lambda: setattr(mock_gpu, "failure", FAILURES["full"]))
    model = TorchLogisticClassifier().set_callbacks(callback).fit(*simulate(3))
    assert model.device_ == "cpu"
    assert callback.events == ["setup", "teardown"] * 2


@only_mock_gpu
@pytest.mark.parametrize("fit_name", FIT_FUNCTIONS)
@falls_back
def test_a_cuda_tensor_is_fitted_on_the_cpu_when_gpu_memory_is_full(fit_name, mock_gpu):
    X, y = simulate(3)
    X_gpu = torch.from_numpy(X).cuda()
    mock_gpu.capacity_bytes = mock_gpu.allocated_bytes
    model = FIT_FUNCTIONS[fit_name](X_gpu, y, "auto")
    assert model.device_ == "cpu"
    expected = FIT_FUNCTIONS[fit_name](X, y, "cpu").predict_proba(X)
    assert_allclose(model.predict_proba(X_gpu), expected, atol=1e-6)


@only_mock_gpu
@pytest.mark.usefixtures("auto_prefers_gpu")
@falls_back
def test_auto_predicts_on_the_cpu_after_a_fork(mock_gpu):
    X, y = simulate(30, 6000, 20)
    auto_model, cuda_model = (
        TorchLogisticClassifier(device=device).fit(X, y) for device in ("auto", "cuda")
    )
    assert auto_model.module_.weight.is_cuda
    expected, mock_gpu.failure = auto_model.predict_proba(X), FAILURES["forked"]
    assert_allclose(auto_model.predict_proba(X), expected)
    assert auto_model.module_.weight.is_cpu
    with pytest.raises(ValueError, match="forked subprocess"):
        cuda_model.predict_proba(X)


@only_mock_gpu
@pytest.mark.usefixtures("auto_prefers_gpu")
def test_a_failed_explicit_refit_keeps_the_model_and_other_errors_are_not_retried(mock_gpu):
    X, y = simulate(2)
    model = TorchLogisticClassifier(device="cuda").fit(X, y)
    coef, mock_gpu.failure = model.coef_, FAILURES["busy"]
    with pytest.raises(ValueError, match="busy"):
        model.fit(-X, y)
    assert model.coef_ is coef
    mock_gpu.failure = NotImplementedError("The message mentions CUDA.")
    with pytest.raises(NotImplementedError, match="mentions CUDA"):
        TorchLogisticClassifier().fit(X, y)


@only_mock_gpu
@pytest.mark.parametrize("uses_gpu", [False, True])
def test_an_error_that_the_gpu_did_not_cause_is_raised_without_a_warning(uses_gpu, mock_gpu):
    calls = []

    def raise_error():
        calls.append(None)
        raise RuntimeError("The message mentions CUDA.")

    X, y = simulate(2)
    model = TorchLogisticClassifier(callbacks=[FailOnEpochEnd(raise_error)])
    with pytest.raises(RuntimeError, match=r"^The message mentions CUDA"):
        model.fit(torch.from_numpy(X).cuda() if uses_gpu else X, y)
    assert len(calls) == (2 if uses_gpu else 1)


def simulate_rare_indicator(n_classes, row_count):
    X, y = simulate(n_classes, row_count, 100)
    X[:, 0] = np.arange(len(X)) % 50_000 == 7
    return X.astype(np.float32), y


@pytest.mark.parametrize("n_classes", [2, 10])
def test_scratch_memory_is_smaller_than_x(n_classes):
    X, y = simulate_rare_indicator(n_classes, 300_000)
    fit = partial(TorchLogisticClassifier(device="cuda").fit, X, y)
    assert measure_peak_gpu_bytes(fit) < 2.2 * X.nbytes


@only_mock_gpu
@pytest.mark.parametrize(
    ("params", "memory_fraction"), [({}, 0.6), ({}, 2.0), ({"l1_ratio": 1, "C": 0.01}, 0.6)]
)
def test_blocks_are_sized_from_the_free_memory(params, memory_fraction, mock_gpu):
    X, y = simulate_rare_indicator(2, 100_000)
    mock_gpu.capacity_bytes = int(memory_fraction * X.nbytes)
    assert_gpu_matches_cpu(partial(TorchLogisticClassifier, tol=1e-6, **params), X, y, atol=1e-3)


@only_mock_gpu
@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_folds_share_one_copy_of_x(is_on_gpu, mock_gpu):
    X, y = simulate(3, 100_000, 100)
    n_bytes, X = X.nbytes, torch.from_numpy(X).cuda() if is_on_gpu else X
    TorchLogisticClassifierCV(Cs=[0.1], cv=3, device="cuda").fit(X, y)
    assert mock_gpu.peak_bytes < 1.8 * n_bytes
    assert mock_gpu.n_bytes_sent < 1.2 * n_bytes


@only_mock_gpu
def test_validation_split_does_not_copy_x_on_the_gpu(mock_gpu):
    X, y = simulate(2, 200_000, 100)
    X_gpu = torch.from_numpy(X).cuda()
    mock_gpu.capacity_bytes = int(1.5 * X.nbytes)
    make_estimator = partial(
        TorchLogisticClassifier, validation_fraction=0.1, random_state=0, tol=1e-6
    )
    actual, expected = (
        make_estimator(device="cuda").fit(X_gpu, y),
        make_estimator(device="cpu").fit(X, y),
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-5)


@only_mock_gpu
def test_auto_accounts_for_model_memory(mock_gpu):
    X = sparse.csr_array(
        (np.ones(4_000_000), np.arange(4_000_000) % 10**6, np.arange(40_001) * 100)
    )
    assert devices.resolve_device("auto", X, 100) == GPU_DEVICE
    mock_gpu.capacity_bytes = 8000 * MB
    assert devices.resolve_device("auto", X, 100).type == "cpu"
    assert devices.resolve_device("auto", X, 25) == GPU_DEVICE


@only_mock_gpu
def test_auto_accounts_for_float64_throughput(mock_gpu):
    X_meta = torch.empty(100_000, 1000, dtype=torch.float64, device="meta")
    select_device = partial(devices.resolve_device, "auto", X_meta, 1000)
    assert select_device(allows_float32=False) == GPU_DEVICE
    mock_gpu.throughput = CONSUMER_THROUGHPUT
    assert select_device(allows_float32=False).type == "cpu"
    assert select_device(allows_float32=True) == GPU_DEVICE


def test_hessian_cost_uses_the_gpu_float64_throughput():
    fast_costs, slow_costs = (
        Costs(
            MatrixStatistics(10**6, 10**9, 4 * 10**9, False, throughput=throughput),
            Layout(1000, 1, 1),
        )
        for throughput in (hardware.Throughput(256, 8192, 8192), CONSUMER_THROUGHPUT)
    )
    assert slow_costs.estimate_hessian_cost() > 30 * fast_costs.estimate_hessian_cost()
    assert (
        slow_costs.estimate_float32_hessian_cost()
        < 1.1 * fast_costs.estimate_float32_hessian_cost()
    )


def test_sparse_gram_does_not_densify_x(spy):
    rng, calls = np.random.default_rng(0), spy(compiled, "compute_gram")
    X = sparse.random_array((3000, 2000), density=0.001, format="csr", random_state=rng)
    weights = rng.random((3000, 1))
    gram = SparseDesign(X, GPU_DEVICE).compute_grams(torch.from_numpy(weights).cuda())[0]
    assert gram.is_cuda
    assert len(calls) == 1
    assert_allclose(gram[:-1, :-1].cpu(), (X.T @ X.multiply(weights)).toarray(), atol=1e-12)


def test_throughput_measurement_is_in_range_and_frees_its_memory(mock_gpu):
    if mock_gpu is not None:
        mock_gpu.capacity_bytes = 8 * MB  # keeps the matrices small: bfloat16 is slow on a CPU
    unpatched_measure_throughput.__wrapped__(GPU_DEVICE)  # allocates library workspaces
    gc.collect()
    bytes_before, throughput = (
        torch.cuda.memory_allocated(),
        unpatched_measure_throughput.__wrapped__(GPU_DEVICE),
    )
    assert 0.1 < throughput.bytes < 1e5
    assert 0.1 < throughput.float64 <= 4 * throughput.float32 < 1e8
    assert torch.cuda.memory_allocated() == bytes_before


@only_mock_gpu
def test_a_dask_worker_sends_each_chunk_once(mock_gpu):
    da = pytest.importorskip("dask.array")
    X, y = simulate(2, 100_000, 100)
    TorchLogisticClassifier(device="cuda").fit(da.from_array(X, chunks=(50_000, -1)), y)
    assert X.nbytes <= mock_gpu.n_bytes_sent < 1.1 * X.nbytes


@pytest.mark.filterwarnings("ignore::UserWarning")  # from scorers inapplicable to the target
@pytest.mark.parametrize("n_classes", [2, 3])
def test_named_scorers_accept_gpu_predictions(n_classes):
    X, y = simulate(n_classes, 200)
    X_gpu, model = torch.from_numpy(X).cuda(), TorchLogisticClassifier(tol=1e-7)
    expected = cross_validate(model, X, y, scoring=get_scorer_names(), cv=2)
    scorer_names = [
        name for name in get_scorer_names() if np.isfinite(expected[f"test_{name}"]).all()
    ]
    actual = cross_validate(model, X_gpu, y, scoring=scorer_names, cv=2, error_score="raise")
    assert {"neg_log_loss", "f1_macro", "roc_auc" if n_classes == 2 else "roc_auc_ovr"} < {
        *scorer_names
    }
    for name in scorer_names:
        assert_allclose(actual[f"test_{name}"], expected[f"test_{name}"], 1e-5, err_msg=name)


def test_scorers_with_string_labels_and_first_class_as_pos_label():
    X, y = simulate(2, 200)
    compute_scores = partial(cross_val_score, TorchLogisticClassifier(), y=np.array(["b", "a"])[y])
    scorer = make_scorer(
        average_precision_score, response_method="decision_function", pos_label="a"
    )
    for scoring in (scorer, "roc_auc", "accuracy"):
        actual = compute_scores(X=torch.from_numpy(X).cuda(), scoring=scoring, error_score="raise")
        assert_allclose(actual, compute_scores(X=X, scoring=scoring))


def test_tensors_derived_from_gpu_predictions_have_type_tensor():
    X, y = simulate(2)
    X_gpu = torch.from_numpy(X).cuda()
    predicted = TorchLogisticClassifier().fit(X_gpu, y).predict_proba(X_gpu)
    for result in (predicted.log(), deepcopy(predicted), pickle.loads(pickle.dumps(predicted))):
        assert type(result) is torch.Tensor


@pytest.fixture
def deterministic_algorithms(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize(
    "params", [{}, {"l1_ratio": 0.5}, {"solver": "adam", "max_iter": 2, "random_state": 0}]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_deterministic_algorithms(family, params):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes, 30_000)
    gpu_model, _ = assert_gpu_matches_cpu(partial(estimator, tol=1e-6, **params), X, y, atol=1e-3)
    assert_array_equal(gpu_model.coef_, gpu_model.fit(X, y).coef_)


@pytest.mark.usefixtures("deterministic_algorithms")
def test_separation_under_deterministic_algorithms():
    X, y = simulate(3)
    with pytest.warns(SeparationWarning, match="x12"):
        TorchLogisticClassifier(C=np.inf, device="cuda").fit(np.c_[X, y == 1], y)


def test_concurrent_fits_in_two_threads(mock_gpu):
    problems, barrier = [simulate(2, 5000), simulate(4, 5000)], threading.Barrier(2)

    def fit(problem):
        with nullcontext() if mock_gpu is None else MockGPU():  # modes are thread-local
            barrier.wait()
            return TorchLogisticClassifier(device="cuda", tol=1e-7).fit(*problem).coef_

    with ThreadPoolExecutor(2) as pool:
        for coef, problem in zip(pool.map(fit, problems), problems, strict=True):
            expected = TorchLogisticClassifier(device="cpu", tol=1e-7).fit(*problem)
            assert_allclose(coef, expected.coef_, atol=1e-6)
