"""A digest of autofuse's own code. It is part of every key, so a bug fix retires old entries."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

#: This code does not affect entries, so a change to it must not invalidate a cluster's cache.
_UNKEYED = ("_cli", "_cluster", "_diagnosis", "__main__.py", "_report.py", "_units.py")
# Parsing with `ast` would take half a second. A test checks that these patterns remove no code.
_COMMENT = re.compile(rb"(?m)^ *#(?:[: ].*)?$| {2}# .*$")
_DOCSTRING = re.compile(rb'(?:\A|(?<=:\n)) *"""(?s:.*?)"""')


def code_of(source: bytes) -> bytes:
    """The source without its comments, docstrings and blank lines."""
    lines = _DOCSTRING.sub(b"", _COMMENT.sub(b"", source)).splitlines()
    return b"\n".join(line for line in lines if line.strip())


@functools.cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """It is saved in `__pycache__`, so that hundreds of ranks need not each read every file."""
    paths = {
        name.as_posix(): path
        for path in package.rglob("[!.]*.py")
        if (name := path.relative_to(package)).parts[0] not in _UNKEYED
    }
    states = {name: path.stat() for name, path in paths.items()}
    stamp = _summary({n: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in states.items()})
    memo = package / "__pycache__" / "source-digest"
    with contextlib.suppress(OSError, ValueError):
        found, known_stamp = memo.read_text().split()
        if known_stamp == stamp:
            return found
    codes = {name: code_of(path.read_bytes()) for name, path in paths.items()}
    found = _summary({name: hashlib.sha256(code).digest() for name, code in codes.items()})
    if not sys.dont_write_bytecode:
        with contextlib.suppress(OSError):
            partial = memo.with_suffix(f".{os.urandom(8).hex()}")
            partial.write_text(f"{found} {stamp}")
            partial.replace(memo)
    return found


def _summary(by_name: Mapping[str, object]) -> str:
    return hashlib.sha256(repr(sorted(by_name.items())).encode()).hexdigest()[:16]
