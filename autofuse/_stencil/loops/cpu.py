"""The passes that schedule a kernel for a CPU."""

from __future__ import annotations

import dataclasses
import math
import statistics

import torch

from autofuse._stencil.index import dot
from autofuse._stencil.loops import exports
from autofuse._stencil.loops.cpu_rows import loop_over_rows
from autofuse._stencil.loops.cpu_vectors import vectorise_rows
from autofuse._stencil.loops.ir import (
    AccumulatorStage,
    AccumulatorStep,
    For,
    LoopKernel,
    Pass,
    Points,
    Statement,
)
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import MACHINES, price
from autofuse._stencil.planning.nest import Nest

#: Less work than this takes about as long as waking the other threads.
_WORTH_THREADS = 300_000
#: The width of a block that reads along columns. With a power-of-two stride, no more rows than this
#: fit in the L1 cache.
_COLUMNS = 8
#: The widest block. A reduction's is narrower, so that its buffer of terms stays in the L1 cache.
_LONGEST_ROW, _LONGEST_REDUCED_ROW = 8192, 2048
_MOST_REDUNDANCY = 1.3


def cut_into_blocks(kernel: LoopKernel) -> LoopKernel:
    """Cuts the grid into blocks that fit the cache, which are divided among the threads.

    points          →      for number in blocks:
                               b0, b1 = its corner
                               points
    """
    nest, schedule = kernel.nest, kernel.schedule
    work = nest.kernel.points * (sum(map(price, nest.expressions)) + 4 * len(nest.kernel.stores))
    # A scatter goes in order on one thread, since its indices may repeat.
    is_shared = work > _WORTH_THREADS and not nest.kernel.scatters
    threads = torch.get_num_threads() if is_shared else 1
    block = nest.kernel.extents if nest.kernel.scatters else _block_shape(kernel, threads)
    if not is_shared or nest.kernel.reductions:
        schedule = dataclasses.replace(schedule, rows=1)
    kernel = dataclasses.replace(kernel, schedule=schedule, threads=threads)
    return kernel.in_blocks(block, kernel.body)


def slide_tiles(kernel: LoopKernel) -> LoopKernel:
    """Sliding window: the phases walk the slowest axis together, so tiles hold only a few slices.

    points of phase 1      →      for step:
    points of phase 0                 slice step + 1 of phase 1
                                      slice step of phase 0
    """
    if not kernel.nest.tiles or len(kernel.block) == 1:
        return kernel
    lead = max(halo[0][1] - halo[0][0] for halo in kernel.nest.halos.values())
    (each_block,) = kernel.body
    assert isinstance(each_block, For)
    phases: list[Statement] = []
    for points in (each for each in each_block.body if isinstance(each, Points)):
        phases += [points, *exports.of_slice(kernel, points.phase)]
    walk = For("step", f"b0 - {lead}", f"b0 + {kernel.block[0] - 1}", phases)
    kernel = dataclasses.replace(kernel, slides=True)
    return kernel.in_blocks(kernel.block, [*exports.window(kernel), walk])


def accumulate(kernel: LoopKernel) -> LoopKernel:
    """Gives each block its own partial result, so the total does not depend on the threads.

    for number in blocks:      →      for number in blocks:
        for i0:                           declare sum
            row                           for i0:
                                              row, whose terms go into a buffer
                                              add them to sum
                                          partials[number] = sum
    """
    fields = kernel.nest.kernel.reductions
    kernel.layouts.partial_counts.update(dict.fromkeys(fields, kernel.block_count))

    def steps(stage: AccumulatorStage) -> list[Statement]:
        return [AccumulatorStep(stage, field) for field in fields]

    def rule(statement: Statement) -> list[Statement] | None:
        if isinstance(statement, Points) and statement.phase == 0:
            return [*steps("begin_row"), statement, *steps("end_row")]
        if isinstance(statement, For) and statement.kind == "blocks":
            body = [*steps("declare"), *statement.body, *steps("store")]
            return [dataclasses.replace(statement, body=body)]
        return None

    return kernel.rewritten(rule)


PASSES: tuple[Pass, ...] = (
    cut_into_blocks,
    slide_tiles,
    loop_over_rows,
    accumulate,
    vectorise_rows,
)


def _is_transposing(kernel: LoopKernel) -> bool:
    """Whether some load runs along a column, and so touches a new cache line at each point."""
    *outer, (inner, _) = (index.terms[0] for index in kernel.nest.own_point)
    for field, point in (expr.detail for expr in kernel.nest.expressions if expr.op == "load"):
        steps = dict(dot(point, kernel.layouts[field].stride).terms)
        if abs(steps.get(inner, 0)) >= 64 and any(
            0 < abs(steps.get(atom, 0)) <= 2 for atom, _ in outer
        ):
            return True
    return False


def _block_shape(kernel: LoopKernel, threads: int) -> list[int]:
    nest, extents = kernel.nest, kernel.nest.kernel.extents
    longest = _LONGEST_REDUCED_ROW if nest.kernel.reductions else _LONGEST_ROW
    if nest.tiles:
        shape = _tiled_block(nest, kernel.schedule.tile_bytes)
    else:
        # Short enough that the rows and planes around a point stay in the cache.
        shape = [*extents[:-1], min(extents[-1], _COLUMNS if _is_transposing(kernel) else longest)]
        if len(extents) > 2:
            shape[-2] = min(extents[-2], max(8, _LONGEST_ROW // shape[-1]))
    # Several blocks for each thread balance the load, but every block must refill its tiles.
    wanted = 1 if threads == 1 else (2 if nest.tiles else 8) * threads
    for number in range(len(shape)):
        pieces = -(-wanted // math.prod(blocks.block_counts(extents, shape)))
        shape[number] = -(-shape[number] // pieces)
    # Keep the number of blocks, but make their sizes equal.
    *outer, width = blocks.block_counts(extents, blocks.block_counts(extents, shape))
    return [*outer, min(width + -width % 16, extents[-1]) if nest.tiles else width]


def has_room_for_tiles(nest: Nest, most_bytes: int) -> bool:
    """Whether the tiles fit in `most_bytes`, with a block whose halos add little work."""
    shape, rings = [1, *_tiled_block(nest, most_bytes)[1:]], _rings(nest)
    wasted = (blocks.redundancy(shape[1:], halo[1:]) for halo in nest.halos.values())
    is_lean = statistics.mean(wasted) <= _MOST_REDUNDANCY
    return is_lean and blocks.tile_bytes(shape, rings) <= most_bytes


def _rings(nest: Nest) -> list[tuple[blocks.Halo, int]]:
    """The footprint of the tiles as sliding windows along axis 0."""
    return [
        (((1, nest.slices(tile)), *halo[1:]), size)
        for tile, (halo, size) in zip(nest.tiles, nest.footprint(), strict=True)
    ]


def _tiled_block(nest: Nest, most_bytes: int) -> list[int]:
    extents, machine = nest.kernel.extents, MACHINES["cpu"]
    if len(extents) == 1:
        return blocks.grown([1], extents, nest.footprint(), 4 * machine.block_width, most_bytes)
    shape = [1] * (len(extents) - 1) + [min(extents[-1], machine.block_width)]
    most_points = math.prod(extents) if nest.kernel.is_streamed else machine.block_points
    shape = blocks.grown(shape, (1, *extents[1:]), _rings(nest), most_points, most_bytes)
    return [extents[0], *shape[1:]]
