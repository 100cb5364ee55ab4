"""Finds and publishes entries. A reader sees a whole entry or none, and takes no lock."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from autofuse._cache import folders
from autofuse._cache.entry import MAX_PART_BYTES, WINNER, Damaged, Entry, Newer, folder_of
from autofuse._cache.keys import Key
from autofuse._errors import WarnOnce

#: One warning for each cache folder.
warnings = WarnOnce()


def find(key: Key, kind: str = WINNER) -> list[Entry]:
    """The entries with this key in all caches. Damaged ones are skipped, until tuned again."""
    entries, roots, place = [], folders.roots(), folder_of(kind, key)
    for root in roots:
        try:
            paths = sorted(path for path in (root / place).iterdir() if path.suffix == ".json")
            folders.require_safe(root, root / place, paths)
        except (FileNotFoundError, NotADirectoryError):
            if root != roots[0] and not root.is_dir():
                warnings.warn(root, f"ignoring the cache {root}: there is no such folder")
            continue
        except OSError as error:
            warnings.warn(root, f"ignoring the cache {root}: {error}")
            continue
        for path in paths:
            with contextlib.suppress(Damaged, Newer, OSError):
                entry = Entry.read(path)
                if entry.place.parent == place:
                    entries.append(entry)
    return entries


def publish(entry: Entry, parts: Mapping[str, bytes], replacing: Collection[str] = ()) -> Entry:
    """Write an entry to the first cache, and return the entry that is now in its place.

    The first writer wins, so that all ranks use the same winner. An existing entry is replaced
    only if it is damaged, or if its checksum is in `replacing`.
    """
    if any(len(data) > MAX_PART_BYTES for data in parts.values()):
        raise OSError(f"a part of the entry is larger than {MAX_PART_BYTES >> 20} MiB")
    root = folders.roots()[0]
    path = root / entry.place
    folders.make(root, path.parent)
    for name, data in parts.items():
        with folders.staged(path.parent, data) as partial:
            os.replace(partial, path.with_name(entry.file_of(name)))
    # Last, so that whoever sees the entry also finds its parts.
    with folders.staged(path.parent, entry.to_bytes()) as partial:
        while not folders.link_if_absent(partial, path):
            try:
                existing = _intact(root, path, entry.place)
            except Newer:  # leave a later release's entry alone, and take the next file name
                path = path.with_stem(path.stem + "+")
                continue
            if existing and existing.checksum not in replacing:
                return existing
            os.replace(partial, path)
            break
    return dataclasses.replace(entry, path=path)


def publish_or_warn(
    entry: Entry, parts: Mapping[str, bytes], replacing: Collection[str] = ()
) -> Entry:
    """If the cache cannot be written, warn and let the user's program go on without it."""
    try:
        return publish(entry, parts, replacing)
    except OSError as error:
        root = folders.roots()[0]
        warnings.warn(root, f"cannot write to the cache {root}, so nothing is kept: {error}")
        return entry


def _intact(root: Path, path: Path, place: Path) -> Entry | None:
    try:
        entry = Entry.read(path)
        entry.all_parts()
        folders.require_safe(root, path.parent, [path])
    except (Damaged, FileNotFoundError, folders.Unsafe):
        return None
    return entry if entry.place == place else None
