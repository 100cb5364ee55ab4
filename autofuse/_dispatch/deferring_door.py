"""A call's Python runs as it is, and each run of operators that waited is dispatched."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from autofuse._capture.piece import FEWEST_OPERATORS
from autofuse._capture.refusal import Refusal
from autofuse._deferral import signals
from autofuse._deferral.call import Call
from autofuse._deferral.learning import Memory
from autofuse._deferral.program import Program, Run
from autofuse._dispatch.door import Door, Tally
from autofuse._graph.memory import device_of
from autofuse._options import Options, mode
from autofuse._report import Report, fallback

if TYPE_CHECKING:
    from autofuse._dispatch.dispatcher import Dispatcher

#: What a call costs the host for each torch function in it. On a CPU, eager's own share of that is
#: in the time that a race gives for eager. On a GPU it is not, since there the kernels hide it.
OVERHEAD_SECONDS = {"cpu": 15e-6, "cuda": 30e-6}
#: What watching costs for each Python function that a call enters.
WATCHING_SECONDS = 0.5e-6
#: What it costs to try out an operator, for each of its bytes, and to search an object for arrays.
PROBE_SECONDS, BYTE_SECONDS, SEARCH_SECONDS = 300e-6, 1e-10, 1e-6
#: So many programs of the first call are raced at once. Any other has to come round again first.
RACED_AT_FIRST_SIGHT = 4
#: Programs that one function races in one process.
MAX_PROGRAMS = 32


class DeferringDoor(Door):
    overhead = "the cost of deferring its operators"
    # A step counter takes three calls to show, and its program one more to come round.
    calls_judged = 8

    def __init__(self, function: Callable[..., Any], options: Options, owner: Dispatcher) -> None:
        super().__init__(function, options, owner)
        self._memory = Memory()
        self._device = "cpu"
        #: How many calls in a row have had to learn something.
        self._calls_learning = 0
        self._python_calls = 0

    @property
    def is_unfit(self) -> bool:
        return self._memory.has_met_gradients and torch.is_grad_enabled()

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
            overhead = OVERHEAD_SECONDS[self._device] * call.functions
            # The smaller of two calls' counts, since one of them may import a library.
            overhead += WATCHING_SECONDS * min(call.python_calls, self._python_calls)
            self._python_calls = call.python_calls
            self._tally().overhead_seconds += overhead + self._endless_learning_seconds(call)

    def _endless_learning_seconds(self, call: Call) -> float:
        """What the first calls learn is repaid by all the later ones, unless it never stops."""
        seconds = PROBE_SECONDS * call.learner.probes + BYTE_SECONDS * call.learner.probed_bytes
        seconds += SEARCH_SECONDS * call.arrays.visited
        self._calls_learning = self._calls_learning + 1 if seconds else 0
        return seconds if self._calls_learning > self.calls_judged else 0.0

    def _run_program(self, run: Run) -> None:
        program, tally = run.program, self._tally()
        tally.operators += program.piece.operators
        if program.runner is None:
            program.sightings += 1
            self._device = device_of(run.arguments).type
            if reason := self._reason_not_to_race(program, tally):
                tally.pieces.append((program.piece, fallback(reason, "graph")))
                program.piece.function(*run.arguments)
                return
            program.runner = self._dispatched(run.is_whole, program.piece)
        self._current.run = run
        try:
            program.runner(*run.arguments)
        finally:
            self._current.run = None

    def _reason_not_to_race(self, program: Program, tally: Tally) -> str | None:
        if program.piece.operators < FEWEST_OPERATORS:
            return f"it has fewer than {FEWEST_OPERATORS} operators"
        if program.piece.text not in self._dispatchers and len(self._dispatchers) >= MAX_PROGRAMS:
            return f"{MAX_PROGRAMS} graphs of this function have been raced, which is the limit"
        is_early = tally.is_first and len(tally.raced()) < RACED_AT_FIRST_SIGHT
        if program.sightings > 1 or is_early or mode() == "record":  # which may end any moment
            return None
        return "it is new, and will be raced if it comes round again"

    @contextlib.contextmanager
    def around_tuning(self) -> Iterator[None]:
        run = self._current.run
        try:
            for tensor in run.results:  # a race reads and saves all its inputs
                tensor.zero_()
            with signals.interruptible():
                yield
        except BaseException:  # such as Ctrl-C. Python has gone on as if the operators had run.
            run.program.piece.function(*run.arguments)
            raise
