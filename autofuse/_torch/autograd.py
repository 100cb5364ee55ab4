"""Autograd's edges, hooks and version counters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_autograd: Any = torch._C._autograd
_CAN_POP_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")
#: Whether the running backward pass has `retain_graph` set. None if torch cannot say.
graph_is_kept: Callable[[], bool] | None = getattr(
    _autograd, "_get_current_graph_task_keep_graph", None
)


def saves_through_hooks() -> bool:
    """Whether hooks on saved tensors are set, as they are under `checkpoint`."""
    if _CAN_POP_HOOKS:
        return _autograd._top_saved_tensors_default_hooks(True) is not None
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")  # it raises if any are set
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Remove the user's hooks, if torch can restore them, and torch.func's ban on new hooks."""
    with contextlib.ExitStack() as restore:
        if (ban := _autograd._saved_tensors_hooks_get_disabled_error_message()) is not None:
            _autograd._saved_tensors_hooks_enable()
            restore.callback(_autograd._saved_tensors_hooks_disable, ban)
        while _CAN_POP_HOOKS and (hooks := _autograd._top_saved_tensors_default_hooks(True)):
            _autograd._pop_saved_tensors_default_hooks()
            restore.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, box: list[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
        return box[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a non-leaf that needs gradients, and so may be changed in place."""
    with torch.enable_grad():
        return bare_apply(_Computed)([tensor], torch.empty(0, device="cpu", requires_grad=True))


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf that needs gradients, or a view of one. Neither may be written to."""
    return tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python code that looks for torch.func in every argument."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def gradient_edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """The node that a tensor's gradient flows into, as `next_functions` would list it."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        view: Any = tensor.view_as(tensor)
    return view.grad_fn.next_functions[0]


def backward_on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Run backward passes on the calling thread, if this torch can.

    Otherwise a GPU's backward pass runs on a thread of its own, which inherits our dispatch mode.
    """
    switch = getattr(torch.autograd, "set_multithreading_enabled", None)
    return switch(False) if switch else contextlib.nullcontext()


@functools.cache
def version_bumper() -> Callable[[Sequence[torch.Tensor]], None]:
    """A function that tells autograd that a kernel of ours has written to these tensors."""
    try:
        torch.autograd.graph.increment_version(())
    except (AttributeError, TypeError, RuntimeError):  # it is missing, or takes only one tensor
        return _write_nothing
    return torch.autograd.graph.increment_version


def _write_nothing(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.detach().as_strided((0,), (1,)).zero_()
