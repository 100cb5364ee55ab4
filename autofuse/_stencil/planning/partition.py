"""Decides whether each field is inlined, kept in a tile or stored, and in which kernel.

    d[i] = u[i + 1] - u[i]                 one kernel, which
    g[i] = exp(d[i])                →          inlines d, which is needed at one point
    y[i] = g[i + 1] - g[i]                     tiles g, which is costly and needed at two
                                               stores y, which is an output

The planner visits the fields from the results back to the inputs. When it reaches a field, it knows
the field's *demands*: the points at which each loop needs it. It picks the cheapest option by
`costs.py`. A field with too many demands is not inlined, which keeps both the generated code and
the planning time nearly linear in the size of the program.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from autofuse._stencil.domain import Domain, full_box, interior_of
from autofuse._stencil.evaluate import reachable
from autofuse._stencil.expression import Field, read_indirectly
from autofuse._stencil.index import LARGEST_INDEX, Point, axes
from autofuse._stencil.lowering.program import AtenCall, LoweredProgram
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.buffer_reuse import is_worth_overwriting
from autofuse._stencil.planning.costs import LOAD, MACHINES, estimate, price
from autofuse._stencil.planning.kernel import (
    LONGEST_SHIFT,
    Kernel,
    KernelPlan,
    Tile,
    TilePlacement,
    tile_access,
)
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.stores import stores_of
from autofuse._stencil.planning.structure import analyse

#: The most operations in one loop. Beyond that, compilers slow down and registers run out.
_LARGEST_LOOP = 2000
#: A loop with more operations takes no further field, since that might double its size.
_LARGEST_LOOP_TO_JOIN = 800
#: The most work that inlining one field may add for points that only the boundary needs.
_MOST_BOUNDARY_WORK = 1200
_MOST_PHASES = 6
#: The ends of a row are not vectorised, and cost as much as this many interior points.
_ROW_ENDS = 32
#: The cost of choosing a formula by the parity of the index, which suits neither vectors nor warps.
_ALTERNATING = 30
#: A CPU scatters on one thread and without vectors, so its arithmetic costs this many times more.
_SERIAL = 8


@dataclass(eq=False)
class _PlannedLoop:
    """One phase of a kernel, while it is being planned."""

    kernel: Kernel
    phase: int
    halo: blocks.Halo
    #: The operations assigned to it so far.
    size: int = 0
    tile_bytes: int = 0

    def __post_init__(self) -> None:
        self.fit()

    def fit(self) -> None:
        """Updates the domains after the kernel's extents have changed."""
        margin = LONGEST_SHIFT if self.phase else 0
        box = full_box(self.kernel.extents)
        self.everywhere = Domain([(first - margin, last + margin) for first, last in box])
        self.interior = interior_of(box)


@dataclass
class _Demand:
    """The points at which one loop needs one field. The dicts serve as ordered sets."""

    #: For the loop's general code, and for its code away from the boundary.
    everywhere: dict[Point, None] = dataclasses.field(default_factory=dict)
    interior: dict[Point, None] = dataclasses.field(default_factory=dict)
    #: The longest chain of stencils that the kernel applies to the field.
    depth: int = 0


_Demands = dict[_PlannedLoop, _Demand]


@dataclass
class _TileOption:
    """A way to keep a field in tiles, and its cost."""

    cost: float
    kernel: Kernel
    tiling: TilePlacement
    halo: blocks.Halo
    tiles: list[Tile]
    #: The demands that the tiles do not serve.
    remaining: _Demands


def partition(
    program: LoweredProgram, schedule: Schedule, skipped: Collection[Field] = ()
) -> KernelPlan:
    """Plans the program's kernels. The caller computes the `skipped` fields before them."""
    return _Planner(program, schedule).plan(skipped)


