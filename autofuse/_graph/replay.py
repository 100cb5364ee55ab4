"""Generate a Python function that runs nodes one ATen call at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autofuse._graph.graph import CONSTANT, Graph, Node, Ref, refs_in
from autofuse._graph.memory import restrided
from autofuse._graph.operators import bind, constant_tensor
from autofuse._graph.source import Source, tuple_of

#: For some operators, a function to call in their place.
Substitutes = Mapping[str, Callable[..., Any]]


def call_expression(
    source: Source,
    node: Node,
    device: torch.device,
    variable: Callable[[Ref], str],
    substitutes: Substitutes | None = None,
) -> str:
    """The Python expression that computes a node."""
    if node.op == CONSTANT:
        return source.name(constant_tensor(node, device))

    def render(argument: Any) -> str:
        if isinstance(argument, Ref):
            return variable(argument)
        return tuple_of(map(render, argument)) if any(refs_in(argument)) else source.name(argument)

    function, args, kwargs = bind(node, device)
    function = (substitutes or {}).get(node.op, function)
    rendered = [*map(render, args)]
    if kwargs:
        pairs = (f"{source.name(name)}: {render(value)}" for name, value in kwargs.items())
        rendered.append("**{" + ", ".join(pairs) + "}")
    return f"{source.name(function)}({', '.join(rendered)})"


def last_uses(nodes: Sequence[Node], input_count: int, kept: Sequence[Ref]) -> list[list[Ref]]:
    """For each node, the computed values that nothing after it needs."""
    last = {Ref(input_count + position): position for position in range(len(nodes))}
    for position, node in enumerate(nodes):
        last.update((ref, position) for ref in node.refs() if ref.index >= input_count)
    for ref in kept:
        last.pop(ref, None)
    dying: list[list[Ref]] = [[] for _ in nodes]
    for ref, position in last.items():
        dying[position].append(ref)
    return dying


def replay(
    nodes: Sequence[Node],
    input_count: int,
    results: Sequence[Ref],
    device: torch.device,
    substitutes: Substitutes | None = None,
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function from the inputs to the results, which frees each value after its last use."""

    def variable(ref: Ref) -> str:
        return f"x{ref.index}"

    source = Source()
    dying = last_uses(nodes, input_count, results)
    for position, node in enumerate(nodes):
        target = variable(Ref(input_count + position))
        call = call_expression(source, node, device, variable, substitutes)
        source.lines.append(f"{target} = {call}")
        source.lines.extend(f"del {variable(ref)}" for ref in dying[position])
    source.lines.append(f"return {tuple_of(map(variable, results))}")
    return source.function(", ".join(variable(Ref(index)) for index in range(input_count)))


def replay_tape(
    graph: Graph, device: torch.device, substitutes: Substitutes | None = None
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function that runs eager's own operators, and writes to its inputs as eager does."""
    return replay(graph.tape.nodes, len(graph.inputs), graph.tape.outputs, device, substitutes)


def replay_with_strides(
    graph: Graph, device: torch.device, substitutes: Substitutes | None = None
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Like `replay_tape`, and it restores the outputs' strides, which substitutes may change."""
    run = replay_tape(graph, device, substitutes)
    strides = [graph.spec(ref).stride for ref in graph.outputs]
    return lambda *inputs: tuple(map(restrided, run(*inputs), strides))
