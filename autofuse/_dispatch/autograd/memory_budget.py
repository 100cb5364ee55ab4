"""How much memory the gradients of loops may keep: between them, a quarter of what is free."""

from __future__ import annotations

import collections
import time
import weakref

import torch

SHARE = 1 / 4
#: Asking the system for its free memory takes as long as a short loop does.
_ASK_EVERY_SECONDS = 1.0

_held: collections.Counter[torch.device] = collections.Counter()
_asked: dict[torch.device, tuple[float, int]] = {}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    from autofuse._tuning import resources

    return resources.memory()


def _available(device: torch.device) -> int:
    """What would be free if no loop held anything."""
    when, size = _asked.get(device, (-_ASK_EVERY_SECONDS, 0))
    if time.monotonic() - when >= _ASK_EVERY_SECONDS:
        _asked[device] = when, size = time.monotonic(), free_bytes(device) + _held[device]
    return size


def to_keep(device: torch.device) -> int:
    """The bytes that a loop may keep from its forward pass until its backward pass."""
    return max(int(SHARE * _available(device)) - _held[device], 0)


def to_borrow(device: torch.device) -> int:
    """The bytes that a backward pass may use while it runs."""
    return max(int(SHARE * (_available(device) - _held[device])), 0)


def count(owner: object, size: int, device: torch.device) -> None:
    """These bytes are held for as long as their owner lives."""
    _held[device] += size
    weakref.finalize(owner, _held.subtract, {device: size}).atexit = False


def is_out_of_memory(error: BaseException | None) -> bool:
    is_on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_on_host or isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError))
