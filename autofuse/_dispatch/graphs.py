"""From a Graph to what runs it: the winner in memory or in the cache, or else as the mode says."""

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
from autofuse._backends.protocol import Runner
from autofuse._cache import keys, store
from autofuse._cache.claim import Claim
from autofuse._cache.entry import function_of
from autofuse._dispatch import signature
from autofuse._dispatch.lookup import Found, Lookup
from autofuse._dispatch.pending import SHARE, PendingRace
from autofuse._dispatch.winners import Compiled, Request, Winner
from autofuse._errors import CacheMiss, WarnOnce
from autofuse._options import Options, mode
from autofuse._report import Trial, fallback

OUT_OF_BUDGET = "the budget ran out before this graph"
#: While it is set, a miss runs the whole race, on the call's own inputs. It is for tuning ahead.
races_at_once = contextvars.ContextVar("races_at_once", default=False)


class Outdated(Exception):
    """While this process waited for its turn, another stored a trace that may serve the call."""


class Graphs:
    """Tuning is imported late: that takes a while, and a warm start does not need it."""

    def __init__(
        self,
        code: str,
        file: str | None,
        options: Options,
        warnings: WarnOnce,
        on_result: Callable[[PendingRace], None],
    ) -> None:
        self._code, self._options, self._warnings = code, options, warnings
        self._file, self._on_result = file, on_result
        self._known: dict[str, Compiled] = {}
        #: By the shapes of the call's tensors, so that each can see how often the others run.
        self.backward_passes: dict[Any, Any] = collections.defaultdict(weakref.WeakSet)
        #: Spent on the passes of loops, which are built while a call runs.
        self.loop_building_seconds = 0.0
        self._started, self._building_seconds = time.monotonic(), 0.0

    def _lookup(self, request: Request) -> tuple[str, Lookup]:
        device = request.device
        key = signature.graph_key(self._code, request.inputs, device, self._options, request.role)
        name = keys.digest(
            [str(key.folder), request.digest, str(device), keys.thread_count(device)]
        )
        return name, Lookup(key, request, self._options, self._warnings)

    def _races_at_once(self) -> bool:
        """Without the stencil compiler, there would be nothing but eager to serve meanwhile."""
        return races_at_once.get() or STENCIL not in (self._options.candidates or REGISTRY)

    def cached(self, request: Request) -> Compiled | None:
        name, lookup = self._lookup(request)
        if known := self._known.get(name):
            if known.races and known.races[0].has_news:
                self._known[name] = self._updated(known, request, lookup)
        elif mode() != "record":
            if (found := lookup.load(mode() == "tune", self._races_at_once())) is None:
                return None
            self._known[name] = self._serving(found, request, lookup)
        return self._known.get(name)

    def compile(self, request: Request) -> Compiled:
        """It may raise Refusal, CacheMiss or Outdated."""
        if compiled := self.cached(request):
            return compiled
        name, lookup = self._lookup(request)
        match mode():
            case "record":
                from autofuse._dispatch import recording

                reason = recording.record(
                    lookup.key, request, self._file, self._options, self._warnings
                )
            case "frozen":
                reason = "AUTOFUSE_MODE is frozen, and the cache has no entry for this call"
                self._warnings.warn("frozen", f"{request.call} runs eagerly: {reason}")
            case "require":
                request.check()  # a call that no tuning would give an entry is not a miss
                lookup.load(may_tune=False)
                raise CacheMiss(lookup.explain_miss())
            case _ if not request.budget:
                reason = OUT_OF_BUDGET
            case _ if self._is_building_too_much():
                reason = "kernels for new shapes have used up the budget. A later run builds more"
                self._warnings.warn("shapes", f"{request.call} runs eagerly: {reason}")
            case _:
                self._known[name] = self._serving(self._tune(request, lookup), request, lookup)
                return self._known[name]
        return Compiled(None, fallback(reason, request.call), request.graph())

    def _is_building_too_much(self) -> bool:
        """As for a mesh that has a new shape every few steps."""
        allowed = max(self._options.budget, 60) + SHARE * (time.monotonic() - self._started)
        return self._building_seconds > allowed

    def _tune(self, request: Request, lookup: Lookup) -> Found:
        with Claim(lookup.key, request.budget) as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                if found := lookup.load(True, self._races_at_once()):
                    return found
            if request.is_outdated():
                raise Outdated
            options = dataclasses.replace(self._options, budget=request.budget)
            if self._races_at_once():
                from autofuse._dispatch.tune import tune

                winner, runner = tune(request, options, lookup.earlier)
            else:
                winner, runner = self._first_kernel(request, lookup)
                if lookup.earlier and winner.lacks_compiler():  # as before, so keep its progress
                    return lookup.load(may_tune=False) or Found(winner, None, "", "tuned")
            winner = dataclasses.replace(winner, file=self._file)
            entry, parts = winner.to_entry(lookup.key, request.call)
            standing = store.publish_or_warn(entry, parts, replacing=lookup.rejected)
            request.publish()  # while the others still wait
            if standing.checksum != entry.checksum and (found := lookup.load(may_tune=False)):
                return found  # another process published first, and all must use one winner
            return Found(winner, runner, entry.checksum, "tuned")

    def _first_kernel(self, request: Request, lookup: Lookup) -> tuple[Winner, Runner | None]:
        from autofuse._cache.nearest import nearest_schedule
        from autofuse._dispatch.first_kernel import first_kernel

        start = time.monotonic()
        schedule = nearest_schedule(lookup.key, function_of(request.call))
        winner, runner = first_kernel(request, self._options, schedule)
        self._building_seconds += time.monotonic() - start
        if (reason := winner.lacks_compiler()) and not torch.version.hip:
            self._warnings.warn(
                "compiler", f"no kernel could be built for {request.call}: {reason}"
            )
        return winner.without(lookup.disproved), runner

    def _serving(self, found: Found, request: Request, lookup: Lookup) -> Compiled:
        winner = found.winner
        report = winner.report(found.source, request.call)
        if mode() == "require" and not report.finished:
            advice = "`autofuse tune` or `report()` in a normal run finishes it"
            self._warnings.warn(
                "unfinished", f"the race for {request.call} is not finished: {advice}"
            )
        if mode() != "tune" or not winner.to_race_unasked():
            return Compiled(found.runner, report, winner.graph)
        standing = (winner, found.checksum, found.source)
        race = PendingRace(lookup.key, request, self._options, standing, self._on_result)
        return Compiled(found.runner, report, winner.graph, races=(race,), redescribe=race.report)

    def _updated(self, known: Compiled, request: Request, lookup: Lookup) -> Compiled:
        """Unless the user has asked for it, only a winner that gives the same bits takes over."""
        from autofuse._tuning.verify import give_same_bits

        (race,) = known.races
        race.has_news = False
        if (found := lookup.take(race.winner, race.checksum, race.source)) is None:
            failure = Trial(race.winner.name, "failed", reason=lookup.rejected[race.checksum])
            race.disprove(lookup.disproved or [failure])
            return known
        race.winner, race.checksum = found.winner, found.checksum
        if race.was_asked or give_same_bits(request.job(self._options), known.runner, found.runner):
            race.served = found.winner
            if not found.winner.to_race_unasked():
                return Compiled(found.runner, race.report(), known.graph)
            return known._replace(runner=found.runner, report=race.report())
        note = f"{found.winner.name} has won. It rounds differently, so it serves from the next run"
        return known._replace(report=dataclasses.replace(known.report, notes=(note,)))
