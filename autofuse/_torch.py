"""The private torch APIs that capture and dispatch rest on. None of them imports Dynamo."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
without_function_modes = _C.DisableTorchFunction
without_autocast = _C._DisableAutocast
has_storage = _C._has_storage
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


def saves_through_hooks() -> bool:
    """As under checkpointing, which needs every run of a function to save the same tensors."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be traced or timed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo may inline the function, but compiles neither a frame of it nor any frame below."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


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
    with without_function_modes(), without_autocast():
        yield


@contextlib.contextmanager
def tuning_state() -> Iterator[None]:
    """The state in which Graphs are built, loaded and checked, whatever the caller's is."""
    with plain_operators(), torch.inference_mode(False), torch.no_grad():
        yield


#: One item for each fork that led to this process. OpenMP's threads do not survive a fork, so a
#: parallel loop in the child can hang for good, where eager's small operators would not.
forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: forks.append(None))


@contextlib.contextmanager
def safe_after_fork() -> Iterator[None]:
    """In a forked process, tune on one thread and for one thread."""
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as restore:
        if forks and threads > 1:
            torch.set_num_threads(1)
            restore.callback(torch.set_num_threads, threads)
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
