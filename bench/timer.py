"""Steady-state time per call. Deliberately shares nothing with the timer in autofuse's race."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

BATCH_SECONDS = {"cpu": 0.05, "cuda": 0.015}
WARM_UP_ROUNDS = 2
ROUNDS = 9
# A loop that is slow enough stops early: its noise is small beside its time.
FEWEST_ROUNDS = 3
ENOUGH_SECONDS = 2.0


@dataclass(frozen=True)
class Loop:
    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    """Takes the latest call's result, and returns once the device is idle."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median over batches of the time per call."""
    spread: float
    """The interquartile range, as a fraction of the median."""

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (high - low) / median)


def torch_loop(call: Callable[[], Any], device: str) -> Loop:
    synchronize = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    return Loop(call, lambda _: synchronize())


def time_interleaved(
    loops: Mapping[str, Loop], batch_seconds: float, rounds: int = ROUNDS
) -> dict[str, Timing]:
    """Runs one batch of each loop in turn, so that drift in the machine reaches all alike."""
    names = list(loops)
    history: dict[str, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for turn in range(WARM_UP_ROUNDS + rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                samples = history[name][WARM_UP_ROUNDS:]
                if len(samples) >= FEWEST_ROUNDS and sum(samples) > ENOUGH_SECONDS:
                    continue
                # Sized by the fastest batch so far, so that one hiccup cannot shorten the rest.
                calls = math.ceil(batch_seconds / min(history[name], default=batch_seconds))
                history[name].append(_time_batch(loops[name], calls))
    finally:
        gc.enable()
    return {name: Timing.of(history[name][WARM_UP_ROUNDS:]) for name in names}


def _time_batch(loop: Loop, calls: int) -> float:
    call = loop.call
    if calls > 1:  # win the caches back from the previous loop
        loop.wait(call())
    began = time.perf_counter()
    for _ in range(calls - 1):
        call()
    loop.wait(call())
    return (time.perf_counter() - began) / calls
