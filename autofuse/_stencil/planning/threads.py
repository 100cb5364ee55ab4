"""Maps a CUDA kernel's points to threads: picks the block, its threads, and each thread's points.

a 5-point stencil on 4096 x 4096      →      blocks of 16 x 64 points and 256 threads,
                                             where each thread computes 4 rows of one column
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autofuse import _torch
from autofuse._stencil.domain import Domain, interior_of
from autofuse._stencil.expression import Expr, postorder
from autofuse._stencil.index import replaced
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import MACHINES, is_slow, price
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.packs import find_packs
from autofuse._stencil.planning.point_groups import PointGroup, work
from autofuse._stencil.planning.schedule import Schedule

WARP = 32
THREADS = 256
#: The choices for a block with more than THREADS point groups. The first wins a tie.
_THREAD_COUNTS = (THREADS, 192, 288, 320)
#: The threads that a multiprocessor holds at once, at 64 registers each.
RESIDENT_THREADS = 1024
#: Tiles beyond this size in one multiprocessor leave too little for its L1 cache.
_RESIDENT_BYTES = 160 << 10
#: The shared memory that every GPU lets a block declare, less what reductions need.
SHARED_BYTES = (48 << 10) - 512
#: About as many threads as a large GPU runs at once. A smaller kernel has one point a thread.
_ENOUGH_THREADS = 1 << 17
_ENOUGH_BLOCKS = 512
#: A point that costs more than this gets fewer rows than the schedule allows.
_MOST_PER_THREAD = 130
#: A point that costs more than this is bound by arithmetic, so vector loads do not help it.
_MOST_WITH_LANES = 400
#: The most bytes that one instruction loads or stores.
PACK_BYTES = 16


@dataclass(frozen=True)
class ThreadMapping:
    #: The points that one thread computes together, for each phase.
    groups: dict[int, PointGroup]
    block: list[int]
    threads: int
    #: Along each axis, how far the last group may reach past the end of a tile.
    overshoot: list[int]


def fills_the_gpu(nest: Nest) -> bool:
    return nest.kernel.points >= _ENOUGH_THREADS


def map_to_threads(nest: Nest, layouts: Layouts, schedule: Schedule) -> ThreadMapping:
    extents = nest.kernel.extents
    interiors = {phase: nest.body(phase, interior_of(nest.box(phase))) for phase in nest.phases}
    groups = {phase: _group(nest, body, layouts, schedule) for phase, body in interiors.items()}
    overshoot = [
        max((group.reach(n) for phase, group in groups.items() if phase), default=0)
        for n in range(len(extents))
    ]
    shape: list[int] | None
    if not nest.tiles:
        shape = _plain_block(extents, interiors[0], groups[0], _width(nest, layouts, schedule))
    elif (shape := _tiled_block(nest, groups[0], overshoot)) is None:
        return map_to_threads(nest, layouts, dataclasses.replace(schedule, rows=schedule.rows // 2))
    if nest.tiles:
        groups = {phase: _keeping_threads_busy(group, shape) for phase, group in groups.items()}
    workloads = [
        (math.prod(group.counts(shape, nest.halos[phase])), group.points * work(interiors[phase]))
        for phase, group in groups.items()
    ]
    threads = _fitting_threads(workloads, blocks.tile_bytes(shape, nest.footprint()))
    return ThreadMapping(groups, shape, threads, overshoot)


def _fitting_threads(workloads: Sequence[tuple[int, float]], tile_bytes: int) -> int:
    """The threads of a block, chosen so that few are idle in the last round of each phase.

    Each workload is a phase's number of groups and the work of one group.
    """
    most = max(count for count, _ in workloads)
    if most <= THREADS:
        return -(-most // WARP) * WARP

    def time(threads: int) -> float:
        rounds = sum(-(-count // threads) * each for count, each in workloads)
        return rounds / (RESIDENT_THREADS // threads)

    def has_room(threads: int) -> bool:
        return threads >= THREADS or RESIDENT_THREADS // threads * tile_bytes <= _RESIDENT_BYTES

    return min(filter(has_room, _THREAD_COUNTS), key=time)


def _reads(body: Sequence[Assignment]) -> list[Expr]:
    everything = postorder(assignment.value for assignment in body)
    return [expr for expr in everything if expr.op in ("load", "tile")]


def _group(
    nest: Nest, body: Sequence[Assignment], layouts: Layouts, schedule: Schedule
) -> PointGroup:
    """Picks a thread's points. More of them keep more loads in flight, and share common loads."""
    extents, rank = nest.kernel.extents, len(nest.kernel.extents)
    values = postorder(assignment.value for assignment in body)
    # Slow operations take many registers and gain nothing from grouping, so they count triple.
    cost = sum(price(expr) * (3 if is_slow(expr) else 1) for expr in values)
    lanes, rows = _lanes(nest, body, layouts, schedule.lanes), schedule.rows
    while rows > 1 and (
        cost * rows > _MOST_PER_THREAD * schedule.rows
        or len(body) * rows > 4 * schedule.rows
        or nest.kernel.points < _ENOUGH_THREADS * rows * lanes
    ):
        rows //= 2
    if rank == 1:
        is_spread = not nest.tiles and lanes == 1
        return PointGroup(1, 0, rows, THREADS) if is_spread else PointGroup(1, 0, 1, lanes=lanes)
    reads = {expr.detail for expr in _reads(body)}
    domain = Domain(nest.box(0))

    def shared(number: int) -> int:
        step = replaced(nest.own_point, number, nest.own_point[number].shifted(1))
        return sum((source, domain.substitute_all(point, step)) in reads for source, point in reads)

    long_enough = [n for n, extent in enumerate(extents[:-1]) if extent >= 2 * rows]
    if not long_enough:
        return PointGroup(rank, 0, 1, lanes=lanes)
    return PointGroup(rank, max(long_enough, key=shared), rows, lanes=lanes)


