"""Runs jobs side by side while they compile, and stops all the others while one is timed."""

import math
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import IO

from bench import processes
from bench.environment import ROOT
from bench.job import INTERRUPT, Assignment, out_of_time
from bench.results import Measurement, Outcome

POLL_SECONDS = 0.2
# Kernels that a stopped job had queued still run.
DRAIN_SECONDS = 0.2
# An interrupt is lost if it lands in a destructor, and waits if it lands in C++.
INTERRUPT_EVERY_SECONDS = 4.0
GRACE_SECONDS = 15.0
EXIT_SECONDS = 3.0
TIMING_LIMIT_SECONDS = {"cpu": 300.0, "cuda": 30.0}


@dataclass(frozen=True)
class Task:
    assignment: Assignment
    measurement: Measurement
    """Filled in as the job reports."""


class Job:
    """The coordinator's end of one `bench.job` process."""

    def __init__(self, task: Task, environment: dict[str, str], log: IO[bytes], now: float) -> None:
        self.task = task
        self.preparing: str | None = None
        self.ready = False
        self.begin_stage(now)
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "bench.job", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.connection.send(task.assignment)

    def begin_stage(self, now: float) -> None:
        self.stage_began = now
        self.overdue_since: float | None = None
        self.last_interrupt = -math.inf

    def close(self, patience: float = 0) -> None:
        family = processes.family(self.process.pid) if self.process.returncode is None else []
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        processes.kill(family)
        self.process.wait()
        self.connection.close()


class Coordinator:
    def __init__(
        self,
        *,
        jobs: int,
        limit: float,
        environment: dict[str, str],
        record: Callable[[Measurement], None],
    ) -> None:
        self._capacity = jobs
        self._limit = limit
        self._environment = {**environment, **os.environ}
        self._record = record
        self._queue: deque[Task] = deque()
        self._running: list[Job] = []
        self._paused_seconds = 0.0

    def run(self, tasks: list[Task], log_path: Path) -> None:
        self._queue.extend(tasks)
        with log_path.open("ab") as log:
            try:
                while self._queue or self._running:
                    self._start_jobs(log)
                    wait([job.connection for job in self._running], POLL_SECONDS)
                    for job in list(self._running):
                        self._attend(job)
                    if ready := next((job for job in self._running if job.ready), None):
                        self._time(ready)
            finally:
                for job in self._running:
                    job.close()

    def _now(self) -> float:
        """A clock that stands still while the jobs do."""
        return time.monotonic() - self._paused_seconds

    def _start_jobs(self, log: IO[bytes]) -> None:
        while self._queue and len(self._running) < self._capacity:
            task = self._queue.popleft()
            if time.time() >= task.assignment.deadline:
                task.measurement.error = "the deadline passed before it could be prepared"
                self._record(task.measurement)
            else:
                self._running.append(Job(task, self._environment, log, self._now()))

    def _attend(self, job: Job) -> None:
        try:
            while job.connection.poll():
                kind, content = job.connection.recv()
                if job.preparing and kind == "prepared":
                    job.task.measurement.outcomes[job.preparing] = content
                job.preparing = content if kind == "preparing" else None
                job.ready = kind == "ready"
                job.begin_stage(self._now())
        except (EOFError, OSError):
            job.close(EXIT_SECONDS)
            self._recover(job, Outcome("failed", _death(job)))
        else:
            if not job.ready:
                self._enforce_limits(job)

    def _enforce_limits(self, job: Job) -> None:
        now, deadline = self._now(), job.task.assignment.deadline
        allowed = self._limit if job.preparing else math.inf  # start-up is no contender's fault
        if now - job.stage_began < allowed and time.time() < deadline:
            return
        if job.overdue_since is None:
            job.overdue_since = now
        if now - job.overdue_since > GRACE_SECONDS:
            job.close()
            self._recover(job, out_of_time(deadline))
        elif job.preparing and now - job.last_interrupt > INTERRUPT_EVERY_SECONDS:
            job.last_interrupt = now
            job.process.send_signal(INTERRUPT)

    def _recover(self, job: Job, outcome: Outcome) -> None:
        """Starts a dead job again without the contender that it died in."""
        self._running.remove(job)
        assignment, measurement = job.task.assignment, job.task.measurement
        if job.preparing is None:
            measurement.error = outcome.reason
            self._record(measurement)
            return
        measurement.outcomes[job.preparing] = outcome
        others = [name for name in assignment.contenders if name != job.preparing]
        self._queue.appendleft(Task(replace(assignment, contenders=others), measurement))

    def _time(self, job: Job) -> None:
        measurement = job.task.measurement
        began = time.monotonic()
        timings = {}
        with processes.paused([other.process.pid for other in self._running], job.process.pid):
            time.sleep(DRAIN_SECONDS)
            try:
                job.connection.send("go")
                if job.connection.poll(TIMING_LIMIT_SECONDS[job.task.assignment.device]):
                    _, timings = job.connection.recv()
                    measurement.error = None if timings else "no contender was ready"
                else:
                    measurement.error = "timing passed the time limit"
            except (EOFError, OSError):
                measurement.error = "the process died while it was being timed: see the log"
        self._paused_seconds += time.monotonic() - began

        for name, timing in timings.items():
            measurement.outcomes[name].seconds = timing.seconds
            measurement.outcomes[name].spread = timing.spread
        self._record(measurement)
        job.close(EXIT_SECONDS)  # before the next timing, which its teardown would disturb
        self._running.remove(job)


def _death(job: Job) -> str:
    return f"the process ended with status {job.process.returncode}: see the log"
