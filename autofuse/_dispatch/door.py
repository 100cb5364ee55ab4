"""What the doors for Python that has to run share: their pieces, budget, reports and rests."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from autofuse import _torch
from autofuse._capture.piece import Piece
from autofuse._capture.refusal import Refusal
from autofuse._options import Options, mode
from autofuse._report import Report, combined

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: A call that its door makes slower goes back to eager for this many calls, then 8 times as many.
FIRST_REST = 512
#: The share of the budget that each graph may use, unless it is the whole call.
BUDGET_SHARE = 1 / 2
MAX_PROBLEMS = 1024
_MAX_NOTES = 12


@dataclass
class Tally:
    """What one call did."""

    #: Whether it is the first with a problem of its size.
    is_first: bool = False
    operators: int = 0
    pieces: list[tuple[Piece, Report]] = field(default_factory=list)
    #: What going through the door has cost, by estimate.
    overhead_seconds: float = 0.0
    tuning_seconds: float = 0.0

    def raced(self) -> list[Report]:
        return list({id(r): r for _, r in self.pieces if r.source != "fallback"}.values())


@dataclass
class _Account:
    """For one size of problem."""

    calls: int = 0
    balance_seconds: float = 0.0
    #: While `rest_left` lasts, calls run eagerly with this report.
    report: Report | None = None
    rest_length: int = 0
    rest_left: int = 0


class Door(abc.ABC):
    #: For the report: what a call that is too small does not repay.
    overhead: ClassVar[str]
    #: The calls over which it has to repay that.
    calls_judged: ClassVar[int] = 1
    #: Whether each number that a piece takes is known to change.
    passes_only_changing_numbers: ClassVar[bool] = False

    def __init__(self, function: Callable[..., Any], options: Options, owner: Dispatcher) -> None:
        self._function, self._options, self._owner = function, options, owner
        self._dispatchers: dict[str, Dispatcher] = {}
        self._accounts: dict[Hashable, _Account] = {}
        self._current = threading.local()

    @property
    def is_unfit(self) -> bool:
        """Whether it has found that it cannot fuse calls like this one."""
        return False

    @abc.abstractmethod
    def _run(self, refusal: Report, args: Any, kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def _obstacles(self) -> Iterable[str]:
        """What kept parts of the function from being fused, each with the user's line."""

    def call(self, problem: Hashable, refusal: Report, args: Any, kwargs: Any) -> Any:
        account = self._accounts.get(problem)
        if account and account.report and account.rest_left:
            account.rest_left -= 1
            return self._owner.run_eagerly(account.report, args, kwargs)
        if _torch.active_transform() or _torch.saves_through_hooks() or _torch.is_capturing():
            return self._owner.run_eagerly(refusal, args, kwargs)
        outer, tally = getattr(self._current, "tally", None), Tally(account is None)
        self._current.tally = tally
        self._owner.latest = functools.partial(self._report, refusal, tally)
        try:
            result = self._run(refusal, args, kwargs)
        finally:
            self._current.tally = outer
        if account is None:
            if len(self._accounts) >= MAX_PROBLEMS:
                self._accounts.clear()
            account = self._accounts[problem] = _Account()
        self._settle(account, refusal, tally)
        return result

    def _settle(self, account: _Account, refusal: Report, tally: Tally) -> None:
        # From the races' figures and not a new timing, so that every run decides alike.
        saved = sum(report._seconds_saved for _, report in tally.pieces)
        account.balance_seconds += saved - tally.overhead_seconds
        account.calls += 1
        if account.calls < self.calls_judged:
            return
        # A recording saves nothing yet, and must go on seeing calls.
        if account.balance_seconds < 0 and mode() != "record":
            account.report = self._fallback(refusal, tally)
            account.rest_left = account.rest_length = 8 * account.rest_length or FIRST_REST
        account.calls, account.balance_seconds = 0, 0.0

    def around_tuning(self) -> contextlib.AbstractContextManager[None]:
        """Entered while a piece is looked up or raced."""
        return contextlib.nullcontext()

    def budget_is_spent(self) -> bool:
        return self._tally().tuning_seconds >= self._options.budget

    def _tally(self) -> Tally:
        # A graph can also run outside a call, as when a generator that it returned is resumed.
        return getattr(self._current, "tally", None) or Tally()

    def _dispatched(self, is_whole: bool, piece: Piece) -> Callable[..., Any]:
        if piece.text not in self._dispatchers:
            budget = self._options.budget * (1 if is_whole else BUDGET_SHARE)
            options = dataclasses.replace(self._options, budget=budget)
            piece.function.__name__ = f"line {piece.location.line}" if piece.location else "graph"
            self._dispatchers[piece.text] = type(self._owner)(piece.function, options, self)
        dispatcher = self._dispatchers[piece.text]

        def fused_piece(*values: Any) -> Any:
            serving, start, tally = dispatcher.serving, time.monotonic(), self._tally()
            result = dispatcher.call(values, {})
            if dispatcher.serving is not serving:
                tally.tuning_seconds += time.monotonic() - start
            tally.pieces.append((piece, dispatcher.latest))
            return result

        return fused_piece

    def _notes(self, refusal: Report, tally: Tally) -> list[str]:
        fused = sum(piece.operators for piece, report in tally.pieces if report.winner != "eager")
        notes = [f"{fused} of the {tally.operators} operators that were captured run fused"]
        notes += [*refusal.notes, *self._obstacles()]
        notes += dict.fromkeys(
            str(Refusal(f"a graph runs eagerly: {report.reason}", piece.location))
            for piece, report in tally.pieces
            if report.source == "fallback"
        )
        extra = len(notes) - _MAX_NOTES
        return notes[:_MAX_NOTES] + [f"and {extra} more"] * (extra > 0)

    def _fallback(self, refusal: Report, tally: Tally) -> Report:
        reason = f"{refusal.reason}, and the graphs found in it would not repay {self.overhead}"
        notes, graphs = tuple(self._notes(refusal, tally)), tuple(tally.raced())
        return dataclasses.replace(refusal, reason=reason, notes=notes, _graphs=graphs)

    def _report(self, refusal: Report, tally: Tally) -> Report:
        if not tally.raced():
            return self._fallback(refusal, tally)
        return combined(tally.raced(), refusal._call, self._notes(refusal, tally))
