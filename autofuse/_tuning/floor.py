"""A time that no candidate can beat by much: moving the bytes once, in one launch."""

from __future__ import annotations

from collections.abc import Callable

from autofuse._backends.protocol import Job
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import storage_id
from autofuse._graph.operators import is_view
from autofuse._tuning.rates import copy_seconds
from autofuse._tuning.work import is_pointwise, stored_bytes

#: Of an output, and of handing it to Python.
_ALLOCATION_SECONDS = 1.5e-6


def floor_seconds(job: Job) -> float:
    """The time of a copy. It errs low, because too high a floor would end the race early."""
    copy = copy_seconds(bytes_moved(job, is_pointwise), job.device)
    return copy + _ALLOCATION_SECONDS * max(1, len(job.graph.outputs))


def bytes_moved(job: Job, reads: Callable[[str], bool]) -> int:
    """The results, and what the operators for which `reads` holds take from the inputs."""
    graph = job.graph
    written = sum(_bytes(graph, ref) for ref in graph.outputs)
    written += sum(
        max(_bytes(graph, write.value) for write in graph.writes if write.input == index)
        for index in graph.written_inputs
    )
    read: dict[int, int] = {}
    for index, size in _bytes_read(graph, reads).items():
        storage = storage_id(job.inputs[index])  # views of one field share their bytes
        read[storage] = max(read.get(storage, 0), size)
    return written + sum(read.values())


def _bytes(graph: Graph, ref: Ref) -> int:
    return stored_bytes(graph.spec(ref))


def _bytes_read(graph: Graph, reads: Callable[[str], bool]) -> dict[int, int]:
    """For each input, its largest view that such an operator consumes."""
    views = {Ref(i): (i, _bytes(graph, Ref(i))) for i, spec in enumerate(graph.inputs) if spec}
    read: dict[int, int] = {}
    for ref, node in graph.numbered_nodes():
        for index, size in [views[operand] for operand in node.refs() if operand in views]:
            if is_view(node.op):
                views[ref] = (index, min(size, _bytes(graph, ref)))
            elif reads(node.op):
                read[index] = max(read.get(index, 0), size)
    return read
