"""Integer expressions of a loop's axes: where a value is read, and which branch a point takes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: Stands for the open end of a range.
UNBOUNDED = 1 << 62
#: Reshapes and reflections nest. A field is stored before its indices grow past this many atoms.
LARGEST_INDEX = 24


class Index(NamedTuple):
    """A sum of multiples of atoms, plus a constant. The terms are sorted, so equal sums compare."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    def shifted(self, distance: int) -> Index:
        return Index(self.terms, self.offset + distance)

    def scaled(self, factor: int) -> Index:
        terms = tuple((atom, weight * factor) for atom, weight in self.terms) if factor else ()
        return Index(terms, self.offset * factor)

    @property
    def size(self) -> int:
        return sum(atom.size for atom, _ in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The atom, where the index is just that plus a constant."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 else None

    @property
    def axis(self) -> int | None:
        """The axis, where the index is just that plus a constant."""
        atom = self.atom
        return atom.parameters[0] if atom and atom.kind == "axis" else None

    @property
    def interior_shift(self) -> int:
        """The shift that it is away from the boundary: -1 for `i - 1` and for `(i - 1) % n`."""
        return self.offset + sum(atom.operand.offset for atom in self.atoms()) if self.terms else 0

    def atoms(self) -> Iterator[Atom]:
        """Every atom, however deep."""
        for atom, _ in self.terms:
            yield atom
            yield from atom.operand.atoms()

    def axes(self) -> set[int]:
        return {atom.parameters[0] for atom in self.atoms() if atom.kind == "axis"}


class Atom(NamedTuple):
    """What is not a sum. `Domain` makes these, after trying to do without.

    kind    value                      parameters
    axis    a loop's counter           its number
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
    """Whether lowest <= subject <= highest."""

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
    return (*point[:number], index, *point[number + 1 :])


@functools.lru_cache(maxsize=4096)
def congruent(index: Index, modulus: int) -> Index:
    """The simplest index that leaves the same remainder, with the offset nearest to zero."""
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
