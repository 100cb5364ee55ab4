"""The processors and memory that this job was given, which a machine limits in several ways."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from autofuse import _torch

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> set[int]:
    """With those of OpenMP's places, since OMP_PROC_BIND binds this thread to the first of them.

    Empty where the system cannot say.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set()
    return os.sched_getaffinity(0) | _torch.openmp_places()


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
    """The bytes available on the machine, or left to the job if that is less."""
    limits = _cgroup_limits("memory", ("memory.limit_in_bytes",), "memory.max")
    left = [limit - _held(folder) for folder, (limit,) in limits]
    return min([psutil.virtual_memory().available, *left])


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
