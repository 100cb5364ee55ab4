"""Prints a kernel as CUDA C++. It includes no header, so NVRTC needs no toolkit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from autofuse._stencil.emit import rings, scalars
from autofuse._stencil.emit.body import block, if_else, only_if
from autofuse._stencil.emit.printer import LoopPrinter
from autofuse._stencil.emit.symbols import KERNEL_NAME, KernelCode, Symbols, argument
from autofuse._stencil.expression import Field
from autofuse._stencil.loops.ir import (
    AccumulatorStep,
    For,
    IfAligned,
    LoopKernel,
    RotateRings,
    Statement,
    WriteShared,
)
from autofuse._stencil.lowering.program import LoweredProgram
from autofuse._stencil.planning.threads import fills_the_gpu

#: The most kernels that share one launch.
_MOST_MERGED_KERNELS = 8
#: The part of the prelude that the tests' CPU emulator of CUDA can compile too.
HELPERS = (
    """
template <typename T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };
// Combines SLOTS values across the block, in an order that does not depend on THREADS.
template <Combine C, int SLOTS, int THREADS, class T, class Value> INLINE T fold(Value value_of) {
  __shared__ T parts[SLOTS / 32];
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    T value = value_of(slot);
    for (int gap = 16; gap; gap /= 2)
      value = combine<C, T>(value, __shfl_down_sync(~0u, value, gap));
    if (slot % 32 == 0) parts[slot / 32] = value;
  }
  __syncthreads();
  T result = parts[0];
  for (int part = 1; part < SLOTS / 32; ++part) result = combine<C>(result, parts[part]);
  __syncthreads();
  return result;
}
template <Combine C, int COUNT, int THREADS, class T> INLINE T total(const T* partials, T start) {
  constexpr int SLOTS = COUNT < 256 ? (COUNT + 31) / 32 * 32 : 256;
  return fold<C, SLOTS, THREADS, T>([=](int slot) {
    T value = start;
    #pragma unroll
    for (int at = 0; at < COUNT; at += SLOTS)
      value = combine<C>(value, at + slot < COUNT ? partials[at + slot] : start);
    return value;
  });
}
"""
    + rings.HELPERS
)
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
union Argument { void* pointer; double number; long long count; };
template <class T> INLINE void add_to(T& place, T value) { atomicAdd(&place, value); }
INLINE void add_to(long long& place, long long value) {
  atomicAdd((unsigned long long*)&place, (unsigned long long)value);
}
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
    + HELPERS
)


class _DeviceFunction(NamedTuple):
    """One kernel printed as a device function, which a launch's entry point calls."""

    kernel: LoopKernel
    symbols: Symbols
    code: KernelCode

    @property
    def arguments(self) -> list[Field | int]:
        return [*self.code.buffers, *self.code.scalars]

    @property
    def blocks(self) -> int:
        return self.kernel.workers or self.kernel.block_count


def emit(kernels: Sequence[LoopKernel], program: LoweredProgram) -> list[KernelCode]:
    """Prints consecutive kernels. Small independent ones are merged into one launch.

    In a native loop each launch reads its arguments from memory, so a CUDA graph can replay it.
    """
    groups: list[list[_DeviceFunction]] = []
    for part in map(_device_function, kernels):
        if groups and _can_join(part, groups[-1], program.condition):
            groups[-1].append(part)
        else:
            groups.append([part])
    return [_launch(group, program.runs_natively) for group in groups]


def _can_join(
    part: _DeviceFunction, group: Sequence[_DeviceFunction], condition: Field | None
) -> bool:
    writes_to_input = any(field.body is None for field in part.code.written)
    if writes_to_input and any(condition in other.code.written for other in group):
        return False
    kernels = [each.kernel for each in (*group, part)]
    *others, largest = sorted((kernel.nest for kernel in kernels), key=lambda n: n.kernel.points)
    are_small = all(
        not nest.tiles
        and (not fills_the_gpu(nest) or 16 * nest.kernel.points < largest.kernel.points)
        for nest in others
    )
    is_independent = all(
        first.code.written.isdisjoint(second.code.buffers)
        for other in group
        for first, second in ((part, other), (other, part))
    )
    is_streamed = largest.kernel.is_streamed  # its register budget allows no more threads
    return are_small and is_independent and len(kernels) <= _MOST_MERGED_KERNELS and not is_streamed


def _device_function(kernel: LoopKernel) -> _DeviceFunction:
    printer = _CudaPrinter(kernel, rings.RingSymbols(kernel) if kernel.rings else None)
    symbols, loops = printer.symbols, printer.lines(kernel.body)
    totals = ["const {} {} = {};".format(*printer.total(field)) for field in kernel.nest.totals]
    tiles = ("__shared__ " * (not kernel.rings) + array for array in symbols.tile_arrays())
    is_small = max(symbols.largest, 2 * max(kernel.nest.kernel.extents)) < 2**31 - 1
    index_type = f"typedef {'int' if is_small else 'long long'} Index;"
    parameters = [("int", "backwards"), ("unsigned", "worker"), *symbols.parameters()]
    header = f"INLINE void {KERNEL_NAME}({', '.join(map(' '.join, parameters))})"
    lines = block(header, [index_type, *symbols.tables(), *tiles, *totals, *loops])
    return _DeviceFunction(kernel, symbols, symbols.code(lines, {}))


