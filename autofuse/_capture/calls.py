"""Trace any call: of a Python function, a method, a built-in or a torch function."""

from __future__ import annotations

import abc
import functools
import inspect
import itertools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from autofuse._capture import (
    advice,
    bytecode,
    library,
    masking,
    moving_views,
    objects,
    operators,
    primitives,
    proxies,
    readback,
)
from autofuse._capture.arithmetic import compute, is_plain
from autofuse._capture.containers import DictProxy, ListProxy
from autofuse._capture.interpreter import Frame
from autofuse._capture.objects import field
from autofuse._capture.operators import call_builtin
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import (
    ArrayProxy,
    GeneratorProxy,
    InlinedWrapper,
    MethodProxy,
    ObjectProxy,
    Symbol,
    TensorProxy,
    pin,
    real,
)
from autofuse._capture.refusal import Raised, Refusal, Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer, require_plain_tensor
from autofuse._graph.graph import Ref

_OPERATOR_METHODS = {f"__{p}{name}__" for name in primitives.INFIX for p in ("", "r", "i")}
_OPERATOR_METHODS |= {f"__{name}__" for name in ("abs", "index", "invert", "len", "neg")}
#: For built-ins that call one of their arguments, that argument's position.
_CALLS_ITS_ARGUMENT = {"accumulate": 1, "filter": 0, "map": 0, "reduce": 0, "starmap": 0}
#: Functions that call the special method of the same name, as `abs` calls `__abs__`.
_UNARY = set(map(id, (abs, complex, float, int, repr, round, str, math.ceil, math.floor)))
_UNARY |= {id(getattr(operator, name)) for name in ("abs", "index", "invert", "neg", "pos")}
#: Methods of NumPy arrays that have side effects.
_ARRAY_EFFECTS = library.words("dump setflags tofile")
#: Pure functions that consume an iterator, which the tracer first turns into a list.
_DRAIN_ITERATORS = library.words("Size fsum join prod")
#: The built-in behind each special method of a container.
_PROTOCOLS: dict[str, Any] = {"__len__": len, "__iter__": iter, "__next__": next, "__bool__": bool}
_PROTOCOLS |= {
    f"__{n}__": getattr(operator, n) for n in ("getitem", "setitem", "delitem", "contains")
}
_PROTOCOLS |= {"__hash__": proxies.hash_in_container, "__reversed__": reversed}


