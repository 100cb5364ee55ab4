"""The tensors, callables, constants and attributes that a closed function may use."""

from __future__ import annotations

import builtins
import collections
import functools
import inspect
import math
import operator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._graph.codec import TORCH_ENUMERATIONS


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BUILTINS = words(
    """
    abs all any bool complex dict divmod enumerate filter float int isinstance iter len list map
    max min next pow range reversed round slice sorted str sum tuple zip
    ArithmeticError AssertionError Exception FloatingPointError IndexError KeyError
    NotImplementedError RuntimeError TypeError ValueError ZeroDivisionError
    """
)
_OPERATORS = words(
    """
    abs add and_ eq floordiv ge getitem gt iadd iand ifloordiv imod imul invert ior ipow isub
    itruediv ixor le lt matmul mod mul ne neg or_ pos pow setitem sub truediv xor
    """
)
# For plain numbers only, as in `np.sqrt(2)`.
_NUMPY_FUNCTIONS = words("abs arctan ceil cos cosh exp floor log log10 sin sinh sqrt tan tanh")
# They bring in data or state that no guard sees.
_DENIED_FUNCTIONS = words("from_file frombuffer from_numpy get_device")
#: What torch's attention modules call for inference. Autocast reaches inside them, unseen.
WHOLE_LAYERS = words("_native_multi_head_attention _transformer_encoder_layer_fwd")
_NAMED_NUMBERS = words("e inf nan newaxis pi tau")

# They expose values, addresses or autograd state. The tracer catches other leaks as they happen.
_DENIED_ATTRIBUTES = words(
    """
    apply_ as_subclass backward data data_ptr get_device grad item map2_ map_ numpy pin_memory
    record_stream register_hook requires_grad_ retain_grad set_ share_memory_ storage
    storage_offset tolist untyped_storage
    """
)
_PLAIN_ATTRIBUTES = words(
    """
    append clear copy count extend get index insert items keys pop remove reverse setdefault
    update values  start step stop  conjugate is_integer  endswith join lower startswith upper
    bits eps resolution smallest_normal tiny  _asdict _fields _replace
    """
)

#: Functions that may take a tensor without computing on it: the signature fixes their answers.
METADATA = words(
    """
    __len__ device dim dtype element_size is_complex is_contiguous is_cpu is_cuda is_floating_point
    is_same_size is_sparse itemsize layout nbytes ndim ndimension nelement numel requires_grad
    result_type shape size stride
    """
)
#: Functions that read only the metadata of their second tensor.
LIKE_ANOTHER = words("expand_as reshape_as to type_as view_as")


def oddity(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if it is of a kind that no Graph can take."""
    if tensor.device.type not in ("cpu", "cuda"):
        return f"on the device {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantised tensor"
    if not _torch.has_storage(tensor) or _torch.is_zero_tensor(tensor):
        return "a tensor without memory of its own"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated view; pass `.resolve_conj().resolve_neg()` of it"
    if any(getattr(tensor, "names", ())):
        return "a named tensor"
    return None


def is_attribute(name: str) -> bool:
    """Whether a tensor's or a plain value's attribute of this name is safe to trace through."""
    member = inspect.getattr_static(torch.Tensor, name, None)
    if member is None:
        return name in _PLAIN_ATTRIBUTES
    # Users and libraries add methods to Tensor, and what those read is not guarded.
    function = getattr(member, "fget", member)
    home = getattr(function, "__globals__", {}).get("__name__", "torch")
    is_torchs = home.partition(".")[0] == "torch" and not isinstance(
        member, functools.partialmethod
    )
    return is_torchs and name[0] != "_" and name not in _DENIED_ATTRIBUTES


@functools.cache
def known_callables() -> dict[int, tuple[str, Any]]:
    """By identity, since a value of the user's may be unhashable or have its own `==`."""
    known = {f"builtins.{name}": getattr(builtins, name) for name in _BUILTINS}
    known |= {f"operator.{name}": getattr(operator, name) for name in _OPERATORS}
    known |= {f"numpy.{name}": getattr(np, name) for name in _NUMPY_FUNCTIONS}
    known["functools.reduce"] = functools.reduce
    known |= {f"math.{name}": item for name, item in vars(math).items() if name[0] != "_"}
    for name in words("Size Tensor device finfo get_default_dtype iinfo is_grad_enabled is_tensor"):
        known[f"torch.{name}"] = getattr(torch, name)
    for name in {*dir(torch._C._VariableFunctions), *torch.functional.__all__} - _DENIED_FUNCTIONS:
        if name[0] != "_" and _is_torch_function(vars(torch).get(name)):
            known[f"torch.{name}"] = getattr(torch, name)
    known |= {f"torch.{name}": getattr(torch, name, None) for name in WHOLE_LAYERS}
    # Dynamo's graphs call the built-in functions behind `torch.nn.functional`.
    for module in (torch.nn.functional, torch._C._nn, torch.fft, torch.linalg, torch.special):
        for name, item in vars(module).items():
            if name[0] != "_" and _is_torch_function(item):
                known[f"{module.__name__}.{name}"] = item
    # Sorted, so that a callable with two names has the same one in every process.
    return {id(item): (name, item) for name, item in sorted(known.items()) if callable(item)}


def _is_torch_function(item: Any) -> bool:
    """False for the helpers that torch's modules import, and for a user's monkey patch."""
    homes = ("torch.functional", "torch.nn.functional", "torch._jit_internal")
    if isinstance(item, FunctionType):
        return item.__globals__.get("__name__") in homes
    operators = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
    if isinstance(item, BuiltinFunctionType) and item.__module__ in homes:
        return True  # some releases relabel `pad`
    return getattr(item, "__module__", None) in operators or getattr(
        item, "__qualname__", ""
    ).startswith("_VariableFunctionsClass.")


def callable_name(value: Any) -> str | None:
    """The stable name of a library callable that is safe to trace through, else None."""
    name, _ = known_callables().get(id(value), (None, None))
    return name


def is_library(module: ModuleType) -> bool:
    """Whether the module's members are taken as fixed, so that they need no guard."""
    return module.__name__.partition(".")[0] in ("torch", "math")


def is_library_constant(name: str, value: Any) -> bool:
    return name in _NAMED_NUMBERS or isinstance(value, TORCH_ENUMERATIONS)


_NAMEDTUPLE_MEMBERS = {
    *vars(collections.namedtuple("_", ())),
    *words("__annotations__ __annotate_func__ __annotations_cache__ __orig_bases__"),
    *words("__firstlineno__ __static_attributes__ __classdictcell__ __slotnames__"),
}


def is_plain_namedtuple(kind: Any) -> bool:
    """A namedtuple class with no methods or properties of its own."""
    return (
        type(kind) is type
        and kind.__bases__ == (tuple,)
        and "_fields" in vars(kind)
        and set(vars(kind)) <= {*_NAMEDTUPLE_MEMBERS, *vars(kind)["_fields"]}
    )