def _launch(parts: list[_DeviceFunction], in_loop: bool) -> KernelCode:
    """Prints the `__global__` entry point, which gives each device function a range of blocks."""
    parts.sort(key=lambda part: part.kernel.nest.kernel.points)  # start the small ones first
    kinds: dict[Field | int, str] = {}
    for part in parts:
        kinds.update(
            zip(part.arguments, (kind for kind, _ in part.symbols.parameters()), strict=True)
        )
    buffers = [each for each in kinds if isinstance(each, Field)]
    numbers = [each for each in kinds if isinstance(each, int)]
    ordered: list[Field | int] = [*buffers, *numbers]
    names = {each: f"x{n}" for n, each in enumerate(ordered, 1)}

    threads, start, lines, functions = max(part.kernel.threads for part in parts), 0, [], []
    for n, part in enumerate(parts):
        given = [names[each] for each in part.arguments]
        worker = f"blockIdx.x - {start}" if start else "blockIdx.x"
        call = [f"{KERNEL_NAME}_{n}({', '.join(['backwards', worker, *given])});"]
        fewer = part.kernel.threads
        call = only_if([f"threadIdx.x < {fewer}"] * (fewer < threads), call)
        start += part.blocks
        lines += (
            only_if([f"blockIdx.x < {start}"], [*call, "return;"]) if n < len(parts) - 1 else call
        )
        functions.append(part.code.text.replace(KERNEL_NAME, f"{KERNEL_NAME}_{n}"))

    parameters = [(kinds[each], name) for each, name in names.items()]
    signature = ", ".join(map(" ".join, [("int", "backwards"), *parameters]))
    if in_loop:
        signature = "const Argument* __restrict__ a"
        taken_out = [f"{k} {name} = {argument(k, n)};" for n, (k, name) in enumerate(parameters, 1)]
        # The compiler cannot otherwise know that a loaded pointer is in global memory.
        taken_out += [f"__builtin_assume(__isGlobal({names[each]}));" for each in buffers]
        flag = f"const bool* goes_on = (const bool*)a[{len(parameters) + 1}].pointer;"
        stop = "if (goes_on && !*goes_on) return;"
        lines = ["const int backwards = a[0].count;", *taken_out, flag, stop, *lines]
    # Limit the registers, or the boundary's code would lower the occupancy of the interior too.
    largest = parts[-1].kernel
    resident = (largest.schedule.resident_threads or 0) // threads * fills_the_gpu(largest.nest)
    limits = f"__launch_bounds__({threads}{f', {resident}' * bool(resident)})"
    entry = block(f'extern "C" __global__ void {limits} {KERNEL_NAME}({signature})', lines)
    return KernelCode(
        "\n".join([*functions, *entry]),
        buffers,
        numbers,
        written=set().union(*(part.code.written for part in parts)),
        launch={"blocks": start, "threads": threads},
        is_in_bounds=all(part.code.is_in_bounds for part in parts),
    )


class _CudaPrinter(LoopPrinter):
    def shared_loop(self, loop: For) -> list[str]:
        assert isinstance(loop.last, int)
        count, body = loop.last + 1, self.lines(loop.body)
        if loop.kind == "threads":
            threads = self.kernel.threads
            if count > threads:
                header = f"for (unsigned run = threadIdx.x; run < {count}; run += {threads})"
                return ["#pragma unroll 1", *block(header, body)]
            guard = [f"run < {count}"] * (count < threads)
            return block("", ["const unsigned run = threadIdx.x;", *only_if(guard, body)])
        workers = self.kernel.workers or count
        turn = "worker" if workers == count else "turn"
        # The order of a sum must not change from one launch to the next.
        number = f"backwards ? {count - 1} - {turn} : {turn}"
        is_ordered = workers < count and self.kernel.nest.kernel.reductions
        body = [f"const Index number = {turn if is_ordered else number};", *body]
        if workers == count:
            return body
        header = f"for (unsigned turn = worker; turn < {count}; turn += {workers})"
        return ["#pragma unroll 1", *block(header, body)]

    def own_statement(self, statement: Statement) -> list[str]:
        if isinstance(symbols := self.symbols, rings.RingSymbols):
            if isinstance(statement, WriteShared):
                return symbols.shared_writes()
            if isinstance(statement, RotateRings):
                return symbols.rotation()
        assert isinstance(statement, IfAligned), "a pass has left work without loops"
        body, tests = self.lines(statement.body), self.symbols.alignment_tests()
        return if_else(tests, body, self.lines(statement.otherwise)) if tests else body

    def accumulate(self, field: Field, term: str) -> str:
        if field.is_check:
            return f'assert(!{term} && "index out of bounds");'
        n, (_, combine, _) = self.symbols.reduction(field), scalars.reduction(field)
        return f"sum{n} = combine<{combine}>(sum{n}, {term});"

    def reduce(self, statement: AccumulatorStep) -> list[str]:
        field, threads = statement.field, self.kernel.threads
        n, (kind, combine, start) = self.symbols.reduction(field), scalars.reduction(field)
        if statement.stage == "declare":
            return [f"{kind} sum{n} = {start};"]
        partials = self.symbols.buffer(field, is_written=True)
        own = f"[=](int) {{ return sum{n}; }}"
        slot = "number" if self.kernel.workers == self.kernel.block_count else "worker"
        return [
            f"sum{n} = fold<{combine}, {threads}, {threads}, {kind}>({own});",
            f"if (threadIdx.x == 0) {partials}[{slot}] = sum{n};",
        ]
