"""Graphs made from other Graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from autofuse._graph.graph import Graph, Node, Ref, Tape, map_refs


def renumbered(
    nodes: dict[Ref, Node], inputs: Sequence[Ref]
) -> tuple[tuple[Node, ...], dict[Ref, Ref]]:
    """The nodes, numbered in order after the inputs, and the new number of each old one."""
    number = {old: Ref(new) for new, old in enumerate((*inputs, *nodes))}

    def rewritten(node: Node) -> Node:
        args, kwargs = map_refs((node.args, node.kwargs), number.__getitem__)
        return Node(node.op, args, kwargs, node.spec)

    return tuple(map(rewritten, nodes.values())), number


def used_inputs(graph: Graph) -> list[int]:
    used = {ref.index for node in graph.nodes for ref in node.refs()}
    return [index for index in range(len(graph.inputs)) if index in used]


def with_inputs(graph: Graph, inputs: Sequence[int], keep_tape: bool) -> Graph:
    """A Graph without writes, over these of its inputs in this order.

    Without its own tape, which may read other inputs, its pure nodes serve as one.
    """
    assert not graph.writes
    refs = [Ref(index) for index in inputs]
    nodes, number = renumbered(dict(graph.numbered_nodes()), refs)
    outputs = tuple(number[ref] for ref in graph.outputs)
    tape = Tape(nodes, outputs)
    if keep_tape:
        taped = {Ref(i): node for i, node in enumerate(graph.tape.nodes, len(graph.inputs))}
        tape_nodes, number = renumbered(taped, refs)
        tape = Tape(tape_nodes, tuple(number[ref] for ref in graph.tape.outputs))
    return Graph(tuple(graph.inputs[index] for index in inputs), nodes, outputs, (), tape)


def without_detach(graph: Graph) -> Graph:
    """For values alone, `detach` is a reshape that changes nothing."""

    def plain(ref: Ref, node: Node) -> Node:
        if node.op != "aten.detach.default":
            return node
        return Node("aten.reshape.default", (node.args[0], graph.spec(ref).shape), {}, node.spec)

    return dataclasses.replace(graph, nodes=tuple(plain(*pair) for pair in graph.numbered_nodes()))
