"""The package's exceptions and warnings."""

from __future__ import annotations

import contextlib
import sys
import textwrap
import warnings
from collections.abc import Hashable, Iterator

from autofuse._paths import OURS

_LONGEST_SUMMARY = 300


class UsersError(Exception):
    """Carries an error that eager would raise too, and for which the call is not run again."""


@contextlib.contextmanager
def raising_as_is() -> Iterator[None]:
    """An error in this block reaches the user as it is, as from a hook or a forbidden write."""
    try:
        yield
    except Exception as error:
        raise UsersError from error


class Fatal(RuntimeError):
    """The user asked for an error here, so it must not become a fallback to eager."""


class CacheMiss(Fatal):
    """AUTOFUSE_MODE is require, and no entry serves a call."""


class FallbackError(Fatal):
    """AUTOFUSE_FALLBACK is error, and something would run eagerly."""

    def __str__(self) -> str:
        call, reason = self.args
        return f"autofuse: AUTOFUSE_FALLBACK is error, and {call} is not fused: {reason}"


class MissingTool(Exception):
    """A compiler that this machine lacks. The message says what to install."""


class BadRequest(ValueError):
    """A command, or `autofuse.tune`, cannot do what was asked. The message says what to change."""


def summarise(error: BaseException) -> str:
    """One line, however long the compiler's message was."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and "TorchScript" in lines[0]:
        lines = lines[-1:]  # the cause follows a listing of the script
    return textwrap.shorten(f"{type(error).__name__}: {' '.join(lines)}", _LONGEST_SUMMARY)


class WarnOnce:
    """Warns only once for each topic, and points at the user's own line."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def forget(self) -> None:
        self._topics.clear()

    def warn(self, topic: Hashable, message: str) -> None:
        if topic in self._topics:
            return
        self._topics.add(topic)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(OURS):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"autofuse: {message}", RuntimeWarning, stacklevel=level)


class Disagreement(Exception):
    """Ranks were about to run different Graphs. Every rank raises it, and goes on eagerly."""
