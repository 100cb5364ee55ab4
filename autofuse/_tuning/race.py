"""The order of the race, its budget and its result. It knows no backend by name but eager."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofuse._backends import EAGER, REGISTRY
from autofuse._backends.protocol import LOADS_FASTER, Artifact, Job
from autofuse._options import Options
from autofuse._report import Trial
from autofuse._tuning.arena import save_artifact, saved_artifact
from autofuse._tuning.timing import MARGIN, Timing
from autofuse._tuning.venue import Lost, Venue
from autofuse._verdict import Limits

#: The race ends when the leader takes no more than this many times a copy of the same bytes.
NEAR_FLOOR = 1.08
#: A compiler that is this many times slower than the leader gets no more of the budget.
HOPELESS = 1.5
#: Eager is the reference, so the budget does not cut it short.
_EAGER_SECONDS = 3600
_LIMITS_SECONDS = 60
OUT_OF_BUDGET = "the budget ran out"
#: These say more about the moment than about the candidate, so a larger budget tries it again.
_PASSING_TROUBLE = ("out of memory", "signal 9,", "No space left")


@dataclass(frozen=True)
class Outcome:
    #: Eager first.
    trials: list[Trial]
    #: The candidates that are right, each with its best build: the winner, then the rest by time.
    ranking: list[tuple[str, Artifact]]
    #: The candidates of which a larger budget would have tried more.
    unfinished: tuple[str, ...]
    limits: Limits | None = None


@dataclass(frozen=True)
class _Build:
    name: str
    number: int
    deviation: float = 0.0
    #: Its time as a multiple of eager's. Each duel measures a ratio, which drift does not affect.
    relative: float = 1.0
    spread: float = 0.0


def race(
    job: Job,
    options: Options,
    announce: Callable[[str], None] = lambda name: None,
    earlier: Outcome | None = None,
) -> Outcome:
    """After an `earlier` race, only its unfinished candidates are built, to meet its best."""
    with (
        tempfile.TemporaryDirectory(prefix="autofuse-race-") as folder,
        Venue(job, options.tolerance, Path(folder)) as venue,
    ):
        return _Race(venue, options, Path(folder)).run(announce, earlier)


class _Race:
    def __init__(self, venue: Venue, options: Options, folder: Path) -> None:
        self._venue, self._options, self._folder = venue, options, folder
        self._numbers = itertools.count()
        self._leader = _Build(EAGER, next(self._numbers))
        self._best = {EAGER: self._leader}
        self._losses: dict[str, Lost] = {}
        self._eager_seconds = self._floor = 0.0
        self._deadline = self._limit = 0.0
        self._unfinished: list[str] = []
        self._limits: Limits | None = None
        self._has_tried_limits = False

    def run(self, announce: Callable[[str], None], earlier: Outcome | None) -> Outcome:
        names = self._options.candidates or tuple(REGISTRY)
        announce(EAGER)
        self._venue.open()
        self._deadline = time.monotonic() + self._options.budget
        try:
            self._time_eager()
        except Lost as loss:
            # Memory that the user's process has in reserve is of no use to the worker.
            if "out of memory" not in loss.reason or not self._venue.move_in_process():
                raise
            self._time_eager()
        settled = self._resume(earlier) if earlier else {}
        for name in names[1:]:
            if name in settled:
                continue
            announce(name)
            try:
                self._enter(name)
            except Lost as loss:
                self._losses[name] = loss
                if any(words in loss.reason for words in _PASSING_TROUBLE):
                    self._unfinished.append(name)
        others = sorted(self._best.values(), key=lambda build: build.relative)
        ranking = [self._leader, *(build for build in others if build.name != self._leader.name)]
        self._measure_limits()
        return Outcome(
            trials=[
                settled[name] if name in settled and name not in self._best else self._trial(name)
                for name in names
            ],
            ranking=[(b.name, saved_artifact(self._folder, b.number)) for b in ranking],
            unfinished=tuple(self._unfinished),
            limits=self._limits,
        )

    def _ask(self, step: str, *arguments: Any) -> Any:
        return self._venue.ask(step, *arguments, seconds=self._limit - time.monotonic())

    def _time_eager(self) -> None:
        self._limit = time.monotonic() + _EAGER_SECONDS
        for step in ("build", "load"):
            self._ask(step, self._leader.number, REGISTRY[EAGER].location)
        self._eager_seconds, spread = self._ask("time", self._leader.number)
        self._leader = self._best[EAGER] = dataclasses.replace(self._leader, spread=spread)
        self._floor = self._ask("floor")

    def _is_at_floor(self) -> bool:
        return self._leader.relative * self._eager_seconds <= NEAR_FLOOR * self._floor

    def _measure_limits(self) -> None:
        """Once, and outside the budget. They only explain, so the race can do without them."""
        if not self._has_tried_limits:
            self._has_tried_limits, start = True, time.monotonic()
            with contextlib.suppress(Lost, TimeoutError):
                self._venue.open()
                found = self._venue.ask("limits", not self._is_at_floor(), seconds=_LIMITS_SECONDS)
                self._limits = Limits(**found)
            self._deadline += time.monotonic() - start

    def _resume(self, earlier: Outcome) -> dict[str, Trial]:
        """Enter the earlier race's best builds, and return the trials that need no repeating."""
        settled = {t.name: t for t in earlier.trials if t.name not in earlier.unfinished}
        for name, artifact in earlier.ranking:
            if name == EAGER:
                continue
            save_artifact(self._folder, number := next(self._numbers), artifact)
            try:
                self._venue.open()
                self._ask("load", number, REGISTRY[name].location)
                self._challenge(_Build(name, number, self._ask("verify", number)))
            except Lost:
                settled.pop(name, None)
        return settled

    def _enter(self, name: str) -> None:
        """Race each of a candidate's builds against the leader."""
        candidate = REGISTRY[name]
        if self._options.candidates is None:  # whoever names candidates wants to see them all
            if self._is_at_floor():
                raise Lost("skipped", f"{self._leader.name} is already as fast as a copy")
            if self._is_hopeless(candidate.refines):
                raise Lost("skipped", f"{candidate.refines} is far behind")
        if time.monotonic() >= self._deadline:
            self._unfinished.append(name)
            raise Lost("skipped", OUT_OF_BUDGET)
        self._venue.open()
        if candidate.slow_to_build:  # it may well take the worker down with it
            self._measure_limits()
            self._venue.open()
        start = time.monotonic()
        left = self._deadline - start
        self._limit = self._deadline if candidate.slow_to_build else start + left / 2
        try:
            while self._ask("build", number := next(self._numbers), candidate.location):
                self._ask("load", number, candidate.location)
                self._challenge(_Build(name, number, self._ask("verify", number)))
                if candidate.slow_to_build and self._is_hopeless(name):
                    break
        except TimeoutError:
            self._unfinished.append(name)
            if candidate.slow_to_build:
                raise Lost("skipped", OUT_OF_BUDGET) from None
            raise Lost(
                "failed", f"it did not finish in {left / 2:.1f} s, half the budget left"
            ) from None

    def _is_hopeless(self, name: str | None) -> bool:
        return name in self._best and self._best[name].relative > HOPELESS * self._leader.relative

    def _challenge(self, build: _Build) -> None:
        leader = self._leader
        self._ask("load", leader.number, REGISTRY[leader.name].location)  # a new worker lacks it
        *timings, ratio, wins = self._ask("duel", leader.number, build.number)
        leading, challenging = (Timing(*timing) for timing in timings)
        self._eager_seconds = leading.seconds / leader.relative
        build = dataclasses.replace(
            build, relative=leader.relative * ratio, spread=challenging.spread
        )
        if build.name == leader.name:  # nobody is displaced, so the median is evidence enough
            loads_faster = saved_artifact(self._folder, build.number).details.get(LOADS_FASTER)
            wins = ratio < (1 + MARGIN if loads_faster else 1 - MARGIN)
        if wins:
            self._leader = self._best[build.name] = build
        elif build.name != leader.name:
            rivals = (self._best.get(build.name, build), build)
            self._best[build.name] = min(rivals, key=lambda rival: rival.relative)

    def _trial(self, name: str) -> Trial:
        build, loss = self._best.get(name), self._losses.get(name)
        if build is None:
            loss = loss or Lost("unavailable", "it has no build for this graph")
            return Trial(name, loss.status, deviation=loss.deviation, reason=loss.reason)
        note = f"another of its builds lost: {loss.reason}" if loss else None
        seconds = build.relative * self._eager_seconds
        return Trial(name, "ok", seconds, build.deviation, note, build.spread)
