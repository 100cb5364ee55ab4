"""The library functions, classes and constants that the tracer knows, each with a kind and a name.

The kind says how calls.py traces a call. A stored trace refers to them by name. Any other callee is
either Python code, which the tracer inlines, or else splits the call.

Among the kinds, "torch" is a function on tensors, "method" a built-in type's method, "binary" one
of `operator`'s, and "class" a built-in class. The file ends with the checks on supported tensors.
"""

from __future__ import annotations

import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import sys
import types
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from autofuse import _torch
from autofuse._capture import advice, primitives
from autofuse._graph.codec import TORCH_ENUMERATIONS


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Kind "pure": on numbers, strings and arrays, the result depends only on the arguments.
_PURE = {
    builtins: "abs ascii bin chr complex divmod float format hex int ord pow range repr round str",
    operator: "abs index invert neg pos",
    np: """all allclose any arange argmax argmin argsort around array array_equal asarray
        atleast_1d broadcast_to clip concatenate cross cumprod cumsum diag diff dot einsum eye finfo
        flip full full_like iinfo imag interp isclose isscalar linspace max mean meshgrid min ndim
        nonzero ones ones_like outer prod real repeat reshape roll round shape sinc size sort
        squeeze stack sum tile transpose where zeros zeros_like""",
    np.fft: "fftfreq fftshift ifftshift rfftfreq",
    np.linalg: "det inv norm solve",
    torch: "Size device finfo iinfo",
}
#: Kind "generic": they use their arguments only through special methods, so they accept proxies.
_GENERIC = {
    builtins: """all any dict enumerate filter frozenset list map max min reversed set slice sorted
        sum tuple zip""",
    functools: "reduce",
    itertools: """accumulate chain combinations compress count cycle islice permutations product
        repeat starmap zip_longest""",
    primitives: "dict_of merge_keywords unpack",
}
#: Kind "setting": they read a global setting, and a guard calls them again.
_SETTINGS = {
    torch: """get_default_dtype is_autocast_enabled is_autocast_cpu_enabled
        is_inference_mode_enabled""",
    torch._C: "_get_tracing_state _len_torch_dispatch_stack _are_functorch_transforms_active",
    torch.cuda: "is_available",
}
#: Kind "special": handlers.py implements them.
_SPECIAL = {
    builtins: """bool callable delattr getattr hasattr hash isinstance issubclass iter len
        locals next setattr super type vars""",
    operator: "contains delitem getitem is_ is_not not_ setitem truth",
    primitives: """NULL cell_contents context_method exception_matches ignore import_from
        import_module load_cell load_global make_function raise_exception with_part""",
    torch: "Tensor is_grad_enabled",
    torch.nn: "Parameter",
    torch.utils.checkpoint: "checkpoint",
    torch._C: "_log_api_usage_once _set_grad_enabled _has_torch_function _has_torch_function_unary"
    " _has_torch_function_variadic",
    types: "CellType MethodType SimpleNamespace",
    functools: "partial",
}
_EINOPS = words("einsum pack parse_shape rearrange reduce repeat unpack")
# Functions of torch that read data or state which no guard could check.
_DENIED_FUNCTIONS = words("from_file frombuffer get_device")
#: The fast paths of torch's attention modules. Autocast acts inside them, where the tracer cannot
#: record it.
ATTENTION_FAST_PATHS = words("_native_multi_head_attention _transformer_encoder_layer_fwd")

#: Members of a tensor that expose values, addresses or autograd's state.
DENIED_MEMBERS = words(
    """
    apply_ as_subclass backward data_ptr detach_ get_device grad grad_fn is_leaf item map2_ map_
    numpy pin_memory record_stream register_hook requires_grad_ retain_grad set_ share_memory_
    storage storage_offset tolist untyped_storage
    """
)
#: Functions that read only a tensor's metadata, which its guard already checks.
METADATA = words(
    """
    __len__ device dim dtype element_size is_complex is_contiguous is_cpu is_cuda is_floating_point
    is_meta is_nested is_same_size is_sparse itemsize layout nbytes ndim ndimension nelement numel
    parse_shape requires_grad result_type shape size stride
    """
)
#: Functions that read only the metadata of their second tensor.
METADATA_OF_SECOND = words("expand_as reshape_as to type_as view_as")

