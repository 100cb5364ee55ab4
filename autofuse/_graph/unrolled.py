"""Writes several iterations of a loop as the body of one, so that a compiler can fuse across them.

    for ...:                         →      for ...:
        u, old = step(u, old), u                a = step(u, old)
                                                u, old = step(a, u), a

The new body has the old one's inputs, and then the sliced ones again for each further iteration.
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
    graph: Graph
    steps: int
    #: For each of the old body's stacked outputs, its position among the new one's in each step.
    stacked: dict[int, list[int]]
    #: Where the last step's inputs and outputs are: whether in an output, and the position.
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
class _Tensor:
    value: Ref
    #: The input that it is, if any.
    position: int | None = None
    #: The latest value of each region that has been written, oldest first.
    written: dict[tuple[tuple[int, int, int], ...], Ref] = dataclasses.field(default_factory=dict)


def can_unroll(graph: Graph) -> bool:
    loop = graph.loop
    if loop is None or loop.condition is not None or loop.history:
        return False
    return not any(c.views or (not c.is_output and c.source in loop.sliced) for c in loop.carried)


def unrolled(graph: Graph, steps: int, finals: Mapping[int, Ref]) -> Unrolled:
    """`finals` has, for some written inputs, the Graph's own value of what the writes leave."""
    loop = graph.loop
    assert loop is not None and can_unroll(graph)
    builder = Builder([*graph.inputs, *[graph.inputs[n] for n in loop.sliced] * (steps - 1)])
    tensors = [_Tensor(Ref(n), n) for n in range(len(builder.inputs))]
    following, further = tensors[: len(graph.inputs)], iter(tensors[len(graph.inputs) :])
    rows: dict[int, list[_Tensor]] = {n: [] for n in loop.stacked}
    refs: dict[Ref, Ref] = {}
    for step in range(steps):
        given = [next(further) if step and n in loop.sliced else x for n, x in enumerate(following)]
        outputs = _append_iteration(builder, graph, given, refs, finals)
        for position, kept in rows.items():
            kept.append(outputs[position])
        following = list(given)
        for each in loop.carried:
            following[each.input] = (outputs if each.is_output else given)[each.source]

    results: dict[_Tensor, int] = {}

    def place(tensor: _Tensor) -> tuple[bool, int]:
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
    given: list[_Tensor],
    refs: dict[Ref, Ref],
    finals: Mapping[int, Ref],
) -> list[_Tensor]:
    """`refs` has the builder's value for each of the Graph's, as of the latest iteration."""
    refs |= {Ref(n): each.value for n, each in enumerate(given)}
    for ref, node in graph.numbered_nodes():
        if ref not in refs or any(node.refs()):  # one constant serves all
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
    return [_Tensor(refs[ref]) for ref in graph.outputs]


def _writes(builder: Builder, tensor: _Tensor) -> list[Write]:
    """Where most of it is written, one write of the whole."""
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
