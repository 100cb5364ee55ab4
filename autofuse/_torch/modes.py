"""The thread's state that observes or changes torch's operators: modes, tracers and autocast."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autofuse._torch.functorch import (
    are_transforms_active,
    is_under_vmap_or_grad,
    without_transforms,
)

Result = TypeVar("Result")

try:
    from torch.utils._device import DeviceContext
except ImportError:  # there is no default device
    DeviceContext = None  # type: ignore[assignment, misc]

_C: Any = torch._C
function_mode_count = _C._len_torch_function_stack
#: "cuda" after `torch.set_default_tensor_type` to a CUDA type, which no mode shows.
default_tensor_device: Callable[[], str] = _C._get_default_device
forward_ad: Any = torch.autograd.forward_ad
_tracing_state = getattr(_C, "_get_tracing_state", lambda: None)
_AUTOCAST_TAKES_A_DEVICE = hasattr(torch, "get_autocast_dtype")


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(function_mode_count())]


def default_devices() -> list[Any]:
    """The default devices that are set, with None for a function mode of any other kind."""
    of_type = [] if (kind := default_tensor_device()) == "cpu" else [kind]
    return [*of_type, *(getattr(mode, "device", None) for mode in function_modes())]


def active_transform(allows_vmap_and_grad: bool = False) -> str | None:
    """A description of the tracer, transform or mode that is active on this thread, if any."""
    if _tracing_state() is not None:
        return "torch.jit.trace"
    if are_transforms_active() and not (allows_vmap_and_grad and is_under_vmap_or_grad()):
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if _C._len_torch_dispatch_stack() or (
        function_mode_count() and not all(type(mode) is DeviceContext for mode in function_modes())
    ):
        return "a torch mode or tracer"
    return None if _C._is_torch_function_enabled() else "a tensor subclass's operator"


def autocast_dtypes() -> dict[str, torch.dtype]:
    """The autocast dtype of each device type for which autocast is on."""
    if _AUTOCAST_TAKES_A_DEVICE:
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    found = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return (
        found | {"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else found
    )


@contextlib.contextmanager
def _autocast_switched_off() -> Iterator[None]:
    on_cpu, on_gpu = torch.is_autocast_cpu_enabled(), torch.is_autocast_enabled()
    torch.set_autocast_cpu_enabled(False)
    torch.set_autocast_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cpu_enabled(on_cpu)
        torch.set_autocast_enabled(on_gpu)


@contextlib.contextmanager
def _function_modes_popped() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for _ in range(function_mode_count()):
            restore.enter_context(torch.overrides._pop_mode_temporarily())
        with _C.DisableTorchFunction():
            yield


without_autocast: Callable[[], contextlib.AbstractContextManager[Any]] = (
    _C._DisableAutocast
    if hasattr(getattr(_C, "_DisableAutocast", None), "__enter__")
    else _autocast_switched_off
)
# Before DisableTorchFunctionSubclass existed, DisableTorchFunction left modes running.
without_function_modes: Callable[[], contextlib.AbstractContextManager[Any]] = (
    _C.DisableTorchFunction
    if hasattr(_C, "DisableTorchFunctionSubclass")
    else _function_modes_popped
)


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Switch off autocast and the default device, whose effects a Graph already holds."""
    with without_function_modes(), without_autocast():
        yield


@contextlib.contextmanager
def tuning_state() -> Iterator[None]:
    """The state in which Graphs are built, loaded and checked, whatever the caller's is."""
    with without_transforms(), plain_operators(), torch.inference_mode(False), torch.no_grad():
        yield


def quietly(function: Callable[..., Result], *args: Any) -> Result:
    """Call a function, and drop the warnings that `torch.ops` would print to standard error.

    Torch prints them only if none of its Python bindings is running. A running binding collects
    them, and issues them as Python warnings when it returns. So the function runs inside
    `torch.Size`.
    """
    results = []

    def sizes() -> Iterator[int]:
        try:
            results.append(function(*args))
        finally:
            afterwards.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        yield 0

    with contextlib.ExitStack() as afterwards:
        torch.Size(sizes())  # type: ignore[arg-type]
    return results[0]


def dispatch_mode(handler: Callable[..., Any]) -> TorchDispatchMode:
    """A context in which every ATen call goes to `handler(operator, args, kwargs)`."""

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch imports Dynamo, which takes seconds

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handler(_accepting(func, args), tuple(args), kwargs or {})

    return Mode()


def _accepting(operator: Any, args: Any) -> Any:
    """The overload that accepts these arguments. Older torch reports `x | 1` as
    `bitwise_or.Tensor`.
    """
    if len(args) == 2 and type(args[1]) in (int, bool):
        packet, _, overload = operator.__name__.partition(".")
        if packet.startswith("bitwise_") and overload == "Tensor":
            return getattr(operator.overloadpacket, "Scalar", operator)
    return operator