NUMPY_SCALARS = (np.float64, np.float32, np.int64, np.int32, np.complex128, np.complex64)
NUMBERS = (float, int, complex, *NUMPY_SCALARS)
#: Types with one object for each value, so that a guard can compare with `is`.
SINGLETONS = (bool, np.bool_, *map(type, (None, ..., NotImplemented)), *TORCH_ENUMERATIONS)
#: Types that a guard compares by value. A value that keeps changing becomes a symbol.
VALUES = (*NUMBERS, str, bytes, range, slice, torch.Size)
#: The methods and attributes of built-in classes.
DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    TUPLE_FIELD := type(vars(collections.namedtuple("_", "field"))["field"]),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_builtin_class(value: Any) -> bool:
    """Whether it is an immutable class, whose members can be read without a guard."""
    if not issubclass(type(value), type):
        return False
    return not value.__flags__ & _HEAP_TYPE or bool(value.__flags__ & _IMMUTABLE_TYPE)


@functools.cache
def _table() -> dict[int, tuple[str, str, Any]]:
    """The kind, name and value of each function. Keyed by id, as a user's value may define `==`."""
    found = []
    groups = {"pure": _PURE, "generic": _GENERIC, "setting": _SETTINGS, "special": _SPECIAL}
    for kind, modules in groups.items():
        found += [(kind, module, words(names)) for module, names in modules.items()]
    found += [("pure", module, frozenset(dir(module))) for module in (math, cmath)]
    found += [("pure", np, frozenset(kind.__name__ for kind in NUMPY_SCALARS))]
    stems = [*primitives.INFIX, *(f"i{name}" for name in primitives.ARITHMETIC)]
    found += [("binary", operator, frozenset(f"__{stem}__" for stem in stems))]
    table = {
        f"{module.__name__}.{name}": (kind, item)
        for kind, module, names in found
        for name in names
        if _is_original(item := vars(module).get(name), module)
    }
    functions = {*dir(torch._C._VariableFunctions), *torch.functional.__all__} - _DENIED_FUNCTIONS
    homes = (torch.nn.functional, torch._C._nn, torch.fft, torch.linalg, torch.special)
    for module, members in [(torch, functions), *((module, vars(module)) for module in homes)]:
        for name in members:
            item = vars(module).get(name)
            if (name[0] != "_" or name in ATTENTION_FAST_PATHS) and _is_torch_function(item):
                table[f"{module.__name__}.{name}"] = ("torch", item)
    # Sorted, so that a function with two names has the same one in every process.
    return {id(item): (kind, name, item) for name, (kind, item) in sorted(table.items())}


def _is_original(item: Any, module: Any) -> bool:
    """Whether the item is the module's own, and not a user's monkey patch."""
    home = getattr(item, "__globals__", {}).get("__name__", module.__name__)
    return callable(item) and home.partition(".")[0] == module.__name__.partition(".")[0]


def is_torchs_own(member: Any) -> bool:
    """Whether a member of torch.Tensor is torch's own, and not a user's monkey patch."""
    is_python = type(member) is types.FunctionType
    return (
        member.__globals__.get("__name__") == "torch._tensor"
        if is_python
        else type(member) in DESCRIPTORS
    )


def _is_torch_function(item: Any) -> bool:
    """False for the helpers that torch's modules import, and for a user's monkey patch."""
    homes = ("torch.functional", "torch.nn.functional", "torch._jit_internal")
    if isinstance(item, types.FunctionType):
        return item.__globals__.get("__name__") in homes
    if not isinstance(item, types.BuiltinFunctionType):
        return False
    operators = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
    return item.__module__ in (*homes, *operators) or "_VariableFunctions" in item.__qualname__


