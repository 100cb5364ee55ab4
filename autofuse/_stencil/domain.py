"""Simplifies index arithmetic, using the range of each loop counter.

    with i0 in 1..99      mod(i0 - 1, 100)  →  i0 - 1        clamp(i0, 0, 99)  →  i0
    with i0 in 0..99      mod(i0 - 1, 100)  stays

A *box* is a range for each axis.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from autofuse._stencil.index import (
    UNBOUNDED,
    Atom,
    Index,
    Point,
    RangeTest,
    atomic,
    congruent,
    dot,
    fixed,
    index_sum,
)

#: The first and the last position, both included.
Range = tuple[int, int]


def full_box(shape: Sequence[int]) -> list[Range]:
    return [(0, extent - 1) for extent in shape]


def bounds(index: Index, box: Sequence[Range]) -> Range:
    """A range that holds every value of the index within the box."""
    lowest = highest = index.offset
    for atom, weight in index.terms:
        low, high = _atom_bounds(atom, box)
        lowest += weight * (low if weight > 0 else high)
        highest += weight * (high if weight > 0 else low)
    return lowest, highest


def _atom_bounds(atom: Atom, box: Sequence[Range]) -> Range:
    kind, operand, parameters, _ = atom
    if kind == "axis":
        return box[parameters[0]]
    if kind == "mod":
        return 0, parameters[0] - 1
    if kind == "table":
        return min(parameters), max(parameters)
    low, high = bounds(operand, box)
    if kind == "div":
        return low // parameters[0], high // parameters[0]
    if kind == "abs":
        return max(low, -high, 0), max(-low, high)
    first, last = parameters
    return min(max(low, first), last), min(max(high, first), last)


def _holds(test: RangeTest, box: Sequence[Range]) -> bool:
    low, high = bounds(test.subject, box)
    return test.lowest <= low and high <= test.highest


class Domain:
    """A box of points. Its methods return simplified indices that are valid throughout the box."""

    def __init__(self, box: Sequence[Range]) -> None:
        self.box = list(box)
        self._substituted: dict[tuple[Point, Point], Point] = {}

    def within(self, index: Index, lowest: int, highest: int) -> bool:
        """Whether `lowest <= index <= highest` is certain at every point."""
        return _holds(RangeTest(index, lowest, highest), self.box)

    def typical(self, index: Index) -> int:
        """A value of the index, from which `div` and `mod` guess a constant quotient."""
        return bounds(index, self.box)[0]

    def decide(self, test: RangeTest) -> bool | None:
        """The outcome of the test if it is the same at every point. Otherwise None."""
        subject, lowest, highest = test
        if self.within(subject, lowest, highest):
            return True
        is_below = self.within(subject, -UNBOUNDED, lowest - 1)
        return False if is_below or self.within(subject, highest + 1, UNBOUNDED) else None

    def div(self, index: Index, divisor: int) -> Index:
        # (n·a + b) // n = a + b // n
        exact = tuple((atom, w // divisor) for atom, w in index.terms if w % divisor == 0)
        rest = Index(tuple(t for t in index.terms if t[1] % divisor), index.offset % divisor)
        quotient = self._quotient(rest, divisor)
        part = atomic("div", rest, divisor) if quotient is None else fixed(quotient)
        return index_sum((Index(exact, index.offset // divisor), part))

    def mod(self, index: Index, modulus: int) -> Index:
        index = congruent(index, modulus)
        quotient = self._quotient(index, modulus)
        if quotient is None:
            return atomic("mod", index, modulus)
        return index.shifted(-quotient * modulus)

    def _quotient(self, index: Index, divisor: int) -> int | None:
        quotient = self.typical(index) // divisor
        first = quotient * divisor
        return quotient if self.within(index, first, first + divisor - 1) else None

    def clamp(self, index: Index, lowest: int, highest: int) -> Index:
        if lowest == highest:
            return fixed(lowest)
        if self.within(index, lowest, highest):
            return index
        if self.within(index, -UNBOUNDED, lowest):
            return fixed(lowest)
        if self.within(index, highest, UNBOUNDED):
            return fixed(highest)
        return atomic("clamp", index, lowest, highest)

    def abs(self, index: Index) -> Index:
        if self.within(index, 0, UNBOUNDED):
            return index
        return index.scaled(-1) if self.within(index, -UNBOUNDED, 0) else atomic("abs", index)

    def table(self, index: Index, *entries: int) -> Index:
        index = self.clamp(index, 0, len(entries) - 1)
        return atomic("table", index, *entries) if index.terms else fixed(entries[index.offset])

    def flatten(self, point: Point, strides: Sequence[int]) -> Index:
        """The dot product of a point and strides. It simplifies n·(x // n) + x % n to x."""
        flat = dot(point, strides)
        for atom, weight in flat.terms:
            if atom.kind == "div" and weight % atom.parameters[0] == 0:
                share = weight // atom.parameters[0]
                remainder = self.mod(atom.operand, atom.parameters[0]).scaled(share)
                if remainder.terms and {(atom, weight), *remainder.terms} <= set(flat.terms):
                    digits = index_sum((Index(((atom, weight),), 0), remainder))
                    flat = index_sum((flat, digits.scaled(-1), atom.operand.scaled(share)))
        return flat

    def substitute(self, index: Index, point: Point) -> Index:
        """The index with `point[n]` in place of each counter `i<n>`."""
        if (number := index.axis) is not None:
            return point[number].shifted(index.offset)
        parts = [fixed(index.offset)]
        for (kind, operand, parameters, _), weight in index.terms:
            if kind == "axis":
                value = point[parameters[0]]
            else:
                value = getattr(self, kind)(self.substitute(operand, point), *parameters)
            parts.append(value.scaled(weight))
        return index_sum(parts)

    def substitute_all(self, indices: Point, point: Point) -> Point:
        moved = self._substituted.get((indices, point))
        if moved is None:
            moved = tuple(self.substitute(index, point) for index in indices)
            self._substituted[indices, point] = moved
        return moved

    def substitute_test(self, test: RangeTest, point: Point) -> RangeTest:
        terms, offset = self.substitute(test.subject, point)
        return RangeTest(Index(terms, 0), test.lowest - offset, test.highest - offset)


class Interior(Domain):
    """A domain that shrinks its box until the boundary checks are constant.

    A test, wrap or clamp that is constant throughout the `core`, a box well inside the grid, is
    taken as constant, and `box` shrinks to where that is true. Simplifying `mod(i0 - 1, 100)` in
    0..99, for example, gives `i0 - 1` and shrinks the box to 1..99. So read `box` and `holes` only
    after the last index has been simplified.
    """

    def __init__(self, box: Sequence[Range], core: Sequence[Range]) -> None:
        super().__init__(box)
        self.core = list(core)
        #: Thin slabs inside the box that are excluded too, such as the row of a point source.
        self.holes: list[RangeTest] = []

    def typical(self, index: Index) -> int:
        return bounds(index, self.core)[0]

    def within(self, index: Index, lowest: int, highest: int) -> bool:
        test = RangeTest(index, lowest, highest)
        if _holds(test, self.box):
            return True
        if not _holds(test, self.core) or len(involved := index.axes()) != 1:
            return False
        (number,) = involved
        (first, last), (core_first, core_last) = self.box[number], self.core[number]

        def holds_on(low: int, high: int) -> bool:
            return _holds(test, [(low, high)] * (number + 1))

        first += bisect.bisect(
            range(first, core_first), False, key=lambda x: holds_on(x, core_last)
        )
        last -= bisect.bisect(range(last, core_last, -1), False, key=lambda x: holds_on(first, x))
        self.box[number] = first, last
        return True

    def decide(self, test: RangeTest) -> bool | None:
        outcome = super().decide(test)
        number = test.subject.axis
        if outcome is not None or number is None or self.core[number] == self.box[number]:
            return outcome
        first, last = self.box[number]
        if (test.highest - test.lowest + 1) * 8 > last - first:
            return None
        if test not in self.holes:
            self.holes.append(test)
        return False


def middle(span: Range) -> Range:
    """The middle half of a range."""
    first, last = span
    margin = (last - first + 1) // 4
    return first + margin, last - margin


def interior_of(box: Sequence[Range]) -> Interior:
    return Interior(box, [middle(span) for span in box])
