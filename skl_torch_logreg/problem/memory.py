"""Memory checks that raise before a fit would run out of memory."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ..operators.hardware import get_free_gpu_bytes
from .fallback import DeviceError

_OVERHEAD_BYTES_PER_MODEL = 6000  # attributes and history
# For cgroup v2 and v1, by controller directory: the limit file, the usage file, and the
# `memory.stat` key of the reclaimable page cache, which the usage includes.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_bytes(device: torch.device) -> int:
    """Free memory, within the limits of the process, its container and its batch job."""
    if device.type == "cuda":
        return get_free_gpu_bytes(device)
    process, limits = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        usage = process.memory_info()
        for resource, used_bytes in (
            (psutil.RLIMIT_AS, usage.vms),
            (psutil.RLIMIT_DATA, usage.data),
        ):
            if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(soft_limit - used_bytes)
        limits += iterate_cgroup_free_bytes(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(int(min(limits)), 0)


def iterate_cgroup_free_bytes(process_file: Path, root: Path) -> Iterator[int]:
    """Slurm and systemd set their limits on an ancestor of the process's cgroup."""
    for line in process_file.read_text().splitlines() if process_file.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUP_FILES:
            process_cgroup = Path(name.lstrip("/"))
            for cgroup in (process_cgroup, *process_cgroup.parents):
                yield from _read_cgroup_free_bytes(
                    root / controller / cgroup, *_CGROUP_FILES[controller]
                )


def _read_cgroup_free_bytes(
    directory: Path, limit_file: str, usage_file: str, cache_key: str
) -> Iterator[int]:
    if (directory / limit_file).exists() and (
        limit := (directory / limit_file).read_text()
    ) != "max\n":
        stat_file = directory / "memory.stat"
        lines = stat_file.read_text().splitlines() if stat_file.exists() else []
        cached_bytes = int(dict(map(str.split, lines)).get(cache_key, 0))
        yield int(limit) - int((directory / usage_file).read_text()) + cached_bytes


def require_model_memory(
    model_count: int, output_count: int, feature_count: int, hint: str
) -> None:
    subject = f"Storing {model_count:,} models of {feature_count:,} features"
    model_bytes = _OVERHEAD_BYTES_PER_MODEL + 8 * output_count * feature_count
    require_memory(model_count * model_bytes, torch.device("cpu"), subject, hint)


def require_memory(byte_count: int, device: torch.device, subject: str, hint: str) -> None:
    if byte_count < 2**26:  # the query takes longer than a small fit
        return
    available = get_available_bytes(device)
    if byte_count > available:
        raise (DeviceError if device.type == "cuda" else ValueError)(
            f"{subject} needs about {byte_count / 1e9:,.1f} GB of memory, but only "
            f"{available / 1e9:,.1f} GB is available on {device}. {hint}"
        )
