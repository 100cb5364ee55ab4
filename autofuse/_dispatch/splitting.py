"""Run a call that is split: its segments in turn, with Python's own instructions between them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from autofuse import _torch
from autofuse._capture import iterators
from autofuse._capture.codegen import MISS
from autofuse._capture.interpreter import Frame, Interpreter
from autofuse._capture.refusal import LOOP, UNSETTLED
from autofuse._capture.unrolling import MAX_ALIKE
from autofuse._dispatch import stacking
from autofuse._dispatch.segment import Segment
from autofuse._dispatch.site import Site
from autofuse._errors import Disagreement
from autofuse._options import mode
from autofuse._report import Report, combined, fallback

#: Splitting may lose this much before the calls go back to eager, and may bank this much.
_MOST_LOST_SECONDS, _MOST_SAVED_SECONDS = 1e-3, 0.1
#: They then run eagerly for this many calls, and the next time for 8 times as many.
FIRST_BACK_OFF = 512
_MAX_NOTES = 12
#: The iterations that a loop is given to settle into one layout and one set of types.
_SETTLING = 2
_GOES_ON, _STOPPED = "goes on", "stopped"


class _FusingInterpreter(Interpreter):
    """It fuses the function that `checkpoint` is given, and stacks a loop's rows all at once."""

    def __init__(self, owner: Any) -> None:
        super().__init__()
        self.owner = owner
        #: What has served those functions, and the rows that loops with gradients have given.
        self.nested: list[Any] = []
        self.rows: list[Any] = []
        #: The loop whose first iterations Python has just run for it.
        self.warmed_up: Segment | None = None

    def watch_dtensors(self) -> None:
        """From now on, instructions are kept from the traps of DTensor's own operators."""
        if "step" not in vars(self):
            from autofuse._sharding.fallback import as_if_unsharded

            vars(self)["step"] = as_if_unsharded(self.step)

    def enter(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        is_stack = function is torch.stack and 0 < len(args) <= 2 - len(kwargs)
        if is_stack and self.rows and kwargs.keys() <= {"dim"}:
            whole = stacking.stacked(self.rows, *args, **kwargs)
            function = function if whole is None else lambda *_, **__: whole
        if function is not checkpoint or not args:
            return super().enter(frame, function, args, kwargs)
        inner = self.owner.for_callees()
        fused = functools.partial(inner.call_with, args[0])
        super().enter(frame, function, [fused, *args[1:]], kwargs)
        self.nested.append(inner.served())
        return None


class SplitCall:
    def __init__(self, sites: dict[Hashable, Site], owner: Any) -> None:
        """The owner is the Dispatcher."""
        self._sites, self._owner = sites, owner
        self.interpreter = _FusingInterpreter(owner)
        self._unsettled = 0
        #: Why the rest of the call runs in plain Python on every rank, if it does.
        self.disagreement = ""
        #: How often each segment ran, or for a loop how many iterations.
        self.counts: collections.Counter[Segment] = collections.Counter()
        #: Its time without tracing and tuning, that time, and the same for its first segment.
        self.seconds = self.preparing_seconds = self.first_seconds = 0.0
        #: The tensors whose shapes depend on data, by identity.
        self.varying: weakref.WeakValueDictionary[int, torch.Tensor] | dict[int, Any] = {}
        #: The identities of the lists that loops have appended to.
        self.filled: set[int] = set()

    def run(self, first: Sequence[Segment], args: Any, kwargs: Any) -> Any:
        """The result, or MISS if none of the `first` segments serves the call."""
        interpreter, start = self.interpreter, time.perf_counter()
        segment: Any = MISS
        try:
            while True:
                try:
                    if segment is MISS:
                        for each in first:
                            if (segment := each.serve(args, kwargs, interpreter)) is not MISS:
                                break
                        if type(segment) is not Segment:  # a miss, or eager's result after an error
                            return segment if segment is MISS else segment[0]
                    self._finish(segment)
                    result, interpreter.result = interpreter.result, None
                    return result
                except Disagreement as error:
                    self.disagreement, segment = str(error), None
                except BaseException as error:  # also an interrupt, for which `finally` must run
                    if not interpreter.unwind(error):
                        raise error  # Python 3.10 would else drop the lines that were added
                    segment = None
        finally:
            for each in interpreter.nested:
                self.counts.update(
                    [each] if isinstance(each, Segment) else getattr(each, "counts", ())
                )
            interpreter.rows.clear()
            vars(interpreter).pop("step", None)
            self.seconds = time.perf_counter() - start - self.preparing_seconds

    def _finish(self, segment: Segment | None) -> None:
        interpreter = self.interpreter
        while self.disagreement and interpreter.frames:
            interpreter.watch_dtensors()
            interpreter.step()
        if not interpreter.frames:
            self.counts.update([segment] if segment else [])
            return
        if segment is None:
            interpreter.step()
        while True:
            if segment is not None:
                self.counts[segment] += 1
                pause = segment.trace.split_point
                if segment.has_dtensors:
                    interpreter.watch_dtensors()
                if segment.is_eager:
                    self._run_to_next_turn()
                elif pause and pause.runs_instruction:
                    self._run_loop()
                    if not interpreter.frames:
                        return
                    if pause.shape_varies or self.varying:
                        self._step_and_mark(pause.shape_varies)
                    else:
                        interpreter.step()
            while (frames := interpreter.frames) and frames[-1].handling is not None:
                interpreter.step()
            if not frames:
                return
            self._run_loop()
            if not interpreter.frames:
                return
            if (segment := self._serve(interpreter.frames)) is None:
                self._run_to_next_turn()

    def _run_loop(self) -> None:
        """Where an iteration begins, run as many as go the same way, without Python."""
        interpreter, frame = self.interpreter, self.interpreter.frames[-1]
        if (start := frame.code.iteration_starts.get(frame.position)) is None:
            return
        place = ("loop", *((each.code, each.position) for each in interpreter.frames))
        site = self._sites.get(place) or self._sites.setdefault(place, Site(is_loop=True))
        while not _torch.is_capturing():
            iterator = frame.stack[-2] if frame.code.is_for_loop(start) else None
            if (
                self._owner.is_repeatable
                and not interpreter.warmed_up
                and _is_nearly_over(iterator)
            ):
                return
            served = next(filter(None, map(self._try_loop, site.segments)), None)
            if served is None and (segment := self._new_loop(site, iterator)):
                served = self._try_loop(segment)
                site.misses *= not (served and segment in site.segments)
            elif served:
                site.misses = 0
            if served is not _GOES_ON:
                interpreter.warmed_up = None
                return

    def _try_loop(self, segment: Segment) -> str | None:
        """None if it does not hold for the next iteration."""
        served = segment.serve(self.interpreter.frames, None, self.interpreter)
        may_settle = self._unsettled < _SETTLING and not segment.has_dtensors
        if served is segment and segment.trace.refusal == UNSETTLED and may_settle:
            self._unsettled += 1  # as after `u = old = zeros`, which is not worth a build
            return _GOES_ON if self._run_iterations(1) else _STOPPED
        if served is segment:  # iterations like this one stay in Python
            self.counts[segment] += 1
            return _STOPPED
        if served is MISS or not (served[0] or served[3]):
            return None
        done, has_stopped, filled, tail = served
        self.counts[segment] += done
        self.filled.update(map(id, filled))
        self._unsettled = 0
        return _GOES_ON if self._run_iterations(tail) and not has_stopped else _STOPPED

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

    def _new_loop(self, site: Site, iterator: Any) -> Segment | None:
        if _is_nearly_over(iterator):
            return None
        if self._owner.is_repeatable:
            return self._prepared(site)
        site.misses += 1
        # Which way the data will go takes a trace to tell, so that is tried ever more rarely.
        if any(s.trace.has_condition for s in site.segments) and site.misses < 4:
            return None
        return self._prepared(site) if site.misses.bit_count() == 1 else None

    def _prepared(self, site: Site) -> Segment | None:
        start = time.perf_counter()
        try:
            return self._owner.prepare_resumed(site, self)
        finally:
            self.preparing_seconds += time.perf_counter() - start

    def _serve(self, frames: list[Any]) -> Segment | None:
        place = tuple([(frame.code, frame.position) for frame in frames])
        site = self._sites.get(place) or self._sites.setdefault(place, Site())
        for segment in site.segments:
            if (served := segment.serve(frames, None, self.interpreter)) is not MISS:
                return served
        prepared = self._prepared(site)
        served = prepared and prepared.serve(frames, None, self.interpreter)
        return None if served is MISS else served

    def _run_to_next_turn(self) -> None:
        """In plain Python, until a loop comes round or the function returns."""
        frames = self.interpreter.frames
        frame, position = frames[-1], -1
        while frames and frames[-1] is frame and frame.position > position:
            position = frame.position
            self.interpreter.step()

    def _step_and_mark(self, shape_varies: bool) -> None:
        """A graph for each shape that a mask selects would never be used twice."""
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

    def seconds_saved(self) -> float:
        """From the races' figures and not a new timing, so that every run decides alike."""
        return sum((each.seconds_saved - each.split_seconds) * n for each, n in self.counts.items())

    def segments(self) -> list[Segment]:
        return list(self.counts)

    def describe(self, call: str) -> Report:
        counts = self.counts
        for segment in counts:
            segment.follow_passes()
        reports = {
            each: each.compiled.report for each in counts if each.compiled and not each.is_eager
        }
        raced = list({id(r): r for r in reports.values() if r.source != "fallback"}.values())
        causes = list(dict.fromkeys(note for each in counts for note in each.notes))
        causes[:0] = [f"the rest of the call ran eagerly: {self.disagreement}"] * bool(
            self.disagreement
        )
        if any(each.trace.is_iteration for each in counts):  # their own notes say more
            causes = [note for note in causes if not note.startswith(LOOP)]
        notes = causes[:_MAX_NOTES] + [f"and {len(causes) - _MAX_NOTES} more"] * (
            len(causes) > _MAX_NOTES
        )
        if not raced:
            reason = min(
                causes, key=lambda note: note.startswith("the loop"), default="it has not finished"
            )
            return dataclasses.replace(fallback(reason, call), notes=tuple(notes))
        fused = sum(
            each.trace.operators * counts[each]
            for each, r in reports.items()
            if r.winner != "eager"
        )
        total = sum(each.trace.operators * n for each, n in counts.items())
        # On a GPU the call can return before its last graph has run.
        ours = max(self.seconds, sum(r._seconds * counts[each] for each, r in reports.items()))
        times = (ours, max(ours + self.seconds_saved(), ours / 100))
        return combined(raced, call)._of_split_call(fused, total, times, notes)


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


@dataclasses.dataclass
class Account:
    """Whether splitting pays, for one size of problem."""

    balance_seconds: float = 0.0
    #: While `calls_left` lasts, calls run eagerly with this report.
    report: Report | None = None
    calls_left: int = 0
    back_off: int = 0
    #: The last call that was split, and the races that eager's calls go on earning time for.
    call: SplitCall | None = None
    races: tuple[Any, ...] = ()

    def segments(self) -> list[Segment]:
        return self.call.segments() if self.call else []

    def describe(self, name: str) -> Report:
        assert self.call is not None
        return self.report or self.call.describe(name)

    def start_again(self) -> None:
        self.balance_seconds, self.report, self.calls_left = 0.0, None, 0

    def settle(self, call: SplitCall, name: str) -> None:
        if any(segment.is_scan or segment.has_dtensors for segment in call.counts):
            return
        self.balance_seconds = min(self.balance_seconds + call.seconds_saved(), _MOST_SAVED_SECONDS)
        # A recording saves nothing yet, and must go on seeing calls.
        if self.balance_seconds < -_MOST_LOST_SECONDS and mode() != "record":
            report = call.describe(name)
            reason = report.reason or "its graphs do not repay the cost of splitting the call"
            notes = report.notes[report.source != "fallback" :]
            self.report = dataclasses.replace(
                fallback(reason, name),
                notes=notes,
                finished=report.finished,
                _graphs=report._graphs,
            )
            self.call, self.races = call, tuple(r for each in call.counts for r in each.races)
            self.calls_left = self.back_off = 8 * self.back_off or FIRST_BACK_OFF
            self.balance_seconds = 0.0


def problem_of(args: tuple[Any, ...]) -> Hashable:
    """Tells a small problem from a large one: by its tensors' shapes, or else by its solver."""
    shapes = tuple(
        [each.shape for each in args if type(each) is torch.Tensor and not each.is_nested]
    )
    return shapes or (id(args[0]) if args and type(args[0]).__dictoffset__ else None)
