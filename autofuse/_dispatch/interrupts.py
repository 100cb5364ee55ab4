"""Makes Ctrl-C wait for the end of a segment, whose writes are not in eager's order.

It would nearly always land in the kernel, and leave a field a step ahead of its clock.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each call
from collections.abc import Callable
from typing import Any

_pending: list[tuple[Any, ...]] = []


def _postpone(*signal_and_frame: Any) -> None:
    _pending.append(signal_and_frame)


def hold() -> Callable[..., Any] | None:
    """The handler that `release` must put back, if any."""
    if not callable(_signal.getsignal(_signal.SIGINT)):
        return None
    try:
        return _signal.signal(_signal.SIGINT, _postpone)
    except ValueError:  # only the main thread is ever interrupted
        return None


def is_pending() -> bool:
    return bool(_pending)


def release(handler: Callable[..., Any] | None) -> None:
    if handler:
        try:
            _signal.signal(_signal.SIGINT, handler)
            if _pending:
                handler(*_pending[-1])
        finally:
            _pending.clear()
