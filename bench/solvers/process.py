"""A trial's process, seen from outside: it may crash or hang without ending the run."""

import multiprocessing
import os
import time
from concurrent import futures
from typing import Any

from bench import processes
from bench.results import Measurement, Outcome
from bench.solvers import trial


class TrialProcess:
    """Starts preparing at once. The outcome lands in `row`."""

    def __init__(
        self, row: Measurement, contender: str, device: str, tuning: dict[str, Any], limit: float
    ) -> None:
        self.row, self.contender = row, contender
        self._device, self._limit = device, limit
        self._deadline = time.monotonic() + limit
        self._executor = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._executor.submit(os.getpid)
        self._task: futures.Future[Any] = self._executor.submit(
            trial.prepare, row.case, row.n, device, contender, tuning
        )
        self._is_open = True

    def wait_until_prepared(self) -> None:
        if outcome := self._result(self._deadline - time.monotonic()):
            self.row.outcomes[self.contender] = outcome
            self.row.dtype = outcome.details.pop("dtype", self.row.dtype)

    def time(self) -> None:
        if not self._is_open:
            return
        self._task = self._executor.submit(trial.time_prepared, self._device)
        timings = self._result(self._limit)
        # Each process times eager too. The figure to keep is the one interleaved with autofuse's.
        for name, timing in (timings or {}).items():
            outcome = self.row.outcomes.setdefault(name, Outcome("ok"))
            if outcome.seconds is None or self.contender == "autofuse":
                outcome.seconds, outcome.spread = timing.seconds, timing.spread

    def close(self) -> None:
        if not self._task.done() and not self._pid.exception():
            processes.kill(processes.family(self._pid.result()))
        self._is_open = False
        self._executor.shutdown()

    def _result(self, seconds: float) -> Any:
        try:
            return self._task.result(max(seconds, 0))
        except futures.TimeoutError:
            outcome = Outcome("timeout", f"passed the limit of {self._limit:g} s")
        except Exception as error:
            outcome = Outcome.failed(error)
        self.row.outcomes[self.contender] = outcome
        self.close()
        return None
