"""Prints a kernel as CUDA C++. It includes no header, so NVRTC needs no toolkit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from autofuse._stencil.domain import Domain, Range, interior_of
from autofuse._stencil.emit import scalars
from autofuse._stencil.emit.body import block, if_else, only_if, statements
from autofuse._stencil.emit.symbols import NAME, KernelCode, Symbols, block_origins, split
from autofuse._stencil.evaluate import Evaluator
from autofuse._stencil.expression import Expr, postorder
from autofuse._stencil.index import Point, Test, axes, replaced
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import MACHINES, is_slow, operation_count, price
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.schedule import Schedule

_THREADS = 256
_WARP = 32
#: What every GPU lets a block declare.
_SHARED_BYTES = 48 << 10
#: About as many threads as a large GPU runs at once. Below this, each takes one point.
_ENOUGH_THREADS = 1 << 17
_ENOUGH_BLOCKS = 512
#: A multiprocessor has 64 registers for each of this many threads.
_RESIDENT_THREADS = 1024
#: A point that costs more than this is computed with fewer others than the schedule allows.
_MOST_PER_THREAD = 130
#: A body of more operations is costly to compile twice.
_LARGE_BODY = 300

PRELUDE = (
    """\
#define INLINE static __device__ __forceinline__
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
INLINE float float_of_bits(unsigned bits) { return __uint_as_float(bits); }
INLINE unsigned bits_of_float(float x) { return __float_as_uint(x); }
INLINE float from_half(unsigned short h) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
  return x;
}
INLINE unsigned short to_half(float x) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}"""
    + scalars.PRELUDE
)


class _Rows(NamedTuple):
    """The points that one thread computes together: `length` of them, `step` apart on an axis."""

    axis: int
    length: int
    step: int

    @property
    def reach(self) -> int:
        return (self.length - 1) * self.step

    def firsts(self, box: Sequence[Range]) -> list[Range]:
        """The first points of the runs that lie wholly in a box."""
        return [(a, b - self.reach * (n == self.axis)) for n, (a, b) in enumerate(box)]


def emit(nest: Nest, layouts: Layouts, schedule: Schedule) -> KernelCode:
    extents = nest.kernel.extents
    interiors = {phase: nest.body(phase, interior_of(nest.box(phase))) for phase in nest.phases}
    rows = {phase: _rows(nest, body, schedule) for phase, body in interiors.items()}
    spare = [
        max((run.reach for phase, run in rows.items() if phase and run.axis == n), default=0)
        for n in range(len(extents))
    ]
    shape: list[int] | None
    if not nest.tiles:
        shape = _plain_block(extents, interiors[0], rows[0], schedule.width)
    elif (shape := _tiled_block(nest, rows[0], spare)) is None:
        return emit(nest, layouts, dataclasses.replace(schedule, rows=schedule.rows // 2))
    counts = blocks.block_counts(extents, shape)
    if nest.tiles:
        rows = {phase: _keeping_threads_busy(run, shape) for phase, run in rows.items()}
    most_runs = max(math.prod(_runs(shape, nest.halos[phase], rows[phase])) for phase in rows)
    threads = min(_THREADS, -(-most_runs // _WARP) * _WARP)
    symbols = Symbols(nest, layouts, shape)

    lines = [
        f"const Index number = backwards ? {math.prod(counts) - 1} - blockIdx.x : blockIdx.x;",
        *block_origins("number", counts, shape),
    ]
    for phase in nest.phases:
        lines += _loop(nest, phase, rows[phase], shape, threads, symbols)
        lines += ["__syncthreads();"] * (phase > 0)
    arrays = [*symbols.tables(), *(f"__shared__ {array}" for array in symbols.tile_arrays(spare))]
    is_small = max(symbols.largest, 2 * max(extents)) < 2**31 - 1
    index_type = f"typedef {'int' if is_small else 'long long'} Index;"
    signature = ", ".join(map(" ".join, [("int", "backwards"), *symbols.parameters()]))
    # The boundary's code would otherwise claim registers that the interior has no use for.
    is_held = schedule.few_registers and nest.kernel.points >= _ENOUGH_THREADS
    limits = f"__launch_bounds__({threads}{f', {_RESIDENT_THREADS // threads}' * is_held})"
    header = f'extern "C" __global__ void {limits} {NAME}({signature})'
    launch = {"blocks": math.prod(counts), "threads": threads}
    return symbols.code(block(header, [index_type, *arrays, *lines]), launch)


def _reads(body: Sequence[Assignment]) -> list[Expr]:
    everything = postorder(assignment.value for assignment in body)
    return [expr for expr in everything if expr.op in ("load", "tile")]


def _rows(nest: Nest, body: Sequence[Assignment], schedule: Schedule) -> _Rows:
    """Several points a thread keep more loads in flight, and neighbours share theirs."""
    extents = nest.kernel.extents
    values = postorder(assignment.value for assignment in body)
    # Slow routines are bound by arithmetic and take many registers, so they gain nothing.
    work = sum(price(expr) * (3 if is_slow(expr) else 1) for expr in values)
    length = schedule.rows
    while length > 1 and (
        work * length > _MOST_PER_THREAD * schedule.rows
        or len(body) * length > 4 * schedule.rows
        or nest.kernel.points < _ENOUGH_THREADS * length
    ):
        length //= 2
    if len(extents) == 1:
        return _Rows(0, 1 if nest.tiles else length, _THREADS)
    reads = {expr.detail for expr in _reads(body)}
    domain = Domain(nest.box(0))

    def shared(number: int) -> int:
        step = replaced(nest.own_point, number, nest.own_point[number].shifted(1))
        return sum((source, domain.move(point, step)) in reads for source, point in reads)

    long_enough = [n for n, extent in enumerate(extents[:-1]) if extent >= 2 * length]
    return _Rows(max(long_enough, key=shared), length, 1) if long_enough else _Rows(0, 1, 1)


def _first_block(extents: Sequence[int], rows: _Rows, width: int) -> tuple[list[int], list[int]]:
    """The block to grow from, and its limits. It holds whole runs, so no two blocks share one."""
    shape, limits = [1] * len(extents), list(extents)
    shape[rows.axis], shape[-1] = rows.length, min(extents[-1], width)
    limits[rows.axis] += -limits[rows.axis] % rows.length
    return shape, limits


def _plain_block(
    extents: Sequence[int], body: Sequence[Assignment], rows: _Rows, width: int
) -> list[int]:
    """One run for each thread, arranged so that they share their loads in the cache."""
    if len(extents) == 1:
        return [_THREADS * rows.length]
    read = [(_read_halo(body, len(extents)), 1)]
    return blocks.grown(*_first_block(extents, rows, width), read, _THREADS * rows.length, math.inf)


def _tiled_block(nest: Nest, rows: _Rows, spare: Sequence[int]) -> list[int] | None:
    """None if runs this long leave the tiles no room."""
    footprint = [
        (tuple((low, high + more) for (low, high), more in zip(halo, spare, strict=True)), size)
        for halo, size in nest.footprint()
    ]
    shape, limits = _first_block(nest.kernel.extents, rows, _WARP)
    if blocks.tile_bytes(shape, footprint) > _SHARED_BYTES:
        if rows.length > 1 or any(spare):
            return None
        shape[-1] = 1
    share = nest.kernel.points // _ENOUGH_BLOCKS
    most = max(2 * _WARP, min(MACHINES["cuda"].block_points, share))
    return blocks.grown(shape, limits, footprint, most, _SHARED_BYTES)


def _keeping_threads_busy(rows: _Rows, shape: Sequence[int]) -> _Rows:
    while rows.length > 1 and rows.length * _THREADS > math.prod(shape):
        rows = rows._replace(length=rows.length // 2)
    return rows


def _runs(shape: Sequence[int], halo: blocks.Halo, rows: _Rows) -> list[int]:
    """How many runs of rows cover a block and its halo, along each axis."""
    runs = blocks.padded(shape, halo)
    runs[rows.axis] = -(-runs[rows.axis] // rows.length)
    return runs


def _read_halo(body: Sequence[Assignment], rank: int) -> blocks.Halo:
    offsets = [[0] for _ in range(rank)]
    for index in (index for expr in _reads(body) for index in expr.detail[1]):
        if index.axis is not None and abs(index.offset) <= 16:
            offsets[index.axis].append(index.offset)
    return tuple((min(seen), max(seen)) for seen in offsets)


def _loop(
    nest: Nest, phase: int, rows: _Rows, shape: Sequence[int], threads: int, symbols: Symbols
) -> list[str]:
    """The threads of a block share out the runs of rows in the block and its halo."""
    box, runs = nest.box(phase), _runs(shape, nest.halos[phase], rows)
    lines, starts, in_range = [], [], []
    for n, (digit, (first, last)) in enumerate(zip(split("run", runs), box, strict=True)):
        stride = rows.length if n == rows.axis and rows.step == 1 else 1
        scaled = f"{digit} * {stride}" if stride > 1 else digit
        lines.append(f"const Index i{n} = b{n} + (int)({scaled}){f' + {first}' * bool(first)};")
        final = (nest.kernel.extents[n] - 1) // shape[n] * shape[n] + first + (runs[n] - 1) * stride
        in_range += [f"i{n} <= {last}"] * (final > last)
        starts.append((first, min(final, last)))
    lines += only_if(in_range, _run(nest, phase, rows, Domain(starts), symbols))
    count = math.prod(runs)
    if count > threads:
        header = f"for (unsigned run = threadIdx.x; run < {count}; run += {threads})"
        return ["#pragma unroll 1", *block(header, lines)]
    guard = [f"run < {count}"] * (count < threads)
    return block("", ["const unsigned run = threadIdx.x;", *only_if(guard, lines)])


def _run(nest: Nest, phase: int, rows: _Rows, starts: Domain, symbols: Symbols) -> list[str]:
    """One run of rows, whose first point is in `starts`."""
    interior = interior_of(nest.box(phase))
    special = nest.body(phase, interior)
    clear = Domain(rows.firsts(interior.box))
    holes = [
        Test(subject, lowest - rows.reach * (subject.axis == rows.axis), highest)
        for subject, lowest, highest in interior.holes
    ]
    conditions = symbols.inside(clear.box, holes, starts)
    if not conditions:
        return statements(_together(special, rows, clear), clear, symbols, jumps=True)

    reached = Domain(
        [(a, b + rows.reach * (n == rows.axis)) for n, (a, b) in enumerate(starts.box)]
    )
    general = nest.body(phase, reached)
    size = operation_count(assignment.value for assignment in general)
    if size <= _LARGE_BODY or rows.length == 1:
        edge = statements(_together(general, rows, starts), starts, symbols, jumps=True)
    else:
        i = f"i{rows.axis}"
        header = f"for (Index {i} = top; {i} <= top + {rows.reach}; {i} += {rows.step})"
        each = block(header, statements(general, reached, symbols, jumps=True))
        edge = [f"const Index top = {i};", "#pragma unroll 1", *each]
    first, last = clear.box[-1]
    is_narrow = last - first + 1 < 2 * _WARP and clear.box[-1] != starts.box[-1]
    if is_narrow or any(low > high for low, high in clear.box):
        return edge  # Hardly a warp would be clear of the boundary.
    if rows.length == 1 and _LARGE_BODY < size == operation_count(a.value for a in special):
        return edge  # The boundary differs only in addresses, which are little beside the rest.
    fast = statements(_together(special, rows, clear), clear, symbols, jumps=True)
    # A warp decides as one, or it would run both versions.
    return if_else([f"__all_sync(__activemask(), {' && '.join(conditions)})"], fast, edge)


def _together(body: Sequence[Assignment], rows: _Rows, starts: Domain) -> list[Assignment]:
    """The assignments of every point of a run, with what they have in common done once."""
    evaluator, own = Evaluator(starts), axes(len(starts.box))
    together = []
    for row in range(rows.length):
        point: Point = replaced(own, rows.axis, own[rows.axis].shifted(row * rows.step))
        for target, value, guards in body:
            source, at = target.detail
            place = Expr(target.op, target.dtype, detail=(source, starts.move(at, point)))
            moved = tuple(starts.move_test(guard, point) for guard in guards)
            together.append(Assignment(place, evaluator.value(value, point), moved))
    return together
