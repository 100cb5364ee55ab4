"""Postpones Ctrl-C until a specialization has made all its writes.

The signal nearly always arrives during the kernel. Raised right after that, it would leave a field
one step ahead of the solver's Python attributes, such as its time.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds to each call
from collections.abc import Callable
from typing import Any

_pending: list[tuple[Any, ...]] = []


def _postpone(*signal_and_frame: Any) -> None:
    _pending.append(signal_and_frame)


def hold() -> Callable[..., Any] | None:
    """Start postponing. Returns the handler that `release` must put back, if any."""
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
