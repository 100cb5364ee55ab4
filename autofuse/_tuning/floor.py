"""A time that no candidate can beat by much: moving the bytes once, in one launch."""

from __future__ import annotations

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import storage_id
from autofuse._graph.operators import is_view, overload
from autofuse._tuning.timing import Stopwatch

#: Of an output, and of handing it to Python.
_ALLOCATION_SECONDS = 1.5e-6


def floor_seconds(job: Job) -> float:
    """The time of a copy. It errs low, because too high a floor would end the race early."""
    graph = job.graph
    written = sum(_bytes(graph, ref) for ref in graph.outputs)
    written += sum(
        max(_bytes(graph, write.value) for write in graph.writes if write.input == index)
        for index in graph.written_inputs
    )
    read: dict[int, int] = {}
    for index, size in _bytes_read(graph).items():
        storage = storage_id(job.inputs[index])  # views of one field share their bytes
        read[storage] = max(read.get(storage, 0), size)
    elements = max(1, (written + sum(read.values())) // 2 // 4)
    source = torch.ones(elements, dtype=torch.float32, device=job.device)
    target = torch.zeros_like(source)
    stopwatch = Stopwatch(lambda: target.copy_(source), job.device)
    copy = min(stopwatch.batch() for _ in range(5))
    return copy + _ALLOCATION_SECONDS * max(1, len(graph.outputs))


def _bytes(graph: Graph, ref: Ref) -> int:
    spec = graph.spec(ref)
    return spec.numel * _torch.itemsize(spec.dtype)


def _bytes_read(graph: Graph) -> dict[int, int]:
    """For each input, its largest view that pointwise arithmetic consumes."""
    views = {Ref(i): (i, _bytes(graph, Ref(i))) for i, spec in enumerate(graph.inputs) if spec}
    read: dict[int, int] = {}
    for ref, node in graph.numbered_nodes():
        for index, size in [views[operand] for operand in node.refs() if operand in views]:
            if is_view(node.op):
                views[ref] = (index, min(size, _bytes(graph, ref)))
            elif _torch.has_tag(overload(node.op), "pointwise"):
                read[index] = max(read.get(index, 0), size)
    return read
