"""A digest of autofuse's own source, so that a correction leaves no old result in use.

Hundreds of ranks on one filesystem must not each read every file. An installer has listed their
hashes already, and a checkout keeps the digest beside its bytecode, under the same rules.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import functools
import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_SUFFIXES = (".py", ".h")


@functools.cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    return _from_installer(package) or _from_files(package)


def _from_installer(package: Path) -> str | None:
    records = list(package.parent.glob("torch_autofuse-*.dist-info/RECORD"))
    try:
        (record,) = records
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        hashes = {
            name: value
            for name, value, _ in rows
            if name.startswith(f"{package.name}/") and name.endswith(_SUFFIXES)
        }
    except (OSError, ValueError):
        return None
    is_usable = hashes and all(value.startswith("sha256=") for value in hashes.values())
    return _summary(hashes) if is_usable else None


def _from_files(package: Path) -> str:
    paths = {
        path.relative_to(package.parent).as_posix(): path
        for path in package.rglob("*")
        if path.suffix in _SUFFIXES and not path.name.startswith(".")
    }
    states = {name: path.stat() for name, path in paths.items()}
    stamp = _summary({n: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in states.items()})
    memo = package / "__pycache__" / "source-digest"
    with contextlib.suppress(OSError, ValueError):
        found, known_stamp = memo.read_text().split()
        if known_stamp == stamp:
            return found
    found = _summary({name: _wheel_hash(path.read_bytes()) for name, path in paths.items()})
    if not sys.dont_write_bytecode:
        with contextlib.suppress(OSError):
            partial = memo.with_suffix(f".{os.urandom(8).hex()}")
            partial.write_text(f"{found} {stamp}")
            partial.replace(memo)
    return found


def _wheel_hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def _summary(by_name: Mapping[str, object]) -> str:
    return hashlib.sha256(repr(sorted(by_name.items())).encode()).hexdigest()[:16]
