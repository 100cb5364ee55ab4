"""Why a call cannot be captured, and where in the user's code."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Refusal(Exception):
    """The call must run eagerly. This is an expected outcome, never an internal error."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location

    def at(self, location: Location | None) -> Refusal:
        """This refusal, with a location unless it has a more precise one."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        return f"{self.reason} ({self.location})" if self.location else self.reason
