"""What each torch function needs from tensors whose values are still to come."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autofuse._capture import allowed
from autofuse._capture.allowed import words


class Need(enum.Enum):
    #: No values: it reads metadata, or switches grad mode.
    NOTHING = enum.auto()
    #: The values of its own tensor, which it leaves alone.
    VALUE = enum.auto()
    #: Its arguments and nothing else, so it may be able to wait too.
    OPERANDS = enum.auto()
    #: Memory that NumPy goes on sharing.
    ARRAY = enum.auto()
    #: An address, through which anything may happen later.
    ADDRESS = enum.auto()


@dataclass(frozen=True)
class Function:
    name: str
    need: Need
    #: What a program calls in its place. Without one, it is the tensor's member of this name.
    callable: Callable[..., Any] | None = None
    is_attribute: bool = False
    is_reflected: bool = False
    #: Whether floats among its arguments change nothing but the values that it computes.
    takes_any_float: bool = False


_NEEDS = {
    **dict.fromkeys(
        allowed.METADATA
        | words("grad grad_fn is_inference is_leaf is_meta is_nested is_quantized"),
        Need.NOTHING,
    ),
    **dict.fromkeys(words("__bool__ __float__ __index__ __int__ _version item tolist"), Need.VALUE),
    **dict.fromkeys(words("__array__ numpy"), Need.ARRAY),
    **dict.fromkeys(
        words("__cuda_array_interface__ __dlpack__ data_ptr storage untyped_storage"), Need.ADDRESS
    ),
}
_WITH_ANY_FLOAT = words(
    """
    add addcdiv addcmul as_tensor clamp clamp_max clamp_min clip div divide eq fill fmod full
    full_like ge gt le lerp lt masked_fill mul multiply ne new_full new_tensor pad pow rdiv
    remainder rpow rsub scalar_tensor setitem sub subtract tensor true_divide where
    """
)
_INFIX = words("add and_ floordiv matmul mod mul or_ pow sub truediv xor")
_OTHER_SYNTAX = words("abs eq ge getitem gt invert le lt ne neg pos setitem")


def _described(name: str, **spelling: Any) -> Function:
    return Function(
        name, Need.OPERANDS, takes_any_float=name.strip("_") in _WITH_ANY_FLOAT, **spelling
    )


def _members(name: str) -> list[Any]:
    """A function mode may be given either the Python method or the built-in one behind it."""
    found = [vars(kind)[name] for kind in torch.Tensor.__mro__[:-1] if name in vars(kind)]
    return [member if callable(member) else getattr(member, "__get__", None) for member in found]


def _table() -> dict[Any, Function]:
    table = {
        item: _described(item.__name__, callable=item)
        for name, item in allowed.known_callables().values()
        if name.startswith("torch.") and not isinstance(item, type)
    }
    for name in _INFIX | _OTHER_SYNTAX:
        stem = name.rstrip("_")
        forms = [(stem, name, False)]
        if name in _INFIX:
            forms += [(f"r{stem}", name, True), (f"i{stem}", f"i{stem}", False)]
        for special, plain, reflected in forms:
            function = getattr(operator, plain, None)
            for member in _members(f"__{special}__") if allowed.callable_name(function) else ():
                table[member] = _described(
                    member.__name__, callable=function, is_reflected=reflected
                )
    for name in filter(allowed.is_attribute, dir(torch.Tensor)):
        is_attribute = not callable(getattr(torch.Tensor, name))
        for member in _members(name):
            table.setdefault(member, _described(name, is_attribute=is_attribute))
    for name, need in _NEEDS.items():
        for member in (*_members(name), getattr(torch, name, None)):
            table[member] = Function(name, need)
    table[torch._C._set_grad_enabled] = Function("set_grad_enabled", Need.NOTHING)
    del table[None]
    return table


#: By the object that a function mode is given. Any other function may need every value.
FUNCTIONS = _table()
