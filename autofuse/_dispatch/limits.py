"""When the numbers of a call deserve a graph of their own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from autofuse._capture.refusal import Refusal
from autofuse._capture.scalars import ScalarProgram, same_number
from autofuse._capture.survey import Found

#: For one signature: the cases that its numbers select, by branches or by pinned values.
MAX_ROUTES = 8
#: The first few values of a pinned number are raced at once, and later ones only if they recur.
VALUES_RACED_AT_ONCE = 3
SIGHTINGS_BEFORE_A_RACE = 4
#: After this many values without a race, the number counts as one that always changes.
MAX_VALUES_WATCHED = 16


def changing_numbers(numbers: Sequence[Any], earlier: Sequence[ScalarProgram]) -> list[int]:
    """A number starts as a constant, which compilers can fold, until it is seen to change."""
    return [
        index
        for index, number in enumerate(numbers)
        if any(not same_number(program.pinned.get(index), number) for program in earlier)
    ]


class Patience:
    """For one signature. It counts calls and never time, so that every run decides alike."""

    def __init__(self) -> None:
        self._sightings: Counter[str] = Counter()

    def reason_to_wait(self, programs: Sequence[ScalarProgram], numbers: Found) -> str | None:
        """Why this call should run eagerly, if it should. Refusal means all such calls should."""
        if len(programs) >= MAX_ROUTES:
            raise Refusal(f"its numbers have led to {MAX_ROUTES} different graphs")
        bound = [program.ruled_out_by_value(numbers.values) for program in programs]
        if sum(map(bool, bound)) < VALUES_RACED_AT_ONCE:
            return None
        culprits = sorted(bound[-1] or set().union(*bound))
        names = ", ".join(f"`{numbers.labels[index]}`" for index in culprits)
        reason = f"{names} keeps changing, and is used in a way that needs it constant"
        values = repr([numbers.values[index] for index in culprits])
        self._sightings[values] += 1
        if len(self._sightings) > MAX_VALUES_WATCHED:
            raise Refusal(reason)
        return reason if self._sightings[values] < SIGHTINGS_BEFORE_A_RACE else None
