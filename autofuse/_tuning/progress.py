"""Tells the user, on standard error, that a call is being tuned and how that ended."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from autofuse._options import quiet


class StatusLine:
    """A spinner on a terminal. A log file gets only the line that `finish` writes."""

    def __init__(self, call: str, doing: str | None = None) -> None:
        self._call, self._doing = call, doing or f"tuning {call}:"
        self._start = time.monotonic()
        self._status = None
        if not quiet() and getattr(sys.stderr, "isatty", bool)():
            from rich.console import Console  # only here, because rich is slow to import
            from rich.live import Live
            from rich.spinner import Spinner

            self._spinner = Spinner("line")
            # Few refreshes, because drawing takes a core from the candidate that is being timed.
            self._status = Live(
                self._spinner,
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._status or contextlib.nullcontext():
            yield

    def announce(self, activity: str) -> None:
        if self._status:
            from rich.text import Text

            self._spinner.update(text=Text(f"autofuse: {self._doing} {activity}"))
            self._status.refresh()

    def finish(self, outcome: str) -> None:
        say(f"tuned {self._call} in {time.monotonic() - self._start:.0f} s: {outcome}")


def say(message: str) -> None:
    if not quiet() and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # a closed stream is not worth a crash
            # One write, so that the lines of several ranks do not mix.
            print(f"autofuse: {message}\n", end="", file=sys.stderr, flush=True)
