"""Find a Route for a captured signature: in the cache, or else as the mode says."""

from __future__ import annotations

from typing import Any

from autofuse._cache import store
from autofuse._cache.claim import Claim
from autofuse._cache.entry import RECORDING
from autofuse._capture.binding import Binding
from autofuse._capture.refusal import Refusal
from autofuse._capture.scalars import ScalarProgram
from autofuse._capture.survey import Survey
from autofuse._dispatch import signature, winners
from autofuse._dispatch.hazards import Hazards
from autofuse._dispatch.limits import VALUES_RACED_AT_ONCE, changing_numbers
from autofuse._dispatch.lookup import Lookup
from autofuse._dispatch.plan import Plan, Route
from autofuse._errors import CacheMiss, WarnOnce
from autofuse._graph import settings
from autofuse._graph.graph import Graph
from autofuse._graph.memory import device_of
from autofuse._options import Options
from autofuse._report import fallback

#: For one decorated function in one process.
MAX_RACES = 32


class Router:
    """Tracing and tuning are imported late: they take a while, and a warm start needs neither."""

    def __init__(self, options: Options, warnings: WarnOnce) -> None:
        self._options = options
        self._warnings = warnings
        self._races = 0

    def add_route(self, plan: Plan, survey: Survey, current_mode: str) -> None:
        """Let the plan serve this call's numbers, or raise Refusal or CacheMiss."""
        if any(_serves(route, survey.numbers.values) for route in plan.routes):
            return  # another thread added it while this one waited
        key = signature.key_of(survey, self._options)
        lookup = Lookup(key, survey, self._options, plan.call, self._warnings)
        if current_mode == "record":
            plan.routes.append(self._record(plan, survey, lookup))
        elif route := lookup.route(may_tune=current_mode == "tune"):
            plan.routes.append(route)
        elif current_mode == "frozen":
            reason = "AUTOFUSE_MODE is frozen, and the cache has no entry for this call"
            self._warnings.warn("frozen", f"{plan.call} runs eagerly: {reason}")
            self._run_eagerly(plan, survey, lookup, reason)
        elif current_mode == "spent":
            self._run_eagerly(plan, survey, lookup, "the budget ran out before this graph")
        elif current_mode == "require":
            plan.routes.append(self._excuse_or_raise(plan, survey, lookup))
        else:
            plan.routes.append(self._tune(plan, survey, lookup))

    def _run_eagerly(self, plan: Plan, survey: Survey, lookup: Lookup, reason: str) -> None:
        pinned = ScalarProgram(dict(enumerate(survey.numbers.values)))
        if lookup.stored and len(plan.routes) < VALUES_RACED_AT_ONCE - 1:  # other numbers may hit
            plan.routes.append(Route(pinned, fallback(reason, plan.call)))
        else:
            plan.otherwise = fallback(reason, plan.call)

    def _excuse_or_raise(self, plan: Plan, survey: Survey, lookup: Lookup) -> Route:
        """A call that no amount of tuning would give an entry is not a miss."""
        from autofuse._dispatch.tune import checked_job

        graph, binding = _trace(survey, _changing(plan, survey, lookup.stored))
        if route := _overlapping(graph, binding, survey):
            return route
        checked_job(graph, binding, survey, self._options)
        raise CacheMiss(lookup.explain_miss())

    def _record(self, plan: Plan, survey: Survey, lookup: Lookup) -> Route:
        from autofuse._dispatch import recording

        report = fallback("AUTOFUSE_MODE is record; `autofuse tune` will tune this call", plan.call)
        key = lookup.key.for_any_machine()
        stored = [winners.scalars_of(e) for e in store.find(key, RECORDING) if recording.counts(e)]
        for scalars in stored:
            if scalars.evaluate(survey.numbers.values) is not None:
                return Route(scalars, report)
        graph, binding = _trace(survey, _changing(plan, survey, stored))
        if route := _overlapping(graph, binding, survey):
            return route
        try:
            recording.record(key, graph, binding, survey, self._options, plan.call)
        except recording.TooLarge as error:
            self._warnings.warn("record", f"{plan.call} is not recorded: {error}")
            report = fallback(f"it could not be recorded: {error}", plan.call)
        return Route(binding.scalars, report)

    def _tune(self, plan: Plan, survey: Survey, lookup: Lookup) -> Route:
        if self._races >= MAX_RACES:
            reason = f"it has had {MAX_RACES} races in this process, which is the limit"
            self._warnings.warn(
                "races", f"{plan.call} runs eagerly, as will other new shapes: {reason}"
            )
            raise Refusal(reason)
        # Before the claim, so that ranks do not queue up only to be refused one by one.
        changing = _changing(plan, survey, lookup.stored)
        graph, binding = _trace(survey, changing)
        if route := _overlapping(graph, binding, survey):
            return route
        with Claim(lookup.key, self._options.budget) as claim:
            while not claim.our_turn:
                claim.take_or_wait()
                if route := lookup.route(may_tune=True):
                    return route
            if lookup.outgrown:
                graph, binding = lookup.outgrown.graph, lookup.outgrown.binding
            elif (now_changing := _changing(plan, survey, lookup.stored)) != changing:
                graph, binding = _trace(survey, now_changing)  # another rank has other numbers
            return self._race(graph, binding, survey, lookup, plan.call)

    def _race(
        self, graph: Graph, binding: Binding, survey: Survey, lookup: Lookup, call: str
    ) -> Route:
        from autofuse._dispatch.tune import tune

        self._races += 1
        winner, runner = tune(graph, binding, survey, self._options, call, lookup.outgrown)
        entry, parts = winner.to_entry(lookup.key, call)
        standing = store.publish_or_warn(entry, parts, replacing=lookup.rejected)
        if standing.checksum != entry.checksum and (route := lookup.route(may_tune=False)):
            return route  # another process published first, and all must use one winner
        return winner.route(runner, winner.report("tuned", call), len(survey.tensors.values))


def _trace(survey: Survey, changing: list[int]) -> tuple[Graph, Binding]:
    from autofuse._capture.tracer import trace

    return trace(survey, changing, device_of(survey.tensors.values))


def _overlapping(graph: Graph, binding: Binding, survey: Survey) -> Route | None:
    """If this call writes to an argument that overlaps another, a Route that runs such eagerly."""
    tensors = survey.tensors.values
    hazards = Hazards.of(graph, len(tensors))
    return Route(binding.scalars, None, hazards=hazards) if hazards.occur_in(tensors) else None


def _serves(route: Route, numbers: list[Any]) -> bool:
    return (
        route.report is not None
        and route.cudnn in (None, settings.of_cudnn())
        and route.scalars.evaluate(numbers) is not None
    )


def _changing(plan: Plan, survey: Survey, stored: list[ScalarProgram]) -> list[int]:
    earlier = [*stored, *(route.scalars for route in plan.routes)]
    return changing_numbers(survey.numbers.values, earlier)
