"""The limits that Linux's control groups put on this process, as in a container or a Slurm job."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

OWN_PROCESS = Path("/proc/self")
# The limit, the use, and the part of that use which the kernel would drop; for cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cpu_limit(process: Path = OWN_PROCESS) -> float:
    """Return how many cores' worth of time the process may use."""
    limits = [math.inf]
    for folder in _folders("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # the other version, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                limits += [quota / period] if quota > 0 else []
    return min(limits)


def memory_left(process: Path = OWN_PROCESS) -> float:
    """Return how many more bytes the process's groups may take."""
    left = [math.inf]
    for folder in _folders("memory", process):
        for limit, use, droppable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left.append(max(room + int(statistics.get(droppable, 0)), 0))
    return min(left)


def _folders(controller: str, process: Path) -> Iterator[Path]:
    """Yield the process's group and those above it, since a limit on any of them holds."""
    try:
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text(errors="replace").splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        for _, _, _, root, mount_point, *_, kind, _, options in mounts:
            is_v1 = kind == "cgroup" and controller in controllers.split(",") and controller in options.split(",")
            # A container's mount starts at its own group, which /proc may still name in full.
            if (is_v1 or (kind == "cgroup2" and not controllers)) and Path(path).is_relative_to(_unescaped(root)):
                inside = Path(path).relative_to(_unescaped(root))
                yield from (_unescaped(mount_point) / group for group in (inside, *inside.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))
