"""Torch's global switches that change what a Graph computes, or how fast."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autofuse import _torch

_backends: Any = torch.backends


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses to answer once the newer per-backend switches were used
        return "high" if _backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def _cudnn_tf32() -> bool:
    try:
        return _backends.cudnn.allow_tf32
    except RuntimeError:
        return _backends.cudnn.conv.fp32_precision == "tf32"


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul_precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "fp16_reduction": _attribute(_backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _attribute(_backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "cudnn": _attribute(_backends.cudnn, "enabled"),
    "cudnn_benchmark": _attribute(_backends.cudnn, "benchmark"),
    "cudnn_deterministic": _attribute(_backends.cudnn, "deterministic"),
    "cudnn_tf32": (_cudnn_tf32, _attribute(_backends.cudnn, "allow_tf32")[1]),
}

if _torch.bf16_reduction() is None:
    del _SWITCHES["bf16_reduction"]


def current() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _SWITCHES.items()}


_CUDNN_READERS = [read for name, (read, _) in _SWITCHES.items() if name.startswith("cudnn")]


def of_cudnn() -> list[bool]:
    """The cuDNN switches, which torch's guard on global state does not check."""
    return [read() for read in _CUDNN_READERS]


@contextlib.contextmanager
def overridden(name: str, value: Any) -> Iterator[None]:
    """Set a switch within the context. The switches are global, so every thread sees the change."""
    read, write = _SWITCHES[name]
    users = read()
    write(value)
    try:
        yield
    finally:
        write(users)


def adopt(settings: dict[str, Any]) -> None:
    """Set the switches to what `current` returned, as a worker does with those of the user's
    process.
    """
    for name, (read, write) in _SWITCHES.items():
        if read() != settings[name]:
            write(settings[name])


def attention_kernels() -> list[bool]:
    """Which attention kernels are enabled. They differ in their dropout and second derivatives."""
    names = ("flash", "mem_efficient", "math", "cudnn")
    return [getattr(_backends.cuda, f"{name}_sdp_enabled", bool)() for name in names]
