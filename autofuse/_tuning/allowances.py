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
    if quotas := [quota / period for quota, period in limits if quota > 0]:
        allowed["the cgroup's quota"] = min(quotas)
    if (given := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal() and int(given):
        allowed["Slurm's --cpus-per-task"] = int(given)
    return allowed


def memory() -> int:
    """The bytes available on the machine, or the job's limit if that is less. 0 if unknown."""
    try:
        available = re.search(r"MemAvailable: *(\d+) kB", _MEMORY.read_text())
    except OSError:
        return 0
    limits = _cgroup_limits("memory", ("memory.limit_in_bytes",), "memory.max")
    return min([int(available[1]) << 10, *(limit for (limit,) in limits)]) if available else 0


def _cgroup_limits(controller: str, old: tuple[str, ...], new: str) -> Iterator[list[int]]:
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
            files = [_CGROUPS / controllers / level / n for n in (old if controllers else (new,))]
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield [int(word) for file in files for word in file.read_text().split()]
