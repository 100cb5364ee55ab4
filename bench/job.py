"""The process that prepares every contender for one workload and then, when told to, times them.

It sends its coordinator ("preparing", name) and ("prepared", outcome) for each contender, then
("ready", None). It answers the go-ahead with ("timed", {name: timing}).
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from bench.contenders import Unavailable, prepare
from bench.memory import peak_bytes
from bench.results import Outcome
from bench.timer import BATCH_SECONDS, Loop, time_interleaved
from bench.workload import Workload

INTERRUPT = signal.SIGUSR1


@dataclass(frozen=True)
class Assignment:
    case: str
    n: int
    device: str
    contenders: list[str]
    autofuse_options: dict[str, Any]
    deadline: float
    """On the clock of `time.time`, which processes share."""


class OutOfTime(KeyboardInterrupt):
    """A kind of Ctrl-C, since compilers clean up after one and do not swallow it."""


def main(connection: Connection) -> None:
    signal.signal(INTERRUPT, lambda *_: None)
    assignment: Assignment = connection.recv()
    workload = Workload(assignment.case, assignment.n, assignment.device)
    loops: dict[str, Loop] = {}
    for name in assignment.contenders:
        connection.send(("preparing", name))
        began = time.perf_counter()
        outcome, loop = _attempt(name, workload, assignment)
        if workload.device == "cuda":
            # A fault poisons the context. Dying here restarts the job without this contender.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # other jobs share the device's memory
        if loop:
            loops[name] = loop
        outcome.preparation_seconds = time.perf_counter() - began
        connection.send(("prepared", outcome))

    connection.send(("ready", None))
    connection.recv()
    timings = time_interleaved(loops, BATCH_SECONDS[workload.device]) if loops else {}
    connection.send(("timed", timings))


def _attempt(name: str, workload: Workload, assignment: Assignment) -> tuple[Outcome, Loop | None]:
    if time.time() >= assignment.deadline:
        return Outcome("abandoned", "the deadline came before its turn"), None
    try:
        with _interruptible():
            return _prepare_and_check(name, workload, assignment.autofuse_options)
    except OutOfTime:
        return out_of_time(assignment.deadline), None
    except Unavailable as error:
        return Outcome("unavailable", str(error)), None
    except Exception as error:
        print(f"{name} on {workload.name}, n = {assignment.n}:\n{traceback.format_exc()}")
        return Outcome.failed(error), None


def out_of_time(deadline: float) -> Outcome:
    if time.time() >= deadline:
        return Outcome("abandoned", "still being prepared at the deadline")
    return Outcome("timeout", "its preparation passed the time limit")


def _prepare_and_check(
    name: str, workload: Workload, autofuse_options: dict[str, Any]
) -> tuple[Outcome, Loop]:
    workload.reset()
    entrant = prepare(name, workload, autofuse_options)
    outcome = Outcome("ok", details=entrant.details)
    if entrant.answer:
        outcome.deviation = workload.deviation_of(entrant.answer())
        if not outcome.deviation <= workload.allowed_deviation:
            outcome.status = "wrong"
            outcome.reason = f"differs from eager by {outcome.deviation:.1e}"
    if entrant.memory_is_visible:
        outcome.peak_bytes = peak_bytes(entrant.loop.call, workload.device)
    return outcome, entrant.loop


@contextmanager
def _interruptible() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(INTERRUPT, interrupt)
    try:
        yield
    finally:
        signal.signal(INTERRUPT, previous)


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # or a compiler would hold it open after a crash
    main(Connection(descriptor))
