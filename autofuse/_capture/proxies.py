"""The proxies that traced code works on, in place of the user's objects.

Constants, library functions, and the lists and dicts that the call makes need no proxy. A proxy's
special methods call back into the tracer, so that a built-in such as `sum` can be given one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from autofuse._capture import primitives
from autofuse._capture.refusal import Raised, Split
from autofuse._capture.steps import StepProgram
from autofuse._graph.graph import Ref


class ProxyContext(Protocol):
    """What a proxy needs of the tracer that made it."""

    program: StepProgram
    hints: Any

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def read(self, label: str, op: str, *args: Any, changes: bool = False) -> Any: ...

    def operand(self, value: Any) -> Any: ...

    def pin(self, symbol: Symbol) -> Any: ...

    def note_store(self, label: str, value: Any) -> None: ...


class InlinedWrapper:
    """A wrapper that behaves exactly as its `__wrapped__`, which the tracer calls in its place."""

    __wrapped__: Callable[..., Any]


def hash_in_container(value: Any) -> int:
    """`hash`, as a dict or a set asks for it. The traced code never sees the varying number."""
    return hash(value)


class Proxy:
    """The base class of proxies. Those for the user's dicts and lists are in containers.py."""

    __array_ufunc__ = None  # makes NumPy's scalars call our reflected operators

    def __init__(self, context: ProxyContext, ref: Ref | None = None, label: str = "") -> None:
        self.context = context
        #: The step that gives the external value. None for a value that the traced code makes.
        self.ref = ref
        #: The user's name for the value, such as `self.grid.E`.
        self.label = label

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.context.call(self, *args, **kwargs)

    def __hash__(self) -> int:
        return pin(self.context.call(hash_in_container, self))

    def __len__(self) -> int:
        return pin(self._call_for_builtin(len, TypeError))

    def __next__(self) -> Any:
        return self._call_for_builtin(next, StopIteration)

    def _call_for_builtin(self, function: Callable[[Any], Any], expected: type[Exception]) -> Any:
        """Call it for a built-in, which needs the `expected` exception raised as itself."""
        try:
            return self.context.call(function, self)
        except Raised as raised:
            if isinstance(raised.error, expected):
                raise raised.error from None
            raise

    def _unseen(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Split("it passes an object to a built-in function that cannot be traced")

    __repr__ = __format__ = __array__ = _unseen
    keys = property(_unseen)  # `dict(x)` looks for `keys`


def _define_operators() -> None:
    def define(name: str, function: Any, order: int = 1, then: Any = lambda result: result) -> None:
        setattr(Proxy, name, lambda *args: then(args[0].context.call(function, *args[::order])))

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


class Symbol(Proxy):
    """A number or other constant that changes between calls. Its arithmetic is recorded."""

    ref: Ref

    def __init__(self, context: ProxyContext, ref: Ref, labels: frozenset[str]) -> None:
        super().__init__(context, ref)
        #: The labels of the external values that it is computed from.
        self.labels = labels
        #: Its value in the traced call. The trace may depend on that only after pinning it.
        self.value = context.program[ref]
        #: For a number that a loop's body reads from a tensor, the 0-d tensor that holds it.
        self.tensor: TensorProxy | None = None


class TensorProxy(Proxy):
    """A tensor, either external or computed by the traced code."""

    def __init__(
        self,
        context: ProxyContext,
        ref: Ref | None = None,
        label: str = "",
        example: torch.Tensor | None = None,
    ) -> None:
        super().__init__(context, ref, label)
        #: The real tensor that operators run on. For an external one it is a copy, made on first
        #: use.
        self.example = example


class ArrayProxy(Proxy):
    """An external NumPy array."""

    ref: Ref


class ObjectProxy(Proxy):
    """Any other object: an instance, a class, a function, a module, a cell."""

    def __init__(
        self,
        context: ProxyContext,
        cls: Any,
        ref: Ref | None = None,
        label: str = "",
        **fields: Any,
    ) -> None:
        super().__init__(context, ref, label)
        #: Its class as the traced code sees it, which may be a proxy. `kind` is the real class.
        self.cls = cls
        self.kind: Any = real(cls)
        #: The object's own storage, such as its `__dict__`, its slots or its `__code__`.
        self.fields = fields
        self.changed_fields: set[str] = set()
        #: If its class derives from tuple, dict, str or a number, its value as one of those.
        self.base_value: Any = primitives.NULL


class MethodProxy(Proxy):
    """A built-in method, bound to its object."""

    def __init__(
        self, context: ProxyContext, owner: Any, name: str, ref: Ref | None = None
    ) -> None:
        super().__init__(context, ref)
        self.owner, self.name = owner, name


class GeneratorProxy(Proxy):
    """A generator that the traced code has made."""

    def __init__(self, context: ProxyContext, frame: Any) -> None:
        super().__init__(context)
        #: None once it has finished.
        self.frame = frame
        self.has_started = False


def real(value: Any) -> Any:
    """The object behind an external proxy. Whatever the trace learns from it needs a guard."""
    return value.context.program[value.ref] if isinstance(value, Proxy) and value.ref else value


def peek(value: Any) -> Any:
    """A symbol's value in the traced call, without a guard. Other values pass through."""
    return value.value if type(value) is Symbol else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and slices, with `function` applied to each leaf."""
    kind = type(value)
    if kind in (tuple, list):
        return kind([mapped(function, item) for item in value])
    if kind is dict:
        return {name: mapped(function, item) for name, item in value.items()}
    if kind is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> list[Any]:
    """The leaves of nested tuples, lists, dicts and slices, which may contain themselves."""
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
    """A copy with each symbol replaced by its value. Guards check that value on later calls."""
    return mapped(lambda item: item.context.pin(item) if type(item) is Symbol else item, value)
