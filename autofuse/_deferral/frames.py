"""Where in the user's code a call is."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from autofuse._capture import bytecode
from autofuse._capture.refusal import Location
from autofuse._deferral.reach import named_globals
from autofuse._deferral.steps import Site
from autofuse._paths import OURS, TORCH

_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__) + os.sep
_catches_exceptions = functools.lru_cache(1024)(bytecode.catches_exceptions)


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


class Frames:
    """Those below the frame that makes this object, without autofuse's own."""

    def __init__(self) -> None:
        self._outermost = id(sys._getframe(1))

    def __iter__(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._outermost:
            if not frame.f_code.co_filename.startswith(OURS):
                yield frame
            frame = frame.f_back

    def _users(self) -> Iterator[FrameType]:
        return (
            f for f in self if not f.f_code.co_filename.startswith((TORCH, contextlib.__file__))
        )

    def site(self) -> Site:
        return tuple((id(frame.f_code), frame.f_lasti) for frame in self)

    def line(self) -> Location | None:
        lines = (Location(frame.f_code.co_filename, frame.f_lineno) for frame in self._users())
        return next((line for line in lines if not _is_standard(line.file)), None)

    def may_catch(self) -> bool:
        return any(_catches_exceptions(frame.f_code) for frame in self._users())

    def variables(self) -> Iterator[Any]:
        for frame in self:
            yield from frame.f_locals.values()
            yield from named_globals(frame.f_code, frame.f_globals)
