"""Reject work that exceeds the available memory, before any of it is allocated."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import TooLargeError

CHECK_THRESHOLD = 100e6  # Bytes. Below this, the query takes longer than the allocation.
MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2: the limit file, the usage file and the statistics' prefix.
CGROUP_LAYOUTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_memory(size: float, description: str, remedy: str) -> None:
    """Raise `TooLargeError`, with `description` and `remedy`, unless `size` bytes are available."""
    if size <= CHECK_THRESHOLD:
        return
    available = _get_available_memory()
    if size > available:
        raise TooLargeError(
            f"{description} needs about {size / 1e9:,.1f} GB and {available / 1e9:,.1f} GB is available; "
            f"{remedy}"
        )


def _get_available_memory() -> float:
    import psutil

    headrooms = [psutil.virtual_memory().available, *_iterate_cgroup_headrooms()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            headrooms.append(limit - process.memory_info().vms)
    return max(min(headrooms), 0)


def _iterate_cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left under the limit of this process's memory cgroup and of each ancestor."""
    for line in _read_text(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in CGROUP_LAYOUTS.keys() & controllers.split(","):
            limit_file, usage_file, prefix = CGROUP_LAYOUTS[controller]
            for ancestor in (group, *group.parents):
                directory = CGROUP_ROOT / controller / ancestor
                limit = _read_text(directory / limit_file)
                if limit.isdigit():
                    usage = int(_read_text(directory / usage_file) or 0)
                    yield int(limit) - max(usage - _read_reclaimable_bytes(directory, prefix), 0)


def _read_reclaimable_bytes(directory: Path, prefix: str) -> int:
    """Return the size of the caches that count as usage, but that the kernel frees on demand."""
    statistics = dict(map(str.split, _read_text(directory / "memory.stat").splitlines()))
    return sum(
        int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file", "slab_reclaimable")
    )


def _read_text(path: Path) -> str:
    return path.read_text("utf-8").strip() if os.access(path, os.R_OK) else ""
