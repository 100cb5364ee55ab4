"""The same kernels in two caches, A and B: what changed around them, and what that did."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from autofuse._diagnosis.races import Race
from autofuse._report import Trial

Change = Literal["lost", "gained", "slower", "faster", "same", "untried"]

#: Two runs on one machine differ by this much, on top of the spreads within each.
_NOISE = 0.1


@dataclass(frozen=True)
class Candidate:
    name: str
    #: None if it was not among that race's candidates.
    a: Trial | None
    b: Trial | None

    @property
    def ratio(self) -> float | None:
        """B's time over A's."""
        a, b = (t.seconds if t and t.status == "ok" else None for t in (self.a, self.b))
        return b / a if a and b else None

    @property
    def change(self) -> Change:
        if self.a and self.b and self.ratio:
            margin = 1 + _NOISE + (self.a.spread or 0.0) + (self.b.spread or 0.0)
            return (
                "slower" if self.ratio > margin else "faster" if self.ratio < 1 / margin else "same"
            )
        if any(trial is None or trial.status == "skipped" for trial in (self.a, self.b)):
            return "untried"
        return "lost" if self.a and self.a.status == "ok" else "gained"


@dataclass(frozen=True)
class Pair:
    a: Race
    b: Race

    @property
    def ratio(self) -> float:
        """Of the winners' times, which is what a program sees."""
        return self.b.seconds / self.a.seconds

    @property
    def candidates(self) -> list[Candidate]:
        """Those that ran in at least one of the races."""
        a, b = self.a.trials, self.b.trials
        ran = [t.name for t in (*a.values(), *b.values()) if t.status == "ok"]
        return [Candidate(name, a.get(name), b.get(name)) for name in dict.fromkeys(ran)]

    @property
    def conditions(self) -> dict[str, tuple[Any, Any]]:
        """Those that differ."""
        a, b = self.a.conditions, self.b.conditions
        changed = {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}
        digests = self.a.entry.key.code, self.b.entry.key.code
        if digests[0] != digests[1] and not changed.keys() & {"python", "torch", "autofuse"}:
            changed["code"] = digests[0][:12], digests[1][:12]  # so it is the user's that changed
        return changed


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    #: The kernels that the other cache lacks.
    only_in_a: list[Race]
    only_in_b: list[Race]

    def failures(self, percent: float) -> list[str]:
        slowed = [
            f"{pair.b.call} is {pair.ratio - 1:.1%} slower"
            for pair in self.pairs
            if pair.ratio > 1 + percent / 100
        ]
        # A function that now falls back to eager leaves no entry, and is the worst case of all.
        return slowed + [f"{race.call} has no winner in B" for race in self.only_in_a]


def compare(a: Sequence[Race], b: Sequence[Race]) -> Comparison:
    """Every race of B meets the most similar of A's, so that none can hide behind an older one."""
    in_a = collections.defaultdict(list)
    for race in a:
        in_a[race.kernel].append(race)
    pairs = [
        min((Pair(earlier, race) for earlier in in_a[race.kernel]), key=_distance)
        for race in b
        if race.kernel in in_a
    ]
    return Comparison(
        sorted(pairs, key=lambda pair: (pair.b.call, pair.b.entry.id)),
        _without(a, b),
        _without(b, a),
    )


def _without(races: Sequence[Race], others: Sequence[Race]) -> list[Race]:
    known = {race.kernel for race in others}
    alone = {race.kernel: race for race in races if race.kernel not in known}
    return sorted(alone.values(), key=lambda race: race.call)


def _distance(pair: Pair) -> tuple[bool, bool, bool, int]:
    """Functions can share a name, and one function can have several entries."""
    a, b = pair.a.entry, pair.b.entry
    return (
        a.key.code != b.key.code,
        a.key.options != b.key.options,
        a.content.get("numbers") != b.content.get("numbers"),
        len(pair.conditions),
    )
