"""Find a Route for a captured signature: in the cache, or else by a race."""

from __future__ import annotations

from typing import Any

from autofuse import _torch
from autofuse._backends.protocol import Unavailable
from autofuse._cache import store
from autofuse._capture.refusal import Refusal
from autofuse._capture.scalars import ScalarProgram, same_number
from autofuse._capture.survey import Survey
from autofuse._dispatch import signature, winners
from autofuse._dispatch.plan import Hazards, Plan, Route
from autofuse._errors import WarnOnce
from autofuse._graph import settings
from autofuse._graph.memory import device_of
from autofuse._options import Options, strict
from autofuse._report import fallback

#: For one decorated function in one process.
MAX_RACES = 32
#: For one signature: the cases that its numbers select, by branches or by pinned values.
MAX_ROUTES = 8
MAX_VALUES_OF_A_FLOAT = 3


class Router:
    def __init__(self, options: Options, warnings: WarnOnce) -> None:
        self._options = options
        self._warnings = warnings
        self._races = 0

    def add_route(self, plan: Plan, survey: Survey, current_mode: str) -> None:
        """Let the plan serve this call's numbers, or raise Refusal."""
        numbers = survey.numbers.values
        if any(_serves(route, numbers) for route in plan.routes):
            return  # another thread added it while this one waited
        _check_route_limits(plan, survey)
        key = signature.key_of(survey, self._options)
        stored = [(entry, _scalars_of(entry)) for entry in store.find(key)]
        for entry, scalars in sorted(stored, key=lambda pair: -len(pair[1].pinned)):
            exhausted = entry.content["exhausted_budget"]
            outgrown = current_mode == "tune" and exhausted and exhausted < self._options.budget
            applies = not outgrown and scalars.evaluate(numbers) is not None
            if applies and (route := self._load(entry, survey, plan.call)):
                plan.routes.append(route)
                return

        if current_mode == "frozen":
            reason = "AUTOFUSE_MODE is frozen, and the cache has no entry for this call"
            self._warnings.warn("frozen", f"{plan.call} runs eagerly: {reason}")
            pinned = ScalarProgram(dict(enumerate(numbers)))
            if stored and len(plan.routes) < MAX_VALUES_OF_A_FLOAT - 1:  # other numbers may hit
                plan.routes.append(Route(pinned, fallback(reason, plan.call)))
            else:
                plan.otherwise = fallback(reason, plan.call)
            return
        if self._races >= MAX_RACES:
            reason = f"it has had {MAX_RACES} races in this process, which is the limit"
            self._warnings.warn(
                "races", f"{plan.call} runs eagerly, as will other new shapes: {reason}"
            )
            raise Refusal(reason)

        # These two take a while to import, and a warm start needs neither.
        from autofuse._capture.tracer import trace
        from autofuse._dispatch.tune import tune

        earlier = [*(scalars for _, scalars in stored), *(route.scalars for route in plan.routes)]
        tensors = survey.tensors.values
        graph, binding = trace(survey, _changing(numbers, earlier), device_of(tensors))
        hazards = Hazards.of(graph, len(tensors))
        if hazards.occur_in(tensors):
            plan.routes.append(Route(binding.scalars, None, hazards=hazards))
            return
        self._races += 1
        winner, runner = tune(graph, binding, survey, self._options, plan.call)
        winner.publish(key, plan.call)
        plan.routes.append(winner.route(runner, winner.report("tuned", plan.call), len(tensors)))

    def _load(self, entry: store.Entry, survey: Survey, call: str) -> Route | None:
        """None if the entry is damaged or does not load here. Tuning then replaces it."""
        try:
            winner = winners.Winner.read(entry)
            with _torch.tuning_state():
                job = winners.job_for(winner.graph, winner.binding, survey, self._options.lossy)
                runner = winners.load(winner.name, job, winner.artifact)
        except Exception as error:
            if strict() and not isinstance(error, (store.Damaged, Unavailable)):
                raise
            return None
        return winner.route(runner, winner.report("cache", call), len(survey.tensors.values))


def _scalars_of(entry: store.Entry) -> ScalarProgram:
    return ScalarProgram.from_json(entry.content["binding"]["scalars"])


def _serves(route: Route, numbers: list[Any]) -> bool:
    return (
        route.report is not None
        and route.settings in (None, settings.current())
        and route.scalars.evaluate(numbers) is not None
    )


def _changing(numbers: list[Any], earlier: list[ScalarProgram]) -> list[int]:
    """A number starts as a constant, which compilers can fold, until it is seen to change."""
    return [
        index
        for index, number in enumerate(numbers)
        if any(not same_number(program.pinned.get(index), number) for program in earlier)
    ]


def _check_route_limits(plan: Plan, survey: Survey) -> None:
    for index, (number, label) in enumerate(
        zip(survey.numbers.values, survey.numbers.labels, strict=True)
    ):
        seen = {repr(r.scalars.pinned[index]) for r in plan.routes if index in r.scalars.pinned}
        limit = MAX_VALUES_OF_A_FLOAT if isinstance(number, float) else MAX_ROUTES
        if len(seen) >= limit and repr(number) not in seen:
            raise Refusal(f"`{label}` keeps changing, and is used in a way that needs it constant")
    if len(plan.routes) >= MAX_ROUTES:
        raise Refusal(f"its numbers have led to over {MAX_ROUTES} different graphs")
