"""The most memory that one call holds at once, outputs included, as torch's allocator sees it."""

import gc
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.autograd import profiler


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    gc.collect()  # or earlier garbage that goes during the call would offset what the call takes
    return _cuda_peak(call) if device == "cuda" else _cpu_peak(call)


def _cuda_peak(call: Callable[[], Any]) -> int:
    # Requested bytes, since allocated bytes depend on which cached blocks happen to be free.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def _cpu_peak(call: Callable[[], Any]) -> int:
    # The CPU allocator keeps no statistics, but it tells the profiler of every block.
    with profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(
        key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us()
    )
    return max(accumulate((event.nbytes() for event in events), initial=0))
