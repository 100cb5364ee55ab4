"""The passes that schedule a streamed kernel for a GPU. `planning/rings.py` describes its tiles."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from autofuse._stencil.domain import Domain, Interior, Range, interior_of
from autofuse._stencil.index import Point, RangeTest, axis
from autofuse._stencil.loops import exports
from autofuse._stencil.loops.ir import (
    Barrier,
    Compute,
    For,
    If,
    IfAligned,
    Let,
    LoopKernel,
    Pass,
    Points,
    RotateRings,
    Statement,
    WriteShared,
)
from autofuse._stencil.planning.blocks import block_counts
from autofuse._stencil.planning.costs import operation_count
from autofuse._stencil.planning.nest import Assignment
from autofuse._stencil.planning.rings import RegisterRings
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.threads import WARP

#: The multiprocessors of an H100.
_MULTIPROCESSORS = 132
_MORE_WAVES = 6
#: A block has at least this many slices for each warm-up step that only fills its rings.
_LEAST_HEIGHT = 3
_MOST_UNROLLED = 6


def walk_slices(kernel: LoopKernel) -> LoopKernel:
    """Each block walks along axis 0, and at every step each phase computes one slice.

    points of phase 1      →      for number in blocks:
    points of phase 0                 i1, i2 = the thread's first point in a slice
                                      for step:
                                          write shared memory, between barriers
                                          slice step + 1 of phase 1
                                          slice step of phase 0
                                          rotate the rings
    """
    nest, schedule = kernel.nest, kernel.schedule
    rings, extents = RegisterRings.of(nest, schedule), nest.kernel.extents
    threads, filling = WARP * rings.warps, -rings.halo[0][0]
    height = _height(extents, rings, schedule)
    # If the loop is unrolled by a ring's length, rotating the ring only renames registers.
    unroll = min(max(rings.lengths.values()), _MOST_UNROLLED)
    height += -(height + filling) % unroll

    places = (f"threadIdx.x / {WARP} * {rings.rows}", f"threadIdx.x % {WARP} * {rings.lanes}")
    spans = enumerate(zip(places[3 - len(extents) :], rings.halo[1:], strict=True), 1)
    counters = [Let(f"i{n}", f"b{n} + (int)({place}) - {-low}") for n, (place, (low, _)) in spans]
    exchange: list[Statement] = [Barrier(), WriteShared(), Barrier()] if rings.shared else []
    step = [Let("i0", f"b0 + step - {filling}"), *exchange, *kernel.body, RotateRings()]
    walk = For("step", 0, height + filling - 1, step, unroll=unroll)
    kernel = dataclasses.replace(kernel, threads=threads, rings=rings)
    return kernel.in_blocks([height, *rings.useful], [*exports.window(kernel), *counters, walk])


def split_off_boundary(kernel: LoopKernel) -> LoopKernel:
    """Gives blocks that touch neither the boundary nor the export window code without checks.

    for step:        →      if not aligned:  for step:  compute, without packs
        slices              elif interior:   for step:  compute, without checks
                            else:            for step:  compute and export, with checks
    """
    box = _first_points(kernel)

    def rule(walk: Statement) -> list[Statement] | None:
        if not (isinstance(walk, For) and walk.counter == "step"):
            return None
        general = _computing(kernel, walk, Domain(box), is_packed=True)
        special = _computing(kernel, walk, interior := interior_of(box), is_packed=True)
        unaligned = dataclasses.replace(_computing(kernel, walk, Domain(box), False), unroll=1)
        if _size(general) == _size(special) or not _is_common(kernel, interior):
            return [IfAligned([general], [unaligned])]
        either = If(_interior_conditions(kernel, interior), [special], [general], by_warp=True)
        return [IfAligned([either], [unaligned])]

    return kernel.rewritten(rule)


PASSES: tuple[Pass, ...] = (walk_slices, split_off_boundary)


def _height(extents: Sequence[int], rings: RegisterRings, schedule: Schedule) -> int:
    """The slices in a block. Tall blocks repeat less warm-up, and short ones fill the last wave."""
    at_once = _MULTIPROCESSORS * rings.resident_blocks(schedule)
    columns, filling = math.prod(block_counts(extents[1:], rings.useful)), -rings.halo[0][0]

    def duration(height: int) -> int:
        return -(-columns * -(-extents[0] // height) // at_once) * (height + filling)

    options = range(schedule.waves, schedule.waves + _MORE_WAVES)
    heights = (-(-extents[0] // max(waves * at_once // columns, 1)) for waves in options)
    return min(max(min(heights, key=duration), _LEAST_HEIGHT * filling), extents[0])


def _reach(kernel: LoopKernel) -> list[Range]:
    """The offsets from a block's corner to the first points of its threads, over all steps."""
    rings = kernel.rings
    assert rings is not None
    patch = (rings.rows, rings.lanes)[3 - len(kernel.block) :]
    spans = zip(rings.halo[1:], rings.covered, patch, strict=True)
    across = ((low, low + extent - size) for (low, _), extent, size in spans)
    return [(rings.halo[0][0], kernel.block[0] - 1), *across]


