"""The processors that this job was given, and how busy others keep them."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import torch

from autofuse._cache import keys
from autofuse._diagnosis.doctor.facts import Processor
from autofuse._tuning import allowances

_SIBLINGS = Path("/sys/devices/system/cpu/cpu0/topology/thread_siblings")
_TICKS = Path("/proc/stat")
_WATCH_SECONDS = 0.25


def processor() -> Processor:
    # With OMP_PROC_BIND each thread is bound to one core, so start them all and ask each.
    torch.ones(torch.get_num_threads() << 16).sum()
    busy, allowed = 0.0, allowances.processors()
    with contextlib.suppress(OSError):
        busy = _busy(allowances.cores())
    siblings = 1
    with contextlib.suppress(OSError, ValueError):
        siblings = max(1, int(_SIBLINGS.read_text().replace(",", ""), 16).bit_count())
    return Processor(keys.cpu_model(), torch.get_num_threads(), allowed, siblings, busy)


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
