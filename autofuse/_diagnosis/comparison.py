"""Compares the races in two caches, A and B, for `autofuse diff`.

Only the entries' JSON is read, so it does not matter which machine or release wrote them.
"""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autofuse._cache import archive, inventory
from autofuse._cache.entry import WINNER, Damaged, Entry, Newer
from autofuse._dispatch.graphs.winners import trials_of
from autofuse._errors import BadRequest
from autofuse._report import Trial

#: Two runs on one machine differ by this much, on top of the spreads within each.
_NOISE = 0.1


@dataclass(frozen=True)
class CachedRace:
    entry: Entry
    #: Equal for two races of the same kernel: the function's name, its tensors and autocast.
    #: The cache's key would not do, since it changes with Python and with torch.
    kernel: str
    trials: dict[str, Trial]
    winner: str
    #: The winner's time.
    seconds: float

    @staticmethod
    def of(entry: Entry) -> CachedRace:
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
        return CachedRace(entry, kernel, trials, winner, seconds)

    @property
    def call(self) -> str:
        return self.entry.content["call"]

    @property
    def environment(self) -> dict[str, Any]:
        """The software, hardware, thread count, torch flags and options of the race."""
        key = self.entry.key
        flags = {name: value for name, value in key.signature.items() if name != "tensors"}
        return {**key.environment, "threads": self.entry.content["threads"], **flags, **key.options}


@dataclass(frozen=True)
class TrialPair:
    """One candidate in both races. A trial is None if that race did not have the candidate."""

    name: str
    a: Trial | None
    b: Trial | None

    @property
    def ratio(self) -> float | None:
        """B's time over A's."""
        a, b = (t.seconds if t and t.status == "ok" else None for t in (self.a, self.b))
        return b / a if a and b else None

    @property
    def change(self) -> Literal["lost", "gained", "slower", "faster", "same", "untried"]:
        if not (self.a and self.b) or "skipped" in (self.a.status, self.b.status):
            return "untried"
        if not self.ratio:
            return "lost" if self.a.status == "ok" else "gained"
        margin = 1 + _NOISE + (self.a.spread or 0.0) + (self.b.spread or 0.0)
        return "slower" if self.ratio > margin else "faster" if self.ratio < 1 / margin else "same"


@dataclass(frozen=True)
class RacePair:
    """One kernel in both caches."""

    a: CachedRace
    b: CachedRace

    @property
    def ratio(self) -> float:
        """The time of B's winner over that of A's."""
        return self.b.seconds / self.a.seconds

    @property
    def candidates(self) -> list[TrialPair]:
        """The candidates that ran in at least one of the races."""
        a, b = self.a.trials, self.b.trials
        ran = [t.name for t in (*a.values(), *b.values()) if t.status == "ok"]
        return [TrialPair(name, a.get(name), b.get(name)) for name in dict.fromkeys(ran)]

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """What differs in the environment, with its values in A and in B."""
        a, b = self.a.environment, self.b.environment
        changed = {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}
        codes = self.a.entry.key.code, self.b.entry.key.code
        # With the same software, another digest of the code means that the user has edited it.
        if codes[0] != codes[1] and not changed.keys() & {"python", "torch", "autofuse"}:
            changed["code"] = codes[0][:12], codes[1][:12]
        return changed

    def distance(self) -> tuple[int, ...]:
        """Functions can share a name, and a split call has several graphs on the same tensors."""
        a, b = self.a.entry, self.b.entry
        return (
            a.key.code != b.key.code,
            a.key.options != b.key.options,
            a.parts.get("graph") != b.parts.get("graph"),
            self.a.call != self.b.call,  # in a split call, it names the graph's first line
            a.content.get("numbers") != b.content.get("numbers"),
            len(self.changes),
        )


def pair_up(a: Sequence[CachedRace], b: Sequence[CachedRace]) -> list[RacePair]:
    """Each race of B with A's most similar one, so an old entry in B cannot hide a slow new one."""
    in_a = collections.defaultdict(list)
    for race in a:
        in_a[race.kernel].append(race)
    choices = ([RacePair(old, new) for old in in_a[new.kernel]] for new in b)
    pairs = [min(each, key=RacePair.distance) for each in choices if each]
    return sorted(pairs, key=lambda pair: (pair.b.call, pair.b.entry.id))


def calls_only_in(races: Sequence[CachedRace], others: Sequence[CachedRace]) -> list[str]:
    known = {race.kernel for race in others}
    return sorted({race.kernel: race.call for race in races if race.kernel not in known}.values())


def read_races(path: Path) -> tuple[list[CachedRace], list[str]]:
    """The races in a cache folder or an archive, and why any entries were left out."""
    if path.is_file():
        with archive.opened(path) as (opened, names):
            return _read(path, {n: functools.partial(archive.entry_in, opened, n) for n in names})
    if not path.is_dir():
        raise BadRequest(f"there is no cache folder or archive {path}")
    # Newest first, so that `pair_up` takes the newest of equally similar races.
    files = sorted(inventory.entry_files(path, [WINNER]), key=lambda file: -file.stat().st_mtime)
    return _read(path, {file: functools.partial(Entry.read, file) for file in files})


def _read(
    path: Path, readers: Mapping[Any, Callable[[], Entry]]
) -> tuple[list[CachedRace], list[str]]:
    races, problems = [], []
    for name, read_entry in readers.items():
        try:
            if (entry := read_entry()).kind == WINNER:
                races.append(CachedRace.of(entry))
        except (Damaged, Newer, OSError) as error:
            problems.append(f"{name}: {error}")
    if not races:
        unread = f" that can be read ({problems[0]})" if problems else ""
        raise BadRequest(f"{path} holds no winners{unread}")
    return races, problems