class _Planner:
    def __init__(self, program: LoweredProgram, schedule: Schedule) -> None:
        self.program, self.schedule = program, schedule
        self.machine = MACHINES[schedule.target]
        self.structures = analyse([item for item in program.items if isinstance(item, Field)])
        self.estimates = estimate(self.structures)
        self.stores = functools.cache(
            lambda field: (
                stores_of(field)  # Indices may repeat, so a scatter keeps its order.
                if field.scatters_into
                else stores_of(field, self.structures[field], self.estimates[field].work)
            )
        )
        self.written = program.written
        #: For each field that must be in memory, the lowest level at which it may be stored.
        self.required_at = dict.fromkeys(program.tensors.values(), 0)
        if program.condition and (program.writes or is_worth_overwriting(program, schedule.target)):
            self.required_at[program.condition] = 1
        #: The highest level at which any kernel might read a field.
        self.read_at: dict[Field, int] = {}
        self.demands: dict[Field, _Demands] = defaultdict(dict)
        self.kernels: dict[int, list[Kernel]] = defaultdict(list)
        self.loops: dict[Kernel, list[_PlannedLoop]] = {}
        self.levels: dict[Field, int] = {}
        #: The fields that a planned field gathers from, scatters into or takes the total of.
        self.read_indirectly: set[Field] = set()

    def plan(self, skipped: Collection[Field]) -> KernelPlan:
        # ATen calls keep their order, and follow the kernels of their level. A call may raise, and
        # no input may have changed by then, so level 0 is kept for writes.
        calls: dict[int, list[AtenCall]] = defaultdict(list)
        level = 1 if self.program.graph.writes else 0
        for item in reversed(self.program.items):
            if isinstance(item, AtenCall):
                level = max(level, self.read_at.get(item.result, -1) + 1 if item.result else 0)
                calls[level].append(item)
                self.required_at.update(dict.fromkeys(item.operands, level))
            elif item.numel and item not in skipped:
                self._place(item)
        steps: list[Kernel | AtenCall] = []
        for level in sorted({*self.kernels, *calls}, reverse=True):
            steps += [*reversed(self.kernels[level]), *reversed(calls[level])]
        return KernelPlan(self.program, steps, self.levels, self.schedule.target)

    def _place(self, field: Field) -> None:
        """Plans one field, and passes its demands on to the fields that it reads."""
        level = self.read_at.get(field, -1)
        demands = self.demands.pop(field, {})
        if target := field.scatters_into:
            level_after = self.read_at.get(target, -1)
            is_joining = self._kernel_to_join(field, level_after) is not None
            self._store(field, max(level_after + (not is_joining), self.required_at.get(target, 0)))
        elif field.is_check:
            self._store(field, self._level_of_check(field))
        elif level >= 0 and (field.is_stored or field in self.read_indirectly):
            self._store(field, max(level + 1, self.required_at.get(field, 0)))
        elif self.required_at.get(field, -1) > level:
            self._store(field, self.required_at[field])
        elif level >= 0:
            self._choose(field, level, demands)
        self._inline(field, self.demands.pop(field, {}))
        level = max(level, self.levels.get(field, -1))
        for source in self.estimates[field].sources:
            self.read_at[source] = max(level, self.read_at.get(source, -1))
        if level >= 0 and field.body:
            self.read_indirectly.update(read_indirectly([field.body]))

    def _level_of_check(self, check: Field) -> int:
        """The level of a bounds check: that of the kernel that uses the index.

        A CPU raises only after the kernel has finished, so there the check must precede all writes.
        """
        used_at = (self.read_at.get(source, 0) for source in self.estimates[check].sources)
        return max(0, *used_at, self.schedule.target == "cpu" and bool(self.program.writes))

    def _choose(self, field: Field, level: int, demands: _Demands) -> None:
        """Picks the cheapest way to provide a field to the first kernels that read it.

        Those are the kernels at `level`. They inline it, tile it, or load it from an earlier
        kernel. Later kernels compute it again, unless storing it is cheaper.
        """
        first = {loop: d for loop, d in demands.items() if loop.kernel.level == level}
        later = {loop: d for loop, d in demands.items() if loop.kernel.level < level}
        inline = self._cost_of_inlining(field, first)
        if inline <= 0 and not later and field not in self.required_at:
            self.demands[field] = demands  # Most fields end here.
            return
        traffic = field.numel * self.machine.traffic(field)
        store_here = traffic + self._launch_cost(field, level)
        later_cost = 0.0 if field in self.required_at else self._cost_of_recomputing(field, later)
        is_kept = field in self.required_at or later_cost > store_here

        # Storing it in an earlier kernel costs one write and one read.
        store_earlier = 2 * traffic + self._launch_cost(field, level + 1)
        store_earlier -= store_here if is_kept else later_cost
        tiles = self._tile_option(field, first, min(inline, store_earlier))
        is_cheaper = (tiles.cost if tiles else inline) <= max(store_earlier, 0)
        if not is_cheaper or self._prevents_writing_in_place(field, first):
            self._store(field, level + 1)
            return

        self.demands[field] = first if is_kept else demands
        if tiles:
            self.demands[field].update(tiles.remaining)
            self._tile(field, tiles)
        if is_kept:
            self._store(field, level)

    def _prevents_writing_in_place(self, field: Field, demands: _Demands) -> bool:
        """Whether inlining or tiling a written field would force its write through a temporary.

        Recomputing a neighbour's new value reads its old value, which may be overwritten by then.
        """
        if field not in self.written:
            return False
        own = {store.point for store in self.stores(field)}
        return any(
            loop.phase
            or loop.kernel is not self._kernel_to_join(field, loop.kernel.level)
            or not own >= demand.everywhere.keys()
            for loop, demand in demands.items()
        )

    def _kernel_to_join(self, field: Field, level: int) -> Kernel | None:
        """An existing kernel at this level that can also store the field, if there is one."""
        extents = self.stores(field)[0].extents
        for kernel in reversed(self.kernels[level]):
            has_room = self.loops[kernel][0].size < _LARGEST_LOOP_TO_JOIN
            if field.scatters_into or kernel.scatters:
                has_room &= self._can_share_loop(field, kernel.stores[0].field)
            if kernel.fits(extents) and has_room:
                return kernel
        return None

    def _can_share_loop(self, first: Field, second: Field) -> bool:
        """Whether both are GPU scatters that add to one field, whose order is not fixed anyway."""
        assert first.body is not None and second.body is not None
        is_alike = first.body.op == second.body.op and first.body.detail == second.body.detail
        return self.schedule.target == "cuda" and is_alike and first.body.detail[1]

    def _launch_cost(self, field: Field, level: int) -> float:
        return 0.0 if self._kernel_to_join(field, level) else self.machine.launch

    def _points(self, loop: _PlannedLoop) -> int:
        return max(loop.kernel.points, self.machine.fewest_points)

    def _work(self, field: Field) -> float:
        """The cost of evaluating one element again, beyond that of loading it."""
        if field.numel == 1:
            return 0.0  # It is hoisted out of every loop.
        return max(self.estimates[field].work - price(field.load(())), 0) * self.schedule.recompute

    def _is_too_large(self, field: Field, demands: _Demands) -> bool:
        work = self.estimates[field].work
        for loop, demand in demands.items():
            points = demand.everywhere
            if (
                (points and loop.size > _LARGEST_LOOP * (1 if work > 4 * LOAD else 2))
                or (len(points) - len(demand.interior)) * max(work, 8) > _MOST_BOUNDARY_WORK
                or (len(points) - _component_count(points)) * max(work, 4) > 2 * _LARGEST_LOOP
                or any(index.size > LARGEST_INDEX for point in points for index in point)
            ):
                return True
        return False

    def _cost_of_recomputing(self, field: Field, demands: _Demands) -> float:
        """The cost of computing a field again in later kernels, instead of loading it."""
        if self._is_too_large(field, demands):
            return math.inf
        more_reads = max(len(self.estimates[field].streams) - 1, 0) * self.machine.traffic(field)
        cost = 0.0
        for loop, demand in demands.items():
            points, inside = loop.kernel.points, len(demand.interior)
            cost += self._points(loop) * inside * self._work(field)
            cost += min(points * inside, field.numel) * more_reads
            # A boundary value may depend on a long chain of earlier boundary values.
            at_ends = points * min(_ROW_ENDS / loop.kernel.extents[-1], 1)
            chain = self._work(field) * self.estimates[field].depth
            cost += at_ends * max(len(demand.everywhere) - inside, 0) * chain
        return cost

    def _cost_of_inlining(self, field: Field, demands: _Demands) -> float:
        """The cost of inlining a field, beyond that of computing each element once."""
        if self._is_too_large(field, demands):
            return math.inf
        evaluations = once = alternating = 0.0
        periods = self.structures[field].periods.items()
        for loop, demand in demands.items():
            points = loop.kernel.points
            idle = self._points(loop) / points
            is_serial = self.schedule.target == "cpu" and loop.kernel.scatters
            evaluations += idle * points * len(demand.interior) * (_SERIAL if is_serial else 1)
            # A tile would not pay for skipping the border round a field that nearly fills the loop.
            size = max(field.numel, points) if 2 * field.numel > points else field.numel
            once = max(once, idle * min(size, points * _component_count(demand.interior)))
            alternating += points * sum(
                any(weight % period for n, period in periods for _, weight in point[n].terms)
                for point in demand.interior
            )
        # In a long chain of fused stencils, one more stencil saves only a fraction of a pass
        # through memory. So the work that it adds weighs more.
        fused = max((demand.depth for demand in demands.values()), default=1)
        shares = max(min(fused, self.estimates[field].depth + 1), 1)
        return (evaluations - once) * self._work(field) * shares + alternating * _ALTERNATING

    def _tile_option(self, field: Field, demands: _Demands, to_beat: float) -> _TileOption | None:
        """How to tile the field in the kernel that needs it most, if that beats `to_beat`."""
        if not self.schedule.tiles or not demands or to_beat <= 0 or self.structures[field].periods:
            return None
        kernel = max(
            demands, key=lambda loop: self._points(loop) * len(demands[loop].interior)
        ).kernel
        if kernel.scatters:
            return None
        ours = {loop: demand for loop, demand in demands.items() if loop.kernel is kernel}
        phase, loops = 1 + max(loop.phase for loop in ours), self.loops[kernel]
        while phase < len(loops) and loops[phase].size >= _LARGEST_LOOP_TO_JOIN:
            phase += 1
        if phase > _MOST_PHASES or sum(loop.size for loop in loops) > 2 * _LARGEST_LOOP:
            return None

        remaining, served = dict(demands), []
        for loop, demand in ours.items():
            accesses = {
                point: tile_access(field, point, len(kernel.extents))
                for point in demand.everywhere | demand.interior
            }
            if any(accesses[point] is None for point in demand.interior):
                return None
            served += [(loop, point, access) for point, access in accesses.items() if access]
            remaining[loop] = _Demand({point: None for point in accesses if not accesses[point]})
        if not served:
            return None
        periodic = frozenset().union(*(access.wrapped for _, _, access in served))
        tiles = list(
            dict.fromkeys(access.tile(field, point, periodic) for _, point, access in served)
        )
        halos = [blocks.reach(loop.halo, access.shifts) for loop, _, access in served]
        halo = blocks.union(halos + [loop.halo for loop in loops[phase : phase + 1]])

        footprint = [(loop.halo, loop.tile_bytes) for loop in loops]
        footprint.append((halo, len(tiles) * field.tile_itemsize))
        machine = self.machine
        redundancy = self._redundancy(kernel, footprint)
        wasted = (redundancy - 1) * (self._work(field) + self.estimates[field].operand_work)
        accessing = (redundancy + 1) * machine.tile_access * (field.tile_itemsize / 4)
        cost = self._points(loops[0]) * len(tiles) * (wasted + accessing)
        cost += self._cost_of_inlining(field, remaining)
        if not cost < to_beat:
            return None
        return _TileOption(cost, kernel, TilePlacement(phase, periodic), halo, tiles, remaining)

    def _redundancy(self, kernel: Kernel, footprint: list[tuple[blocks.Halo, int]]) -> float:
        """`blocks.redundancy` of the last tile in `footprint`, in the best block that fits."""
        machine, extents, halo = self.machine, kernel.extents, footprint[-1][0]
        if machine.slides and len(extents) > 1:
            extents, halo = (1, *extents[1:]), ((0, 0), *halo[1:])
        narrow = [1] * (len(extents) - 1) + [min(extents[-1], machine.block_width)]
        if blocks.tile_bytes(narrow, footprint) > machine.tile_bytes:
            return math.inf
        block = blocks.grown(narrow, extents, footprint, machine.block_points, machine.tile_bytes)
        return blocks.redundancy(block, halo)

    def _tile(self, field: Field, option: _TileOption) -> None:
        loops, phase = self.loops[option.kernel], option.tiling.phase
        if phase == len(loops):
            loops.append(_PlannedLoop(option.kernel, phase, option.halo))
        loops[phase].halo = option.halo
        loops[phase].tile_bytes += len(option.tiles) * field.tile_itemsize
        option.kernel.tiled[field] = option.tiling
        for tile in option.tiles:
            self._demand(field, loops[phase], tile.point)

    def _store(self, field: Field, level: int) -> None:
        stores = self.stores(field)
        kernel = self._kernel_to_join(field, level)
        if kernel is None:
            kernel = Kernel(level, stores[0].extents)
            self.kernels[level].append(kernel)
            self.loops[kernel] = [_PlannedLoop(kernel, 0, ((0, 0),) * len(kernel.extents))]
        kernel.add(stores)
        self.levels[field] = level
        loop = self.loops[kernel][0]
        loop.fit()
        if field not in kernel.tiled:
            for store in stores:
                self._demand(field, loop, store.point)

    def _demand(self, field: Field, loop: _PlannedLoop, point: Point) -> None:
        demand = self.demands[field].setdefault(loop, _Demand())
        demand.everywhere[point] = None
        demand.interior[loop.interior.substitute_all(point, axes(len(loop.halo)))] = None

    def _inline(self, field: Field, demands: _Demands) -> None:
        """Turns the demands on a field into demands on the fields that it reads."""
        assert field.body is not None
        for loop, demand in demands.items():
            loop.size += len(demand.everywhere) * self.estimates[field].size
            for name in ("everywhere", "interior"):
                domain = getattr(loop, name)
                for point in getattr(demand, name):
                    for expr in reachable([field.body], domain, point):
                        if expr.op == "load" and expr.detail[0].body is not None:
                            source, at = expr.detail
                            passed = self.demands[source].setdefault(loop, _Demand())
                            getattr(passed, name)[domain.substitute_all(at, point)] = None
                            is_operand = self.structures[source].is_stencil_operand
                            passed.depth = max(passed.depth, demand.depth + is_operand)


def _component_count(points: dict[Point, None]) -> int:
    return len({tuple(None if index.terms else index.offset for index in p) for p in points})
