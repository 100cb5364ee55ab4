"""Runs a call that is split: its specializations in turn, and Python's instructions between them.

    u = step(u)      specialization 1, which leaves the interpreter before `print`
    print(t)         one instruction, in the plain interpreter
    u = step(u)      specialization 2, which reads from the interpreter's frames

A time loop is split from the code round it too, and is served by a LoopSpecialization.
"""

from __future__ import annotations

import collections
import enum
import functools
import time
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.utils.checkpoint import checkpoint

from autofuse import _torch
from autofuse._capture import iterators
from autofuse._capture.codegen import MISS
from autofuse._capture.interpreter import Frame, Interpreter
from autofuse._capture.refusal import UNSETTLED
from autofuse._capture.unrolling import MAX_ALIKE
from autofuse._dispatch import dtensors, notes
from autofuse._dispatch.autograd import stacking
from autofuse._dispatch.entry_point import EntryPoint
from autofuse._dispatch.graphs.fallback_errors import raise_if_forbidden
from autofuse._dispatch.specialization import Specialization
from autofuse._errors import Disagreement
from autofuse._report import Report, fallback

#: The iterations that a loop is given to settle into one layout and one set of types.
_SETTLING = 2


class _AfterChunk(enum.Enum):
    GOES_ON = enum.auto()
    #: The next iteration runs in Python, or the loop has ended.
    STOPPED = enum.auto()


