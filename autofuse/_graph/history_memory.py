"""Allocate the blocks in which a loop stores a value from every step, for its backward pass.

On a CPU, mapping fresh pages takes longer than a step does. So blocks are reused, and ask for huge
pages.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import mmap
from collections.abc import Iterator

import torch

from autofuse import _torch
from autofuse._graph.graph import TensorSpec

_HUGE_PAGES_FROM = 4 << 20
_spare = contextvars.ContextVar[list[torch.Tensor] | None]("spare", default=None)


@contextlib.contextmanager
def reusing() -> Iterator[list[torch.Tensor]]:
    """Yields a list. Within the context, `new_block` reuses the blocks put in that list."""
    token = _spare.set(spare := list[torch.Tensor]())
    try:
        yield spare
    finally:
        _spare.reset(token)


def new_block(count: int, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    """An uninitialised tensor with at least `count` rows, each of which has this spec."""
    spare = _spare.get() or []
    for position, block in enumerate(spare):
        if len(block) >= count and TensorSpec.of(block[0]) == spec:
            return spare.pop(position)
    spare[:] = [block for block in spare if TensorSpec.of(block[0]) != spec]
    allocate = _torch.current_allocator(device)
    block = allocate((count, *spec.shape), (spec.span, *spec.stride), spec.dtype)
    size = _torch.nbytes(block)
    if device.type == "cpu" and size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -block.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(block.data_ptr() + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return block
