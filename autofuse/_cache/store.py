"""Entries as files: written by atomic rename, and checked before they are used.

An entry is a JSON file that names its larger parts, which lie beside it, by their SHA-256.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from autofuse._cache.keys import Key, digest
from autofuse._errors import WarnOnce

FORMAT = 1

_warnings = WarnOnce()


class Damaged(Exception):
    """A file is missing, or is not what was written."""


@dataclass(frozen=True)
class Entry:
    path: Path
    content: dict[str, Any]
    _parts: dict[str, str]

    def part(self, name: str) -> bytes:
        checksum = self._parts[name]
        try:
            data = self.path.with_name(f"{checksum}.{name}").read_bytes()
        except OSError as error:
            raise Damaged(str(error)) from error
        if hashlib.sha256(data).hexdigest() != checksum:
            raise Damaged(f"the {name} of {self.path} does not match its checksum")
        return data


def folders() -> list[Path]:
    """In the order in which they are searched. The first is written."""
    listed = [item.strip() for item in os.environ.get("AUTOFUSE_CACHE", "").split(os.pathsep)]
    paths = [Path(os.path.expanduser(item)).absolute() for item in listed if item]
    return paths or [platformdirs.user_cache_path("autofuse")]


def find(key: Key) -> list[Entry]:
    """The sound entries under a key. Damaged ones are passed over, and tuning replaces them."""
    entries = []
    for root in folders():
        folder = _folder(root, key)
        try:
            paths = sorted(folder.glob("*.json"))
            if paths and _is_safe(root, [*_levels(root, folder), *paths]):
                entries += [entry for path in paths if (entry := _read(path, key))]
        except OSError as error:
            _warnings.warn(root, f"cannot read the cache {root}: {error}")
    return entries


def publish(key: Key, name: str, content: dict[str, Any], parts: dict[str, bytes]) -> None:
    """Add or replace an entry. If that fails, the winner serves from memory."""
    root = folders()[0]
    folder = _folder(root, key)
    checksums = {part: hashlib.sha256(data).hexdigest() for part, data in parts.items()}
    body = {"key": dataclasses.asdict(key), "parts": checksums, "content": content}
    document = {"format": FORMAT, "checksum": digest(body), **body}
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        for level in _levels(root, folder):
            level.mkdir(mode=0o775, exist_ok=True)
            if not _is_safe(root, [level]):
                return
        for part, data in parts.items():
            _write(folder / f"{checksums[part]}.{part}", data)
        # Last, so that whoever sees the entry also finds its parts.
        _write(folder / f"{name}.json", json.dumps(document, indent=1, allow_nan=False).encode())
    except OSError as error:
        _warnings.warn(
            root, f"cannot write to the cache {root}, so later runs tune too: {error}"
        )


def _folder(root: Path, key: Key) -> Path:
    return root / f"v{FORMAT}" / key.folder


def _levels(root: Path, folder: Path) -> list[Path]:
    return [level for level in (*reversed(folder.parents), folder) if level.is_relative_to(root)]


def _read(path: Path, key: Key) -> Entry | None:
    try:
        document = json.loads(path.read_bytes())
        body = {name: document[name] for name in ("key", "parts", "content")}
        sound = document["format"] == FORMAT and document["checksum"] == digest(body)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if not sound or digest(body["key"]) != digest(dataclasses.asdict(key)):
        return None
    return Entry(path, body["content"], body["parts"])


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o664), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def _is_safe(root: Path, paths: list[Path]) -> bool:
    """Entries are executable code, so strangers must not be able to write them."""
    if os.name != "posix":
        return True
    exposed = [path for path in paths if path.stat().st_mode & stat.S_IWOTH]
    if exposed:
        _warnings.warn(
            root, f"ignoring the cache {root}: anyone can write {exposed[0]} (chmod o-w)"
        )
        return False
    owner = root.stat()
    is_ours = owner.st_uid in (0, os.getuid()) or owner.st_gid in (os.getgid(), *os.getgroups())
    if not is_ours and root.parent.stat().st_mode & stat.S_IWOTH:
        _warnings.warn(root, f"ignoring the cache {root}: another user made it, in a public folder")
        return False
    return True
