"""Emulates what the package can observe of macOS and Windows, but not their libraries."""

from functools import cache
from inspect import unwrap
from types import SimpleNamespace

import numpy as np
import psutil

from skl_torch_logreg.operators import data, tensors, threads
from skl_torch_logreg.solvers import driver

PLATFORMS = "darwin", "win32"


def emulate_platform(platform, monkeypatch):
    """`platform` is a value of `sys.platform`. "darwin" stands for Apple silicon."""
    # Neither has GNU OpenMP, Linux's resource limits or an extended floating-point type.
    monkeypatch.setattr(threads, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(threads, "_load_openmp", cache(unwrap(threads._load_openmp)))
    monkeypatch.setattr(psutil, "LINUX", False)
    monkeypatch.delattr(psutil.Process, "rlimit", raising=False)
    monkeypatch.setattr(np, "longdouble", np.float64)
    for module in (data, driver):
        monkeypatch.setattr(module, "EXTENDED_EPSILON_RATIO", 1.0)
    if platform == "darwin":
        monkeypatch.setattr(tensors, "_HAS_ONEDNN", False)
