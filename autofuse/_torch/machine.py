"""What torch knows of the processor and the GPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

#: Whether cuBLAS may sum in bfloat16. None where torch has no such switch.
bf16_reduction: Callable[[], Any] = getattr(
    torch._C, "_get_cublas_allow_bf16_reduced_precision_reduction", lambda: None
)


def cpu_capability() -> str:
    """The vector instructions that torch uses. For older torch, the setting that overrides them."""
    if hasattr(torch.backends, "cpu"):
        return torch.backends.cpu.get_cpu_capability()
    return os.environ.get("ATEN_CPU_CAPABILITY", "native").upper()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be traced or timed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
