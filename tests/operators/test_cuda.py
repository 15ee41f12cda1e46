"""GPU fits match CPU fits.

`scripts/test -m cuda` runs these on a real GPU. Most also run on the mock GPU, on any machine.
"""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from mock_gpu import install_mock_gpu
from numpy.testing import assert_allclose, assert_array_equal
from pairwise import parametrize_pairs
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV

from skl_torch_logreg import (
    SeparationWarning,
    TorchLogisticClassifier,
    TorchLogisticClassifierCV,
    TorchOrdinalClassifier,
    fit_many,
)
from skl_torch_logreg.operators import shard
from skl_torch_logreg.problem.devices import resolve_device
from skl_torch_logreg.solvers.driver import Solver
from skl_torch_logreg.solvers.objective import Objective

REAL_GPU = pytest.param("real", marks=pytest.mark.cuda)
only_mock_gpu = pytest.mark.parametrize("mock_gpu", ["mock"], indirect=True)

FAMILIES = {
    "binary": (TorchLogisticClassifier, 2),
    "multinomial": (TorchLogisticClassifier, 4),
    "ordinal": (TorchOrdinalClassifier, 4),
}
PENALTIES = {
    "l2": {},
    "none": {"C": np.inf},
    "l1": {"C": 0.05, "l1_ratio": 1.0},
    "elastic_net": {"C": 0.05, "l1_ratio": 0.5},
    "bounds": {"bounds": (-0.1, 0.3)},
    "penalty_factor": {"C": 0.01, "penalty_factor": np.linspace(0, 2, 12)},
    "groups": {"C": 0.05, "l1_ratio": 1.0, "feature_groups": np.arange(12) // 3},
}
LAYOUTS = {
    "row_major": np.ascontiguousarray,
    "column_major": np.asfortranarray,
    "float32": partial(np.asarray, dtype=np.float32),
    "sparse": csr_array,
    "sparse_float32": partial(csr_array, dtype=np.float32),
    "host_tensor": torch.from_numpy,
}
SHAPES = {  # a layout, and the arguments of `simulate`
    "tall": ("float32", (2, 60_000, 40)),
    "many_classes": ("float32", (20, 8000, 150)),
    "uncorrelated": ("row_major", (2, 3000, 300)),
    "wide": ("row_major", (2, 100, 3000)),
    "sparse": ("sparse", (2, 2000, 4000, 0.01)),
    "sparse_classes": ("sparse_float32", (5, 2000, 4000, 0.01)),
}
PREDICT_SCRIPT = """
import pickle, sys, torch
assert not torch.cuda.is_available()
models, X = pickle.load(sys.stdin.buffer)
assert all(model.module_.weight.is_cpu for model in models)
pickle.dump([model.predict_proba(X) for model in models], sys.stdout.buffer)
"""


def simulate(n_classes, n_rows=600, n_features=12, density=0.6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features)) * (rng.random((n_rows, n_features)) < density)
    signal = X @ rng.normal(size=n_features)
    latent = signal / signal.std() + rng.logistic(size=n_rows)
    return X, latent.argsort().argsort() * n_classes // n_rows


def assert_gpu_matches_cpu(make_estimator, X, y, atol=1e-4, **fit_params):
    gpu_model = make_estimator(device="cuda").fit(X, y, **fit_params)
    cpu_model = make_estimator(device="cpu").fit(X, y, **fit_params)
    assert gpu_model.device_ == "cuda:0"
    assert gpu_model.module_.weight.is_cuda
    assert isinstance(gpu_model.coef_, np.ndarray)
    assert gpu_model.coef_.dtype == cpu_model.coef_.dtype
    assert_allclose(gpu_model.predict_proba(X), cpu_model.predict_proba(X), atol=atol)
    return gpu_model, cpu_model


def measure_peak_gpu_bytes(function):
    """Peak GPU bytes that `function` allocates, after a warm-up call for library workspaces."""
    function()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.fixture(autouse=True, params=[REAL_GPU, "mock"])
def mock_gpu(request):
    with install_mock_gpu() if request.param == "mock" else nullcontext() as mock:
        yield mock


@pytest.fixture
def small_blocks(set_options):
    """Limits blocks to 2**18 entries, so that a small matrix spans many blocks."""
    set_options(gpu_block_entries=2**18)


@parametrize_pairs(penalty=PENALTIES, layout=LAYOUTS, family=FAMILIES)
def test_every_family_penalty_and_layout(family, penalty, layout):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    sample_weight = np.random.default_rng(1).uniform(0.5, 2, len(y))
    make_estimator = partial(estimator, tol=1e-7, **PENALTIES[penalty])
    assert_gpu_matches_cpu(make_estimator, LAYOUTS[layout](X), y, sample_weight=sample_weight)


