"""Find the line of the user's own code that a message should name.

Python code is of three kinds here: the user's own, installed packages that compute with tensors
(a solver, or `torch.nn`'s modules), and all other libraries. The first two are *tensor code*.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import torch

from autofuse._paths import OURS, TORCH


@functools.cache
def package_of(file: str) -> str | None:
    """The installed package that a file belongs to, or "python" for the standard library."""
    parts = PurePath(file).parts
    for folder in ("site-packages", "dist-packages"):
        if folder in parts[:-1]:
            return parts[parts.index(folder) + 1].removesuffix(".py")
    return "python" if file.startswith(("<frozen", os.path.dirname(os.__file__) + os.sep)) else None


def is_users_code(file: str) -> bool:
    return package_of(file) is None and not file.startswith((TORCH, *OURS))


@functools.cache
def is_tensor_code(file: str) -> bool:
    """Whether the file is the user's, a module of torch.nn, or in a package that uses torch."""
    if file.startswith(TORCH):
        return file.startswith(os.path.join(TORCH, "nn", "modules"))
    if (package := package_of(file)) is None:
        return True
    modules = (m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package)
    return any(getattr(module, "__dict__", {}).get("torch") is torch for module in modules)


class Location(NamedTuple):
    """A line of the user's code or of an installed solver."""

    file: str
    line: int
    function: str
    #: For a line of an installed solver, the user's own line that led to it.
    caller: Location | None = None

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        here = f"`{self.function}` at {self.file}:{self.line}" + (f": {text}" if text else "")
        return f"{self.caller}; inside {here}" if self.caller else f"in {here}"


def innermost_source(stack: Sequence[Location]) -> Location | None:
    """The last entry of a call stack that is in the user's code or in an installed solver."""
    readable = [
        e for e in stack if is_tensor_code(e.file) and not e.file.startswith((TORCH, *OURS))
    ]
    # The methods of a dataclass are generated, and have no file to look at.
    in_files = [each for each in readable if each.file != "<string>"]
    return next(reversed(in_files or readable), None)


def locate(stack: Sequence[Location]) -> Location | None:
    """The place to report for a traced call stack, which is given outermost call first.

    If the decorated function is itself a library's, the user's line is the one that called it.
    """
    place = innermost_source(stack)
    if place and is_users_code(place.file):
        return place
    running = traceback.walk_stack(sys._getframe())
    callers = [Location(f.f_code.co_filename, line, f.f_code.co_name) for f, line in running]
    users = innermost_source([e for e in (*reversed(callers), *stack) if is_users_code(e.file)])
    return place._replace(caller=users) if place else users
