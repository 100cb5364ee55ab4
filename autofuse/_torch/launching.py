"""Fast ways to allocate tensors and to find the CUDA stream. Each saves a microsecond or more."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_C: Any = torch._C


def current_allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A fast `empty_strided(shape, stride, dtype)`, valid while this device is the current one."""
    try:
        return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")
    except AttributeError:
        return lambda shape, stride, dtype: torch.empty_strided(
            shape, stride, dtype=dtype, device=device
        )


def allocator(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that allocates such a tensor. It is valid while the current GPU stays the same."""
    if device.type == "cpu" or device.index == torch.cuda.current_device():
        return functools.partial(current_allocator(device), tuple(shape), tuple(stride), dtype)
    return functools.partial(torch.empty_strided, shape, stride, dtype=dtype, device=device)


def current_device_getter() -> Callable[[], int]:
    return _C._cuda_getDevice


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to the driver's handle of its current stream."""
    return _C._cuda_getCurrentRawStream
