"""Python's rules for attributes and classes, applied to proxies.

Each lookup guards every class and dict that it searched. So a trace no longer applies once a method
is replaced, or a default is overridden in a subclass.
"""

from __future__ import annotations

import abc
import functools
import operator
import types
import typing
from collections.abc import MappingView
from typing import Any

import numpy as np
import torch

from autofuse._capture import advice, library
from autofuse._capture.containers import ContainerProxy, DictProxy
from autofuse._capture.primitives import NULL
from autofuse._capture.proxies import (
    ArrayProxy,
    GeneratorProxy,
    MethodProxy,
    ObjectProxy,
    Proxy,
    Symbol,
    TensorProxy,
    real,
)
from autofuse._capture.refusal import Raised, Split
from autofuse._capture.state import TracerState

CACHED_FUNCTION: Any = type(functools.lru_cache(abs))
_VALUE_BASES = (tuple, str, int, float)
#: The built-in classes whose instances keep all their state where the tracer can read it.
_BASES = (
    *(object, type, dict, super, property, staticmethod, classmethod, functools.partial),
    *(types.SimpleNamespace, types.ModuleType, types.FunctionType, types.MethodType),
    *(types.CellType, typing.Generic, CACHED_FUNCTION, *_VALUE_BASES),
)
_READ_ONLY = library.words(
    "__builtins__ __closure__ __func__ __globals__ __self__ args fget fset func keywords"
)
_DICT_PROTOCOL = ("__contains__", "__getitem__", "__iter__", "__len__", "__setitem__", "pop")
#: How to label an entry of each of these dicts, from the owner's label and the key.
_LABELS = {"__globals__": "{1}", "__builtins__": "{1}", "__dict__": "{}.{}"}


def exact_type_of(state: TracerState, value: Any) -> Any:
    """`type(value)`, for code that can tell a DTensor from a plain tensor."""
    if isinstance(value, TensorProxy) and not value.ref and state.fake_mode:
        raise Split("it asks whether a computed tensor is a DTensor", "Ask that of an argument")
    return type_of(state, value)


def type_of(state: TracerState, value: Any) -> Any:
    if isinstance(value, ObjectProxy):
        return value.cls
    if isinstance(value, ContainerProxy):
        return value.kind
    if isinstance(value, (Symbol, ArrayProxy, TensorProxy)):
        return type(real(value)) if value.ref else torch.Tensor
    if isinstance(value, GeneratorProxy):
        return types.GeneratorType
    if not library.is_builtin_class(type(value)) or type(value) is types.GeneratorType:
        raise Split("it asks for the type of a method, a view or a class of torch's")
    return type(value)


def is_class(value: Any) -> bool:
    return issubclass(value.kind if isinstance(value, ObjectProxy) else type(value), type)


def field(state: TracerState, owner: ObjectProxy, name: str, label: str | None = None) -> Any:
    """Read the object's own storage, such as a slot or `__dict__`, without Python's lookup."""
    if name not in owner.fields:
        if owner.ref is None:
            return NULL
        is_fixed = name in _READ_ONLY or (name, owner.kind) == ("__dict__", types.ModuleType)
        label = label or (
            owner.label if name in ("__dict__", "__self__") else f"{owner.label}.{name}"
        )
        value = state.read(label, "field" if is_fixed else "attribute", owner.ref, name)
        if isinstance(value, DictProxy) and name in _LABELS and not value.seen:
            value.key_format = _LABELS[name]
        owner.fields[name] = value
    return owner.fields[name]


def _bases(state: TracerState, cls: Any) -> list[Any]:
    if not isinstance(cls, ObjectProxy):
        return list(cls.__mro__)
    if "__mro__" not in cls.fields:
        program = state.program
        order = program.add("same", program.add("attribute", cls.ref, "__mro__"))
        positions = range(program.check("length", order))
        cls.fields["__mro__"] = [
            state.read(program[order][i].__name__, "item", order, i) for i in positions
        ]
    return cls.fields["__mro__"]


def _members(state: TracerState, cls: ObjectProxy) -> DictProxy:
    if "members" not in cls.fields:
        cls.fields["members"] = DictProxy(
            state, state.program.add("members", cls.ref), cls.label, "{}.{}"
        )
    return cls.fields["members"]


def lookup(state: TracerState, cls: Any, name: str, after: Any = None) -> Any:
    """A member of the class or of its bases, or NULL. Like `super`, it can start `after` a base."""
    key = (id(cls), name, id(after))
    if key not in state.lookups:  # a trace never changes a class
        bases = _bases(state, cls)
        start = 0 if after is None else [base is after for base in bases].index(True) + 1
        state.lookups[key] = _search(state, bases[start:], name)
    return state.lookups[key]


