import gc
import logging
import warnings
from contextlib import ExitStack
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
import torch
from platform_emulation import PLATFORMS, emulate_platform
from reference_data import simulate

from skl_torch_logreg import LogisticRegression
from skl_torch_logreg.objective.result import SolverResult
from skl_torch_logreg.options import Executor, KernelMode, override_options

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def get_shared_path():
    """Returns the path of a data set in `SHARED_DATA`, or skips the test if it is missing."""

    def get_path(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"{name} is not available")
        return SHARED_DATA / name

    return get_path


@pytest.fixture
def import_or_skip():
    """Imports a third-party package, or skips the test with the import error as the reason."""

    def import_package(name):
        try:
            with warnings.catch_warnings(action="ignore"):
                return import_module(name)
        except ImportError as error:
            pytest.skip(f"{name} does not import with the installed libraries: {error}")

    return import_package


@pytest.fixture(autouse=True, scope="session")
def compiled_kernels():
    """Small fits use a kernel whether or not it is cached, so no test depends on the cache."""
    with override_options(kernel_mode=KernelMode.COMPILE):
        yield


@pytest.fixture(autouse=True, scope="session")
def compile_path_kernels(request, compiled_kernels):
    """Divides the six slowest compilations among the xdist workers, which share the disk cache."""
    worker = getattr(request.config, "workerinput", None)
    if worker is None:
        return
    datasets = simulate(50, 4), simulate(2000, 200, density=0.01)
    penalties = {}, {"l1_ratio": 1}, {"l1_ratio": 1, "feature_groups": {0: "a", 1: "a"}}
    cases = list(product(penalties, datasets))
    worker_index = int(worker["workerid"].removeprefix("gw"))
    for params, (X, y) in cases[worker_index :: worker["workercount"]]:
        LogisticRegression(**params).fit(X, y)


@pytest.fixture
def two_threads(monkeypatch):
    """Runs torch, the kernels and subprocesses on two threads. `scripts/test` defaults to one."""
    original_thread_count = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def set_options():
    """Overrides fields of the package's `Options` until the end of the test."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(override_options(**changes))


@pytest.fixture
def torch_solver(set_options):
    """Dispatches every fit to `Executor.TORCH`."""
    set_options(executor=Executor.TORCH)


@pytest.fixture
def torch_batch(set_options):
    """Dispatches every set of problems to `Executor.TORCH_BATCH`."""
    set_options(executor=Executor.TORCH_BATCH)


@pytest.fixture
def no_kernels(set_options):
    """As in a process without numba, or with an empty cache."""
    set_options(kernel_mode=KernelMode.OFF)


@pytest.fixture(params=["kernel", "torch"])
def executor(request):
    """Runs a test as it is dispatched, which for a small problem is a kernel, and then on torch."""
    if request.param == "torch":
        request.getfixturevalue("no_kernels")
    return request.param


@pytest.fixture
def get_results(caplog):
    """Returns the `SolverResult` of each fit so far, from the debug log."""
    caplog.set_level(logging.DEBUG, "skl_torch_logreg")

    def collect_results():
        arguments = (argument for record in caplog.records for argument in record.args)
        return [argument for argument in arguments if isinstance(argument, SolverResult)]

    return collect_results


@pytest.fixture
def spy(monkeypatch):
    """Replaces a function by one that also records its first argument and its result."""

    def install_spy(owner, name):
        calls, original = [], getattr(owner, name)

        def record_call(first_argument, *args, **kwargs):
            calls.append((first_argument, result := original(first_argument, *args, **kwargs)))
            return result

        monkeypatch.setattr(owner, name, record_call)
        return calls

    return install_spy


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=PLATFORMS, help="emulate a platform in every test")


def pytest_configure(config):
    if platform := config.getoption("emulate"):
        emulate_platform(platform, pytest.MonkeyPatch())


def pytest_collection_finish():
    """The collector would otherwise traverse the imported libraries' objects again and again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
