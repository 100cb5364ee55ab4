"""Prints a kernel as C++ with threads and SIMD loops. It includes no header, to compile fast."""

from __future__ import annotations

from collections.abc import Collection

from autofuse import _torch
from autofuse._stencil.emit import cpu_math, cpu_reductions, cpu_threads, scalars
from autofuse._stencil.emit.body import block, only_if
from autofuse._stencil.emit.printer import LoopPrinter
from autofuse._stencil.emit.symbols import KERNEL_NAME, KernelCode, argument
from autofuse._stencil.expression import Field, postorder
from autofuse._stencil.loops.ir import (
    AccumulatorStep,
    EdgeVectors,
    For,
    LoopKernel,
    Statement,
    VectorLoop,
)

_HUGE_PAGES_FROM = 4 << 20
#: A vector loop would compute both sides of a `guarded` expression. With this `trusts` it computes
#: only the fast side and records failed tests in `doubts`. A row with a failure is then recomputed.
_DEFERRED_GUARD = "const auto trusts = [&](bool test) { doubts[lane] |= !test; return true; };"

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
template <class T> INLINE void add_to(T& place, T value) { place += value; }
// Runs a native loop: see runtime/loop.py. A launch is a kernel and the offset of its arguments.
extern "C" __attribute__((weak)) Index run_table(
    const Argument* row, Index rows, const Argument* launches, Index count) {
  for (Index done = 0; done < rows; ++done, row += launches[2 * count + 1].count)
    for (const Argument* launch = launches; launch < launches + 2 * count; launch += 2) {
      const bool* goes_on = (const bool*)row[launch[3].count - 1].pointer;
      if (goes_on && !*goes_on) return rows;
      if (((int (*)(const Argument*))launch[0].pointer)(row + launch[1].count)) return done;
    }
  return rows;
}
// Returns its argument, but hides the value from the optimiser.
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
    """The C++ that precedes the kernels, with declarations of these functions of the C library."""
    library = cpu_math.PRELUDE + "\n".join(cpu_math.declarations(functions))
    return _PRELUDE + cpu_threads.PRELUDE + library + scalars.PRELUDE + cpu_reductions.PRELUDE


def emit(kernel: LoopKernel) -> KernelCode:
    """Prints a function for a range of blocks, and an entry point that takes an argument array."""
    printer = _CpuPrinter(kernel)
    symbols, loops = printer.symbols, printer.lines(kernel.body)
    totals = [printer.total(field) for field in kernel.nest.totals]
    may_fail = any(field.is_check for field in kernel.nest.kernel.reductions)

    parameters = symbols.parameters()
    passed = [*parameters, *((kind, name) for kind, name, _ in totals)]
    passed += [("int*", "failure")] * may_fail
    signature = ", ".join([*map(" ".join, passed), "Index from, Index to"])
    declarations = [*symbols.tables(), *symbols.hidden_strides()]
    declarations += [f"alignas(64) {array}" for array in symbols.tile_arrays()]
    header = f"static __attribute__((noinline)) void {KERNEL_NAME}_blocks({signature})"

    entry = [f"{k} {name} = {argument(k, n)};" for n, (k, name) in enumerate(parameters, 1)]
    entry += [f"const {kind} {name} = {value};" for kind, name, value in totals]
    entry += ["int failed = 0, *failure = &failed;"] * may_fail
    for field, name in symbols.output_buffers():
        if (size := field.numel * _torch.itemsize(field.dtype)) >= _HUGE_PAGES_FROM:
            entry.append(f"prefer_huge_pages({name}, {size});")
    call = f"{KERNEL_NAME}_blocks({''.join(f'{name}, ' for _, name in passed)}"
    if kernel.threads > 1 and kernel.block_count > 1:
        blocks = f"[=](Index from, Index to) {{ {call}from, to); }}"
        entry.append(f"share_out(a[0].count, {kernel.block_count}, {blocks});")
    else:
        entry.append(f"{call}0, {kernel.block_count});")
    entry.append(f"return {'failed' if may_fail else 0};")
    lines = block(header, declarations + loops)
    lines += block(f'extern "C" int {KERNEL_NAME}(const Argument* a)', entry)
    return symbols.code(lines, {"may_fail": True} if may_fail else {})


