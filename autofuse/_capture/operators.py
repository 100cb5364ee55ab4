"""Python's operators on proxies, with `len`, `iter`, `hash` and attributes of built-in values."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture import advice, library, masking, moving_views, objects, readback
from autofuse._capture.arithmetic import can_compute, compute, is_plain
from autofuse._capture.constants import is_constant
from autofuse._capture.containers import ContainerProxy, DictProxy, ListProxy
from autofuse._capture.primitives import ARITHMETIC, NULL
from autofuse._capture.proxies import (
    ArrayProxy,
    MethodProxy,
    ObjectProxy,
    Proxy,
    Symbol,
    TensorProxy,
    leaves,
    pin,
    real,
)
from autofuse._capture.refusal import LOOP, Raised, Split
from autofuse._capture.state import TracerState
from autofuse._capture.tensors import TensorTracer, require_plain_tensor
from autofuse._errors import summarise

#: A symbol that indexes a sequence of at most this length gets a trace for each of its values.
_FEW_ITEMS = 32
#: A `for` loop over a tensor with more rows than this is not unrolled.
_MOST_ROWS = 128
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_REFLECTED |= {name: f"r{name}" for name in ARITHMETIC}
#: Functions whose result does not depend on a set's order, which differs between processes.
_IGNORE_ORDER = library.words(
    """__and__ __contains__ __eq__ __ior__ __ne__ __or__ __sub__ add all and_ any contains copy
    difference discard eq frozenset intersection ior isdisjoint issubset issuperset len max min ne
    or_ remove set sorted sub truth union update"""
)


def call_builtin(state: TracerState, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a real built-in, which uses any proxies among its arguments through special methods."""
    if getattr(function, "__name__", "") not in _IGNORE_ORDER or "key" in kwargs:
        for each in (getattr(function, "__self__", ()), *args):
            is_set = type(each) in (set, frozenset) and len(each) > 1
            if is_set and not all(type(item) is int for item in each):
                raise Split("it iterates over a set, whose order varies", "Use `sorted` or a tuple")
    state.has_changed_state = True
    try:
        return function(*args, **kwargs)
    except (LookupError, StopIteration) as error:
        raise Raised(error) from None
    except Exception as error:
        raise Split(f"it raised {summarise(error)}", advice.AVOID_ERROR) from None


def _special(state: TracerState, owner: ObjectProxy, name: str, *args: Any) -> Any:
    """The result of a special method, or NULL if the class has none."""
    require_plain_tensor(owner)
    method = objects.special_method(state, owner, f"__{name}__")
    return method if method is NULL else state.call(method, *args)


def binary(state: TracerState, tensors: TensorTracer, function: Any, left: Any, right: Any) -> Any:
    """`left + right` and the like. `function` is from `operator`, such as `add` or `iadd`."""
    stem = function.__name__.rstrip("_")
    name = stem if stem in _REFLECTED else stem[1:]  # for `+=`, "iadd" and "add"
    if isinstance(left, masking.Selection) or isinstance(right, masking.Selection):
        return masking.combine(state, tensors, function, left, right)
    if isinstance(left, ObjectProxy) or isinstance(right, ObjectProxy):
        return _binary_of_objects(state, tensors, stem, name, left, right)
    if isinstance(left, TensorProxy) or isinstance(right, TensorProxy):
        result = _of_tensor(tensors, stem, name, left, right)
        if result is NotImplemented:
            raise Split(f"`{name}` does not apply to a tensor and this value")
        return result
    if isinstance(left, ListProxy) and stem == "iadd":
        call_builtin(state, left.method("extend"), (right,), {})
        return left
    is_sequence = any(
        isinstance(each, (ContainerProxy, list, dict, set, frozenset, tuple))
        for each in (left, right)
    )
    is_numeric = any(isinstance(real(each), (np.ndarray, np.generic)) for each in (left, right))
    if not is_sequence or is_numeric or type(real(left)) is str:
        if can_compute((left, right)) or name not in ("eq", "ne") or is_sequence:
            return compute(state, tensors, function, (left, right), {})
        return (left is right) == (name == "eq")  # two library functions compare by identity
    if isinstance(left, ContainerProxy) and stem != name:
        raise Split(f"it changes `{left.label}` with an operator", "Call its methods instead")
    left, right = _as_builtin(left, name), _as_builtin(right, name)
    if isinstance(left, Proxy) or isinstance(right, Proxy):
        raise Split(f"it applies `{name}` to a container and an object")
    return call_builtin(state, function, (left, right), {})


