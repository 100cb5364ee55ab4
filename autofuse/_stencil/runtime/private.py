"""The private torch APIs that a loaded build calls. Each saves a microsecond or more a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, stride, dtype)` on the current device. It does not import Dynamo."""
    try:
        return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")
    except AttributeError:
        return lambda shape, stride, dtype: torch.empty_strided(
            shape, stride, dtype=dtype, device=device
        )


def current_device_getter() -> Callable[[], int]:
    return _C._cuda_getDevice


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to the driver's handle of its current stream."""
    return _C._cuda_getCurrentRawStream
