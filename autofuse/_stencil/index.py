"""Index expressions: integer functions of a loop's counters, which say where a field is read.

The counter of axis n is printed as `i<n>`. The index of `u.roll(1)` on 100 points, for example, is
`mod(i0 - 1, 100)`: one `mod` atom, whose operand is the `axis` atom i0 with the offset -1.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: Stands for infinity at the open end of a range.
UNBOUNDED = 1 << 62
#: The most atoms in an index. Chains of reshapes and reflections nest atoms without limit, so a
#: field is stored in memory before the indices that read it grow larger.
LARGEST_INDEX = 24


class Index(NamedTuple):
    """`offset` plus a weighted sum of atoms. The terms are sorted, so equal sums compare equal."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    def shifted(self, distance: int) -> Index:
        return Index(self.terms, self.offset + distance)

    def scaled(self, factor: int) -> Index:
        terms = tuple((atom, weight * factor) for atom, weight in self.terms) if factor else ()
        return Index(terms, self.offset * factor)

    @property
    def size(self) -> int:
        """The number of atoms, nested ones included."""
        return sum(atom.size for atom, _ in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The atom, if the index is one atom plus a constant. Otherwise None."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 else None

    @property
    def axis(self) -> int | None:
        """The number n, if the index is `i<n>` plus a constant. Otherwise None."""
        atom = self.atom
        return atom.parameters[0] if atom and atom.kind == "axis" else None

    @property
    def interior_shift(self) -> int:
        """The shift that it is away from the boundary: -1 for `i - 1` and for `(i - 1) % n`."""
        return self.offset + sum(atom.operand.offset for atom in self.atoms()) if self.terms else 0

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included."""
        for atom, _ in self.terms:
            yield atom
            yield from atom.operand.atoms()

    def axes(self) -> set[int]:
        return {atom.parameters[0] for atom in self.atoms() if atom.kind == "axis"}


class Atom(NamedTuple):
    """A term of an Index: a loop counter, or a function of another Index that is not linear.

    Make atoms with the methods of `Domain`, which return a simpler index where they can.

    kind    value                      parameters
    axis    a loop's counter           the number of the axis
    div     floor(operand / n)         n
    mod     operand mod n, from 0      n
    clamp   operand, kept in a range   lowest, highest
    abs     |operand|
    table   parameters[operand]        the entries
    """

    kind: str
    operand: Index
    parameters: tuple[int, ...]
    size: int


class RangeTest(NamedTuple):
    """The condition `lowest <= subject <= highest`."""

    subject: Index
    lowest: int
    highest: int


#: One index for each axis of a field.
Point = tuple[Index, ...]


def fixed(position: int) -> Index:
    return Index((), position)


ZERO = fixed(0)


def atomic(kind: str, operand: Index, *parameters: int) -> Index:
    return Index(((Atom(kind, operand, parameters, 1 + operand.size), 1),), 0)


@functools.cache
def axis(number: int) -> Index:
    return atomic("axis", ZERO, number)


def axes(rank: int) -> Point:
    """The point (i0, i1, ...), at which a field reads the element with its own index."""
    return tuple(map(axis, range(rank)))


def index_sum(indices: Iterable[Index]) -> Index:
    weights: dict[Atom, int] = {}
    offset = 0
    for index in indices:
        offset += index.offset
        for atom, weight in index.terms:
            weights[atom] = weights.get(atom, 0) + weight
    return Index(tuple(sorted(term for term in weights.items() if term[1])), offset)


def dot(point: Sequence[Index], strides: Sequence[int]) -> Index:
    return index_sum(index.scaled(stride) for index, stride in zip(point, strides, strict=True))


def replaced(point: Point, number: int, index: Index) -> Point:
    """The point with `index` on axis `number`."""
    return (*point[:number], index, *point[number + 1 :])


@functools.lru_cache(maxsize=4096)
def congruent(index: Index, modulus: int) -> Index:
    """The simplest index that equals `index` modulo `modulus`, with the offset nearest to zero."""
    parts = [fixed(index.offset)]
    for atom, weight in index.terms:
        if atom.kind == "mod" and atom.parameters[0] * weight % modulus == 0:
            parts.append(atom.operand.scaled(weight))
        else:
            parts.append(Index(((atom, weight),), 0))
    terms, offset = index_sum(parts)
    half = (modulus - 1) // 2
    kept = tuple(term for term in terms if term[1] % modulus)
    return Index(kept, (offset + half) % modulus - half)
