"""Python numbers that change between calls: a proxy that records their arithmetic for replay."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autofuse._graph import codec
from autofuse._graph.graph import Ref, refs_in
from autofuse._graph.source import Source

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_UNARY = ("neg", "pos", "abs", "truth")
#: The numbers that a proxy can stand for.
REAL_TYPES = (float, int, np.float64, np.float32, np.int64, np.int32)


@dataclass
class ScalarProgram:
    """Straight-line arithmetic. A Ref counts the call's numbers first, then the steps."""

    #: The numbers that must have the same value again, by position.
    pinned: dict[int, Any] = field(default_factory=dict)
    #: (function, arguments). All are replayed, used or not, so that they raise where eager would.
    steps: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    #: The steps that must give the same value again, such as the comparisons behind branches.
    conditions: dict[int, Any] = field(default_factory=dict)
    #: The values that enter the Graph.
    inputs: list[int] = field(default_factory=list)

    def to_json(self) -> Any:
        parts = (self.pinned.items(), self.steps, self.conditions.items(), self.inputs)
        return codec.encode(tuple(map(tuple, parts)))

    @staticmethod
    def from_json(data: Any) -> ScalarProgram:
        pinned, steps, conditions, inputs = codec.decode(data)
        return ScalarProgram(dict(pinned), list(steps), dict(conditions), list(inputs))

    def emit(self, source: Source, numbers: Sequence[str], on_failure: str) -> list[str]:
        """Add the checks and the arithmetic to `source`, and return the variable of each value."""
        variables = list(numbers)

        def require(index: int, value: Any) -> None:
            source.lines.append(
                f"if not ({_equals(source, variables[index], value)}): {on_failure}"
            )

        for index, value in self.pinned.items():
            require(index, value)
        start = len(source.lines)
        for name, arguments in self.steps:
            operands = [
                variables[a.index] if isinstance(a, Ref) else source.name(a) for a in arguments
            ]
            if name in _INFIX:
                variables.append(source.assign(f" {_INFIX[name]} ".join(operands)))
            else:
                call = f"{source.name(_function(name))}({', '.join(operands)})"
                variables.append(source.assign(call))
            if len(variables) - 1 in self.conditions:
                require(len(variables) - 1, self.conditions[len(variables) - 1])
        if self.steps:
            source.indent_from(start, "try:")
            source.lines.append(f"except (ArithmeticError, ValueError): {on_failure}")
        return variables

    def ruled_out_by_value(self, numbers: Sequence[Any]) -> set[int]:
        """The numbers that fail this program, or may, because it needs an exact value."""
        behind = {i for i, value in self.conditions.items() if not isinstance(value, (bool, str))}
        for index, (_, arguments) in reversed(list(enumerate(self.steps, len(numbers)))):
            if index in behind:
                behind.update(ref.index for ref in refs_in(arguments))
        other = {i for i, value in self.pinned.items() if not same_number(value, numbers[i])}
        return other | {index for index in behind if index < len(numbers)}

    def evaluate(self, numbers: Sequence[Any]) -> list[Any] | None:
        """Every value of the program, or None if it does not hold for these numbers."""
        source = Source()
        parameters = [source.variable() for _ in numbers]
        variables = self.emit(source, parameters, "return None")
        source.lines.append(f"return [{', '.join(variables)}]")
        return source.function(", ".join(parameters))(*numbers)


def same_number(first: Any, second: Any) -> bool:
    """Unlike `==`, it tells 0.0 from -0.0 and finds NaN equal to itself."""
    return repr(first) == repr(second)


def _equals(source: Source, variable: str, value: Any) -> str:
    if isinstance(value, complex):
        return f"repr({variable}) == {source.name(repr(value))}"
    if value != value:
        return f"{variable} != {variable}"
    test = f"{variable} == {source.name(value)}"
    if isinstance(value, (float, np.floating)) and value == 0:
        test += f" and {source.name(math.copysign)}(1, {variable}) == {math.copysign(1, value)}"
    return test


def _function(name: str) -> Callable[..., Any]:
    module, _, member = name.partition(".")
    if member:
        return getattr({"math": math, "numpy": np}[module], member)
    if name in _INFIX or name in _UNARY:
        return getattr(operator, name)
    return {"type": _type_name, "float": float}[name]  # type: ignore[return-value]


def _type_name(value: Any) -> str:
    return type(value).__name__


