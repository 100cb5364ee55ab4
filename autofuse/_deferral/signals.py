"""Keep signal handlers from seeing, or leaving behind, tensors that have yet to be filled.

Python runs a handler between any two instructions, ours included. Ctrl-C would abandon a graph,
and a handler that saves a checkpoint would save arbitrary memory.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes microseconds to name a handler
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

_NAMES = ("SIGALRM", "SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_NUMBERS = tuple(int(getattr(signal, name)) for name in _NAMES)
_racing = threading.local()


class Deferrer(Protocol):
    def is_midway(self) -> bool:
        """Whether its own code is running, with operators that wait."""

    def flush(self, cause: str) -> None: ...


class Signals:
    """Stands in for the handlers during one call."""

    def __init__(self) -> None:
        self._deferrer: Deferrer | None = None
        self._handlers: dict[int, Callable[..., Any]] = {}
        self.pending: list[tuple[int, FrameType | None]] = []

    @contextlib.contextmanager
    def held_for(self, deferrer: Deferrer) -> Iterator[None]:
        try:
            self._deferrer = deferrer
            for number in _NUMBERS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self)
            yield
        finally:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _signal.signal(number, handler)
            self._deferrer = None
            self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._handlers[number] is signal.default_int_handler and getattr(_racing, "now", False):
            raise KeyboardInterrupt
        self.pending.append((number, frame))
        self.deliver()

    def deliver(self) -> None:
        deferrer = self._deferrer
        while self.pending and not (deferrer and deferrer.is_midway()):
            number, frame = self.pending.pop(0)
            if deferrer:
                deferrer.flush("")
            self._handlers[number](number, frame)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C gets through at once. The caller has to fill the results if it does."""
    _racing.now = True
    try:
        yield
    finally:
        _racing.now = False
