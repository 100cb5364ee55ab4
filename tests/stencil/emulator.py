"""Runs generated CUDA on the CPU, so that it is tested without a GPU.

The threads of a block are coroutines, and each runs until it meets a barrier or a shuffle.
"""

import dataclasses
import re

from autofuse._stencil import compiler
from autofuse._stencil.emit import cuda
from autofuse._stencil.runtime import runner

_CUDA = """
#include <ucontext.h>
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __activemask() 0
#define __builtin_assume(condition)
// A real warp takes the general path whenever any one of its threads has to.
#define __all_sync(mask, condition) ((condition) && threadIdx.x % 7)
#define assert(condition) failed |= !(condition)
#define total total_on_gpu
// As the instruction does, it reads and writes only the leading 32 bits.
static double truncated(double x) {
  union { unsigned long long i; double f; } u = {leading_bits(x) >> 32 << 32};
  return u.f;
}
static double rough_inverse(double x) { return truncated(1 / truncated(x)); }

static struct { unsigned x; } threadIdx, blockIdx;
static int failed;
enum State { RUNNING, SHUFFLING, WAITING, DONE };
struct Thread { void* place[5]; State state; bool exists; char stack[1 << 16]; };
static Thread threads[512];
static void* scheduler[5];
static void (*work)(const Argument*);
static const Argument* arguments;

// Unlike swapcontext, this makes no system call.
static __attribute__((noinline, noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
static __attribute__((noinline, noipa)) void pause(State state) {
  threads[threadIdx.x].state = state;
  if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler);
}
static void live() { for (;;) work(arguments), pause(DONE); }
static __attribute__((noinline, noipa)) void resume(unsigned number) {
  Thread& thread = threads[threadIdx.x = number];
  if (__builtin_setjmp(scheduler)) return;
  if (thread.exists) jump(thread.place);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, live, 0);
  thread.exists = true;
  setcontext(&context);
}
static void __syncthreads() { pause(WAITING); }
template <class T> static T __shfl_down_sync(unsigned, T value, int gap) {
  static T offered[512];
  offered[threadIdx.x] = value;
  pause(SHUFFLING);
  value = offered[threadIdx.x + (threadIdx.x % 32 + gap < 32 ? gap : 0)];
  pause(SHUFFLING);
  return value;
}
#define __shfl_up_sync(mask, value, gap) __shfl_down_sync(mask, value, -gap)
static int launch(void (*kernel)(const Argument*), const Argument* a, int blocks, int size) {
  work = kernel, arguments = a, failed = 0;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (unsigned n = 0; n < size; ++n) threads[n].state = RUNNING;
    // A barrier opens only once no thread can do anything else.
    for (State least = RUNNING; least != DONE;) {
      for (unsigned n = 0; n < size; ++n) if (threads[n].state == least) resume(n);
      least = DONE;
      for (unsigned n = 0; n < size; ++n) least = minimum(least, threads[n].state);
    }
  }
  return failed;
}
"""


def emulate(job, translation):
    on_cpu = for_cpu(job, translation)
    return runner.load(job.graph, job.device, compiler.build_for_cpu(on_cpu)[1], on_cpu.host)


def for_cpu(job, translation):
    """The translation as one that a C++ compiler can build."""
    hosts = [translation.host, *(translation.blocked or ())[1:]]
    launches = {a[1]: a[2] for host in hosts for a in host["actions"] if a[0] == "launch"}
    texts = [_CUDA, cuda.HELPERS]
    for number, text in enumerate(translation.kernels):
        name = f"kernel{number}"
        header = re.search(rf'extern "C".* {name}\((.*)\)', text)
        parameters = re.findall(r"([\w ]+\*|double)[\w ]* x\d+", header[1])
        arguments = [
            f"a[{n}].number" if kind == "double" else f"({kind})a[{n}].pointer"
            for n, kind in enumerate(parameters, 1)
        ]
        given = ", ".join([str(number % 2), *arguments]) if job.graph.loop is None else "a"
        tiles = re.findall(r"__shared__ (.*) tile\d+\[(\d+)\]", text)
        sizes = (int(n) * (8 if kind in ("double", "long long") else 4) for kind, n in tiles)
        assert sum(sizes) <= 48 << 10
        shape = "{blocks}, {threads}".format(**launches[number])
        texts += [
            text.replace(header[0], f"static void on_gpu{number}({header[1]})"),
            f'extern "C" int {name}(const Argument* a) {{',
            f"return launch([](const Argument* a) {{ on_gpu{number}({given}); }}, a, {shape}); }}",
        ]
    blocked = translation.blocked and (translation.blocked[0], _failing(translation.blocked[1]))
    return dataclasses.replace(
        translation, kernels=["\n".join(texts)], host=_failing(translation.host), blocked=blocked
    )


def _failing(host):
    actions = [
        [*a[:2], {"may_fail": True}, *a[3:]] if a[0] == "launch" else a for a in host["actions"]
    ]
    return host | {"actions": actions}
