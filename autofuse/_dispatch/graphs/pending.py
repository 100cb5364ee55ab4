"""A race that is not finished. It goes on in the background, or at once when the user asks.

    first call        later calls                                  report()
    first kernel ──►  check_in(): give the background race some ──► finish(): all the rest
                      of the time that the calls have earned

Calls *earn* tuning time: a fixed share of their own. So a short run never waits for a race. The
race holds samples of the inputs and never the user's tensors.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from autofuse import _torch
from autofuse._backends import REGISTRY
from autofuse._cache import store
from autofuse._cache.claim import Claim
from autofuse._cache.entry import Damaged, Entry
from autofuse._cache.keys import Key
from autofuse._dispatch.graphs.request import GraphRequest
from autofuse._dispatch.graphs.winners import Winner, digest_of
from autofuse._options import Options, mode, strict
from autofuse._report import Origin, Report, Trial

if TYPE_CHECKING:
    from autofuse._tuning.background import Background, RaceControl

#: The share of the function's time that tuning may take. Builds at low priority slow the calls a
#: little too, which makes about 10%.
SHARE = 0.08
CHECK_IN_SECONDS = 0.1
#: The seconds to start a worker, and the calls of eager that checking and timing a candidate take.
WORKER_SECONDS, EAGER_CALLS = 3.0, 25
#: The copies of the inputs that the worker's checks hold at once.
_INPUT_COPIES = 12
#: Starts that come to nothing, as where no worker can open the GPU, before this run gives up.
_MOST_FAILED_STARTS = 3
#: Less is not worth a write to the cache at exit.
_WORTH_SAVING_SECONDS = 0.01

_all: weakref.WeakSet[PendingRace] = weakref.WeakSet()
#: One race at a time, since two would spoil each other's timings.
_running: list[PendingRace] = []
_checking_in = _torch.ForkSafeLock()


class PendingRace:
    def __init__(
        self,
        key: Key,
        request: GraphRequest,
        options: Options,
        standing: tuple[Winner, str, Origin],
        on_result: Callable[[PendingRace], None],
    ) -> None:
        """`standing` is the winner so far, its entry's checksum, and where it came from."""
        self.winner, self.checksum, self.source = standing
        self._key, self._call, self._digest = key, request.call, request.digest
        self._device, self._on_result = request.device, on_result
        self._options = dataclasses.replace(options, budget=request.budget)
        from autofuse._tuning.samples import SavedCall  # a finished race imports no tuning

        with _torch.tuning_state():
            self._saved = SavedCall.of(self.winner.graph, request.inputs)
        #: Whether the user has asked for the result, and so accepts a change in rounding.
        self.was_asked = False
        #: Whether the winner has changed since the calls were given their runner.
        self.has_news = False
        self._background: Background | None = None
        #: The winner when the background race began, and the one that serves calls.
        self._before = self.served = self.winner
        self._is_over, self._failed_starts = self._saved is None, 0
        self._seconds, self._eager_seconds = self.winner.seconds()
        #: Tuning may take the smaller of these: the seconds that all runs have earned and not used,
        #: and those by which this run is ahead of eager.
        self._earned = self._stored_earned = self.winner.earned_seconds
        self._ahead_of_eager = 0.0
        self._started = self._checked_in = time.monotonic()
        #: The hot path counts this down, and then calls `check_in`.
        self.calls_left = self._calls = max(1, round(CHECK_IN_SECONDS / self._seconds))
        _all.add(self)

    def report(self) -> Report:
        return self.winner.report(self.source, self._call)

    def check_in(self) -> None:
        """Called between the user's calls, about ten times a second."""
        self._earn()
        if self._is_over or _torch.is_capturing() or mode() != "tune":
            return
        if not _checking_in.current.acquire(blocking=False):  # another of the user's threads is
            return
        try:
            if not self._background and self._may_begin():
                self._begin()
            if self._background:
                self._give_time(self._background)
        except Exception:  # the call does not depend on it
            self._is_over = True
            if strict():
                raise
        finally:
            _checking_in.current.release()

    def _earn(self) -> None:
        now, calls = time.monotonic(), self._calls - self.calls_left
        spent = min(calls * self._seconds, now - self._checked_in)
        self._earned += SHARE * spent
        self._ahead_of_eager += spent * ((1 + SHARE) * self._eager_seconds / self._seconds - 1)
        self.calls_left, self._checked_in = self._calls, now

    def _may_begin(self) -> bool:
        _running[:] = [
            race for race in _running if race._background and not race._background.is_done
        ]
        names = self.winner.to_race_in_background()
        if _running or not names or self._earned < EAGER_CALLS * self._eager_seconds:
            return False
        build_seconds = WORKER_SECONDS + min(REGISTRY[name].build_seconds for name in names)
        # In this order, so that a short run imports nothing.
        if max(self._earned, time.monotonic() - self._started) < build_seconds:
            return False
        from autofuse._tuning import resources

        timing_seconds = 1 + EAGER_CALLS * self._eager_seconds
        may_start = self._may_start(build_seconds, timing_seconds)
        return may_start and resources.has_memory(self.winner.graph, self._device, _INPUT_COPIES)

    @functools.cached_property
    def _has_spare_core(self) -> bool:
        from autofuse._tuning import resources

        return resources.has_spare_core(self.winner.graph, self._device)

    def _may_start(self, build_seconds: float, timing_seconds: float) -> bool:
        """Whether a candidate's turn is affordable.

        A build on a spare core is free if the run outlasts it, which is likely once the run has
        already lasted that long.
        """
        is_free = self._has_spare_core and time.monotonic() - self._started >= build_seconds
        return min(self._earned, self._ahead_of_eager) >= timing_seconds + build_seconds * (
            not is_free
        )

    def _begin(self) -> None:
        from autofuse._dispatch.graphs import tune  # noqa: F401  # a thread's import would slow the calls
        from autofuse._tuning.background import Background

        _running.append(self)
        self._before = self.winner
        self._background = Background(self._race_in_turn, self._may_start)

    def _race_in_turn(self, control: RaceControl) -> None:
        with Claim(self._key, budget=1e6, name=f"{self._digest[:16]}-") as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                if self._follow_cache():
                    return
            self._race(control, self.winner.to_race_in_background(), budget=1e6)

    def _race(self, control: RaceControl, names: tuple[str, ...], budget: float) -> None:
        from autofuse._dispatch.graphs.tune import race_saved_call
        from autofuse._tuning.background import Stopped

        def save(winner: Winner) -> None:
            if not self._publish(winner):
                raise Stopped

        assert self._saved is not None
        options = dataclasses.replace(self._options, budget=budget)
        earlier = dataclasses.replace(self.winner, unfinished=names)
        race_saved_call(self._saved, self._device, options, earlier, control, save)

    def _give_time(self, background: Background) -> None:
        if (seconds := min(self._earned, self._ahead_of_eager)) > 0 and not background.is_done:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            start = time.monotonic()
            background.give_time(seconds, to_builds=not self._has_spare_core)
            self._checked_in = time.monotonic()
            self._earned -= self._checked_in - start
            self._ahead_of_eager -= self._checked_in - start
        if background.is_done:
            self._background = None
            self._failed_starts += self.winner is self._before
            # What was tried and is still open waits for another run.
            has_failed = background.error or self._failed_starts >= _MOST_FAILED_STARTS
            self._is_over = bool(has_failed) or not self.winner.is_waiting()
            if background.error:
                raise background.error
            if self.winner is not self._before:
                self._announce()

    def finish(self, budget: float) -> None:
        """Race what is left, in these seconds."""
        if self._saved and budget > 0 and self.winner.to_race(self._options.budget):
            self._stop()
            with Claim(self._key, budget) as claim, _torch.safe_after_fork():
                while not claim.our_turn:
                    claim.take_or_wait()
                    self._follow_cache()
                if names := self.winner.to_race(self._options.budget):
                    self._finish_here(names, min(budget, self._options.budget))
            self._is_over = True
        self.was_asked = True
        if self.has_news or self.winner.trials != self.served.trials:
            self._announce()

    def _finish_here(self, names: tuple[str, ...], budget: float) -> None:
        from autofuse._dispatch.graphs.tune import tune_saved_call
        from autofuse._tuning.background import RaceControl, Stopped

        assert self._saved is not None
        if not self._saved.suits_this_process(self.winner.graph):
            with contextlib.suppress(Stopped):
                return self._race(RaceControl(), names, budget)
            return None
        options = dataclasses.replace(self._options, budget=budget)
        earlier = dataclasses.replace(self.winner, unfinished=names)
        winner = tune_saved_call(self._saved, self._call, self._device, options, earlier)
        # A race in another process's background may have moved on meanwhile.
        while not self._publish(winner) and self.winner.is_waiting():
            pass
        return None

    def disprove(self, trials: Sequence[Trial]) -> None:
        """The new winner has failed on the real inputs, so the previous one stays."""
        self._publish(self.served.with_disproved(trials))
        self.has_news, self._is_over = False, False

    def _announce(self) -> None:
        self.has_news = True
        self._on_result(self)

    def _publish(self, winner: Winner) -> bool:
        """Store it. False if another process has changed the entry, which is then adopted."""
        # The budget that the user set, and not this race's share of it.
        budget = winner.exhausted_budget and self._options.budget
        winner = dataclasses.replace(winner, earned_seconds=self._earned, exhausted_budget=budget)
        entry, parts = winner.to_entry(self._key, self._call)
        standing = store.publish_or_warn(entry, parts, replacing=[self.checksum])
        if standing.checksum != entry.checksum and self._adopt(standing):
            return False
        self.winner, self.checksum, self.source = winner, entry.checksum, "tuned"
        self._stored_earned, self.has_news = winner.earned_seconds, True
        return True

    def _follow_cache(self) -> bool:
        """Whether another process has taken the race further."""
        for entry in store.find(self._key):
            if (digest_of(entry), entry.content["threads"]) == (self._digest, self.winner.threads):
                trials = self.winner.trials
                return (
                    entry.checksum != self.checksum
                    and self._adopt(entry)
                    and self.winner.trials != trials
                )
        return False

    def _adopt(self, entry: Entry) -> bool:
        with contextlib.suppress(Damaged, OSError):
            self.winner, self.checksum, self.source = Winner.read(entry), entry.checksum, "cache"
            self.has_news = True
            return True
        return False

    def _stop(self) -> None:
        background, self._background = self._background, None
        if background:
            background.stop()

    def _close(self) -> None:
        self._stop()
        self._earn()
        has_changed = abs(self._earned - self._stored_earned) > _WORTH_SAVING_SECONDS
        if has_changed and self.winner.to_race_in_background() and mode() == "tune":
            with contextlib.suppress(OSError):
                winner = dataclasses.replace(self.winner, earned_seconds=self._earned)
                store.publish(*winner.to_entry(self._key, self._call), replacing=[self.checksum])


@atexit.register
def _close_all() -> None:
    for race in list(_all):
        race._close()


def _forget_after_fork() -> None:
    """The thread stayed with the parent, which goes on with the race."""
    for race in _all:
        race._background, race._is_over = None, True
    _all.clear()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
