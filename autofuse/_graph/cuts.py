"""Cut a Graph in two: find the cheapest values to cut at, and extract a subgraph.

a = exp(x); b = a * y; c = b + 1        offered (a, y), outputs (c)  →  b = a * y; c = b + 1
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autofuse._graph.graph import CONSTANT, Graph, Node, Ref, Tape, TensorSpec, Write
from autofuse._graph.memory import dense_like
from autofuse._graph.operators import is_view
from autofuse._graph.rewrite import renumbered


class Subgraph(NamedTuple):
    """A Graph that `part_of` has extracted from a larger one."""

    graph: Graph
    #: For each of the Graph's inputs, its position among the offered values.
    takes: list[int]


def producer(graph: Graph, ref: Ref) -> Node | None:
    """The node that computes a value, or None for an input."""
    position = ref.index - len(graph.inputs)
    return graph.nodes[position] if position >= 0 else None


def ancestors(graph: Graph, refs: Iterable[Ref], stops: Collection[Ref]) -> list[Ref]:
    """These values and their ancestors, in order. The search includes `stops`, and ends at them."""
    if not (found := set(refs)):
        return []
    for ref, node in reversed(list(graph.numbered_nodes())):
        if ref in found and ref not in stops:
            found.update(node.refs())
    return sorted(found, key=lambda ref: ref.index)


def cheapest_cut(
    graph: Graph,
    sources: Collection[Ref],
    sinks: Collection[Ref],
    cost: Callable[[Ref], int | None],
) -> list[Ref]:
    """The minimum cut: the values of least total cost that separate the sources from the sinks.

    Among equal cuts it takes the one nearest the sinks. A value whose cost is None is never chosen.
    """
    import networkx

    values = ancestors(graph, sinks, sources)
    network: networkx.DiGraph[Any] = networkx.DiGraph()
    network.add_nodes_from(("source", "sink"))
    network.add_edges_from(((ref, "out"), "sink") for ref in sinks)
    for ref in values:
        price, node = cost(ref), producer(graph, ref)
        network.add_edge((ref, "in"), (ref, "out"))
        if price is not None:  # an edge without a capacity is unlimited
            # One more than the cost, so that the cut takes no free value that it does not need.
            network.edges[(ref, "in"), (ref, "out")]["capacity"] = price + 1
        if ref in sources:
            network.add_edge("source", (ref, "in"))
        elif node:
            network.add_edges_from(((operand, "out"), (ref, "in")) for operand in node.refs())
    _, (before, after) = networkx.minimum_cut(network, "source", "sink")
    return [ref for ref in values if (ref, "in") in before and (ref, "out") in after]


def part_of(
    graph: Graph,
    offered: Sequence[Ref | None],
    outputs: Sequence[Ref],
    writes: Sequence[Write] = (),
    kept: Sequence[Ref] = (),
    layouts: Mapping[Ref, TensorSpec] | None = None,
) -> Subgraph:
    """The subgraph that computes the outputs and writes from the offered values.

    Its inputs are the offered values that it needs, with tensors before scalars. A write's `input`
    is a position in `offered`. The `kept` values stay even if nothing reads them. `layouts` has the
    specs of offered tensors whose strides differ from the Graph's.
    """

    def spec(ref: Ref) -> Any:
        node = producer(graph, ref)
        return (layouts or {}).get(ref) or (node.spec if node else graph.inputs[ref.index])

    position = {ref: index for index, ref in enumerate(offered) if ref}
    wanted = [*outputs, *(write.value for write in writes)]
    targets = [ref for ref, index in position.items() if any(w.input == index for w in writes)]
    needed = ancestors(graph, [*wanted, *kept, *targets], position)
    inputs = [ref for ref in needed if ref in position or not producer(graph, ref)]
    inputs.sort(key=lambda ref: (spec(ref) is None, position[ref]))
    nodes = {ref: node for ref in needed if ref not in position and (node := producer(graph, ref))}

    results: list[Ref] = []
    for ref in wanted:
        node = nodes.get(ref)
        if node is None or ref in results or node.op == CONSTANT or is_view(node.op):
            copy = Node("aten.clone.default", (ref,), {}, dense_like(spec(ref)))
            nodes[ref := Ref(len(graph.inputs) + len(graph.nodes) + len(results))] = copy
        results.append(ref)

    pure, number = renumbered(nodes, inputs)
    takes, numbered = [position[ref] for ref in inputs], [number[ref] for ref in results]
    ends = tuple(numbered[: len(outputs)])
    new_writes = tuple(
        Write(takes.index(write.input), write.region, value)
        for write, value in zip(writes, numbered[len(outputs) :], strict=True)
    )
    untaped = Graph(tuple(map(spec, inputs)), pure, ends, new_writes, Tape((), ()))
    return Subgraph(dataclasses.replace(untaped, tape=_tape(untaped)), takes)


def _tape(graph: Graph) -> Tape:
    """A tape for a Graph that eager never ran: the pure nodes, then a `copy_` for each write."""
    nodes = list(graph.nodes)
    for write in graph.writes:
        target, spec = Ref(write.input), graph.spec(write.value)
        for axis, bounds in enumerate(write.region):
            if bounds != (0, graph.spec(Ref(write.input)).shape[axis], 1):
                nodes.append(Node("aten.slice.Tensor", (target, axis, *bounds), {}, spec))
                target = Ref(len(graph.inputs) + len(nodes) - 1)
        nodes.append(Node("aten.copy_.default", (target, write.value), {}, spec))
    return Tape(tuple(nodes), graph.outputs)
