"""Prints a kernel as CUDA C++. It includes no header, so NVRTC needs no toolkit."""

from __future__ import annotations

import math

from autofuse._stencil.domain import Domain, interior_of
from autofuse._stencil.emit import scalars
from autofuse._stencil.emit.body import block, if_else, only_if, statements
from autofuse._stencil.emit.symbols import NAME, KernelCode, Symbols, block_origins, split
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import LARGE_BODY, operation_count
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Assignment, Nest
from autofuse._stencil.planning.runs import Run
from autofuse._stencil.planning.schedule import Schedule
from autofuse._stencil.planning.threads import (
    RESIDENT_THREADS,
    WARP,
    Sharing,
    fills_the_gpu,
    share_out,
)

PACK = "template <typename T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };"
PRELUDE = (
    """\
#define INLINE static __device__ __forceinline__
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
template <class T> INLINE T negated(T x) { return -x; }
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
    + f"\n{PACK}"
)


def emit(nest: Nest, layouts: Layouts, schedule: Schedule) -> KernelCode:
    extents, sharing = nest.kernel.extents, share_out(nest, layouts, schedule)
    shape, threads = sharing.block, sharing.threads
    counts = blocks.block_counts(extents, shape)
    symbols = Symbols(nest, layouts, shape)

    lines = [
        f"const Index number = backwards ? {math.prod(counts) - 1} - blockIdx.x : blockIdx.x;",
        *block_origins("number", counts, shape),
    ]
    for phase in nest.phases:
        lines += _loop(nest, phase, sharing, symbols)
        lines += ["__syncthreads();"] * (phase > 0)
    tiles = (f"__shared__ {array}" for array in symbols.tile_arrays(sharing.spare))
    is_small = max(symbols.largest, 2 * max(extents)) < 2**31 - 1
    index_type = f"typedef {'int' if is_small else 'long long'} Index;"
    signature = ", ".join(map(" ".join, [("int", "backwards"), *symbols.parameters()]))
    # The boundary's code would otherwise claim registers that the interior has no use for.
    is_held = schedule.few_registers and fills_the_gpu(nest)
    limits = f"__launch_bounds__({threads}{f', {RESIDENT_THREADS // threads}' * is_held})"
    header = f'extern "C" __global__ void {limits} {NAME}({signature})'
    launch = {"blocks": math.prod(counts), "threads": threads}
    return symbols.code(block(header, [index_type, *symbols.tables(), *tiles, *lines]), launch)


def _loop(nest: Nest, phase: int, sharing: Sharing, symbols: Symbols) -> list[str]:
    """The threads of a block share out the runs in the block and its halo."""
    run, shape, threads = sharing.runs[phase], sharing.block, sharing.threads
    box, runs = nest.box(phase), run.counts(shape, nest.halos[phase])
    lines, starts, in_range = [], [], []
    for n, (digit, (first, last)) in enumerate(zip(split("run", runs), box, strict=True)):
        stride = run.stride(n)
        scaled = f"{digit} * {stride}" if stride > 1 else digit
        lines.append(f"const Index i{n} = b{n} + (int)({scaled}){f' + {first}' * bool(first)};")
        final = (nest.kernel.extents[n] - 1) // shape[n] * shape[n] + first + (runs[n] - 1) * stride
        in_range += [f"i{n} <= {last}"] * (final > last)
        starts.append((first, min(final, last - (last - first) % run.lanes * (n == run.rank - 1))))
    lines += only_if(in_range, _run(nest, phase, run, Domain(starts), symbols))
    count = math.prod(runs)
    if count > threads:
        header = f"for (unsigned run = threadIdx.x; run < {count}; run += {threads})"
        return ["#pragma unroll 1", *block(header, lines)]
    guard = [f"run < {count}"] * (count < threads)
    return block("", ["const unsigned run = threadIdx.x;", *only_if(guard, lines)])


def _run(nest: Nest, phase: int, run: Run, starts: Domain, symbols: Symbols) -> list[str]:
    """One run, whose first point is in `starts`."""
    lines = _aligned_run(nest, phase, run, starts, symbols)
    if aligned := symbols.alignment_tests():  # An input may be a view that starts anywhere.
        return if_else(aligned, lines, _point_by_point(nest, phase, run, starts, symbols))
    return lines


def _aligned_run(nest: Nest, phase: int, run: Run, starts: Domain, symbols: Symbols) -> list[str]:
    def at_once(body: list[Assignment], domain: Domain) -> list[str]:
        return statements(run.together(body, domain), domain, symbols, jumps=True, lanes=run.lanes)

    interior = interior_of(nest.box(phase))
    special = nest.body(phase, interior)
    clear = Domain(run.firsts(interior.box))
    conditions = symbols.inside(clear.box, run.widened(interior.holes), starts)
    if not conditions:
        return at_once(special, clear)

    general = nest.body(phase, _reached(run, starts))
    size = operation_count(assignment.value for assignment in general)
    if size <= LARGE_BODY or run.points == 1:
        edge = at_once(general, starts)
    else:
        edge = _point_by_point(nest, phase, run, starts, symbols)
    first, last = clear.box[-1]
    is_narrow = last - first + 1 < 2 * WARP and clear.box[-1] != starts.box[-1]
    if is_narrow or any(low > high for low, high in clear.box):
        return edge  # Hardly a warp would be clear of the boundary.
    if run.points == 1 and LARGE_BODY < size == operation_count(a.value for a in special):
        return edge  # The boundary differs only in addresses, which are little beside the rest.
    # A warp decides as one, or it would run both versions.
    is_clear = f"__all_sync(__activemask(), {' && '.join(conditions)})"
    return if_else([is_clear], at_once(special, clear), edge)


def _reached(run: Run, starts: Domain) -> Domain:
    return Domain([(first, last + run.reach(n)) for n, (first, last) in enumerate(starts.box)])


def _point_by_point(
    nest: Nest, phase: int, run: Run, starts: Domain, symbols: Symbols
) -> list[str]:
    reached = _reached(run, starts)
    lines = statements(nest.body(phase, reached), reached, symbols, jumps=True)
    for n, reach, step in reversed(run.walks()):
        header = f"for (Index i{n} = top{n}; i{n} <= top{n} + {reach}; i{n} += {step})"
        lines = [f"const Index top{n} = i{n};", "#pragma unroll 1", *block(header, lines)]
    return lines