def _lanes(nest: Nest, body: Sequence[Assignment], layouts: Layouts, most: int) -> int:
    """The adjacent points for each thread: 1, unless most accesses would become packs."""
    if most == 1 or nest.tiles or work(body) > _MOST_WITH_LANES:
        return 1

    def accesses(assignments: Sequence[Assignment]) -> list[list[Expr]]:
        return [_reads(assignments), [a.target for a in assignments if a.target.op == "load"]]

    sizes = (_torch.itemsize(expr.dtype) for kind in accesses(body) for expr in kind)
    widest = max(sizes, default=PACK_BYTES)
    lanes = min(most, PACK_BYTES // widest)
    if nest.kernel.points < _ENOUGH_THREADS * lanes or nest.kernel.extents[-1] < 2 * lanes:
        return 1
    group = PointGroup(len(nest.own_point), 0, 1, lanes=lanes)
    starts = Domain(group.starts_within(nest.box(0)))
    kinds = accesses(group.unroll_and_jam(body, starts))
    packed = sum(
        len(p.elements) for kind in kinds for p in find_packs(kind, layouts, starts, lanes)
    )
    return lanes if 2 * packed > sum(map(len, kinds)) else 1


def _width(nest: Nest, layouts: Layouts, schedule: Schedule) -> int:
    """The block's width. Short unaligned rows are taken whole, so blocks share no cache lines."""
    steps = (step for store in nest.kernel.stores for step in layouts[store.field].stride)
    is_ragged = any(step > WARP and step % WARP for step in steps)
    whole = THREADS + WARP
    return whole if is_ragged and nest.kernel.extents[-1] <= whole else schedule.width


def _first_block(
    extents: Sequence[int], group: PointGroup, width: int
) -> tuple[list[int], list[int]]:
    """The smallest block and the largest extents that it may grow to. Both hold whole groups."""
    limits = [extent + -extent % group.stride(n) for n, extent in enumerate(extents)]
    shape = [group.stride(n) for n in range(len(extents))]
    # A staggered grid's extra columns are not worth a block of their own.
    shape[-1] = limits[-1] if limits[-1] <= width + width // 8 else width
    return shape, limits


def _plain_block(
    extents: Sequence[int], body: Sequence[Assignment], group: PointGroup, width: int
) -> list[int]:
    """The block of a kernel without tiles: one group a thread, shaped to reuse cached loads."""
    if len(extents) == 1:
        return [THREADS * group.points]
    read = [(_read_halo(body, len(extents)), 1)]
    return blocks.grown(
        *_first_block(extents, group, width), read, THREADS * group.points, math.inf
    )


def _tiled_block(nest: Nest, group: PointGroup, overshoot: Sequence[int]) -> list[int] | None:
    """The block of a kernel with tiles, or None if groups this large leave the tiles no room."""
    footprint = [
        (tuple((low, high + more) for (low, high), more in zip(halo, overshoot, strict=True)), size)
        for halo, size in nest.footprint()
    ]
    shape, limits = _first_block(nest.kernel.extents, group, WARP)
    if blocks.tile_bytes(shape, footprint) > SHARED_BYTES:
        if group.rows > 1 or any(overshoot):
            return None
        shape[-1] = 1
    share = nest.kernel.points // _ENOUGH_BLOCKS
    most = max(2 * WARP, min(MACHINES["cuda"].block_points, share))
    return blocks.grown(shape, limits, footprint, most, SHARED_BYTES)


def _keeping_threads_busy(group: PointGroup, shape: Sequence[int]) -> PointGroup:
    while group.rows > 1 and group.rows * THREADS > math.prod(shape):
        group = group._replace(rows=group.rows // 2)
    return group


def _read_halo(body: Sequence[Assignment], rank: int) -> blocks.Halo:
    offsets = [[0] for _ in range(rank)]
    for index in (index for expr in _reads(body) for index in expr.detail[1]):
        if index.axis is not None and abs(index.offset) <= 16:
            offsets[index.axis].append(index.offset)
    return tuple((min(seen), max(seen)) for seen in offsets)
