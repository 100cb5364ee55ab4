"""The order of the race, its budget and its result. It knows no backend by name but eager."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autofuse._backends import EAGER, REGISTRY, Candidate, entrants
from autofuse._backends.protocol import LOADS_FASTER, SCHEDULE, Artifact, Job
from autofuse._graph.graph import Graph
from autofuse._options import Options
from autofuse._report import NOT_YET, Trial
from autofuse._tuning import head_start, process, rest
from autofuse._tuning.candidate_runner import save_artifact, saved_artifact
from autofuse._tuning.pace import Pace
from autofuse._tuning.samples import SavedCall
from autofuse._tuning.timing import MARGIN, Timing
from autofuse._tuning.work import may_have_products
from autofuse._tuning.worker_client import CandidateRejected, WorkerClient
from autofuse._verdict import Limits

#: No variant is tried once the leader takes no more than this many times a copy of the same bytes.
NEAR_FLOOR = 1.08
#: A compiler that is this many times slower than the leader gets no more of the budget.
HOPELESS = 1.5
#: No flag, CUDA graph or slight fusion makes up for being this many times slower than the leader.
BEYOND_VARIANTS = 8
#: A build that gives up eager's rounding must be this many times as fast as one that keeps it.
WORTH_CONTRACTING = 1.1
#: A leader that takes this many times as long as in its last duel has been disturbed.
_HELD_UP = 2
#: The host works while the GPU does, so with less than this share of a call it costs nothing.
_HOST_BOUND = 0.8
#: Eager is the reference, so the budget does not cut it short.
_EAGER_SECONDS = 3600
_LIMITS_SECONDS = 60
#: As many as checking and timing one candidate take. One step that takes far longer has hung.
_EAGER_CALLS, _HUNG_CALLS, _HUNG_SECONDS = 10, 100, 30
OUT_OF_BUDGET = "the budget ran out"
#: These say more about the moment than about the candidate, so a larger budget tries it again.
_PASSING_TROUBLE = ("out of memory", "signal 9,", "No space left")


@dataclass(frozen=True)
class RaceResult:
    #: Eager first.
    trials: list[Trial]
    #: The candidates that are right, each with its best build: the winner, then the rest by time.
    ranking: list[tuple[str, Artifact]]
    #: The candidates of which a larger budget would have tried more.
    unfinished: tuple[str, ...]
    limits: Limits | None = None
    #: Whether some of those have not had their turn yet.
    is_waiting: bool = False
    #: Whether other programs disturbed most of its timings.
    was_busy: bool = False


@dataclass(frozen=True)
class _Build:
    name: str
    number: int
    deviation: float = 0.0
    #: Its time as a multiple of eager's. Each duel measures a ratio, which drift does not affect.
    relative: float = 1.0
    spread: float = 0.0


def start_workers(graph: Graph, device: torch.device, names: Sequence[str]) -> None:
    """For a race of these candidates that is about to be run."""
    wants_two = _worth_a_head_start(names, graph) is not None
    has_room = head_start.has_spare_core(graph, device) and head_start.has_memory(graph, device)
    process.start_early(2 if wants_two and has_room else 1)


def race(
    job: Job,
    options: Options,
    announce: Callable[[str], None] = lambda name: None,
    earlier: RaceResult | None = None,
    saved: SavedCall | None = None,
    pace: Pace | None = None,
    on_progress: Callable[[RaceResult], None] = lambda outcome: None,
) -> RaceResult:
    """After an `earlier` race, only its unfinished candidates are built, to meet its best."""
    pace = pace or Pace()
    with (
        tempfile.TemporaryDirectory(prefix="autofuse-race-") as folder,
        WorkerClient(job, options.tolerance, Path(folder), pace, saved) as venue,
    ):
        started = _Race(venue, job.graph, options, Path(folder), announce, pace)
        return started.run(earlier, on_progress)


def _worth_a_head_start(names: Sequence[str], graph: Graph) -> str | None:
    """The first slow build, if others come before it.

    A build may time the ways to do a matrix product, and then it needs the machine to itself.
    """
    slow = next((name for name in names if REGISTRY[name].slow_to_build), None)
    if slow is None or slow == names[0] or REGISTRY[slow].varies or REGISTRY[slow].refines:
        return None
    return None if may_have_products(graph) else slow


class _Race:
    def __init__(
        self,
        venue: WorkerClient,
        graph: Graph,
        options: Options,
        folder: Path,
        announce: Callable[[str], None],
        pace: Pace,
    ) -> None:
        self._venue, self._graph, self._options, self._folder = venue, graph, options, folder
        self._announce, self._pace = announce, pace
        self._busy: list[bool] = []
        self._waiting: list[str] = []
        #: Lossy builds, in a race that does not allow them.
        self._barred: dict[str, _Build] = {}
        #: Builds that are right to rounding, but disturb a state of rest. They are only timed.
        self._not_at_rest: dict[str, _Build] = {}
        self._numbers = itertools.count()
        #: The number of the build that a second worker is making, by its candidate.
        self._ahead: dict[str, int] = {}
        self._leader = _Build(EAGER, next(self._numbers))
        self._best = {EAGER: self._leader}
        self._losses: dict[str, CandidateRejected] = {}
        self._eager_seconds = self._floor = 0.0
        self._deadline = self._limit = 0.0
        self._unfinished: list[str] = []
        self._limits: Limits | None = None
        self._has_tried_limits = self._has_retimed_floor = False

    def run(
        self, earlier: RaceResult | None, on_progress: Callable[[RaceResult], None]
    ) -> RaceResult:
        names = entrants(self._graph, self._options.candidates)
        self._announce(EAGER)
        open_names = [name for name in names[1:] if not earlier or name in earlier.unfinished]
        slow = None if self._pace.is_background else _worth_a_head_start(open_names, self._graph)
        if slow and self._venue.build_ahead(number := next(self._numbers), REGISTRY[slow].location):
            self._ahead[slow] = number
        self._venue.open()
        self._deadline = time.monotonic() + self._options.budget
        try:
            self._time_eager()
        except CandidateRejected as loss:
            # Memory that the user's process has in reserve is of no use to the worker.
            if "out of memory" not in loss.reason or not self._venue.move_in_process():
                raise
            self._time_eager()
        settled = self._resume(earlier) if earlier else {}
        self._waiting = [name for name in names[1:] if name not in settled]
        # One turn in any case, or the cost of starting the worker could be paid again and again.
        turns = self._affordable() or sorted(self._waiting, key=lambda n: REGISTRY[n].build_seconds)
        while turns:
            self._take_turn(turns[0])
            on_progress(self._outcome(names, settled))
            turns = self._affordable()
        if not self._waiting:
            self._measure_limits()
        return self._outcome(names, settled)

    def _affordable(self) -> list[str]:
        """Of the candidates that wait, in the order of their turns."""
        timing_seconds = 1 + _EAGER_CALLS * self._eager_seconds
        names = sorted(self._waiting, key=self._comes_last)
        return [n for n in names if self._pace.may_start(REGISTRY[n].build_seconds, timing_seconds)]

    def _comes_last(self, name: str) -> bool:
        """On a long graph these can use up the budget before the stronger fusers' turns."""
        candidate = REGISTRY[name]
        is_long = len(self._graph.nodes) > candidate.most_nodes_built_quickly
        return (candidate.stays_near_eager or is_long) and self._is_hopeless(EAGER, BEYOND_VARIANTS)

    def _outcome(self, names: Sequence[str], settled: dict[str, Trial]) -> RaceResult:
        others = sorted(self._best.values(), key=lambda build: build.relative)
        ranking = [self._leader, *(build for build in others if build.name != self._leader.name)]
        return RaceResult(
            trials=[
                settled[name] if name in settled and name not in self._best else self._trial(name)
                for name in names
            ],
            ranking=[(b.name, saved_artifact(self._folder, b.number)) for b in ranking],
            unfinished=tuple(dict.fromkeys([*self._unfinished, *self._waiting])),
            limits=self._limits,
            is_waiting=bool(self._waiting),
            was_busy=sum(self._busy) > len(self._busy) / 2,
        )

    def _take_turn(self, name: str) -> None:
        self._waiting.remove(name)
        self._announce(name)
        try:
            self._enter(name)
        except CandidateRejected as loss:
            self._losses[name] = loss
            if _is_passing(loss):
                self._unfinished.append(name)

    def _ask(self, step: str, *arguments: Any) -> Any:
        seconds = self._limit - time.monotonic()
        if self._pace.is_background and self._eager_seconds and step not in ("build", "load"):
            seconds = _HUNG_SECONDS + _HUNG_CALLS * self._eager_seconds  # the user waits for it
        return self._venue.ask(step, *arguments, seconds=seconds)

    def _time_eager(self) -> None:
        self._limit = time.monotonic() + _EAGER_SECONDS
        for step in ("build", "load"):
            self._ask(step, self._leader.number, REGISTRY[EAGER].location)
        self._eager_seconds, spread = self._ask("time", self._leader.number)
        self._leader = self._best[EAGER] = dataclasses.replace(self._leader, spread=spread)
        self._floor = self._ask("floor")

    def _is_at_floor(self) -> bool:
        return self._leader.relative * self._eager_seconds <= NEAR_FLOOR * self._floor

    def _floor_holds(self) -> bool:
        """A copy that was timed in a busy moment must not rule a candidate out."""
        if not self._has_retimed_floor:
            self._has_retimed_floor = True
            self._venue.open()
            self._floor = min(self._floor, self._venue.ask("floor", seconds=_EAGER_SECONDS))
        return self._is_at_floor()

    def _measure_limits(self) -> None:
        """Once, and outside the budget. They only explain, so the race can do without them."""
        if not self._has_tried_limits:
            self._has_tried_limits, start = True, time.monotonic()
            with contextlib.suppress(CandidateRejected, TimeoutError):
                self._venue.open()
                found = self._venue.ask("limits", not self._is_at_floor(), seconds=_LIMITS_SECONDS)
                self._limits = Limits(**found)
            self._deadline += time.monotonic() - start

    def _resume(self, earlier: RaceResult) -> dict[str, Trial]:
        """Enter the earlier race's best builds, and return the trials that need no repeating."""
        settled = {t.name: t for t in earlier.trials if t.name not in earlier.unfinished}
        self._limits, self._has_tried_limits = earlier.limits, earlier.limits is not None
        for name, artifact in earlier.ranking:
            if name == EAGER:
                continue
            save_artifact(self._folder, number := next(self._numbers), artifact)
            try:
                self._venue.open()
                self._ask("load", number, REGISTRY[name].location)
                self._challenge(self._verified(name, number))
            except CandidateRejected:
                settled.pop(name, None)
        return settled

    def _enter(self, name: str) -> None:
        """Race each of a candidate's builds against the leader."""
        candidate = REGISTRY[name]
        if self._options.candidates is None:  # whoever names candidates wants to see them all
            self._require_a_chance(candidate)
        if time.monotonic() >= self._deadline:
            self._unfinished.append(name)
            raise CandidateRejected("skipped", OUT_OF_BUDGET)
        if candidate.varies in self._losses and candidate.varies not in self._best:
            self._unfinished += [name] * (candidate.varies in self._unfinished)
            raise CandidateRejected("skipped", f"{candidate.varies} has no build to vary")
        self._venue.open()
        if candidate.slow_to_build:  # it may well take the worker down with it
            self._measure_limits()
            self._venue.open()
        start = time.monotonic()
        left = self._deadline - start
        self._limit = self._deadline if candidate.slow_to_build else start + left / 2
        try:
            for number, plain in self._builds(name):
                self._ask("load", number, candidate.location)
                if candidate.lossy and not self._options.lossy:
                    build = _Build(name, number, self._ask("deviation", number))
                    self._barred[name] = self._duel(build)[0]
                    break
                try:
                    self._challenge(self._verified(name, number), plain)
                except CandidateRejected as loss:
                    if loss.reason.endswith(rest.MOVES) and name not in self._best:
                        self._not_at_rest[name] = self._duel(_Build(name, number))[0]
                    if loss.status != "wrong" or candidate.slow_to_build:
                        raise
                    self._losses.setdefault(name, loss)  # the next may lack the rewrite at fault
                if candidate.slow_to_build and not self._deserves_another_build(name):
                    break
        except TimeoutError:
            self._unfinished.append(name)
            if candidate.slow_to_build:
                raise CandidateRejected("skipped", OUT_OF_BUDGET) from None
            raise CandidateRejected(
                "failed", f"it did not finish in {left / 2:.1f} s, half the budget left"
            ) from None

    def _require_a_chance(self, candidate: Candidate) -> None:
        """Every fuser is timed. Only other ways to run or to tune one of them can be skipped."""
        is_fuser = not (candidate.varies or candidate.refines)
        if not is_fuser and self._is_at_floor() and self._floor_holds():
            raise CandidateRejected("skipped", f"{self._leader.name} is already as fast as a copy")
        for other, gap in ((candidate.refines, HOPELESS), (candidate.varies, BEYOND_VARIANTS)):
            if self._is_hopeless(other, gap):
                raise CandidateRejected("skipped", f"{other} is far behind")
        refines_on_cpu = candidate.refines in self._best and self._graph.device == "cpu"
        if refines_on_cpu and not may_have_products(self._graph):
            raise CandidateRejected(
                "skipped", f"without matrix products it is the same as {candidate.refines}"
            )

    def _verified(self, name: str, number: int) -> _Build:
        return _Build(name, number, self._ask("verify", number, REGISTRY[name].picks_convolutions))

    def _builds(self, name: str) -> Iterator[tuple[int, _Build | None]]:
        """Each one's number, and the build that it must beat by WORTH_CONTRACTING, if any."""
        candidate = REGISTRY[name]
        if base := self._best.get(candidate.varies or ""):
            artifact = saved_artifact(self._folder, base.number)
            save_artifact(self._folder, number := next(self._numbers), artifact)
            yield number, None
            return
        if name in self._ahead and self._catch_up():
            yield self._ahead[name], None
        best = self._best_schedule(name)
        while self._ask("build", number := next(self._numbers), candidate.location, best):
            yield number, None
        if candidate.bitwise and name in self._losses and name not in self._best:
            while self._ask("build", number := next(self._numbers), candidate.bitwise, best):
                yield number, None
        elif candidate.contracted:
            plain, best = self._best.get(name), self._best_schedule(name)
            while self._ask("build", number := next(self._numbers), candidate.contracted, best):
                yield number, None if self._options.lossy else plain

    def _best_schedule(self, name: str) -> str:
        build = self._best.get(name)
        return saved_artifact(self._folder, build.number).details.get(SCHEDULE, "") if build else ""

    def _catch_up(self) -> bool:
        try:
            return self._venue.catch_up(self._limit - time.monotonic())
        except CandidateRejected as loss:
            if _is_passing(loss):  # one worker may fit where two did not
                return False
            raise

    def _deserves_another_build(self, name: str) -> bool:
        """Its variants need no build of their own, so they have their turns first."""
        variants = [each for each in self._waiting if REGISTRY[each].varies == name]
        for variant in variants:
            self._take_turn(variant)
        # A failure may have taken the worker with it, and its builds would start over.
        has_failed = any(
            v in self._unfinished or self._trial(v).status == "failed" for v in variants
        )
        is_outdone = REGISTRY[self._leader.name].varies == name
        if has_failed or is_outdone or self._is_hopeless(name, HOPELESS):
            return False
        if name == self._leader.name:
            return True
        build = self._best[name]  # the next has the same kernels, and can save only the host's time
        host = self._ask("on_host", build.number) / self._eager_seconds
        return host >= _HOST_BOUND * build.relative

    def _is_hopeless(self, name: str | None, gap: float) -> bool:
        return name in self._best and self._best[name].relative > gap * self._leader.relative

    def _duel(self, build: _Build) -> tuple[_Build, bool]:
        """The build with its time, and whether it beat the leader."""
        leader = self._leader
        self._ask("load", leader.number, REGISTRY[leader.name].location)  # a new worker lacks it
        earlier = leader.relative * self._eager_seconds
        for _ in range(2):
            (*timings, ratio, wins), was_busy = self._ask("duel", leader.number, build.number)
            self._busy += was_busy
            leading, challenging = (Timing(*timing) for timing in timings)
            # To beat a leader that was held up, and not its earlier time, needs a second showing.
            if not wins or leading.seconds < _HELD_UP * earlier or challenging.seconds < earlier:
                break
        self._eager_seconds = leading.seconds / leader.relative
        relative = leader.relative * ratio
        return dataclasses.replace(build, relative=relative, spread=challenging.spread), wins

    def _challenge(self, build: _Build, plain: _Build | None = None) -> None:
        leader = self._leader
        build, wins = self._duel(build)
        if plain and build.relative * WORTH_CONTRACTING > plain.relative:
            return
        if build.name == leader.name:  # nobody is displaced, so the median is evidence enough
            loads_faster = saved_artifact(self._folder, build.number).details.get(LOADS_FASTER)
            wins = build.relative / leader.relative < (1 + MARGIN if loads_faster else 1 - MARGIN)
        elif _frees_host(build.name, leader.name):
            wins = build.relative / leader.relative < 1 + MARGIN
        if wins:
            self._leader = self._best[build.name] = build
        elif build.name != leader.name:
            rivals = (self._best.get(build.name, build), build)
            self._best[build.name] = min(rivals, key=lambda rival: rival.relative)

    def _trial(self, name: str) -> Trial:
        if barred := self._barred.get(name):
            gain = self._leader.relative / barred.relative
            reason = (
                f"with lossy=True it would be {gain:.1f}x as fast as {self._leader.name},"
                f" at a deviation of {barred.deviation:.1e}"
                if gain > 1 + MARGIN
                else "it needs lossy=True, and would not win"
            )
            return Trial(name, "skipped", deviation=barred.deviation, reason=reason)
        build, loss = self._best.get(name), self._losses.get(name)
        if build is None and name in self._waiting:
            return Trial(name, "skipped", reason=NOT_YET)
        if build is None:
            loss = loss or CandidateRejected("unavailable", "it has no build for this graph")
            timed = self._not_at_rest.get(name)
            its_seconds = timed.relative * self._eager_seconds if timed else None
            spread = timed.spread if timed else None
            return Trial(name, loss.status, its_seconds, loss.deviation, loss.reason, spread)
        note = f"another of its builds lost: {loss.reason}" if loss else None
        seconds = build.relative * self._eager_seconds
        return Trial(name, "ok", seconds, build.deviation, note, build.spread)


def _is_passing(loss: CandidateRejected) -> bool:
    return any(words in loss.reason for words in _PASSING_TROUBLE)


def _frees_host(challenger: str, leader: str) -> bool:
    ours, theirs = REGISTRY[challenger], REGISTRY[leader]
    return ours.frees_host and not theirs.frees_host and ours.varies in (leader, theirs.varies)
