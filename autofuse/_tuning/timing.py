"""Times calls, and decides which of two is faster on a machine that may be noisy."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from autofuse._backends.protocol import Job, Runner
from autofuse._collector import collector_paused
from autofuse._graph.analysis import advanced_indices
from autofuse._graph.loops import repeater, steps_a_pass
from autofuse._graph.memory import copy_inputs
from autofuse._tuning.loops import safe_count

#: A challenger must save at least this share of the leader's time.
MARGIN = 0.03
#: The largest p-value of the sign test at which a challenger wins.
_SIGNIFICANCE = 0.003
_BATCH_SECONDS = 0.004
_LONGEST_BATCH_SECONDS = 0.2
#: The sign test is applied after each of these numbers of rounds.
_ROUNDS = (15, 30, 45)
#: After _PAIR_SECONDS, this many rounds are enough. Fewer could never be significant.
_FEWEST_ROUNDS = 9
_PAIR_SECONDS = 3.0
#: Three rounds decide if one side is this many times as fast in each of them.
_DECISIVE_RATIO = 2.0
#: The most iterations of a loop in one timed call.
_MOST_ITERATIONS = 512
_SETTLING_CALLS, _SETTLING_SECONDS = 8, 0.2


class Timing(NamedTuple):
    #: The median, and half the interquartile range relative to the median.
    seconds: float
    spread: float

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(middle, (high - low) / 2 / middle)


class PairedTiming(NamedTuple):
    """The result of timing two calls in alternating batches."""

    leader: Timing
    challenger: Timing
    #: The challenger's time over the leader's: the median over rounds, so drift cancels.
    ratio: float
    challenger_wins: bool


class Stopwatch:
    """Times batches of calls by the wall clock, waiting for the GPU at both ends of each batch."""

    def __init__(
        self,
        call: Callable[[], Any],
        device: torch.device | Sequence[torch.device],
        reset: Callable[[], Any] = lambda: None,
        rough: bool = False,
        iterations: int = 1,
    ) -> None:
        """`reset` runs untimed before each batch, and `rough` makes the batches shorter.

        If one call runs several `iterations` of a loop, times are given per iteration.
        """
        self._call, self._reset, self._iterations = call, reset, iterations
        self._devices = [device] if isinstance(device, torch.device) else device
        self._calls = 1
        seconds = self._seconds_per_call()  # also the warm-up
        # On a GPU that is shared, a short batch would time only the wait for other processes.
        wanted = max(
            _BATCH_SECONDS / (4 if rough else 1),
            min(16 * launch_latency(self._devices), _LONGEST_BATCH_SECONDS),
        )
        # Measure again, so that one delayed call does not make every batch too short.
        if wanted / 2 <= seconds < _LONGEST_BATCH_SECONDS / 4:
            seconds = min(seconds, self._seconds_per_call())
        while seconds * self._calls < wanted / 2:
            self._calls = min(math.ceil(wanted / seconds), 10 * self._calls)
            seconds = min(seconds, self._seconds_per_call())

    def batch(self) -> float:
        """Run one batch, and return the seconds per call or iteration."""
        return self._seconds_per_call() / self._iterations

    def _seconds_per_call(self) -> float:
        call = self._call
        self._reset()
        if self._calls > 1:
            call()  # warm up the caches and the thread pool, which the other side has just used
        with collector_paused():
            _wait_for(self._devices)
            start = time.perf_counter()
            for _ in range(self._calls):
                call()
            _wait_for(self._devices)
            return max(time.perf_counter() - start, 1e-9) / self._calls

    def alone(self) -> Timing:
        """The time over several batches, with no other side to compare with."""
        return Timing.of([self.batch() for _ in range(3 if self._calls == 1 else 9)])


def scratch_inputs(job: Job) -> Sequence[Any]:
    """The inputs to time with, which are copies if the Graph writes to them."""
    return copy_inputs(job.inputs) if job.graph.writes else job.inputs


def stopwatch_for(
    job: Job, runner: Runner, inputs: Sequence[Any], rough: bool = False
) -> Stopwatch:
    """If the job writes to its inputs, `inputs` must be copies of them."""
    counters = advanced_indices(job.graph)

    def reset(positions: Iterable[int] = job.graph.written_inputs) -> None:
        # A field that is stepped on and on can drift into NaN or slow subnormal numbers.
        for index in positions:
            inputs[index].copy_(job.inputs[index])

    def call_and_rewind() -> None:
        runner(*inputs)
        reset(counters)  # an index that every call advances would go out of range

    if job.graph.loop:
        return _loop_stopwatch(job, runner, inputs, reset, rough)
    call = call_and_rewind if counters else lambda: runner(*inputs)
    settle(call, job.device)
    return Stopwatch(call, job.device, reset, rough)


def _loop_stopwatch(
    job: Job, runner: Runner, inputs: Sequence[Any], reset: Callable[..., None], rough: bool
) -> Stopwatch:
    """Each call runs enough iterations to hide the cost of starting, as a long loop does."""
    repeat, counters = repeater(job.graph, runner), advanced_indices(job.graph)
    assert job.graph.loop is not None
    # A kernel that takes several steps at once needs a separate slice to write for each step.
    steps, written = steps_a_pass(runner), set(job.graph.written_inputs)
    rows = {
        n: [copy_inputs([inputs[n]])[0] for _ in range(steps)] * _MOST_ITERATIONS
        for n in written.intersection(job.graph.loop.sliced if steps > 1 else ())
    }

    def run(count: int) -> None:
        sliced = {n: each[:count] for n, each in rows.items()}
        if error := repeat(count, inputs, sliced, stops=False).error:
            raise error
        reset(counters)

    count = safe_count(job.graph, job.inputs, steps)
    # Raise the count in three stages, until one call takes about half of a batch. A loop with its
    # own `repeat` starts by allocating, so it gets a longer call even in a rough timing.
    first = _BATCH_SECONDS if rough and not hasattr(runner, "repeat") else _LONGEST_BATCH_SECONDS
    for most_seconds in (first / 2, _BATCH_SECONDS / 2, _BATCH_SECONDS / 2):
        reset()
        if count <= steps and once(functools.partial(run, count)) > _LONGEST_BATCH_SECONDS:
            break
        seconds = once(functools.partial(run, count)) / count
        wanted = min(max(int(most_seconds / seconds), count), 16 * count, _MOST_ITERATIONS)
        count = safe_count(job.graph, job.inputs, wanted - wanted % steps or count)
    return Stopwatch(functools.partial(run, count), job.device, reset, rough, count)


def once(call: Callable[[], Any]) -> float:
    """The seconds of one call, on whichever GPUs it turns out to use."""
    _wait_for(gpus_in_use())
    start = time.perf_counter()
    call()
    _wait_for(gpus_in_use())
    return time.perf_counter() - start


def gpus_in_use() -> list[torch.device]:
    """The GPUs on which torch holds memory. Waiting for any other would open a context on it."""
    if not torch.cuda.is_initialized():
        return []
    used = [i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i)]
    return [torch.device("cuda", index) for index in used or [torch.cuda.current_device()]]


def launch_latency(devices: Sequence[torch.device]) -> float:
    """The seconds from launching the smallest kernel to knowing that it has run."""
    gpus, samples = [device for device in devices if device.type == "cuda"], []
    for _ in range(3):
        start = time.perf_counter()
        for gpu in gpus:
            torch.zeros(1, device=gpu)
        _wait_for(gpus)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _wait_for(devices: Sequence[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def settle(call: Callable[[], Any], device: torch.device) -> None:
    """Warm up on a GPU, where a CUDA graph is captured again after a few calls on new tensors."""
    end = time.perf_counter() + _SETTLING_SECONDS
    for _ in range(_SETTLING_CALLS if device.type == "cuda" else 0):
        if time.perf_counter() < end:
            call()


def time_pair(
    leader: Callable[[], float], challenger: Callable[[], float], *, rough: bool = False
) -> PairedTiming:
    """Alternate between batches of two calls until a sign test decides. The leader wins a tie.

    A `rough` timing has too few rounds for a reliable median, so it compares the best times.
    """
    leads: list[float] = []
    challenges: list[float] = []
    start = time.perf_counter()
    while True:
        turns = [(leader, leads), (challenger, challenges)]
        for batch, samples in turns if len(leads) % 2 else reversed(turns):
            samples.append(batch())
        if rough:
            ratio = min(challenges) / min(leads)
            if len(leads) >= (3 if ratio < 1 / _DECISIVE_RATIO else _FEWEST_ROUNDS):
                best = Timing(min(leads), 0.0), Timing(min(challenges), 0.0)
                return PairedTiming(*best, ratio, ratio < 1 - MARGIN)
            continue
        ratios = [new / old for old, new in zip(leads, challenges, strict=True)]
        verdict = _challenger_wins(ratios, out_of_time=time.perf_counter() - start > _PAIR_SECONDS)
        if verdict is not None:
            return PairedTiming(
                Timing.of(leads), Timing.of(challenges), statistics.median(ratios), verdict
            )


def _challenger_wins(ratios: Sequence[float], out_of_time: bool) -> bool | None:
    """None while more rounds are needed."""
    rounds, ratio = len(ratios), statistics.median(ratios)
    if rounds >= 3 and (max(ratios) < 1 / _DECISIVE_RATIO or min(ratios) > _DECISIVE_RATIO):
        return ratio < 1
    last = rounds == _ROUNDS[-1] or (out_of_time and rounds >= _FEWEST_ROUNDS)
    if not last and rounds not in _ROUNDS:
        return None
    wins = sum(each < 1 for each in ratios)
    p_value = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    if ratio < 1 - MARGIN and p_value <= _SIGNIFICANCE:
        return True
    return False if last or ratio > 1 else None
