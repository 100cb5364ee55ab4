"""The passes that schedule a kernel for a GPU.

A *group* is the PointGroup that one thread computes. A *worker* is a CUDA block, which may process
several of the grid's blocks in turn.
"""

from __future__ import annotations

import dataclasses
import math

from autofuse._stencil.domain import Domain, interior_of
from autofuse._stencil.loops.ir import (
    AccumulatorStep,
    Barrier,
    Compute,
    For,
    If,
    IfAligned,
    Let,
    LoopKernel,
    Pass,
    Points,
    Statement,
    inside,
    split,
)
from autofuse._stencil.planning.costs import LARGE_BODY, operation_count
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.threads import THREADS, WARP, map_to_threads

#: About as many CUDA blocks as a large GPU runs at once. Each block that reads a total has to add
#: up this many partial results.
_MOST_WORKERS = 512


def cut_into_blocks(kernel: LoopKernel) -> LoopKernel:
    """Picks the shape of a block, and the group of points that one thread computes.

    points of phase 1      →      for number in blocks:
    points of phase 0                 groups of phase 1
                                      barrier
                                      groups of phase 0
    """
    mapping = map_to_threads(kernel.nest, kernel.layouts, kernel.schedule)
    phases: list[Statement] = []
    for phase in kernel.nest.phases:
        phases.append(Points(phase, kernel.nest.box(phase), mapping.groups[phase]))
        phases += [Barrier()] * (phase > 0)
    kernel = dataclasses.replace(kernel, threads=mapping.threads, overshoot=mapping.overshoot)
    return kernel.in_blocks(mapping.block, phases)


def accumulate(kernel: LoopKernel) -> LoopKernel:
    """For reductions: a limited number of workers process the blocks, each with one partial result.

    for number in blocks:      →      declare sum, in each thread
        groups                        for number in this worker's blocks:
                                          groups, which add to sum
                                      partials[worker] = sum over its threads
    """
    nest, (loop,) = kernel.nest, kernel.body
    fields = [field for field in nest.kernel.reductions if not field.is_check]
    if not fields and not nest.totals:
        return kernel
    assert isinstance(loop, For)
    turns = -(-kernel.block_count // _MOST_WORKERS)
    workers = -(-kernel.block_count // turns)
    kernel.layouts.partial_counts.update(dict.fromkeys(fields, workers))
    if turns > 1 and nest.tiles:  # the next block fills the same tiles
        loop = dataclasses.replace(loop, body=[*loop.body, Barrier()])
    body: list[Statement] = [
        *(AccumulatorStep("declare", f) for f in fields),
        loop,
        *(AccumulatorStep("store", f) for f in fields),
    ]
    threads = max(kernel.threads, THREADS) if kernel.block_count == 1 else kernel.threads
    return dataclasses.replace(kernel, body=body, workers=workers, threads=threads)


def assign_threads(kernel: LoopKernel) -> LoopKernel:
    """Divides the groups of a block and its halo among the block's threads.

    groups      →      for run in threads:
                           i0, i1 = the first point of group number `run`
                           if that is in the grid:  one group
    """

    def rule(points: Points) -> list[Statement]:
        group, shape, extents = points.group, kernel.block, kernel.nest.kernel.extents
        counts = group.counts(shape, kernel.nest.halos[points.phase])
        digits = zip(split("run", counts), points.box, strict=True)
        counters, starts, in_range = [], [], []
        for n, (digit, (first, last)) in enumerate(digits):
            stride = group.stride(n)
            scaled = f"{digit} * {stride}" if stride > 1 else digit
            counters.append(Let(f"i{n}", f"b{n} + (int)({scaled}){f' + {first}' * bool(first)}"))
            final = (extents[n] - 1) // shape[n] * shape[n] + first + (counts[n] - 1) * stride
            in_range += [f"i{n} <= {last}"] * (final > last)
            highest = last - (last - first) % group.lanes * (n == group.rank - 1)
            starts.append((first, min(final, highest)))
        one_group = Points(points.phase, starts, group)
        body = [*counters, If(in_range, [one_group]) if in_range else one_group]
        return [For("run", 0, math.prod(counts) - 1, body, kind="threads")]

    return kernel.with_points(rule)


def check_alignment(kernel: LoopKernel) -> LoopKernel:
    """Adds a scalar fallback, since an input may be a view whose address is unfit for packs.

    one group      →      if aligned:  one group
                          else:        for each of its points:  compute
    """

    def rule(points: Points) -> list[Statement]:
        if points.group.lanes == 1:
            return [points]
        return [IfAligned([points], _point_by_point(kernel.nest, points))]

    return kernel.with_points(rule)


def split_off_boundary(kernel: LoopKernel) -> LoopKernel:
    """Gives interior groups their own code, without boundary checks.

    one group      →      if the whole warp is interior:  compute, without checks
                          else:                           compute, with checks
    """
    return kernel.with_points(lambda points: _one_group(kernel.nest, points))


PASSES: tuple[Pass, ...] = (
    cut_into_blocks,
    accumulate,
    assign_threads,
    check_alignment,
    split_off_boundary,
)


def _one_group(nest: Nest, points: Points) -> list[Statement]:
    phase, group, starts = points.phase, points.group, Domain(points.box)

    def at_once(body: list[Assignment], domain: Domain) -> list[Statement]:
        return [Compute(group.unroll_and_jam(body, domain), domain, lanes=group.lanes)]

    interior = interior_of(nest.box(phase))
    special = nest.body(phase, interior)
    inner = Domain(group.starts_within(interior.box))
    conditions = inside(inner.box, group.starts_touching(interior.holes), starts)
    if not conditions:
        return at_once(special, inner)

    general = nest.body(phase, _reached(points))
    size = operation_count(assignment.value for assignment in general)
    is_short = size <= LARGE_BODY or group.points == 1
    edge = at_once(general, starts) if is_short else _point_by_point(nest, points)
    first, last = inner.box[-1]
    is_narrow = last - first + 1 < 2 * WARP and inner.box[-1] != starts.box[-1]
    if is_narrow or any(low > high for low, high in inner.box):
        return edge  # Almost every warp would touch the boundary.
    if group.points == 1 and LARGE_BODY < size == operation_count(a.value for a in special):
        return edge  # The versions differ only in addresses, a small part of a large body.
    # The whole warp takes one side, since a divergent warp would run both.
    return [If(conditions, at_once(special, inner), edge, by_warp=True)]


def _reached(points: Points) -> Domain:
    """The domain of all points of the groups. `points.box` holds only their first points."""
    spans = enumerate(points.box)
    return Domain([(first, last + points.group.reach(n)) for n, (first, last) in spans])


def _point_by_point(nest: Nest, points: Points) -> list[Statement]:
    reached = _reached(points)
    body: list[Statement] = [Compute(nest.body(points.phase, reached), reached)]
    for n, reach, step in reversed(points.group.directions()):
        walk = For(f"i{n}", f"top{n}", f"top{n} + {reach}", body, step, unroll=1)
        body = [Let(f"top{n}", f"i{n}"), walk]
    return body
