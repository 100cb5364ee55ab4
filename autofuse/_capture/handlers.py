"""The built-in functions that the tracer implements itself, on proxies.

`HANDLERS` maps a function's id to its handler, which takes the tracer and then the call's
arguments.
"""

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
from autofuse._capture import advice, library, objects, operators, primitives, proxies
from autofuse._capture.calls import CallEvaluator
from autofuse._capture.containers import DictProxy
from autofuse._capture.objects import field
from autofuse._capture.operators import call_builtin
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import GeneratorProxy, MethodProxy, ObjectProxy, pin, real
from autofuse._capture.refusal import LOOP, LOOP_ITEM, Raised, Split
from autofuse._capture.tensors import require_plain_tensor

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
    _handles(_function)(lambda tracer, *args, f=_operator: f(tracer, tracer.tensors, *args))
_handles(iter)(lambda tracer, value: operators.iterate(tracer, tracer.tensors, value))
_handles(operator.not_)(lambda tracer, value: not tracer.call(bool, value))
_handles(operator.is_)(objects.is_same)
_handles(operator.is_not)(lambda tracer, a, b: not objects.is_same(tracer, a, b))
_handles(type)(objects.exact_type_of)
_handles(isinstance)(lambda tracer, value, classes: objects.is_instance(tracer, value, classes))
_handles(issubclass)(lambda tracer, cls, classes: objects.is_instance(tracer, cls, classes, True))
_handles(vars)(lambda tracer, value: tracer.call(getattr, value, "__dict__"))
_handles(object.__new__)(lambda tracer, cls, /, *_, **__: objects.new_instance(tracer, cls))
_handles(tuple.__new__)(
    lambda tracer, cls, items=(): objects.new_instance(
        tracer, cls, tuple, tracer.call(tuple, items)
    )
)
_handles(types.MethodType)(objects.method)
_handles(types.SimpleNamespace)(
    lambda tracer, /, **named: ObjectProxy(tracer, types.SimpleNamespace, __dict__=named)
)
_handles(types.CellType)(
    lambda tracer, value=NULL: ObjectProxy(tracer, types.CellType, cell_contents=value)
)
_handles(torch.Tensor)(
    lambda tracer, data: tracer.tensors.call(torch.Tensor, (data,), {}, "tensor")
)
_handles(torch.is_grad_enabled)(lambda tracer: tracer.tensors.grad_enabled)
_handles(torch._C._set_grad_enabled)(
    lambda tracer, on: setattr(tracer.tensors, "grad_enabled", tracer.call(bool, on))
)
_handles(primitives.ignore, torch._C._log_api_usage_once)(lambda tracer, *_: None)


@_handles(functools.partial)
def _partial(tracer: CallEvaluator, function: Any, /, *args: Any, **keywords: Any) -> ObjectProxy:
    return ObjectProxy(tracer, functools.partial, func=function, args=args, keywords=keywords)


@_handles(super)
def _super(tracer: CallEvaluator, cls: Any, instance: Any) -> ObjectProxy:
    if not isinstance(instance, ObjectProxy):
        raise Split("it calls `super` on a value of a built-in class")
    return ObjectProxy(tracer, super, arguments=(cls, instance))


@_handles(getattr)
def _get_attribute(tracer: CallEvaluator, owner: Any, name: Any, default: Any = NULL) -> Any:
    name = pin(name)
    try:
        if not isinstance(owner, ObjectProxy):
            return operators.get_attribute(tracer, tracer.tensors, owner, name)
        if owner.kind is torch.Tensor and callable(getattr(torch.Tensor, name, None)):
            return MethodProxy(tracer, owner, name)
        if owner.kind is set and name in ("add", "discard"):
            return MethodProxy(tracer, owner, name)
        require_plain_tensor(owner)
        if name == "apply" and issubclass(owner.kind, type(torch.autograd.Function)):
            member = real(objects.lookup(tracer, owner, name))
            if member is inspect.getattr_static(torch.autograd.Function, name):
                return MethodProxy(tracer, owner, name)
        return objects.get_attribute(tracer, owner, name)
    except Raised as raised:
        if default is NULL or not isinstance(raised.error, AttributeError):
            raise
        return default


@_handles(hasattr)
def _has_attribute(tracer: CallEvaluator, owner: Any, name: Any) -> bool:
    absent = object()
    return _get_attribute(tracer, owner, name, absent) is not absent


@_handles(setattr, delattr)
def _set_attribute(tracer: CallEvaluator, owner: Any, name: Any, value: Any = NULL) -> None:
    if not isinstance(owner, ObjectProxy):
        cause = f"it sets `.{pin(name)}` of a {objects.type_of(tracer, owner).__name__}"
        raise Split(cause, "Use `.copy_()` instead" if pin(name) == "data" else advice.MOVE_OUT)
    method = objects.special_method(
        tracer, owner, "__delattr__" if value is NULL else "__setattr__"
    )
    tracer.call(method, pin(name), *[value] * (value is not NULL))


@_handles(callable)
def _callable(tracer: CallEvaluator, value: Any) -> bool:
    if isinstance(value, ObjectProxy):
        return objects.lookup(tracer, value.cls, "__call__") is not NULL
    return isinstance(value, MethodProxy) or (
        not isinstance(value, proxies.Proxy) and callable(value)
    )


