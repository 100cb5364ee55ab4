"""Why a call cannot be captured, and where in the user's code."""

from __future__ import annotations

import linecache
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

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location
        #: For a refusal met while tracing, the numbers for which it would be met again.
        self.scalars: ScalarProgram | None = None

    def at(self, location: Location | None) -> Refusal:
        """This refusal, with a location unless it has a more precise one."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        return f"{self.reason} ({self.location})" if self.location else self.reason
