"""Exports cache entries to a zip file, and imports them from one."""

from __future__ import annotations

import contextlib
import math
import secrets
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from autofuse._cache import folders, store
from autofuse._cache.entry import (
    MAX_JSON_BYTES,
    MAX_PART_BYTES,
    TRACE,
    Damaged,
    Entry,
    Newer,
    top_folder,
)
from autofuse._errors import BadRequest

#: The limits on an archive's unpacked contents.
MAX_BYTES = 8 << 30
MAX_FILES = 1_000_000
# What zipfile raises for a corrupt or encrypted member.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@dataclass
class Merge:
    """What an import did. Traces are not counted."""

    added: int = 0
    replaced: int = 0
    kept: int = 0
    #: Each file of the archive that was left out, and why.
    newer: dict[str, str] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)


def write(entries: Iterable[Entry], target: Path) -> int:
    """Return the number of entries written, without traces. Of two duplicates the first is kept."""
    if target.exists() and not zipfile.is_zipfile(target):
        raise BadRequest(f"{target} exists and is not an archive, so it is left as it is")
    if not target.parent.is_dir():
        raise BadRequest(f"there is no folder {target.parent}")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    written: set[Path] = set()
    try:
        with zipfile.ZipFile(partial, "x", zipfile.ZIP_DEFLATED) as archive:
            for entry in entries:
                if entry.place in written:
                    continue
                for name in entry.parts:
                    if (path := entry.place.with_name(entry.file_of(name))) not in written:
                        archive.writestr(path.as_posix(), entry.part(name))
                        written.add(path)
                archive.writestr(entry.place.as_posix(), entry.to_bytes())
                written.add(entry.place)
            _check_limits(archive, target)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    traces = top_folder(TRACE)
    return sum(path.suffix == ".json" and not path.is_relative_to(traces) for path in written)


def merge(source: Path) -> Merge:
    """Add an archive's entries to the first cache.

    No file is extracted by its name. Each entry is checked, and published under its own key.
    """
    result, room = Merge(), MAX_BYTES
    with opened(source) as (archive, documents):
        for name in documents:
            try:
                entry = entry_in(archive, name)
                parts = {}
                for part in entry.parts:
                    data = _member(archive, name.with_name(entry.file_of(part)), MAX_PART_BYTES)
                    parts[part] = entry.checked(part, data)
                    room -= len(data)  # many entries can name one large part
                    if room < 0:
                        raise BadRequest(_too_large(source))
            except Newer as error:
                result.newer[str(name)] = str(error)
            except Damaged as error:
                result.damaged[str(name)] = str(error)
            else:
                _add(entry, parts, Merge() if entry.kind == TRACE else result)
    return result


@contextlib.contextmanager
def opened(source: Path) -> Iterator[tuple[zipfile.ZipFile, list[PurePosixPath]]]:
    """Open and check an archive. Yields it, with the names of its entries' JSON files."""
    try:
        archive = zipfile.ZipFile(source)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise BadRequest(
            f"{source} is cut short, or is not a zip file made by `autofuse cache export`"
        ) from None
    with archive:
        _check_limits(archive, source)
        names = [PurePosixPath(name) for name in archive.namelist()]
        for name in names:
            if name.is_absolute() or ".." in name.parts:
                raise BadRequest(f"{source} holds the path {str(name)!r}, which leads outside")
        documents = [n for n in names if n.suffix == ".json" and not n.name.startswith(".")]
        if not documents:
            raise BadRequest(f"{source} holds no entries")
        yield archive, documents


def entry_in(archive: zipfile.ZipFile, name: PurePosixPath) -> Entry:
    return Entry.parse(_member(archive, name, MAX_JSON_BYTES), Path(name))


def _add(entry: Entry, parts: dict[str, bytes], result: Merge) -> None:
    """An existing entry stays, so that results do not change, unless the new race went further."""
    ours = None
    with contextlib.suppress(Damaged, Newer, FileNotFoundError, NotADirectoryError):
        existing = Entry.read(folders.roots()[0] / entry.place)
        existing.all_parts()
        ours = existing
    if ours is None:
        store.publish(entry, parts)
        result.added += 1
    elif _progress(entry) > _progress(ours):
        store.publish(entry, parts, replacing=[ours.checksum])
        result.replaced += 1
    else:
        result.kept += 1


def _progress(entry: Entry) -> float:
    """How far a race went: 0 while candidates wait, the budget if that ran out, or else inf."""
    content = entry.content
    return content.get("exhausted_budget") or (0 if content.get("unfinished") else math.inf)


def _member(archive: zipfile.ZipFile, name: PurePosixPath, limit: int) -> bytes:
    try:
        member = archive.getinfo(str(name))
        if member.file_size > limit:
            raise Damaged(f"{name.name} is larger than {limit >> 20} MiB")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(f"{name.name} is compressed by another method than deflate")
        with archive.open(member) as file:
            return file.read(member.file_size)  # no more, even if the data inflates to more
    except KeyError:
        raise Damaged(f"{name.name} is missing") from None
    except (*_UNREADABLE, OSError, ValueError) as error:
        raise Damaged(f"{name.name} cannot be unpacked: {error}") from None


def _check_limits(archive: zipfile.ZipFile, path: Path) -> None:
    members = archive.infolist()
    if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_BYTES:
        raise BadRequest(_too_large(path))


def _too_large(path: Path) -> str:
    return (
        f"{path} unpacks to over {MAX_BYTES >> 30} GiB or {MAX_FILES:,} files, which is the limit"
    )
