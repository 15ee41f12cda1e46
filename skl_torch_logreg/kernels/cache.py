"""The compiled kernels on disk. A cache that is damaged, full or read-only raises no error."""

import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata, resources
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

_PACKAGE = __name__.partition(".")[0]
_IMPORTED_MODULES = "formulas", "result", "tuning"  # of `objective`
_DIGEST_SIZE = hashlib.sha256().digest_size
_BYTES_PER_SECOND = 10_000


@cache
def _compute_environment_key() -> str:
    """A digest of all that the machine code depends on, computed without importing numba."""
    package = resources.files(_PACKAGE)
    modules = (package / "objective").iterdir()
    files = [file for file in modules if file.name.startswith(_IMPORTED_MODULES)]
    files += [file for file in (package / "kernels").iterdir() if file.is_file()]
    processor = (
        platform.machine(),
        np.show_config("dicts")["SIMD Extensions"],
        *map(os.environ.get, ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")),
    )
    versions = sys.implementation.cache_tag, *map(metadata.version, ("numba", "llvmlite"))
    sources = sorted(file.read_bytes() for file in files)
    return hashlib.sha256(repr((sources, processor, versions)).encode()).hexdigest()[:16]


def get_cache_directory() -> Path:
    try:
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path())
        return root / _PACKAGE / _compute_environment_key()
    except (RuntimeError, metadata.PackageNotFoundError) as error:  # no home directory, or no numba
        raise FileNotFoundError(f"There is no kernel cache directory. {error}") from error


def read_entry(name: str) -> bytes | None:
    """None unless the entry exists and has the right checksum."""
    with suppress(OSError):
        content = (get_cache_directory() / name).read_bytes()
        if hashlib.sha256(content[_DIGEST_SIZE:]).digest() == content[:_DIGEST_SIZE]:
            return content[_DIGEST_SIZE:]
    return None


def write_entry(name: str, payload: bytes) -> None:
    """The checksum makes a partial write invalid."""
    with suppress(OSError):
        (get_cache_directory() / name).write_bytes(hashlib.sha256(payload).digest() + payload)


def add_lost_time(name: str, seconds: float) -> float:
    """Add to the time that all processes have lost without a kernel, and return the total.

    The total is the length of a file, so that concurrent additions need no lock. It is zero if the
    file cannot be written.
    """
    with suppress(OSError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with (get_cache_directory() / f"{name}.lost").open("ab", buffering=0) as file:
            file.write(bytes(round(seconds * _BYTES_PER_SECOND)))
            return file.tell() / _BYTES_PER_SECOND
    return 0.0


def reset_lost_time(name: str) -> None:
    with suppress(OSError):
        (get_cache_directory() / f"{name}.lost").unlink()


@contextmanager
def acquire_lock(name: str, should_wait: bool) -> Iterator[bool]:
    """Yield False if another process holds the lock. A cache that cannot be locked needs none."""
    from filelock import FileLock, Timeout  # it is slow to import

    with ExitStack() as stack:
        is_free = True
        try:
            stack.enter_context(
                FileLock(get_cache_directory() / f"{name}.lock", blocking=should_wait)
            )
        except OSError as error:
            is_free = not isinstance(error, Timeout)
        yield is_free