class SplitCallOwner(Protocol):
    """The part of the Dispatcher that a split call uses."""

    is_repeatable: bool

    def specialize_resumed(self, entry: EntryPoint, call: SplitCall) -> Specialization | None: ...

    def call_callee(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def parts_of_latest_callee(self) -> Mapping[Specialization, int]: ...


class _FusingInterpreter(Interpreter):
    """Runs the Python between a call's graphs. `checkpoint` and `torch.stack` are special."""

    def __init__(self, owner: SplitCallOwner) -> None:
        super().__init__()
        self._owner = owner
        #: How often each specialization has run within `checkpoint`.
        self.callee_counts: collections.Counter[Specialization] = collections.Counter()
        #: The rows that loops with gradients have appended to lists.
        self.rows: list[Any] = []
        #: The loop with gradients whose first iterations Python has just run.
        self.warmed_up: Specialization | None = None

    def check_dtensors(self) -> None:
        """From now on, run each instruction with the checks that eager DTensor needs."""
        if "step" not in vars(self):
            vars(self)["step"] = dtensors.checked(self.step)

    def enter(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        is_stack = function is torch.stack and 0 < len(args) <= 2 - len(kwargs)
        if is_stack and self.rows and kwargs.keys() <= {"dim"}:
            whole = stacking.stacked(self.rows, *args, **kwargs)
            function = function if whole is None else lambda *_, **__: whole
        if function is not checkpoint or not args:
            return super().enter(frame, function, args, kwargs)
        fused = functools.partial(self._owner.call_callee, args[0])
        super().enter(frame, function, [fused, *args[1:]], kwargs)
        self.callee_counts.update(self._owner.parts_of_latest_callee())
        return None


class SplitCall:
    def __init__(
        self, entries: dict[Hashable, EntryPoint], owner: SplitCallOwner, first_seconds: float
    ) -> None:
        """`first_seconds` went into making the specialization at the start of the call."""
        self._entries, self._owner = entries, owner
        self.interpreter = _FusingInterpreter(owner)
        #: The iterations in a row that have left a loop's values in new layouts.
        self._unsettled = 0
        #: Why the rest of the call runs in plain Python on every rank, if it does.
        self._disagreement = ""
        #: How often each specialization ran, or for a loop how many iterations.
        self.counts: collections.Counter[Specialization] = collections.Counter()
        #: The call's time, less that of making specializations within it, which is the second.
        self.seconds = self.preparing_seconds = 0.0
        self.first_seconds = first_seconds
        #: The tensors whose shapes depend on data, by `id`.
        self.varying: weakref.WeakValueDictionary[int, torch.Tensor] | dict[int, Any] = {}
        #: The `id` of each list that a loop has appended to.
        self.filled: set[int] = set()

    def run(self, first: Sequence[Specialization], args: Any, kwargs: Any) -> Any:
        """The result, or MISS if none of the `first` specializations serves the call."""
        interpreter, start = self.interpreter, time.perf_counter()
        if has_dtensors := dtensors.mesh_among(args, kwargs) is not None:
            interpreter.check_dtensors()
        served: Any = MISS
        try:
            while True:
                try:
                    if served is MISS:
                        for each in first:
                            if (served := each.serve(args, kwargs, interpreter)) is not MISS:
                                break
                        if served is MISS:
                            return MISS
                        if type(served) is tuple:  # the runner raised, and eager has run the call
                            return served[0]
                    self._run_rest(served)
                    result, interpreter.result = interpreter.result, None
                    break
                except Disagreement as error:
                    self._disagreement, served = str(error), None
                except BaseException as error:  # also an interrupt, for which `finally` must run
                    if not interpreter.unwind(error):
                        raise error  # Python 3.10 would else drop the lines that were added
                    served = None  # the user's code has a handler, in which the call goes on
        finally:
            self.counts.update(interpreter.callee_counts)
            interpreter.rows.clear()
            vars(interpreter).pop("step", None)
            self.seconds = time.perf_counter() - start - self.preparing_seconds
        return dtensors.sharded_like_arguments(result, args, kwargs) if has_dtensors else result

    def _run_rest(self, served: Specialization | None) -> None:
        """Until the function returns. `served` has just run, or is None after an exception."""
        interpreter = self.interpreter
        while self._disagreement and interpreter.frames:
            interpreter.check_dtensors()
            interpreter.step()
        if not interpreter.frames:
            self.counts.update([served] if served else [])
            return
        if served is None:
            interpreter.step()
        while True:
            if served is not None:
                self._go_past(served)
            # No trace begins inside an `except` block.
            while (frames := interpreter.frames) and frames[-1].handling is not None:
                interpreter.step()
            if not frames:
                return
            self._run_loop()
            if not interpreter.frames:
                return
            if (served := self._serve(interpreter.frames)) is None:
                self._run_in_python()

    def _go_past(self, served: Specialization) -> None:
        """Do in Python what the specialization has left undone."""
        interpreter, split = self.interpreter, served.trace.split_point
        self.counts[served] += 1
        if served.has_dtensors:
            interpreter.check_dtensors()
        if served.is_eager:
            self._run_in_python()
        elif split and split.runs_instruction:
            self._run_loop()
            if not interpreter.frames:
                return
            if split.shape_varies or self.varying:
                self._step_and_mark(split.shape_varies)
            else:
                interpreter.step()

    def _serve(self, frames: list[Frame]) -> Specialization | None:
        """Run the specialization that starts from these frames. None if there can be none."""
        place = tuple([(frame.code, frame.position) for frame in frames])
        entry = self._entries.get(place) or self._entries.setdefault(place, EntryPoint())
        for each in entry.specializations:
            if (served := each.serve(frames, None, self.interpreter)) is not MISS:
                return served
        new = self._specialize(entry)
        served = new and new.serve(frames, None, self.interpreter)
        return None if served is MISS else served

    def _specialize(self, entry: EntryPoint) -> Specialization | None:
        start = time.perf_counter()
        try:
            return self._owner.specialize_resumed(entry, self)
        finally:
            self.preparing_seconds += time.perf_counter() - start

    def _run_in_python(self) -> None:
        """Until a loop comes round, or the current function returns."""
        frames = self.interpreter.frames
        frame, position = frames[-1], -1
        while frames and frames[-1] is frame and frame.position > position:
            position = frame.position
            self.interpreter.step()

    def _step_and_mark(self, shape_varies: bool) -> None:
        """Run one instruction, and note results whose shapes depend on data, as with `u[mask]`.

        Work on those stays in Python, since a graph for each such shape would never be used twice.
        """
        stack = self.interpreter.frames[-1].stack
        operands = _tensors_among(stack)
        marked = [each for each in operands if id(each) in self.varying]
        steady = {each.shape for each in operands if id(each) not in self.varying}
        self.interpreter.step()
        if shape_varies or marked:
            self.varying = self.varying or weakref.WeakValueDictionary()
            for each in _tensors_among(stack[-1:]):
                if each.ndim and each.shape not in steady:
                    self.varying[id(each)] = each

    # Loops.

    def _run_loop(self) -> None:
        """If an iteration begins here, run all those that go the same way, without Python."""
        interpreter, frame = self.interpreter, self.interpreter.frames[-1]
        if (start := frame.code.iteration_starts.get(frame.position)) is None:
            return
        place = ("loop", *((each.code, each.position) for each in interpreter.frames))
        entry = self._entries.get(place) or self._entries.setdefault(place, EntryPoint(True))
        while not _torch.is_capturing():
            iterator = frame.stack[-2] if frame.code.is_for_loop(start) else None
            # A checkpoint's second run must treat a short loop as its first run did.
            is_repeatable = self._owner.is_repeatable
            if is_repeatable and not interpreter.warmed_up and _is_nearly_over(iterator):
                return
            outcome = next(filter(None, map(self._run_chunk, entry.specializations)), None)
            if outcome is None and (new := self._new_loop(entry, iterator)):
                outcome = self._run_chunk(new)
                if outcome and new in entry.specializations:
                    entry.misses = 0
            elif outcome:
                entry.misses = 0
            if outcome is not _AfterChunk.GOES_ON:
                interpreter.warmed_up = None
                return

    def _run_chunk(self, loop: Specialization) -> _AfterChunk | None:
        """None if the specialization does not hold for the next iteration."""
        chunk = loop.serve(self.interpreter.frames, None, self.interpreter)
        if chunk is loop:  # iterations like this one stay in Python
            may_settle = self._unsettled < _SETTLING and not loop.has_dtensors
            if loop.trace.refusal != UNSETTLED or not may_settle:
                self.counts[loop] += 1
                return _AfterChunk.STOPPED
            self._unsettled += 1  # as after `u = old = zeros`, which is not worth a build
            return _AfterChunk.GOES_ON if self._run_iterations(1) else _AfterChunk.STOPPED
        if chunk is MISS or not (chunk.iterations or chunk.in_python):
            return None
        self.counts[loop] += chunk.iterations
        self.filled.update(map(id, chunk.grown))
        self._unsettled = 0
        goes_on = self._run_iterations(chunk.in_python) and not chunk.has_stopped
        return _AfterChunk.GOES_ON if goes_on else _AfterChunk.STOPPED

    def _run_iterations(self, count: int) -> bool:
        """In plain Python. False if they leave the loop."""
        frames = self.interpreter.frames
        frame, begin = frames[-1], frames[-1].position
        start = frame.code.iteration_starts[begin]
        while count:
            self.interpreter.step()
            if frame not in frames[-1:] or not start <= frame.position <= frame.code.loops[start]:
                return False
            count -= frame.position == begin
        return True

    def _new_loop(self, entry: EntryPoint, iterator: Any) -> Specialization | None:
        """Trace the next iteration, but only at the 1st, 2nd, 4th, 8th... miss in a row."""
        if _is_nearly_over(iterator):
            return None
        if self._owner.is_repeatable:
            return self._specialize(entry)
        entry.misses += 1
        # A loop that branches on data mostly comes back to its usual way by itself.
        if any(each.trace.has_condition for each in entry.specializations) and entry.misses < 4:
            return None
        return self._specialize(entry) if entry.misses.bit_count() == 1 else None

    # Afterwards.

    def seconds_saved(self) -> float:
        """From the races' figures and not a new timing, so that every run decides alike."""
        return sum((each.seconds_saved - each.split_seconds) * n for each, n in self.counts.items())

    def parts(self) -> list[Specialization]:
        return list(self.counts)

    def describe(self, name: str) -> Report:
        for part in self.counts:
            part.describe(name)
        cause = self._disagreement and f"the rest of the call ran eagerly: {self._disagreement}"
        return notes.split_call_report(name, self.counts, self.seconds, self.seconds_saved(), cause)

    def raise_if_forbidden(self, name: str) -> None:
        """For AUTOFUSE_FALLBACK=error. A split is allowed, unless nothing at all was fused."""
        has_compiled_loop = any(p.trace.is_iteration and not p.is_eager for p in self.counts)
        for part in self.counts:
            # Some iterations may stay in Python, as may a loop round a compiled one.
            if not (part.trace.is_iteration and part.is_eager and has_compiled_loop):
                raise_if_forbidden(part.describe(name))
        raise_if_forbidden(
            fallback(self._disagreement, name) if self._disagreement else self.describe(name)
        )


def _is_nearly_over(iterator: Any) -> bool:
    if iterator is None:
        return False
    return (iterators.remaining(iterator, MAX_ALIKE + 1) or 0) <= MAX_ALIKE


def _tensors_among(values: Sequence[Any]) -> list[torch.Tensor]:
    nested = (each if type(each) in (tuple, list) else [each] for each in values)
    flat = (
        item.__self__ if type(item) is types.BuiltinMethodType else item
        for items in nested
        for item in items[:8]
    )
    return [item for item in flat if type(item) is torch.Tensor and not item.is_nested]
