"""Prints a kernel as C++ with OpenMP and SIMD loops. It includes no header, so it compiles fast."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from autofuse import _torch
from autofuse._stencil.emit import cpu_math, cpu_threads, scalars
from autofuse._stencil.emit.body import block
from autofuse._stencil.emit.cpu_loops import LoopNest
from autofuse._stencil.emit.symbols import NAME, KernelCode, Symbols, block_origins
from autofuse._stencil.expression import Expr, postorder
from autofuse._stencil.index import dot
from autofuse._stencil.planning import blocks
from autofuse._stencil.planning.costs import MACHINES, price
from autofuse._stencil.planning.layout import Layouts
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.schedule import Schedule

#: Less work than this takes about as long as waking the other threads.
_WORTH_THREADS = 300_000
_HUGE_PAGES_FROM = 4 << 20
#: Of a block that reads by columns. A power of two apart, no more of them fit in the first cache.
_COLUMNS = 8

_PRELUDE = """\
#define INLINE static inline __attribute__((always_inline))
#define INF __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
typedef long long Index;
union Argument { void* pointer; double number; Index count; };
#ifdef __linux__
extern "C" int madvise(void*, unsigned long, int) noexcept;
#endif

// A large new tensor is unmapped memory, and faulting it in 4 KiB at a time can outlast the kernel.
INLINE void prefer_huge_pages(void* start, unsigned long bytes) {
#ifdef __linux__
  const unsigned long skipped = -(unsigned long)start % 4096;
  madvise((char*)start + skipped, (bytes - skipped) / 4096 * 4096, 14);
#endif
}
// The same number, of which the optimiser knows nothing.
INLINE Index hidden(Index number) { __asm__("" : "+r"(number)); return number; }
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> INLINE T fused(T a, T b, T c) { return a * b + c; }
#endif
INLINE float float_of_bits(unsigned bits) { union { unsigned i; float f; } u = {bits}; return u.f; }
INLINE unsigned bits_of_float(float x) { union { float f; unsigned i; } u = {x}; return u.i; }
INLINE float negated(float x) { return float_of_bits(bits_of_float(x) ^ 1u << 31); }
INLINE double negated(double x) {
  union { double f; unsigned long long i; } u = {x};
  u.i ^= 1ull << 63;
  return u.f;
}
// Float16 in plain arithmetic, which vectorises where the conversion instructions do not.
INLINE float from_half(unsigned short h) {
  const unsigned size = h & 0x7fff;
  const unsigned normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  const unsigned subnormal = bits_of_float((float)(int)size * 5.9604644775390625e-8f);
  return float_of_bits((size < 0x400 ? subnormal : normal) | (unsigned)(h & 0x8000) << 16);
}
INLINE unsigned short to_half(float x) {
  const unsigned bits = bits_of_float(x), size = bits & 0x7fffffff;
  const unsigned normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const unsigned subnormal = bits_of_float(float_of_bits(size) + 0.5f) - 0x3f000000;
  const unsigned special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  const unsigned finite = size < 0x38800000 ? subnormal : normal;
  return (size >= 0x47800000 ? special : finite) | (bits >> 16 & 0x8000);
}
"""


def prelude(functions: Collection[str]) -> str:
    """With declarations of these functions of the C library."""
    library = cpu_math.PRELUDE + "\n".join(cpu_math.declarations(functions))
    return _PRELUDE + cpu_threads.PRELUDE + library + scalars.PRELUDE


def emit(nest: Nest, layouts: Layouts, schedule: Schedule, threads: int) -> KernelCode:
    everything = postorder(a.value for body in nest.meaning.values() for a in body)
    work = nest.kernel.points * (sum(map(price, everything)) + 4 * len(nest.kernel.stores))
    shape = _block_shape(
        nest, _is_transposing(nest, everything, layouts), threads if work > _WORTH_THREADS else 1
    )
    counts = blocks.block_counts(nest.kernel.extents, shape)
    slides = bool(nest.tiles) and len(shape) > 1
    symbols = Symbols(nest, layouts, shape, slides, hides_strides=True)
    rows = schedule.rows if work > _WORTH_THREADS else 1
    loops = [
        line
        for phase in nest.phases
        for line in LoopNest(nest, phase, shape, symbols, rows).lines()
    ]
    if symbols.slides:
        lead = max(halo[0][1] - halo[0][0] for halo in nest.halos.values())
        loops = block(f"for (Index step = b0 - {lead}; step < b0 + {shape[0]}; ++step)", loops)

    parameters = symbols.parameters()
    signature = ", ".join(
        [*(f"{kind} {name}" for kind, name in parameters), "Index from, Index to"]
    )
    each_block = block(
        "for (Index number = from; number < to; ++number)",
        [*block_origins("number", counts, shape), *loops],
    )
    declarations = [*symbols.tables(), *symbols.hidden_strides()]
    declarations += [f"alignas(64) {array}" for array in symbols.tile_arrays()]
    worker = block(
        f"static __attribute__((noinline)) void {NAME}_blocks({signature})",
        declarations + each_block,
    )

    entry = [
        f"{kind} {name} = "
        + (
            f"a[{n}].number;"
            if kind == "double"
            else f"({kind.removesuffix(' __restrict__')})a[{n}].pointer;"
        )
        for n, (kind, name) in enumerate(parameters, 1)
    ]
    for field, name in symbols.fresh_buffers():
        if (size := field.numel * _torch.itemsize(field.dtype)) >= _HUGE_PAGES_FROM:
            entry.append(f"prefer_huge_pages({name}, {size});")
    call, count = f"{NAME}_blocks({', '.join(name for _, name in parameters)}", math.prod(counts)
    if work > _WORTH_THREADS and count > 1:
        entry.append(cpu_threads.shared_out(count, f"{call}, from, to)"))
    else:
        entry.append(f"{call}, 0, {count});")
    return symbols.code(worker + block(f'extern "C" void {NAME}(const Argument* a)', entry), {})


def _is_transposing(nest: Nest, everything: Iterable[Expr], layouts: Layouts) -> bool:
    """Whether something is read along columns, a cache line for each element of a row."""
    *outer, (inner, _) = (index.terms[0] for index in nest.own_point)
    for field, point in (expr.detail for expr in everything if expr.op == "load"):
        steps = dict(dot(point, layouts[field].stride).terms)
        if abs(steps.get(inner, 0)) >= 64 and any(
            0 < abs(steps.get(atom, 0)) <= 2 for atom, _ in outer
        ):
            return True
    return False


def _block_shape(nest: Nest, is_transposing: bool, threads: int) -> list[int]:
    extents, machine = nest.kernel.extents, MACHINES["cpu"]
    if not nest.tiles:
        # Short enough that the rows and planes around a point stay in the cache.
        shape = [*extents[:-1], min(extents[-1], _COLUMNS if is_transposing else 8192)]
        if len(extents) > 2:
            shape[-2] = min(extents[-2], max(8, 8192 // shape[-1]))
    elif len(extents) == 1:
        shape = blocks.grown(
            [1], extents, nest.footprint(), 4 * machine.block_width, machine.tile_bytes
        )
    else:
        rings = [
            (((1, nest.slices(tile)), *halo[1:]), size)
            for tile, (halo, size) in zip(nest.tiles, nest.footprint(), strict=True)
        ]
        shape = [1] * (len(extents) - 1) + [min(extents[-1], machine.block_width)]
        shape = blocks.grown(
            shape, (1, *extents[1:]), rings, machine.block_points, machine.tile_bytes
        )
        shape[0] = extents[0]
    # Several blocks a thread even out the load, but each starts its tiles afresh.
    wanted = 1 if threads == 1 else (2 if nest.tiles else 8) * threads
    for number in range(len(shape)):
        pieces = -(-wanted // math.prod(blocks.block_counts(extents, shape)))
        shape[number] = -(-shape[number] // pieces)
    # As many blocks again, but of equal size.
    return blocks.block_counts(extents, blocks.block_counts(extents, shape))