def _first_points(kernel: LoopKernel) -> list[Range]:
    """The box that holds the first point of every thread, in every block and at every step."""
    axes = zip(_reach(kernel), kernel.nest.kernel.extents, kernel.block, strict=True)
    return [(low, (extent - 1) // size * size + high) for (low, high), extent, size in axes]


def _is_common(kernel: LoopKernel, interior: Interior) -> bool:
    """Whether enough blocks lie within the interior to justify separate code for them."""
    share = 1.0
    axes = zip(_reach(kernel), interior.box, kernel.nest.kernel.extents, kernel.block, strict=True)
    for (low, high), (first, last), extent, size in axes:
        corners = range(0, extent, size)
        share *= sum(first <= b + low and b + high <= last for b in corners) / len(corners)
    return share >= 0.2


def _interior_conditions(kernel: LoopKernel, interior: Interior) -> list[str]:
    reach = _reach(kernel)
    conditions = [
        f"b{n} >= {first - low} && b{n} <= {last - high}"
        for n, ((low, high), (first, last)) in enumerate(zip(reach, interior.box, strict=True))
    ]
    for subject, first, last in interior.holes:
        n = subject.axis
        assert n is not None
        conditions.append(f"(b{n} > {last - reach[n][0]} || b{n} < {first - reach[n][1]})")
    return conditions + [f"!({exports.meets_window(kernel)})"] * bool(kernel.nest.exports)


def _size(walk: For) -> int:
    computes = (inner for each in walk.body if isinstance(each, If) for inner in each.body)
    return sum(
        operation_count(each.value for each in compute.assignments)
        for compute in computes
        if isinstance(compute, Compute)
    )


def _computing(kernel: LoopKernel, walk: For, domain: Domain, is_packed: bool) -> For:
    """The loop over the steps, with each phase's Points replaced by code for this domain."""
    rings, body = kernel.rings, list[Statement]()
    assert rings is not None
    for each in walk.body:
        if isinstance(each, Points):
            each = If([], [_slice(kernel, each.phase, domain, is_packed)])
        body.append(each)
    if kernel.nest.exports and not isinstance(domain, Interior):
        # Exports follow all phases, because the CUDA compiler moves no load across a jump.
        places = {phase: f"i0 + {rings.leads[phase]}" for phase in kernel.nest.exports}
        stores = [
            If(
                [f"{at} >= low0", f"{at} <= high0"],
                [_slice(kernel, phase, domain, is_packed, True)],
            )
            for phase, at in places.items()
        ]
        body.insert(-1, If([exports.meets_window(kernel)], stores))
    return dataclasses.replace(walk, body=body)


def _slice(
    kernel: LoopKernel, phase: int, domain: Domain, is_packed: bool, is_export: bool = False
) -> Compute:
    """The code for one thread's patch of a phase's slice, or for exporting that patch.

    A block that meets the export window exports its whole width.
    """
    nest, rings = kernel.nest, kernel.rings
    assert rings is not None
    offsets = [(rings.leads[phase], *offset) for offset in rings.patch]
    patch = [tuple(axis(n).shifted(by) for n, by in enumerate(at)) for at in offsets]
    assignments = (nest.exports if is_export else nest.generic_bodies)[phase]
    # Wrap stray loads into bounds. Unlike a clamp, a wrap keeps packs of neighbours adjacent.
    moved = nest.moved(assignments, domain, patch, domain.mod)
    points = (point for point in patch for _ in assignments)
    only_if = {
        each.target: _ownership_conditions(kernel, point)
        for each, point in zip(moved, points, strict=True)
        if each.target.op == "load"
    }
    moved = [_with_aligned_guards(each, len(kernel.block) - 1, rings.lanes) for each in moved]
    return Compute(moved, domain, False, rings.lanes if is_packed else 1, only_if)


def _ownership_conditions(kernel: LoopKernel, point: Point) -> list[str]:
    """The conditions under which the point belongs to this block, and not to its halo.

    Along the fastest axis a block owns whole packs, so all lanes share one condition.
    """
    offsets = [*(index.offset for index in point[:-1]), 0]
    sizes = enumerate(zip(offsets, kernel.block, strict=True))
    return [f"(unsigned)(i{n} - b{n} + {offset}) < {size}" for n, (offset, size) in sizes]


def _with_aligned_guards(assignment: Assignment, fastest: int, lanes: int) -> Assignment:
    """Rounds the guards to multiples of `lanes`, so that lanes with equal guards can form a pack.

    That is exact, because a thread's first point is a multiple of `lanes`.
    """

    def rounded(test: RangeTest) -> RangeTest:
        low, high = test.lowest + -test.lowest % lanes, test.highest - test.highest % lanes
        return RangeTest(test.subject, low, high) if test.subject.axis == fastest else test

    guards: Sequence[RangeTest] = assignment.guards
    return assignment._replace(guards=tuple(map(rounded, guards)))
