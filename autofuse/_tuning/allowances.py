"""The processors and memory that this job was given, which a machine limits in several ways."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY = Path("/proc/meminfo")


def cores() -> set[int]:
    """Of all threads, since OMP_PROC_BIND binds each to one. Empty where the system cannot say."""
    found: set[int] = set()
    with contextlib.suppress(OSError, AttributeError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                found |= os.sched_getaffinity(int(thread))
    return found


def processors() -> dict[str, float]:
    """How many each source of limits allows."""
    allowed: dict[str, float] = {"the machine": os.cpu_count() or 1}
    if mask := cores():
        allowed["the affinity mask"] = len(mask)
    limits = _cgroup_limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max")
    if quotas := [quota / period for _, (quota, period) in limits if quota > 0]:
        allowed["the cgroup's quota"] = min(quotas)
    if (given := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal() and int(given):
        allowed["Slurm's --cpus-per-task"] = int(given)
    return allowed


def memory() -> int:
    """The bytes available on the machine, or left to the job if that is less. 0 if unknown."""
    try:
        available = re.search(r"MemAvailable: *(\d+) kB", _MEMORY.read_text())
    except OSError:
        return 0
    limits = _cgroup_limits("memory", ("memory.limit_in_bytes",), "memory.max")
    left = [limit - _held(folder) for folder, (limit,) in limits]
    return min([int(available[1]) << 10, *left]) if available else 0


def _held(cgroup: Path) -> int:
    """Its processes' own memory. Cached files do not count, since they make way."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^(anon|total_rss) (\d+)", (cgroup / "memory.stat").read_text()):
            return int(found[2])
    return 0


def _cgroup_limits(
    controller: str, old: tuple[str, ...], new: str
) -> Iterator[tuple[Path, list[int]]]:
    """Of this process's cgroup and those above it, from version 1's files or version 2's."""
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, place in groups:
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(place.lstrip("/"))
        for level in (own, *own.parents):
            folder = _CGROUPS / controllers / level
            files = [folder / name for name in (old if controllers else (new,))]
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield folder, [int(word) for file in files for word in file.read_text().split()]
