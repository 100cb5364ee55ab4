"""Plans one *streamed* kernel for a chain of stencils, such as time steps or Runge-Kutta stages.

    a = f(u); b = f(a); c = f(b)      →      kernel: tiles a in phase 2 and b in phase 1, stores c
    probe = a[5, 7]                                  exports a, within rows 5..5 and columns 7..7
                                             kernel: stores probe

A *stage* is a field that is needed at several shifts or by several phases. Every stage is kept in a
tile that slides along the slowest axis, and no cost model is consulted. Small fields, such as the
values at seismic receivers, are left to later kernels. So that those can read a stage, the streamed
kernel *exports* it: it stores the stage only within the window that they read.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch

from autofuse._stencil.domain import Domain, bounds, full_box
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import (
    Expr,
    Field,
    dense_strides,
    loads,
    postorder,
    read_indirectly,
)
from autofuse._stencil.index import Index, axes, axis, fixed
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram
from autofuse._stencil.planning.kernel import (
    LONGEST_SHIFT,
    ExportWindow,
    Kernel,
    KernelPlan,
    NotStreamed,
    Store,
    TilePlacement,
)
from autofuse._stencil.planning.partition import partition
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.shifts import GridShape, with_constant_shifts
from autofuse._stencil.planning.stores import stores_of
from autofuse._stencil.planning.structure import TINY_EXTENT, analyse

#: The level of the streamed kernel, above any that `partition` assigns.
_LEVEL = 1 << 20
#: A field that is left to a later kernel must be at least this many times smaller than the grid.
_SMALL_FIELD_RATIO = 4


def streamed(program: LoweredProgram, schedule: Schedule) -> KernelPlan:
    """Rewrites the program's fields in place and plans its kernels, or raises NotStreamed."""
    chain = _StencilChain(program)
    chain.rewrite(tiles_inputs=schedule.target == "cuda")
    kernel = chain.kernel()
    in_kernel = {*kernel.tiled, *chain.results}
    plan = partition(program, schedule, skipped=in_kernel)
    plan.levels |= dict.fromkeys(in_kernel, _LEVEL)
    plan.steps.insert(0, kernel)
    for _, ends in itertools.groupby(kernel.window.reductions, lambda field: field.shape):
        stores = [store for field in ends for store in stores_of(field)]
        plan.steps.insert(0, Kernel(_LEVEL + 1, stores[0].extents, stores))
    plan.levels |= dict.fromkeys(kernel.window.reductions, _LEVEL + 1)
    return plan


def chain_length(program: LoweredProgram) -> int:
    """How many passes through memory a streamed kernel would replace. May raise NotStreamed."""
    return 1 + len(set(_StencilChain(program).phases.values()))


