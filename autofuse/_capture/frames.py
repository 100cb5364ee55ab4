"""Run Python frames on proxies: inlined functions, generators, and the frames of a resumed call."""

from __future__ import annotations

import types
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from autofuse._capture import advice, bytecode, library
from autofuse._capture.calls import CallEvaluator
from autofuse._capture.constants import is_constant
from autofuse._capture.containers import ContainerProxy
from autofuse._capture.handlers import HANDLERS
from autofuse._capture.interpreter import Frame, Interpreter
from autofuse._capture.location import innermost_source, is_tensor_code, is_users_code
from autofuse._capture.outputs import Unread
from autofuse._capture.proxies import GeneratorProxy, ObjectProxy, Proxy, TensorProxy, real
from autofuse._capture.refusal import LOOP, STACK_LABEL, Raised, Split
from autofuse._capture.state import Hints, is_tuple
from autofuse._capture.steps import ARGS, FUNCTION, KWARGS
from autofuse._capture.tensors import TensorTracer
from autofuse._graph.graph import Ref

MAX_INSTRUCTIONS = 4_000_000
MAX_DEPTH = 100


class InternalError(BaseException):
    """Carries a bug of ours through built-ins, which might take it for the user's exception."""


class _ProxyInterpreter(Interpreter):
    """Runs instructions on proxies. It inlines Python functions, and the tracer does the rest."""

    def __init__(self, tracer: FrameRunner, frames: list[Frame]) -> None:
        super().__init__()
        self.tracer, self.frames, self.has_yielded = tracer, frames, False

    def advance(self) -> None:
        """Run one instruction. If the traced code raises, continue in its handler."""
        try:
            self.step()
        except Raised as raised:
            self.tracer.created_at.setdefault(
                id(raised.error), (self.tracer.instruction_count, raised.error)
            )
            if not self.unwind(raised.error):
                raise

    def add_to_traceback(self, frame: Frame, error: BaseException) -> None:
        self.tracer.activate(frame)

    def evaluate(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.tracer.call(function, *args, **kwargs)

    def enter(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        result = self.tracer.note_creation(self.tracer.start(function, args, kwargs))
        if type(result) is not Frame:
            frame.stack.append(result)
            return None
        if len(self.frames) > MAX_DEPTH:
            raise Split(f"its calls nest over {MAX_DEPTH} deep", advice.SMALLER)
        self.frames.append(result)
        return frame.position

    def variable(self, frame: Frame, index: int) -> Any:
        if type(frame.variables[index]) is Unread:
            frame.variables[index] = self.tracer.read_variable(frame.variables[index])
        return frame.variables[index]

    def store(self, frame: Frame, index: int) -> None:
        if frame in self.tracer.resumed_at:
            self.tracer.note_store(frame.code.names[index], frame.stack[-1])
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
        """Take one item for `yield from`."""
        if frame.stack.pop() is not None:
            raise Split("it sends a value through `yield from`", "Use a plain function instead")
        try:
            frame.stack.append(self.tracer.call(next, frame.stack[-1]))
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


class FrameRunner(CallEvaluator):
    """The part of the tracer that runs frames. CallTracer decides when it stops."""

    handlers = HANDLERS

    def __init__(self, roots: Sequence[Any], hints: Hints, perturbs: bool) -> None:
        super().__init__(roots, hints)
        self.tensors = TensorTracer(self, perturbs)
        #: The position at which each resumed frame was suspended.
        self.resumed_at: dict[Frame, int] = {}
        #: The resumed frames that still wait for a callee, each with the step that gives it.
        self._waiting: dict[Frame, Ref] = {}
        self._main = _ProxyInterpreter(self, [])
        self._interpreters = [self._main]
        self._total_instructions = 0

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Call a function as the traced code would, and run it to its end."""
        try:
            result = self.start(function, args, kwargs)
            return self.note_creation(
                self._run([result]).result if type(result) is Frame else result
            )
        except RecursionError:
            raise Split("its calls nest too deep", advice.SMALLER) from None
        except Exception as error:
            raise InternalError from error

    def note_creation(self, value: Any) -> Any:
        """Note when a value was made, if effects cannot rebuild it, as for an iterator.

        If the value is still needed at the end of the trace, the trace must end before this point.
        """
        kind = type(value)
        can_be_rebuilt = kind in (list, dict, slice, set, frozenset, Frame) or is_tuple(value)
        can_be_rebuilt |= isinstance(value, (Proxy, ContainerProxy)) and kind is not GeneratorProxy
        if not (can_be_rebuilt or is_constant(value) or library.kind_of(value)):
            self.created_at.setdefault(id(value), (self.instruction_count, value))
        return value

    def _run(self, frames: list[Frame]) -> _ProxyInterpreter:
        """Run frames in a nested interpreter, as for a property. No split can happen in them."""
        self.has_changed_state = True
        self._interpreters.append(interpreter := _ProxyInterpreter(self, frames))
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
        self._total_instructions += 1
        if self._total_instructions > MAX_INSTRUCTIONS:
            raise Split(f"it runs over {MAX_INSTRUCTIONS:,} instructions of Python", advice.SMALLER)

    def resume(self, generator: GeneratorProxy, value: Any = None) -> Any:
        """Run a generator up to its next `yield`, and return the item."""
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

    # Where a trace begins.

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
        for each in args if self.hints.is_one_graph else ():
            if isinstance(each, TensorProxy):
                self.tensors.use_as_input(each)
        result = self.note_creation(self.start(function, args, kwargs))
        if type(result) is Frame:
            self._main.frames.append(result)
        else:
            self._main.result = result

    def _resume_frames(self) -> None:
        for depth, suspended in enumerate(self.program[ARGS]):
            frame = Frame(None, suspended.code, [], [], suspended.position, suspended.blocks)
            self._main.frames.append(frame)
            self._waiting[frame] = self.program.add("item", ARGS, depth)
            self.resumed_at[frame] = suspended.position

    def activate(self, frame: Frame, has_result: bool = False) -> None:
        """Make proxies for a resumed frame's stack, once the frame is about to run.

        With `has_result`, a callee has just returned, and its result is on the stack already.
        """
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
        # The result of the instruction that Python has just run is likely to change between calls.
        fresh = -1 if has_result else len(labels) - 1
        frame.stack[:0] = [
            self.read(x, "item", stack, i, changes=i == fresh) for i, x in enumerate(labels)
        ]

    def read_variable(self, unread: Unread) -> Any:
        """The proxy for a variable of a resumed frame. Its floats are expected to change."""
        ref = self.program.add("item", unread.holder, unread.index)
        return self.wrap(ref, unread.label, changes=isinstance(self.program[ref], (float, complex)))


def explain_library_call(frame: Frame) -> tuple[str, str]:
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
    if type(value) is not ObjectProxy or value.kind is not types.FunctionType:
        return False
    code = real(value).__code__ if value.ref else value.fields["__code__"]
    return is_users_code(code.co_filename)


def _explain_in_callback(split: Split, frames: list[Frame]) -> None:
    """Reword a split inside a generator, a property or the like.

    The reported line will be the caller's, so the cause must name the library or the user's
    callback.
    """
    last_own = max(
        (n for n, frame in enumerate(frames) if is_tensor_code(frame.code.file)), default=-1
    )
    if frames[last_own + 1 :] and split.cause != LOOP:
        split.cause, split.advice = explain_library_call(frames[last_own + 1])
    if place := innermost_source([frame.code.location(frame.position) for frame in frames]):
        split.cause += f", in `{place.function}` at {PurePath(place.file).name}:{place.line}"
    split.is_in_callback = last_own >= 0


def _parameter_names(function: Any) -> tuple[str, ...]:
    is_bound = type(function) is types.MethodType
    function = function.__func__ if is_bound else function
    code = function.__code__ if type(function) is types.FunctionType else None
    return code.co_varnames[is_bound : code.co_argcount] if code else ()
