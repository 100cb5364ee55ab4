"""Autograd's edges, hooks and version counters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_autograd: Any = torch._C._autograd
CAN_LIFT_HOOKS = hasattr(_autograd, "_top_saved_tensors_default_hooks")
#: Whether the backward pass that is running may be followed by another. None if torch cannot say.
graph_is_kept: Callable[[], bool] | None = getattr(
    _autograd, "_get_current_graph_task_keep_graph", None
)


def saves_through_hooks() -> bool:
    """As under checkpointing, which needs every run of a function to save the same tensors."""
    if CAN_LIFT_HOOKS:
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
    """The user's are lifted, if torch can put them back, and so is torch.func's ban on others."""
    with contextlib.ExitStack() as restore:
        if (ban := _autograd._saved_tensors_hooks_get_disabled_error_message()) is not None:
            _autograd._saved_tensors_hooks_enable()
            restore.callback(_autograd._saved_tensors_hooks_disable, ban)
        while CAN_LIFT_HOOKS and (hooks := _autograd._top_saved_tensors_default_hooks(True)):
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
    """It now needs gradients, and unlike a leaf it may be changed in place."""
    with torch.enable_grad():
        return bare_apply(_Computed)([tensor], torch.empty(0, device="cpu", requires_grad=True))


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Autograd lets nothing write to those, if they need gradients."""
    return tensor.requires_grad and (tensor if tensor._base is None else tensor._base).is_leaf


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python that looks for torch.func transforms in every argument."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def gradient_edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """The node that a tensor's gradient flows into, as `next_functions` would list it."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        view: Any = tensor.view_as(tensor)
    return view.grad_fn.next_functions[0]


def backward_on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Without the switch, a GPU's backward pass has its own thread, which inherits our modes."""
    switch = getattr(torch.autograd, "set_multithreading_enabled", None)
    return switch(False) if switch else contextlib.nullcontext()


@functools.cache
def version_bumper() -> Callable[[Sequence[torch.Tensor]], None]:
    """A function that tells autograd that these tensors were written behind its back."""
    try:
        torch.autograd.graph.increment_version(())
    except (AttributeError, TypeError, RuntimeError):  # it is missing, or takes only one tensor
        return _write_nothing
    return torch.autograd.graph.increment_version


def _write_nothing(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.detach().as_strided((0,), (1,)).zero_()
