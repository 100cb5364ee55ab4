"""Whether other programs had the processors or the GPU while something was timed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import psutil
import torch

from autofuse._tuning import allowances, timing

#: Alone on a GPU, a launch is done within tens of microseconds. Taking turns takes milliseconds.
_SHARED_GPU_SECONDS = 5e-4
#: The system counts in hundredths of a second.
_SHORTEST_SECONDS = 0.1


def _busy_seconds() -> float:
    cores, times = allowances.cores(), psutil.cpu_times(percpu=True)
    ours = (each for core, each in enumerate(times) if core in cores or not cores)
    return sum(each.user + each.nice + each.system + getattr(each, "steal", 0) for each in ours)


@contextlib.contextmanager
def watched(device: torch.device) -> Iterator[list[bool]]:
    """Afterwards the list holds the answer, unless the time was too short to tell."""
    answer: list[bool] = []
    start, own, busy = time.perf_counter(), time.process_time(), _busy_seconds()
    yield answer
    seconds = time.perf_counter() - start
    others = _busy_seconds() - busy - (time.process_time() - own)
    on_gpu = device.type == "cuda"
    spare = len(allowances.cores()) or psutil.cpu_count() or 1
    spare -= 1 if on_gpu else torch.get_num_threads()
    if on_gpu and timing.turnaround([device]) > _SHARED_GPU_SECONDS:
        answer.append(True)
    elif seconds > _SHORTEST_SECONDS:
        answer.append(others / seconds > max(spare, 0) + 0.5)
