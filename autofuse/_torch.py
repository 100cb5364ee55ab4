"""The private torch APIs that capture and dispatch rest on. None of them imports Dynamo."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
without_function_modes = _C.DisableTorchFunction
function_mode_count = _C._len_torch_function_stack
forward_ad: Any = torch.autograd.forward_ad


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """True for distinct tensors with the same type, metadata and dispatch keys as these.

    The keys include the thread's own: autocast, inference mode, tracers and dispatch modes.
    """
    return _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


def global_state_guard() -> Callable[[], bool]:
    """True while grad mode, autocast, default dtype, math flags and thread count are as now."""
    return _C._dynamo.guards.GlobalStateGuard().check


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(function_mode_count())]


def active_transform() -> str | None:
    """What is watching or changing torch's operators on this thread, if anything."""
    if _C._get_tracing_state() is not None:
        return "torch.jit.trace"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if _C._len_torch_dispatch_stack() or not all(
        type(mode) is DeviceContext for mode in function_modes()
    ):
        return "a torch mode or tracer"
    return None if _C._is_torch_function_enabled() else "a tensor subclass's operator"


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Switch off autocast and the default device, whose effects a Graph already holds."""
    with without_function_modes(), _C._DisableAutocast():
        yield


@contextlib.contextmanager
def tuning_state() -> Iterator[None]:
    """The state in which Graphs are built, loaded and checked, whatever the caller's is."""
    with plain_operators(), torch.inference_mode(False), torch.no_grad():
        yield


def dispatch_mode(handler: Callable[..., Any]) -> TorchDispatchMode:
    """A context in which every ATen call goes to `handler(operator, args, kwargs)`."""

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch imports Dynamo, which takes seconds

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(func, tuple(args), kwargs or {})

    return Mode()
