"""Calls whose Python has to run: Dynamo runs it, and each graph that it finds is dispatched."""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from autofuse import _torch
from autofuse._capture import dynamo, pieces
from autofuse._capture.refusal import Refusal
from autofuse._errors import Fatal
from autofuse._options import Options, mode, strict
from autofuse._report import Report, combined

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: What entering Dynamo, and each of its graphs, costs a call.
OVERHEAD_SECONDS = 25e-6
#: A call that Dynamo makes slower goes back to eager for this many calls, then 8 times as many.
FIRST_REST = 512
#: The share of the budget that each graph may use, unless it is the whole call.
BUDGET_SHARE = 1 / 2
_MAX_RESTING = 1024
_MAX_NOTES = 12


@dataclass
class _Tally:
    """What one call did."""

    graphs: int = 0
    operators: int = 0
    pieces: list[tuple[pieces.Piece, Report]] = field(default_factory=list)
    tuning_seconds: float = 0.0
    #: Whether it raised before it had changed anything.
    may_start_again: bool = False

    def raced(self) -> list[Report]:
        return list({id(r): r for _, r in self.pieces if r.source != "fallback"}.values())


@dataclass
class _Rest:
    report: Report
    length: int
    left: int


class Door:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        owner: Dispatcher,
        new_dispatcher: Callable[..., Dispatcher],
    ) -> None:
        self._options, self._owner, self._new_dispatcher = options, owner, new_dispatcher
        self._tracer = dynamo.Tracer(function, self._compile)
        self._dispatchers: dict[str, Dispatcher] = {}
        self._resting: dict[Any, _Rest] = {}
        self._current = threading.local()

    def call(self, refusal: Report, args: Any, kwargs: Any) -> Any:
        key = _size_key(args)
        rest = self._resting.get(key)
        if rest and rest.left:
            rest.left -= 1
            return self._owner.run_eagerly(rest.report, args, kwargs)
        if _torch.active_transform() or _torch.saves_through_hooks() or _torch.is_capturing():
            return self._owner.run_eagerly(refusal, args, kwargs)
        outer, tally = getattr(self._current, "tally", None), _Tally()
        self._current.tally = tally
        self._owner.latest = functools.partial(self._report, refusal, tally)
        try:
            result = self._tracer.run(*args, **kwargs)
        except Exception as error:
            if not tally.may_start_again:
                raise
            failure = error
        finally:
            self._current.tally = outer
        if tally.may_start_again:  # eager gives the side effects that come before the error
            result = self._owner.run_eagerly(refusal, args, kwargs)
            if strict():
                raise failure
            return result
        # From the races' figures and not a new timing, so that every run decides alike.
        saved = sum(report._seconds_saved for _, report in tally.pieces)
        # A recording saves nothing yet, and must go on seeing calls.
        if saved < OVERHEAD_SECONDS * (1 + tally.graphs) and mode() != "record":
            if len(self._resting) >= _MAX_RESTING:
                self._resting.clear()
            length = 8 * rest.length if rest else FIRST_REST
            self._resting[key] = _Rest(self._fallback(refusal, tally), length, length)
        return result

    def budget_is_spent(self) -> bool:
        return self._tally().tuning_seconds >= self._options.budget

    def _tally(self) -> _Tally:
        # A graph can also run outside a call, as when a generator that it returned is resumed.
        return getattr(self._current, "tally", None) or _Tally()

    def _compile(
        self, module: torch.fx.GraphModule, inputs: list[Any], is_whole: bool
    ) -> Callable[..., Any]:
        pieces.dry_run(module, inputs)
        function, operators = pieces.split(module, functools.partial(self._wrap, is_whole))

        def graph(*values: Any) -> Any:
            tally = self._tally()
            tally.graphs += 1
            tally.operators += operators
            grad_mode, versions = torch.is_grad_enabled(), _versions(values)
            try:
                return function(*values)
            except BaseException as error:
                torch.set_grad_enabled(grad_mode)  # the graph has no `with` to restore it
                # Python's side effects follow the graph, so none has happened yet.
                is_users = isinstance(error, Exception) and not isinstance(error, Fatal)
                if is_whole and is_users and versions is not None and versions == _versions(values):
                    tally.may_start_again = True
                raise

        return graph

    def _wrap(self, is_whole: bool, piece: pieces.Piece) -> Callable[..., Any]:
        if piece.text not in self._dispatchers:
            budget = self._options.budget * (1 if is_whole else BUDGET_SHARE)
            options = dataclasses.replace(self._options, budget=budget)
            piece.function.__name__ = f"line {piece.location.line}" if piece.location else "graph"
            self._dispatchers[piece.text] = self._new_dispatcher(piece.function, options, self)
        dispatcher = self._dispatchers[piece.text]

        def fused_piece(*values: Any) -> Any:
            serving, start, tally = dispatcher.serving, time.monotonic(), self._tally()
            result = dispatcher.call(values, {})
            if dispatcher.serving is not serving:
                tally.tuning_seconds += time.monotonic() - start
            tally.pieces.append((piece, dispatcher.latest))
            return result

        return fused_piece

    def _notes(self, tally: _Tally) -> list[str]:
        fused = sum(piece.operators for piece, report in tally.pieces if report.winner != "eager")
        notes = [f"{fused} of the {tally.operators} operators that were captured run fused"]
        notes += self._tracer.obstacles
        notes += dict.fromkeys(
            str(Refusal(f"a graph runs eagerly: {report.reason}", piece.location))
            for piece, report in tally.pieces
            if report.source == "fallback"
        )
        extra = len(notes) - _MAX_NOTES
        return notes[:_MAX_NOTES] + [f"and {extra} more"] * (extra > 0)

    def _fallback(self, refusal: Report, tally: _Tally) -> Report:
        reason = f"{refusal.reason}, and the graphs found in it would not repay Dynamo's overhead"
        notes, graphs = tuple(self._notes(tally)), tuple(tally.raced())
        return dataclasses.replace(refusal, reason=reason, notes=notes, _graphs=graphs)

    def _report(self, refusal: Report, tally: _Tally) -> Report:
        if not tally.raced():
            return self._fallback(refusal, tally)
        return combined(tally.raced(), refusal._call, self._notes(tally))


def _versions(values: tuple[Any, ...]) -> list[int] | None:
    try:
        return [value._version for value in values if isinstance(value, torch.Tensor)]
    except RuntimeError:  # inference tensors have none
        return None


def _size_key(args: tuple[Any, ...]) -> Any:
    """Tells a small problem from a large one: by its tensors' shapes, or else by its solver."""
    shapes = tuple(argument.shape for argument in args if type(argument) is torch.Tensor)
    return shapes or (id(args[0]) if args and hasattr(args[0], "__dict__") else None)
