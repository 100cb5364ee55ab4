"""A backward pass that puts its gradients where the saved tensors were, to keep its peak low."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from autofuse import _torch
from autofuse._graph.cuts import Part, cheapest_cut, part_of, producer
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec, Write
from autofuse._graph.memory import byte_span
from autofuse._graph.operators import base_name, is_view, overload

#: For a smaller tensor, the memory is not worth the time that a further call takes.
FEWEST_BYTES = 8 << 20


class Stages(NamedTuple):
    """Each part takes values from one list, which starts as the inputs, and appends its outputs."""

    parts: list[Part]
    #: Where the results are in the list at the end.
    results: list[int]


def in_one_stage(graph: Graph) -> Stages:
    count = len(graph.inputs)
    return Stages([Part(graph, list(range(count)))], [count + i for i in range(len(graph.outputs))])


def in_stages(graph: Graph, spent: Collection[int]) -> Stages:
    """It may overwrite the `spent` inputs, which is free only where no neighbour is read.

    So the pointwise work on them goes first, in place. Then comes the rest, and last those
    pointwise results that can take the memory which the rest has finished with.
    """
    large = [Ref(i) for i in spent if byte_span(graph.spec(Ref(i))) >= FEWEST_BYTES]
    carried = _carried(graph, large)
    free = [ref for ref in large if ref not in carried]
    early = _housed(graph, [ref for ref in carried if ref not in large], free)
    if not early.keys() & graph.outputs or not {*early, *large}.issuperset(carried):
        return in_one_stage(graph)
    others = {Ref(index) for index in range(len(graph.inputs))}.difference(large)
    pointwise = _pointwise_in(graph, others, beside=())
    left = [ref for ref in large if ref not in {early.get(output) for output in graph.outputs}]
    late = _housed(graph, [ref for ref in graph.outputs if ref in pointwise], left)
    rest = [ref for ref in graph.outputs if ref not in early and ref not in late]

    inputs = [Ref(index) for index in range(len(graph.inputs))]
    tenants = {home: ref for ref, home in early.items()}
    layouts = {ref: graph.spec(home) for ref, home in early.items()}
    parts = [
        part_of(graph, inputs, (), _writes(graph, early)),
        part_of(graph, [tenants.get(ref, ref) for ref in inputs], rest, layouts=layouts),
        part_of(graph, inputs, (), _writes(graph, late)),
    ]
    places = {ref: home.index for ref, home in (early | late).items()}
    places |= {ref: index for index, ref in enumerate(rest, len(inputs))}
    return Stages([p for p in parts if p.graph.results], [places[ref] for ref in graph.outputs])


def _carried(graph: Graph, large: list[Ref]) -> list[Ref]:
    """The fewest values that hold all that the rest needs of these inputs."""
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
    """These values, and those that pointwise operators make of them and of the ones `beside`."""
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


def _housed(graph: Graph, values: list[Ref], homes: list[Ref]) -> dict[Ref, Ref]:
    """For as many values as can have one, an input to be stored in."""

    def fits(ref: Ref, home: Ref) -> bool:
        spec, room = graph.spec(ref), graph.spec(home)
        return room == (
            spec if ref in graph.outputs else dataclasses.replace(spec, stride=room.stride)
        )

    housed: dict[Ref, Ref] = {}
    for ref in values:
        if home := next((h for h in homes if h not in housed.values() and fits(ref, h)), None):
            housed[ref] = home
    return housed


def _writes(graph: Graph, housed: dict[Ref, Ref]) -> list[Write]:
    return [
        Write(home.index, tuple((0, size, 1) for size in graph.spec(home).shape), ref)
        for ref, home in housed.items()
    ]
