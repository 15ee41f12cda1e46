"""When kernels are compiled, and that the state of their cache costs only speed."""

import compileall
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from numpy.testing import assert_allclose
from reference_data import simulate

import skl_torch_logreg
from skl_torch_logreg import LogisticRegression, TorchLogisticClassifierCV, fit_many
from skl_torch_logreg import __main__ as command_line
from skl_torch_logreg.kernels import cache, compilation
from skl_torch_logreg.kernels.bundles import Bundle
from skl_torch_logreg.kernels.paths import PATH_BUNDLES
from skl_torch_logreg.options import KernelMode, override_options

PACKAGE = Path(skl_torch_logreg.__file__).parent
FIT_SCRIPT = """
import sys, numpy as np, scipy.sparse as sp, skl_torch_logreg as lib
X, y = np.array([[0.0], [1], [2], [3]] * 3), [0, 1, 0, 1] * 3
assert lib.LogisticRegression(l1_ratio=0.5).fit(X, y).optimality_gap_ <= 1e-6
assert lib.LogisticRegressionCV(cv=2).fit(X, y).optimality_gaps_.max() <= 1e-6
print([m for m in ('numba', 'torch._dynamo', 'dask', 'matplotlib') if sys.modules.get(m)])
"""
STREAM_SCRIPT = "lib.LogisticRegression().partial_fit(sp.csr_array(X), y, [0, 1]).predict(X)"


def add_one(value):
    return value + 1


@pytest.fixture
def create_bundle(tmp_path, monkeypatch):
    """Each call stands for a new process, with the default mode and a shared empty cache."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Bundle, "ALL", [])

    def create():
        bundle = Bundle("example", 10)
        bundle.add_kernel("i8,")(add_one)
        return bundle

    with override_options(kernel_mode=KernelMode.AUTO):
        yield create


def test_compiles_once_the_lost_time_of_all_processes_reaches_the_cost(create_bundle, capsys):
    assert [create_bundle().request_or_record(4) for _ in range(3)] == [False, False, True]
    assert (bundle := create_bundle()).request(0)
    assert bundle.kernels[0].dispatcher(1) == 2
    assert capsys.readouterr().err == "skl_torch_logreg: compiling example, for about 10 s.\n"


def test_one_call_can_pay_for_a_compilation(create_bundle):
    assert not create_bundle().request(9.9)
    assert create_bundle().request(10)


def test_continues_without_the_kernel_while_another_process_compiles(create_bundle):
    bundle = create_bundle()
    with FileLock(cache.get_cache_directory() / "automatic.lock"):
        assert not bundle.request(100)
        assert bundle.kernels[0](1) == 2
    assert bundle.request(100)


@pytest.mark.parametrize(
    ("mode", "is_loaded"), [(KernelMode.CACHED, True), (KernelMode.OFF, False)]
)
def test_modes_that_forbid_compilation(create_bundle, mode, is_loaded):
    with override_options(kernel_mode=mode):
        assert not create_bundle().request(math.inf)
    create_bundle().request(math.inf)
    with override_options(kernel_mode=mode):
        assert create_bundle().request(0) == is_loaded


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data[:-4096] + bytes(4096)]
)
def test_damaged_entry_is_ignored_and_then_replaced(create_bundle, damage):
    create_bundle().request(math.inf)
    path = cache.get_cache_directory() / "example"
    path.write_bytes(damage(path.read_bytes()))
    assert not create_bundle().request(0)
    assert create_bundle().request(10)
    assert create_bundle().request(0)


def test_unwritable_cache_counts_the_time_of_one_process(create_bundle, tmp_path):
    (tmp_path / "cache").touch()
    bundle = create_bundle()
    assert [bundle.request_or_record(4) for _ in range(3)] == [False, False, True]
    assert not create_bundle().request(4)


def test_a_failing_compiler_is_tried_once(create_bundle, monkeypatch, capsys):
    monkeypatch.delattr(compilation.compiler.Compiler, "define_pipelines")
    bundle = create_bundle()
    assert not bundle.request(10) and not bundle.request(10)
    assert capsys.readouterr().err.count("compiling") == 1


def test_compile_command(create_bundle, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["", "compile"])
    create_bundle()
    command_line.main()
    assert "100%" in capsys.readouterr().err
    assert create_bundle().request(0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        command_line.main()


def test_a_long_call_switches_to_the_kernel(monkeypatch, get_results):
    bundle, savings = PATH_BUNDLES["dense", "lasso"], []

    def request(saved_seconds):
        savings.append(saved_seconds)
        return any(savings) and Bundle.request(bundle, saved_seconds)

    monkeypatch.setattr(bundle, "request", request)
    X, y = simulate(50, 3)
    models = fit_many(LogisticRegression(l1_ratio=1), X, np.stack([y] * 9))
    executors = [result.methods[0].executor for result in get_results()]
    assert executors == ["torch"] * 2 + ["kernel"] * 9
    assert all(model.optimality_gap_ <= 1e-6 for model in models)


def run_script(script, directory, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")} | variables
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment, cwd=directory, text=True).strip()


def test_first_fits_with_an_empty_cache_import_nothing_heavy(tmp_path):
    assert run_script(FIT_SCRIPT, tmp_path) == "[]"


def test_cache_of_another_processor_is_not_read(tmp_path):
    LogisticRegression(l1_ratio=0.5).fit(*simulate(20, 2))
    root = str(cache.get_cache_directory().parents[1])
    assert run_script(FIT_SCRIPT, tmp_path, NUMBA_CACHE_DIR=root, NUMBA_CPU_NAME="haswell") == "[]"


@pytest.mark.skipif(sys.platform == "win32", reason="needs the pwd module")
def test_zip_of_bytecode_without_numba_or_a_home_directory(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "source" / PACKAGE.name)
    compileall.compile_dir(copy, quiet=1, legacy=True)
    for path in [*copy.rglob("*.py"), *copy.rglob("__pycache__/*")]:
        path.unlink()
    archive = shutil.make_archive(tmp_path / "package", "zip", copy.parent)
    prelude = f"""
