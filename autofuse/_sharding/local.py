"""One rank's Graph for one stage, and the pieces of other ranks' shards that it needs.

    v = roll(u, 1) + u, rank 0 of 2    →    v[0:50] = cat(u[99:100] from rank 1, u[0:49]) + u[0:50]

The pass walks back from the rank's own boxes of the results, and collects the boxes at which each
value is needed. So a halo is exactly as deep as the stencils between a value and the results reach.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from autofuse._graph.builder import Builder
from autofuse._graph.cuts import producer
from autofuse._graph.graph import Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import contiguous
from autofuse._sharding import partials, rules
from autofuse._sharding.boxes import (
    Box,
    Rank,
    clusters,
    holds,
    meet,
    shape_of,
    unwrapped,
    with_span,
)
from autofuse._sharding.stages import StagedGraph


class Piece(NamedTuple):
    """A box of one rank's shard of a value, counted from the shard's own corner."""

    value: int
    owner: tuple[int, ...]
    #: None for the whole of this rank's own shard, and for a number.
    box: Box | None

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.box or ())


class LocalGraph(NamedTuple):
    #: Its inputs are the pieces, and its outputs are boxes of the stage's results.
    graph: Graph
    pieces: list[Piece]


def own_boxes(stages: StagedGraph, number: int, rank: Rank) -> list[tuple[Ref, Box]]:
    """This rank's shard of each of a stage's results."""
    shapes = {ref: stages.graph.spec(ref).shape for ref in stages.results[number]}
    return [(ref, rank.shard(shape, stages.axes[ref])) for ref, shape in shapes.items()]


def local_graph(
    stages: StagedGraph, number: int, rank: Rank, wanted: Sequence[tuple[Ref, Box]] | None = None
) -> LocalGraph:
    """Computes the `wanted` boxes of a stage's results. By default those are the rank's own."""
    graph, wanted = stages.graph, own_boxes(stages, number, rank) if wanted is None else wanted
    held = {*map(Ref, range(len(graph.inputs))), *itertools.chain(*stages.results[:number])}
    needed: dict[Ref, set[Box]] = defaultdict(set)
    for ref, box in wanted:
        needed[ref].update([box] * (0 not in shape_of(box)))

    def note(ref: Ref, box: Box) -> Ref:
        needed[ref].add(box)
        return scratch.placeholder(_local_spec(graph, ref, box))

    scratch, boxes = Builder(()), dict[Ref, list[Box]]()
    for ref in map(Ref, reversed(range(len(graph.inputs) + len(graph.nodes)))):
        if needed.get(ref):
            shape = _shape(graph, ref)
            boxes[ref] = [*needed[ref]] if 0 in shape else clusters(needed[ref], shape)
            for box in () if ref in held else boxes[ref]:
                _computed(graph, ref, box, rank, scratch, note)

    def read(ref: Ref, box: Box) -> Ref:
        shape = _shape(graph, ref)
        cluster = next(each for each in boxes[ref] if each == box or holds(each, box, shape))
        return rules.cropped(builder, values[ref, cluster], cluster, box, shape)

    builder, values, pieces = Builder(()), dict[tuple[Ref, Box], Ref](), dict[Piece, Ref]()
    for ref in reversed(boxes):
        for box in boxes[ref]:
            if ref in held:
                values[ref, box] = _Assembly(stages, ref, needed[ref], rank, builder, pieces).of(
                    box
                )
            else:
                values[ref, box] = _computed(graph, ref, box, rank, builder, read)
    outputs = [
        builder.zeros(_local_spec(graph, ref, box)) if 0 in shape_of(box) else read(ref, box)
        for ref, box in wanted
    ]
    dense = [builder.laid_out(ref, contiguous(builder.spec(ref))) for ref in outputs]
    part = builder.part(list(pieces.values()), dense)
    return LocalGraph(part.graph, [list(pieces)[position] for position in part.takes])


def _spec(graph: Graph, ref: Ref) -> Any:
    node = producer(graph, ref)
    return node.spec if node else graph.inputs[ref.index]


def _shape(graph: Graph, ref: Ref) -> tuple[int, ...]:
    """A number, and the several results of one operator, count as having no axes."""
    return spec.shape if isinstance(spec := _spec(graph, ref), TensorSpec) else ()


def _local_spec(graph: Graph, ref: Ref, box: Box) -> Any:
    spec = _spec(graph, ref)
    is_tensor = isinstance(spec, TensorSpec)
    return contiguous(dataclasses.replace(spec, shape=shape_of(box))) if is_tensor else spec


def _computed(
    graph: Graph, ref: Ref, box: Box, rank: Rank, builder: Builder, read: rules.Read
) -> Ref:
    node = producer(graph, ref)
    assert node is not None
    if node.op != partials.PARTIAL:
        return rules.NodeBox(graph, node, box, builder, read).computed()
    op, kwargs = node.kwargs["of"]
    part = rules.NodeBox(graph, Node(op, node.args, kwargs, node.spec), box, builder, read)
    return partials.computed(part, rank, node.kwargs["axes"])


@dataclasses.dataclass
class _Assembly:
    """Joins a box of an input, or of an earlier stage's result, from the shards that it meets."""

    stages: StagedGraph
    ref: Ref
    needed: Collection[Box]
    rank: Rank
    builder: Builder
    pieces: dict[Piece, Ref]

    def of(self, box: Box, axis: int = 0, owner: Rank | None = None) -> Ref:
        owner, shape = owner or self.rank, _shape(self.stages.graph, self.ref)
        if 0 in shape:
            return self.builder.zeros(_local_spec(self.stages.graph, self.ref, box))
        if axis == len(box):
            return self._piece(box, owner)
        shards, parts = list(owner.owners(shape, self.stages.axes[self.ref], axis)), []
        for start, stop in unwrapped(box[axis], shape[axis]):
            for (first, last), other in shards:
                if max(start, first) < min(stop, last):
                    cell = with_span(box, axis, (max(start, first), min(stop, last)))
                    parts.append(self.of(cell, axis + 1, other))
        return rules.joined(self.builder, parts, axis)

    def _piece(self, box: Box, owner: Rank) -> Ref:
        graph, ref = self.stages.graph, self.ref
        shape = _shape(graph, ref)
        if not any(meet(box, each, shape) for each in self.needed):  # a corner that nothing reads
            return self.builder.zeros(_local_spec(graph, ref, box))
        shard = owner.shard(shape, self.stages.axes[ref]) if ref in self.stages.axes else ()
        within = tuple((a - c, b - c) for (a, b), (c, _) in zip(box, shard, strict=True))
        is_own = owner == self.rank
        piece = Piece(ref.index, owner.coordinate, None if is_own else within)
        if piece not in self.pieces:
            spec = _local_spec(graph, ref, shard if is_own else box)
            self.pieces[piece] = self.builder.placeholder(spec)
        return rules.cropped(self.builder, self.pieces[piece], shard if is_own else box, box, shape)
