"""Details of eager's arithmetic that depend on the release or the device, found by experiment."""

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
    """Hide an experiment from any tracer. Yields a ramp that is long enough for vectorised code."""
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


#: In float32 its square is inexact, so a fused product differs from a rounded one.
_INEXACT_ROOT = 1 + 2**-12


@functools.cache
def fuses_multiply_adds(device_type: str) -> bool:
    """Whether eager's kernels round `a + b * c` once, as in `add` with `alpha`."""
    with _unobserved() as ramp:
        x = torch.full_like(ramp, _INEXACT_ROOT, device=device_type)
        return bool(torch.add(-(x * x), x, alpha=_INEXACT_ROOT).any())


@functools.cache
def scales_first(name: str, by_one: bool, device_type: str) -> bool:
    """Whether `addcmul` or `addcdiv` applies its `value` to the first tensor, or to the result."""
    if name == "addcdiv" or not fuses_multiply_adds(device_type):
        return device_type == "cpu"
    with _unobserved() as ramp:
        x, value = torch.full_like(ramp, _INEXACT_ROOT, device=device_type), 1 if by_one else 2
        return bool(torch.addcmul(-value * (x * x), x, x, value=value).any())


@functools.cache
def inverts_divisors_in_double(device_type: str) -> bool:
    """Whether `tensor / number` on a GPU inverts the number in float64, before rounding it."""
    with _unobserved() as ramp:
        return torch.equal((x := ramp.to(device_type)) / 0.001, x * 1000)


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
def has_scalar_complex_exp(device_type: str) -> bool:
    """Whether it is a CPU on which complex `exp` is C's `cexp`. Older torch has a vector loop."""
    with _unobserved() as ramp:
        result = torch.complex(ramp + math.inf, ramp * 0).exp()
        return device_type == "cpu" and not result.imag.isnan().any()


@functools.cache
def passes_bools_as_integers() -> bool:
    """Whether `torch.ops` takes True for 1 where it expects a number, unlike torch's functions."""
    with _unobserved() as ramp:
        return torch.ops.aten.bitwise_or.Scalar(ramp > 0, True).dtype != torch.bool
