"""A loop on sharded fields. It takes several steps for each exchange, with deeper halos."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

from autofuse._graph.graph import Graph, Ref
from autofuse._graph.loops import Finished, Sliced, repeat_in_python, upstream
from autofuse._graph.unrolled import can_unroll, unrolled
from autofuse._sharding import communication
from autofuse._sharding.boxes import Axes, Rank, shape_of
from autofuse._sharding.communication import sharded_along
from autofuse._sharding.local import local_graph
from autofuse._sharding.runner import Compile, ShardedGraph
from autofuse._stencil.runtime.blocked_loop import BlockedLoop

#: Each takes what the next leaves over.
_DEPTHS = (4, 16)
_MOST_NODES = 800
#: Roughly, for an exchange and for an element of a shard in one step.
_EXCHANGE_SECONDS, _ELEMENT_SECONDS = 1e-4, 3e-10
#: Of a rank's own elements. The halos are computed again by both neighbours.
_MOST_RECEIVED = 1 / 8


class Unsettled(Exception):
    """An iteration would leave its state sharded in another way than it found it."""


class ShardedLoop:
    """A Runner that can `repeat`, for as many iterations as `agreed_count` gives."""

    def __init__(
        self, graph: Graph, mesh: Any, inputs: Mapping[int, Axes], compile_local: Compile
    ) -> None:
        assert graph.loop is not None
        self._graphs = [single := _body(graph, mesh, inputs, compile_local)]
        self.stages, self.steps_a_pass = single.stages, 1
        #: Of a step. It is no timing, so that all ranks cut the loop into the same chunks.
        self.seconds = _EXCHANGE_SECONDS + _ELEMENT_SECONDS * _elements(
            single, single.rank._replace(coordinate=(0,) * mesh.ndim)
        )
        self._loop: Any = _repeating(single)
        # Whether shards of different steps overlap, each rank would judge by its own addresses.
        writes_slices = not set(graph.loop.sliced).isdisjoint(graph.written_inputs)
        has_sharded_slices = any(sharded_along(inputs.get(n, ())) for n in graph.loop.sliced)
        is_plain = not (single.stages.gathered or (writes_slices and has_sharded_slices))
        for steps in _DEPTHS if can_unroll(graph) and is_plain else ():
            if steps * len(graph.nodes) > _MOST_NODES:
                break
            several = unrolled(graph, steps, {})
            further = enumerate(graph.loop.sliced * (steps - 1), len(graph.inputs))
            wider = {**inputs, **{position: inputs[n] for position, n in further if n in inputs}}
            kinds = {
                place: single.stages.axes[single.stages.graph.outputs[n]]
                if single.is_dtensor[n]
                else None
                for n, places in several.stacked.items()
                for place in places
            }
            deep = _body(several.graph, mesh, wider, compile_local, kinds)
            if len(deep.stages.results) > len(single.stages.results):
                break  # each step waits for a sum anyway
            if not _has_thin_halos(deep):
                break
            self._graphs.append(deep)
            self._loop = BlockedLoop(graph, self._loop, several, _repeating(deep))
            self.steps_a_pass = steps

    def agreed_count(self, count: int) -> int:
        single, has_planned = self._graphs[0], all(each.runners for each in self._graphs)
        decision = communication.vote(
            single.mesh, communication.Intent.LOOP, single.signature, count, has_planned
        )
        for each in self._graphs if decision.iterations and not decision.all_have_planned else ():
            each.plan()
        return decision.iterations

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self._graphs[0](*inputs)

    def repeat(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> Finished:
        return self._loop.repeat(count, inputs, sliced)


def _body(
    graph: Graph,
    mesh: Any,
    inputs: Mapping[int, Axes],
    compile_local: Compile,
    kinds: Mapping[int, Axes | None] | None = None,
) -> ShardedGraph:
    loop, outputs = graph.loop, dict(kinds or {})
    assert loop is not None
    for each in loop.carried:
        chain, output = upstream(loop, each.input)
        axes = inputs.get(each.input)
        if each.views or any(inputs.get(n) != axes for n in chain):
            raise Unsettled
        if output is not None and outputs.setdefault(output, axes) != axes:
            raise Unsettled
    return ShardedGraph(graph, mesh, inputs, compile_local, outputs)


def _repeating(body: ShardedGraph) -> Any:
    return types.SimpleNamespace(repeat=functools.partial(repeat_in_python, body.graph, body.run))


def _has_thin_halos(body: ShardedGraph) -> bool:
    """Judged for a rank in the middle, so that all decide alike."""
    rank = body.rank._replace(coordinate=tuple((size - 1) // 2 for size in body.rank.mesh_shape))
    pieces = local_graph(body.stages, 0, rank).pieces
    received = sum(math.prod(shape_of(piece.box)) for piece in pieces if piece.box)
    return received <= _MOST_RECEIVED * _elements(body, rank)


def _elements(body: ShardedGraph, rank: Rank) -> int:
    shards = (rank.shard(body.graph.spec(Ref(n)).shape, axes) for n, axes in body.inputs.items())
    return sum(math.prod(shape_of(box)) for box in shards)