class _StencilChain:
    """Finds a program's grid and stages, and builds its streamed kernel."""

    def __init__(self, program: LoweredProgram) -> None:
        if any(isinstance(item, AtenCall) for item in program.items) or program.aten_writes:
            raise NotStreamed("it calls ATen")
        self._program, self._fields = program, program.live_fields()
        materialized = list(dict.fromkeys(program.tensors.values()))
        largest = max(materialized, key=lambda field: field.numel, default=None)
        if largest is None:
            raise NotStreamed("it has no results")
        components = analyse(self._fields)[largest].components
        long = [
            n
            for n, extent in enumerate(largest.shape)
            if extent > TINY_EXTENT and n not in components
        ]
        self._grid = grid = GridShape(tuple(largest.shape[n] for n in long))
        if len(long) not in (2, 3) or grid.axes_of(largest) != long:
            raise NotStreamed("its grid has neither two axes nor three")
        #: For each axis of the loop, slowest first, its position among the grid's axes.
        self._order = sorted(range(len(long)), key=lambda k: -largest.stride[long[k]])
        self.results = [field for field in materialized if grid.axes_of(field)]

        gathered = set(read_indirectly(field.body for field in self._fields if field.body))
        special = {f for f in self._fields if f.is_stored or f.is_reduction or f.scatters_into}
        special |= {field.scatters_into for field in special if field.scatters_into}
        #: The small fields that later kernels store.
        self._small_fields = [
            field
            for field in self._fields
            if field in special or (field in {*gathered, *materialized} and not grid.axes_of(field))
        ]
        if any(
            _SMALL_FIELD_RATIO * field.numel > math.prod(grid.extents)
            for field in self._small_fields
        ):
            raise NotStreamed("it reduces, scatters or reshapes the whole grid")
        self.phases = self._find_stages(gathered)

    def _find_stages(self, gathered: Collection[Field]) -> dict[Field, int]:
        """The phase of each stage.

        It walks back from the results, collecting the phases and shifts at which each field is
        needed.
        """
        grid, phases, moves = self._grid, dict[Field, int](), self._moves()
        readers: dict[Field, set[int]] = defaultdict(set)
        demands: dict[Field, set[tuple[int, ...]]] = defaultdict(set)
        origin = (0,) * len(grid.extents)
        for field in self.results:
            readers[field], demands[field] = {0}, {(0, *origin)}
        for field in reversed(self._fields):
            is_shared = len(demands[field]) > 1 and field not in moves
            is_exported = field in gathered and field not in self.results
            if grid.axes_of(field) and (is_shared or is_exported):
                phases[field] = phase = 1 + max(readers[field], default=0)
                readers[field], demands[field] = {phase}, {(phase, *origin)}
            for source, point in field.reads():
                readers[source] |= readers[field]
                indices = [point[number] for number in grid.axes_of(source)]
                if indices and all(index.terms for index in indices):
                    shift = [index.interior_shift for index in indices]
                    demands[source].update(
                        (phase, *map(sum, zip(before, shift, strict=True)))
                        for phase, *before in demands[field]
                    )
        return phases

    def _moves(self) -> set[Field]:
        """The fields that only rearrange one other field, as a pad does, and are free to inline."""
        origins: dict[Field, Field | None] = {}
        for field in self._fields:
            assert field.body is not None
            sources = {origins.get(source, source) for source, _ in field.reads()} - {None}
            is_plain = all(e.op in ("load", "branch", "constant") for e in postorder([field.body]))
            if is_plain and len(sources) <= 1:
                source = next(iter(sources), None)
                # A field that adds ghost cells to reach the grid's size stays a stage, since
                # periodic tiles wrap at that size.
                adds_ghosts = source and source.numel < field.numel and self._spans_grid(field)
                origins |= {} if adds_ghosts else {field: source}
        return set(origins)

    def _spans_grid(self, field: Field) -> bool:
        return self._grid.extents_of(field) == self._grid.extents

    def rewrite(self, tiles_inputs: bool) -> None:
        """Inlines everything but the stages.

        With `tiles_inputs`, inputs get tiles too, so that a GPU loads each element once and early.
        """
        by_phase: dict[int, list[Field]] = defaultdict(list)
        for field, phase in (dict.fromkeys(self.results, 0) | self.phases).items():
            by_phase[phase].append(field)
        stages = {field: field for field in self.phases}
        bodies: dict[Field, Expr] = {}
        loaded: set[Field] = set()
        order = {field: (phase, 0) for field, phase in self.phases.items()}
        for phase, fields in sorted(by_phase.items(), reverse=True):
            bodies |= self._with_shifts(fields, stages)
            if tiles_inputs:
                copies = self._input_tiles([bodies[field] for field in fields], loaded)
                bodies |= self._with_shifts(fields, stages | copies)
                for number, copy in enumerate(copies.values(), 1):
                    order[copy] = phase, number  # its own phase, just before its readers
        places = sorted(set(order.values()))
        self.phases = {field: 1 + places.index(place) for field, place in order.items()}
        in_memory = {*self.phases, *self.results, *self._small_fields}

        def read(field: Field, point: tuple[Index, ...]) -> Expr | None:
            return field.load(point) if field.body is None or field in in_memory else None

        # Sharing an evaluator makes each step's receiver positions the same Expr object.
        evaluators = {
            f.shape: Evaluator(Domain(full_box(f.shape)), read) for f in self._small_fields
        }
        for field in self._small_fields:
            assert field.body is not None
            bodies[field] = evaluators[field.shape].value(field.body, axes(len(field.shape)))
        self._program.rewrite(bodies)
        self._program.items = list(self._program.live_fields())

    def _with_shifts(
        self, fields: Sequence[Field], stages: dict[Field, Field]
    ) -> dict[Field, Expr]:
        near: set[Field] = set()
        for field in self._fields:
            if any(source in stages or source in near for source, _ in field.reads()):
                near.add(field)
        return {field: with_constant_shifts(field, self._grid, stages, near) for field in fields}

    def _input_tiles(self, bodies: Sequence[Expr], loaded: set[Field]) -> dict[Field, Field]:
        """A copy to tile of each input that is read at several shifts or for the first time."""
        shifts: dict[Field, set[tuple[int, ...]]] = defaultdict(set)
        for source, point in loads(bodies):
            if source.body is None and (along := self._grid.axes_of(source)):
                shifts[source].add(tuple(point[number].interior_shift for number in along))
        wanted = [source for source in shifts if len(shifts[source]) > 1 or source not in loaded]
        loaded.update(shifts)
        return {
            f: Field(f.value, f.shape, f.dtype, f.stride, f.load(axes(len(f.shape))), helper=1)
            for f in wanted
        }

    def kernel(self) -> Kernel:
        kernel = Kernel(_LEVEL, self._stores(self.results[0])[0].extents, is_streamed=True)
        for field in self.results:
            kernel.add(self._stores(field))
        periodic = self._periodic_axes([*self.phases, *self.results])
        kernel.tiled = {
            field: TilePlacement(phase, periodic) for field, phase in self.phases.items()
        }
        exported = self._export(kernel.window, len(kernel.extents))
        kernel.exports = [store for field in exported for store in self._stores(field)]
        kernel.extents = tuple(
            map(max, zip(kernel.extents, *(each.extents for each in kernel.exports), strict=True))
        )
        return kernel

    def _loop_axes(self, field: Field) -> list[int]:
        along = self._grid.axes_of(field)
        return [along[place] for place in self._order]

    def _stores(self, field: Field) -> list[Store]:
        """One store for each component of the field."""
        along = self._loop_axes(field)
        choices = (
            [axis(along.index(n))] if n in along else map(fixed, range(extent))
            for n, extent in enumerate(field.shape)
        )
        extents = tuple(field.shape[number] for number in along)
        return [Store(field, point, extents) for point in itertools.product(*choices)]

    def _periodic_axes(self, fields: Iterable[Field]) -> frozenset[int]:
        return frozenset(
            number
            for source, point in loads(field.body for field in fields if field.body)
            if source in self.phases
            for number, own in enumerate(self._loop_axes(source))
            if abs(point[own].offset) > min(LONGEST_SHIFT, source.shape[own] // 2)
        )

    def _export(self, window: ExportWindow, rank: int) -> list[Field]:
        """Returns the stages that small fields read, and widens the window to hold those reads."""
        exported: dict[Field, None] = {}
        ends: dict[tuple[Expr, str], Field] = {}
        window.lowest = [set() for _ in range(rank)]
        window.highest = [set() for _ in range(rank)]
        for field in self._small_fields:
            assert field.body is not None
            for expr in (e for e in postorder([field.body]) if e.op in ("load", "gather")):
                source, places = expr.detail if expr.op == "load" else (expr.detail, expr.args)
                if source not in self.phases or source in self.results:
                    continue
                exported[source] = None
                for number, own in enumerate(self._loop_axes(source)):
                    low, high = _extremes(places[own], field, ends)
                    window.lowest[number].add(low)
                    window.highest[number].add(high)
        window.reductions = sorted(ends.values(), key=lambda field: field.shape)
        return list(exported)


def _extremes(
    place: Index | Expr, reader: Field, known: dict[tuple[Expr, str], Field]
) -> Sequence[int | Field]:
    """The least and greatest value of a position: numbers, or reductions if it comes from data."""
    if isinstance(place, Index) or place.op == "index":
        return bounds(place if isinstance(place, Index) else place.detail, full_box(reader.shape))
    if any(field.body for field in (*read_indirectly([place]), *dict(loads([place])))):
        raise NotStreamed("the receivers' positions depend on the grid")
    shape, stride = reader.shape, dense_strides(reader.shape)
    for combine in ("min", "max"):
        body = Expr("reduce", torch.int64, (place,), combine)
        extreme = Field(reader.value, shape, torch.int64, stride, body, helper=len(known) + 1)
        known.setdefault((place, combine), extreme)
    return known[place, "min"], known[place, "max"]
