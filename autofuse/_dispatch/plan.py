"""The hot path: one generated function for each signature, which checks a call and serves it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._capture.binding import Binding
from autofuse._capture.scalars import ScalarProgram
from autofuse._capture.survey import MISS, Survey
from autofuse._dispatch.hazards import Hazards
from autofuse._dispatch.limits import Patience
from autofuse._graph import settings
from autofuse._graph.memory import device_of
from autofuse._graph.source import Source, tuple_of
from autofuse._report import Report

#: Takes `args` and `kwargs`, and returns the call's result or MISS.
Serve = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Owner(Protocol):
    """What the generated code needs of the dispatcher."""

    latest: Any

    def run_eagerly(self, report: Report, args: Any, kwargs: Any) -> Any: ...

    def run_in_pieces(self, report: Report, args: Any, kwargs: Any) -> Any: ...

    def recover(
        self, plan: Plan, route: Route, error: Exception, args: Any, kwargs: Any
    ) -> Any: ...


@dataclass(eq=False)
class Route:
    """What to do for the numbers that `scalars` admits."""

    scalars: ScalarProgram
    #: None leaves the call to the slow path, unless its inputs overlap.
    report: Report | None
    #: Without these two, the call runs eagerly.
    runner: Runner | None = None
    binding: Binding | None = None
    output_count: int = 0
    hazards: Hazards = field(default_factory=Hazards)
    #: cuDNN's switches, for a Graph that depends on them.
    cudnn: list[bool] | None = None
    #: Whether the runner sees to autocast and the default device itself.
    manages_modes: bool = False


class Plan:
    """It keeps none of the call's values alive."""

    def __init__(self, owner: Owner, survey: Survey, call: str, overlapping: Report | None) -> None:
        self._owner = owner
        self._guard = survey.guard.copy()
        self._miss = survey.miss
        self._tensors = survey.tensors.variables
        self._numbers = survey.numbers.variables
        self._objects = survey.objects.variables
        self._device = device_of(survey.tensors.values)
        self._overlapping = overlapping
        autocast = bool(_torch.autocast_dtypes())
        self._needs_plain_operators = autocast or _torch.function_mode_count() > 0
        self.call = call
        self.routes: list[Route] = []
        self.patience = Patience()
        #: Once set, the numbers that no route admits run eagerly with this report.
        self.otherwise: Report | None = None
        self.serve: Serve = lambda args, kwargs: MISS
        source = self._guarded()
        source.lines.append("return True")
        self._recognise = source.function("args, kwargs")

    def recognises(self, args: Any, kwargs: Any) -> bool:
        return self._recognise(args, kwargs) is True

    def admits(self, numbers: list[Any]) -> bool:
        return any(route.scalars.evaluate(numbers) is not None for route in self.routes)

    def _guarded(self) -> Source:
        source = self._guard.copy()
        # Such as a global that has been deleted.
        source.indent_from(0, "try:")
        source.lines.append(f"except Exception: return {self._miss}")
        return source

    def compile(self) -> None:
        source = self._guarded()
        # The most specific first, so that the choice does not depend on the order of the calls.
        for route in sorted(self.routes, key=lambda route: -len(route.scalars.pinned)):
            start = len(source.lines)
            self._emit_route(source, route)
            source.lines.append("break")
            source.indent_from(start, "while True:")  # so that a failed check can `break`
        last = self._eagerly(source, self.otherwise) if self.otherwise else f"return {self._miss}"
        source.lines.append(last)
        self.serve = source.function("args, kwargs")

    def _eagerly(self, source: Source, report: Report) -> str:
        run = self._owner.run_in_pieces if report._needs_python else self._owner.run_eagerly
        return f"return {source.name(run)}({source.name(report)}, args, kwargs)"

    def _emit_route(self, source: Source, route: Route) -> None:
        values = route.scalars.emit(source, self._numbers, "break")
        if route.hazards.are_possible and self._overlapping:
            overlap = route.hazards.condition(source, self._tensors)
            source.lines.append(f"if {overlap}: {self._eagerly(source, self._overlapping)}")
        if route.report is None:
            return
        if route.runner is None or route.binding is None:
            source.lines.append(self._eagerly(source, route.report))
            return
        if route.cudnn:
            unchanged = f"{source.name(settings.of_cudnn)}() == {source.name(route.cudnn)}"
            source.lines.append(f"if not {unchanged}: break")
        source.lines.append(f"{source.name(self._owner)}.latest = {source.name(route.report)}")
        start = len(source.lines)
        inputs = route.binding.emit_inputs(source, self._device, self._tensors, values)
        outputs = [source.variable() for _ in range(route.output_count)]
        source.lines.append(
            f"{tuple_of(outputs)} = {source.name(route.runner)}({', '.join(inputs)})"
        )
        if self._needs_plain_operators and not route.manages_modes:
            switches = _torch.without_function_modes, _torch.without_autocast
            source.indent_from(start, f"with {'(), '.join(map(source.name, switches))}():")
        source.indent_from(start, "try:")
        failure = source.variable()
        source.lines.append(f"except Exception as error: {failure} = error")
        names = {
            "input": self._tensors,
            "output": outputs,
            "value": values,
            "object": self._objects,
        }
        start = len(source.lines)
        source.lines.append(f"return {route.binding.emit_result(source, self._device, names)}")
        source.indent_from(start, "else:")
        # Outside the handler, so that eager's exception is not chained to ours.
        recover = source.name(functools.partial(self._owner.recover, self, route))
        source.lines.append(f"return {recover}({failure}, args, kwargs)")
