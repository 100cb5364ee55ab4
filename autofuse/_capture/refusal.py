"""The ways in which tracing stops short. None of them is an internal error."""

from __future__ import annotations

import linecache
from typing import Any, NamedTuple

LOOP = "the loop runs in Python, round the graphs of its body"
KEEPS_A_VIEW = (
    "it needs gradients, and keeps both a view and something computed from that. Keep a `.clone()`"
)
UNSETTLED = "the next iteration starts from values of other types, shapes or layouts"


class Location(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Refusal(Exception):
    """A Graph cannot hold this, or cannot be fused."""


class Split(BaseException):
    """An instruction cannot be traced, so the graph must end before it.

    Like the next one, it is no Exception, so that library code on the way does not swallow it.
    """

    def __init__(
        self,
        reason: str,
        *,
        at: int | None = None,
        runs_instruction: bool = True,
        shape_varies: bool = False,
        is_error: bool = False,
        overlap: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        #: How many instructions can be traced, if fewer than have been.
        self.at = at
        #: False if the next trace can begin with that instruction.
        self.runs_instruction = runs_instruction
        #: Whether the instruction may give a tensor of another shape on each call.
        self.shape_varies = shape_varies
        #: Whether it raised, which other values may not make it do.
        self.is_error = is_error
        #: The two values, if the cause is that they share memory.
        self.overlap = overlap
        #: Whether the cause lies in a generator, a property or the like, which cannot be paused.
        self.is_in_callback = False


class Raised(BaseException):
    """The traced code raises `error`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error
