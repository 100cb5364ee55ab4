"""Removes entries, and files left by killed processes. Other jobs may use the cache meanwhile."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autofuse._cache import inventory
from autofuse._cache.entry import KINDS
from autofuse._cache.inventory import Item

#: A younger file may belong to an entry that is being published.
LEFTOVER_SECONDS = 3600


@dataclass(frozen=True)
class Pruned:
    """What `plan` chose, for `carry_out` to remove."""

    items: list[Item]
    #: In the order of removal: entries before their parts.
    files: list[Path]
    bytes: int


def plan(root: Path, unwanted: Callable[[Item], bool]) -> Pruned:
    """Choose the unwanted and the damaged entries, with the parts that no other entry needs.

    In a folder with an entry that this release cannot read, all parts stay, since it may need any.
    """
    removed, needed, protected = [], set(), set()
    for item in inventory.items([root], KINDS, read_parts=True):
        if item.state == "damaged" or (item.state == "sound" and unwanted(item)):
            removed.append(item)
        elif item.state == "sound":
            needed.update(_files(item))
        else:
            protected.add(item.path.parent)
    parts = {path for item in removed for path in _files(item)[1:]}
    entries = [item.path for item in removed]
    unused = [
        path
        for folder in inventory.key_folders(root)
        if folder not in protected
        for path in folder.iterdir()
        if path not in needed and path.suffix != ".json" and (path in parts or _is_leftover(path))
    ]
    listed = [item for item in removed if item.is_listed]
    return Pruned(listed, entries + unused, sum(map(_size, entries + unused)))


def carry_out(root: Path, pruned: Pruned) -> None:
    for path in pruned.files:
        path.unlink(missing_ok=True)
    emptied = {path.parent for path in pruned.files}
    for folder in inventory.key_folders(root):
        with contextlib.suppress(OSError):  # it is not empty
            if folder in emptied or _age(folder) > LEFTOVER_SECONDS:
                folder.rmdir()
                folder.parent.rmdir()


def _files(item: Item) -> list[Path]:
    entry = item.entry
    parts = [item.path.with_name(entry.file_of(name)) for name in entry.parts] if entry else []
    return [item.path, *parts]


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _is_leftover(path: Path) -> bool:
    try:
        return _age(path) > LEFTOVER_SECONDS and not path.is_dir()
    except FileNotFoundError:
        return False


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0
