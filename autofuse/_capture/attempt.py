"""Interpret a call on stand-ins, from its start or from a pause, as far as one graph can go.

Nothing of the user's is changed. So when an instruction cannot be traced, the tracer can simply
begin again and stop before it, or earlier still if the call cannot be paused there.
"""

from __future__ import annotations

import dataclasses
import json
import types
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from autofuse._capture import advice, bytecode, iterators, library
from autofuse._capture.calls import Calls
from autofuse._capture.containers import Container
from autofuse._capture.handlers import HANDLERS
from autofuse._capture.interpreter import Frame, Interpreter
from autofuse._capture.location import innermost_source, is_tensor_code, is_users_code, package_of
from autofuse._capture.outputs import Outputs, Unread
from autofuse._capture.program import ARGS, FUNCTION, KWARGS, is_constant
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import (
    KEEPS_A_VIEW,
    LOOP,
    STACK_LABEL,
    Raised,
    Refusal,
    Split,
    message,
)
from autofuse._capture.state import Hints, is_tuple
from autofuse._capture.tensors import Tensors
from autofuse._capture.trace import Pause, Stack, TensorGuard, Trace, gpu_of
from autofuse._capture.unrolling import MAX_UNROLLED, Progress, Unrolling
from autofuse._capture.values import Generator, Object, StandIn, Symbol, Tensor, real
from autofuse._graph import codec
from autofuse._graph.analysis import checks_values
from autofuse._graph.graph import Ref
from autofuse._paths import TORCH

MAX_INSTRUCTIONS = 4_000_000
MAX_DEPTH = 100


class _InternalError(BaseException):
    """Carries one of our own errors past the built-ins, which might take it for the user's."""


