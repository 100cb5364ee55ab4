"""Which of two callables is faster, in a steady loop, on a machine that may be noisy."""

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
#: The largest chance that an identical challenger wins as many rounds by luck.
_LUCK = 0.003
_BATCH_SECONDS = 0.004
_LONGEST_BATCH_SECONDS = 0.2
_ROUNDS = (15, 30, 45)
_FEWEST_ROUNDS = 9  # the fewest in which a clean sweep is beyond luck
_DUEL_SECONDS = 3.0
#: Three rounds decide when every one of them shows a gap this wide.
_ROUT = 2.0
_MOST_ITERATIONS = 512
_SETTLING_CALLS, _SETTLING_SECONDS = 8, 0.2


class Timing(NamedTuple):
    seconds: float
    spread: float

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(middle, (high - low) / 2 / middle)


class Duel(NamedTuple):
    leader: Timing
    challenger: Timing
    #: The challenger's time over the leader's: the median over rounds, so drift cancels.
    ratio: float
    challenger_wins: bool


class Stopwatch:
    """Times batches of calls, host and device together."""

    def __init__(
        self,
        call: Callable[[], Any],
        device: torch.device | Sequence[torch.device],
        reset: Callable[[], Any] = lambda: None,
        rough: bool = False,
        iterations: int = 1,
    ) -> None:
        """`reset` runs before each batch, outside the timing. A call may run many `iterations`."""
        self._call, self._reset, self._iterations = call, reset, iterations
        self._devices = [device] if isinstance(device, torch.device) else device
        self._calls = 1
        seconds = self._seconds_a_call()  # also the warm-up
        # On a GPU that other processes use too, a short batch would time only the wait for a turn.
        wanted = max(
            _BATCH_SECONDS / (4 if rough else 1),
            min(16 * turnaround(self._devices), _LONGEST_BATCH_SECONDS),
        )
        # One batch that was held up must not leave the later ones too short.
        if wanted / 2 <= seconds < _LONGEST_BATCH_SECONDS / 4:
            seconds = min(seconds, self._seconds_a_call())
        while seconds * self._calls < wanted / 2:
            self._calls = min(math.ceil(wanted / seconds), 10 * self._calls)
            seconds = min(seconds, self._seconds_a_call())

    def batch(self) -> float:
        """Seconds a call, or an iteration."""
        return self._seconds_a_call() / self._iterations

    def _seconds_a_call(self) -> float:
        call = self._call
        self._reset()
        if self._calls > 1:
            call()  # the other contender has just had the caches and the thread pool
        with collector_paused():
            _wait_for(self._devices)
            start = time.perf_counter()
            for _ in range(self._calls):
                call()
            _wait_for(self._devices)
            return max(time.perf_counter() - start, 1e-9) / self._calls

    def on_host(self) -> float:
        """The seconds until one call returns, which on a GPU is before its work is done."""
        samples = []
        for _ in range(5):
            self._reset()
            _wait_for(self._devices)
            start = time.perf_counter()
            self._call()
            samples.append(time.perf_counter() - start)
        _wait_for(self._devices)
        return statistics.median(samples) / self._iterations

    def alone(self) -> Timing:
        return Timing.of([self.batch() for _ in range(3 if self._calls == 1 else 9)])


def stopwatch_for(
    job: Job, runner: Runner, inputs: Sequence[Any], rough: bool = False
) -> Stopwatch:
    """`inputs` are copies of the job's, if it writes to any."""
    counters = advanced_indices(job.graph)

    def reset(positions: Iterable[int] = job.graph.written_inputs) -> None:
        # A field that is stepped on and on can drift into NaN or slow subnormal numbers.
        for index in positions:
            inputs[index].copy_(job.inputs[index])

    def call_and_rewind() -> None:
        runner(*inputs)
        reset(counters)

    if job.graph.loop:
        return _loop_stopwatch(job, runner, inputs, reset, rough)
    call = call_and_rewind if counters else lambda: runner(*inputs)
    settle(call, job.device)
    return Stopwatch(call, job.device, reset, rough)


def _loop_stopwatch(
    job: Job, runner: Runner, inputs: Sequence[Any], reset: Callable[..., None], rough: bool
) -> Stopwatch:
    """Each call runs enough iterations that starting them counts for little, as in a long loop."""
    repeat, counters = repeater(job.graph, runner), advanced_indices(job.graph)
    assert job.graph.loop is not None
    # The steps of one pass each need slices of their own to write to.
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
    for most_seconds in (_LONGEST_BATCH_SECONDS / 2, _BATCH_SECONDS / 2, _BATCH_SECONDS / 2):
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
    """Not all of them, because waiting for a GPU opens a context there, which takes its memory."""
    if not torch.cuda.is_initialized():
        return []
    used = [i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i)]
    return [torch.device("cuda", index) for index in used or [torch.cuda.current_device()]]


def turnaround(devices: Sequence[torch.device]) -> float:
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
    """A CUDA graph is recorded again after a few calls on new tensors, which must not be timed."""
    end = time.perf_counter() + _SETTLING_SECONDS
    for _ in range(_SETTLING_CALLS if device.type == "cuda" else 0):
        if time.perf_counter() < end:
            call()


def duel(
    leader: Callable[[], float], challenger: Callable[[], float], *, rough: bool = False
) -> Duel:
    """Interleave batches until a sign test decides. The leader wins a tie.

    A `rough` duel is too short for medians to outvote a busy machine, so it takes the best times.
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
            if len(leads) >= (3 if ratio < 1 / _ROUT else _FEWEST_ROUNDS):
                best = Timing(min(leads), 0.0), Timing(min(challenges), 0.0)
                return Duel(*best, ratio, ratio < 1 - MARGIN)
            continue
        ratios = [new / old for old, new in zip(leads, challenges, strict=True)]
        verdict = _verdict(ratios, out_of_time=time.perf_counter() - start > _DUEL_SECONDS)
        if verdict is not None:
            return Duel(Timing.of(leads), Timing.of(challenges), statistics.median(ratios), verdict)


def _verdict(ratios: Sequence[float], out_of_time: bool) -> bool | None:
    rounds, ratio = len(ratios), statistics.median(ratios)
    if rounds >= 3 and (max(ratios) < 1 / _ROUT or min(ratios) > _ROUT):
        return ratio < 1
    last = rounds == _ROUNDS[-1] or (out_of_time and rounds >= _FEWEST_ROUNDS)
    if not last and rounds not in _ROUNDS:
        return None
    wins = sum(each < 1 for each in ratios)
    luck = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
    if ratio < 1 - MARGIN and luck <= _LUCK:
        return True
    return False if last or ratio > 1 else None
