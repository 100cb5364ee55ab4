"""The tree of the sequences of operators that a function has run. A path is a program."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from autofuse._capture.refusal import Location
from autofuse._deferral.arguments import Value, leaves, without_numbers
from autofuse._deferral.functions import Function
from autofuse._deferral.probe import Outcome

#: Steps that are kept for one function. Beyond it, its calls evidently do not repeat.
MAX_STEPS = 50_000
#: An index or a constant that is new in this many segments is one that follows the time.
_SEGMENTS_WITH_A_NEW_NUMBER = 3

#: Each frame's code and position, from the operator out to the decorated function.
Site = tuple[Hashable, ...]


@dataclass(eq=False, slots=True)
class Step:
    """An operator that waits or, without a function, a tensor that enters from outside."""

    parent: Step | None = None
    values: tuple[Value, ...] = ()
    function: Function | None = None
    #: In their frozen form, with the keywords last.
    arguments: tuple[Any, ...] = ()
    keywords: tuple[str, ...] = ()
    outcome: Outcome | None = None
    #: For a write: the Value whose storage it changes.
    target: Value | None = None
    #: For new tensors, a way to allocate each. For a view, maybe a quick way to take it.
    make: Any = None
    #: The operators up to here, and the site and line of the first.
    operators: int = 0
    first_site: Site | None = None
    location: Location | None = None
    #: The Values from outside that operators have used up to here, and whether they wrote each.
    uses: dict[Value, bool] = field(default_factory=dict)
    #: What has followed: a Step, or else what to do instead of waiting.
    following: dict[Hashable, Any] = field(default_factory=dict)
    #: The programs that have ended here, by the fresh Values that were still in use.
    programs: dict[tuple[Value, ...], Any] = field(default_factory=dict)

    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves(self.arguments) if type(leaf) is Value]

    def path(self) -> list[Step]:
        steps, step = [], self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]


class Tree:
    def __init__(self) -> None:
        #: By the state of torch in which a segment began.
        self.roots: dict[Hashable, Step] = {}
        self.size = 0
        self.segments = 0
        self._numbers: dict[Hashable, tuple[set[Any], set[int]]] = {}
        self._changing: set[Hashable] = set()

    def forget(self) -> None:
        self.roots, self.size, self._numbers = {}, 0, {}

    def keeps_changing(self, site: Site, name: str, arguments: tuple[Any, ...]) -> bool:
        """Whether the numbers at this site are like a step counter, as in `trace[n] = u[i, j]`.

        A path with such a number in it would never be taken twice.
        """
        numbers = _without_values((tuple, *arguments))
        key = (site, name, without_numbers(numbers))
        if key not in self._changing:
            seen, segments = self._numbers.setdefault(key, (set(), set()))
            if numbers not in seen:
                seen.add(numbers)
                segments.add(self.segments)
            if len(segments) >= _SEGMENTS_WITH_A_NEW_NUMBER:
                self._changing.add(key)
                self.roots = {}  # or numbers that come round again would find their old paths
        return key in self._changing


def _without_values(frozen: Any) -> Any:
    if type(frozen) is tuple:
        return tuple(map(_without_values, frozen))
    return Value if type(frozen) is Value else frozen
