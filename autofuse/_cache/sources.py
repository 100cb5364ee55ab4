"""A digest of the code that makes cache entries, so that a correction leaves no old one in use."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

#: They decide nothing about an entry, so a change to them must not empty a cluster's cache.
_UNKEYED = ("_cli", "_cluster", "_diagnosis", "__main__.py", "_report.py", "_units.py")
# Parsing would take half a second. A test checks that these remove no more than parsing does.
_COMMENT = re.compile(rb"(?m)^ *#(?:[: ].*)?$| {2}# .*$")
_DOCSTRING = re.compile(rb'(?:\A|(?<=:\n)) *"""(?s:.*?)"""')


def code_of(source: bytes) -> bytes:
    """Without comments, docstrings and blank lines."""
    lines = _DOCSTRING.sub(b"", _COMMENT.sub(b"", source)).splitlines()
    return b"\n".join(line for line in lines if line.strip())


@functools.cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """Hundreds of ranks must not each read every file, so it is kept beside the bytecode."""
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