class ScalarRecorder:
    def __init__(self, numbers: Sequence[Any], changing: Collection[int]) -> None:
        changing = {index for index in changing if type(numbers[index]) in REAL_TYPES}
        self.program = ScalarProgram({i: n for i, n in enumerate(numbers) if i not in changing})
        self._count = len(numbers)
        self.stand_ins = [
            Proxy(self, index, number) if index in changing else number
            for index, number in enumerate(numbers)
        ]

    def apply(self, name: str, *operands: Any) -> Any:
        if not all(type(operand) in (Proxy, bool, *REAL_TYPES) for operand in operands):
            return _function(name)(*map(pin, operands))
        result = _function(name)(*map(peek, operands))
        arguments = tuple(Ref(o.index) if type(o) is Proxy else o for o in operands)
        proxy = Proxy(self, self._count + len(self.program.steps), result)
        self.program.steps.append((name, arguments))
        if type(result) in REAL_TYPES:
            if name == "pow":  # the only operator whose type depends on values: 2 ** -1, (-1) ** .5
                self.apply("type", proxy)
            return proxy
        if isinstance(result, (bool, np.bool_, str)):
            self.program.conditions[proxy.index] = (
                result if isinstance(result, str) else bool(result)
            )
        else:
            pin(operands)
        return result

    def pin(self, proxy: Proxy) -> None:
        table = self.program.pinned if proxy.index < self._count else self.program.conditions
        table[proxy.index] = proxy.value

    def graph_input(self, proxy: Proxy) -> int:
        """The position of a proxy among the Graph's run-time scalars."""
        index = proxy.index if type(proxy.value) is float else self.apply("float", proxy).index
        if index not in self.program.inputs:
            self.program.inputs.append(index)
        return self.program.inputs.index(index)


class Proxy:
    """Stands for a number. It is no subclass of float, which C code would read behind our back.

    Any use that is not recorded has to go through `__float__` or the like, which pins the value.
    """

    __array_ufunc__ = None  # NumPy scalars then leave arithmetic to us

    def __init__(self, recorder: ScalarRecorder, index: int, value: Any) -> None:
        self.recorder = recorder
        self.index = index
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        # Its presence gets a proxy past torch's argument parser, to the tracer's function mode.
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(pin(self), name)


def peek(value: Any) -> Any:
    """The traced value. The caller must not let the Graph depend on it."""
    return value.value if type(value) is Proxy else value


def pin(value: Any) -> Any:
    """The argument with every proxy in it replaced by its value, which is then guarded."""
    kind = type(value)
    if kind is Proxy:
        value.recorder.pin(value)
        return value.value
    if kind in (tuple, list):
        return kind(map(pin, value))
    if kind is dict:
        return {name: pin(item) for name, item in value.items()}
    if kind is slice:
        return slice(*pin((value.start, value.stop, value.step)))
    return value


@functools.cache  # so that `f is math.sin` holds in a trace too
def traceable_math(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = not kwargs and all(type(argument) in (Proxy, *REAL_TYPES) for argument in args)
        if name.startswith("numpy.") and not is_plain:
            raise TypeError(f"`{name}` is traced for plain numbers only")
        proxies = [argument for argument in args if type(argument) is Proxy]
        if proxies and not kwargs:
            return proxies[0].recorder.apply(name, *args)
        return function(*pin(args), **pin(kwargs))

    return call


def _binary(name: str, reflected: bool) -> Callable[[Proxy, Any], Any]:
    def method(self: Proxy, other: Any) -> Any:
        if type(other) is not Proxy and hasattr(type(other), "__torch_function__"):
            return NotImplemented
        return self.recorder.apply(name, *((other, self) if reflected else (self, other)))

    return method


def _unary(name: str) -> Callable[[Proxy], Any]:
    return lambda self: self.recorder.apply(name, self)


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: function(*pin(args[::-1] if reflected else args))


def _define_operators() -> None:
    define = functools.partial(setattr, Proxy)
    for name in _INFIX:
        define(f"__{name}__", _binary(name, reflected=False))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        define(f"__r{name}__", _binary(name, reflected=True))
    for name in ("neg", "pos", "abs"):
        define(f"__{name}__", _unary(name))
    define("__bool__", _unary("truth"))
    conversions: tuple[Any, ...] = (float, int, complex, round, hash, str, repr, format)
    for function in (*conversions, operator.index, operator.invert):
        define(f"__{function.__name__}__", _pinning(function))
    for function in (divmod, operator.and_, operator.or_, operator.xor):
        define(f"__{function.__name__.rstrip('_')}__", _pinning(function))
        define(f"__r{function.__name__.rstrip('_')}__", _pinning(function, reflected=True))


_define_operators()
