"""Finds the fastest correct candidate for one Graph, within a time budget.

    time eager, which is the first leader
    for each candidate in REGISTRY:
        for each build that its backend yields:
            load the build, and verify it against eager
            time it against the leader; if it is faster, it becomes the leader

Each step runs in a worker process, so a candidate that crashes or hangs only loses the race.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from autofuse._backends import EAGER, REGISTRY, candidates_for
from autofuse._backends.protocol import LOADS_FASTER, SCHEDULE, Artifact, Job
from autofuse._graph.graph import Graph
from autofuse._options import Options
from autofuse._report import NOT_YET, OUT_OF_BUDGET, Trial
from autofuse._tuning.background import RaceControl
from autofuse._tuning.candidate_runner import CandidateRunner, save_artifact, saved_artifact
from autofuse._tuning.samples import SavedCall
from autofuse._tuning.standings import Build, Standings
from autofuse._tuning.work import may_have_products
from autofuse._tuning.worker_client import CandidateRejected, WorkerClient
from autofuse._verdict import Limits

#: How the reason begins for a candidate that was stopped.
TIMED_OUT = "timed out"

#: A leader within this factor of a plain copy of its inputs and outputs cannot be beaten by much.
NEAR_COPY = 1.08
#: Autotuning a compiler does not make up for being this many times slower than the leader.
_BEYOND_AUTOTUNING = 1.5
#: No library flag, CUDA graph or light fusion makes up for being this many times slower.
_FAR_BEHIND = 8
#: A build that rounds differently from eager must be this many times as fast as one that does not.
_WORTH_CONTRACTING = 1.1
#: A leader that takes this many times its earlier time was slowed down by another program.
_DISTURBED = 2
#: Verifying and timing one candidate takes about as long as this many calls of eager.
_EAGER_CALLS = 10
#: In the background, a step has hung after this many seconds plus this many calls of eager.
_HUNG_SECONDS, _HUNG_CALLS = 30, 100
#: The time limits of the steps that are outside the budget.
_EAGER_SECONDS, _ROOFLINE_SECONDS = 3600, 60

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class RaceResult:
    #: One for each candidate, with eager first.
    trials: list[Trial]
    #: The best build of each correct candidate: the winner first, then the others by time.
    ranking: list[tuple[str, Artifact]]
    #: The candidates to try again in a later race, or with a larger budget.
    unfinished: tuple[str, ...]
    limits: Limits | None = None
    #: Whether some candidates have not had their turn yet.
    is_waiting: bool = False
    #: Whether other programs were using the machine during most of the timings.
    was_busy: bool = False


def race(
    job: Job,
    options: Options,
    announce: Callable[[str], None] = lambda name: None,
    earlier: RaceResult | None = None,
    saved: SavedCall | None = None,
    control: RaceControl | None = None,
    on_progress: Callable[[RaceResult], None] = lambda result: None,
) -> RaceResult:
    """Race the candidates that apply to `job`.

    Args:
        announce: Called with each candidate's name as its turn begins.
        earlier: A race to continue. Only its unfinished candidates are built.
        saved: Samples from which the worker makes the inputs, in place of `job.inputs`.
        control: Decides when a step may run. By default every step runs at once.
        on_progress: Called with the result so far after each turn.
    """
    control = control or RaceControl()
    with (
        tempfile.TemporaryDirectory(prefix="autofuse-race-") as folder,
        WorkerClient(job, options.tolerance, Path(folder), control, saved) as worker,
    ):
        started = _Race(worker, job.graph, options, Path(folder), announce, control)
        return started.run(earlier, on_progress)


class _Race:
    def __init__(
        self,
        worker: WorkerClient,
        graph: Graph,
        options: Options,
        folder: Path,
        announce: Callable[[str], None],
        control: RaceControl,
    ) -> None:
        self._worker, self._graph, self._options, self._folder = worker, graph, options, folder
        self._announce, self._control = announce, control
        self._names = candidates_for(graph, options.candidates)
        self._build_numbers = itertools.count()
        self._standings = Standings(Build(EAGER, next(self._build_numbers)))
        #: The trials of an earlier race that need no repeating.
        self._settled: dict[str, Trial] = {}
        #: The candidates that have not had their turn.
        self._waiting: list[str] = []
        #: For each timing, whether other programs were using the machine.
        self._was_busy: list[bool] = []
        self._copy_seconds = 0.0
        self._limits: Limits | None = None
        self._budget_end = self._turn_start = self._turn_end = 0.0

    def run(
        self, earlier: RaceResult | None, on_progress: Callable[[RaceResult], None]
    ) -> RaceResult:
        self._announce(EAGER)
        self._worker.open()
        self._budget_end = time.monotonic() + self._options.budget
        try:
            self._time_eager()
        except CandidateRejected as rejection:
            # The worker cannot use the GPU memory that the user's process holds in reserve.
            if rejection.cause != "memory" or not self._worker.move_in_process():
                raise
            self._time_eager()
        if earlier:
            self._resume(earlier)
        self._waiting = [name for name in self._names[1:] if name not in self._settled]
        # Always take one turn, or a background race could start a worker again and again in vain.
        turns = self._next_turns() or sorted(self._waiting, key=lambda n: REGISTRY[n].build_seconds)
        while turns:
            self._take_turn(turns[0])
            on_progress(self._result())
            turns = self._next_turns()
        if not self._waiting and not self._limits:
            self._measure_limits()
        return self._result()

    def _time_eager(self) -> None:
        standings, eager = self._standings, self._standings.leader
        self._set_time_limit(_EAGER_SECONDS)
        self._step(CandidateRunner.build, eager.number, REGISTRY[EAGER].location)
        self._load(eager)
        standings.eager_seconds, spread = self._step(CandidateRunner.time, eager.number)
        standings.leader = standings.best[EAGER] = dataclasses.replace(eager, spread=spread)
        self._copy_seconds = self._step(CandidateRunner.time_copy)

    def _resume(self, earlier: RaceResult) -> None:
        """Keep an earlier race's finished trials, and time its best builds again."""
        self._settled = {t.name: t for t in earlier.trials if t.name not in earlier.unfinished}
        self._limits = earlier.limits
        for name, artifact in earlier.ranking:
            if name != EAGER:
                try:
                    self._worker.open()
                    self._challenge(self._build_from(name, artifact))
                except CandidateRejected:
                    self._settled.pop(name, None)  # so that the candidate is built afresh

    def _next_turns(self) -> list[str]:
        """The waiting candidates for which there is time now, in order."""
        names = self._waiting
        if self._standings.is_behind(EAGER, _FAR_BEHIND):
            # A light fuser is unlikely to win now, and must not use up the others' budget.
            names = sorted(names, key=lambda n: len(self._graph.nodes) > REGISTRY[n].last_above)
        timing_seconds = 1 + _EAGER_CALLS * self._standings.eager_seconds
        return [
            n for n in names if self._control.may_start(REGISTRY[n].build_seconds, timing_seconds)
        ]

    # One candidate

    def _take_turn(self, name: str) -> None:
        self._waiting.remove(name)
        self._announce(name)
        try:
            if self._options.candidates is None:  # a user who names candidates wants them all tried
                self._skip_if_it_cannot_win(name)
            self._race_builds(name)
        except CandidateRejected as rejection:
            self._standings.rejections[name] = rejection

    def _skip_if_it_cannot_win(self, name: str) -> None:
        """Every fuser is timed. Only a variant or an autotuned form of one can be skipped."""
        candidate, standings = REGISTRY[name], self._standings
        base, leader = candidate.variant_of or candidate.refines, standings.leader.name
        if base is None:
            return
        if self._leader_is_near_copy():  # measure again, in case the machine was busy then
            self._set_time_limit(_EAGER_SECONDS)
            self._copy_seconds = min(self._copy_seconds, self._step(CandidateRunner.time_copy))
        if self._leader_is_near_copy():
            raise CandidateRejected("skipped", f"{leader} is already as fast as a copy")
        if standings.is_behind(base, _BEYOND_AUTOTUNING if candidate.refines else _FAR_BEHIND):
            raise CandidateRejected("skipped", f"{base} is far behind {leader}")
        refines_on_cpu = candidate.refines in standings.best and self._graph.device == "cpu"
        if refines_on_cpu and not may_have_products(self._graph):
            raise CandidateRejected("skipped", f"without matrix products it is the same as {base}")

    def _leader_is_near_copy(self) -> bool:
        return self._standings.seconds(self._standings.leader) <= NEAR_COPY * self._copy_seconds

    def _race_builds(self, name: str) -> None:
        candidate, standings = REGISTRY[name], self._standings
        if (seconds_left := self._budget_end - time.monotonic()) <= 0:
            raise CandidateRejected("skipped", OUT_OF_BUDGET, cause="time")
        self._set_time_limit(seconds_left if candidate.slow_to_build else seconds_left / 2)
        for build, rival in self._builds(name):
            if candidate.lossy and not self._options.lossy:
                self._measure_lossy(build)
                return
            try:
                self._challenge(build, rival)
            except CandidateRejected as rejection:
                if rejection.cause == "at rest" and name not in standings.best:
                    standings.not_at_rest[name], _ = self._time_against_leader(build)
                if rejection.status != "wrong" or candidate.slow_to_build:
                    raise
                # Go on, because the next build may lack the rewrite that made this one wrong.
                standings.rejections.setdefault(name, rejection)
            # A slow backend's next build only saves launch overhead, so only the leader gets one.
            if candidate.slow_to_build and not self._leads_after_its_variants(name):
                return

    def _builds(self, name: str) -> Iterator[tuple[Build, Build | None]]:
        """Each build of a candidate, with the rival that it must beat by _WORTH_CONTRACTING."""
        candidate, standings = REGISTRY[name], self._standings
        base = candidate.variant_of
        if base in standings.best:
            yield self._build_from(name, self._artifact(standings.best[base])), None
            return
        if base in standings.rejections:
            reason = f"it runs the build of {base}, which has none"
            raise CandidateRejected("skipped", reason, cause=standings.rejections[base].cause)
        yield from ((build, None) for build in self._builds_at(name, candidate.location))
        if candidate.bitwise and name in standings.rejections and name not in standings.best:
            yield from ((build, None) for build in self._builds_at(name, candidate.bitwise))
        elif candidate.contracted:
            rival = None if self._options.lossy else standings.best.get(name)
            yield from ((build, rival) for build in self._builds_at(name, candidate.contracted))

    def _builds_at(self, name: str, location: str) -> Iterator[Build]:
        best = self._standings.best.get(name)
        schedule = self._artifact(best).details.get(SCHEDULE, "") if best else ""
        for number in self._build_numbers:
            if not self._step(CandidateRunner.build, number, location, schedule):
                return
            yield Build(name, number)

    def _leads_after_its_variants(self, name: str) -> bool:
        """Give the variants of `name` their turns now, since they reuse the build that it has."""
        variants = [each for each in self._waiting if REGISTRY[each].variant_of == name]
        for variant in variants:
            self._take_turn(variant)
        # A failure may have ended the worker, and a new one would start from the first build again.
        has_failed = any(self._standings.trial(each).status == "failed" for each in variants)
        return self._standings.leader.name == name and not has_failed

    # One build

    def _challenge(self, build: Build, rival: Build | None = None) -> None:
        """Verify a build, time it, and enter it in the standings."""
        self._load(build)
        standings, loads_faster = self._standings, LOADS_FASTER in self._artifact(build).details
        # On a large grid verifying takes longer than timing, and most later builds are no faster.
        is_later = build.name in standings.best and not loads_faster
        build, wins = self._time_against_leader(build if is_later else self._verified(build))
        if rival and build.relative * _WORTH_CONTRACTING > rival.relative:
            return
        if is_later and not (wins or build.relative < standings.best[build.name].relative):
            return
        standings.add(self._verified(build) if is_later else build, wins, loads_faster)

    def _verified(self, build: Build) -> Build:
        finite_only = REGISTRY[build.name].picks_convolutions
        deviation = self._step(CandidateRunner.verify, build.number, finite_only)
        return dataclasses.replace(build, deviation=deviation)

    def _measure_lossy(self, build: Build) -> None:
        """The build may not serve, but the report says what `lossy=True` would gain."""
        self._load(build)
        deviation = self._step(CandidateRunner.deviation, build.number)
        timed, _ = self._time_against_leader(dataclasses.replace(build, deviation=deviation))
        self._standings.needs_lossy[build.name] = timed

    def _time_against_leader(self, build: Build) -> tuple[Build, bool]:
        """The build with its time filled in, and whether it is reliably faster than the leader."""
        standings, leader = self._standings, self._standings.leader
        self._load(leader)  # the worker may be new, after a crash
        usual_seconds = standings.seconds(leader)
        for _ in range(2):
            timed = self._step(CandidateRunner.time_pair, leader.number, build.number)
            if timed["was_busy"] is not None:
                self._was_busy.append(timed["was_busy"])
            # Repeat the timing if the build won only because the leader was slower than usual.
            was_disturbed = timed["leader_seconds"] >= _DISTURBED * usual_seconds
            if not (timed["wins"] and was_disturbed and timed["seconds"] >= usual_seconds):
                break
        standings.eager_seconds = timed["leader_seconds"] / leader.relative
        relative = leader.relative * timed["ratio"]
        return dataclasses.replace(build, relative=relative, spread=timed["spread"]), timed["wins"]

    def _build_from(self, name: str, artifact: Artifact) -> Build:
        build = Build(name, next(self._build_numbers))
        save_artifact(self._folder, build.number, artifact)
        return build

    def _artifact(self, build: Build) -> Artifact:
        return saved_artifact(self._folder, build.number)

    def _load(self, build: Build) -> None:
        self._step(CandidateRunner.load, build.number, REGISTRY[build.name].location)

    # Steps in the worker

    def _set_time_limit(self, seconds: float) -> None:
        """The steps that follow share this time. Replacing a crashed worker does not count."""
        self._worker.open()
        self._turn_start = time.monotonic()
        self._turn_end = self._turn_start + seconds

    def _step(
        self, method: Callable[Concatenate[CandidateRunner, _P], _T], *args: _P.args, **_: _P.kwargs
    ) -> _T:
        """Call a method of the worker's CandidateRunner, or raise CandidateRejected."""
        is_building = method in (CandidateRunner.build, CandidateRunner.load)
        start, end, advice = self._turn_start, self._turn_end, "a larger budget allows it longer"
        eager_seconds = self._standings.eager_seconds
        if self._control.is_background and eager_seconds and not is_building:
            # No budget applies in the background, but the user's thread waits for this step.
            start, advice = time.monotonic(), "leave it out of `candidates` if it hangs again"
            end = start + _HUNG_SECONDS + _HUNG_CALLS * eager_seconds
        try:
            return self._worker.run_step(method.__name__, *args, seconds=end - time.monotonic())
        except TimeoutError:
            activity = "building" if is_building else "running"
            reason = f"{TIMED_OUT} after {end - start:.1f} s while {activity}; {advice}"
            raise CandidateRejected("failed", reason, cause="time") from None

    # The result

    def _measure_limits(self) -> None:
        """The limits only explain the result, so the race can do without them."""
        with contextlib.suppress(CandidateRejected):
            self._set_time_limit(_ROOFLINE_SECONDS)
            with_arithmetic = not self._leader_is_near_copy()
            self._limits = Limits(**self._step(CandidateRunner.limits, with_arithmetic))

    def _result(self) -> RaceResult:
        standings = self._standings
        to_retry = [name for name, why in standings.rejections.items() if why.is_temporary]
        return RaceResult(
            trials=[self._trial(name) for name in self._names],
            ranking=[(build.name, self._artifact(build)) for build in standings.ranking()],
            unfinished=(*to_retry, *self._waiting),
            limits=self._limits,
            is_waiting=bool(self._waiting),
            was_busy=sum(self._was_busy) > len(self._was_busy) / 2,
        )

    def _trial(self, name: str) -> Trial:
        if name not in self._standings.best:
            if name in self._settled:
                return self._settled[name]
            if name in self._waiting:
                return Trial(name, "skipped", reason=NOT_YET)
        return self._standings.trial(name)
