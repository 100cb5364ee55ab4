"""Splits a rank's Graph in two, so that the interior is computed while the halos travel.

v[0:50] from u[0:50] and two halo rows    →    interior: v[1:49], from u[0:50] alone
                                               edges:    v[0:1] and v[49:50], with the halos
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from autofuse._graph.builder import CLONE, Builder
from autofuse._graph.cuts import producer
from autofuse._graph.graph import Node, Ref
from autofuse._graph.memory import contiguous
from autofuse._sharding import partials
from autofuse._sharding.boxes import Box, Rank, pads_around, shape_of, with_span
from autofuse._sharding.local import LocalGraph, Piece, local_graph, own_boxes
from autofuse._sharding.stages import StagedGraph

#: A smaller interior takes less time than the second Graph's launches and copies add.
FEWEST_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
_PAD = "aten.constant_pad_nd.default"


class InteriorAndEdges(NamedTuple):
    #: Takes nothing from other ranks. Gives whole shards, with zeros where the edges go.
    interior: LocalGraph
    edges: LocalGraph
    #: For each output of `edges`: the output of `interior` that it is copied into, and where.
    targets: list[tuple[int, tuple[slice, ...]]]


def split(
    stages: StagedGraph, number: int, rank: Rank, whole: LocalGraph
) -> InteriorAndEdges | None:
    """`whole` is the stage's local Graph. None if the stage is better run in one part."""
    shards = own_boxes(stages, number, rank)
    halos = [piece for piece in whole.pieces if piece.owner != rank.coordinate]
    makers = (producer(stages.graph, ref) for ref, _ in shards)
    if not halos or any(node and node.op == partials.PARTIAL for node in makers):
        return None
    if not all(box for _, box in shards):  # a 0-d result has no empty interior
        return None
    depth = max(_thickness(stages, piece, rank) for piece in halos)
    inner = [(ref, _interior(stages, ref, box, rank, depth)) for ref, box in shards]
    if sum(math.prod(shape_of(box)) for _, box in inner) < FEWEST_ELEMENTS[stages.graph.device]:
        return None
    interior = local_graph(stages, number, rank, inner)
    if any(piece.owner != rank.coordinate for piece in interior.pieces):
        return None  # as where a field is flipped, or read from a coarser grid
    edges, targets = [], []
    for position, ((ref, shard), (_, box)) in enumerate(zip(shards, inner, strict=True)):
        for edge in _edges(shard, box):
            edges.append((ref, edge))
            within = (slice(a - c, b - c) for (a, b), (c, _) in zip(edge, shard, strict=True))
            targets.append((position, tuple(within)))
    padded = _padded(interior, [box for _, box in inner], [box for _, box in shards])
    return InteriorAndEdges(padded, local_graph(stages, number, rank, edges), targets)


def _thickness(stages: StagedGraph, halo: Piece, rank: Rank) -> int:
    """Its least extent along the axes on which its owner lies beside this rank."""
    places = zip(stages.axes[Ref(halo.value)], halo.owner, rank.coordinate, strict=True)
    extents = shape_of(halo.box or ())
    return min(extents[a] for a, theirs, ours in places if a is not None and theirs != ours)


def _interior(stages: StagedGraph, ref: Ref, shard: Box, rank: Rank, depth: int) -> Box:
    """Empty for a replicated result, such as a line of receivers, which may need any halo."""
    counts = zip(stages.axes[ref], rank.mesh_shape, strict=True)
    axes = {axis for axis, count in counts if axis is not None and count > 1}
    box = tuple((a + depth, b - depth) if n in axes else (a, b) for n, (a, b) in enumerate(shard))
    is_empty = not axes or any(start >= stop for start, stop in box)
    return tuple((start, start) for start, _ in shard) if is_empty else box


def _edges(shard: Box, interior: Box) -> Iterator[Box]:
    """Boxes that cover the rest of the shard, and do not overlap."""
    if 0 in shape_of(interior):
        yield shard
        return
    for axis, ((first, last), (start, stop)) in enumerate(zip(shard, interior, strict=True)):
        if first < start:
            yield with_span(shard, axis, (first, start))
            yield with_span(shard, axis, (stop, last))
            shard = with_span(shard, axis, (start, stop))


def _padded(local: LocalGraph, boxes: list[Box], shards: list[Box]) -> LocalGraph:
    """Each output grows from its box to its shard."""
    graph = local.graph
    builder, outputs = Builder(graph.inputs, graph.nodes), []
    for output, box, shard in zip(graph.outputs, boxes, shards, strict=True):
        spec = contiguous(dataclasses.replace(graph.spec(output), shape=shape_of(shard)))
        if 0 in shape_of(box):
            # A copy, since two results must not share the one tensor of zeros.
            zeros = builder.zeros(spec)
            outputs.append(builder.append(Node(CLONE, (zeros,), {}, spec)))
            continue
        pads = pads_around(box, shard)
        outputs.append(builder.append(Node(_PAD, (output, pads, 0), {}, spec)))
    part = builder.part([Ref(n) for n in range(len(graph.inputs))], outputs)
    return LocalGraph(part.graph, [local.pieces[position] for position in part.takes])
