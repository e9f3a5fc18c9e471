"""How much memory this process may yet take before the system refuses it, or ends it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller that /proc names: the files of the limit and the use, and the counts of the page cache.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_bytes() -> int:
    swap = 0
    # A sandbox may hide the counters of swapping.
    with contextlib.suppress(OSError, RuntimeError), warnings.catch_warnings(action="ignore"):
        swap = psutil.swap_memory().free
    return int(min([psutil.virtual_memory().available + swap, *_left_in_containers(), *_left_by_limits()]))


def own_bytes() -> int:
    """Without the mapped files, whose pages the system may drop."""
    used = psutil.Process().memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def _left_in_containers() -> Iterator[int]:
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _GROUP_FILES:
                for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file says "max".
                        yield _left_in(_GROUPS / controller / group, *_GROUP_FILES[controller])


def _left_in(group: Path, limit: str, use: str, caches: tuple[str, ...]) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    used = int((group / use).read_text()) - sum(int(counts.get(name, 0)) for name in caches)
    return int((group / limit).read_text()) - used


def _left_by_limits() -> Iterator[int]:
    """Those of `ulimit`."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
