"""Expands a planned kernel into the assignments of each phase, with inlined fields substituted.

    d[i] = u[i + 1] - u[i]   inlined              phase 1, over 0..98:
    g[i] = exp(d[i])         tiled         →          tile of g[i] = exp(u[i + 1] - u[i])
    y[i] = g[i + 1] - g[i]   stored               phase 0, over 0..97:
                                                      y[i] = tile of g[i + 1] - tile of g[i]

Loop passes call `Nest.body` once for each part of the grid that gets its own code. With an Interior
domain, the result has no boundary checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autofuse._stencil.domain import Domain, Range, full_box, interior_of
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import (
    Expr,
    Field,
    apply,
    branch,
    identity,
    postorder,
    read_indirectly,
)
from autofuse._stencil.index import UNBOUNDED, Index, Point, RangeTest, axes, axis
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.kernel import Kernel, NotStreamed, Store, Tile, tile_access


class Assignment(NamedTuple):
    #: Where the value goes: the address of a load, tile or scatter, or an accumulator.
    target: Expr
    value: Expr
    #: The assignment happens only where all of these hold.
    guards: tuple[RangeTest, ...]

    @property
    def roots(self) -> tuple[Expr, ...]:
        """The expressions that it needs: its value, and the positions of a scatter."""
        return self.value, *self.target.args


class Nest:
    """A kernel's loop nest before scheduling: the tiles, halo and assignments of each phase."""

    def __init__(self, kernel: Kernel, levels: Mapping[Field, int]) -> None:
        self.kernel = kernel
        self._levels = levels
        self.own_point = axes(len(kernel.extents))
        #: For each phase, how far it computes beyond the block.
        self.halos: dict[int, blocks.Halo] = {0: ((0, 0),) * len(kernel.extents)}
        #: The phase that fills each tile.
        self.tiles: dict[Tile, int] = {}
        #: For each tile, the earliest slice that one step of a sliding window reads. See `slices`.
        self._oldest: dict[Tile, int] = {}
        #: The assignments of each phase, valid at any point. Their loads are not yet kept in
        #: bounds.
        self.generic_bodies: dict[int, list[Assignment]] = {}

        #: For each phase, the assignments that copy its tiles to memory around the points that a
        #: loop records, such as receivers. See `loops/exports.py`.
        self.exports: dict[int, list[Assignment]] = {}
        for store in kernel.exports:
            self._export(store)

        # Expand from phase 0 up: what a phase reads fixes the tiles and halos of those above it.
        self._tiles_are_final = False
        for phase in range(1 + max((tiling.phase for tiling in kernel.tiled.values()), default=0)):
            if phase in self.halos:
                self.generic_bodies[phase] = self.body(phase, Domain(self.box(phase)))
                if kernel.tiled and not kernel.is_streamed:
                    # Only to grow the tiles for what the interior reads.
                    self.body(phase, interior_of(self.box(phase)))
        self._tiles_are_final = True
        if kernel.is_streamed and any(field.body for field in read_indirectly(self.expressions)):
            raise NotStreamed("the grid reads a computed field at positions from data")

    def _export(self, store: Store) -> None:
        field, point, _ = store
        phase, periodic = self.kernel.tiled[field]
        access = tile_access(field, point, len(self.own_point))
        assert access is not None
        tile = access.tile(field, point, periodic)
        self.tiles[tile], self.halos[phase] = phase, self.halos[0]
        value = Expr("tile", field.dtype, detail=(tile, self.own_point))
        self.exports.setdefault(phase, []).append(Assignment(field.load(point), value, ()))

    @property
    def phases(self) -> list[int]:
        """In the order in which they run."""
        return sorted(self.halos, reverse=True)

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        return postorder(
            root for body in self.generic_bodies.values() for a in body for root in a.roots
        )

    @property
    def totals(self) -> list[Field]:
        """The reductions of earlier kernels whose results this kernel reads."""
        read = (expr.detail for expr in self.expressions if expr.op == "total")
        return list(dict.fromkeys([*read, *self.kernel.window.reductions]))

    def box(self, phase: int) -> list[Range]:
        """The points that a phase computes over all blocks: the grid and the phase's halo."""
        spans = zip(full_box(self.kernel.extents), self.halos[phase], strict=True)
        return [(first + low, last + high) for (first, last), (low, high) in spans]

    def slices(self, tile: Tile) -> int:
        """How many slices along axis 0 a tile must hold, if it is a sliding window.

        At step s, each phase computes slice s plus the upper end of its halo.
        """
        newest = self.halos[self.tiles[tile]][0][1]
        return newest - self._oldest.get(tile, newest) + 1

    def footprint(self) -> list[tuple[blocks.Halo, int]]:
        """The halo and the element size of each tile."""
        return [(self.halos[phase], tile.field.tile_itemsize) for tile, phase in self.tiles.items()]

    def body(self, phase: int, domain: Domain) -> list[Assignment]:
        """A phase's assignments, simplified for a domain. An Interior shrinks in the process."""
        if self.kernel.is_streamed and self._tiles_are_final:
            return self.moved(self.generic_bodies[phase], domain)
        evaluator = Evaluator(domain, lambda field, point: self._read(field, point, phase, domain))

        def computed(field: Field, point: Point) -> Expr:
            assert field.body is not None
            return evaluator.value(field.body, domain.substitute_all(point, self.own_point))

        assignments = []
        for tile in [tile for tile, own in self.tiles.items() if own == phase]:
            target = Expr("tile", tile.field.dtype, detail=(tile, self.own_point))
            assignments.append(Assignment(target, computed(*tile), ()))
        terms: dict[Field, Expr] = {}
        for field, point, extents in self.kernel.stores if phase == 0 else ():
            limits = [
                RangeTest(axis(number), -UNBOUNDED, extent - 1)
                for number, extent in enumerate(extents)
            ]
            guards = tuple(limit for limit in limits if not domain.decide(limit))
            value = evaluator.value(field.load(point), self.own_point)
            if field.is_reduction:
                terms[field] = _with_term(terms.get(field), value, guards)
            elif field.scatters_into:
                target = Expr("scatter", value.dtype, value.args[1:], value.detail)
                assignments.append(Assignment(target, value.args[0], guards))
            else:
                target = field.load(domain.substitute_all(point, self.own_point))
                assignments.append(Assignment(target, value, guards))
        for field, term in terms.items():
            assignments.append(Assignment(Expr("accumulator", field.dtype, detail=field), term, ()))
        return assignments

    def moved(
        self,
        assignments: Sequence[Assignment],
        domain: Domain,
        points: Sequence[Point] = (),
        wrap: Callable[[Index, int], Index] | None = None,
    ) -> list[Assignment]:
        """A streamed kernel's assignments at each of `points`, by default the loop's own point.

        A load that may be out of bounds is clamped, or passed through `wrap` if that is given.
        """

        def read(field: Field, point: Point) -> Expr:
            keep = wrap or (lambda index, extent: domain.clamp(index, 0, extent - 1))
            return field.load(tuple(map(keep, point, field.shape)))

        evaluator, moved = Evaluator(domain, read), []
        for point in points or [self.own_point]:
            for target, value, _ in assignments:
                place = target.detail[0], domain.substitute_all(target.detail[1], point)
                spans = zip(place[1], place[0].shape, strict=True) if target.op == "load" else ()
                limits = (
                    RangeTest(Index(i.terms, 0), -i.offset, n - 1 - i.offset) for i, n in spans
                )
                guards = tuple(limit for limit in limits if not domain.decide(limit))
                target = Expr(target.op, target.dtype, detail=place)
                moved.append(Assignment(target, evaluator.value(value, point), guards))
        return moved

    def _read(self, field: Field, point: Point, phase: int, domain: Domain) -> Expr | None:
        """The `evaluate.Reader` that makes a load read memory, read a tile, or be inlined."""
        if field.body is not None and self._levels.get(field, -UNBOUNDED) <= self.kernel.level:
            return self._read_tile(field, point, phase)
        if field.by_value:
            return Expr("scalar", field.dtype, detail=field.value)
        if self._tiles_are_final:
            point = tuple(
                domain.clamp(i, 0, n - 1) for i, n in zip(point, field.shape, strict=True)
            )
        return field.load(point)

    def _read_tile(self, field: Field, point: Point, phase: int) -> Expr | None:
        """The tile's element, or None if no tile holds it and it must be inlined.

        Until the tiles are final, it grows the tile's halo to include the element.
        """
        tiling = self.kernel.tiled.get(field)
        if tiling is None or tiling.phase <= phase:
            return None
        access = tile_access(field, point, len(self.own_point))
        if access is None or not access.wrapped <= tiling.periodic:
            if self.kernel.is_streamed:
                raise NotStreamed("a field is read far from the point that is computed")
            return None
        tile = access.tile(field, point, tiling.periodic)
        needed = blocks.reach(self.halos[phase], access.shifts)
        halo = blocks.union([needed, self.halos.get(tiling.phase, needed)])
        oldest = min(needed[0][1], self._oldest.get(tile, UNBOUNDED))
        if not self._tiles_are_final:
            self.tiles[tile], self.halos[tiling.phase] = tiling.phase, halo
            self._oldest[tile] = oldest
        elif oldest != self._oldest.get(tile) or halo != self.halos[tiling.phase]:
            return None
        position = tuple(
            own.shifted(s) for own, s in zip(self.own_point, access.shifts, strict=True)
        )
        return Expr("tile", field.dtype, detail=(tile, position))


def _with_term(so_far: Expr | None, reduction: Expr, guards: tuple[RangeTest, ...]) -> Expr:
    """Combines the terms of a field's components, so each point updates the accumulator once."""
    (term,), combine = reduction.args, reduction.detail or "or"  # a check of indices has none
    for guard in guards:
        term = branch(guard, term, identity(combine, term.dtype))
    return term if so_far is None else apply(combine, so_far, term)
