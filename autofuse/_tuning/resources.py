"""The cores and memory that this process may use. psutil knows nothing of cgroups or Slurm."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from autofuse import _torch
from autofuse._graph.graph import Graph
from autofuse._graph.memory import byte_span

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
#: What a worker and its compiler need on the host or on a GPU, apart from copies of the inputs.
_WORKER_BYTES = 1 << 30
#: The share of the free memory that a background worker may take from the user's program.
_WORKER_SHARE = 1 / 4
#: Torch runs an operator on one thread up to this many elements.
_GRAIN_SIZE = 1 << 15


def has_spare_core(graph: Graph, device: torch.device) -> bool:
    """Whether a background worker can run without taking a core from this Graph's threads."""
    specs = (*graph.inputs, *(node.spec for node in graph.nodes))
    is_threaded = device.type == "cpu" and any(getattr(s, "numel", 0) > _GRAIN_SIZE for s in specs)
    return min(processors().values()) > (torch.get_num_threads() if is_threaded else 1)


def has_memory(graph: Graph, device: torch.device, copies: int) -> bool:
    """Whether a background worker with this many copies of the Graph's inputs fits."""
    free = memory()
    if device.type == "cuda":
        free = min(free, torch.cuda.mem_get_info(device)[0])
    needed = _WORKER_BYTES + copies * sum(map(byte_span, filter(None, graph.inputs)))
    return needed <= _WORKER_SHARE * free


def cores() -> set[int]:
    """The ids of the cores that this process may run on. Empty if the system cannot say.

    OMP_PROC_BIND narrows this thread's affinity mask to one core, so OpenMP's places are added.
    """
    if not hasattr(os, "sched_getaffinity"):
        return set()
    return os.sched_getaffinity(0) | _torch.openmp_places()


def processors() -> dict[str, float]:
    """The number of processors allowed, by the source of each limit."""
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
    left = [limit - _used_bytes(folder) for folder, (limit,) in limits]
    return min([psutil.virtual_memory().available, *left])


def _used_bytes(cgroup: Path) -> int:
    """The page cache does not count, because the kernel frees it on demand."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^(anon|total_rss) (\d+)", (cgroup / "memory.stat").read_text()):
            return int(found[2])
    return 0


def _cgroup_limits(
    controller: str, v1_files: tuple[str, ...], v2_file: str
) -> Iterator[tuple[Path, list[int]]]:
    """The folder of this process's cgroup and of each parent, with the numbers in these files."""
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
            files = [folder / name for name in (v1_files if controllers else (v2_file,))]
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield folder, [int(word) for file in files for word in file.read_text().split()]
