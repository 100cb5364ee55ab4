"""The names in one kernel's text: its parameters, tiles, tables and indices.

Axis n of the loop is `i<n>`, and its block starts at `b<n>`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autofuse import _torch
from autofuse._stencil.domain import Domain, Range, bounds
from autofuse._stencil.emit.scalars import STORED_TYPES, TYPES
from autofuse._stencil.expression import Expr, Field, dense_strides
from autofuse._stencil.index import Atom, Index, Point, Test, axis
from autofuse._stencil.planning.blocks import Halo, padded
from autofuse._stencil.planning.kernel import Tile
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.packs import Pack, packs

#: Stands for the kernel's name until kernels with the same text have been merged.
NAME = "KERNEL"
_LANES = 8
#: GCC reads neighbours along a known stride by loading all that lies between them, and shuffling.
#: From about this stride that is slower than one element at a time, to run and to compile.
_LONG_STRIDE = 32


@dataclass
class KernelCode:
    text: str
    #: The fields whose tensors it takes, and then the Graph values that it takes as doubles.
    buffers: list[Field]
    scalars: list[int]
    written: set[Field]
    #: What the target's runtime needs in order to start it.
    launch: dict[str, Any]
    #: Whether every address lies within its tensor or table, at all points of its loop.
    is_in_bounds: bool


class Symbols:
    def __init__(
        self,
        nest: Nest,
        layouts: Layouts,
        block: Sequence[int],
        slides: bool = False,
        hides_strides: bool = False,
    ) -> None:
        self._nest, self._layouts, self._block = nest, layouts, block
        #: Whether each tile is a ring of a few slices, and not the whole block.
        self.slides = slides
        self._hides_strides = hides_strides
        self._strides: dict[int, str] = {}
        self._buffers: dict[Field, str] = {}
        self._written: set[Field] = set()
        self._alignments: dict[Field, int] = {}
        self._scalars: dict[int, str] = {}
        self._tables: dict[tuple[int, ...], str] = {}
        self._tiles = {tile: f"tile{number}" for number, tile in enumerate(nest.tiles)}
        #: No index or address that has been printed is larger, nor is any part of one.
        self.largest = 0
        self._is_in_bounds = True
        self._guards: Sequence[Test] = ()
        self._invariants: dict[str, str] | None = None
        self._gathered: dict[tuple[str, str], str] | None = None

    def code(self, lines: Sequence[str], launch: dict[str, Any]) -> KernelCode:
        text = "\n".join(lines)
        return KernelCode(
            text,
            list(self._buffers),
            list(self._scalars),
            self._written,
            launch,
            self._is_in_bounds,
        )

    def parameters(self) -> list[tuple[str, str]]:
        """The type and the name of each."""
        pointers = []
        for field, name in self._buffers.items():
            qualifier = "" if field in self._written else "const "
            pointers.append((f"{qualifier}{STORED_TYPES[field.dtype]}* __restrict__", name))
        return pointers + [("double", name) for name in self._scalars.values()]

    def fresh_buffers(self) -> list[tuple[Field, str]]:
        """Those that were allocated for this kernel to fill."""
        return [(f, name) for f, name in self._buffers.items() if f in self._written and f.body]

    def is_in_place(self, target: Expr) -> bool:
        return target.op == "load" and self._layouts[target.detail[0]].owner.body is None

    def tables(self) -> list[str]:
        return [
            f"static const long long {name}[] = {{{', '.join(map(str, entries))}}};"
            for entries, name in self._tables.items()
        ]

    def hidden_strides(self) -> list[str]:
        return [f"const Index {name} = hidden({size});" for size, name in self._strides.items()]

    def tile_arrays(self, spare: Sequence[int] = ()) -> list[str]:
        """Declarations. `spare` is a step along each axis by which a loop may overshoot."""
        arrays = []
        for tile, name in self._tiles.items():
            shape = self._tile_shape(tile)
            extra = sum(map(math.prod, zip(spare, dense_strides(shape), strict=False)))
            arrays.append(f"{TYPES[tile.field.dtype]} {name}[{math.prod(shape) + extra}];")
        return arrays

    def _tile_halo(self, tile: Tile) -> Halo:
        *outer, (low, high) = self._nest.halos[self._nest.tiles[tile]]
        if self.slides:  # A ring has room to start each row, and the block's part, on a vector.
            low, high = low - low % _LANES, high + -(self._block[-1] + high) % _LANES
        return (*outer, (low, high))

    def _tile_shape(self, tile: Tile) -> list[int]:
        shape = padded(self._block, self._tile_halo(tile))
        return [self._nest.slices(tile), *shape[1:]] if self.slides else shape

    def _tile_element(self, tile: Tile, point: Point) -> str:
        shape, halo = self._tile_shape(tile), self._tile_halo(tile)
        offsets = [index.offset - low for index, (low, _) in zip(point, halo, strict=True)]
        counters = [f"(i{n} - b{n})" for n in range(len(shape))]
        if self.slides:
            counters[0] = self._hoisted(f"(i0 - b0 + {offsets[0]}) % {shape[0]}", point[0])
            offsets[0] = 0
        strides = dense_strides(shape)
        offset = sum(distance * stride for distance, stride in zip(offsets, strides, strict=True))
        return f"{self._tiles[tile]}[{_sum(list(zip(counters, strides, strict=True)), offset)}]"

    @contextlib.contextmanager
    def hoisting(self) -> Iterator[dict[str, str]]:
        """Collects names for what does not vary along the fastest axis, by their expressions.

        A compiler that meets a wrap or a test inside a loop may give up on vectorising it.
        """
        self._invariants = {}
        yield self._invariants
        self._invariants = None

    def _hoisted(self, text: str, index: Index) -> str:
        if self._invariants is None or len(self._block) - 1 in index.axes():
            return text
        return self._invariants.setdefault(text, f"r{len(self._invariants)}")

    @contextlib.contextmanager
    def gathering(self) -> Iterator[dict[tuple[str, str], str]]:
        """Collects names for what wraps or branches along the fastest axis, by type and expression.

        Each is an array with an element for each `lane`, which leaves a loop that vectorises.
        """
        self._gathered = {}
        yield self._gathered
        self._gathered = None

    def _in_lanes(self, kind: str, text: str) -> str:
        if self._gathered is None:
            return text
        return self._gathered.setdefault((kind, text), f"g{len(self._gathered)}") + "[lane]"

    def is_scattered(self, expr: Expr, domain: Domain) -> bool:
        """Whether the elements that it stands for along a row are unevenly spaced."""
        terms = self._layouts.address(expr, domain)[1].terms if expr.op == "load" else ()
        return any(len(self._block) - 1 in atom.operand.axes() for atom, _ in terms)

    def condition(self, test: Test, domain: Domain) -> str:
        """One expression and not a chain of them, which would be a jump in a vector loop."""
        sides = self.test(test, domain)
        text = " & ".join(f"({side})" for side in sides) if len(sides) > 1 else "".join(sides)
        if text and len(self._block) - 1 in test.subject.axes():
            return self._in_lanes("int", text)
        return self._hoisted(text or "true", test.subject)

    def scalar(self, value: int) -> str:
        return self._scalars.setdefault(value, f"s{len(self._scalars)}")

    def element(self, expr: Expr, domain: Domain, is_written: bool = False) -> str:
        """The array element that a load or a tile stands for."""
        if expr.op == "tile":
            return self._tile_element(*expr.detail)
        self._check_address(expr, domain)
        text = self._in_memory(*self._layouts.address(expr, domain), domain, is_written)
        if self._gathered is not None and self.is_scattered(expr, domain):
            return self._in_lanes(STORED_TYPES[expr.dtype], text)
        return text

    def packs(self, loads: Iterable[Expr], domain: Domain, lanes: int) -> list[Pack]:
        return packs(loads, self._layouts, domain, lanes) if lanes > 1 else []

    def pack(self, pack: Pack, domain: Domain, is_written: bool = False) -> tuple[str, str]:
        """Its type, and the memory that it stands for."""
        owner, address, elements = pack
        for element in elements:
            self._check_address(element, domain)
        size = len(elements) * _torch.itemsize(owner.dtype)
        self._alignments[owner] = max(size, self._alignments.get(owner, 0))
        kind = f"Pack<{STORED_TYPES[owner.dtype]}, {len(elements)}>"
        first = self._in_memory(owner, address, domain, is_written)
        return kind, f"*({'' if is_written else 'const '}{kind}*)&{first}"

    def alignment_tests(self) -> list[str]:
        """What the packs so far require of the pointers."""
        return [
            f"(unsigned long long){self._buffers[owner]} % {size} == 0"
            for owner, size in self._alignments.items()
        ]

    def _in_memory(self, owner: Field, address: Index, domain: Domain, is_written: bool) -> str:
        name = self._buffers.setdefault(owner, f"p{len(self._buffers)}")
        self._written.update([owner] if is_written else [])
        return f"{name}[{self.index(address, domain, self._hides_strides)}]"

    @contextlib.contextmanager
    def guarded(self, tests: Sequence[Test]) -> Iterator[None]:
        """For what is printed under an `if` of these."""
        self._guards = tests
        yield
        self._guards = ()

    def _check_address(self, load: Expr, domain: Domain) -> None:
        owner, address = self._layouts.address(load, domain)
        steps = zip(owner.shape, self._layouts[owner].stride, strict=True)
        last = sum((extent - 1) * step for extent, step in steps) if owner.numel else -1
        self._require_within(address, last, domain)

    def _require_within(self, index: Index, last: int, domain: Domain) -> None:
        box = list(domain.box)
        for subject, lowest, highest in self._guards:
            if (n := subject.axis) is not None:
                box[n] = (
                    max(box[n][0], lowest - subject.offset),
                    min(box[n][1], highest - subject.offset),
                )
        low, high = bounds(index, box)
        self._is_in_bounds &= 0 <= low <= high <= last or any(a > b for a, b in box)

    def index(self, index: Index, domain: Domain, hides_stride: bool = False) -> str:
        extremes = (bounds(Index((term,), 0), domain.box) for term in index.terms)
        reach = abs(index.offset) + sum(max(-low, high) for low, high in extremes)
        self.largest = max(self.largest, reach, *(abs(weight) for _, weight in index.terms), 0)
        ((fastest, _),) = axis(len(self._block) - 1).terms
        terms = []
        for atom, weight in sorted(index.terms, key=lambda term: -abs(term[1])):
            text = self._atom(atom, domain)
            if hides_stride and atom == fastest and abs(weight) >= _LONG_STRIDE:
                stride = self._strides.setdefault(abs(weight), f"w{len(self._strides)}")
                text, weight = f"{text} * {stride}", weight // abs(weight)
            terms.append((text, weight))
        return _sum(terms, index.offset)

    def _atom(self, atom: Atom, domain: Domain) -> str:
        kind, operand, parameters, _ = atom
        if kind == "axis":
            return f"i{parameters[0]}"
        return self._hoisted(self._function(atom, domain), operand)

    def _function(self, atom: Atom, domain: Domain) -> str:
        kind, operand, parameters, _ = atom
        self.largest = max(self.largest, *map(abs, parameters), 0)
        text = self.index(operand, domain)
        if kind == "table":
            self._require_within(operand, len(parameters) - 1, domain)
            return (
                f"(Index){self._tables.setdefault(parameters, f'table{len(self._tables)}')}[{text}]"
            )
        if kind == "abs":
            return f"magnitude({text})"
        if kind == "clamp":
            return f"clamp({text}, {parameters[0]}, {parameters[1]})"
        (n,), (low, high) = parameters, bounds(operand, domain.box)
        if kind == "mod" and -n <= low and high < 2 * n:
            return f"wrap({text}, {n})"
        if low >= 0:
            return f"(({text}) {'/' if kind == 'div' else '%'} {n})"
        return f"{'floor_divide' if kind == 'div' else 'modulo'}<Index>({text}, {n})"

    def test(self, test: Test, domain: Domain) -> list[str]:
        """The comparisons that the domain does not imply."""
        text, (low, high) = self.index(test.subject, domain), bounds(test.subject, domain.box)
        if test.lowest == test.highest:
            return [f"{text} == {test.lowest}"]
        sides = [f"{text} >= {test.lowest}"] * (low < test.lowest)
        return sides + [f"{text} <= {test.highest}"] * (high > test.highest)

    def inside(self, box: Sequence[Range], holes: Sequence[Test], domain: Domain) -> list[str]:
        """The conditions under which a point of the domain is in a box and in none of its holes."""
        sides = (self.test(Test(axis(n), *span), domain) for n, span in enumerate(box))
        misses = (f"!({' && '.join(self.test(hole, domain)) or 'true'})" for hole in holes)
        return [*(part for side in sides for part in side), *misses]


def _sum(terms: Sequence[tuple[str, int]], offset: int) -> str:
    parts = [(text if abs(w) == 1 else f"{text} * {abs(w)}", w) for text, w in terms]
    parts += [(str(abs(offset)), offset)] if offset or not terms else []
    text = "".join(f" {'-' if weight < 0 else '+'} {part}" for part, weight in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def block_origins(number: str, counts: Sequence[int], block: Sequence[int]) -> list[str]:
    """Declares where the block with a flat number starts."""
    digits = zip(split(number, counts), block, strict=True)
    return [f"const Index b{n} = {digit} * {size};" for n, (digit, size) in enumerate(digits)]


def split(number: str, extents: Sequence[int]) -> list[str]:
    """A flat number as a position in a row-major box."""
    digits = []
    for extent, stride in zip(extents, dense_strides(extents), strict=True):
        quotient = f"{number} / {stride}" if stride > 1 else number
        is_first = stride * extent == math.prod(extents)
        digits.append("0" if extent == 1 else quotient if is_first else f"{quotient} % {extent}")
    return digits