class CallEvaluator(TracerState, abc.ABC):
    """The part of the tracer that decides what a call does."""

    tensors: TensorTracer
    #: The handler of each built-in in handlers.py, by the built-in's id.
    handlers: dict[int, Callable[..., Any]]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The step that gives each code object that has run.
        self.code_refs: dict[bytecode.Code, Ref] = {}
        self.generators: list[GeneratorProxy] = []
        #: When tracing a loop's body, the loop's iterator, until `next` has been called on it.
        self.iterator: Any = None
        #: Above zero while a dict or a set asks for a hash, when a `__hash__` may call `hash`.
        self.hashing = 0

    @abc.abstractmethod
    def resume(self, generator: GeneratorProxy, value: Any = None) -> Any: ...

    @abc.abstractmethod
    def running_frames(self) -> list[Frame]: ...

    def start(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Begin a call. Return its result, or for a Python function the Frame that is to be run."""
        if self.has_moving_views and moving_views.among(function, args, kwargs):
            return moving_views.call(self, self.tensors, function, args, kwargs)
        if self.has_selections and library.kind_of(function) != "binary":
            is_store = function is operator.setitem and isinstance(args[0], TensorProxy)
            masking.refuse_selections((function, args[:2] if is_store else args, kwargs))
        if isinstance(function, ObjectProxy):
            return self._start_object(function, args, kwargs)
        if isinstance(function, MethodProxy):
            return self._method(function.owner, function.name, args, kwargs)
        if (handler := self.handlers.get(id(function))) is not None:
            if not _accepts(handler, len(args), tuple(kwargs)):
                raise Split(f"it calls `{function.__name__}` with arguments that cannot be traced")
            return handler(self, *args, **kwargs)
        name = getattr(function, "__name__", "")
        match library.kind_of(function):
            case "binary" if len(args) == 2 and not kwargs:
                return operators.binary(self, self.tensors, function, *args)
            case "torch":
                return self.tensors.call(function, args, kwargs)
            case "pure" if (
                id(function) in _UNARY
                and len(args) == 1
                and isinstance(args[0], (TensorProxy, ObjectProxy))
                and not kwargs
            ):
                return operators.unary(self, self.tensors, function, args[0])
            case "pure":
                return compute(self, self.tensors, function, _drained(name, args), kwargs)
            case "generic":
                return self._generic(function, list(args), kwargs)
            case "setting" if not kwargs:
                return self.program.check("call", *map(self.operand, (function, *args)))
            case "method" if args and callable(function):
                return self._builtin_method(function, args[0], args[1:], kwargs)
            case "class method" if function.__self__ is dict and name == "fromkeys":
                return call_builtin(self, function, args, kwargs)
            case "class" if issubclass(function, BaseException):
                return call_builtin(self, function, args, kwargs)
        raise Split(*advice.untraceable_call(real(function)))

    def _start_object(self, function: ObjectProxy, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = function.kind
        if kind is types.FunctionType:
            return self._frame(function, args, kwargs)
        if kind is types.MethodType:
            owner = field(self, function, "__self__", "self")
            return self.start(field(self, function, "__func__"), (owner, *args), kwargs)
        if kind is functools.partial:
            callee, first, named = (field(self, function, n) for n in ("func", "args", "keywords"))
            return self.start(callee, (*first, *args), {**named, **kwargs})
        if kind is objects.CACHED_FUNCTION:  # only a real call shows whether its body runs
            raise Split(f"it looks in the cache of `{real(function).__name__}`", advice.PASS_IN)
        if issubclass(kind, InlinedWrapper):
            return self.start(self.call(getattr, function, "__wrapped__"), args, kwargs)
        try:
            method = objects.special_method(self, function, "__call__")
        except Split:
            method = NULL
        if method is NULL:
            raise Split(*advice.untraceable_call(real(function) if function.ref else kind))
        return self.start(method, args, kwargs)

    def _frame(
        self, function: ObjectProxy, args: Any, kwargs: dict[str, Any]
    ) -> Frame | GeneratorProxy:
        original = field(self, function, "__code__")
        try:
            code = bytecode.decode(original)
        except Refusal as refusal:
            raise Split(refusal.cause, refusal.advice) from None
        self.code_refs.setdefault(code, self.sources[id(original)][0])
        binder = types.FunctionType(_binder(original), {})
        try:
            variables = binder(*args, **kwargs)
        except TypeError:  # read and guard the defaults only if they are needed
            binder.__defaults__ = field(self, function, "__defaults__")
            if original.co_kwonlyargcount:
                binder.__kwdefaults__ = dict(field(self, function, "__kwdefaults__") or {})
            try:
                variables = binder(*args, **kwargs)
            except TypeError as error:
                raise Raised(error) from None
        cells = field(self, function, "__closure__") if original.co_freevars else ()
        variables += [NULL] * (len(code.names) - len(variables) - len(cells)) + list(cells)
        frame = Frame(function, code, variables, [])
        if not code.is_generator:
            return frame
        self.generators.append(GeneratorProxy(self, frame))
        return self.generators[-1]

    def note_constant_of(self, code: bytecode.Code, value: Any) -> None:
        """If the value is a code object or a frozenset in `co_consts`, add a step that gives it."""
        for index, constant in enumerate(code.original.co_consts):
            if constant is value and type(value) in (types.CodeType, frozenset):
                constants = self.program.add("field", self.code_refs[code], "co_consts")
                self.sources.setdefault(
                    id(value), (self.program.add("item", constants, index), value)
                )

    def changed(self) -> list[Any]:
        """The external containers and objects that the call has changed."""
        instances = (each for each in self.external.values() if isinstance(each, ObjectProxy))
        containers = (each for each in self.containers if each.is_changed)
        return [*containers, *(each for each in instances if each.changed_fields)]

    def _generic(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a built-in such as `sum`, `map` or `sorted`, which can work on proxies."""
        name = function.__name__
        if name == "reversed" and len(args) == 1:
            return operators.iterate(self, self.tensors, args[0], reversed)
        if name in ("max", "min", "sum") and args and "key" not in kwargs:
            # On numbers alone it is one step, which needs no guard on a comparison and keeps
            # Python's own rounding.
            if (len(args) == 1 or name == "sum") and type(args[0]) not in (set, frozenset):
                args[0] = _numbers_or_all(self.call(iter, args[0]))
            if all(map(_is_number, proxies.leaves((args, kwargs)))):
                return compute(self, self.tensors, function, args, kwargs)
        if (position := _CALLS_ITS_ARGUMENT.get(name, len(args))) < len(args):
            args[position] = self._callback(args[position])
        return call_builtin(self, function, args, self._with_callbacks(kwargs, name))

    def _callback(self, function: Any) -> Any:
        return None if function is None else functools.partial(self.call, function)

    def _with_callbacks(self, kwargs: dict[str, Any], name: str) -> dict[str, Any]:
        calls = ("key", "func") if name in ("accumulate", "max", "min", "sort", "sorted") else ()
        return {key: self._callback(item) if key in calls else item for key, item in kwargs.items()}

    def _builtin_method(self, function: Any, owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an unbound built-in method, as in `object.__setattr__(self, ...)`."""
        name = function.__name__
        if not isinstance(owner, ObjectProxy):
            if isinstance(owner, TensorProxy) and getattr(torch.Tensor, name, None) is not function:
                name = next(
                    n for n in dir(torch.Tensor) if getattr(torch.Tensor, n, None) is function
                )
            return self._method(owner, name, args, kwargs)
        home = getattr(function, "__objclass__", torch.Tensor)
        if issubclass(torch.Tensor, home) and home is not object:
            return self.tensors.call(function, (owner, *args), kwargs)
        objects.require_readable(self, owner.cls, owner.label)
        if name in ("__setattr__", "__delattr__"):
            return objects.set_attribute(self, owner, pin(args[0]), *args[1:])
        if name == "__getattribute__":
            return objects.plain_attribute(self, owner, pin(args[0]))
        if home is type and name == "__call__":
            return objects.construct(self, owner, args, kwargs)
        if home is object and name == "__init__" and not args and not kwargs:
            return None
        if home is object and name == "__hash__":
            # All instances collide, so the container calls `==`, which guards their identity.
            return id(owner.kind)
        if home is object and name == "__ne__":
            equal = self.call(objects.special_method(self, owner, "__eq__"), *args)
            return equal if equal is NotImplemented else not self.call(bool, equal)
        if home is object and name in _OPERATOR_METHODS:
            return (name == "__eq__" and objects.is_same(self, owner, args[0])) or NotImplemented
        if (inner := objects.base_value(self, owner)) is NULL:
            action = "formats" if name in ("__repr__", "__str__") else f"calls `{name}` of"
            raise Split(f"it {action} an object of the class {owner.kind.__name__}")
        others = (
            objects.base_value(self, a)
            if name in _OPERATOR_METHODS and isinstance(a, ObjectProxy)
            else a
            for a in args
        )
        return self._method(
            inner, name, [NotImplemented if a is NULL else a for a in others], kwargs
        )

    def _method(self, owner: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the built-in method `name` of a value."""
        is_public = name[0] != "_" or name in _OPERATOR_METHODS
        if name in _PROTOCOLS:
            return self.start(_PROTOCOLS[name], (owner, *args), kwargs)
        if isinstance(owner, TensorProxy):
            if name == "item" and self.hints.is_iteration and not args and not kwargs:
                self.tensors.member(name)
                return readback.read(self, self.tensors, owner)
            if name in ("item", "tolist", "numpy"):
                remedy = advice.KEEP_IN_TENSOR if name == "item" else advice.USE_TORCH
                raise Split(f"`.{name}()` reads a tensor's value into Python", remedy)
            if name == "backward":
                raise Split("it calls `.backward()`", advice.DIFFERENTIATE_OUTSIDE)
            if name in library.DENIED_MEMBERS or name == "__index__" or not is_public:
                raise Split(f"it calls a tensor's `.{name}`")
            return self.tensors.call(self.tensors.member(name), (owner, *args), kwargs, name)
        if isinstance(owner, ObjectProxy):
            require_plain_tensor(owner)
            if name == "apply":
                return self._custom_function(owner, args, kwargs)
            # Setting a buffer of an nn.Module discards its name from a set, which changes nothing.
            if owner.kind is set and self.call(operator.contains, owner, *args) == (name == "add"):
                return None
        elif isinstance(owner, GeneratorProxy):
            if name == "send" and len(args) == 1:
                return self.resume(owner, *args)
        elif isinstance(owner, (DictProxy, ListProxy)):
            if name in owner.methods:
                method = (
                    owner.method(name) if isinstance(owner, ListProxy) else getattr(owner, name)
                )
                return call_builtin(self, method, args, kwargs)
        elif (
            isinstance(owner, (tuple, list, dict, set, frozenset)) and type(owner) is not torch.Size
        ):
            if is_public:
                return call_builtin(
                    self, getattr(owner, name), args, self._with_callbacks(kwargs, name)
                )
        elif _is_value(owner) and name not in _ARRAY_EFFECTS and is_public:
            return compute(self, self.tensors, None, (owner, *_drained(name, args)), kwargs, name)
        raise Split(f"it calls `.{name}` of a {type(real(owner)).__name__}")

    def _custom_function(self, cls: ObjectProxy, args: Any, kwargs: dict[str, Any]) -> Any:
        """Trace an `autograd.Function` as its `forward`, if no gradient is needed."""
        given = [each for each in args if isinstance(each, TensorProxy)]
        if kwargs or any(self.tensors.example(each).requires_grad for each in given):
            remedy = "If autograd can differentiate its `forward`, write that as a plain function"
            raise Split(f"`{cls.label}` has a backward pass of its own", remedy)
        for each in args:
            require_plain_tensor(each)
        ignore = ObjectProxy(self, functools.partial, func=primitives.ignore, args=(), keywords={})
        members = dict.fromkeys(("save_for_backward", "save_for_forward"), ignore)
        members |= dict.fromkeys(("mark_non_differentiable", "set_materialize_grads"), ignore)
        context = self.call(types.SimpleNamespace, needs_input_grad=(False,) * len(args), **members)
        self.created_at[id(context)] = (self.instruction_count, context)
        forward, setup = (objects.lookup(self, cls, name) for name in ("forward", "setup_context"))
        takes_context = setup is NULL or real(setup) is inspect.getattr_static(
            torch.autograd.Function, "setup_context"
        )
        was_enabled, self.tensors.grad_enabled = self.tensors.grad_enabled, False
        try:
            result = self.call(
                objects.bind(self, forward, NULL, cls), *[context] * takes_context, *args
            )
            if not takes_context:
                self.call(objects.bind(self, setup, NULL, cls), context, tuple(args), result)
        except Raised:
            raise Split(
                f"`{cls.label}.forward` raises an error, or uses more of `ctx` than saving"
            ) from None
        self.tensors.grad_enabled = was_enabled
        if any(each is argument for each in proxies.leaves(result) for argument in given):
            raise Split(f"`{cls.label}` returns an argument", "Return a `.clone()` of it")
        return result


def _is_value(value: Any) -> bool:
    return isinstance(value, (Symbol, ArrayProxy)) or (
        is_plain(value) and not isinstance(value, type)
    )


def _is_number(value: Any) -> bool:
    return type(proxies.peek(value)) in (*library.NUMBERS, bool)


def _numbers_or_all(items: Any) -> Any:
    """The items as a list if all are numbers. Otherwise an iterator, which takes them lazily."""
    taken = []
    while (item := next(items, NULL)) is not NULL:
        taken.append(item)
        if not _is_number(item):
            return itertools.chain(taken, items)
    return taken


def _drained(name: str, args: Any) -> Any:
    def drained(value: Any) -> Any:
        is_iterator = isinstance(value, GeneratorProxy) or type(value) in (
            map,
            zip,
            filter,
            reversed,
        )
        return list(value) if is_iterator else value

    return list(map(drained, args)) if name in _DRAIN_ITERATORS else args


@functools.lru_cache(maxsize=4096)
def _binder(code: types.CodeType) -> types.CodeType:
    """Code with the same parameters, which returns their values, so that CPython binds them."""
    named = code.co_argcount + code.co_kwonlyargcount
    stars = [
        star
        for star, flag in [("*", inspect.CO_VARARGS), ("**", inspect.CO_VARKEYWORDS)]
        if code.co_flags & flag
    ]
    names = [f"x{index}" for index in range(named + len(stars))]
    starred = {star: star + name for star, name in zip(stars, names[named:], strict=True)}
    parameters = names[: code.co_argcount]
    parameters[code.co_posonlyargcount : code.co_posonlyargcount] = ["/"] * bool(
        code.co_posonlyargcount
    )
    parameters += [starred.get("*", "*")] * bool("*" in starred or code.co_kwonlyargcount)
    parameters += [*names[code.co_argcount : named], *[starred.get("**", "")] * ("**" in starred)]
    template = eval(f"lambda {', '.join(parameters)}: [{', '.join(names)}]").__code__
    return template.replace(co_varnames=code.co_varnames[: len(names)])


@functools.cache
def _accepts(handler: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
