"""The slow path: what happens to a call that no Plan serves yet."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autofuse import _torch
from autofuse._capture.refusal import Location, Refusal, about_python
from autofuse._capture.survey import MISS, Survey
from autofuse._dispatch import signature
from autofuse._dispatch.plan import Plan, Route, Serve
from autofuse._dispatch.routing import Router
from autofuse._errors import Fatal, WarnOnce, summarise
from autofuse._options import Options, mode, strict
from autofuse._report import Report, fallback

if TYPE_CHECKING:
    from autofuse._dispatch.door import Door
    from autofuse._dispatch.doors import Doors

#: For one decorated function in one process.
MAX_SIGNATURES = 128

# One race at a time, since two would spoil each other's timings.
_lock = _torch.ForkSafeLock()

# `os.environ.get` costs a microsecond, which is too much for every call.
_ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_MODE_VARIABLE = os.environ.encodekey("AUTOFUSE_MODE")


class Dispatcher:
    def __init__(
        self, function: Callable[..., Any], options: Options, piece_of: Door | None = None
    ) -> None:
        """`piece_of` is the door that cut this function out of a larger one."""
        self._function, self._options, self._piece_of = function, options, piece_of
        self._doors: Doors | None = None
        self._name = getattr(function, "__name__", type(function).__name__)
        self._plans: list[Plan] = []
        self._warnings = WarnOnce()
        self._router = Router(options, self._warnings)
        self._mode: Any = None
        #: What the hot path tries, in order. It is replaced, never changed, as threads read it.
        self.serving: tuple[Serve, ...] = ()
        #: A Report, or a way to make one where that would slow down every call.
        self.latest: Any = self._fallback("it has not been called yet")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for serve in self.serving:
            result = serve(args, kwargs)
            if result is not MISS:
                return result
        return self._miss(args, kwargs)

    def report(self) -> Report:
        latest = self.latest
        return latest if isinstance(latest, Report) else latest()

    def _fallback(self, reason: str, call: str | None = None) -> Report:
        return fallback(reason, call or self._name)

    def refused(self, error: Exception, call: str | None = None) -> Report:
        needs_python = isinstance(error, Refusal) and error.needs_python and not self._piece_of
        if needs_python and (obstacle := _torch.why_not_dynamo()):
            return self._fallback(f"{self._explain(error)}; {obstacle}", call)
        return replace(self._fallback(self._explain(error), call), _needs_python=needs_python)

    def run_eagerly(self, report: Report, args: Any, kwargs: Any) -> Any:
        self.latest = report
        return self._function(*args, **kwargs)

    def run_in_pieces(self, report: Report, args: Any, kwargs: Any) -> Any:
        """The function is not closed, so a door has to cut it into functions that are."""
        if self._doors is None:
            from autofuse._dispatch.doors import Doors

            self._doors = Doors(self._function, self._options, self)
        return self._doors.call(report, args, kwargs)

    def recover(self, plan: Plan, route: Route, error: Exception, args: Any, kwargs: Any) -> Any:
        """A winner raised, and has changed nothing. Eager decides whether the call is at fault."""
        assert route.report is not None
        winner = route.report.winner
        report = self._fallback(f"{winner} raised {summarise(error)}", plan.call)
        result = self.run_eagerly(report, args, kwargs)
        if strict():
            raise error
        if not isinstance(error, torch.cuda.OutOfMemoryError):
            with _lock.current:
                route.runner, route.report = None, report
                self._install(plan)
            self._warnings.warn("raised", str(report))
        return result

    def _miss(self, args: Any, kwargs: Any) -> Any:
        if transform := _torch.active_transform():
            return self.run_eagerly(self._fallback(f"it is called under {transform}"), args, kwargs)
        if _torch.is_capturing():
            reason = "its first call is inside a CUDA graph capture; call it once before that"
            return self.run_eagerly(self._fallback(reason), args, kwargs)
        door = self._piece_of
        with door.around_tuning() if door else contextlib.nullcontext(), _lock.current:
            finish = self._prepare(mode(), args, kwargs)
        return finish()

    def _prepare(self, current_mode: str, args: Any, kwargs: Any) -> Callable[[], Any]:
        """Make a Plan serve this call. What is returned does the call, outside the lock."""

        def eagerly(reason: str) -> Callable[[], Any]:
            return lambda: self.run_eagerly(self._fallback(reason), args, kwargs)

        def serve() -> Any:
            result = plan.serve(args, kwargs)
            if result is MISS:  # another thread changed what the function reads
                assert not strict(), "a plan missed the call that it was made for"
                return eagerly("what it reads changed during the call")()
            return result

        if self._mode != _ENVIRONMENT.get(_MODE_VARIABLE):
            self._mode, self._plans, self.serving = _ENVIRONMENT.get(_MODE_VARIABLE), [], ()
        found = next((plan for plan in self._plans if plan.recognises(args, kwargs)), None)
        if found is None and len(self._plans) >= MAX_SIGNATURES:
            return eagerly(f"it has been called with over {MAX_SIGNATURES} signatures")
        survey = Survey()
        survey.require(
            f"{survey.guard.name(_ENVIRONMENT.get)}({survey.guard.name(_MODE_VARIABLE)})"
            f" == {survey.guard.name(self._mode)}"
        )
        try:
            if current_mode == "off":
                raise Refusal("AUTOFUSE_MODE is off")
            with about_python():
                survey.walk(self._function, args, kwargs)
            signature.guard_signature(survey)
        except Exception as error:
            plan = Plan(self, survey, self._name, None)
            plan.otherwise = self.refused(error)
            self._install(plan)
            return serve

        call = signature.describe_call(self._name, survey.tensors.values)
        overlapping = self._fallback("an argument that it writes to overlaps another", call)
        plan = found or Plan(self, survey, call, overlapping)
        try:
            programs = [route.scalars for route in plan.routes]
            if reason := plan.patience.reason_to_wait(programs, survey.numbers):
                return eagerly(reason)
            with _torch.safe_after_fork():
                self._add_route(plan, survey, current_mode)
        except Refusal as refusal:
            report = self.refused(refusal, call)
            if refusal.changed_container is not None:  # a growing list must not make new plans
                survey.forget_contents(refusal.changed_container)
                plan = Plan(self, survey, call, None)
                plan.otherwise = report
            elif refusal.scalars is None:
                plan.otherwise = report
            elif refusal.may_depend_on_data:
                route = Route(refusal.scalars, report)
                return lambda: self._run_then_add(plan, route, args, kwargs)
            else:
                plan.routes.append(Route(refusal.scalars, report))
        except Exception as error:
            plan.otherwise = self.refused(error, call)
        self._install(plan)
        return serve

    def _add_route(self, plan: Plan, survey: Survey, current_mode: str) -> None:
        if self._piece_of:
            if self._piece_of.passes_only_changing_numbers:
                survey.changing = survey.numbers_among_arguments
            if current_mode == "tune" and self._piece_of.budget_is_spent():
                current_mode = "spent"
        if not survey.differentiable:
            self._router.add_route(plan, survey, current_mode)
        elif not plan.admits(survey.numbers.values):  # or another thread has just added it
            from autofuse._dispatch.gradients import route_with_gradients

            shared = replace(self._options, budget=self._options.budget / 2)
            part = functools.partial(Dispatcher, options=shared, piece_of=self._piece_of)
            plan.routes.append(route_with_gradients(plan, survey, part))

    def _run_then_add(self, plan: Plan, route: Route, args: Any, kwargs: Any) -> Any:
        """If eager raises too, only this call was at fault, and the next may yet be fused."""
        assert route.report is not None
        result = self.run_eagerly(route.report, args, kwargs)
        with _lock.current:
            plan.routes.append(route)
            self._install(plan)
        return result

    def _explain(self, error: Exception) -> str:
        if isinstance(error, Refusal):
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            if self._piece_of:  # its lines are generated, and the door knows the user's
                return error.reason
            return str(error.at(code and Location(code.co_filename, code.co_firstlineno)))
        if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
            reason = "there was not enough memory to tune it"
        elif strict() or isinstance(error, (Fatal, Warning)):
            raise error
        else:
            reason = f"autofuse met an internal error, {summarise(error)}"
        self._warnings.warn("error", f"{self._name} runs eagerly: {reason}")
        return reason

    def _install(self, plan: Plan) -> None:
        plan.compile()
        if plan not in self._plans:
            self._plans.append(plan)
        # A refusal's guard stops at its cause, so it may match calls that have a better plan.
        ordered = sorted(self._plans, key=lambda plan: not plan.routes)
        self.serving = tuple(plan.serve for plan in ordered)
