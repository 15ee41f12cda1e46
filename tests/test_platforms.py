"""The branches that only macOS and Windows take, by emulation."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_allclose
from platform_emulation import PLATFORMS, emulate_platform
from reference_data import fit_sklearn_reference, simulate

from skl_torch_logreg import LogisticRegression, fit_many
from skl_torch_logreg.kernels import cache
from skl_torch_logreg.operators import threads


@pytest.fixture(params=PLATFORMS)
def platform(request, monkeypatch):
    emulate_platform(request.param, monkeypatch)


@pytest.mark.usefixtures("platform", "two_threads")
@pytest.mark.parametrize(
    ("shape", "dtype", "density"),
    [((30_000, 30), "f8", None), ((20_000, 40, 6), "f4", None), ((30_000, 200), "f8", 0.05)],
)
def test_large_fit_reaches_the_optimum(shape, dtype, density, spy):
    X, y = simulate(*shape, density=density)
    team_calls = spy(threads, "_run_on_openmp_team")
    model, expected = LogisticRegression().fit(X.astype(dtype), y), fit_sklearn_reference(X, y)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=5e-3)
    assert model.optimality_gap_ <= (1e-6 if dtype == "f8" else 1e-5)
    assert not team_calls


@pytest.mark.usefixtures("platform", "two_threads")
def test_batch_runs_on_a_thread_pool(spy):
    X, y = simulate(200, 5)
    counts = np.random.default_rng(0).poisson(size=(16, 200))
    pools = spy(threads, "ThreadPoolExecutor")
    for model, weights in zip(fit_many(LogisticRegression(), X, y, counts), counts, strict=True):
        assert_allclose(model.coef_, fit_sklearn_reference(X, y, weights).coef_, atol=2e-3)
    assert [thread_count for thread_count, _ in pools] == [2]


@pytest.mark.usefixtures("platform", "two_threads")
def test_thread_count_is_not_limited():
    with threads.limit_threads(is_serial=True):
        assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("platform")
def test_model_that_exceeds_the_free_memory_is_refused(monkeypatch):
    X, y = simulate(20, 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**8))
    with pytest.raises(ValueError, match=r"only 0\.1 GB is available"):
        fit_many(LogisticRegression(), X, y, np.ones((50_000, 20)))


def test_spawned_process_returns_a_fitted_model():
    """Spawning is the default start method on both platforms."""
    X, y = simulate(200, 5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        model = pool.submit(LogisticRegression().fit, X, y).result()
    assert_allclose(model.coef_, fit_sklearn_reference(X, y).coef_, atol=1e-6)


def test_cache_survives_a_file_that_cannot_be_deleted(tmp_path, monkeypatch):
    """Windows refuses to delete a file that another process has open."""

    def raise_permission_error(path, missing_ok=False):
        raise PermissionError(13, "The file is in use", str(path))

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "Données privées" / "Local Cache"))
    assert cache.add_lost_time("example", 1.0) == 1.0
    monkeypatch.setattr(Path, "unlink", raise_permission_error)
    cache.reset_lost_time("example")
    cache.write_entry("example", b"\r\n\x1a\n")  # text mode would change these bytes
    assert cache.read_entry("example") == b"\r\n\x1a\n"
