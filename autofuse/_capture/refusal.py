"""Why a call cannot be captured, and where in the user's code."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator
from typing import NamedTuple

from autofuse._capture.scalars import ScalarProgram


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Refusal(Exception):
    """The call must run eagerly. This is an expected outcome, never an internal error."""

    #: Whether another call with the same signature might not be refused.
    may_depend_on_data = False
    #: Whether the cause is Python that has to run, around which there may be graphs to fuse.
    needs_python = False
    #: The position among the survey's objects of a list or dict that the call changes.
    changed_container: int | None = None

    def __init__(
        self, reason: str, location: Location | None = None, scalars: ScalarProgram | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location
        #: For a refusal met while tracing, the numbers for which it would be met again.
        self.scalars = scalars

    def at(self, location: Location | None) -> Refusal:
        """This refusal, with a location unless it has a more precise one."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        return f"{self.reason} ({self.location})" if self.location else self.reason


class Raised(Refusal):
    """The function raised while it was traced. Run eagerly, it will most likely raise again."""

    may_depend_on_data = True


class NotWhole(Exception):
    """Dynamo would split this call. None of it has run."""


@contextlib.contextmanager
def about_python() -> Iterator[None]:
    """Marks the refusals raised within as caused by what the function's Python does."""
    try:
        yield
    except Refusal as refusal:
        refusal.needs_python = not refusal.may_depend_on_data
        raise
