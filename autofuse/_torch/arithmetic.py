"""Details of eager's arithmetic on a CPU that have changed between releases, found by trying."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _pop_mode_temporarily

from autofuse._torch.modes import plain_operators


@contextlib.contextmanager
def _unobserved() -> Iterator[torch.Tensor]:
    """Hides an experiment from any tracer. It gives a ramp that is long enough for vector code."""
    with plain_operators(), contextlib.ExitStack() as restore:
        for _ in range(torch._C._len_torch_dispatch_stack()):
            restore.enter_context(_pop_mode_temporarily())
        yield torch.linspace(-1, 1, 1000, dtype=torch.float32, device="cpu")


@functools.cache
def rounds_number_to_half(name: str, dtype: torch.dtype, device_type: str) -> bool:
    """Whether `torch.<name>(tensor, number)` rounds the number to the tensor's half precision."""
    if device_type != "cpu":
        return False
    with _unobserved() as ramp:
        function, tensor, number = getattr(torch, name), ramp.to(dtype), 0.7123
        return not torch.equal(function(tensor, number), function(tensor.float(), number).to(dtype))


@functools.cache
def lerps_negative_weights_from_start(device_type: str) -> bool:
    """Whether `lerp` picks its formula by the weight, and not by the weight's magnitude."""
    with _unobserved() as ramp:
        return device_type == "cpu" and bool(ramp.lerp(ramp + math.inf, -1.0).isinf().all())


@functools.cache
def mishandles_huge_complex(name: str, device_type: str) -> bool:
    """Whether complex `div` or `abs` gives inf or NaN for huge values, where it need not."""
    with _unobserved() as ramp:
        huge = torch.complex(ramp + 1e30, ramp)
        result = huge.abs() if name == "abs" else huge / huge + huge / (ramp + math.inf)
        return device_type == "cpu" and not result.isfinite().all()


@functools.cache
def passes_bools_as_integers() -> bool:
    """Whether `torch.ops` takes True for 1 where it expects a number, unlike torch's functions."""
    with _unobserved() as ramp:
        return torch.ops.aten.bitwise_or.Scalar(ramp > 0, True).dtype != torch.bool
