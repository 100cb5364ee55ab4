"""The stand-ins that traced code works on, in place of the user's objects.

Constants, library functions and the containers that the call itself makes are their real selves.
Python's operators on a stand-in lead back to the tracer, so that `sum` can be given one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from autofuse._capture import primitives
from autofuse._capture.program import Program
from autofuse._capture.refusal import Raised, Split
from autofuse._graph.graph import Ref


class Context(Protocol):
    """What stand-ins need of the trace that they belong to."""

    program: Program
    hints: Any

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def read(self, label: str, op: str, *args: Any, changes: bool = False) -> Any: ...

    def operand(self, value: Any) -> Any: ...

    def pin(self, symbol: Symbol) -> Any: ...

    def note_store(self, label: str, value: Any) -> None: ...


class Transparent:
    """A wrapper that does exactly what its `__wrapped__` does. The tracer looks through it."""

    __wrapped__: Callable[..., Any]


def hash_in_container(value: Any) -> int:
    """Unlike `hash`, this does not show the traced code a number that varies by run."""
    return hash(value)


class StandIn:
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to us

    def __init__(self, context: Context, ref: Ref | None = None, label: str = "") -> None:
        self.context = context
        #: The step that gives the real value. None for one that the call makes.
        self.ref = ref
        #: Its name for the user, such as `self.grid.E`.
        self.label = label

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.context.call(self, *args, **kwargs)

    def __hash__(self) -> int:
        return pin(self.context.call(hash_in_container, self))

    def __len__(self) -> int:
        return pin(self._natively(len, TypeError))

    def __next__(self) -> Any:
        return self._natively(next, StopIteration)

    def _natively(self, function: Callable[[Any], Any], expected: type[Exception]) -> Any:
        try:
            return self.context.call(function, self)
        except Raised as raised:
            if isinstance(raised.error, expected):
                raise raised.error from None
            raise

    def _unseen(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Split("it passes an object to a built-in function that cannot be traced")

    __repr__ = __format__ = __array__ = _unseen
    keys = property(_unseen)  # how `dict` tells a mapping


def _define_operators() -> None:
    def define(name: str, function: Any, order: int = 1, then: Any = lambda result: result) -> None:
        setattr(StandIn, name, lambda *args: then(args[0].context.call(function, *args[::order])))

    for name in primitives.INFIX:
        define(f"__{name}__", getattr(operator, f"__{name}__"))
    for name in primitives.ARITHMETIC:
        define(f"__r{name}__", getattr(operator, f"__{name}__"), order=-1)
    function: Any
    for function in (abs, iter, reversed, operator.neg, operator.getitem, operator.contains):
        define(f"__{function.__name__}__", function)
    for function in (bool, float, operator.index):
        define(f"__{function.__name__}__", function, then=lambda result: pin(result))


_define_operators()


class Symbol(StandIn):
    """A number or other plain value that changes between calls. Its arithmetic is recorded."""

    ref: Ref

    def __init__(self, context: Context, ref: Ref, labels: frozenset[str]) -> None:
        super().__init__(context, ref)
        #: The names of the values that it is computed from.
        self.labels = labels
        #: In the call that is traced. Nothing may come to depend on it unless it is pinned.
        self.value = context.program[ref]
        #: In a loop's body, the 0-d tensor that holds it, if it comes from data.
        self.tensor: Tensor | None = None


class Tensor(StandIn):
    def __init__(
        self,
        context: Context,
        ref: Ref | None = None,
        label: str = "",
        example: torch.Tensor | None = None,
    ) -> None:
        super().__init__(context, ref, label)
        #: What operators run on. For one from outside it is a copy, made when it is first needed.
        self.example = example


class Array(StandIn):
    """A NumPy array from outside."""

    ref: Ref


class Object(StandIn):
    """Any other object: an instance, a class, a function, a module, a cell."""

    def __init__(
        self, context: Context, cls: Any, ref: Ref | None = None, label: str = "", **fields: Any
    ) -> None:
        super().__init__(context, ref, label)
        #: Its class as the traced code sees it, and the real one.
        self.cls = cls
        self.kind: Any = real(cls)
        #: What it holds itself, such as its `__dict__`, its slots or its `__code__`.
        self.fields = fields
        self.changed_fields: set[str] = set()
        #: The tuple, dict or number that it is, if its class derives from one.
        self.base_value: Any = primitives.NULL


class Method(StandIn):
    """A built-in method, bound to its object."""

    def __init__(self, context: Context, owner: Any, name: str, ref: Ref | None = None) -> None:
        super().__init__(context, ref)
        self.owner, self.name = owner, name


class Generator(StandIn):
    def __init__(self, context: Context, frame: Any) -> None:
        super().__init__(context)
        #: None once it has finished.
        self.frame = frame
        self.has_started = False


def real(value: Any) -> Any:
    """The object behind a stand-in from outside. Only guarded facts may be taken from it."""
    return value.context.program[value.ref] if isinstance(value, StandIn) and value.ref else value


def peek(value: Any) -> Any:
    return value.value if type(value) is Symbol else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and slices, with `function` of all else in them."""
    kind = type(value)
    if kind in (tuple, list):
        return kind([mapped(function, item) for item in value])
    if kind is dict:
        return {name: mapped(function, item) for name, item in value.items()}
    if kind is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> list[Any]:
    """All that is in nested tuples, lists, dicts and slices. They may contain themselves."""
    found, waiting, seen = [], [value], set()
    while waiting:
        kind = type(each := waiting.pop())
        if kind not in (tuple, list, dict, slice):
            found.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            items = each.values() if kind is dict else each
            waiting += reversed((each.start, each.stop, each.step) if kind is slice else items)
    return found


def pin(value: Any) -> Any:
    """With every symbol in it replaced by its value, which later calls must then share."""
    return mapped(lambda item: item.context.pin(item) if type(item) is Symbol else item, value)
