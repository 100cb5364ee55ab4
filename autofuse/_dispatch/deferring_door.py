"""A call's Python runs as it is, and each run of operators that waited is dispatched."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from autofuse._capture.piece import FEWEST_OPERATORS
from autofuse._capture.refusal import Refusal
from autofuse._deferral.call import Call, Memory
from autofuse._deferral.program import Program
from autofuse._dispatch.door import Door
from autofuse._options import Options
from autofuse._report import Report, fallback

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: What waiting adds to each torch function that a call uses.
OVERHEAD_SECONDS = 6e-6
#: So many programs of the first call are raced at once. Any other has to come round again first.
RACED_AT_FIRST_SIGHT = 4
#: Programs that one function races in one process.
MAX_PROGRAMS = 32
_MAX_SIGHTINGS = 1024


class DeferringDoor(Door):
    overhead = "the cost of deferring its operators"
    # A step counter takes three calls to show, and its program one more to come round.
    calls_judged = 8
    owes_results = True

    def __init__(self, function: Callable[..., Any], options: Options, owner: Dispatcher) -> None:
        super().__init__(function, options, owner)
        self._memory = Memory()
        self._seen: set[int] = set()
        self._is_first_call = True

    def _obstacles(self) -> Iterable[str]:
        return [str(Refusal(*obstacle)) for obstacle in list(self._memory.obstacles)]

    def _run(self, refusal: Report, args: Any, kwargs: Any) -> Any:
        if sys.getprofile() is not None:
            reason = f"{refusal.reason}, and its operators cannot be deferred under a profiler"
            return self._owner.run_eagerly(fallback(reason, refusal._call), args, kwargs)
        call = Call(self._memory, self._run_program)
        try:
            return call.run(self._function, args, kwargs)
        finally:
            self._is_first_call = False
            self._tally().overhead_seconds += OVERHEAD_SECONDS * call.functions

    def _run_program(self, program: Program, arguments: list[Any], is_whole: bool) -> None:
        piece, tally = program.piece, self._tally()
        tally.operators += piece.operators
        if program.runner is None:
            if reason := self._reason_not_to_race(program):
                tally.pieces.append((piece, fallback(reason, "graph")))
                piece.function(*arguments)
                return
            program.runner = self._dispatched(is_whole, piece)
        program.runner(*arguments)

    def _reason_not_to_race(self, program: Program) -> str | None:
        text = program.piece.text
        if program.piece.operators < FEWEST_OPERATORS:
            return f"it has fewer than {FEWEST_OPERATORS} operators"
        if text in self._dispatchers:
            return None
        if len(self._dispatchers) >= MAX_PROGRAMS:
            return f"{MAX_PROGRAMS} graphs of this function have been raced, which is the limit"
        is_early = self._is_first_call and len(self._dispatchers) < RACED_AT_FIRST_SIGHT
        if is_early or hash(text) in self._seen:
            return None
        if len(self._seen) >= _MAX_SIGHTINGS:
            self._seen.clear()
        self._seen.add(hash(text))
        return "it is new, and will be raced if it comes round again"
