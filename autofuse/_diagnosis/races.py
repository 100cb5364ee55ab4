"""The races in a cache, whichever machine and release wrote it. Only its JSON is read."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofuse._cache import archive, inventory
from autofuse._cache.entry import WINNER, Damaged, Entry, Newer
from autofuse._dispatch.winners import trials_of
from autofuse._errors import BadRequest
from autofuse._report import Trial


@dataclass(frozen=True)
class Race:
    entry: Entry
    #: The function's name and its tensors. Digests of code differ between Pythons, and traced
    #: graphs between torches, so neither says that two races are of one kernel.
    kernel: str
    trials: dict[str, Trial]
    winner: str
    #: The winner's.
    seconds: float

    @staticmethod
    def of(entry: Entry) -> Race:
        try:
            signature, winner = entry.key.signature, entry.content["winner"]
            tensors = sorted(json.dumps(tensor[0]) for tensor in signature["tensors"])
            kernel = json.dumps([entry.function, tensors, signature["autocast"]], sort_keys=True)
            trials = {trial.name: trial for trial in trials_of(entry)}
            seconds = trials[winner].seconds
        except (KeyError, TypeError, AttributeError):
            seconds = None
        if not seconds:
            raise Damaged("it holds no timed winner")
        return Race(entry, kernel, trials, winner, seconds)

    @property
    def call(self) -> str:
        return self.entry.content["call"]

    @property
    def conditions(self) -> dict[str, Any]:
        """All that it was raced under, apart from the kernel."""
        key = self.entry.key
        switches = {name: value for name, value in key.signature.items() if name != "tensors"}
        return {
            **key.environment,
            "threads": self.entry.content["threads"],
            **switches,
            **key.options,
        }


def read(path: Path) -> tuple[list[Race], list[str]]:
    """From a folder or an archive: the races, the newest first, and why others were left out."""
    if path.is_file():
        with archive.opened(path) as (opened, names):
            readers = [(name, functools.partial(archive.entry_in, opened, name)) for name in names]
            return _races(path, readers)
    if not path.is_dir():
        raise BadRequest(f"there is no cache folder or archive {path}")
    files = sorted(inventory.entry_files(path, [WINNER]), key=lambda file: -file.stat().st_mtime)
    return _races(path, [(file, functools.partial(Entry.read, file)) for file in files])


def _races(
    path: Path, readers: Iterable[tuple[object, Callable[[], Entry]]]
) -> tuple[list[Race], list[str]]:
    races, problems = [], []
    for name, read_entry in readers:
        try:
            if (entry := read_entry()).kind == WINNER:
                races.append(Race.of(entry))
        except (Damaged, Newer, OSError) as error:
            problems.append(f"{name}: {error}")
    if not races:
        unread = f" that can be read ({problems[0]})" if problems else ""
        raise BadRequest(f"{path} holds no winners{unread}")
    return races, problems