def _search(state: TracerState, bases: list[Any], name: str) -> Any:
    for base in bases:
        if isinstance(base, ObjectProxy):
            if (member := _members(state, base).get(name, NULL)) is not NULL:
                return member
        elif name in vars(base):
            if (member := vars(base)[name]) is not None and not library.kind_of(member):
                raise Split(f"it uses `{base.__name__}.{name}`")
            return member
    return NULL


@functools.lru_cache(maxsize=1024)
def _is_written_in_python(cls: type) -> bool:
    compiled = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return not library.is_builtin_class(cls) and not any(
        (type(member) in compiled and member.__objclass__ is cls)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is cls)
        for member in vars(cls).values()
    )


def require_readable(state: TracerState, cls: Any, label: str) -> None:
    """Split the call unless the tracer can read the attributes of this class's instances."""
    if id(cls) in state.readable:
        return
    kind = real(cls)
    if issubclass(kind, torch.Tensor):
        remedy = "If the subclass is not needed here, pass `.as_subclass(torch.Tensor)` of it"
        raise Split(f"`{label}` is a tensor subclass, {kind.__name__}", remedy)
    if not all(base in _BASES or _is_written_in_python(base) for base in kind.__mro__):
        if issubclass(kind, MappingView):
            raise Split(*advice.DICT_VIEW)
        cause = f"it uses `{label or kind.__name__}`, whose class {kind.__name__} is compiled code"
        is_random = kind is torch.Generator
        raise Split(cause, advice.DRAW if is_random else advice.for_module(kind.__module__))
    if isinstance(lookup(state, cls, "__getattribute__"), ObjectProxy):
        raise Split(f"{kind.__name__} has its own `__getattribute__`", "Use `__getattr__` instead")
    state.readable.add(id(cls))


def base_value(state: TracerState, owner: ObjectProxy) -> Any:
    """The plain value of an instance whose class derives from tuple, dict, str or a number."""
    if owner.base_value is NULL and owner.ref:
        base = next((base for base in _VALUE_BASES if issubclass(owner.kind, base)), None)
        if base and owner.kind is not base:
            owner.base_value = state.read(owner.label, "base_value", state.operand(base), owner.ref)
        elif issubclass(owner.kind, dict) and all(
            lookup(state, owner.cls, name) is vars(dict).get(name, NULL)
            for name in (*_DICT_PROTOCOL, "__missing__")
        ):
            owner.base_value = DictProxy(state, owner.ref, owner.label)
            state.containers.append(owner.base_value)
    return owner.base_value


def _instance_dict(state: TracerState, owner: ObjectProxy) -> Any:
    if not owner.kind.__dictoffset__:
        return None
    if type(lookup(state, owner.cls, "__dict__")) not in (type(NULL), *library.DESCRIPTORS):
        raise Split(f"{owner.kind.__name__} has its own `__dict__`")
    held = field(state, owner, "__dict__") if owner.ref else owner.fields.setdefault("__dict__", {})
    if isinstance(held, ObjectProxy) and (held := base_value(state, held)) is NULL:
        raise Split(f"the `__dict__` of `{owner.label}` is no plain dict")
    return held


def _is_data_descriptor(state: TracerState, member: Any) -> bool:
    if not isinstance(member, ObjectProxy):
        return type(member) in library.DESCRIPTORS and hasattr(member, "__set__")
    return any(lookup(state, member.cls, name) is not NULL for name in ("__set__", "__delete__"))