def _as_builtin(operand: Any, name: str) -> Any:
    """An operand of a container's operator, such as `+` on lists, as a real value."""
    if isinstance(operand, ListProxy):
        return operand.items
    if isinstance(operand, DictProxy) and name == "or":
        return operand.copy()
    return pin(operand) if type(operand) is Symbol else operand


def _of_tensor(tensors: TensorTracer, stem: str, name: str, left: Any, right: Any) -> Any:
    if not isinstance(left, TensorProxy):
        stem, left, right = _REFLECTED[name], right, left
    if right is None or type(right) is str:  # as in `u == None`
        return NotImplemented if name not in ("eq", "ne") else name == "ne"
    method = tensors.member(f"__{stem}__") or tensors.member(f"__{name}__")
    return tensors.call(method, (left, right), {})


def _binary_of_objects(
    state: TracerState, tensors: TensorTracer, stem: str, name: str, left: Any, right: Any
) -> Any:
    """Try `__iadd__`, `__add__` and `__radd__` in Python's order, where an operand is an object."""

    def try_method(owner: Any, method: str, other: Any) -> Any:
        if isinstance(owner, ObjectProxy):
            result = _special(state, owner, method, other)
            return NotImplemented if result is NULL else result
        require_plain_tensor(other)
        objects.require_readable(state, other.cls, other.label)
        inner = objects.base_value(state, other)
        if isinstance(owner, TensorProxy):
            if inner is NULL and objects.lookup(state, other.cls, "__torch_function__") is NULL:
                return NotImplemented
            return _of_tensor(tensors, method, name, owner, other)
        if isinstance(real(owner), (np.ndarray, np.generic)) and not is_constant(real(owner)):
            raise Split("it combines a NumPy array and an object", advice.CONVERT_ARRAY)
        if isinstance(real(owner), np.generic) and any(
            objects.lookup(state, other.cls, each) is not NULL for each in ("__array__", "__len__")
        ):
            raise Split("it combines a NumPy number and an array-like object", "Use a `float`")
        if type(real(owner)) is str and name == "mod":
            raise Split("it turns an object into text")
        if inner is NULL:
            return NotImplemented
        function = getattr(operator, f"__{stem}__")
        return state.call(function, *((owner, inner) if owner is left else (inner, owner)))

    methods = [(left, name, right), (right, _REFLECTED[name], left)]
    if isinstance(left, ObjectProxy) and isinstance(right, ObjectProxy):
        if left.cls is right.cls:
            methods = methods[: 1 if name in ARITHMETIC else 2]
        elif objects.is_subclass(state, right.cls, left.cls):
            members = [
                objects.lookup(state, e.cls, f"__{_REFLECTED[name]}__") for e in (left, right)
            ]
            methods = methods[
                :: -1 if name not in ARITHMETIC or members[0] is not members[1] else 1
            ]
    elif isinstance(right, ObjectProxy) and not isinstance(left, TensorProxy) and name != "mod":
        reflected = objects.lookup(state, right.cls, f"__{_REFLECTED[name]}__")
        if isinstance(reflected, ObjectProxy) and isinstance(left, (tuple, list, ListProxy)):
            methods.reverse()  # a sequence concatenates only if `__radd__` declines
        elif isinstance(reflected, ObjectProxy) and objects.base_value(state, right) is not NULL:
            raise Split(f"a {right.kind.__name__} has its own `{name}`")
    for owner, method, other in [(left, stem, right)] * (stem != name) + methods:
        is_in_place_on_plain = method == stem != name and not isinstance(owner, ObjectProxy)
        if is_in_place_on_plain and isinstance(owner, (list, set, dict, ContainerProxy)):
            raise Split(f"it applies `{stem}` to a container and an object")
        if (result := try_method(owner, method, other)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return objects.is_same(state, left, right) == (name == "eq")
    raise Split(f"`{name}` does not apply to these objects")


def unary(state: TracerState, tensors: TensorTracer, function: Any, value: Any) -> Any:
    """`-x`, `abs(x)`, `float(x)` and the like, of a tensor or an object."""
    name = function.__name__
    if isinstance(value, TensorProxy):
        if function in (float, int):
            return readback.read(state, tensors, value, function)
        if name not in ("neg", "pos", "abs", "invert"):
            raise Split(*advice.READS_A_VALUE)
        return tensors.call(tensors.member(f"__{name}__"), (value,), {}, name)
    if (result := _special(state, value, name)) is NULL:
        raise Split(f"it applies `{name}` to a {value.kind.__name__}")
    return result


def truth(state: TracerState, tensors: TensorTracer, value: Any = False) -> bool:
    if isinstance(value, TensorProxy):
        return readback.read(state, tensors, value, bool)
    if isinstance(value, ObjectProxy) and value.kind not in (set, frozenset):
        for name in ("bool", "len"):
            if (result := _special(state, value, name)) is not NULL:
                return truth(state, tensors, result)
        return True
    if isinstance(value, (ContainerProxy, ObjectProxy)):
        return truth(state, tensors, length(state, tensors, value))
    if isinstance(value, (Symbol, ArrayProxy)):
        return compute(state, tensors, operator.truth, (value,), {})
    return isinstance(value, Proxy) or call_builtin(state, operator.truth, (value,), {})


def length(state: TracerState, tensors: TensorTracer, value: Any) -> Any:
    if isinstance(value, TensorProxy):
        method = tensors.member("__len__")
        if _has_open_length(state, value):
            return state.read(f"len({value.label})", "length", value.ref, changes=True)
        return tensors.call(method, (value,), {})
    if isinstance(value, (DictProxy, ListProxy)):
        return value.length()
    if isinstance(value, ArrayProxy) or (
        isinstance(value, ObjectProxy) and value.kind in (set, frozenset)
    ):
        return state.read(f"len({value.label})", "length", value.ref)
    if type(value) is Symbol:
        return compute(state, tensors, len, (value,), {})
    if not isinstance(value, Proxy):
        return call_builtin(state, len, (value,), {})
    if not isinstance(value, ObjectProxy) or (result := _special(state, value, "len")) is NULL:
        raise Raised(TypeError("it has no len()"))
    return result


def _has_open_length(state: TracerState, tensor: TensorProxy) -> bool:
    """Whether the tensor may have a row for each step of a loop, so that its length is a symbol."""
    is_hinted = state.hints.all_change or f"len({tensor.label})" in state.hints.changing
    return bool(is_hinted and tensor.ref and tensor.example is None and real(tensor).ndim)


def get_item(state: TracerState, tensors: TensorTracer, owner: Any, key: Any) -> Any:
    if isinstance(owner, TensorProxy):
        method = tensors.member("__getitem__")
        if (selection := masking.select(state, tensors, owner, key)) is not None:
            return selection
        if (view := moving_views.take(state, tensors, owner, key)) is not None:
            return view
        return tensors.index(method, owner, key)
    if isinstance(owner, ObjectProxy):
        return _required(state, owner, "getitem", key)
    if isinstance(owner, ArrayProxy):
        indices = key if type(key) is tuple else (key,)
        if len(indices) == real(owner).ndim and all(
            isinstance(real(i), (int, np.integer)) for i in indices
        ):
            tensors.note_read(owner)
            changes = any(type(index) is Symbol for index in indices)
            label = f"{owner.label}[{'...' if changes else key}]"
            return state.read(label, "item", owner.ref, state.operand(key), changes=changes)
    is_table = type(owner) in (tuple, list) and type(key) is Symbol and can_compute(owner)
    if type(owner) in (Symbol, ArrayProxy, np.ndarray) or (
        is_table and all(map(is_constant, owner))
    ):
        return compute(state, tensors, operator.getitem, (owner, key), {})
    if type(owner) in (tuple, list) and type(key) is Symbol and len(owner) <= _FEW_ITEMS:
        key = state.program[state.program.add("constant", key.ref)]
    return _on_container(state, operator.getitem, owner, key)


def set_item(state: TracerState, tensors: TensorTracer, owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, TensorProxy):
        method = tensors.member("__setitem__")
        if isinstance(value, masking.Selection):
            masking.store(tensors, owner, key, value)
        elif (view := moving_views.take(state, tensors, owner, key)) is not None:
            view.store(value)
        else:
            tensors.index(method, owner, key, value)
    elif isinstance(owner, ObjectProxy):
        _required(state, owner, "setitem", key, value)
    elif isinstance(owner, ArrayProxy):
        raise Split(f"it writes to the NumPy array `{owner.label}`", "Write to a tensor instead")
    elif type(owner) is np.ndarray:
        compute(state, tensors, operator.setitem, (owner, key, value), {})
    else:
        _on_container(state, operator.setitem, owner, key, value)


def delete_item(state: TracerState, _: TensorTracer, owner: Any, key: Any) -> None:
    if isinstance(owner, ObjectProxy):
        _required(state, owner, "delitem", key)
    else:
        _on_container(state, operator.delitem, owner, key)


def contains(state: TracerState, tensors: TensorTracer, owner: Any, item: Any) -> bool:
    if isinstance(owner, ObjectProxy) and owner.kind in (set, frozenset) and can_compute(item):
        return state.program.check("contains", owner.ref, state.operand(item))
    if isinstance(owner, ObjectProxy):
        if (result := _special(state, owner, "contains", item)) is NULL:
            return contains(state, tensors, iterate(state, tensors, owner), item)
        return truth(state, tensors, result)
    if type(owner) in (Symbol, ArrayProxy, np.ndarray, str, range):
        return compute(state, tensors, operator.contains, (owner, item), {})
    if isinstance(owner, Proxy) and not isinstance(owner, TensorProxy):
        return any(each is item or state.call(operator.eq, each, item) for each in owner)  # type: ignore[attr-defined]
    return _on_container(state, operator.contains, owner, item)


def iterate(state: TracerState, tensors: TensorTracer, value: Any, function: Any = iter) -> Any:
    """`iter`, or `reversed`."""
    if isinstance(value, TensorProxy):
        if function is reversed:
            return tensors.call(tensors.member("__reversed__"), (value,), {})
        tensors.member("__iter__")
        if value.ref and real(value).ndim and len(real(value)) > _MOST_ROWS:
            state.program.check("gt", state.program.add("length", value.ref), _MOST_ROWS)
            raise Split(LOOP)
        return iter(tensors.call(tensors.member("unbind"), (value,), {}))
    if isinstance(value, ObjectProxy):
        if (
            function is iter
            and library.is_builtin_class(value.kind)
            and hasattr(value.kind, "__next__")
        ):
            return value
        if function is reversed and (inner := objects.base_value(state, value)) is not NULL:
            return _on_container(state, reversed, inner)
        return _required(state, value, function.__name__)
    if type(value) in (Symbol, ArrayProxy):
        value = tensors.contents(value) if type(value) is ArrayProxy else pin(value)
    if isinstance(value, Proxy) and hasattr(value, "frame") and function is iter:
        return value
    return _on_container(state, function, value)


def hash_of(state: TracerState, tensors: TensorTracer, value: Any) -> Any:
    if isinstance(value, TensorProxy):
        tensors.example(value)  # makes it an input, which the guards keep distinct from the others
        return id(value)
    if isinstance(value, ObjectProxy):
        return _required(state, value, "hash")
    return _on_container(state, hash, pin(value) if type(value) is Symbol else value)


def _required(state: TracerState, owner: ObjectProxy, name: str, *args: Any) -> Any:
    if (result := _special(state, owner, name, *args)) is NULL:
        raise Split(f"a {owner.kind.__name__} has no `__{name}__`")
    return result


def _on_container(state: TracerState, function: Callable[..., Any], owner: Any, *args: Any) -> Any:
    if isinstance(owner, Proxy) or (isinstance(owner, type) and function is operator.getitem):
        raise Split(f"it applies `{function.__name__}` to a {type(real(owner)).__name__}")
    return call_builtin(state, function, (owner, *args), {})


def get_attribute(state: TracerState, tensors: TensorTracer, owner: Any, name: str) -> Any:
    """`getattr` on anything but an ObjectProxy, for which objects.py has the rules."""
    if name == "__class__":
        return objects.type_of(state, owner)
    if isinstance(owner, TensorProxy):
        return _attribute_of_tensor(state, tensors, owner, name)
    if isinstance(owner, ArrayProxy) and name in (
        "base",
        "dtype",
        "ndim",
        "shape",
        "size",
        "strides",
    ):
        return state.read(f"{owner.label}.{name}", "attribute", owner.ref, name)
    if isinstance(owner, BaseException) or type(owner) is types.CodeType:
        raise Split(f"it reads `.{name}` of a {type(owner).__name__}")
    subject = owner if library.kind_of(owner) else objects.type_of(state, owner)
    if not hasattr(subject, name) and not (is_plain(owner) and hasattr(owner, name)):
        raise Raised(AttributeError(name))
    if subject is not owner and callable(getattr(subject, name, None)):
        return MethodProxy(state, owner, name)
    if isinstance(owner, (Symbol, ArrayProxy)):
        return compute(state, tensors, getattr, (owner, name), {})
    if isinstance(owner, (Proxy, ContainerProxy)):
        raise Split(f"it reads `.{name}` of a {subject.__name__}")
    value = getattr(owner, name)
    is_part = type(owner) is slice or isinstance(owner, tuple)
    if (
        is_part
        or library.kind_of(value)
        or (all(map(is_plain, leaves(value))) and type(value) not in (list, dict))
    ):
        return value
    raise Split(f"it reads `.{name}` of a {type(owner).__name__}")


def _attribute_of_tensor(
    state: TracerState, tensors: TensorTracer, tensor: TensorProxy, name: str
) -> Any:
    member = getattr(torch.Tensor, name, NULL)
    may_be_dtensor = state.fake_mode or (tensor.ref and _torch.is_dtensor(real(tensor)))
    if member is NULL and may_be_dtensor and hasattr(_torch.dtensor_class(), name):
        raise Split(f"it uses `DTensor.{name}`")
    if member is NULL:  # an attribute that the user has set, as in `u.dx = 0.1`
        if tensor.ref and state.program.check("call", state.operand(hasattr), tensor.ref, name):
            return state.read(f"{tensor.label}.{name}", "attribute", tensor.ref, name)
        raise Raised(AttributeError(name))
    if library.kind_of(member) is None and type(member) is not property:
        added = state.read(f"Tensor.{name}", "attribute", state.operand(torch.Tensor), name)
        if not isinstance(added, ObjectProxy) or added.kind is not types.FunctionType:
            raise Split(f"it uses `.{name}`, which was added to Tensor", "Use a plain function")
        return objects.method(state, added, tensor)
    if callable(member):
        return MethodProxy(state, tensor, name)
    if name == "shape" and _has_open_length(state, tensor):
        return state.read(f"len({tensor.label})", "attribute", tensor.ref, name, changes=True)
    if name == "data":
        return tensors.data(tensor)
    if name in library.DENIED_MEMBERS or name[0] == "_" or type(member) is property:
        raise Split(f"it reads a tensor's `.{name}`")
    tensors.member(name)
    return tensors.call(operator.attrgetter(name), (tensor,), {}, name)
