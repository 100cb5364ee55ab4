"""Send to the tracer's function mode the calls that older torch would keep from it.

There, indexing a plain tensor and `asarray` bypass the mode, so a tensor could be read unseen. And
the argument parser rejects a proxy where it expects a number, before it asks the mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.overrides import handle_torch_function

from autofuse import _torch
from autofuse._capture.scalars import Proxy, ScalarRecorder


@functools.cache
def is_needed() -> bool:
    number: Any = ScalarRecorder([0.5], changing=[0]).stand_ins[0]
    tensor = torch.zeros(1, device="cpu")
    calls: list[Callable[[], Any]] = [
        lambda: tensor[0],
        lambda: tensor.__setitem__(0, tensor),
        lambda: torch.asarray(tensor),
        lambda: tensor.add(tensor, alpha=number),
        lambda: torch.full((), number),
    ]
    seen: list[Any] = []
    try:
        with _torch.function_mode(lambda function, args, kwargs: seen.append(function)):
            for call in calls:
                call()
    except TypeError:
        return True
    return len(seen) != len(calls)


def function(value: Any) -> Any:
    """A library callable as the traced code gets it."""
    return _through_mode(value) if type(value) is BuiltinFunctionType and is_needed() else value


def tensors(values: Iterable[torch.Tensor]) -> None:
    """Change the class of tensors that belong to the trace. Indexing then asks the mode too."""
    if is_needed():
        for tensor in values:
            tensor.__class__ = _traced_class()


@functools.cache  # so that `f is torch.sin` holds in a trace too
def _through_mode(builtin: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: handle_torch_function(builtin, (), *args, **kwargs)


@functools.cache
def _traced_class() -> type[torch.Tensor]:
    def taking_proxies(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)  # torch may hand this to the mode, which goes by its name
        def call(*args: Any, **kwargs: Any) -> Any:
            has_proxy = any(type(argument) is Proxy for argument in (*args, *kwargs.values()))
            return (_through_mode(method) if has_proxy else method)(*args, **kwargs)

        return call

    def formatted(tensor: torch.Tensor, spec: str) -> str:
        # Torch formats only its own class as a number.
        return object.__format__(tensor, spec) if tensor.ndim else format(tensor.item(), spec)

    members = {name: getattr(torch.Tensor, name) for name in dir(torch.Tensor) if name[0] != "_"}
    methods = {
        name: taking_proxies(member)
        for name, member in members.items()
        if type(member) is MethodDescriptorType
    }
    # Like a Parameter, it gives plain tensors and is no subclass to torch's operators.
    plain = vars(torch.nn.Parameter)["__torch_function__"]
    return type(
        "Tensor", (torch.Tensor,), {**methods, "__torch_function__": plain, "__format__": formatted}
    )
