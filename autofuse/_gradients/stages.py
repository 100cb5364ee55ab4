"""Split a backward pass into stages that overwrite its saved tensors, to lower its peak memory.

a = g * saved                  saved[...] = g * saved             in place
grad_c = a                →    grad_u = laplacian(saved)          reads neighbours
grad_u = laplacian(a)          grad_c is saved
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from autofuse import _torch
from autofuse._graph.cuts import Subgraph, cheapest_cut, part_of, producer
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec, Write
from autofuse._graph.memory import byte_span
from autofuse._graph.operators import base_name, is_view, overload

#: For a smaller tensor, the saving is not worth the time of a further call.
FEWEST_BYTES = 8 << 20


class BackwardStages(NamedTuple):
    """Subgraphs that share one list of values. It starts as the inputs, and each appends its
    outputs.
    """

    parts: list[Subgraph]
    #: Where the results are in the list at the end.
    results: list[int]


def in_one_stage(graph: Graph) -> BackwardStages:
    count = len(graph.inputs)
    return BackwardStages(
        [Subgraph(graph, list(range(count)))], [count + i for i in range(len(graph.outputs))]
    )


def in_stages(graph: Graph, spent: Collection[int]) -> BackwardStages:
    """Stages that may overwrite the `spent` inputs.

    A kernel can overwrite an input only if it reads no neighbours in it. So the first stage does
    the pointwise work on those inputs, in place. The second does the rest, and the third stores
    pointwise results in the memory that the second no longer needs.
    """
    large = [Ref(i) for i in spent if byte_span(graph.spec(Ref(i))) >= FEWEST_BYTES]
    carried = _carried(graph, large)
    free = [ref for ref in large if ref not in carried]
    early = _assign_buffers(graph, [ref for ref in carried if ref not in large], free)
    if not early.keys() & graph.outputs or not {*early, *large}.issuperset(carried):
        return in_one_stage(graph)
    others = {Ref(index) for index in range(len(graph.inputs))}.difference(large)
    pointwise = _pointwise_in(graph, others, beside=())
    left = [ref for ref in large if ref not in {early.get(output) for output in graph.outputs}]
    late = _assign_buffers(graph, [ref for ref in graph.outputs if ref in pointwise], left)
    rest = [ref for ref in graph.outputs if ref not in early and ref not in late]

    inputs = [Ref(index) for index in range(len(graph.inputs))]
    contents = {buffer: ref for ref, buffer in early.items()}
    layouts = {ref: graph.spec(buffer) for ref, buffer in early.items()}
    parts = [
        part_of(graph, inputs, (), _writes(graph, early)),
        part_of(graph, [contents.get(ref, ref) for ref in inputs], rest, layouts=layouts),
        part_of(graph, inputs, (), _writes(graph, late)),
    ]
    places = {ref: buffer.index for ref, buffer in (early | late).items()}
    places |= {ref: index for index, ref in enumerate(rest, len(inputs))}
    return BackwardStages(
        [p for p in parts if p.graph.results], [places[ref] for ref in graph.outputs]
    )


def _carried(graph: Graph, large: list[Ref]) -> list[Ref]:
    """The smallest values that hold all that the later stages need of these inputs."""
    downstream = set(large)
    for ref, node in graph.numbered_nodes():
        if not downstream.isdisjoint(node.refs()):
            downstream.add(ref)
    values = {Ref(index) for index in range(len(graph.inputs) + len(graph.nodes))}
    pointwise = _pointwise_in(graph, large, beside=values - downstream)
    read = {r for ref, node in graph.numbered_nodes() if ref not in pointwise for r in node.refs()}

    def cost(ref: Ref) -> int | None:
        node = producer(graph, ref)
        is_tensor = ref in pointwise and not (node and is_view(node.op))
        return byte_span(graph.spec(ref)) if is_tensor else None

    return cheapest_cut(graph, large, pointwise & {*read, *graph.outputs}, cost)


def _pointwise_in(graph: Graph, start: Collection[Ref], beside: Collection[Ref]) -> set[Ref]:
    """The `start` values, and all that pointwise operators compute from them and those `beside`."""
    found = set(start)
    for ref, node in graph.numbered_nodes():
        operands = [operand for operand in node.refs() if operand not in beside]
        if operands and found.issuperset(operands) and _is_pointwise(graph, node, operands):
            found.add(ref)
    return found


def _is_pointwise(graph: Graph, node: Node, operands: list[Ref]) -> bool:
    if not isinstance(node.spec, TensorSpec) or not node.op.startswith("aten."):
        return False
    copies = base_name(node.op) in ("clone", "reshape")
    if not (copies or _torch.has_tag(overload(node.op), "pointwise")):
        return False
    return all(graph.spec(operand).shape == node.spec.shape for operand in operands)


def _assign_buffers(graph: Graph, values: list[Ref], buffers: list[Ref]) -> dict[Ref, Ref]:
    """Assign each value an input of the same shape and dtype to be stored in, while any is left."""

    def fits(ref: Ref, buffer: Ref) -> bool:
        spec, available = graph.spec(ref), graph.spec(buffer)
        return available == (
            spec if ref in graph.outputs else dataclasses.replace(spec, stride=available.stride)
        )

    assigned: dict[Ref, Ref] = {}
    for ref in values:
        if buffer := next(
            (h for h in buffers if h not in assigned.values() and fits(ref, h)), None
        ):
            assigned[ref] = buffer
    return assigned


def _writes(graph: Graph, assigned: dict[Ref, Ref]) -> list[Write]:
    return [
        Write(buffer.index, tuple((0, size, 1) for size in graph.spec(buffer).shape), ref)
        for ref, buffer in assigned.items()
    ]
