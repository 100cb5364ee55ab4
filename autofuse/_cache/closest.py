"""Explains a cache miss: finds the most similar entry, and says how its key differs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from autofuse._cache import folders
from autofuse._cache.entry import WINNER, Damaged, Entry, Newer, top_folder
from autofuse._cache.keys import Key
from autofuse._graph import codec

#: The most entries, and functions, to read. Every rank of a job may be searching at once.
MAX_READ = 2000
_MISSING = "absent"
OTHER_CODE = "code: the function, a helper, or a value that they read is not the same"
#: How messages spell these parts of a key.
NAMES = {"cpu": "CPU", "cpu_features": "CPU features", "gpu": "GPU", "cuda": "CUDA"}


def closest(key: Key, function: str, labels: Sequence[str]) -> tuple[Entry, list[str]] | None:
    """The entry for the same code, or else the same function name, with the fewest differences.

    `labels` are the user's names for the call's tensors.
    """
    entries = list(_entries_in(_code_folders(str(key.folder.parent))))
    if not entries:
        others = itertools.islice(_code_folders("*"), MAX_READ)
        entries = list(_entries_in(folder for folder in others if _is_for(function, folder)))
    compared = [(entry, list(differences(key, entry.key, labels))) for entry in entries]
    return min(compared, key=lambda pair: (len(pair[1]), pair[0].id), default=None)


def differences(ours: Key, theirs: Key, labels: Sequence[str]) -> Iterator[str]:
    if ours.code != theirs.code:
        yield OTHER_CODE
    here, there = ours.signature["tensors"], theirs.signature["tensors"]
    if len(here) != len(there):
        yield contrast("number of tensors", len(here), len(there))
    else:
        yield from _tensor_differences(here, there, labels)
    for part in ("signature", "options", "environment"):
        mine, other = getattr(ours, part), getattr(theirs, part)
        for name in sorted((mine.keys() | other.keys()) - {"tensors"}):
            values = _plain(mine.get(name, _MISSING)), _plain(other.get(name, _MISSING))
            if values[0] != values[1]:
                yield contrast(NAMES.get(name, name), *values)


def contrast(what: str, here: Any, there: Any) -> str:
    return f"{what}: {here} here, {there} in the entry"


def _tensor_differences(here: list[Any], there: list[Any], labels: Sequence[str]) -> Iterator[str]:
    tensors: dict[tuple[str, str, str], list[str]] = {}
    labels = [*labels, *(f"input {index}" for index in range(len(labels), len(here)))]
    for label, ours, theirs in zip(labels, map(_traits, here), map(_traits, there), strict=True):
        differing = [name for name in ours if ours[name] != theirs[name]]
        for name in differing:
            if name != "strides" or "shape" not in differing:  # a new shape implies new strides
                tensors.setdefault((name, ours[name], theirs[name]), []).append(f"`{label}`")
    for (name, *values), names in tensors.items():
        yield contrast(f"{name} of {', '.join(names)}", *values)


def _traits(tensor: list[Any]) -> dict[str, str]:
    spec = codec.decode(tensor[0])
    return {
        "shape": str(list(spec.shape)),
        "strides": str(list(spec.stride)),
        "dtype": str(spec.dtype).removeprefix("torch."),
        "device": spec.device,
    }


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _code_folders(pattern: str) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for root in folders.roots():
            yield from (root / top_folder(WINNER)).glob(pattern)


def _entries_in(code_folders: Iterable[Path]) -> Iterator[Entry]:
    paths = (path for folder in code_folders for path in folder.glob("*/*.json"))
    with contextlib.suppress(OSError):
        for path in itertools.islice(paths, MAX_READ):
            with contextlib.suppress(Damaged, Newer, OSError):
                yield Entry.read(path)


def _is_for(function: str, code_folder: Path) -> bool:
    first = next(_entries_in([code_folder]), None)
    return first is not None and first.function == function
