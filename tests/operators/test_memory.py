"""Peak memory of a fit, and rejection of oversized problems. Each fit runs in a subprocess."""

import os
import subprocess
import sys
import textwrap

import pytest

from skl_torch_logreg.options import KERNEL_MODE_VARIABLE
from skl_torch_logreg.problem import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory accounting")

SCRIPT_HEADER = """
import resource
from pathlib import Path
import numpy as np, psutil, scipy.sparse as sp
from skl_torch_logreg import TorchLogisticClassifier as Classifier

rng = np.random.default_rng(0)

def simulate(X, n_classes):
    coef = rng.normal(size=(X.shape[1], n_classes)).astype(X.dtype) / X.shape[1] ** 0.5
    for start in range(0, len(X), 10_000):
        rng.standard_normal(out=X[start : start + 10_000], dtype=X.dtype)
    return (X @ coef + rng.gumbel(size=(len(X), n_classes))).argmax(1)

def limit_memory(extra_bytes):
    '''Limit the process's private memory. Pages of a read-only file do not count.'''
    limit = psutil.Process().memory_info().data + int(extra_bytes)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
"""


def run_script(code, directory):
    script = SCRIPT_HEADER + textwrap.dedent(code)
    # Otherwise a kernel that another worker has just compiled could load under the memory limit.
    environment = os.environ | {KERNEL_MODE_VARIABLE: "compile"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, cwd=directory, env=environment)


@pytest.fixture
def no_heap_fragmentation(monkeypatch):
    """glibc's adaptive threshold keeps a varying amount of freed memory, which the limit counts."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")


@pytest.mark.usefixtures("two_threads")
def test_large_dense_fit_adds_under_half_of_X(tmp_path):
    code = """
    def get_peak_bytes():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    for dtype, n_classes, order in [("f8", 2, "C"), ("f4", 6, "C"), ("f8", 3, "F")]:
        X = np.empty((3_200_000 // np.dtype(dtype).itemsize, 100), dtype)
        y = simulate(X, n_classes)
        X = np.asarray(X, order=order)
        X[:, 0] += 1e4 * (order == "F")
        Classifier().fit(X[:40_000, 1:], y[:40_000])  # load the libraries
        Path("/proc/self/clear_refs").write_text("5")
        before = get_peak_bytes()
        Classifier().fit(X, y)
        print((get_peak_bytes() - before) / X.nbytes)
    """
    fractions = [float(fraction) for fraction in run_script(code, tmp_path).split()]
    assert len(fractions) == 3
    assert max(fractions) < 0.5


@pytest.mark.usefixtures("no_heap_fragmentation")
def test_memmap_fits_under_a_memory_limit_below_its_size(tmp_path):
    code = """
    X = np.lib.format.open_memmap("X.npy", "w+", np.float64, (250_000, 200))
    y = simulate(X, 2)
    X = np.array(X)
    expected = [Classifier(l1_ratio=r).fit(X, y).coef_ for r in (0, 1)]
    del X
    X = np.load("X.npy", mmap_mode="r")
    limit_memory(X.nbytes / 4)
    print(max(abs(Classifier(l1_ratio=r).fit(X, y).coef_ - expected[r]).max() for r in (0, 1)))
    Path("X.npy").unlink()
    """
    assert float(run_script(code, tmp_path)) < 1e-9


@pytest.mark.usefixtures("no_heap_fragmentation")
def test_row_shards_are_not_concatenated(tmp_path):
    code = """
    import torch

    X = np.empty((300_000, 200), np.float32)
    y = simulate(X, 2)
    X[:, 0] += 1e3
    half_precision_X = torch.from_numpy(X[:, 1:]).bfloat16()
    cases = [
        (X, np.split(X, [0, 7, 100_000]), 0),
        (X, np.split(X, 400), 1),
        (half_precision_X, half_precision_X.split(5000), 0),
    ]
    expected = [Classifier(l1_ratio=ratio).fit(X, y).coef_ for X, _, ratio in cases]
    limit_memory(0.9 * half_precision_X.nbytes)  # no concatenated X fits
    for (_, shards, l1_ratio), coef in zip(cases, expected):
        model = Classifier(l1_ratio=l1_ratio).fit(shards, y)
        print(abs(model.coef_ - coef).max(), len(model.predict(shards)) - len(y))
    """
    errors = [abs(float(error)) for error in run_script(code, tmp_path).split()]
    assert len(errors) == 6
    assert max(errors) < 1e-3


def test_oversized_problems_are_rejected_before_allocation(tmp_path):
    code = """
    sparse = sp.random_array((30_000, 200_000), density=1e-4, format="csr", random_state=rng)
    wide = sp.csr_array((np.ones(4), np.arange(4), np.arange(5)), (4, 2**30))
    Classifier().fit(np.eye(4), [0, 1, 0, 1])  # load the libraries
    limit_memory(7e8)
    for X, y in (
        (sparse, np.arange(30_000) % 500),
        (sparse, np.arange(30_000)),
        (rng.normal(size=(100_000, 5)), np.arange(100_000) % 3000),
        (wide, [0, 1, 0, 1]),
    ):
        try:
            Classifier().fit(X, y)
        except ValueError as error:
            print(error)
    """
    model_error, id_error, classes_error, columns_error = run_script(code, tmp_path).splitlines()
    assert "500 classes and 200,000 features" in model_error
    assert "ID column" in id_error
    assert "3,000 classes and 5 features needs" in classes_error
    assert "1,073,741,824 features needs" in columns_error


@pytest.mark.parametrize(
    ("cgroup_line", "directory", "field_names"),
    [
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/1",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
    ids=["container", "batch job", "version 1"],
)
def test_available_bytes_under_a_cgroup_limit(cgroup_line, directory, field_names, tmp_path):
    cgroup_directory = tmp_path / directory
    (cgroup_directory / "step").mkdir(parents=True)
    (cgroup_directory / "step" / "memory.max").write_text("max\n")
    (cgroup_directory / field_names[0]).write_text("2000000000\n")
    (cgroup_directory / field_names[1]).write_text("1900000000\n")
    (cgroup_directory / "memory.stat").write_text(f"anon 1\n{field_names[2]} 50000000\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{cgroup_line}\n")
    assert list(memory.iterate_cgroup_free_bytes(tmp_path / "own", tmp_path)) == [150_000_000]
