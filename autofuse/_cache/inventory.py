"""Lists all entries of a cache, including broken ones, for the `autofuse cache` commands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autofuse._cache import folders
from autofuse._cache.entry import KINDS, LISTED, Damaged, Entry, Newer, top_folder

State = Literal["sound", "damaged", "newer", "unsafe", "unreadable"]


@dataclass(frozen=True)
class Item:
    """One entry's JSON file, and whether the entry can be used."""

    path: Path
    state: State
    #: None if its JSON could not be used.
    entry: Entry | None = None
    problem: str | None = None

    @property
    def is_listed(self) -> bool:
        return self.state != "sound" or self.entry is None or self.entry.kind in LISTED

    def is_named(self, name: str) -> bool:
        """Whether `name` is its function's name, or the first four or more digits of its id."""
        entry = self.entry
        return entry is not None and (
            name == entry.function or (len(name) >= 4 and entry.id.startswith(name.lower()))
        )


def key_folders(root: Path, kinds: Iterable[str] = KINDS) -> list[Path]:
    """Links are not followed, so that pruning stays inside the cache."""
    found = (path for kind in kinds for path in (root / top_folder(kind)).glob("*/*"))
    return sorted(p for p in found if p.is_dir() and not (p.is_symlink() or p.parent.is_symlink()))


def entry_files(root: Path, kinds: Iterable[str]) -> Iterator[Path]:
    for folder in key_folders(root, kinds):
        yield from sorted(folder.glob("[!.]*.json"))


def items(
    roots: Iterable[Path], kinds: Iterable[str] = LISTED, *, read_parts: bool = False
) -> Iterator[Item]:
    for root in roots:
        for path in entry_files(root, kinds):
            yield _examine(root, path, read_parts)


def _examine(root: Path, path: Path, read_parts: bool) -> Item:
    entry = None
    try:
        folders.require_safe(root, path.parent, [path])
        entry = Entry.read(path)
        if root / entry.place.parent != path.parent:
            raise Damaged("it is in another key's folder")
        if read_parts:
            entry.all_parts()
    except Damaged as error:
        return Item(path, "damaged", entry, str(error))
    except Newer as error:
        return Item(path, "newer", None, str(error))
    except OSError as error:
        state: State = "unsafe" if isinstance(error, folders.Unsafe) else "unreadable"
        return Item(path, state, entry, str(error))
    return Item(path, "sound", entry)