def bind(state: TracerState, member: Any, owner: Any, cls: Any) -> Any:
    """`member.__get__(owner, cls)`. The owner is NULL for an attribute of the class itself."""
    if isinstance(member, ObjectProxy):
        if member.kind in (types.FunctionType, CACHED_FUNCTION):
            return member if owner is NULL else method(state, member, owner)
        if member.kind is staticmethod:
            return field(state, member, "__func__")
        if member.kind is classmethod:
            return method(state, field(state, member, "__func__"), cls)
        if member.kind is property:
            return member if owner is NULL else state.call(field(state, member, "fget"), owner)
        if (getter := lookup(state, member.cls, "__get__")) is NULL:
            return member
        if not isinstance(getter, ObjectProxy):
            raise Split(f"it uses `{member.label}`, a compiled descriptor")
        return state.call(getter, member, None if owner is NULL else owner, cls)
    kind = type(member)
    if kind is types.FunctionType and owner is not NULL:
        return method(state, member, owner)
    if kind is types.ClassMethodDescriptorType:
        return MethodProxy(state, cls, member.__name__)
    if kind not in library.DESCRIPTORS or owner is NULL:
        return member
    if kind is library.TUPLE_FIELD:
        return base_value(state, owner)[member.__reduce__()[1][0]]
    if not hasattr(member, "__set__"):
        return method(state, member, owner)
    if member.__name__ == "__class__":
        return cls
    if member.__name__ == "__dict__":
        return _members(state, owner) if is_class(owner) else _instance_dict(state, owner)
    if member.__name__ == "__mro__":
        return tuple(_bases(state, owner))
    if (value := field(state, owner, member.__name__)) is NULL:
        raise Split(f"it reads `.{member.__name__}`, which is not set")
    return value


def method(state: TracerState, function: Any, owner: Any) -> ObjectProxy:
    return ObjectProxy(state, types.MethodType, __func__=function, __self__=owner)


def special_method(state: TracerState, owner: ObjectProxy, name: str) -> Any:
    """The bound special method, looked up on the class alone as operators do. NULL if missing."""
    require_readable(state, owner.cls, owner.label)
    member = lookup(state, owner.cls, name)
    return member if member is NULL else bind(state, member, owner, owner.cls)


def get_attribute(state: TracerState, owner: ObjectProxy, name: str) -> Any:
    """`getattr(owner, name)`."""
    require_readable(state, owner.cls, owner.label)
    try:
        return plain_attribute(state, owner, name)
    except Raised as raised:
        if not isinstance(raised.error, AttributeError):
            raise
        if (fallback := special_method(state, owner, "__getattr__")) is not NULL:
            return state.call(fallback, name)
        if owner.kind is types.MethodType:
            return state.call(getattr, field(state, owner, "__func__"), name)
        is_module = issubclass(owner.kind, types.ModuleType)
        if is_module and (fallback := _instance_dict(state, owner).get("__getattr__")) is not None:
            return state.call(fallback, name)
        raise


def plain_attribute(state: TracerState, owner: ObjectProxy, name: str) -> Any:
    """`object.__getattribute__`, which does not fall back on `__getattr__`."""
    if owner.kind is super:
        after, instance = owner.fields["arguments"]
        is_of_class = is_class(instance) and is_subclass(state, instance, after)
        cls = instance if is_of_class else instance.cls
        if (member := lookup(state, cls, name, after)) is not NULL:
            return bind(state, member, NULL if is_of_class else instance, cls)
        raise Raised(AttributeError(name))
    member = lookup(state, owner.cls, name)
    if member is NULL or not _is_data_descriptor(state, member):
        if is_class(owner):
            if (own := lookup(state, owner, name)) is not NULL:
                return bind(state, own, NULL, owner)
        elif (
            owner.kind.__dictoffset__
            and (own := _instance_dict(state, owner).get(name, NULL)) is not NULL
        ):
            return own
    if member is NULL:
        raise Raised(AttributeError(name))
    return bind(state, member, owner, owner.cls)


def set_attribute(state: TracerState, owner: ObjectProxy, name: str, value: Any = NULL) -> None:
    """`object.__setattr__`, or with no value `object.__delattr__`."""
    member, given = lookup(state, owner.cls, name), () if value is NULL else (value,)
    is_slot = type(member) is types.MemberDescriptorType and member.__objclass__ not in _BASES
    if given and (is_slot or owner.kind is types.CellType):
        if owner.fields.get(name, NULL) is not value:
            owner.changed_fields.add(name)
            state.note_store(
                owner.label if owner.kind is types.CellType else f"{owner.label}.{name}", value
            )
            owner.fields[name] = value
    elif member is NULL or not _is_data_descriptor(state, member):
        if (held := _instance_dict(state, owner)) is None or is_class(owner):
            raise Split(f"it sets `.{name}` of a {owner.kind.__name__}")
        if not given and name not in held:
            raise Raised(AttributeError(name))
        state.call(operator.setitem if given else operator.delitem, held, name, *given)
    elif isinstance(member, ObjectProxy) and member.kind is property and given:
        state.call(field(state, member, "fset"), owner, value)
    elif isinstance(member, ObjectProxy) and given:
        state.call(special_method(state, member, "__set__"), owner, value)
    else:
        raise Split(f"it changes `.{name}` of a {owner.kind.__name__}")


