"""Measures this machine's launch time, memory bandwidth and arithmetic rates."""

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
#: Enough points for a GPU to spend far longer on the test kernel than it takes to launch.
_GPU_POINTS = 1 << 22
_CPU_POINTS_A_THREAD = 1 << 14
#: The terms in the test kernel, without and with divisions: enough to hide its memory traffic.
_TERMS = {False: 96, True: 48}
#: A matrix product grows until it takes this long, or until its side is the largest.
_PRODUCT_SECONDS = 1e-3
_LARGEST_SIDE = 4096
#: The most seconds that torch's threads need to wake up for a copy, on idle cores.
_LONGEST_WAKING = 20e-6


def best_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """The best time and not the median, since a limit is what an undisturbed machine can do."""
    stopwatch = Stopwatch(call, device)
    return min(stopwatch.batch() for _ in range(_BATCHES))


def launch_seconds(device: torch.device) -> float:
    """The time of an operator on one element, including the allocation of its result."""
    one = torch.ones(1, dtype=torch.float32, device=device)
    return best_seconds(lambda: one + one, device)


def copy_seconds(moved_bytes: int, device: torch.device) -> float:
    """The time of a copy that reads half of these bytes and writes the other half."""
    count = max(1, moved_bytes // 2 // 4)
    source = torch.ones(count, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    seconds = best_seconds(lambda: target.copy_(source), device)
    if device.type == "cuda":
        return seconds
    # On busy cores torch's threads wait for each other, so a single-threaded copy caps the time.
    move = functools.partial(ctypes.memmove, target.data_ptr(), source.data_ptr(), 4 * count)
    return min(seconds, max(2 * best_seconds(move, device), _LONGEST_WAKING))


def product_rate(dtype: torch.dtype, device: torch.device, tf32: bool = False) -> float:
    """Floating-point operations a second in a large matrix product."""
    return _product_rate(dtype, device, tf32, torch.get_num_threads())


def pointwise_rate(dtype: torch.dtype, device: torch.device, divides: bool) -> float:
    """Additions and multiplications per second, or else divisions, in a generated kernel.

    The rate of a matrix product is no guide to these, since it may use tensor cores and never
    divides. Raises Unavailable if there is no compiler.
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
    """The test kernel, which is a sum of independent terms, and its operations per point."""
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