import os, pwd, sys
sys.path.insert(0, {archive!r})
sys.modules["numba"] = None
import skl_torch_logreg.kernels.cache as cache
assert ".zip" in cache.__file__
cache.get_cache_directory()
del os.environ["NUMBA_CACHE_DIR"]
os.environ.pop("HOME", None), os.environ.pop("XDG_CACHE_HOME", None)
pwd.getpwuid = {{}}.__getitem__
"""
    assert run_script(prelude + FIT_SCRIPT + STREAM_SCRIPT, tmp_path) == "[]"


def test_disabled_jit(tmp_path):
    assert run_script(FIT_SCRIPT + STREAM_SCRIPT, tmp_path, NUMBA_DISABLE_JIT="1") == "[]"


@pytest.mark.parametrize("params", [{}, {"l1_ratio": 0.5, "solver": "sgd"}])
@pytest.mark.parametrize("class_count", [2, 3])
def test_interpreted_sparse_stream_gives_the_same_model(class_count, params):
    X, y = simulate(120, 30, class_count, density=0.1)
    models = []
    for mode in (KernelMode.COMPILE, KernelMode.OFF):
        with override_options(kernel_mode=mode):
            models.append(model := LogisticRegression(random_state=0, **params))
            for rows in (slice(60), slice(60, None)):
                model.partial_fit(X[rows], y[rows], range(class_count))
    assert_allclose(models[0].coef_, models[1].coef_, 1e-9, 1e-12)


def test_parallel_workers_need_no_torch_after_a_fit(tmp_path):
    script = "import pickle, warnings; print(b'TracerWarning' in pickle.dumps(warnings.filters))"
    assert run_script(FIT_SCRIPT + script, tmp_path).endswith("False")


def test_prediction_does_not_use_torch_while_it_is_being_imported(monkeypatch):
    X, y = simulate(20, 2)
    model = LogisticRegression().fit(X, y)
    expected, incomplete_torch = model.predict_proba(X), ModuleType("torch")
    incomplete_torch.__spec__ = SimpleNamespace(_initializing=True)
    monkeypatch.setitem(sys.modules, "torch", incomplete_torch)
    assert_allclose(model.predict_proba(X), expected)


@pytest.fixture
def interrupt_handler():
    """A process that a shell has started in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_interrupt_ends_a_kernel_and_keeps_the_previous_model(interrupt_handler):
    X, y = simulate(2000, 100, 10, decay=1.0)
    search = TorchLogisticClassifierCV(alphas=[1.0], l1_ratios=[1], cv=2).fit(X[:100, :3], y[:100])
    expected, thread_count = search.coef_.copy(), threading.active_count()

    def interrupt_the_kernel():
        while threading.active_count() <= thread_count + 1:  # until the kernel's thread starts
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_the_kernel, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        search.set_params(alphas=np.geomspace(10, 1e-3, 300)).fit(X, y)
    assert_allclose(search.coef_, expected, 0)