def new_instance(
    state: TracerState, cls: Any, base: type = object, value: Any = NULL
) -> ObjectProxy:
    """`base.__new__(cls)`."""
    require_readable(state, cls, "")
    kind = real(cls)
    builtin = [each for each in kind.__mro__ if each in _BASES and each is not typing.Generic]
    if builtin[0] is not base or getattr(kind, "__abstractmethods__", None):
        raise Split(f"it makes an object of the class {kind.__name__}", advice.PASS_IN)
    if lookup(state, cls, "__del__") is not NULL:
        raise Split(f"it makes a {kind.__name__}, which has a `__del__`", advice.PASS_IN)
    instance = ObjectProxy(state, cls)
    instance.base_value = value
    return instance


def construct(state: TracerState, cls: ObjectProxy, args: Any, kwargs: dict[str, Any]) -> Any:
    """`type.__call__`."""
    require_readable(state, cls, cls.label)
    new = bind(state, lookup(state, cls, "__new__"), NULL, cls)
    instance = state.call(new, cls, *args, **kwargs)
    if is_subclass(state, type_of(state, instance), cls):
        initialise = lookup(state, instance.cls, "__init__")
        if initialise is not object.__init__:
            result = state.call(bind(state, initialise, instance, instance.cls), *args, **kwargs)
        else:
            result = NULL if new is object.__new__ and (args or kwargs) else None
        if result is not None:
            raise Split(f"making a {real(cls).__name__} raises TypeError", advice.AVOID_ERROR)
    return instance


def is_subclass(state: TracerState, cls: Any, base: Any) -> bool:
    """Whether `cls` inherits from `base`. It ignores `__subclasscheck__`."""
    if not isinstance(cls, ObjectProxy):
        return not isinstance(base, ObjectProxy) and base in cls.__mro__
    _bases(state, cls)
    return state.program.check("derives", cls.ref, state.operand(base))


def is_instance(state: TracerState, value: Any, classes: Any, of_class: bool = False) -> bool:
    """`isinstance(value, classes)`, or with `of_class`, `issubclass(value, classes)`."""
    if type(classes) in (tuple, types.UnionType):
        options = classes if type(classes) is tuple else classes.__args__
        return any(is_instance(state, value, each, of_class) for each in options)
    if of_class and not is_class(value):
        raise Split("it calls `issubclass` on a value that is not a class")
    if isinstance(classes, ObjectProxy) and issubclass(
        real(classes) if is_class(classes) else object, torch.Tensor
    ):
        if (
            isinstance(value, TensorProxy) and value.ref
        ):  # `nn.Buffer` tests an attribute of the tensor
            return state.program.check("call", *map(state.operand, (isinstance, value, classes)))
        exact_type_of(state, value)
    elif isinstance(classes, ObjectProxy) and classes.kind is not type:
        name = "__subclasscheck__" if of_class else "__instancecheck__"
        if classes.kind is not abc.ABCMeta and isinstance(
            lookup(state, classes.cls, name), ObjectProxy
        ):
            is_abstract = getattr(classes.kind, name) is getattr(abc.ABCMeta, name)
            if not is_abstract:
                return bool(state.call(special_method(state, classes, name), value))
    elif not is_class(classes):
        raise Split("it calls `isinstance` with a value that is not a class")
    if isinstance(value, ObjectProxy) and isinstance(
        lookup(state, value.cls, "__class__"), ObjectProxy
    ):
        raise Split(f"{value.kind.__name__} has its own `__class__`")
    cls = value if of_class else type_of(state, value)
    if isinstance(classes, ObjectProxy) and issubclass(classes.kind, abc.ABCMeta):
        return state.program.check("call", *map(state.operand, (issubclass, cls, classes)))
    return is_subclass(state, cls, classes)


def is_same(state: TracerState, first: Any, second: Any) -> bool:
    """`first is second`."""
    pair = (first, second)
    are_external = [isinstance(each, (Proxy, ContainerProxy)) and bool(each.ref) for each in pair]
    has_peer = all(are_external) or (any(are_external) and any(map(library.kind_of, pair)))
    if first is not second and has_peer:
        return state.program.check("is", *map(state.operand, pair))
    kind = type(real(first))
    is_unguarded = kind is type(real(second)) and kind in (
        *library.VALUES,
        tuple,
        np.ndarray,
        torch.device,
    )
    if is_unguarded and not all(are_external):
        raise Split(f"it compares two {kind.__name__} values with `is`", "Use `==` instead")
    return first is second
