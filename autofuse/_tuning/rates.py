"""What this machine can do, measured with the race's own timer."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from autofuse._backends import REGISTRY, backend_at
from autofuse._backends.protocol import Job
from autofuse._graph import settings
from autofuse._graph.graph import Graph, Node, Ref, Tape, TensorSpec
from autofuse._tuning.timing import Stopwatch

_BATCHES = 5
#: Enough for a GPU to spend far longer on a probe than the host spends on launching it.
_GPU_POINTS = 1 << 22
_CPU_POINTS_A_THREAD = 1 << 14
#: Of a probe's sum: enough for its arithmetic to hide its reading and writing.
_TERMS = {False: 96, True: 48}
#: A matrix product grows until it takes this long, or until its side is the largest.
_PRODUCT_SECONDS = 1e-3
_LARGEST_SIDE = 4096
#: Seconds that torch may take to start a copy on idle cores.
_LONGEST_WAKING = 20e-6


def best_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """A limit is what the machine does when nothing disturbs it, so this is no median."""
    stopwatch = Stopwatch(call, device)
    return min(stopwatch.batch() for _ in range(_BATCHES))


def launch_seconds(device: torch.device) -> float:
    """One operator that has nothing to do, with the allocation of its result."""
    one = torch.ones(1, dtype=torch.float32, device=device)
    return best_seconds(lambda: one + one, device)


def copy_seconds(moved_bytes: int, device: torch.device) -> float:
    """Half of the bytes are read, and half written."""
    count = max(1, moved_bytes // 2 // 4)
    source = torch.ones(count, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    seconds = best_seconds(lambda: target.copy_(source), device)
    if device.type == "cuda":
        return seconds
    # On busy cores, threads can wait far longer for each other than one of them takes alone.
    move = functools.partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), 4 * count)
    return min(seconds, max(2 * best_seconds(move, device), _LONGEST_WAKING))


def product_rate(dtype: torch.dtype, device: torch.device, tf32: bool = False) -> float:
    """Floating-point operations a second in a large matrix product."""
    return _product_rate(dtype, device, tf32, torch.get_num_threads())


def pointwise_rate(dtype: torch.dtype, device: torch.device, divides: bool) -> float:
    """Additions and multiplications a second, or else divisions, in one generated kernel.

    A matrix product says little about these: it has tensor cores, and never divides. It raises
    Unavailable where there is no compiler.
    """
    return _pointwise_rate(dtype, device, divides, torch.get_num_threads())


@functools.cache
def _product_rate(dtype: torch.dtype, device: torch.device, tf32: bool, threads: int) -> float:
    before, side = settings.current(), 256
    if device.type == "cuda" and dtype == torch.float32:
        settings.adopt({**before, "matmul_precision": "high" if tf32 else "highest"})
    try:
        while True:
            matrix = torch.linspace(-1, 1, side**2, device=device).to(dtype).view(side, side)
            seconds = best_seconds(functools.partial(torch.mm, matrix, matrix), device)
            if seconds >= _PRODUCT_SECONDS or side >= _LARGEST_SIDE:
                return 2 * side**3 / seconds
            side *= 2
    finally:
        settings.adopt(before)


@functools.cache
def _pointwise_rate(dtype: torch.dtype, device: torch.device, divides: bool, threads: int) -> float:
    points = _GPU_POINTS if device.type == "cuda" else _CPU_POINTS_A_THREAD * threads
    field = torch.linspace(1, 2, points, dtype=dtype, device=device)
    graph, operations = _probe(TensorSpec.of(field), divides)
    stencil = REGISTRY["stencil"]  # a machine's peak needs fused multiply-adds
    location = stencil.location if divides else stencil.contracted
    job, backend = Job(graph, [field], device), backend_at(str(location))
    runner = backend.load(job, next(iter(backend.build(job))))
    return operations * points / best_seconds(lambda: runner(field), device)


def _probe(spec: TensorSpec, divides: bool) -> tuple[Graph, int]:
    """A sum of terms that do not wait for each other, and how many of its operations count."""
    nodes: list[Node] = []

    def apply(name: str, *operands: Any) -> Ref:
        nodes.append(Node(f"aten.{name}.Tensor", operands, {}, spec))
        return Ref(len(nodes))

    field, count = Ref(0), _TERMS[divides]
    sums = [field] * 4
    for number in range(count):
        if divides:
            term = apply("div", field, apply("add", field, 1.1 + number))
        else:  # each product is added to something, so that all can be fused multiply-adds
            line = apply("add", apply("mul", field, 1.1 + number), field)
            term = apply("mul", line, line)
        sums[number % 4] = apply("add", sums[number % 4], term)
    result = (functools.reduce(functools.partial(apply, "add"), sums),)
    graph = Graph((spec,), tuple(nodes), result, (), Tape(tuple(nodes), result))
    return graph, count if divides else len(nodes)
