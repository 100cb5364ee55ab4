"""Finds the cache folders, checks that they can be trusted, and writes files to them atomically."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from autofuse._cache import permissions


class Unsafe(PermissionError):
    """A stranger could write to this cache. Entries hold executable code, so it is not used."""


def roots() -> list[Path]:
    """The cache folders, in the order of the search. New entries go into the first."""
    items = [item.strip() for item in os.environ.get("AUTOFUSE_CACHE", "").split(os.pathsep)]
    paths = [Path(os.path.expanduser(item)).absolute() for item in items if item]
    return list(dict.fromkeys(paths)) or [platformdirs.user_cache_path("autofuse")]


def listed() -> str:
    """The roots, for a message."""
    return ", ".join(map(str, roots()))


def require_safe(root: Path, folder: Path, files: Iterable[Path] = ()) -> None:
    """Raise Unsafe unless `files`, and each folder from `root` down to `folder`, can be trusted."""
    if os.name != "posix":
        return
    for path in (*_levels(root, folder), *files):
        if _is_public(path):
            raise Unsafe(f"anyone can write {path} (chmod o-w)")
    owner = root.stat()
    is_ours = owner.st_uid in (0, os.getuid()) or owner.st_gid in (os.getgid(), *os.getgroups())
    if not is_ours and any(map(_is_public, root.parents)):
        raise Unsafe("a user outside your groups made it, under a folder that anyone can write")


def make(root: Path, folder: Path) -> None:
    """Create a folder. In a cache that a group shares it is group-writable, whatever the umask."""
    root.parent.mkdir(parents=True, exist_ok=True)
    for level in _levels(root, folder):
        if not level.is_dir():
            level.mkdir(mode=0o775, exist_ok=True)
            if level != root:
                share(level)
        require_safe(root, level)


def share(path: Path) -> None:
    """If the group can write the folder around a new file or folder, give it the same rights."""
    mode = permissions.mode_without_acl(path.parent)
    # A path that inherits an ACL already has the intended rights, and `chmod` would change them.
    if os.name == "posix" and mode & stat.S_IWGRP and not permissions.has_acl(path):
        with contextlib.suppress(OSError):  # some filesystems have no owners
            os.chown(path, -1, path.parent.stat().st_gid)
            path.chmod(mode & (0o2775 if path.is_dir() else 0o664))


def create(path: Path) -> int:
    """The descriptor of a new file, or FileExistsError. This is atomic on NFS and Lustre too."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o664)
    share(path)
    return descriptor


@contextlib.contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """Write a temporary file that lookups ignore. The caller renames or links it into place."""
    partial = folder / f".{secrets.token_hex(8)}.partial"
    try:
        with open(create(partial), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def link_if_absent(partial: Path, path: Path) -> bool:
    try:
        os.link(partial, path)
    except FileExistsError:
        return False
    except OSError:  # this filesystem has no hard links, so only a Claim keeps two writers apart
        if path.exists():
            return False
        os.replace(partial, path)
    return True


def _is_public(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & stat.S_IWOTH)
    except FileNotFoundError:  # it has just been pruned
        return False


def _levels(root: Path, folder: Path) -> list[Path]:
    parts = folder.relative_to(root).parts
    return [root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
