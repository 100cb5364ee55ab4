"""Unroll several iterations of a loop into one body, so that a compiler can fuse across them.

    for ...:                         →      for ...:
        u, old = step(u, old), u                a = step(u, old)
                                                u, old = step(a, u), a

The new body takes the old body's inputs, and then the sliced inputs of each further step.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autofuse._graph import codec
from autofuse._graph.builder import CLONE, Builder
from autofuse._graph.graph import Carry, Graph, Loop, Node, Ref, Tape, Write, map_refs


@dataclass(frozen=True)
class Unrolled:
    """The new body, and where to find the old body's values among its inputs and outputs."""

    graph: Graph
    steps: int
    #: For each stacked output of the old body, the new output that holds it in each step.
    stacked: dict[int, list[int]]
    #: For the last step's inputs and outputs: whether a new output or input holds each, and which.
    last_inputs: dict[int, tuple[bool, int]]
    last_outputs: dict[int, tuple[bool, int]]

    def encoded(self) -> list[Any]:
        """As JSON."""
        tables = self.stacked, self.last_inputs, self.last_outputs
        return [codec.encode_graph(self.graph), self.steps, *(list(t.items()) for t in tables)]

    @staticmethod
    def decoded(data: Sequence[Any]) -> Unrolled:
        graph, steps, *tables = data
        return Unrolled(codec.decode_graph(graph), steps, *map(dict, tables))


@dataclass(eq=False)
class _UnrolledTensor:
    """A tensor while the steps are unrolled. A write replaces its `value`."""

    value: Ref
    #: Its position among the new body's inputs, or None if a step computes it.
    position: int | None = None
    #: The latest value of each region that has been written, oldest first.
    written: dict[tuple[tuple[int, int, int], ...], Ref] = dataclasses.field(default_factory=dict)


def can_unroll(graph: Graph) -> bool:
    loop = graph.loop
    if loop is None or loop.condition is not None or loop.history:
        return False
    return not any(c.views or (not c.is_output and c.source in loop.sliced) for c in loop.carried)


def unrolled(graph: Graph, steps: int, finals: Mapping[int, Ref]) -> Unrolled:
    """Unroll `steps` iterations.

    `finals` maps a written input to a node of the Graph that already holds its contents after the
    writes, if there is one.
    """
    loop = graph.loop
    assert loop is not None and can_unroll(graph)
    builder = Builder([*graph.inputs, *[graph.inputs[n] for n in loop.sliced] * (steps - 1)])
    tensors = [_UnrolledTensor(Ref(n), n) for n in range(len(builder.inputs))]
    following, further = tensors[: len(graph.inputs)], iter(tensors[len(graph.inputs) :])
    rows: dict[int, list[_UnrolledTensor]] = {n: [] for n in loop.stacked}
    refs: dict[Ref, Ref] = {}
    for step in range(steps):
        given = [next(further) if step and n in loop.sliced else x for n, x in enumerate(following)]
        outputs = _append_iteration(builder, graph, given, refs, finals)
        for position, kept in rows.items():
            kept.append(outputs[position])
        following = list(given)
        for each in loop.carried:
            following[each.input] = (outputs if each.is_output else given)[each.source]

    results: dict[_UnrolledTensor, int] = {}

    def place(tensor: _UnrolledTensor) -> tuple[bool, int]:
        if tensor.position is not None:
            return False, tensor.position
        return True, results.setdefault(tensor, len(results))

    stacked = {n: [place(row)[1] for row in kept] for n, kept in rows.items()}
    sources = {each.input: place(following[each.input]) for each in loop.carried}
    needed = [(each.is_output, each.source) for each in loop.carried]
    needed += [*((False, n) for n in loop.kept_inputs), *((True, n) for n in loop.kept_outputs)]
    last_inputs = {n: place(given[n]) for is_output, n in needed if not is_output}
    last_outputs = {n: place(outputs[n]) for is_output, n in needed if is_output}
    new_loop = Loop(
        carried=tuple(Carry(n, at, out) for n, (out, at) in sources.items() if out or at != n),
        sliced=(*loop.sliced, *range(len(graph.inputs), len(builder.inputs))),
        stacked=tuple(position for each in stacked.values() for position in each),
        kept_outputs=tuple(range(len(results))),
        kept_inputs=tuple({at for is_output, at in last_inputs.values() if not is_output}),
        condition=None,
    )
    specs = {x: graph.spec(graph.outputs[n]) for n, each in rows.items() for x in each}
    specs |= {x: graph.spec(ref) for x, ref in zip(outputs, graph.outputs, strict=True)}
    specs |= {each[n]: graph.spec(Ref(n)) for each in (given, following) for n in sources}
    ends = tuple(builder.append(Node(CLONE, (x.value,), {}, specs[x])) for x in results)
    writes = tuple(write for each in tensors for write in _writes(builder, each))
    body = Graph(builder.inputs, tuple(builder.nodes), ends, writes, Tape((), ()), loop=new_loop)
    return Unrolled(body, steps, stacked, last_inputs, last_outputs)


def _append_iteration(
    builder: Builder,
    graph: Graph,
    given: list[_UnrolledTensor],
    refs: dict[Ref, Ref],
    finals: Mapping[int, Ref],
) -> list[_UnrolledTensor]:
    """Add one iteration, and return its outputs. `refs` maps the Graph's values to their latest
    copies.
    """
    refs |= {Ref(n): each.value for n, each in enumerate(given)}
    for ref, node in graph.numbered_nodes():
        if ref not in refs or any(node.refs()):  # a node without operands is added only once
            args, kwargs = (map_refs(each, refs.__getitem__) for each in (node.args, node.kwargs))
            refs[ref] = builder.append(Node(node.op, args, kwargs, node.spec))
    for write in graph.writes:
        tensor, value = given[write.input], refs[write.value]
        tensor.written.pop(write.region, None)
        tensor.written[write.region] = value
        if write.input in finals:
            tensor.value = refs[finals[write.input]]
        else:
            tensor.value = builder.overwritten(tensor.value, write.region, value)
    return [_UnrolledTensor(refs[ref]) for ref in graph.outputs]


def _writes(builder: Builder, tensor: _UnrolledTensor) -> list[Write]:
    """The writes to an input. If they cover most of it, they become one write of all of it."""
    if not tensor.written:
        return []
    assert tensor.position is not None
    spec = builder.inputs[tensor.position]
    assert spec is not None
    size = sum(math.prod(len(range(*axis)) for axis in region) for region in tensor.written)
    whole = {tuple((0, extent, 1) for extent in spec.shape): tensor.value}
    return [
        Write(tensor.position, region, builder.append(Node(CLONE, (x,), {}, builder.spec(x))))
        for region, x in (whole if 2 * size > spec.numel else tensor.written).items()
    ]
