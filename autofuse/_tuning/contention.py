"""Detects whether other programs were using the CPU or the GPU during a timing."""

from __future__ import annotations

import time

import psutil
import torch

from autofuse._tuning import resources, timing

#: An empty kernel returns within tens of microseconds on an idle GPU, but takes milliseconds on
#: one that is shared with other processes.
_SHARED_GPU_SECONDS = 5e-4
#: The system counts CPU time in hundredths of a second, so a shorter timing tells nothing.
_SHORTEST_SECONDS = 0.1


class LoadMeter:
    """Create it before the timing, and call `was_busy` afterwards."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, time.perf_counter()
        self._others_before = _busy_seconds() - time.process_time()

    def was_busy(self) -> bool | None:
        """None if too little time has passed to tell."""
        seconds, on_gpu = time.perf_counter() - self._start, self._device.type == "cuda"
        others = _busy_seconds() - time.process_time() - self._others_before
        if on_gpu and timing.launch_latency([self._device]) > _SHARED_GPU_SECONDS:
            return True
        if seconds <= _SHORTEST_SECONDS:
            return None
        cores = len(resources.cores()) or psutil.cpu_count() or 1
        spare_cores = max(cores - (1 if on_gpu else torch.get_num_threads()), 0)
        return others / seconds > spare_cores + 0.5


def _busy_seconds() -> float:
    """The CPU time that all programs have used so far, on the cores that this one may run on."""
    cores, times = resources.cores(), psutil.cpu_times(percpu=True)
    ours = (each for core, each in enumerate(times) if core in cores or not cores)
    return sum(each.user + each.nice + each.system + getattr(each, "steal", 0) for each in ours)
