"""What a suite is made of, and the `Job` through which it measures one case in a worker process."""

import math
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from bench import measure
from bench.measure import Contender
from bench.results import Outcome, Row, Table

T = TypeVar("T")
#: The points along each axis, by case and then by size, as in `sizes["heat"]["large"]`.
Sizes = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Options:
    """The command line. `python -m bench --help` describes each field."""

    device: str = "cpu"
    out: Path = Path(__file__).parent / "results"
    steps: int | None = None
    repeats: int | None = None
    seconds: float = 60
    candidates: list[str] | None = None
    budget: float | None = None
    first_kernel: bool = False
    lossy: bool = False
    jobs: int = 1
    limit: float = 600
    #: On the clock of `time.time`, which all processes share.
    deadline: float = math.inf

    @property
    def for_autofuse(self) -> dict[str, Any]:
        """Keywords for the decorator, which keeps its defaults for what was not given."""
        given = {"candidates": self.candidates, "budget": self.budget}
        return {key: value for key, value in given.items() if value is not None}


@dataclass(frozen=True)
class Suite:
    description: str
    #: The cases for a device.
    cases: Callable[[str], Sizes]
    contenders: Sequence[str]
    #: Measures one case, in a worker process.
    measure: Callable[["Job"], None]
    table: Table
    #: Groups of contenders that must not share a process with the others, and so get one each.
    isolated: Sequence[Sequence[str]] = ()
    #: Cases to start first, so that they do not finish last on an otherwise idle machine.
    slowest: Sequence[str] = ()


class Unavailable(Exception):
    """The contender cannot run here. The message says why."""


class PastDeadline(KeyboardInterrupt):
    """A kind of Ctrl-C, because compilers clean up after one and do not swallow it."""


def require(module: str) -> None:
    if find_spec(module) is None:
        raise Unavailable(f"{module} is not installed")


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class Job:
    """One case in its worker process. `scheduler.py` lists the messages that it sends."""

    def __init__(
        self, row: Row, skipped: frozenset[str], options: Options, slot: int, scheduler: Connection
    ) -> None:
        self.row, self.options, self.skipped = row, options, skipped
        self.name, self.n, self.device = row.name, row.n, options.device
        #: A number that no other running job has.
        self.slot = slot
        self._scheduler = scheduler

    def prepare(
        self,
        contenders: Mapping[str, Callable[[], Contender]],
        expected: Callable[[], Any] | None,
        tolerance: float | None = None,
        warm_up_calls: int = 0,
    ) -> dict[str, Contender]:
        """Sets each contender up, and checks its answer against `expected()`, which is eager's.

        Returns the contenders that can be timed.
        """
        threads = max(1, len(usable_cores()) // self.options.jobs)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
        shared_expected = expected and cache(expected)

        def prepare_one(name: str) -> Contender:
            contender, outcome = contenders[name](), Outcome("ok")
            for _ in range(warm_up_calls):
                contender.wait(contender.call())
            if contender.answer:
                reference = contender.expected or shared_expected
                assert reference is not None
                eager_answer = reference()
                outcome = measure.check(contender.answer(), eager_answer, tolerance)
            if contender.reports_memory:
                self.row.figures[f"{name} bytes"] = measure.peak_bytes(contender.call, self.device)
            self.row.outcomes[name] = outcome
            return contender

        prepared = {name: self.attempt(name, partial(prepare_one, name)) for name in contenders}
        return {name: contender for name, contender in prepared.items() if contender}

    def time(
        self,
        contenders: Mapping[str, Contender],
        batch_seconds: float | None = None,
        rounds: int = measure.ROUNDS,
    ) -> None:
        """Times prepared contenders, while every other job is paused."""
        if not contenders:
            return
        if batch_seconds is None:
            batch_seconds = measure.BATCH_SECONDS[self.device]
        with self.exclusive():
            samples = measure.time_interleaved(contenders, batch_seconds, rounds)
        for name in contenders:
            self.row.outcomes[name].samples += samples[name]

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Waits for this job's turn. Inside, every other job is paused."""
        measure.synchronize()
        self.send("waiting")
        self._scheduler.recv()
        try:
            yield
        finally:
            self.send("released")

    def attempt(self, name: str, action: Callable[[], T]) -> T | None:
        """Runs `action` for the contender `name`. If that fails, records why and returns None."""
        if name in self.skipped:
            return None
        self.send("contender", name)
        result = None
        try:
            with _interrupted_at(self.options.deadline):
                result = action()
        except PastDeadline:
            self.row.outcomes[name] = Outcome("unfinished", "the deadline passed")
            kill(psutil.Process().children(recursive=True))  # its compilers would disturb the timer
        except Unavailable as error:
            self.row.outcomes[name] = Outcome("unavailable", str(error))
        except Exception as error:
            self.row.outcomes[name] = Outcome("failed", self.log(error))
        # After a fault on the GPU this raises, and the scheduler restarts the job without `name`.
        measure.synchronize()
        torch.cuda.empty_cache()  # other jobs share the GPU's memory
        self.send("contender", None)
        return result

    def fuse(self, function: Callable[..., Any], **keywords: Any) -> Any:
        from autofuse import autofuse  # late, since `fresh_process.py` times this import

        return autofuse(function, **self.options.for_autofuse, **keywords)

    def finish_race(self, fused: Any, column: str = "winner") -> str:
        """Finishes the race of the latest call, and puts the winners' names in the table."""
        report = fused.report(wait=not self.options.first_kernel)
        print(f"{self.row.label}:\n{report}", flush=True)
        winners = ", ".join(dict.fromkeys(graph.winner for graph in report.graphs))
        if not (report.finished or self.options.first_kernel):
            winners += " (race not finished)"
        if report.source == "fallback":
            winners = "fell back: see the log"
        self.row.figures[column] = winners
        return winners

    def log(self, error: Exception) -> str:
        """Writes the traceback to the log, and returns one line for the table."""
        print(f"{self.row.label}:\n{traceback.format_exc()}", flush=True)
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"

    def send(self, message: str, contender: str | None = None) -> None:
        self._scheduler.send((message, contender, self.row))


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise PastDeadline

    if (seconds := deadline - time.time()) <= 0:
        raise PastDeadline
    if seconds < math.inf:
        signal.signal(signal.SIGALRM, interrupt)
        # The alarm repeats, because Python drops an exception that lands in a destructor.
        signal.setitimer(signal.ITIMER_REAL, seconds, 4)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
