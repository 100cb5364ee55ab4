"""The processors that this job was given, which a machine limits in several ways."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from autofuse._cache import keys
from autofuse._diagnosis.doctor.facts import Processor

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_SIBLINGS = Path("/sys/devices/system/cpu/cpu0/topology/thread_siblings")
_TICKS = Path("/proc/stat")
_WATCH_SECONDS = 0.25


def processor() -> Processor:
    allowances: dict[str, float] = {"the machine": os.cpu_count() or 1}
    # With OMP_PROC_BIND each thread is bound to one core, so start them all and ask each.
    torch.ones(torch.get_num_threads() << 16).sum()
    busy = 0.0
    with contextlib.suppress(OSError, AttributeError):
        masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        allowances["the affinity mask"] = len(cores := set().union(*masks))
        busy = _busy(cores)
    if quotas := list(_cpu_quotas()):
        allowances["the cgroup's quota"] = min(quotas)
    if (given := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal() and int(given):
        allowances["Slurm's --cpus-per-task"] = int(given)
    siblings = 1
    with contextlib.suppress(OSError, ValueError):
        siblings = max(1, int(_SIBLINGS.read_text().replace(",", ""), 16).bit_count())
    return Processor(keys.cpu_model(), torch.get_num_threads(), allowances, siblings, busy)


def _cpu_quotas() -> Iterator[float]:
    """In processors, from this process's cgroup and those above it, of version 1 or 2."""
    try:
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, place in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(place.lstrip("/"))
        for level in (own, *own.parents):
            folder = _CGROUPS / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota / period


def _busy(cores: set[int]) -> float:
    """While this process sleeps, all that runs is someone else's."""
    time.sleep(_WATCH_SECONDS / 5)  # torch's threads spin for a while before they sleep
    before = _ticks(cores)
    time.sleep(_WATCH_SECONDS)
    total, idle = (now - then for now, then in zip(_ticks(cores), before, strict=True))
    return len(cores) * (1 - idle / total) if total else 0.0


def _ticks(cores: set[int]) -> tuple[int, int]:
    """All of them, and those spent idle or waiting for a disk."""
    names = {f"cpu{core}" for core in cores}
    lines = map(str.split, _TICKS.read_text().splitlines())
    rows = [list(map(int, words[1:9])) for words in lines if words and words[0] in names]
    return sum(map(sum, rows)), sum(sum(row[3:5]) for row in rows)