class _Interpreter(Interpreter):
    def __init__(self, attempt: Attempt, frames: list[Frame]) -> None:
        super().__init__()
        self.attempt, self.frames, self.has_yielded = attempt, frames, False

    def advance(self) -> None:
        try:
            self.step()
        except Raised as raised:
            self.attempt.births.setdefault(id(raised.error), (self.attempt.clock, raised.error))
            if not self.unwind(raised.error):
                raise

    def add_to_traceback(self, frame: Frame, error: BaseException) -> None:
        self.attempt.activate(frame)

    def evaluate(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.attempt.call(function, *args, **kwargs)

    def enter(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        result = self.attempt.note_birth(self.attempt.start(function, args, kwargs))
        if type(result) is not Frame:
            frame.stack.append(result)
            return None
        if len(self.frames) > MAX_DEPTH:
            raise Split(f"its calls nest over {MAX_DEPTH} deep", advice.SMALLER)
        self.frames.append(result)
        return frame.position

    def variable(self, frame: Frame, index: int) -> Any:
        if type(frame.variables[index]) is Unread:
            frame.variables[index] = self.attempt.look_at(frame.variables[index])
        return frame.variables[index]

    def store(self, frame: Frame, index: int) -> None:
        if frame in self.attempt.resumed_at:
            self.attempt.note_store(frame.code.names[index], frame.stack[-1])
        super().store(frame, index)

    def enter_handler(self, frame: Frame, _: None) -> None:
        _require_traced(frame.stack[-1])
        super().enter_handler(frame, None)

    def reraise(self, frame: Frame, _: None) -> None:
        raise Raised(_require_traced(frame.stack.pop()))

    def yield_value(self, frame: Frame, _: None) -> int:
        self.result, self.has_yielded = frame.stack.pop(), True
        self.frames.pop()
        return frame.position

    def send(self, frame: Frame, target: int) -> int | None:
        """One turn of `yield from`."""
        if frame.stack.pop() is not None:
            raise Split("it sends a value through `yield from`", "Use a plain function instead")
        try:
            frame.stack.append(self.attempt.call(next, frame.stack[-1]))
        except Raised as raised:
            if not isinstance(raised.error, StopIteration):
                raise
            frame.pop(bytecode.VERSION < (3, 12))
            frame.stack.append(raised.error.value)
            return target
        return None


def _require_traced(error: Any) -> BaseException:
    if not isinstance(error, BaseException):
        raise Split("it handles an exception", advice.AVOID_ERROR)
    return error


class _Entry(NamedTuple):
    clock: int
    operators: int


class Attempt(Calls):
    """It raises Split if another attempt must be made, which stops earlier."""

    handlers = HANDLERS

    def __init__(self, roots: Sequence[Any], hints: Hints, perturbs: bool = False) -> None:
        super().__init__(roots, hints)
        self.tensors = Tensors(self, perturbs)
        self.outputs = Outputs(self)
        #: For the frames that were there at the start: the position of each.
        self.resumed_at: dict[Frame, int] = {}
        #: Those of them that have not run yet, and the steps that give them.
        self._waiting: dict[Frame, Ref] = {}
        self._entered: dict[Frame, _Entry] = {}
        #: The loops that have been entered, by their first instructions.
        self._loops: dict[Frame, dict[int, Unrolling]] = {}
        #: Whether it begins or pauses in a function with a loop, and the labels of its length.
        self.is_near_loop, self.counts = False, frozenset[str]()
        #: The labels of the tensors that will need gradients in a loop's next iteration.
        self.differentiable: set[str] = set()
        self._main = _Interpreter(self, [])
        self._interpreters = [self._main]
        self._instructions = 0
        self._first_place: Stack = ()

    # Calls from instructions and from built-ins.

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            result = self.start(function, args, kwargs)
            return self.note_birth(self._run([result]).result if type(result) is Frame else result)
        except RecursionError:
            raise Split("its calls nest too deep", advice.SMALLER) from None
        except Exception as error:
            raise _InternalError from error

    def note_birth(self, value: Any) -> Any:
        kind = type(value)
        can_be_rebuilt = kind in (list, dict, slice, set, frozenset, Frame) or is_tuple(value)
        can_be_rebuilt |= isinstance(value, (StandIn, Container)) and kind is not Generator
        if not (can_be_rebuilt or is_constant(value) or library.kind_of(value)):
            self.births.setdefault(id(value), (self.clock, value))
        return value

    def _run(self, frames: list[Frame]) -> _Interpreter:
        self.is_midway = True
        self._interpreters.append(interpreter := _Interpreter(self, frames))
        try:
            while interpreter.frames:
                self._count_instruction()
                interpreter.advance()
        except Split as split:
            if not split.is_in_callback:
                _explain_in_callback(split, frames)
            raise
        finally:
            self._interpreters.pop()
        return interpreter

    def _count_instruction(self) -> None:
        self._instructions += 1
        if self._instructions > MAX_INSTRUCTIONS:
            raise Split(f"it runs over {MAX_INSTRUCTIONS:,} instructions of Python", advice.SMALLER)

    def resume(self, generator: Generator, value: Any = None, error: Any = None) -> Any:
        frame, generator.frame = generator.frame, None
        if frame is None:
            raise Raised(StopIteration())
        if generator.has_started:
            frame.stack.append(value)
            frame.position += 1
        generator.has_started = True
        try:
            interpreter = self._run([frame])
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                raise Split("a generator raises StopIteration", "End it with `return`") from None
            raise
        if not interpreter.has_yielded:
            raise Raised(StopIteration(interpreter.result))
        generator.frame = frame
        return interpreter.result

    def running_frames(self) -> list[Frame]:
        return [frame for interpreter in self._interpreters for frame in interpreter.frames]

    # The start.

    def _begin_call(self) -> None:
        program = self.program
        function = self.wrap(FUNCTION, "self" if hasattr(program[FUNCTION], "__dict__") else "it")
        names = _parameter_names(program[FUNCTION])
        args = [
            self.read(names[i] if i < len(names) else f"args[{i}]", "item", ARGS, i)
            for i in range(program.check("length", ARGS))
        ]
        keys = program[KWARGS] and program.check("call", self.operand(tuple), KWARGS)
        program.check("length", KWARGS)
        kwargs = {key: self.read(key, "item", KWARGS, key) for key in keys}
        for each in args if self.hints.takes_all_arguments else ():
            if isinstance(each, Tensor):
                self.tensors.take_in(each)
        result = self.note_birth(self.start(function, args, kwargs))
        if type(result) is Frame:
            self._main.frames.append(result)
        else:
            self._main.result = result

    def _resume_frames(self) -> None:
        for depth, paused in enumerate(self.program[ARGS]):
            frame = Frame(None, paused.code, [], [], paused.position, paused.blocks)
            self._main.frames.append(frame)
            self._waiting[frame] = self.program.add("item", ARGS, depth)
            self.resumed_at[frame] = paused.position
            self.is_near_loop |= bool(paused.code.loops)

    def activate(self, frame: Frame, has_result: bool = False) -> None:
        """Read a resumed frame, now that it runs. It may have been handed a callee's result."""
        if (ref := self._waiting.pop(frame, None)) is None:
            return
        program, code = self.program, frame.code
        original = program.add("field", program.add("field", ref, "code"), "original")
        self.code_refs.setdefault(code, program.add("same", original))
        frame.function = self.read(code.original.co_name, "field", ref, "function")
        variables, stack = (program.add("field", ref, name) for name in ("variables", "stack"))
        frame.variables = [Unread(variables, *pair) for pair in enumerate(code.names)]
        labels = [STACK_LABEL.format(index + 1) for index in range(len(program[stack]))]
        stores = [each for each in code.instructions[frame.position :][:2] if each.op == "store"]
        if stores and labels and not has_result:
            labels[-1] = code.names[stores[0].argument]
        # What an instruction in Python has just given is likely to differ next time.
        fresh = -1 if has_result else len(labels) - 1
        frame.stack[:0] = [
            self.read(x, "item", stack, i, changes=i == fresh) for i, x in enumerate(labels)
        ]

    def look_at(self, unread: Unread) -> Any:
        ref = self.program.add("item", unread.holder, unread.index)
        return self.wrap(ref, unread.label, changes=isinstance(self.program[ref], (float, complex)))

    # The run.

    def run(self, stop: Split | None) -> Trace:
        try:
            return self._trace(stop)
        except _InternalError as error:
            original: BaseException = error
            while isinstance(original, _InternalError) and original.__cause__:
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
        self.clock += 1
        while main.frames:
            frame = main.frames[-1]
            self.activate(frame, has_result=self.clock > 1)
            self._entered.setdefault(frame, _Entry(self.clock - 1, self.tensors.operators))
            if stop and self.clock == stop.at:
                return self._pause(stop)
            position, stack, self.is_midway = frame.position, list(frame.stack), False
            operators = self.tensors.operators
            try:
                self._count_instruction()
                main.advance()
            except Split as split:
                if split.at is None and not self.is_midway:
                    frame.stack, split.at = stack, self.clock
                    return self._pause(split)
                raise self._earlier(split) from None
            if self.tensors.operators > operators and not self._first_place:
                self._first_place = self._stack() or ((self.code_refs[frame.code], position),)
            self.clock += 1
            is_same_frame = main.frames and main.frames[-1] is frame
            is_stopping = stop and stop.at == self.clock
            reaches_loop = is_same_frame and frame.position in frame.code.loops and not is_stopping
            if reaches_loop and (end := self._reach_loop(frame, frame.position < position)):
                if end.at == self.clock:
                    return self._pause(end)
                raise end
        return self._finish(None, lambda: self.outputs.build(main.result))

    def _progress(self) -> Progress:
        tensors, steps = self.tensors, len(self.program.steps)
        inputs = len(tensors.inputs)
        return Progress(tensors.operators, self.clock, steps, inputs, len(tensors.recorder.tape))

    def _reach_loop(self, frame: Frame, has_jumped_back: bool) -> Split | None:
        """At the first instruction of a loop: where to end the trace, unless it is unrolled."""
        start, code = frame.position, frame.code
        loops = {s: each for s, each in self._loops.get(frame, {}).items() if s <= start}
        self._loops[frame] = loops
        if not has_jumped_back:
            loops[start] = Unrolling(self._progress())
            return None
        is_for_loop = code.is_for_loop(start)
        if start <= self.resumed_at.get(frame, -1) <= code.loops[start]:
            return None if is_for_loop else Split(LOOP, at=self.clock, runs_instruction=False)
        unrolling = loops.setdefault(start, Unrolling(self._progress()))
        left = iterators.remaining(frame.stack[-1], MAX_UNROLLED[0]) if is_for_loop else None
        may_roll = not self.hints.takes_all_arguments
        if unrolling.is_too_long(self._progress(), self.tensors.recorder.tape, left, may_roll):
            return Split(LOOP, at=unrolling.start.clock, runs_instruction=False)
        return None

    def _earlier(self, split: Split) -> Split:
        """The latest point, up to the split, at which the call can be paused."""
        if split.at is not None and split.at < self.clock:
            return split
        frames, at, why = list(self._main.frames), self.clock, (split.cause, split.advice)
        while frames and (
            not all(frame.code.can_pause for frame in frames) or not self._is_worth_pausing(frames)
        ):
            frame = frames.pop()
            at = self._entered[frame].clock
            if not is_tensor_code(frame.code.original.co_filename):
                why = _library_call(frame)
            elif not frame.code.can_pause:
                cause = f"{why[0]}, and `{frame.code.original.co_name}` cannot be split"
                why = cause, "Remove its use of `eval`, `exec`, `dir` or its own frame"
        if at != self.clock:
            return Split(*why, at=at, is_error=split.is_error)
        # A loop that splits is not unrolled, or each count of its turns would need its own graph.
        for frame in frames:
            for start, unrolling in self._loops.get(frame, {}).items():
                is_within = start <= frame.position <= frame.code.loops[start]
                is_begun = unrolling.iterations or not frame.code.is_for_loop(start)
                if is_within and is_begun and unrolling.start.clock < at:
                    return Split(LOOP, at=unrolling.start.clock, runs_instruction=False)
        split.at = at
        return split

    def _is_worth_pausing(self, frames: list[Frame]) -> bool:
        """Within a logger or a plotting library, there would be many pauses and no graphs."""
        frame = frames[-1]
        if frame in self.resumed_at or len(frames) == 1:
            return True
        file, root = (each.code.original.co_filename for each in (frame, frames[0]))
        has_computed = self.tensors.operators > self._entered[frame].operators
        return (
            has_computed or is_tensor_code(file) or package_of(file) == package_of(root) != "torch"
        )

    def _pause(self, split: Split) -> Trace:
        try:
            return self._pause_here(split)
        except Split as earlier:
            if split.is_in_callback:  # no later trace will come upon the cause again
                earlier.cause, earlier.advice = split.cause, split.advice
                earlier.is_in_callback = True
            if not split.runs_instruction and not split.cause.startswith(LOOP):
                earlier.cause, earlier.advice = split.cause, split.advice
                earlier.runs_instruction = False
            earlier.is_error |= split.is_error
            raise

    def _pause_here(self, split: Split) -> Trace:
        if (earlier := self._earlier(split)).at != self.clock:
            raise earlier
        overlapping = [
            self.outside[id(each)].ref for each in split.overlap if id(each) in self.outside
        ]
        if len(overlapping) == 2:  # or calls in which they do not would be split too
            self.program.check("shares_memory", *overlapping)
        must_advance = self.clock == 1 and self.program[FUNCTION] is None
        flags = split.runs_instruction or must_advance, split.shape_varies, split.is_error
        frames = self._main.frames
        reason, file = split.reason, frames[-1].code.original.co_filename
        if file.startswith(TORCH):  # the user can change only the line that calls the module
            cause = f"{split.cause}, inside `torch.nn.modules.{PurePath(file).stem}`"
            reason = message(cause, advice.MOVE_OUT)
        pause = Pause(reason, *flags)
        self.is_near_loop |= any(frame.code.loops for frame in frames)
        symbols = (each for each in frames[-1].stack if type(each) is Symbol)
        self.counts = frozenset().union(*(s.labels for s in symbols if type(s.value) is range))
        return self._finish(pause, self._paused_frames)

    def _paused_frames(self) -> Ref:
        running = self.outputs.frames(self._main.frames[len(self._waiting) :])
        return self.program.add_effect("list", *self._waiting.values(), *running)

    # The end.

    def _stack(self) -> Stack:
        return tuple(
            (self._waiting.get(frame) or self.code_refs[frame.code], frame.position)
            for frame in self._main.frames
        )

    def _function_start(self) -> Stack:
        """The top of the user's outermost function, for a message that is about no one line."""
        users = (
            r for code, r in self.code_refs.items() if is_users_code(code.original.co_filename)
        )
        return tuple((ref, 0) for ref in [*users, *self.code_refs.values()][:1])

    def _guards(self, **fields: Any) -> Trace:
        if inherited := self.tensors.inherited:
            self.program.check("tensors_inherit", tuple(sorted(inherited)))
        inputs = self.tensors.inputs.values()
        guards = [TensorGuard.of(e.ref, e.stand_in.label, real(e.stand_in)) for e in inputs]
        start = self._function_start()
        return Trace(
            tuple(self.program.steps),
            tuple(guards),
            dict(self.constants),
            tuple(self.changing.items()),
            dict(self.pinned),
            gpu_of([real(each.stand_in) for each in inputs]),
            (self._first_place or start, self._stack() or start),
            is_iteration=self.hints.is_iteration,
            has_condition=self.tensors.condition is not None,
            **fields,
        )

    def refused(self, reason: str, split: Split | None = None) -> Trace:
        pause = Pause(reason, is_error=True) if split and split.is_error else None
        return self._guards(refusal=reason, pause=pause)

    def _finish(self, pause: Pause | None, build_result: Callable[[], Any]) -> Trace:
        tensors, outputs = self.tensors, self.outputs
        for generator in self.generators:
            if generator.frame and generator.has_started and _is_within_try(generator.frame):
                cause = "it leaves a generator unfinished within a `try`"
                raise Split(cause, "Run the generator to its end", at=self.births[id(generator)][0])
        tensors.check_overlap()
        result = build_result()
        changed = outputs.write_back()
        if self.hints.is_iteration:  # those may have added inputs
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
            if self.hints.is_iteration:
                raise Split("it indexes a tensor and does not use the result", "Remove that")
            kept = dict.fromkeys([*outputs.buffers, *tensors.checked])
            graph = tensors.recorder.finish(list(kept), unused)
        used = [each.ref for buffer, each in tensors.inputs.items() if buffer not in unused]
        trace = self._guards(pause=pause, result=result, changed=tuple(changed))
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
        vars(trace)["graph"] = graph
        return trace


def _library_call(frame: Frame) -> tuple[str, str]:
    """The cause and the advice for a split somewhere inside the library function of this frame."""
    function = frame.function
    while function.ref is None:  # a closure that the library has just made
        function = function.fields["parent"]
    cause, remedy = advice.untraceable_call(real(function))
    arguments = frame.variables[: frame.code.original.co_argcount]
    has_callback = remedy != advice.DIFFERENTIATE_OUTSIDE and any(map(_is_callback, arguments))
    return cause, advice.DECORATE_CALLBACK if has_callback else remedy


def _is_callback(value: Any) -> bool:
    """Whether it is a function of the user's."""
    if type(value) is not Object or value.kind is not types.FunctionType:
        return False
    code = real(value).__code__ if value.ref else value.fields["__code__"]
    return is_users_code(code.co_filename)


def _explain_in_callback(split: Split, frames: list[Frame]) -> None:
    """Reword a split within a generator, a property or the like, whose caller gets the blame."""
    last_own = max(
        (n for n, frame in enumerate(frames) if is_tensor_code(frame.code.original.co_filename)),
        default=-1,
    )
    if frames[last_own + 1 :] and split.cause != LOOP:
        split.cause, split.advice = _library_call(frames[last_own + 1])
    if place := innermost_source([frame.code.location(frame.position) for frame in frames]):
        split.cause += f", in `{place.function}` at {PurePath(place.file).name}:{place.line}"
    split.is_in_callback = last_own >= 0


def _is_within_try(frame: Frame) -> bool:
    before, current = frame.code.instructions[frame.position - 1 : frame.position + 1]
    # The `yield` of a `yield from` has a handler of its own.
    return bool(frame.blocks or (before if before.op == "send" else current).handler)


def _parameter_names(function: Any) -> tuple[str, ...]:
    is_bound = type(function) is types.MethodType
    function = function.__func__ if is_bound else function
    code = function.__code__ if type(function) is types.FunctionType else None
    return code.co_varnames[is_bound : code.co_argcount] if code else ()
