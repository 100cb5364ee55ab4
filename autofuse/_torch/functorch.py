"""torch.func's transforms, and the wrapped tensors that a function sees under them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_functorch: Any = torch._C._functorch
_CAN_POP = hasattr(_functorch, "pop_dynamic_layer_stack") and hasattr(torch, "func")
are_transforms_active = torch._C._are_functorch_transforms_active


def is_under_vmap_or_grad() -> bool:
    """Whether transforms are active, and all of them are `vmap` or `grad`."""
    if not (_CAN_POP and are_transforms_active()):
        return False
    kinds = _functorch.TransformType.Vmap, _functorch.TransformType.Grad
    return all(each.key() in kinds for each in _functorch.get_interpreter_stack())


@contextlib.contextmanager
def without_transforms() -> Iterator[None]:
    """Suspend all active transforms, so that operators run as they do outside them."""
    popped = []
    try:
        while _CAN_POP and are_transforms_active():
            popped.append(_functorch.pop_dynamic_layer_stack())
        yield
    finally:
        while popped:
            _functorch.push_dynamic_layer_stack(popped.pop())


def _is_wrapped(tensor: torch.Tensor) -> bool:
    return _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor)


def unwrap_if_dead(value: Any) -> Any:
    """Unwrap a tensor whose transform has ended, as in the function that `vjp` returns."""
    return _functorch.unwrap_if_dead(value) if torch.is_tensor(value) else value


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Whether the tensor needs gradients at any level. A batched tensor's flag is always False."""
    while not tensor.requires_grad and _is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def first_sample(tensor: torch.Tensor) -> torch.Tensor:
    """A plain view of a wrapped tensor: under `vmap`, of the first sample of its batch."""
    if not _is_wrapped(tensor):
        return tensor
    axes = []
    while _is_wrapped(tensor):
        if _functorch.is_batchedtensor(tensor):
            axes.append(_functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    with without_transforms():
        for axis in reversed(axes):
            tensor = tensor.select(axis, 0)
    return tensor
