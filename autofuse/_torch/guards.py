"""The hot path's checks of tensors and of torch's state: Dynamo's in C++, or ours in Python."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse._torch.machine import bf16_reduction
from autofuse._torch.modes import active_transform, autocast_dtypes
from autofuse._torch.tensors import has_storage, is_zero_tensor

_C: Any = torch._C
_MUST_WATCH = {
    *("grad_mode", "autocast_state", "default_dtype", "num_threads", "torch_function"),
    *("deterministic_algorithms", "allow_tf32", "allow_fp16_reduce", "allow_bf16_reduce"),
}


@functools.cache
def has_native_guards() -> bool:
    """Whether Dynamo's C++ guards check all the state that we need. Early releases miss some."""
    try:
        watched = json.loads(_C._dynamo.guards.GlobalStateGuard().__getstate__())
    except (AttributeError, TypeError):
        return False
    return set(watched) >= _MUST_WATCH


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that checks for distinct tensors with the type, metadata and dispatch keys of
    these.

    The keys include the thread's own: autocast, inference mode, tracers and dispatch modes.
    """
    if has_native_guards():
        return _C._dynamo.guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        ).check
    thread, kinds = _thread_state(), list(map(type, tensors))
    metadata = list(map(_metadata, tensors))

    def check(*others: torch.Tensor) -> bool:
        # In this order, so that no mode or subclass of the user's sees us read the metadata.
        return (
            list(map(type, others)) == kinds
            and _thread_state() == thread
            and len(set(map(id, others))) == len(others)
            and list(map(_metadata, others)) == metadata
        )

    return check


def global_state_guard() -> Callable[[], bool]:
    """A function that checks grad mode, autocast, default dtype, math flags and thread count."""
    if has_native_guards():
        return _C._dynamo.guards.GlobalStateGuard().check
    state = _global_state()
    return lambda: _global_state() == state


def _metadata(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if tensor.layout != torch.strided or tensor.is_nested or not has_storage(tensor):
        return None
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_inference(),
        tensor.is_conj(),
        tensor.is_neg(),
        is_zero_tensor(tensor),
        any(getattr(tensor, "names", ())),
    )


def _thread_state() -> tuple[Any, ...]:
    # Sets of dispatch keys have no `==` of their own in older releases.
    return active_transform(), repr(_C._dispatch_tls_local_exclude_set())


def _global_state() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        autocast_dtypes(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        _C._get_deterministic_algorithms(),
        _C._get_deterministic_algorithms_warn_only(),
        _C._get_cublas_allow_tf32(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch.get_float32_matmul_precision(),
        bf16_reduction(),
    )
