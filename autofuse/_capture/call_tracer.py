"""Trace a call, from its start or from a split, as far as one graph can go.

Tracing changes none of the user's objects. So when an instruction cannot be traced, the tracer can
restart and stop before it, or earlier still if the call cannot be split there.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from autofuse._capture import advice, iterators
from autofuse._capture.frames import FrameRunner, InternalError, explain_library_call
from autofuse._capture.interpreter import Frame
from autofuse._capture.location import is_tensor_code, is_users_code, package_of
from autofuse._capture.outputs import OutputBuilder
from autofuse._capture.proxies import Symbol, real
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import KEEPS_A_VIEW, LOOP, Raised, Refusal, Split, message
from autofuse._capture.state import Hints
from autofuse._capture.steps import FUNCTION
from autofuse._capture.trace import SplitPoint, Stack, TensorGuard, Trace, gpu_of
from autofuse._capture.unrolling import MAX_OPERATORS, TraceSize, Unrolling
from autofuse._graph import codec
from autofuse._graph.analysis import checks_values
from autofuse._graph.graph import Ref
from autofuse._paths import TORCH


class _FrameStart(NamedTuple):
    """How many instructions and operators had run when a frame was entered."""

    instruction_count: int
    operators: int


class CallTracer(FrameRunner):
    """One run of the tracer. `run` returns a Trace, or raises Split to ask for a restart."""

    def __init__(self, roots: Sequence[Any], hints: Hints, perturbs: bool = False) -> None:
        super().__init__(roots, hints, perturbs)
        self.outputs = OutputBuilder(self)
        self._entered: dict[Frame, _FrameStart] = {}
        #: For each frame, the loops that it is in, by their first instructions.
        self._loops: dict[Frame, dict[int, Unrolling]] = {}
        #: Whether the trace begins or ends in a function with a loop, and the labels of the numbers
        #: that set the loop's trip count.
        self.is_near_loop, self.trip_counts = False, frozenset[str]()
        #: The labels of the tensors that will need gradients in a loop's next iteration.
        self.differentiable: set[str] = set()
        self._first_place: Stack = ()

    def run(self, stop: Split | None) -> Trace:
        """Trace up to `stop`, or else up to the first instruction that cannot be traced."""
        try:
            return self._trace(stop)
        except InternalError as error:
            original: BaseException = error
            while isinstance(original, InternalError) and original.__cause__:
                original = original.__cause__
            raise original from None
        except Raised as raised:
            cause = f"it raised {type(raised.error).__name__}"
            return self.refused(f"{cause}. Calls that do not raise are fused as usual")
        except Refusal as refusal:
            return self.refused(str(refusal))

    def _trace(self, stop: Split | None) -> Trace:
        main, is_resumed = self._main, self.program[FUNCTION] is None
        try:
            self._resume_frames() if is_resumed else self._begin_call()
        except Split as split:
            return self.refused(split.reason, split)
        self.is_near_loop = is_resumed and any(frame.code.loops for frame in main.frames)
        self.instruction_count += 1
        while main.frames:
            frame = main.frames[-1]
            self.activate(frame, has_result=self.instruction_count > 1)
            self._entered.setdefault(
                frame, _FrameStart(self.instruction_count - 1, self.tensors.operators)
            )
            if stop and self.instruction_count == stop.at:
                return self._split(stop)
            position, stack, self.has_changed_state = frame.position, list(frame.stack), False
            operators = self.tensors.operators
            try:
                self._count_instruction()
                main.advance()
            except Split as split:
                if split.at is None and not self.has_changed_state:
                    frame.stack, split.at = stack, self.instruction_count
                    return self._split(split)
                raise self._move_to_split_point(split) from None
            if self.tensors.operators > operators and not self._first_place:
                self._first_place = self._stack() or ((self.code_refs[frame.code], position),)
            self.instruction_count += 1
            is_same_frame = main.frames and main.frames[-1] is frame
            is_stopping = stop and stop.at == self.instruction_count
            reaches_loop = is_same_frame and frame.position in frame.code.loops and not is_stopping
            if reaches_loop and (end := self._reach_loop(frame, frame.position < position)):
                if end.at == self.instruction_count:
                    return self._split(end)
                raise end
        return self._finish(None, lambda: self.outputs.build(main.result))

    def _size(self) -> TraceSize:
        tensors, steps = self.tensors, len(self.program.steps)
        inputs = len(tensors.inputs)
        return TraceSize(
            tensors.operators, self.instruction_count, steps, inputs, len(tensors.recorder.tape)
        )

    def _reach_loop(self, frame: Frame, has_jumped_back: bool) -> Split | None:
        """At the first instruction of a loop: where to end the trace, or None to keep unrolling."""
        start, code = frame.position, frame.code
        loops = {s: each for s, each in self._loops.get(frame, {}).items() if s <= start}
        self._loops[frame] = loops
        if not has_jumped_back:
            loops[start] = Unrolling(self._size())
            return None
        if self.hints.is_one_graph:
            return None
        is_for_loop = code.is_for_loop(start)
        if start <= self.resumed_at.get(frame, -1) <= code.loops[start]:
            # The trace resumed inside this loop. A `for` splits by itself, when it calls `next`.
            here = Split(LOOP, at=self.instruction_count, runs_instruction=False)
            return None if is_for_loop else here
        unrolling = loops.setdefault(start, Unrolling(self._size()))
        left = iterators.remaining(frame.stack[-1], MAX_OPERATORS) if is_for_loop else None
        if unrolling.is_too_long(self._size(), self.tensors.recorder.tape, left):
            return Split(LOOP, at=unrolling.start.instruction_count, runs_instruction=False)
        return None

    def _move_to_split_point(self, split: Split) -> Split:
        """The latest point, at or before the split, at which the call can be suspended."""
        if split.at is not None and split.at < self.instruction_count:
            return split
        frames, at = list(self._main.frames), self.instruction_count
        why = split.cause, split.advice
        while frames and (
            not all(frame.code.can_split for frame in frames)
            or not self._is_worth_splitting(frames)
        ):
            frame = frames.pop()
            at = self._entered[frame].instruction_count
            if not is_tensor_code(frame.code.file):
                why = explain_library_call(frame)
            elif not frame.code.can_split:
                cause = f"{why[0]}, and `{frame.code.original.co_name}` cannot be split"
                why = cause, "Remove its use of `eval`, `exec`, `dir` or its own frame"
        if at != self.instruction_count:
            return Split(*why, at=at, is_error=split.is_error)
        # A loop with a split in it is not unrolled, or each trip count would need its own graph.
        for frame in frames:
            for start, unrolling in self._loops.get(frame, {}).items():
                is_within = start <= frame.position <= frame.code.loops[start]
                is_begun = unrolling.iterations or not frame.code.is_for_loop(start)
                if is_within and is_begun and unrolling.start.instruction_count < at:
                    return Split(LOOP, at=unrolling.start.instruction_count, runs_instruction=False)
        split.at = at
        return split

    def _is_worth_splitting(self, frames: list[Frame]) -> bool:
        """False inside a logger or a plotting library, where splits would yield no graphs."""
        frame = frames[-1]
        if frame in self.resumed_at or len(frames) == 1:
            return True
        file, root = (each.code.file for each in (frame, frames[0]))
        has_computed = self.tensors.operators > self._entered[frame].operators
        return (
            has_computed or is_tensor_code(file) or package_of(file) == package_of(root) != "torch"
        )

    def _split(self, split: Split) -> Trace:
        """End the trace at the current instruction, or raise a Split that names an earlier one."""
        try:
            return self._split_here(split)
        except Split as earlier:
            if split.is_in_callback:  # no later trace will reach the cause and report it
                earlier.cause, earlier.advice = split.cause, split.advice
                earlier.is_in_callback = True
            if not split.runs_instruction and not split.cause.startswith(LOOP):
                earlier.cause, earlier.advice = split.cause, split.advice
                earlier.runs_instruction = False
            earlier.is_error |= split.is_error
            raise

    def _split_here(self, split: Split) -> Trace:
        if (earlier := self._move_to_split_point(split)).at != self.instruction_count:
            raise earlier
        overlapping = [
            self.external[id(each)].ref for each in split.overlap if id(each) in self.external
        ]
        if len(overlapping) == 2:  # guard it, so that calls without the overlap are not split
            self.program.check("shares_memory", *overlapping)
        # A resumed trace that ends at once must leave an instruction to Python, or none would run.
        must_advance = self.instruction_count == 1 and self.program[FUNCTION] is None
        flags = split.runs_instruction or must_advance, split.shape_varies, split.is_error
        frames = self._main.frames
        reason, file = split.reason, frames[-1].code.file
        if file.startswith(TORCH):  # the user can change only the line that calls the module
            cause = f"{split.cause}, inside `torch.nn.modules.{PurePath(file).stem}`"
            reason = message(cause, advice.MOVE_OUT)
        split_point = SplitPoint(reason, *flags)
        self.is_near_loop |= any(frame.code.loops for frame in frames)
        symbols = (each for each in frames[-1].stack if type(each) is Symbol)
        self.trip_counts = frozenset().union(*(s.labels for s in symbols if type(s.value) is range))
        return self._finish(split_point, self._suspended_frames)

    def _suspended_frames(self) -> Ref:
        running = self.outputs.frames(self._main.frames[len(self._waiting) :])
        return self.program.add_effect("list", *self._waiting.values(), *running)

    # Where a trace ends.

    def _stack(self) -> Stack:
        """The running frames that a message could name. Each costs a warm start some decoding."""
        return tuple(
            (self._waiting.get(frame) or self.code_refs[frame.code], frame.position)
            for frame in self._main.frames
            if is_tensor_code(frame.code.file) and not frame.code.file.startswith(TORCH)
        )

    def _function_start(self) -> Stack:
        """The top of the user's outermost function, for a message that concerns no single line."""
        refs = self.code_refs
        users = (ref for code, ref in refs.items() if is_users_code(code.file))
        return tuple((ref, 0) for ref in [*users, *refs.values()][:1])

    def _guards(self, **fields: Any) -> Trace:
        """A Trace with the steps and the guards so far, and with these other fields."""
        if inherited := self.tensors.inherited:
            self.program.check("tensors_inherit", tuple(sorted(inherited)))
        inputs = self.tensors.inputs.values()
        guards = [TensorGuard.of(e.ref, e.proxy.label, real(e.proxy)) for e in inputs]
        start = self._function_start()
        return Trace(
            tuple(self.program.steps),
            tuple(guards),
            dict(self.constants),
            tuple(self.changing.items()),
            dict(self.pinned),
            gpu_of([real(each.proxy) for each in inputs]),
            (self._first_place or start, self._stack() or start),
            is_iteration=self.hints.is_iteration,
            has_condition=self.tensors.condition is not None,
            **fields,
        )

    def refused(self, reason: str, split: Split | None = None) -> Trace:
        """A Trace without a Graph. Calls that pass its guards run eagerly."""
        split_point = SplitPoint(reason, is_error=True) if split and split.is_error else None
        return self._guards(refusal=reason, split_point=split_point)

    def _finish(self, split_point: SplitPoint | None, build_result: Callable[[], Any]) -> Trace:
        """Record the effects, and build the Graph from the operators that they need."""
        tensors, outputs = self.tensors, self.outputs
        for generator in self.generators:
            if generator.frame and generator.has_started and _is_within_try(generator.frame):
                cause = "it leaves a generator unfinished within a `try`"
                raise Split(
                    cause, "Run the generator to its end", at=self.created_at[id(generator)][0]
                )
        tensors.check_overlap()
        result = build_result()
        changed = outputs.write_back()
        if self.hints.is_iteration:  # recording the effects may have added inputs
            tensors.check_overlap()
        elif tensors.operators and outputs.views_computed_from():
            raise Refusal(KEEPS_A_VIEW)
        if tensors.grad_enabled != torch.is_grad_enabled():
            switch = self.operand(torch._C._set_grad_enabled)
            self.program.add_effect("call", switch, tensors.grad_enabled)
        if tensors.condition is not None:
            outputs.buffers.append(Recorder.view(tensors.example(tensors.condition)).buffer)
        unused = {buffer for buffer, each in tensors.inputs.items() if each.used_at is None}
        graph = tensors.recorder.finish(outputs.buffers, unused)
        if sum(map(checks_values, graph.nodes)) < sum(map(checks_values, graph.tape.nodes)):
            # Eager raises on a bad index even if the result is unused, so the Graph must too.
            if self.hints.is_iteration:
                raise Split("it indexes a tensor and does not use the result", "Remove that")
            kept = dict.fromkeys([*outputs.buffers, *tensors.checked])
            graph = tensors.recorder.finish(list(kept), unused)
        used = [each.ref for buffer, each in tensors.inputs.items() if buffer not in unused]
        trace = self._guards(split_point=split_point, result=result, changed=tuple(changed))
        if tensors.recorder.gpus - {trace.device()}:
            return self.refused(f"it uses a GPU other than that of its arguments. {advice.ONE_GPU}")
        if not tensors.operators and not outputs.buffers:
            return trace
        trace = dataclasses.replace(
            trace,
            graph_text=json.dumps(codec.encode_graph(graph)),
            inputs=(*used, *tensors.scalars),
            draws=tuple(tensors.recorder.draws),
            written=graph.written_inputs,
            operators=tensors.operators,
        )
        vars(trace)["graph"] = graph  # fills the cached property, which saves decoding
        return trace


def _is_within_try(frame: Frame) -> bool:
    before, current = frame.code.instructions[frame.position - 1 : frame.position + 1]
    # The `yield` of a `yield from` has a handler of its own.
    return bool(frame.blocks or (before if before.op == "send" else current).handler)
