"""Let a changing number into a torch function as a 0-d tensor, where that gives the same result.

The tensor gets the dtype that eager would convert the number to, so promotion does not change.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.recorder import Recorder
from autofuse._capture.scalars import Proxy, peek, pin

#: Makes the 0-d tensor of a proxy, with this dtype on this device.
Lift = Callable[[Proxy, torch.dtype, torch.device], torch.Tensor]

_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide"}
_ARITHMETIC |= {"truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
_ARITHMETIC |= {"iadd", "isub", "imul", "idiv", "itruediv"}
# With the tensor first, these either round the number to half precision or compute in float32.
_IN_HALF = {"add", "sub", "mul", "div"}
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


def call_with_proxies(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], lift: Lift
) -> Any:
    """Call a torch function. Proxies enter as tensors where a rule allows, and else are pinned."""
    if any(type(argument) is Proxy for argument in (*args, *kwargs.values())):
        call = _Call(function, args, kwargs, lift)
        for rule in (_binary, _scaled, _bounded, _where, _fill, _factory, _element):
            if (result := rule(call)) is not NotImplemented:
                return result
    return function(*pin(args), **pin(kwargs))


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    lift: Lift

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [argument for argument in self.args if isinstance(argument, torch.Tensor)]

    def converted(self, value: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """An operand of an operator that raises if a number does not fit the dtype."""
        if type(value) is not Proxy:
            is_number = isinstance(value, (int, float))
            return torch.full((), value, dtype=dtype, device=device) if is_number else value
        if dtype != torch.float64 and abs(value) > torch.finfo(dtype).max:
            raise OverflowError  # the call is then traced with the number itself
        return self.lift(value, dtype, device)

    def like(self, tensor: torch.Tensor, value: Any) -> Any:
        return self.converted(value, tensor.dtype, tensor.device)


def _binary(call: _Call) -> Any:
    """`u * dt`, `u < limit`."""
    is_binary = len(call.args) == 2 and len(call.tensors) == 1 and not call.kwargs
    if not is_binary or call.name not in _ARITHMETIC | _COMPARISONS:
        return NotImplemented
    (tensor,) = call.tensors

    def apply(operand: torch.Tensor, dtype: torch.dtype) -> Any:
        lifted = (operand if a is tensor else call.lift(a, dtype, tensor.device) for a in call.args)
        return call.function(*lifted)

    dtype = _torch.real_dtype(torch.result_type(*map(peek, call.args)))
    if dtype in _WIDE:
        return apply(tensor, dtype)
    if (
        dtype in _NARROW
        and tensor.dtype == dtype
        and call.name in _IN_HALF
        and tensor is call.args[0]
    ):
        if _torch.rounds_number_to_half(call.name, dtype, tensor.device.type):
            return apply(tensor, dtype)
        wide = tensor.float()
        result = apply(wide, wide.dtype)
        return tensor.copy_(result) if result is wide else result.to(dtype)
    return NotImplemented


def _scaled(call: _Call) -> Any:
    """`u.add_(rhs, alpha=dt)`."""
    dtypes = {tensor.dtype for tensor in call.tensors}
    all_wide = len(call.tensors) == len(call.args) > 1 and len(dtypes) == 1 and dtypes <= {*_WIDE}
    if not all_wide or set(call.kwargs) != {_SCALED.get(call.name)}:
        return NotImplemented
    first, second, *rest = call.args
    return call.function(first, second * call.like(second, *call.kwargs.values()), *rest)


def _bounded(call: _Call) -> Any:
    """`u.clamp(max=dt)`, `torch.lerp(u, v, weight)`."""
    if call.name not in _BOUNDS or "out" in call.kwargs or not call.tensors:
        return NotImplemented
    first = call.tensors[0]
    if first.dtype not in _WIDE:
        return NotImplemented
    kwargs = {name: call.like(first, value) for name, value in call.kwargs.items()}
    return call.function(*(call.like(first, value) for value in call.args), **kwargs)


def _where(call: _Call) -> Any:
    if call.function is not torch.where or len(call.args) != 3 or call.kwargs:
        return NotImplemented
    condition, *choices = call.args
    dtype = torch.result_type(*map(peek, choices))
    if not dtype.is_floating_point:
        return NotImplemented
    return torch.where(condition, *(call.converted(c, dtype, condition.device) for c in choices))


def _fill(call: _Call) -> Any:
    """`u[0] = value`."""
    if call.kwargs or not _ends_with_proxy(call, _FILLS) or not call.args[0].is_floating_point():
        return NotImplemented
    return call.function(*pin(call.args[:-1]), call.like(call.args[0], call.args[-1]))


def _factory(call: _Call) -> Any:
    """`torch.full_like(u, value)`."""
    if not _ends_with_proxy(call, _FACTORIES):
        return NotImplemented
    *others, value = call.args
    result = call.function(*pin(others), type(peek(value))(0), **pin(call.kwargs))
    return result.fill_(call.like(result, value)) if result.is_floating_point() else NotImplemented


def _element(call: _Call) -> Any:
    """`wavelet[step]`, as a copy. The call is traced again if it has to be the view that it is."""
    if call.name != "getitem" or len(call.tensors) != 1:
        return NotImplemented
    table, index = call.args
    if not isinstance(peek(index), numbers.Integral) or not table.ndim or not table.is_contiguous():
        return NotImplemented
    if not 0 <= index < len(table):
        return NotImplemented
    position = call.lift(index, torch.float64, table.device).long()
    element = table.index_select(0, position[None])[0]
    for tensor in (table, element):
        Recorder.view(tensor).buffer.was_copied_for_a_view = True
    return element


def _ends_with_proxy(call: _Call, positions: dict[str, int]) -> bool:
    return positions.get(call.name) == len(call.args) - 1 and type(call.args[-1]) is Proxy