def _entry(value: Any) -> tuple[str | None, str | None]:
    kind = type(value)
    if id(value) in _table():
        return _table()[id(value)][:2]
    # Excludes `frompyfunc`, which runs Python.
    if kind is np.ufunc and value.__name__.isidentifier():
        return "pure", f"ufunc {value.__name__} {value is getattr(np, value.__name__, None)}"
    if kind is types.FunctionType:
        home, name = value.__globals__.get("__name__", ""), value.__name__
        if home in ("einops.einops", "einops.packing") and name in _EINOPS:
            return "torch", f"einops.{name} {sys.modules['einops'].__version__}"
        if home == "torch._tensor" and vars(torch.Tensor).get(name) is value:
            return "method", f"Tensor.{name}"
    if kind is TUPLE_FIELD:
        return "method", f"field {value.__reduce__()[1][0]}"
    if kind in DESCRIPTORS:
        return "method", f"{value.__objclass__.__qualname__}.{value.__name__}"
    if kind is types.BuiltinFunctionType and is_builtin_class(value.__self__):
        return "class method", f"{value.__self__.__name__}.{value.__name__}"
    if is_builtin_class(value):
        return "class", f"{value.__module__}.{value.__qualname__}"
    return None, None


def kind_of(value: Any) -> str | None:
    """How the tracer treats a call of the value. None if the value is not a known library's."""
    return _entry(value)[0]


def name_of(value: Any) -> str | None:
    return _entry(value)[1]


def named(name: str) -> Any:
    """The inverse of `name_of`. Raises KeyError for a name that is in no table."""
    return _by_name()[name]


@functools.cache
def _by_name() -> dict[str, Any]:
    classes = [*vars(builtins).values(), *vars(types).values(), *SINGLETONS, np.ndarray]
    classes += vars(torch.return_types).values()
    items = [*filter(is_builtin_class, classes), *(item for _, _, item in _table().values())]
    return {name: item for item in items if (name := name_of(item))}


def is_plain_tensor_class(kind: type) -> bool:
    """Whether the tracer treats instances as tensors. Those of other subclasses split the call."""
    return kind in (torch.Tensor, torch.nn.Parameter, _torch.dtensor_class())


def unsupported(tensor: torch.Tensor) -> tuple[str, str] | None:
    """If no Graph can take the tensor: what kind of tensor it is, and what to change."""
    if tensor.device.type not in ("cpu", "cuda"):
        return f"on the device {tensor.device.type}", "Move it to the CPU or to a CUDA device"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantised tensor", "Use a dense tensor, or shifted slices"
    if _torch.is_dtensor(tensor):
        return _unsupported_dtensor(tensor)
    if _torch.are_transforms_active():
        tensor = _torch.first_sample(tensor)
    if not _torch.has_storage(tensor) or _torch.is_zero_tensor(tensor):
        return "a tensor without memory of its own", advice.MOVE_OUT
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated view", "Pass `.resolve_conj().resolve_neg()` of it"
    if any(getattr(tensor, "names", ())):
        return "a named tensor", "Pass `.rename(None)` of it"
    return None


def _unsupported_dtensor(tensor: Any) -> tuple[str, str] | None:
    if any(
        type(each).__name__ not in ("Shard", "Replicate", "Partial") for each in tensor.placements
    ):
        return f"a DTensor with the placements {tensor.placements}", "Use `Shard` or `Replicate`"
    if (view := _torch.copied_view(tensor)) and view.step is None:
        return (
            "a view that DTensor has taken from a gathered copy",
            "Take the view inside the decorated function",
        )
    if _torch.mesh_of([tensor]) is None:
        return "a DTensor on an unsupported device, or on a mesh without this rank", advice.MOVE_OUT
    if _torch.are_transforms_active():
        return "a DTensor under torch.func", "Use `backward()` or `torch.autograd.grad` instead"
    return None
