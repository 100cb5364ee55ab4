"""Let a changing number into a torch function as a 0-d tensor, where that gives the same result.

The tensor gets the dtype that eager would convert the number to, so promotion does not change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autofuse._capture.scalars import Proxy, peek, pin

#: Makes the 0-d tensor of a proxy, with this dtype on this device.
Lift = Callable[[Proxy, torch.dtype, torch.device], torch.Tensor]

_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide"}
_ARITHMETIC |= {"truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
_ARITHMETIC |= {"iadd", "isub", "imul", "idiv", "itruediv"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max"}
#: The keyword that scales the second operand.
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
#: The position of the fill value.
_FILLS = {"setitem": 2, "fill": 1, "masked_fill": 2}
_FACTORIES = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "as_tensor": 0}
_WIDE = (torch.float32, torch.float64)
_NARROW = (torch.float16, torch.bfloat16)


def call_with_proxies(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], lift: Lift
) -> Any:
    """Call a torch function. Proxies enter as tensors where a rule allows, and else are pinned."""
    full_name = getattr(function, "__name__", "")
    name = full_name.strip("_")

    def converted(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """For operators that raise if the number does not fit the dtype."""
        if type(value) is not Proxy:
            is_number = isinstance(value, (int, float))
            return torch.full((), value, dtype=dtype, device=device) if is_number else value
        if dtype != torch.float64 and abs(value) > torch.finfo(dtype).max:
            return converted(pin(value), dtype, device)
        return lift(value, dtype, device)

    if not any(type(argument) is Proxy for argument in (*args, *kwargs.values())):
        return function(*pin(args), **pin(kwargs))
    tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
    first = tensors[0] if tensors else None

    if (name in _ARITHMETIC or name in _COMPARISONS) and first is not None and len(args) == 2:
        if len(tensors) == 1 and not kwargs:
            dtype = torch.result_type(*map(peek, args)).to_real()
            if dtype in _WIDE:
                return function(*(a if a is first else lift(a, dtype, first.device) for a in args))
            if dtype in _NARROW and first.dtype == dtype and name in _ARITHMETIC:
                # Eager keeps the number in float32 here.
                wide = first.float()
                operands = (wide if a is first else lift(a, wide.dtype, wide.device) for a in args)
                result = function(*operands)
                return first.copy_(result) if result is wide else result.to(dtype)

    if first is not None and first.dtype in _WIDE:
        same_dtype = len(tensors) == len(args) and all(t.dtype == first.dtype for t in tensors)
        if name in _SCALED and set(kwargs) == {_SCALED[name]} and same_dtype:
            scale = converted(kwargs[_SCALED[name]], first.dtype, args[1].device)
            return function(first, args[1] * scale, *args[2:])
        if (name in _BOUNDS or name == "lerp") and "out" not in kwargs:
            return function(
                *(converted(argument, first.dtype, first.device) for argument in args),
                **{key: converted(item, first.dtype, first.device) for key, item in kwargs.items()},
            )

    if name == "where" and len(args) == 3 and not kwargs and function is torch.where:
        dtype = torch.result_type(*map(peek, args[1:]))
        if dtype.is_floating_point:
            return function(args[0], *(converted(a, dtype, args[0].device) for a in args[1:]))

    if _FILLS.get(name) == len(args) - 1 and not kwargs and args[0].is_floating_point():
        if type(args[-1]) is Proxy:
            return function(*pin(args[:-1]), converted(args[-1], args[0].dtype, args[0].device))

    if _FACTORIES.get(name) == len(args) - 1 and type(args[-1]) is Proxy:
        result = function(*pin(args[:-1]), type(peek(args[-1]))(0), **pin(kwargs))
        if result.is_floating_point():
            return result.fill_(converted(args[-1], result.dtype, result.device))

    return function(*pin(args), **pin(kwargs))
