"""Small rewrites of a Graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from autofuse._graph.effects import unset_results
from autofuse._graph.graph import GETITEM, Graph, Node, Ref, Tape, map_refs


def renumbered(
    nodes: dict[Ref, Node], inputs: Sequence[Ref]
) -> tuple[tuple[Node, ...], dict[Ref, Ref]]:
    """The nodes, numbered in order after the inputs, and the new number of each old one."""
    number = {old: Ref(new) for new, old in enumerate((*inputs, *nodes))}

    def rewritten(node: Node) -> Node:
        args, kwargs = map_refs((node.args, node.kwargs), number.__getitem__)
        return Node(node.op, args, kwargs, node.spec)

    return tuple(map(rewritten, nodes.values())), number


def with_inputs(graph: Graph, inputs: Sequence[int]) -> Graph:
    """The same Graph with its inputs in another order. It must have no writes."""
    assert not graph.writes
    refs = [Ref(index) for index in inputs]
    nodes, number = renumbered(dict(graph.numbered_nodes()), refs)
    taped = {Ref(i): node for i, node in enumerate(graph.tape.nodes, len(graph.inputs))}
    tape_nodes, on_tape = renumbered(taped, refs)
    return Graph(
        tuple(graph.inputs[index] for index in inputs),
        nodes,
        tuple(number[ref] for ref in graph.outputs),
        (),
        Tape(tape_nodes, tuple(on_tape[ref] for ref in graph.tape.outputs)),
    )


def with_all_results(graph: Graph) -> Graph:
    """Add a GETITEM node for each unused result of an operator, since a backward pass may read it.

    a = max(x, 0); b = a[0]    →    a = max(x, 0); b = a[0]; c = a[1]
    """
    present = {node.args for node in graph.nodes if node.op == GETITEM}
    missing = [
        Node(GETITEM, (ref, position), {}, spec)
        for ref, node in graph.numbered_nodes()
        if isinstance(node.spec, tuple)
        for position, spec in enumerate(node.spec)
        if spec and (ref, position) not in present and position not in unset_results(node)
    ]
    return dataclasses.replace(graph, nodes=(*graph.nodes, *missing))


def without_detach(graph: Graph) -> Graph:
    """Replace `detach(x)` by `reshape(x, x.shape)`, for a Graph that will not be differentiated."""

    def plain(ref: Ref, node: Node) -> Node:
        if node.op != "aten.detach.default":
            return node
        return Node("aten.reshape.default", (node.args[0], graph.spec(ref).shape), {}, node.spec)

    return dataclasses.replace(graph, nodes=tuple(plain(*pair) for pair in graph.numbered_nodes()))