@_handles(next)
def _next(tracer: CallEvaluator, iterator: Any, *default: Any) -> Any:
    try:
        if iterator is tracer.iterator and iterator is not None:
            tracer.iterator = None
            return tracer.read(LOOP_ITEM, "upcoming", iterator.ref, changes=True)
        if isinstance(iterator, GeneratorProxy):
            return tracer.resume(iterator)
        if not isinstance(iterator, proxies.Proxy):
            return call_builtin(tracer, next, (iterator,), {})
        if not isinstance(iterator, ObjectProxy) or library.is_builtin_class(iterator.kind):
            raise Split(LOOP)
        return tracer.call(objects.special_method(tracer, iterator, "__next__"))
    except Raised as raised:
        if not default or not isinstance(raised.error, StopIteration):
            raise
        return default[0]


@_handles(proxies.hash_in_container)
def _hash_in_container(tracer: CallEvaluator, value: Any) -> Any:
    tracer.hashing += 1
    try:
        return operators.hash_of(tracer, tracer.tensors, value)
    finally:
        tracer.hashing -= 1


@_handles(hash)
def _hash(tracer: CallEvaluator, value: Any) -> Any:
    if not tracer.hashing:
        raise Split("it calls `hash`, which may differ between runs", advice.PASS_IN)
    return operators.hash_of(tracer, tracer.tensors, value)


@_handles(torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic)
def _has_torch_function(tracer: CallEvaluator, *given: Any) -> bool:
    if any(isinstance(each, ObjectProxy) for each in given):
        raise Split("it asks whether an object overrides torch's functions")
    return bool(given) and _torch.function_mode_count() > 0


_handles(torch._C._has_torch_function)(lambda tracer, given: _has_torch_function(tracer, *given))


@_handles(primitives.load_global)
def _load_global(tracer: CallEvaluator, function: ObjectProxy, name: str) -> Any:
    while function.ref is None:
        function = function.fields["parent"]
    for namespace in ("__globals__", "__builtins__"):
        if (value := field(tracer, function, namespace).get(name, NULL)) is not NULL:
            return value
    raise Split(f"`{name}` is not defined", "Define or import it", is_error=True)


@_handles(primitives.load_cell)
def _load_cell(tracer: CallEvaluator, cell: ObjectProxy, name: str) -> Any:
    cell.label = name
    if (value := field(tracer, cell, "cell_contents", name)) is NULL:
        raise Split(f"`{name}` has no value yet", "Assign it before this line")
    return value


@_handles(primitives.make_function)
def _make_function(tracer: CallEvaluator, code: types.CodeType, namespace: Any) -> ObjectProxy:
    frame = tracer.running_frames()[-1]
    tracer.note_constant_of(frame.code, code)
    parts: dict[str, Any] = dict.fromkeys(("__defaults__", "__kwdefaults__", "__closure__"))
    parts |= {"__code__": code, "__globals__": namespace, "parent": frame.function}
    return ObjectProxy(tracer, types.FunctionType, **parts)


@_handles(primitives.with_part)
def _with_part(tracer: CallEvaluator, function: ObjectProxy, name: str, value: Any) -> ObjectProxy:
    function.fields.setdefault("parts", {})[name] = value
    if name in function.fields:
        function.fields[name] = value
    return function


@_handles(primitives.context_method)
def _context_method(tracer: CallEvaluator, manager: Any, name: str) -> Any:
    method = (
        objects.special_method(tracer, manager, name) if isinstance(manager, ObjectProxy) else NULL
    )
    if method is NULL:
        raise Split("it uses a `with` block on an object that cannot be traced")
    return method


@_handles(primitives.exception_matches)
def _exception_matches(tracer: CallEvaluator, error: BaseException, classes: Any) -> bool:
    return objects.is_instance(tracer, type(error), classes, of_class=True)


@_handles(primitives.raise_exception)
def _raise(tracer: CallEvaluator, error: Any = NULL, cause: Any = None) -> None:
    if error is NULL:
        handled = (frame.handling for frame in reversed(tracer.running_frames()))
        error = next((each for each in handled if each is not None), None)
    elif isinstance(error, type):
        error = tracer.call(error)
    if not isinstance(error, BaseException):
        raise Split("it raises an exception of a custom class", advice.AVOID_ERROR)
    raise Raised(error)


@_handles(checkpoint)
def _checkpoint(tracer: CallEvaluator, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inline the function in a loop's body, since a compiled loop makes its own checkpoints."""
    options = {name: kwargs.pop(name) for name in list(kwargs) if name in _CHECKPOINT_OPTIONS}
    is_plain = options.keys() <= {"use_reentrant", "preserve_rng_state"}
    if not (tracer.hints.is_iteration and is_plain and options.get("use_reentrant") is False):
        raise Split(
            "it calls `checkpoint`", "Nothing need change: its function is fused separately"
        )
    return tracer.call(function, *args, **kwargs)


@_handles(primitives.import_module)
def _import_module(
    tracer: CallEvaluator, name: str, namespace: DictProxy, members: Any, level: int
) -> Any:
    if level:
        name = importlib.util.resolve_name("." * level + name, pin(namespace.get("__package__")))
    loaded = tracer.read("sys.modules", "modules")
    module = loaded.get(name)
    if not isinstance(module, ObjectProxy) or not all(
        _has_attribute(tracer, module, m) for m in members or ()
    ):
        raise Split(f"it imports `{name}`", "Import that at the top of the file")
    return module if members else loaded[name.partition(".")[0]]


_handles(primitives.cell_contents)(lambda tracer, cell: field(tracer, cell, "cell_contents"))
_handles(primitives.import_from)(_get_attribute)
