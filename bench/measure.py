"""Measures a contender's time, its deviation from eager and its peak memory.

The timer shares no code with the one that autofuse races with, so a fault there cannot hide here.
"""

import gc
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.autograd import profiler
from torch.utils._pytree import tree_flatten

from bench.results import Outcome
from kernels.case import tensors_in
from kernels.runner import allowed_deviation, deviation

BATCH_SECONDS = {"cpu": 0.05, "cuda": 0.015}
WARM_UP_ROUNDS, ROUNDS = 2, 9
# A slow contender gets fewer rounds, since its noise is small beside its time.
FEWEST_ROUNDS, ENOUGH_SECONDS = 3, 2.0


def synchronize(result: object = None) -> None:
    """Waits until the GPU, if torch has used one, has finished all queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Contender:
    """One way to run a case, ready to be checked and timed."""

    #: What is timed.
    call: Callable[[], Any]
    #: Runs the case from its initial values. None where there is nothing to compare, as for a copy.
    answer: Callable[[], Any] | None = None
    #: Eager's answer, if this contender solves a slightly different problem from the others.
    expected: Callable[[], Any] | None = None
    #: Takes the result of `call`, and returns once it has been computed.
    wait: Callable[[Any], object] = synchronize
    #: The time steps in one call. Times are reported for one step.
    steps: int = 1
    reports_memory: bool = False


def time_interleaved(
    contenders: Mapping[str, Contender], batch_seconds: float, rounds: int = ROUNDS
) -> dict[str, list[float]]:
    """The seconds a step in each round. A round runs one batch of calls of every contender.

    Taking turns spreads any drift of the machine over all contenders. With a `batch_seconds` of 0
    the clock decides nothing, so that several ranks make exactly the same calls.
    """
    names = list(contenders)
    history: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for turn in range(WARM_UP_ROUNDS + rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                timed = history[name][WARM_UP_ROUNDS:]
                if batch_seconds and len(timed) >= FEWEST_ROUNDS and sum(timed) > ENOUGH_SECONDS:
                    continue
                # Sized by the fastest batch so far, so that one slow batch cannot shorten the rest.
                calls = math.ceil(batch_seconds / min(history[name], default=math.inf))
                history[name].append(_seconds_a_call(contenders[name], max(calls, 1)))
    finally:
        gc.enable()
    return {
        name: [seconds / contenders[name].steps for seconds in history[name][WARM_UP_ROUNDS:]]
        for name in names
    }


def _seconds_a_call(contender: Contender, calls: int) -> float:
    call, wait = contender.call, contender.wait
    if calls > 1:  # the previous contender has just filled the processor's caches
        wait(call())
    began = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return (time.perf_counter() - began) / calls


def check(answer: Any, expected: Any, tolerance: float | None = None) -> Outcome:
    """Compares an answer with eager's. Both may be tuples, lists or dicts of arrays and numbers.

    The default tolerance is half the digits of the first expected tensor.
    """
    ours, theirs = _leaves(answer), _leaves(expected)
    if _layout(ours) != _layout(theirs):
        return Outcome("wrong", f"gave {_layout(ours)} where eager gives {_layout(theirs)}")
    ours, theirs = tensors_in(ours), tensors_in(theirs)
    error = deviation([a.to(b.device) for a, b in zip(ours, theirs, strict=True)], theirs)
    if error <= (allowed_deviation(theirs[0].dtype) if tolerance is None else tolerance):
        return Outcome("ok", deviation=error)
    return Outcome("wrong", f"differs from eager by {error:.1e}", deviation=error)


def _leaves(value: Any) -> list[Any]:
    """The contents of nested containers, with NumPy's and JAX's arrays turned into tensors."""

    def as_tensor(leaf: Any) -> Any:
        is_array = hasattr(leaf, "__array__") and not torch.is_tensor(leaf)
        return torch.from_numpy(np.array(leaf)) if is_array else leaf

    return [as_tensor(leaf) for leaf in tree_flatten(value)[0]]


def _layout(leaves: list[Any]) -> list[Any]:
    return [(tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in leaves]


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most memory that one call holds at once in torch's allocator, outputs included."""
    gc.collect()  # earlier garbage that is freed during the call would offset what the call takes
    if device == "cuda":
        # Requested bytes, since allocated bytes depend on which cached blocks happen to be free.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    # The CPU allocator keeps no statistics, but it tells the profiler of every block.
    with profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(
        key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us()
    )
    return max(accumulate((event.nbytes() for event in events), initial=0))