@parametrize_pairs(family=FAMILIES, solver=["auto", "adam"], layout=["float32", "sparse"])
def test_group_lasso_around_a_prior(family, solver, layout):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    X[:, 5:] *= layout != "sparse"
    prior = np.random.default_rng(1).normal(size=(4 if family == "multinomial" else 1, 12))
    params = {"alpha": 20, "l1_ratio": 0.8, "feature_groups": np.arange(12) % 4}
    params["max_iter"] = 3 if solver == "adam" else 20
    make_estimator = partial(estimator, prior_coef=prior, solver=solver, random_state=0, **params)
    assert_gpu_matches_cpu(make_estimator, LAYOUTS[layout](X), y, atol=3e-3)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_select_other_methods(shape, l1_ratio):
    layout, simulate_args = SHAPES[shape]
    X, y = simulate(*simulate_args)
    make_estimator = partial(TorchLogisticClassifier, C=0.3, l1_ratio=l1_ratio, tol=1e-6)
    assert_gpu_matches_cpu(make_estimator, LAYOUTS[layout](X), y, atol=1e-3)


@pytest.mark.parametrize("penalty", ["l2", "none", "l1"])
@pytest.mark.parametrize(
    ("layout", "simulate_args"),
    [
        ("row_major", (2,)),
        ("float32", (4,)),
        ("row_major", (2, 900, 150)),
        ("row_major", (3, 40, 200)),
        ("sparse", (2, 900, 400, 0.2)),
    ],
)
def test_fit_many(layout, simulate_args, penalty):
    X, y = simulate(*simulate_args)
    if penalty == "none" and X.shape[1] > 12:
        pytest.skip("the classes are separable")
    sample_weight = np.random.default_rng(1).uniform(0.5, 2, (4, len(y)))
    estimators = (
        TorchLogisticClassifier(device=device, tol=1e-5, **PENALTIES[penalty])
        for device in ("cuda", "cpu")
    )
    gpu_model, cpu_model = (
        fit_many(estimator, LAYOUTS[layout](X), y, sample_weight)[-1] for estimator in estimators
    )
    assert gpu_model.device_ == "cuda:0"
    assert_allclose(gpu_model.predict_proba(X), cpu_model.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize("layout", ["row_major", "sparse"])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("family", FAMILIES)
def test_minibatch_solvers(family, solver, layout):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    make_estimator = partial(
        estimator, solver=solver, max_iter=3, validation_fraction=0.2, random_state=0
    )
    assert_gpu_matches_cpu(make_estimator, LAYOUTS[layout](X), y, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_partial_fit_on_chunks(family):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    gpu_model, cpu_model = (estimator(device=device, random_state=0) for device in ("cuda", "cpu"))
    for rows in np.array_split(np.arange(len(y)), 3):
        for model in (gpu_model, cpu_model):
            model.partial_fit(X[rows], y[rows], classes=range(n_classes))
    assert gpu_model.device_ == "cuda:0"
    assert_allclose(gpu_model.predict_proba(X), cpu_model.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize("layout", ["row_major", "sparse"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_cross_validated_path(n_classes, layout):
    X, y = simulate(n_classes)
    make_estimator = partial(
        TorchLogisticClassifierCV, Cs=[0.01, 1.0], l1_ratios=[0.0, 0.5], cv=3, tol=1e-7
    )
    gpu_model, cpu_model = assert_gpu_matches_cpu(make_estimator, LAYOUTS[layout](X), y)
    assert_allclose(gpu_model.scores_, cpu_model.scores_, atol=1e-5)


@pytest.mark.parametrize(
    "params",
    [{"firth": True, "C": np.inf}, {"solver": "liblinear"}, {"fit_intercept": False}],
    ids=["firth", "liblinear", "no_intercept"],
)
def test_other_binary_models(params):
    assert_gpu_matches_cpu(partial(TorchLogisticClassifier, tol=1e-7, **params), *simulate(2))


def test_offset_column_empty_columns_and_zero_weight_class():
    X, y = simulate(4)
    X = csr_array(np.hstack([X[:, :1] + 5000, X[:, 1:], np.zeros((len(X), 500))]))
    assert_gpu_matches_cpu(partial(TorchLogisticClassifier, tol=1e-7, class_weight={1: 0}), X, y)


def test_separation_and_nan_messages_name_the_column():
    X, y = simulate(2)
    X[:, 3] = y
    with pytest.warns(SeparationWarning, match="x3"):
        TorchLogisticClassifier(C=np.inf, device="cuda").fit(X, y)
    X[5, 7] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*column 7"):
        TorchLogisticClassifier().fit(torch.from_numpy(X).cuda(), y)


@pytest.mark.parametrize("family", FAMILIES)
def test_predictions_for_a_cuda_tensor_stay_on_the_gpu(family):
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    X_gpu = torch.from_numpy(X).cuda()
    model = estimator(tol=1e-7).fit(X_gpu, torch.from_numpy(y).cuda())
    expected = estimator(tol=1e-7, device="cpu").fit(X, y)
    assert model.device_ == "cuda:0"
    assert_array_equal(X_gpu.cpu(), X)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        actual = getattr(model, method)(X_gpu)
        assert actual.device == X_gpu.device
        assert_allclose(actual.cpu(), getattr(expected, method)(X), atol=1e-5)
        assert isinstance(getattr(model, method)(X), np.ndarray)


@pytest.mark.usefixtures("small_blocks")
def test_a_cuda_tensor_is_not_copied():
    X, y = simulate(2, 100_000, 100)
    X = torch.from_numpy(X).float().cuda()
    assert measure_peak_gpu_bytes(lambda: TorchLogisticClassifier().fit(X, y)) < X.nbytes / 2


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("n_classes", [2, 4])
def test_data_above_the_gpu_memory_fraction_is_streamed(n_classes, set_options):
    set_options(gpu_memory_fraction=0.0)
    X, y = simulate(n_classes, 100_000, 100)
    gpu_model, _ = assert_gpu_matches_cpu(partial(TorchLogisticClassifier, tol=1e-6), X, y)
    assert measure_peak_gpu_bytes(lambda: gpu_model.fit(X, y)) < X.nbytes / 2


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
@pytest.mark.parametrize("family", FAMILIES)
def test_dask_chunks_are_processed_on_the_gpu(family, l1_ratio, monkeypatch):
    da = pytest.importorskip("dask.array")
    estimator, n_classes = FAMILIES[family]
    X, y = simulate(n_classes)
    make_estimator = partial(estimator, C=0.1, l1_ratio=l1_ratio, tol=1e-7)
    expected, compute_logits, devices = (
        make_estimator(device="cpu").fit(X, y),
        shard.Block.compute_logits,
        set(),
    )

    def record_logits_device(*args):
        devices.add((logits := compute_logits(*args)).device.type)
        return logits

    monkeypatch.setattr(shard.Block, "compute_logits", record_logits_device)
    model = make_estimator(device="cuda").fit(da.from_array(X, chunks=(250, -1)), y)
    assert devices == {"cuda"}
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)


def test_auto_selects_the_cpu_for_a_small_fit():
    assert TorchLogisticClassifier().fit(*simulate(2)).device_ == "cpu"


@only_mock_gpu
def test_auto_compares_step_cost_with_kernel_launch_overhead():
    X_meta = torch.empty(1_000_000, 2048, device="meta")
    assert resolve_device("auto", X_meta, 1000).type == "cuda"
    assert resolve_device("auto", X_meta, 1000, minibatch_count=2000).type == "cuda"
    assert resolve_device("auto", X_meta, 10, minibatch_count=60_000).type == "cpu"
    X_too_large = torch.empty(20_000_000, 2048, device="meta")
    assert resolve_device("auto", X_too_large, 1000).type == "cpu"
    X_sparse = csr_array(np.ones((2000, 1000)))
    assert resolve_device("auto", X_sparse, 5000).type == "cuda"
    assert resolve_device("auto", X_sparse, 5000, minibatch_count=32).type == "cpu"


@only_mock_gpu
@pytest.mark.parametrize(("l1_ratio", "max_syncs"), [(0.0, 7), (1.0, 13)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("small_blocks")
def test_host_syncs_per_iteration_are_bounded(shape, l1_ratio, max_syncs, mock_gpu, monkeypatch):
    """Excludes one synchronization per Hessian-vector product."""
    layout, simulate_args = SHAPES[shape]
    X, y = simulate(*simulate_args)
    sync_counts, multiply, iterate = [], Objective.multiply_hessian, Solver.iterate

    def multiply_uncounted(*args):
        mock_gpu.n_syncs -= 1
        return multiply(*args)

    def count_iteration_syncs(solver):
        _ = solver.state  # initialization may run a nested fit
        mock_gpu.n_syncs = 0
        iterate(solver)
        sync_counts.append(mock_gpu.n_syncs)

    monkeypatch.setattr(Objective, "multiply_hessian", multiply_uncounted)
    monkeypatch.setattr(Solver, "iterate", count_iteration_syncs)
    TorchLogisticClassifier(l1_ratio=l1_ratio, device="cuda").fit(LAYOUTS[layout](X), y)
    assert 1 <= np.median(sync_counts) <= max_syncs


def test_a_missing_device_error_lists_available_devices():
    missing_device = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(ValueError, match=f"{missing_device}.*cpu, cuda:0"):
        TorchLogisticClassifier(device=missing_device).fit(*simulate(2))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_grid_search_over_device(n_jobs, mock_gpu):
    if n_jobs > 1 and mock_gpu is not None:
        pytest.skip("other processes have no mock GPU")
    model, grid = TorchLogisticClassifier(tol=1e-7), {"device": ["cpu", "cuda"]}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", n_jobs=n_jobs, error_score="raise")
    cpu_score, gpu_score = search.fit(*simulate(4)).cv_results_["mean_test_score"]
    assert gpu_score == pytest.approx(cpu_score, rel=1e-6)


def test_pickle_loads_without_a_gpu():
    X, y = simulate(4)
    estimators = TorchLogisticClassifier, TorchLogisticClassifierCV, TorchOrdinalClassifier
    models = [estimator(device="cuda").fit(X, y) for estimator in estimators]
    output = subprocess.check_output(
        [sys.executable, "-c", PREDICT_SCRIPT],
        input=pickle.dumps((models, X)),
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert_allclose(pickle.loads(output), [model.predict_proba(X) for model in models], atol=1e-12)
