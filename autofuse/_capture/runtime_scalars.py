"""Pass a changing number to a torch function as a 0-d tensor, so that one Graph serves all values.

    u * dt                 →    u * scalar_tensor(dt, dtype=u.dtype)
    u.add_(v, alpha=dt)    →    u.addcmul_(v, scalar_tensor(dt, dtype=u.dtype))

Each rule keeps eager's bits and dtype promotion, and returns NotImplemented where it cannot.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autofuse import _torch
from autofuse._capture.library import NUMBERS
from autofuse._capture.proxies import Symbol, peek, pin

#: Makes the 0-d tensor of a symbol, with this dtype on this device.
ToTensor = Callable[[Symbol, torch.dtype, torch.device], torch.Tensor]

_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide"}
_ARITHMETIC |= {"truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
_ARITHMETIC |= {"iadd", "isub", "imul", "idiv", "itruediv"}
# On a half-precision tensor, these either round the number to half or compute in float32.
_IN_HALF = {prefix + name: name for name in ("add", "sub", "mul", "div") for prefix in ("", "i")}
_IN_HALF |= {"radd": "add", "rmul": "mul", "truediv": "div", "itruediv": "div"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "idiv", "itruediv"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max", "lerp"}
#: The keyword that scales the second operand.
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
#: The position of the fill value.
_FILLS = {"setitem": 2, "fill": 1, "masked_fill": 2}
_FACTORIES = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "as_tensor": 0}
_FACTORIES["scalar_tensor"] = 0
_WIDE = (torch.float32, torch.float64)
_NARROW = (torch.float16, torch.bfloat16)


def call_with_symbols(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], to_tensor: ToTensor
) -> Any:
    """Call a torch function. Symbols become tensors where a rule applies, or else are pinned."""
    values = [each.value for each in (*args, *kwargs.values()) if type(each) is Symbol]
    if values and all(type(value) in NUMBERS for value in values):
        call = _ScalarCall(function, args, kwargs, to_tensor)
        for_reals = (_scaled, _bounded, _where, _fill, _factory)
        for rule in (_binary, *(() if any(map(np.iscomplexobj, values)) else for_reals)):
            if (result := rule(call)) is not NotImplemented:
                return result
    return function(*pin(args), **pin(kwargs))


@dataclass(frozen=True)
class _ScalarCall:
    """A call of a torch function with a symbol among its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    to_tensor: ToTensor

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def is_in_place(self) -> bool:
        name = self.function.__name__
        return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [argument for argument in self.args if isinstance(argument, torch.Tensor)]

    def converted(self, value: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """A number as a 0-d tensor. Like eager, it raises if the number overflows the dtype."""
        if type(value) is not Symbol:
            is_number = isinstance(value, (int, float))
            return torch.full((), value, dtype=dtype, device=device) if is_number else value
        is_known = value.tensor is None  # `to_tensor` checks a number that was read from a tensor
        if (
            dtype != torch.float64
            and is_known
            and value.context.call(abs, value) > torch.finfo(dtype).max
        ):
            raise OverflowError(f"{value.value} does not fit {dtype}")
        return self.to_tensor(value, dtype, device)

    def like(self, tensor: torch.Tensor, value: Any) -> Any:
        return self.converted(value, tensor.dtype, tensor.device)


def _binary(call: _ScalarCall) -> Any:
    """`u * dt`, `u < limit`."""
    is_binary = len(call.args) == 2 and len(call.tensors) == 1 and not call.kwargs
    if not is_binary or call.name not in _ARITHMETIC | _COMPARISONS:
        return NotImplemented
    (tensor,) = call.tensors

    def apply(operand: torch.Tensor, dtype: torch.dtype) -> Any:
        arguments = (
            operand if a is tensor else call.to_tensor(a, dtype, tensor.device) for a in call.args
        )
        return call.function(*arguments)

    values = [peek(argument) for argument in call.args]
    # Torch reads only the real part of NumPy's single-precision complex numbers.
    if any(type(value) is np.complex64 for value in values):
        return NotImplemented
    dtype = torch.result_type(*values)
    if tensor.is_cuda and tensor is call.args[0] and call.name in _DIVISIONS:
        return _times_inverse(call, tensor, dtype)
    if _torch.real_dtype(dtype) in _WIDE:
        is_complex = any(isinstance(value, complex) for value in values)
        return apply(tensor, dtype if is_complex else _torch.real_dtype(dtype))
    if (
        dtype in _NARROW
        and tensor.dtype == dtype
        and call.name in _IN_HALF
        and tensor is call.args[0]
    ):
        if _torch.rounds_number_to_half(_IN_HALF[call.name], dtype, tensor.device.type):
            return apply(tensor, dtype)
        wide = tensor.float()
        result = apply(wide, wide.dtype)
        return tensor.copy_(result) if result is wide else result.to(dtype)
    return NotImplemented


def _times_inverse(call: _ScalarCall, tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    """`u / dt` on a GPU, where eager multiplies by a number's inverse but divides by a tensor."""
    number, real = call.args[1], _torch.real_dtype(dtype)
    if isinstance(number.value, complex) or not (real in _WIDE or tensor.dtype in _NARROW):
        return NotImplemented
    if call.is_in_place and tensor.dtype != dtype:  # eager raises
        return NotImplemented
    real = real if real in _WIDE else torch.float32
    precise = torch.float64 if _torch.inverts_divisors_in_double("cuda") else real
    inverse = call.to_tensor(number, precise, tensor.device).reciprocal().to(real)
    product = (tensor.float() if dtype in _NARROW else tensor) * inverse
    return tensor.copy_(product) if call.is_in_place else product.to(dtype)


def _scaled(call: _ScalarCall) -> Any:
    """`u.add_(rhs, alpha=dt)`."""
    dtypes = {tensor.dtype for tensor in call.tensors}
    all_wide = len(call.tensors) == len(call.args) > 1 and len(dtypes) == 1 and dtypes <= {*_WIDE}
    if not all_wide or set(call.kwargs) != {_SCALED.get(call.name)}:
        return NotImplemented
    first, second, *rest = call.args
    factor, device = call.like(second, *call.kwargs.values()), first.device.type
    if rest and _torch.scales_first(call.name, False, device):
        return call.function(first, second * factor, *rest)
    if rest:
        second = second * rest[0] if call.name == "addcmul" else second / rest[0]
    # `addcmul` rounds once wherever eager's `add` with `alpha` does.
    add_product = first.addcmul_ if call.is_in_place else first.addcmul
    return add_product(second, -factor if call.name == "sub" else factor)


def _bounded(call: _ScalarCall) -> Any:
    """`u.clamp(max=dt)`, `torch.lerp(u, v, weight)`."""
    if call.name not in _BOUNDS or "out" in call.kwargs or not call.tensors:
        return NotImplemented
    first = call.tensors[0]
    if first.dtype not in _WIDE:
        return NotImplemented
    kwargs = {name: call.like(first, value) for name, value in call.kwargs.items()}
    return call.function(*(call.like(first, value) for value in call.args), **kwargs)


def _where(call: _ScalarCall) -> Any:
    if call.function is not torch.where or len(call.args) != 3 or call.kwargs:
        return NotImplemented
    condition, *choices = call.args
    dtype = torch.result_type(*map(peek, choices))
    if not dtype.is_floating_point:
        return NotImplemented
    return torch.where(condition, *(call.converted(c, dtype, condition.device) for c in choices))


def _fill(call: _ScalarCall) -> Any:
    """`u[0] = value`."""
    if call.kwargs or not _ends_with_symbol(call, _FILLS) or not call.args[0].is_floating_point():
        return NotImplemented
    return call.function(*pin(call.args[:-1]), call.like(call.args[0], call.args[-1]))


def _factory(call: _ScalarCall) -> Any:
    """`torch.full_like(u, value)`."""
    if not _ends_with_symbol(call, _FACTORIES):
        return NotImplemented
    *others, value = call.args
    result = call.function(*pin(others), type(peek(value))(0), **pin(call.kwargs))
    return result.fill_(call.like(result, value)) if result.is_floating_point() else NotImplemented


def _ends_with_symbol(call: _ScalarCall, positions: dict[str, int]) -> bool:
    return positions.get(call.name) == len(call.args) - 1 and type(call.args[-1]) is Symbol
