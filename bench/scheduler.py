"""Runs cases in worker processes, which prepare side by side and are timed one at a time.

A worker sends these messages, each with its row as measured so far:

    contender   it has begun to prepare the contender named, or has finished (None)
    waiting     it is ready to be timed. The scheduler pauses all other workers, and then replies.
    released    it has been timed, so the others can go on
    done        it is about to exit

If a worker crashes or passes the time limit while it prepares a contender, it is started again
without that contender.
"""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal

import psutil

from bench.job import Job, Options, kill
from bench.results import Outcome, Row

POLL_SECONDS = 0.2
#: The kernels that a paused worker had queued on the GPU still run.
DRAIN_SECONDS = 0.2
EXIT_SECONDS = 3.0
#: For timing what is ready at the deadline.
OVERTIME_SECONDS = 30.0


@dataclass(frozen=True)
class Task:
    """One worker's part of a case. Where a case has several tasks, they share its row."""

    row: Row
    #: The contenders that this worker leaves out.
    skipped: frozenset[str] = frozenset()


def _work(
    measure: Callable[[Job], None],
    task: Task,
    options: Options,
    slot: int,
    scheduler: Connection,
    cache: str,
    log: Path,
) -> None:
    """The worker process."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(AUTOFUSE_CACHE=cache, AUTOFUSE_QUIET="1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    row = Row(task.row.name, task.row.size, task.row.n)
    job = Job(row, task.skipped, options, slot, scheduler)
    try:
        measure(job)
    except Exception as error:
        row.error = job.log(error)
    job.send("done")


@dataclass(eq=False)
class Worker:
    """The scheduler's view of a worker process."""

    task: Task
    slot: int
    process: multiprocessing.process.BaseProcess
    connection: Connection
    #: When its latest message came, moved later by the time that it has been paused since.
    since: float
    state: Literal["preparing", "waiting", "timing"] = "preparing"
    contender: str | None = None

    def family(self) -> list[psutil.Process]:
        """The process, with the compilers and other processes that it has started."""
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                root = psutil.Process(self.process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def stop(self, wait_seconds: float = 0) -> None:
        family = self.family()
        self.process.join(wait_seconds)
        kill(family)
        self.process.join()
        self.connection.close()


class Scheduler:
    def __init__(
        self,
        measure: Callable[[Job], None],
        options: Options,
        log: Path,
        record: Callable[[Row], None],
    ) -> None:
        """`record` gets each row as soon as all its tasks have ended."""
        self._measure, self._options, self._log, self._record = measure, options, log, record
        self._queue: list[Task] = []
        self._workers: list[Worker] = []

    def run(self, tasks: Sequence[Task]) -> None:
        self._queue = list(tasks)
        with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as scratch:
            try:
                while self._queue or self._workers:
                    if ready := self._next_to_time():
                        self._time(ready)
                    else:
                        self._start_workers(scratch)
                        self._attend(self._workers)
            finally:
                for worker in self._workers:
                    worker.stop()

    def _start_workers(self, scratch: str) -> None:
        preparing = sum(worker.state == "preparing" for worker in self._workers)
        while self._queue and time.time() >= self._options.deadline:
            task = self._queue.pop(0)
            task.row.error = "the deadline passed"
            self._record_if_ended(task.row)
        for task in self._queue[: max(0, self._options.jobs - preparing)]:
            taken = {worker.slot for worker in self._workers}
            slot = next(number for number in itertools.count() if number not in taken)
            ours, theirs = multiprocessing.Pipe()
            cache = tempfile.mkdtemp(dir=scratch)
            arguments = self._measure, task, self._options, slot, theirs, cache, self._log
            process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
            process.start()
            theirs.close()
            self._queue.pop(0)
            self._workers.append(Worker(task, slot, process, ours, time.monotonic()))

    def _next_to_time(self) -> Worker | None:
        """The longest-waiting worker whose case is wholly prepared.

        So the workers of one case are timed close together, and take turns.
        """
        unready = self._queue + [each.task for each in self._workers if each.state != "waiting"]
        labels = {task.row.label for task in unready}
        ready = [worker for worker in self._workers if worker.task.row.label not in labels]
        return min(ready, key=lambda worker: worker.since, default=None)

    def _time(self, worker: Worker) -> None:
        others, began = [each for each in self._workers if each is not worker], time.monotonic()
        with _paused(others):
            time.sleep(DRAIN_SECONDS if others else 0)
            worker.state, worker.since = "timing", time.monotonic()
            with suppress(OSError):  # if it has died, `_attend` finds out
                worker.connection.send("go")
            while worker.state == "timing" and worker in self._workers:
                self._attend([worker])
        for other in others:
            if other.state == "preparing":
                other.since += time.monotonic() - began
        # Let it finish or ask for another turn, so that its row is not held up by the next timing.
        while worker.state == "preparing" and worker in self._workers:
            self._attend([worker])

    def _attend(self, workers: Sequence[Worker]) -> None:
        """Takes a message from each worker that has one, and ends those that are dead or late."""
        wait([worker.connection for worker in workers], POLL_SECONDS)
        for worker in list(workers):
            is_alive = worker.process.is_alive()  # before the poll, so no last message is lost
            is_late = time.monotonic() - worker.since > self._options.limit
            if worker.connection.poll():
                self._receive(worker)
            elif not is_alive:
                self._crashed(worker)
            elif time.time() > self._options.deadline + OVERTIME_SECONDS:
                self._end(worker, Outcome("unfinished", "the deadline passed"))
            elif is_late and worker.state != "waiting":
                self._end(worker, Outcome("unfinished", "it passed the time limit"))

    def _receive(self, worker: Worker) -> None:
        try:
            message, contender, measured = worker.connection.recv()
        except (EOFError, OSError):
            return self._crashed(worker)
        worker.task.row.outcomes.update(measured.outcomes)
        worker.task.row.figures.update(measured.figures)
        worker.since = time.monotonic()
        if message == "contender":
            worker.contender = contender
        elif message == "done":
            failure = Outcome("failed", measured.error) if measured.error else None
            self._end(worker, failure, EXIT_SECONDS)
        else:
            worker.state = "waiting" if message == "waiting" else "preparing"

    def _crashed(self, worker: Worker) -> None:
        worker.process.join(EXIT_SECONDS)
        reason = f"its process ended with status {worker.process.exitcode}: see {self._log.name}"
        self._end(worker, Outcome("failed", reason))

    def _end(self, worker: Worker, failure: Outcome | None, wait_seconds: float = 0) -> None:
        worker.stop(wait_seconds)  # now, since its exit would disturb the next timing
        self._workers.remove(worker)
        row = worker.task.row
        if failure and worker.contender:
            row.outcomes[worker.contender] = failure
            self._queue.insert(0, Task(row, worker.task.skipped | {worker.contender}))
        elif failure:
            row.error = failure.reason
        self._record_if_ended(row)

    def _record_if_ended(self, row: Row) -> None:
        tasks = self._queue + [worker.task for worker in self._workers]
        if not any(task.row is row for task in tasks):
            self._record(row)


@contextmanager
def _paused(workers: Sequence[Worker]) -> Iterator[None]:
    stopped: set[psutil.Process] = set()
    try:
        # Repeated until nothing is new, since a process can fork between being listed and stopped.
        while found := {process for worker in workers for process in worker.family()} - stopped:
            stopped |= found
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        yield
    finally:
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()
