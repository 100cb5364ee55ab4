"""How long the stencil fuser takes to build one schedule, from 1,000 to 10,000 nodes.

    python -m bench.build_time [--target cuda]

The CUDA target needs NVRTC but no GPU.
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

from autofuse._capture.tracer import trace_graph
from autofuse._stencil import compiler
from autofuse._stencil.planning.schedule import SCHEDULES
from kernels.burgers import burgers_step
from kernels.jacobi import jacobi_sweeps


def pointwise(u: Tensor, step: int) -> Tensor:
    return u * u * 0.25 + 1 / (step + 3)


def differences(u: Tensor, step: int) -> Tensor:
    return (u.roll(1, step % 2) - u) * 0.5


def jacobi(u: Tensor, step: int) -> Tensor:
    return jacobi_sweeps(u, u, 1e-3)


def burgers(u: Tensor, step: int) -> Tensor:
    """No two steps are alike, so no kernel is compiled once for several."""
    return burgers_step(u, 1e-4 / (step + 1), 1e-2)


def repeated(step: Callable[[Tensor, int], Tensor], u: Tensor, count: int) -> Tensor:
    for number in range(count):
        u = step(u, number)
    return u


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=list(SCHEDULES), default="cpu")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 3000, 10000])
    options = parser.parse_args()
    u = torch.rand(512, 512)
    print(
        f"{'program':12} {'nodes':>6} {'kernels':>8} {'translate':>10} {'compile':>8} {'total':>7}"
    )
    for step in (pointwise, differences, jacobi, burgers):
        per_step = len(trace_graph(repeated, step, u, 1)[0].nodes)
        for nodes in options.nodes:
            graph, _ = trace_graph(repeated, step, u, max(round(nodes / per_step), 1))
            began = time.perf_counter()
            translation = next(compiler.translations(graph, schedules=SCHEDULES[options.target]))
            translated = time.perf_counter()
            if options.target == "cuda":
                compiler.build_for_cuda(translation, capability=(9, 0), lossy=False)
            else:
                compiler.build_for_cpu(translation)
            ended = time.perf_counter()
            print(
                f"{step.__name__:12} {len(graph.nodes):6} {translation.launches:8}"
                f" {translated - began:8.2f} s {ended - translated:6.2f} s {ended - began:5.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
