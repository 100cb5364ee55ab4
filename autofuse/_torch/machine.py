"""What torch knows of the processor and the GPU."""

from __future__ import annotations

import os

import torch


def cpu_capability() -> str:
    """The vector instructions that torch uses, or else what could override the CPU's own."""
    if hasattr(torch.backends, "cpu"):
        return torch.backends.cpu.get_cpu_capability()
    return os.environ.get("ATEN_CPU_CAPABILITY", "native").upper()


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may be traced or timed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
