"""When a race may take its steps: at once, or in the background between the user's calls."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from autofuse._tuning.process import Worker, signal_group

#: The steps that run nothing at full size, and so can overlap the user's work.
_BUILD_STEPS = ("open", "build", "load", "close")
#: A race that gets no turn for this long ends, since its worker holds memory.
IDLE_SECONDS = 30.0
#: After one step, the next is asked for within this time.
_GAP_SECONDS = 0.02


class Stopped(Exception):
    """The race must end here. What it has saved so far stands."""


class Pace:
    """Every step at once, for a user who is waiting for the result."""

    is_background = False

    def may_start(self, build_seconds: float, timing_seconds: float) -> bool:
        """Whether a candidate that is expected to cost this much gets its turn now."""
        return True

    @contextlib.contextmanager
    def step(self, name: str, worker: Worker) -> Iterator[None]:
        yield


class Background(Pace):
    """A race on a thread of its own, which only talks to the worker and to the cache.

    Whatever needs idle cores waits until the user's thread calls `lend`.
    """

    is_background = True

    def __init__(self, work: Callable[[Pace], Any], may_start: Callable[..., bool]) -> None:
        self.may_start = may_start  # type: ignore[method-assign]
        self.is_done, self.error = False, None
        self._changed = threading.Condition()
        self._worker: Worker | None = None
        self._is_building = self._wants_turn = self._has_turn = self._is_stopped = False
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="autofuse-race", daemon=True
        )
        self._thread.start()

    def _run(self, work: Callable[[Pace], Any]) -> None:
        try:
            with contextlib.suppress(Stopped):
                work(self)
        except Exception as error:
            self.error = error  # type: ignore[assignment]
        finally:
            with self._changed:
                self.is_done = True
                self._changed.notify_all()

    @contextlib.contextmanager
    def step(self, name: str, worker: Worker) -> Iterator[None]:
        with self._changed:
            self._worker, self._is_building = worker, name in _BUILD_STEPS
            self._wants_turn = not self._is_building
            self._changed.notify_all()
            may_go = self._changed.wait_for(
                lambda: self._is_building or self._has_turn or self._is_stopped, IDLE_SECONDS
            )
            self._is_stopped |= not may_go
        try:
            if self._is_stopped:
                raise Stopped
            yield
        finally:
            with self._changed:
                self._is_building = self._wants_turn = self._has_turn = False
                self._changed.notify_all()
            if self._is_stopped:  # whatever the step came to, such as a worker that `stop` killed
                raise Stopped

    def lend(self, seconds: float, to_builds: bool) -> None:
        """Leave the machine to the race for about this long, or until it has no use for it."""
        end = time.monotonic() + seconds
        with self._changed:
            while not self.is_done and (left := end - time.monotonic()) > 0:
                if self._wants_turn:
                    self._has_turn = True
                    self._changed.notify_all()
                    self._wait_out_turn()
                    self._changed.wait_for(self._has_a_step, _GAP_SECONDS)
                elif self._is_building and to_builds:
                    self._changed.wait_for(lambda: not self._is_building, left)
                    self._changed.wait_for(self._has_a_step, _GAP_SECONDS)
                else:
                    return

    def _has_a_step(self) -> bool:
        return self._wants_turn or self._is_building or self.is_done

    def _wait_out_turn(self) -> None:
        try:
            self._changed.wait_for(lambda: not self._has_turn or self.is_done)
        except BaseException:  # after Ctrl-C the user's work would spoil the timing
            self._is_stopped = True
            raise

    def stop(self) -> None:
        with self._changed:
            self._is_stopped, worker = True, self._worker
            self._changed.notify_all()
        if worker and not self.is_done:  # or it is only waiting for another process's race
            if not worker.has_left:
                signal_group(worker.pid, signal.SIGKILL)
            self._thread.join(1)
