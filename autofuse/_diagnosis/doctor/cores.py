"""The processors that this job was given, and how busy others keep them."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil
import torch

from autofuse._cache import keys
from autofuse._diagnosis.doctor.facts import Processor
from autofuse._tuning import allowances

_SIBLINGS = Path("/sys/devices/system/cpu/cpu0/topology/thread_siblings")
_WATCH_SECONDS = 0.25


def processor() -> Processor:
    busy, allowed = _busy(allowances.cores()), allowances.processors()
    siblings = 1
    with contextlib.suppress(OSError, ValueError):
        siblings = max(1, int(_SIBLINGS.read_text().replace(",", ""), 16).bit_count())
    return Processor(keys.cpu_model(), torch.get_num_threads(), allowed, siblings, busy)


def _busy(cores: set[int]) -> float:
    """While this process sleeps, all that runs is someone else's."""
    time.sleep(_WATCH_SECONDS / 5)  # torch's threads spin for a while before they sleep
    loads = psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    return sum(load for core, load in enumerate(loads) if core in cores or not cores) / 100