class _CpuPrinter(LoopPrinter):
    def shared_loop(self, loop: For) -> list[str]:
        return block("for (Index number = from; number < to; ++number)", self.lines(loop.body))

    def own_statement(self, statement: Statement) -> list[str]:
        if isinstance(statement, EdgeVectors):
            return self._edge_vectors(statement)
        assert isinstance(statement, VectorLoop), "a pass has left work without loops"
        return self._vector_loop(statement)

    def _vector_loop(self, loop: VectorLoop) -> list[str]:
        i, (first, last), lanes = self._column, loop.compute.domain.box[-1], loop.lanes
        with self.symbols.hoisting() as invariants:
            body = self.lines([loop.compute])
        lines = [
            *(f"const Index {name} = {text};" for text, name in invariants.items()),
            f"const Index start = maximum<Index>(first, {first});",
            f"const Index stop = minimum<Index>(last, {last});",
        ]
        one_by_one = block(f"for (Index {i} = start; {i} <= stop; ++{i})", body)
        if lanes is None:
            return block("", [*lines, "#pragma omp simd", *one_by_one])
        values = postorder(assignment.value for assignment in loop.compute.assignments)
        is_guarded = any(expr.op == "guarded" for expr in values)
        each_lane = block(
            f"for (Index lane = 0; lane < {lanes}; ++lane)",
            [f"const Index {i} = at + lane;", *[_DEFERRED_GUARD] * is_guarded, *body],
        )
        vectors = self._over_vectors(first, last, lanes, ["#pragma omp simd", *each_lane])
        if not is_guarded:
            return block("", [*lines, *vectors])
        again = only_if([" | ".join(f"doubts[{lane}]" for lane in range(lanes))], one_by_one)
        return block("", [*lines, f"Index doubts[{lanes}] = {{}};", *vectors, *again])

    def _over_vectors(self, first: int, last: int, lanes: int, vector: list[str]) -> list[str]:
        """Covers the columns from `start` to `stop` with vectors, each of which begins at `at`.

        The last vector overlaps the one before it, so that it ends on the last point. That avoids a
        remainder loop, which is slow on short rows and makes the compiler copy the body twice more.
        A sliding tile's rows are aligned, so there the first vector overlaps the second too.
        """
        kernel, final = self.kernel, f"stop - {lanes - 1}"
        spans_row = kernel.block[-1] >= kernel.nest.kernel.extents[-1]
        is_aligned = first % lanes == 0 or not kernel.slides
        if spans_row and is_aligned and (last - first + 1) % lanes == 0:
            return block(f"for (Index at = start; at <= stop; at += {lanes})", vector)
        if not kernel.slides:
            overlapping = [f"const Index at = minimum<Index>(next, {final});", *vector]
            return block(f"for (Index next = start; next <= stop; next += {lanes})", overlapping)
        # The outer loop takes three turns: the first vector, the aligned ones and the last. The
        # inner one has a constant step, so the compiler need not work out each address afresh.
        end = f"at % {lanes} ? at : {final}"
        run = [
            f"at = minimum<Index>(at, {final});",
            *block(f"for (const Index end = {end}; at <= end; at += {lanes})", vector),
            f"if (at <= stop) at &= -{lanes};",
        ]
        return block("for (Index at = start; at <= stop;)", run)

    def _edge_vectors(self, edges: EdgeVectors) -> list[str]:
        lanes, starts = edges.lanes, edges.starts
        with self.symbols.hoisting() as invariants, self.symbols.gathering() as gathered:
            body = self.lines([edges.compute])
        each_lane = f"for (Index lane = 0; lane < {lanes}; ++lane)"
        at = starts[0] if len(starts) == 1 else "starts[edge]"
        position = f"const Index {self._column} = {at} + lane;"
        gathers = [f"{name}[lane] = {text};" for (_, text), name in gathered.items()]
        vector = [
            *(f"const Index {name} = {text};" for text, name in invariants.items()),
            *(f"{kind} {name}[{lanes}];" for (kind, _), name in gathered.items()),
            f"#pragma GCC unroll {lanes}",
            *block(each_lane, [position, *gathers]),
            "#pragma omp simd",
            *block(each_lane, [position, *body]),
        ]
        if len(starts) == 1:
            return block("", vector)
        table = f"static const Index starts[] = {{{', '.join(map(str, starts))}}};"
        return [table, *block(f"for (int edge = 0; edge < {len(starts)}; ++edge)", vector)]

    @property
    def _column(self) -> str:
        return f"i{len(self.kernel.block) - 1}"

    def accumulate(self, field: Field, term: str) -> str:
        return f"terms{self.symbols.reduction(field)}[{self._column} - first] = {term};"

    def reduce(self, statement: AccumulatorStep) -> list[str]:
        field = statement.field
        n, (kind, combine, start) = self.symbols.reduction(field), scalars.reduction(field)
        match statement.stage:
            case "declare":
                return [f"Accumulator<{combine}, {kind}, {self.kernel.block[-1]}> sum{n}({start});"]
            case "begin_row":
                return [f"{kind}* const terms{n} = sum{n}.next_row();"]
            case "end_row":
                return [f"sum{n}.add_row(last - first + 1);"]
            case "store" if field.is_check:
                return [f"if (sum{n}.result()) __atomic_store_n(failure, 1, __ATOMIC_RELAXED);"]
        return [f"{self.symbols.buffer(field, is_written=True)}[number] = sum{n}.result();"]
