"""Where compiled kernels are stored, which can be asked without importing numba."""

import hashlib
import os
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path


@cache
def get_cache_directory() -> Path:
    """It is keyed on all the kernel sources, where numba keys a kernel on its own file alone."""
    package = Path(__file__).parents[1]
    imported = [package / "objective" / f"{name}.py" for name in ("formulas", "result", "tuning")]
    sources = sorted([*package.glob("kernels/*.py"), *imported])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path())
    return root / package.name / digest[:16]


def is_cached(kernel_name: str) -> bool:
    return any(get_cache_directory().glob(f"*.{kernel_name}-*.nbc"))
