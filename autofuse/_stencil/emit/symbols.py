"""Names a kernel's parameters, tiles and tables, and prints its indices and addresses.

It also checks each address that it prints against the bounds of its tensor.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autofuse import _torch
from autofuse._stencil.domain import Domain, bounds
from autofuse._stencil.emit.scalars import LIBRARY, STORED_TYPES, TYPES
from autofuse._stencil.expression import Expr, Field, dense_strides
from autofuse._stencil.index import Atom, Index, Point, RangeTest, axis
from autofuse._stencil.loops.ir import LoopKernel, comparisons
from autofuse._stencil.planning.blocks import Halo, padded
from autofuse._stencil.planning.kernel import Tile
from autofuse._stencil.planning.packs import Pack, find_packs

#: A placeholder for the kernel's name, so that equal kernels have equal text and can be merged.
KERNEL_NAME = "KERNEL"
_LANES = 16
#: For a constant stride, GCC loads everything between the elements and shuffles. From about this
#: stride, that is slower to run and to compile than scalar loads, so the stride is hidden from GCC.
_LONG_STRIDE = 32


@dataclass
class KernelCode:
    """The source of one launch, and what the host needs in order to start it."""

    text: str
    #: Its arguments: the fields that it takes as pointers, then the Graph values it takes as
    #: doubles.
    buffers: list[Field]
    scalars: list[int]
    written: set[Field]
    #: Settings for the target's launcher: "blocks" and "threads" on a GPU, "may_fail" on a CPU.
    launch: dict[str, Any]
    #: Whether every address lies within its tensor or table, at all points of its loop.
    is_in_bounds: bool


class Symbols:
    def __init__(self, kernel: LoopKernel) -> None:
        self._nest, self._layouts, self._block = kernel.nest, kernel.layouts, kernel.block
        self._slides, self._overshoot = kernel.slides, kernel.overshoot
        self._hides_strides = kernel.schedule.target == "cpu"
        # GCC fails to vectorise many short strides. That is costly if the loop calls the C library.
        has_calls = any(expr.op in LIBRARY for expr in self._nest.expressions)
        self._long_stride = 2 if has_calls else _LONG_STRIDE
        self._strides: dict[int, str] = {}
        self._buffers: dict[Field, str] = {}
        self._written: set[Field] = set()
        self._alignments: dict[Field, int] = {}
        self._scalars: dict[int, str] = {}
        self._tables: dict[tuple[int, ...], str] = {}
        self._tiles = {tile: f"tile{number}" for number, tile in enumerate(self._nest.tiles)}
        self._reductions: dict[Field, int] = {}
        #: A bound on every index printed so far and on its parts, which selects 32- or 64-bit
        #: indices.
        self.largest = 0
        self._is_in_bounds = True
        self._guards: Sequence[RangeTest] = ()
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
        """The C++ type and name of each parameter."""
        pointers = []
        for field, name in self._buffers.items():
            qualifier = "" if field in self._written else "const "
            pointers.append((f"{qualifier}{STORED_TYPES[field.dtype]}* __restrict__", name))
        return pointers + [("double", name) for name in self._scalars.values()]

    def output_buffers(self) -> list[tuple[Field, str]]:
        """The buffers that were allocated for this kernel to fill, with their names."""
        filled = {store.field for store in self._nest.kernel.stores if not store.field.is_reduction}
        return [(field, name) for field, name in self._buffers.items() if field in filled]

    def tables(self) -> list[str]:
        return [
            f"static const long long {name}[] = {{{', '.join(map(str, entries))}}};"
            for entries, name in self._tables.items()
        ]

    def hidden_strides(self) -> list[str]:
        return [f"const Index {name} = hidden({size});" for size, name in self._strides.items()]

    def tile_arrays(self) -> list[str]:
        """The declarations of the tiles."""
        arrays = []
        for tile, name in self._tiles.items():
            shape = self._tile_shape(tile)
            extra = sum(map(math.prod, zip(self._overshoot, dense_strides(shape), strict=False)))
            arrays.append(f"{TYPES[tile.field.dtype]} {name}[{math.prod(shape) + extra}];")
        return arrays

    def _tile_halo(self, tile: Tile) -> Halo:
        *outer, (low, high) = self._nest.halos[self._nest.tiles[tile]]
        if self._slides:  # Pad, so that each row and the block's first column are vector-aligned.
            low, high = low - low % _LANES, high + -(self._block[-1] + high) % _LANES
        return (*outer, (low, high))

    def _tile_shape(self, tile: Tile) -> list[int]:
        shape = padded(self._block, self._tile_halo(tile))
        return [self._nest.slices(tile), *shape[1:]] if self._slides else shape

    def _tile_element(self, tile: Tile, point: Point) -> str:
        shape, halo = self._tile_shape(tile), self._tile_halo(tile)
        offsets = [index.offset - low for index, (low, _) in zip(point, halo, strict=True)]
        counters = [f"(i{n} - b{n})" for n in range(len(shape))]
        if self._slides:
            counters[0] = self._hoisted(f"(i0 - b0 + {offsets[0]}) % {shape[0]}", point[0])
            offsets[0] = 0
        strides = dense_strides(shape)
        offset = sum(distance * stride for distance, stride in zip(offsets, strides, strict=True))
        return f"{self._tiles[tile]}[{_sum(list(zip(counters, strides, strict=True)), offset)}]"

    @contextlib.contextmanager
    def hoisting(self) -> Iterator[dict[str, str]]:
        """While active, index expressions that are invariant along a row are replaced with names.

        It yields a dict from each expression to its name, for the caller to define before the loop.
        A compiler that finds a wrap or a test inside a loop may give up on vectorising it.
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
        """While active, loads and tests that are irregular along a row are replaced with arrays.

        It yields a dict from each C++ type and expression to the name of its array. The caller
        fills those lane by lane, which leaves a loop that vectorises.
        """
        self._gathered = {}
        yield self._gathered
        self._gathered = None

    def _in_lanes(self, kind: str, text: str) -> str:
        if self._gathered is None:
            return text
        return self._gathered.setdefault((kind, text), f"g{len(self._gathered)}") + "[lane]"

    def condition(self, test: RangeTest, domain: Domain) -> str:
        """A test as one expression. It uses `&`, since `&&` would be a jump in a vector loop."""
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
        if self._gathered is not None and self._layouts.has_uneven_addresses(expr, domain):
            return self._in_lanes(STORED_TYPES[expr.dtype], text)
        return text

    def packs(self, loads: Iterable[Expr], domain: Domain, lanes: int) -> list[Pack]:
        return find_packs(loads, self._layouts, domain, lanes) if lanes > 1 else []

    def pack(self, pack: Pack, domain: Domain, is_written: bool = False) -> tuple[str, str]:
        """The C++ type of a pack, and the expression for its memory."""
        owner, address, elements = pack
        for element in elements:
            self._check_address(element, domain)
        size = len(elements) * _torch.itemsize(owner.dtype)
        self._alignments[owner] = max(size, self._alignments.get(owner, 0))
        kind = f"Pack<{STORED_TYPES[owner.dtype]}, {len(elements)}>"
        first = self._in_memory(owner, address, domain, is_written)
        return kind, f"*({'' if is_written else 'const '}{kind}*)&{first}"

    def alignment_tests(self) -> list[str]:
        """The conditions on the pointers that the packs printed so far require."""
        return [
            f"(unsigned long long){self._buffers[owner]} % {size} == 0"
            for owner, size in self._alignments.items()
        ]

    def _in_memory(self, owner: Field, address: Index, domain: Domain, is_written: bool) -> str:
        name = self.buffer(owner, is_written)
        return f"{name}[{self.index(address, domain, self._hides_strides)}]"

    def buffer(self, owner: Field, is_written: bool = False) -> str:
        self._written.update([owner] if is_written else [])
        return self._buffers.setdefault(owner, f"p{len(self._buffers)}")

    def element_at(self, field: Field, positions: Sequence[str], is_written: bool = False) -> str:
        """The element at positions from data. They are clamped here, and checked elsewhere."""
        owner, offset, strides = self._layouts[field]
        spans = [(n - 1, step) for n, step in zip(field.shape, strides, strict=True)]
        self.largest = max(self.largest, offset + sum(last * step for last, step in spans))
        terms = [
            (f"(Index)clamp({position}, 0, {last})", step)
            for position, (last, step) in zip(positions, spans, strict=True)
            if last and step
        ]
        return f"{self.buffer(owner, is_written)}[{_sum(terms, offset)}]"

    def reduction(self, field: Field) -> int:
        """The n in the names of a reduction's accumulator `sum<n>` and of its `total<n>`."""
        return self._reductions.setdefault(field, len(self._reductions))

    @contextlib.contextmanager
    def guarded(self, tests: Sequence[RangeTest]) -> Iterator[None]:
        """While active, the bounds check assumes these tests, as for code under an `if` of them."""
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
            if hides_stride and atom == fastest and abs(weight) >= self._long_stride:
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

    def test(self, test: RangeTest, domain: Domain) -> list[str]:
        """The C++ comparisons for a test, without those that the domain implies."""
        return comparisons(self.index(test.subject, domain), test, bounds(test.subject, domain.box))


def argument(kind: str, position: int) -> str:
    """The C++ that reads a parameter of type `kind` from the array `a` of a launch's arguments."""
    if kind == "double":
        return f"a[{position}].number"
    return f"({kind.removesuffix(' __restrict__')})a[{position}].pointer"


def _sum(terms: Sequence[tuple[str, int]], offset: int) -> str:
    parts = [(text if abs(w) == 1 else f"{text} * {abs(w)}", w) for text, w in terms]
    parts += [(str(abs(offset)), offset)] if offset or not terms else []
    text = "".join(f" {'-' if weight < 0 else '+'} {part}" for part, weight in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"
