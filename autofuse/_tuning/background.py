"""Controls when a race runs its steps: at once, or in the background between the user's calls."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from autofuse._tuning.process import Worker

#: These steps take no timings and run nothing at full size, so they can overlap the user's calls.
_BUILD_STEPS = ("open", "build", "load", "close")
#: A race that is given no time for this long ends, because its worker holds memory.
IDLE_SECONDS = 30.0
#: How long the user's thread waits, after one step, for the race to ask for the next.
_GAP_SECONDS = 0.02


class Stopped(Exception):
    """The race must end now. The results that it has saved so far remain valid."""


class RaceControl:
    """Lets every step run at once, for a user who is waiting for the result."""

    is_background = False

    def may_start(self, build_seconds: float, timing_seconds: float) -> bool:
        """Whether a candidate that is expected to take this long may have its turn now."""
        return True

    @contextlib.contextmanager
    def step(self, name: str, worker: Worker) -> Iterator[None]:
        """The WorkerClient runs each step inside this context."""
        yield


class Background(RaceControl):
    """Runs a race on its own thread, which only talks to the worker and to the cache.

    Builds overlap the user's calls. Verifying and timing need an idle machine, so those steps wait
    until the user's thread pauses for them in `give_time`.
    """

    is_background = True

    def __init__(
        self, work: Callable[[RaceControl], object], may_start: Callable[[float, float], bool]
    ) -> None:
        self.may_start = may_start  # type: ignore[assignment]
        self.is_done = False
        self.error: Exception | None = None
        self._changed = threading.Condition()
        self._worker: Worker | None = None
        self._is_building = self._wants_turn = self._has_turn = self._is_stopped = False
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="autofuse-race", daemon=True
        )
        self._thread.start()

    def _run(self, work: Callable[[RaceControl], object]) -> None:
        try:
            with contextlib.suppress(Stopped):
                work(self)
        except Exception as error:
            self.error = error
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
            if self._is_stopped:  # or a worker that `stop` killed would count as a crash
                raise Stopped

    def give_time(self, seconds: float, to_builds: bool) -> None:
        """Pause the calling thread for about this long, or until the race has no step to run.

        With `to_builds` it also pauses during builds, for a machine that has no spare core.
        """
        end = time.monotonic() + seconds
        with self._changed:
            while not self.is_done and (left := end - time.monotonic()) > 0:
                if self._wants_turn:
                    self._has_turn = True
                    self._changed.notify_all()
                    self._wait_for_step_to_end()
                    self._changed.wait_for(self._has_a_step, _GAP_SECONDS)
                elif self._is_building and to_builds:
                    self._changed.wait_for(lambda: not self._is_building, left)
                    self._changed.wait_for(self._has_a_step, _GAP_SECONDS)
                else:
                    return

    def _has_a_step(self) -> bool:
        return self._wants_turn or self._is_building or self.is_done

    def _wait_for_step_to_end(self) -> None:
        try:
            self._changed.wait_for(lambda: not self._has_turn or self.is_done)
        except BaseException:  # after Ctrl-C the user's code runs again, and disturbs the timing
            self._is_stopped = True
            raise

    def stop(self) -> None:
        with self._changed:
            self._is_stopped, worker = True, self._worker
            self._changed.notify_all()
        # Without a worker, the thread is only waiting for another process to finish its race.
        if worker and not self.is_done:
            if worker.is_alive:
                worker.kill()
            self._thread.join(1)
