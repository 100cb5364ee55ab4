"""Runs generated CUDA on the CPU, one thread after another, so that it is tested without a GPU."""

import re

from autofuse._stencil import compiler
from autofuse._stencil.emit import cuda
from autofuse._stencil.runtime import runner

_CUDA = """
#define __global__
#define __shared__
#define __launch_bounds__(...)
#define __activemask() 0
// A real warp takes the general path whenever any one of its threads has to.
#define __all_sync(mask, condition) ((condition) && threadIdx.x % 7)
#define EACH_THREAD for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
// As the instruction does, it reads and writes only the leading 32 bits.
static double truncated(double x) {
  union { unsigned long long i; double f; } u = {leading_bits(x) >> 32 << 32};
  return u.f;
}
static double rough_inverse(double x) { return truncated(1 / truncated(x)); }
static struct { unsigned x; } threadIdx, blockIdx, blockDim;
"""


def emulate(job, translation):
    launches = {a[1]: a[2] for a in translation.host["actions"] if a[0] == "launch"}
    texts = [_CUDA, cuda.PACK]
    for number, text in enumerate(translation.kernels):
        header, *lines, _ = text.splitlines()
        start = 1 + max(n for n, line in enumerate(lines) if line.startswith("  const Index b"))
        phases = "\n".join(lines[start:]).split("__syncthreads();")
        parameters = re.findall(r"([\w ]+\*|double)[\w ]* [ps]\d+", header.split("kernel")[1])
        arguments = [
            f"a[{n}].number" if kind == "double" else f"({kind})a[{n}].pointer"
            for n, kind in enumerate(parameters, 1)
        ]
        launch = launches[number]
        tiles = re.findall(r"__shared__ (.*) tile\d+\[(\d+)\]", text)
        assert (
            sum(int(n) * (8 if kind in ("double", "long long") else 4) for kind, n in tiles)
            <= 48 << 10
        )
        texts += [
            header.replace('extern "C"', "static").replace("kernel", "block"),
            *lines[:start],
            *(f"EACH_THREAD {{\n{phase}\n}}" for phase in phases),
            f'}} extern "C" void kernel{number}(const Argument* a) {{',
            f"blockDim.x = {launch['threads']};",
            f"for (blockIdx.x = {launch['blocks']}; blockIdx.x--;)",
            f"block{number}({number % 2}, {', '.join(arguments)}); }}",
        ]
    on_cpu = compiler.Translation(translation.schedule, ["\n".join(texts)], translation.host, 0, [])
    return runner.load(job.graph, job.device, compiler.build_for_cpu(on_cpu)[1], translation.host)
