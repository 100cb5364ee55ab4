"""From a Graph to what runs it: the winner in memory or in the cache, or else as the mode says."""

from __future__ import annotations

import dataclasses

from autofuse._cache import keys, store
from autofuse._cache.claim import Claim
from autofuse._capture.refusal import Refusal
from autofuse._dispatch import signature
from autofuse._dispatch.lookup import Lookup
from autofuse._dispatch.winners import Compiled, Request
from autofuse._errors import CacheMiss, WarnOnce
from autofuse._options import Options, mode
from autofuse._report import fallback

#: For one decorated function in one process.
MAX_RACES = 32
OUT_OF_BUDGET = "the budget ran out before this graph"


class Outdated(Exception):
    """While this process waited for its turn, another stored a trace that may serve the call."""


class Graphs:
    """Tuning is imported late: that takes a while, and a warm start does not need it."""

    def __init__(self, code: str, options: Options, warnings: WarnOnce) -> None:
        self._code, self._options, self._warnings = code, options, warnings
        self._known: dict[str, Compiled] = {}
        self._races = 0

    def _lookup(self, request: Request) -> tuple[str, Lookup]:
        device = request.device
        key = signature.graph_key(self._code, request.inputs, device, self._options, request.role)
        name = keys.digest(
            [str(key.folder), request.digest, str(device), keys.thread_count(device)]
        )
        return name, Lookup(key, request, self._options, self._warnings)

    def cached(self, request: Request) -> Compiled | None:
        name, lookup = self._lookup(request)
        if name not in self._known and mode() != "record":
            if (compiled := lookup.load(may_tune=mode() == "tune")) is None:
                return None
            self._known[name] = compiled
        return self._known.get(name)

    def compile(self, request: Request) -> Compiled:
        """It may raise Refusal, CacheMiss or Outdated."""
        if compiled := self.cached(request):
            return compiled
        name, lookup = self._lookup(request)
        match mode():
            case "record":
                from autofuse._dispatch import recording

                reason = recording.record(lookup.key, request, self._options, self._warnings)
            case "frozen":
                reason = "AUTOFUSE_MODE is frozen, and the cache has no entry for this call"
                self._warnings.warn("frozen", f"{request.call} runs eagerly: {reason}")
            case "require":
                request.check()  # a call that no tuning would give an entry is not a miss
                lookup.load(may_tune=False)
                raise CacheMiss(lookup.explain_miss())
            case _ if not request.budget:
                reason = OUT_OF_BUDGET
            case _:
                self._known[name] = self._tune(request, lookup)
                return self._known[name]
        return Compiled(None, fallback(reason, request.call), request.graph())

    def _tune(self, request: Request, lookup: Lookup) -> Compiled:
        if self._races >= MAX_RACES:
            reason = f"it has had {MAX_RACES} races in this process, which is the limit"
            message = f"{request.call} runs eagerly, as will other new shapes: {reason}"
            self._warnings.warn("races", message)
            raise Refusal(reason)
        with Claim(lookup.key, request.budget) as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                if compiled := lookup.load(may_tune=True):
                    return compiled
            if request.is_outdated():
                raise Outdated
            from autofuse._dispatch.tune import tune

            self._races += 1
            options = dataclasses.replace(self._options, budget=request.budget)
            winner, runner = tune(request, options, lookup.outgrown)
            entry, parts = winner.to_entry(lookup.key, request.call)
            standing = store.publish_or_warn(entry, parts, replacing=lookup.rejected)
            request.publish()  # while the others still wait
            if standing.checksum != entry.checksum and (compiled := lookup.load(may_tune=False)):
                return compiled  # another process published first, and all must use one winner
            return Compiled(runner, winner.report("tuned", request.call), winner.graph)
