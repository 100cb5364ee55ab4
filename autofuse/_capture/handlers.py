"""The built-ins that the tracer carries out itself. Each takes the trace, as `t`, first."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from autofuse import _torch
from autofuse._capture import advice, library, objects, operators, primitives, values
from autofuse._capture.calls import Calls
from autofuse._capture.containers import Dict
from autofuse._capture.objects import field
from autofuse._capture.operators import natively
from autofuse._capture.primitives import NULL
from autofuse._capture.refusal import LOOP, Raised, Split
from autofuse._capture.tensors import require_plain_tensor
from autofuse._capture.values import (
    Generator,
    Method,
    Object,
    pin,
    real,
)

HANDLERS: dict[int, Callable[..., Any]] = {}
_CHECKPOINT_OPTIONS = {*inspect.signature(checkpoint).parameters, "preserve_rng_state"} - {
    *("function", "args", "kwargs")
}


def _handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


for _function, _operator in [
    (bool, operators.truth),
    (operator.truth, operators.truth),
    (len, operators.length),
    (operator.getitem, operators.get_item),
    (operator.setitem, operators.set_item),
    (operator.delitem, operators.delete_item),
    (operator.contains, operators.contains),
]:
    _handles(_function)(lambda t, *args, f=_operator: f(t, t.tensors, *args))
_handles(iter)(lambda t, value: operators.iterate(t, t.tensors, value))
_handles(operator.not_)(lambda t, value: not t.call(bool, value))
_handles(operator.is_)(objects.is_same)
_handles(operator.is_not)(lambda t, a, b: not objects.is_same(t, a, b))
_handles(type)(objects.exact_type_of)
_handles(isinstance)(lambda t, value, classes: objects.is_instance(t, value, classes))
_handles(issubclass)(lambda t, cls, classes: objects.is_instance(t, cls, classes, True))
_handles(vars)(lambda t, value: t.call(getattr, value, "__dict__"))
_handles(object.__new__)(lambda t, cls, /, *_, **__: objects.new_instance(t, cls))
_handles(tuple.__new__)(
    lambda t, cls, items=(): objects.new_instance(t, cls, tuple, t.call(tuple, items))
)
_handles(types.MethodType)(objects.method)
_handles(types.SimpleNamespace)(
    lambda t, /, **named: Object(t, types.SimpleNamespace, __dict__=named)
)
_handles(types.CellType)(lambda t, value=NULL: Object(t, types.CellType, cell_contents=value))
_handles(torch.Tensor)(lambda t, data: t.tensors.call(torch.Tensor, (data,), {}, "tensor"))
_handles(torch.is_grad_enabled)(lambda t: t.tensors.grad_enabled)
_handles(torch._C._set_grad_enabled)(
    lambda t, on: setattr(t.tensors, "grad_enabled", t.call(bool, on))
)
_handles(primitives.ignore, torch._C._log_api_usage_once)(lambda t, *_: None)


@_handles(functools.partial)
def _partial(t: Calls, function: Any, /, *args: Any, **keywords: Any) -> Object:
    return Object(t, functools.partial, func=function, args=args, keywords=keywords)


@_handles(super)
def _super(t: Calls, cls: Any, instance: Any) -> Object:
    if not isinstance(instance, Object):
        raise Split("it calls `super` on a value of a built-in class")
    return Object(t, super, arguments=(cls, instance))


@_handles(getattr)
def _get_attribute(t: Calls, owner: Any, name: Any, default: Any = NULL) -> Any:
    name = pin(name)
    try:
        if not isinstance(owner, Object):
            return operators.get_attribute(t, t.tensors, owner, name)
        if owner.kind is torch.Tensor and callable(getattr(torch.Tensor, name, None)):
            return Method(t, owner, name)
        if owner.kind is set and name in ("add", "discard"):
            return Method(t, owner, name)
        require_plain_tensor(owner)
        if name == "apply" and issubclass(owner.kind, type(torch.autograd.Function)):
            member = real(objects.lookup(t, owner, name))
            if member is inspect.getattr_static(torch.autograd.Function, name):
                return Method(t, owner, name)
        return objects.get_attribute(t, owner, name)
    except Raised as raised:
        if default is NULL or not isinstance(raised.error, AttributeError):
            raise
        return default


@_handles(hasattr)
def _has_attribute(t: Calls, owner: Any, name: Any) -> bool:
    absent = object()
    return _get_attribute(t, owner, name, absent) is not absent


@_handles(setattr, delattr)
def _set_attribute(t: Calls, owner: Any, name: Any, value: Any = NULL) -> None:
    if not isinstance(owner, Object):
        cause = f"it sets `.{pin(name)}` of a {objects.type_of(t, owner).__name__}"
        raise Split(cause, "Use `.copy_()` instead" if pin(name) == "data" else advice.MOVE_OUT)
    method = objects.special_method(t, owner, "__delattr__" if value is NULL else "__setattr__")
    t.call(method, pin(name), *[value] * (value is not NULL))


@_handles(callable)
def _callable(t: Calls, value: Any) -> bool:
    if isinstance(value, Object):
        return objects.lookup(t, value.cls, "__call__") is not NULL
    return isinstance(value, Method) or (not isinstance(value, values.StandIn) and callable(value))


@_handles(next)
def _next(t: Calls, iterator: Any, *default: Any) -> Any:
    try:
        if iterator is t.iterator and iterator is not None:
            t.iterator = None
            return t.read("the loop's item", "upcoming", iterator.ref, changes=True)
        if isinstance(iterator, Generator):
            return t.resume(iterator)
        if not isinstance(iterator, values.StandIn):
            return natively(t, next, (iterator,), {})
        if not isinstance(iterator, Object) or library.is_builtin_class(iterator.kind):
            raise Split(LOOP)
        return t.call(objects.special_method(t, iterator, "__next__"))
    except Raised as raised:
        if not default or not isinstance(raised.error, StopIteration):
            raise
        return default[0]


@_handles(values.hash_in_container)
def _hash_in_container(t: Calls, value: Any) -> Any:
    t.hashing += 1
    try:
        return operators.hash_of(t, t.tensors, value)
    finally:
        t.hashing -= 1


@_handles(hash)
def _hash(t: Calls, value: Any) -> Any:
    if not t.hashing:
        raise Split("it calls `hash`, which may differ between runs", advice.PASS_IN)
    return operators.hash_of(t, t.tensors, value)


@_handles(torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic)
def _has_torch_function(t: Calls, *given: Any) -> bool:
    if any(isinstance(each, Object) for each in given):
        raise Split("it asks whether an object overrides torch's functions")
    return bool(given) and _torch.function_mode_count() > 0


_handles(torch._C._has_torch_function)(lambda t, given: _has_torch_function(t, *given))


@_handles(primitives.load_global)
def _load_global(t: Calls, function: Object, name: str) -> Any:
    while function.ref is None:
        function = function.fields["parent"]
    for namespace in ("__globals__", "__builtins__"):
        if (value := field(t, function, namespace).get(name, NULL)) is not NULL:
            return value
    raise Split(f"`{name}` is not defined", "Define or import it", is_error=True)


@_handles(primitives.load_cell)
def _load_cell(t: Calls, cell: Object, name: str) -> Any:
    cell.label = name
    if (value := field(t, cell, "cell_contents", name)) is NULL:
        raise Split(f"`{name}` has no value yet", "Assign it before this line")
    return value


@_handles(primitives.make_function)
def _make_function(t: Calls, code: types.CodeType, namespace: Any) -> Object:
    frame = t.running_frames()[-1]
    t.note_constant_of(frame.code, code)
    parts: dict[str, Any] = dict.fromkeys(("__defaults__", "__kwdefaults__", "__closure__"))
    parts |= {"__code__": code, "__globals__": namespace, "parent": frame.function}
    return Object(t, types.FunctionType, **parts)


@_handles(primitives.with_part)
def _with_part(t: Calls, function: Object, name: str, value: Any) -> Object:
    function.fields.setdefault("parts", {})[name] = value
    if name in function.fields:
        function.fields[name] = value
    return function


@_handles(primitives.context_method)
def _context_method(t: Calls, manager: Any, name: str) -> Any:
    method = objects.special_method(t, manager, name) if isinstance(manager, Object) else NULL
    if method is NULL:
        raise Split("it uses a `with` block on an object that cannot be traced")
    return method


@_handles(primitives.exception_matches)
def _exception_matches(t: Calls, error: BaseException, classes: Any) -> bool:
    return objects.is_instance(t, type(error), classes, of_class=True)


@_handles(primitives.raise_exception)
def _raise(t: Calls, error: Any = NULL, cause: Any = None) -> None:
    if error is NULL:
        handled = (frame.handling for frame in reversed(t.running_frames()))
        error = next((each for each in handled if each is not None), None)
    elif isinstance(error, type):
        error = t.call(error)
    if not isinstance(error, BaseException):
        raise Split("it raises an exception of a custom class", advice.AVOID_ERROR)
    raise Raised(error)


@_handles(checkpoint)
def _checkpoint(t: Calls, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A compiled loop has checkpoints of its own. Elsewhere torch's makes the call."""
    options = {name: kwargs.pop(name) for name in list(kwargs) if name in _CHECKPOINT_OPTIONS}
    is_plain = options.keys() <= {"use_reentrant", "preserve_rng_state"}
    if not (t.hints.is_iteration and is_plain and options.get("use_reentrant") is False):
        raise Split(
            "it calls `checkpoint`", "Nothing need change: its function is fused separately"
        )
    return t.call(function, *args, **kwargs)


@_handles(primitives.import_module)
def _import_module(t: Calls, name: str, namespace: Dict, members: Any, level: int) -> Any:
    if level:
        name = importlib.util.resolve_name("." * level + name, pin(namespace.get("__package__")))
    loaded = t.read("sys.modules", "modules")
    module = loaded.get(name)
    if not isinstance(module, Object) or not all(
        _has_attribute(t, module, m) for m in members or ()
    ):
        raise Split(f"it imports `{name}`", "Import that at the top of the file")
    return module if members else loaded[name.partition(".")[0]]


_handles(primitives.cell_contents)(lambda t, cell: field(t, cell, "cell_contents"))
_handles(primitives.import_from)(_get_attribute)
