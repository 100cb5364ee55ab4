"""Details of eager's arithmetic that have changed between releases."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch.utils._python_dispatch import _pop_mode_temporarily

from autofuse._torch.modes import plain_operators


@functools.cache
def rounds_number_to_half(name: str, dtype: torch.dtype, device_type: str) -> bool:
    """Whether `torch.<name>(tensor, number)` rounds the number to the tensor's half precision."""
    if device_type != "cpu":
        return False
    with plain_operators(), contextlib.ExitStack() as restore:
        for _ in range(torch._C._len_torch_dispatch_stack()):  # a tracer must not record this
            restore.enter_context(_pop_mode_temporarily())
        function, number = getattr(torch, name), 0.7123
        tensor = torch.linspace(-1, 1, 1000, dtype=torch.float32, device="cpu").to(dtype)
        return not torch.equal(function(tensor, number), function(tensor.float(), number).to(dtype))
