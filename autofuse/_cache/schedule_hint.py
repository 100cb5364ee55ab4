"""Guesses the best stencil schedule for a new call: the one that won for the most similar call."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from autofuse._cache import folders
from autofuse._cache.entry import WINNER, Damaged, Entry, Newer, top_folder
from autofuse._cache.keys import Key
from autofuse._graph import codec

#: The search is kept short, because the user's first call waits for it.
_MOST_ENTRIES, _MOST_FUNCTIONS = 64, 16


def nearest_schedule(key: Key, function: str) -> str:
    """Empty if there is none. Other code of the same name counts too, as after an edit."""
    dtypes, size = _dtypes_and_size(key)
    found = []
    for entry in itertools.islice(_entries(key), _MOST_ENTRIES):
        is_alike = entry.function == function and entry.key.environment == key.environment
        if is_alike and (schedule := entry.content.get("schedule")):
            other_dtypes, other_size = _dtypes_and_size(entry.key)
            distance = (other_dtypes != dtypes, abs(math.log(other_size / size)))
            found.append((*distance, entry.key.code != key.code, schedule))
    return min(found)[-1] if found else ""


def _dtypes_and_size(key: Key) -> tuple[set[object], int]:
    specs = [codec.decode(tensor[0]) for tensor in key.signature["tensors"]]
    return {spec.dtype for spec in specs}, max([1, *(spec.numel for spec in specs)])


def _entries(key: Key) -> Iterator[Entry]:
    tops = [root / top_folder(WINNER) for root in folders.roots()]
    own = [top / key.folder.parent for top in tops]
    for folder in itertools.chain(own, (f for f in _recent(tops[0]) if f not in own)):
        for path in folder.glob("*/[!.]*.json"):
            with contextlib.suppress(Damaged, Newer, OSError):
                yield Entry.read(path)


def _recent(top: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from sorted(top.iterdir(), key=lambda f: -f.stat().st_mtime)[:_MOST_FUNCTIONS]
