"""From a Graph to its runner: the cached winner, or else a first kernel and a pending race."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from autofuse._backends import REGISTRY, STENCIL
from autofuse._backends.protocol import PLAIN_SCHEDULE, Runner
from autofuse._cache import keys, store
from autofuse._cache.claim import Claim
from autofuse._cache.entry import function_of
from autofuse._capture.refusal import Refusal
from autofuse._dispatch.graphs import signature
from autofuse._dispatch.graphs.lookup import LoadedWinner, WinnerLookup
from autofuse._dispatch.graphs.pending import SHARE, PendingRace
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._dispatch.graphs.winners import Winner
from autofuse._errors import CacheMiss, Fatal, WarnOnce, summarise
from autofuse._options import Options, mode, strict
from autofuse._report import NO_BUDGET_LEFT, Trial, fallback

#: `autofuse tune` sets it. A miss then runs the whole race at once, on the call's own inputs.
races_at_once = contextvars.ContextVar("races_at_once", default=False)


class TraceOutdated(Exception):
    """While this process waited for its turn, another stored a trace that may serve the call."""


class GraphCompiler:
    """For the Graphs of one function. Tuning is imported late, as a warm start does not need it."""

    def __init__(
        self,
        name: str,
        code: str,
        file: str | None,
        options: Options,
        on_result: Callable[[PendingRace], None],
    ) -> None:
        """`code` is a digest of the function's bytecode, and `file` is where it is defined."""
        self.name, self._code, self._file = name, code, file
        self._options, self._on_result = options, on_result
        self.warnings = WarnOnce()
        self._known: dict[str, CompiledGraph] = {}
        #: The backward LazyGraphs, by the shapes of the call's tensors.
        self.backward_passes: dict[Any, Any] = collections.defaultdict(weakref.WeakSet)
        #: Spent on building the LazyGraphs of loops, which happens while a call runs.
        self.loop_building_seconds = 0.0
        self._started, self._building_seconds = time.monotonic(), 0.0

    def compile(self, request: GraphRequest) -> CompiledGraph:
        """From the cache, or else as AUTOFUSE_MODE says.

        It may raise Refusal, CacheMiss or TraceOutdated.
        """
        if compiled := self.cached(request):
            return compiled
        name, lookup = self._lookup(request)
        match mode():
            case "record":
                from autofuse._dispatch.graphs.recording import record

                reason = record(lookup.key, request, self._file, self._options, self.warnings)
            case "frozen":
                reason = "AUTOFUSE_MODE is frozen, and the cache has no entry for this call"
                self.warnings.warn("frozen", f"{request.call} runs eagerly: {reason}")
            case "require":
                request.check_trace()  # a call that could never be tuned is not a miss
                lookup.load(may_tune=False)
                raise CacheMiss(lookup.explain_miss())
            case _ if not request.budget:
                reason = NO_BUDGET_LEFT
            case _ if self._is_building_too_much():
                reason = "kernels for new shapes have used up the budget. A later run builds more"
                self.warnings.warn("shapes", f"{request.call} runs eagerly: {reason}")
            case _:
                self._known[name] = self._compiled(self._build(request, lookup), request, lookup)
                return self._known[name]
        return CompiledGraph(None, fallback(reason, request.call), request.graph())

    def cached(self, request: GraphRequest) -> CompiledGraph | None:
        """From this process's memory, or from the cache on disk."""
        name, lookup = self._lookup(request)
        if known := self._known.get(name):
            if known.races and known.races[0].has_news:
                if updated := self._with_new_winner(known, request, lookup):
                    self._known[name] = updated
                else:
                    del self._known[name]
        elif mode() != "record":
            if (found := lookup.load(mode() == "tune", self._races_at_once())) is None:
                return None
            self._known[name] = self._compiled(found, request, lookup)
        return self._known.get(name)

    def explain(self, error: Exception, outcome: str = "runs eagerly") -> str:
        """The reason for a fallback after this error. It raises errors that allow no fallback."""
        if isinstance(error, Refusal):
            return str(error)
        if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
            reason = "there was not enough memory to tune it. Tune it ahead with `autofuse tune`"
        elif strict() or isinstance(error, (Fatal, Warning)):
            raise error
        else:
            reason = f"autofuse met an internal error, {summarise(error)}"
        self.warnings.warn("error", f"{self.name} {outcome}: {reason}")
        return reason

    def _lookup(self, request: GraphRequest) -> tuple[str, WinnerLookup]:
        """The Graph's key in `_known`, and its lookup on disk."""
        device = request.device
        key = signature.graph_key(self._code, request.inputs, device, self._options, request.role)
        name = keys.digest(
            [str(key.folder), request.digest, str(device), keys.thread_count(device)]
        )
        return name, WinnerLookup(key, request, self._options, self.warnings)

    def _races_at_once(self) -> bool:
        """Without the stencil compiler there is no first kernel, so the race cannot wait."""
        return races_at_once.get() or STENCIL not in (self._options.candidates or REGISTRY)

    def _is_building_too_much(self) -> bool:
        """As for a mesh that has a new shape every few steps."""
        allowed = max(self._options.budget, 60) + SHARE * (time.monotonic() - self._started)
        return self._building_seconds > allowed

    def _build(self, request: GraphRequest, lookup: WinnerLookup) -> LoadedWinner:
        """Build, verify and store a winner. Of several processes one does so, and the rest wait."""
        with Claim(lookup.key, request.budget) as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                if found := lookup.load(True, self._races_at_once()):
                    return found
            if request.is_outdated():
                raise TraceOutdated
            options = dataclasses.replace(self._options, budget=request.budget)
            if self._races_at_once():
                from autofuse._dispatch.graphs.tune import tune

                winner, runner = tune(request, options, lookup.earlier)
            else:
                winner, runner = self._first_kernel(request, lookup)
                if lookup.earlier and winner.why_no_kernel():  # nothing new, so keep the old entry
                    return lookup.load(may_tune=False) or LoadedWinner(winner, None, "", "tuned")
            winner = dataclasses.replace(winner, file=self._file)
            entry, parts = winner.to_entry(lookup.key, request.call)
            standing = store.publish_or_warn(entry, parts, replacing=lookup.rejected)
            request.publish_trace()  # while the others still wait
            if standing.checksum != entry.checksum and (found := lookup.load(may_tune=False)):
                return found  # another process published first, and all must use one winner
            return LoadedWinner(winner, runner, entry.checksum, "tuned")

    def _first_kernel(
        self, request: GraphRequest, lookup: WinnerLookup
    ) -> tuple[Winner, Runner | None]:
        from autofuse._cache.schedule_hint import nearest_schedule
        from autofuse._dispatch.graphs.first_kernel import first_kernel

        start = time.monotonic()
        schedule = nearest_schedule(lookup.key, function_of(request.call))
        if not schedule and request.role == "shard":  # it may hold several time steps
            schedule = "streamed"
        winner, runner = first_kernel(request, self._options, schedule)
        self._building_seconds += time.monotonic() - start
        if (reason := winner.why_no_kernel()) and not torch.version.hip:
            self.warnings.warn("compiler", f"no kernel could be built for {request.call}: {reason}")
        return winner.with_disproved(lookup.disproved), runner

    def _compiled(
        self, found: LoadedWinner, request: GraphRequest, lookup: WinnerLookup
    ) -> CompiledGraph:
        winner = found.winner
        report = winner.report(found.source, request.call)
        if mode() == "require" and not report.finished:
            advice = "`autofuse tune` or `report()` in a normal run finishes it"
            self.warnings.warn(
                "unfinished", f"the race for {request.call} is not finished: {advice}"
            )
        if mode() != "tune" or not winner.to_race_in_background():
            return CompiledGraph(found.runner, report, winner.graph)
        standing = (winner, found.checksum, found.source)
        race = PendingRace(lookup.key, request, self._options, standing, self._on_result)
        return CompiledGraph(
            found.runner, report, winner.graph, races=(race,), redescribe=race.report
        )

    def _with_new_winner(
        self, known: CompiledGraph, request: GraphRequest, lookup: WinnerLookup
    ) -> CompiledGraph | None:
        """Unless the user has asked for it, only a winner that gives the same bits takes over.

        None calls for a new first kernel, which gets the race's best schedule. That is for a
        contracted build that has won on samples, and fails on the real inputs.
        """
        from autofuse._tuning.verify import give_same_bits

        (race,) = known.races
        race.has_news = False
        if (found := lookup.take(race.winner, race.checksum, race.source)) is None:
            if (
                race.was_asked
                and lookup.disproved
                and PLAIN_SCHEDULE in race.winner.artifact.details
            ):
                return None
            failure = Trial(race.winner.name, "failed", reason=lookup.rejected[race.checksum])
            race.disprove(lookup.disproved or [failure])
            return known
        race.winner, race.checksum = found.winner, found.checksum
        if race.was_asked or give_same_bits(request.job(self._options), known.runner, found.runner):
            race.served = found.winner
            if not found.winner.to_race_in_background():
                return CompiledGraph(found.runner, race.report(), known.graph)
            return known._replace(runner=found.runner, report=race.report())
        note = f"{found.winner.name} has won. It rounds differently, so it serves from the next run"
        return known._replace(report=dataclasses.replace(known.report, notes=(note,)))
