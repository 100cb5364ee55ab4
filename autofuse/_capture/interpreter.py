"""Run Python one instruction at a time, so that a call can be suspended and resumed.

This class works on real values, and lets CPython run every callee. A split call uses it for the
instructions between its graphs. The tracer uses a subclass that works on proxies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from autofuse._capture.bytecode import VERSION, Code
from autofuse._capture.primitives import NULL, cell_contents


class Frame:
    __slots__ = ("blocks", "code", "function", "handling", "position", "stack", "variables")

    def __init__(
        self,
        function: Any,
        code: Code,
        variables: list[Any],
        stack: list[Any],
        position: int = 0,
        blocks: tuple[tuple[int | None, int], ...] = (),
    ) -> None:
        self.function, self.code, self.variables, self.stack = function, code, variables, stack
        #: The instruction that is running, or is about to.
        self.position = position
        #: Python 3.10's open `try` blocks, each as its handler and the depth of the stack. The
        #: handler is None while that handler is running.
        self.blocks = blocks
        #: The exception that an `except` or `finally` clause is dealing with.
        self.handling: Any = None

    def pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values


class Interpreter:
    """Each operation is a method, which returns the position to jump to, or None to go on."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        #: Set when the last frame returns.
        self.result: Any = None

    def step(self) -> None:
        frame = self.frames[-1]
        op, argument, _, _ = frame.code.instructions[frame.position]
        target = getattr(self, op)(frame, argument)
        frame.position = frame.position + 1 if target is None else target

    def unwind(self, error: BaseException) -> bool:
        """Continue in the nearest exception handler. If there is none, pop all frames and say
        False.
        """
        while self.frames:
            frame = self.frames[-1]
            if handler := frame.code.instructions[frame.position].handler:
                del frame.stack[handler.stack_depth :]
                frame.stack += [0, error] if handler.pushes_position else [error]
                frame.position = handler.target
                return True
            while frame.blocks:
                (target, depth), frame.blocks = frame.blocks[-1], frame.blocks[:-1]
                if target is None:
                    frame.handling = frame.stack[depth]
                else:
                    frame.stack[depth:] = [frame.handling, None, None, None, error, error]
                    frame.blocks += ((None, depth),)
                    frame.handling, frame.position = error, target
                    return True
            self.frames.pop()
            if self.frames:
                self.add_to_traceback(self.frames[-1], error)
        return False

    def add_to_traceback(self, frame: Frame, error: BaseException) -> None:
        """Raise the error again from the frame's line, so that its traceback shows that line."""
        context = error.__context__
        try:
            self.evaluate(frame, _throw, (error,), {})
        except BaseException:
            error.__context__ = context

    def evaluate(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function as if from the user's line, which tracebacks, warnings and logs then
        name.
        """
        code = frame.code
        caller_code = _caller(code, code.instructions[frame.position].line)
        caller = FunctionType(caller_code, frame.function.__globals__)
        if (error := frame.handling) is None:
            return caller(function, args, kwargs, *frame.variables)
        traceback, context = error.__traceback__, error.__context__
        try:
            raise error
        except BaseException:  # for `sys.exc_info`, a bare `raise` and chained exceptions
            error.__traceback__, error.__context__ = traceback, context
            return caller(function, args, kwargs, *frame.variables)

    def invoke(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        """Make a call. `super()` and `locals()` need help, as the real frame is ours."""
        names = frame.code.names
        if function is super and not args and "__class__" in names:
            args = [self._value(frame, names.index("__class__")), self._value(frame, 0)]
        elif (function is locals or function is vars) and not args:
            values = {name: self._value(frame, index) for index, name in enumerate(names)}
            function, args = (
                dict,
                [{name: each for name, each in values.items() if each is not NULL}],
            )
        return self.enter(frame, function, args, kwargs)

    def _value(self, frame: Frame, index: int) -> Any:
        value, code = self.variable(frame, index), frame.code.original
        if value is NULL or frame.code.names[index] not in code.co_cellvars + code.co_freevars:
            return value
        return self.evaluate(frame, cell_contents, (value,), {})

    def enter(self, frame: Frame, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        frame.stack.append(self.evaluate(frame, function, args, kwargs))
        return None

    def variable(self, frame: Frame, index: int) -> Any:
        return frame.variables[index]

    # The operations.

    def const(self, frame: Frame, value: Any) -> None:
        frame.stack.append(value)

    def function(self, frame: Frame, _: None) -> None:
        frame.stack.append(frame.function)

    def load(self, frame: Frame, index: int) -> None:
        if (value := self.variable(frame, index)) is NULL:
            message = f"cannot access local variable {frame.code.names[index]!r}: it has no value"
            self.evaluate(frame, _throw, (UnboundLocalError(message),), {})
        frame.stack.append(value)

    def load_and_clear(self, frame: Frame, index: int) -> None:
        frame.stack.append(frame.variables[index])
        frame.variables[index] = NULL

    def store(self, frame: Frame, index: int) -> None:
        frame.variables[index] = frame.stack.pop()

    def make_cell(self, frame: Frame, index: int) -> None:
        value = self.variable(frame, index)
        frame.variables[index] = self.evaluate(frame, CellType, (value,) * (value is not NULL), {})

    def pop(self, frame: Frame, _: None) -> None:
        frame.stack.pop()

    def copy(self, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def swap(self, frame: Frame, depth: int) -> None:
        frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]

    def build(self, frame: Frame, how: tuple[Callable[[list[Any]], Any], int]) -> None:
        frame.stack.append(how[0](frame.pop(how[1])))

    def spread(self, frame: Frame, _: None) -> None:
        frame.stack += reversed(frame.stack.pop())

    def apply(self, frame: Frame, how: tuple[Callable[..., Any], tuple[int, ...]]) -> None:
        function, order = how
        values = frame.pop(len(order))
        frame.stack.append(self.evaluate(frame, function, [values[i] for i in order], {}))

    def call(self, frame: Frame, how: tuple[int, tuple[str, ...] | None]) -> int | None:
        names = frame.stack.pop() if how[1] is None else how[1]
        function, *args = (value for value in frame.pop(how[0]) if value is not NULL)
        count = len(args) - len(names)
        return self.invoke(
            frame, function, args[:count], dict(zip(names, args[count:], strict=True))
        )

    def call_unpacked(self, frame: Frame, slots: int) -> int | None:
        *callee, args, keywords = frame.pop(slots + 2)
        (function,) = (value for value in callee if value is not NULL)
        kwargs = {} if keywords is NULL else self.evaluate(frame, dict, (keywords,), {})
        return self.invoke(frame, function, self.evaluate(frame, tuple, (args,), {}), kwargs)

    def return_value(self, frame: Frame, _: None) -> None:
        self.frames.pop()
        if self.frames:
            self.frames[-1].stack.append(frame.stack.pop())
            self.frames[-1].position += 1
        else:
            self.result = frame.stack.pop()

    def jump(self, frame: Frame, target: int) -> int:
        return target

    def jump_if_true(self, frame: Frame, target: int) -> int | None:
        return target if frame.stack.pop() else None

    def jump_if_false(self, frame: Frame, target: int) -> int | None:
        return None if frame.stack.pop() else target

    def jump_if_exhausted(self, frame: Frame, target: int) -> int | None:
        if frame.stack[-1] is not NULL:
            return None
        frame.pop(2 if VERSION < (3, 12) else 0)  # later versions pop them at the target
        return target

    def setup(self, frame: Frame, handler: int) -> None:
        frame.blocks += ((handler, len(frame.stack) - 1),)

    def pop_block(self, frame: Frame, _: None) -> None:
        frame.blocks = frame.blocks[:-1]

    def enter_handler(self, frame: Frame, _: None) -> None:
        frame.stack.insert(-1, frame.handling)
        frame.handling = frame.stack[-1]

    def leave_handler(self, frame: Frame, _: None) -> None:
        frame.handling = frame.pop(3 if frame.blocks else 1)[0]
        frame.blocks = frame.blocks[:-1]

    def exit_context(self, frame: Frame, depth: int) -> None:
        error = frame.stack[-1]
        details = (type(error), error, error.__traceback__)
        frame.stack.append(self.evaluate(frame, frame.stack[-depth], details, {}))

    def reraise(self, frame: Frame, _: None) -> None:
        raise frame.stack.pop()


def _throw(error: BaseException) -> None:
    raise error


@functools.lru_cache(maxsize=4096)
def _caller(code: Code, line: int) -> CodeType:
    """Code that makes one call, and that looks to the callee like this line of `code`."""
    parameters = ", ".join(f"x{index}" for index in range(3 + len(code.names)))
    template = eval(f"lambda {parameters}: x0(*x1, **x2)").__code__
    original = code.original
    changes = {"co_qualname": original.co_qualname} if hasattr(original, "co_qualname") else {}
    return template.replace(
        co_varnames=(".function", ".args", ".kwargs", *code.names),
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_firstlineno=line,
        **changes,
    )
