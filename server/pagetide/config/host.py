"""The CPU cores and memory available to this process, including cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_UNLIMITED = ("max", "-1")


def count_usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _list_cgroups(root, "cpu"):
        v1_files = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        match _read_words(group / "cpu.max") or _read_words(*v1_files):
            case [quota, period] if quota not in _UNLIMITED:
                # Rounded down: a thread beyond the quota gets every thread throttled.
                cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def get_available_memory(root: Path = Path("/")) -> int:
    import psutil  # only hosts that serve on the CPU need it

    available = psutil.virtual_memory().available
    for group in _list_cgroups(root, "memory"):
        match _read_words(group / "memory.max") or _read_words(group / "memory.limit_in_bytes"):
            case [limit] if limit not in _UNLIMITED:
                words = _read_words(group / "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # The page cache, which holds the checkpoint files, is reclaimable.
                used = sum(stat.get(key, 0) for key in ("anon", "total_rss"))
                available = min(available, int(limit) - used)
    return available


def _list_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, for cgroup v1 or v2."""
    for membership in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor


def _read_words(*paths: Path) -> list[str]:
    return [word for path in paths for word in _read_optional_file(path).split()]


def _read_optional_file(path: Path) -> str:
    return path.read_text() if path.exists() else ""
