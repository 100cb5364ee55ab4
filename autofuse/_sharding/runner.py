"""Runs a Graph's stages on this rank, from DTensors to DTensors."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._errors import Disagreement, summarise
from autofuse._graph import codec
from autofuse._graph.cuts import ancestors, producer
from autofuse._graph.graph import Graph, Ref
from autofuse._graph.memory import contiguous, dense_like, restrided
from autofuse._sharding import communication, overlap, partials
from autofuse._sharding.boxes import Axes, shape_of
from autofuse._sharding.communication import Intent, sharded_along, summed
from autofuse._sharding.exchange import Exchange, connect
from autofuse._sharding.local import LocalGraph, Piece, local_graph
from autofuse._sharding.overlap import InteriorAndEdges
from autofuse._sharding.stages import in_stages
from autofuse._stencil.expression import dense_strides

#: Builds a local Graph, given its role and the positions of the inputs that need gradients.
Compile = Callable[[Graph, str, Sequence[int]], Runner]
_dense_like = functools.lru_cache(256)(dense_like)


def axes_of(tensor: DTensor) -> Axes:
    """Partial sums count as replicated, which they are made before they are used."""
    return tuple(
        each.dim % tensor.ndim if isinstance(each, Shard) else None for each in tensor.placements
    )


def placements_of(axes: Axes) -> tuple[Any, ...]:
    return tuple(Replicate() if axis is None else Shard(axis) for axis in axes)


class StageRunner:
    """Runs one stage on this rank: the halo exchange, and the local Graph or its two parts."""

    def __init__(
        self,
        exchange: Exchange,
        local: LocalGraph,
        run_local: Runner,
        interior: tuple[InteriorAndEdges, Runner] | None,
    ) -> None:
        """With an `interior`, `local` is the Graph of the edges."""
        self.exchange, self.pieces, self.run_local = exchange, local.pieces, run_local
        self._interior = interior

    def __call__(self, shards: Mapping[int, Any]) -> Sequence[torch.Tensor]:
        wait = self.exchange.start(shards)
        if self._interior is None:
            return self.run_local(*wait())
        parts, run_interior = self._interior
        results = run_interior(*(shards[piece.value] for piece in parts.interior.pieces))
        targets = [results[position][slices] for position, slices in parts.targets]
        torch._foreach_copy_(targets, list(self.run_local(*wait())))
        return results


class ShardedGraph:
    """A Runner on DTensors. It changes an input only once all stages have run."""

    def __init__(
        self,
        graph: Graph,
        mesh: Any,
        inputs: Mapping[int, Axes],
        compile_local: Compile,
        outputs: Mapping[int, Axes | None] | None = None,
        differentiable: Collection[int] = (),
    ) -> None:
        """`inputs` says how each DTensor is sharded, by position.

        `outputs` fixes that for some outputs. None there stands for a plain tensor.
        """
        self.graph, self.mesh, self.inputs, self._compile = graph, mesh, inputs, compile_local
        self.rank, replicated = communication.rank_in(mesh), (None,) * mesh.ndim
        chosen = dict.fromkeys(_plain_outputs(graph, inputs)) | dict(outputs or {})
        pinned = {n: axes or replicated for n, axes in chosen.items()}
        self.stages = in_stages(graph, inputs, pinned, self.rank.mesh_shape, differentiable)
        #: For each output, and then for each written input.
        self.is_dtensor = [chosen.get(n, True) is not None for n in range(len(graph.outputs))]
        self.is_dtensor += [n in inputs for n in graph.written_inputs]
        self.signature = json.dumps(
            [codec.encode_graph(graph), [*inputs.items()], [*differentiable]]
        )
        self.has_gradients = bool(differentiable)
        #: Whether large stages compute their interior while the halos travel.
        self._overlaps = not differentiable
        self._is_elementwise = not differentiable and self.stages.are_elementwise()
        #: One for each stage, once `plan` has run.
        self.runners: list[StageRunner] = []

    def without_overlap(self) -> ShardedGraph:
        """The same Graph, which waits for the halos before it computes. It needs its own plan."""
        other = copy.copy(self)
        other._overlaps, other.runners = False, []
        return other

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self._is_elementwise:  # as in eager, one rank may then call it without the others
            self.runners = self.runners or [self._stage_runner(*self._local_graphs(0), {})]
            return self.run(*inputs)
        decision = communication.vote(
            self.mesh, Intent.GRAPH, self.signature, has_planned=bool(self.runners)
        )
        if not decision.all_have_planned:
            self.plan()
        return self.run(*inputs)

    def plan(self) -> None:
        """Ranks tell each other which pieces they need. If one fails, all raise Disagreement."""
        try:
            graphs = [self._local_graphs(n) for n in range(len(self.stages.results))]
            own: Any = [local.pieces for local, _ in graphs]
        except Exception as error:
            own = f"rank {torch.distributed.get_rank()} could not plan its part: {summarise(error)}"
        wanted = dict(communication.from_every_rank(self.mesh, (self.rank.coordinate, own)))
        if failure := next((each for each in wanted.values() if isinstance(each, str)), None):
            raise Disagreement(failure)
        connect(self.mesh)
        self.runners = self.runners or [
            self._stage_runner(local, parts, {place: each[n] for place, each in wanted.items()})
            for n, (local, parts) in enumerate(graphs)
        ]

    def _local_graphs(self, number: int) -> tuple[LocalGraph, InteriorAndEdges | None]:
        """The Graph that takes the halos, and the stage's two parts if it is split."""
        local = local_graph(self.stages, number, self.rank)
        parts = overlap.split(self.stages, number, self.rank, local) if self._overlaps else None
        return (parts.edges if parts else local), parts

    def _stage_runner(
        self,
        local: LocalGraph,
        parts: InteriorAndEdges | None,
        wanted: Mapping[tuple[int, ...], Sequence[Piece]],
    ) -> StageRunner:
        needing = {ref.index for ref in self.stages.differentiable}
        positions = [n for n, piece in enumerate(local.pieces) if piece.value in needing]
        return StageRunner(
            Exchange(self.mesh, local, wanted),
            local,
            self._compile(local.graph, "edges" if parts else "shard", positions),
            (parts, self._compile(parts.interior.graph, "shard", ())) if parts else None,
        )

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        """The ranks must have voted for this Graph, and planned it."""
        if self.has_gradients:
            from autofuse._sharding.gradients import with_gradients

            results = with_gradients(self, inputs)
        else:
            with torch.no_grad():
                results = self.results(self.shards(inputs), StageRunner.__call__)
        count = len(self.graph.outputs)
        for position, value in zip(self.graph.written_inputs, results[count:], strict=True):
            inputs[position].copy_(value)
        return results[:count]

    def shards(self, inputs: Sequence[Any]) -> dict[int, Any]:
        return {n: self.shard(x, Ref(n)) if torch.is_tensor(x) else x for n, x in enumerate(inputs)}

    def shard(self, tensor: Any, ref: Ref) -> torch.Tensor:
        """This rank's part of a tensor that stands for this value, or for its gradient."""
        axes = self.stages.axes[ref]
        if not _torch.is_dtensor(tensor):
            return tensor.detach().contiguous()
        if tensor.placements != (placements := placements_of(axes)):
            tensor = tensor.redistribute(self.mesh, placements)
        local = tensor.to_local().detach()
        if local.shape != (expected := shape_of(self.rank.shard(tensor.shape, axes))):
            raise ValueError(
                f"autofuse: this rank holds {list(local.shape)} of a DTensor of shape"
                f" {list(tensor.shape)}, where its placements give {list(expected)}. Cut shards as"
                " `torch.chunk` does, and pass `shape=` and `stride=` to `from_local`"
            )
        return local.resolve_conj().resolve_neg().contiguous()

    def results(
        self,
        values: dict[int, Any],
        run_stage: Callable[[StageRunner, dict[int, Any]], Sequence[torch.Tensor]],
    ) -> list[torch.Tensor]:
        """The outputs, and then the written inputs' new values. `values` gains every result."""
        for stage, refs in zip(self.runners, self.stages.results, strict=True):
            found = run_stage(stage, values)
            values |= {ref.index: self.total(ref, x) for ref, x in zip(refs, found, strict=True)}
        ends = zip(self.stages.graph.outputs, self.is_dtensor, strict=True)
        return [self.whole(values[ref.index], ref, is_dtensor) for ref, is_dtensor in ends]

    def total(self, ref: Ref, tensor: torch.Tensor) -> torch.Tensor:
        """All-reduces a partial result, or its gradient. Any other value is returned as it is."""
        node = producer(self.stages.graph, ref)
        if node and node.op == partials.PARTIAL:
            return summed(tensor, self.mesh, sharded_along(node.kwargs["axes"]))
        return tensor

    def whole(self, local: torch.Tensor, ref: Ref, is_dtensor: bool) -> torch.Tensor:
        """The tensor of which this is the shard, with its axes in eager's order in memory."""
        spec = _dense_like(self.stages.graph.spec(ref))
        if spec != contiguous(spec):
            local = restrided(local, dense_strides(local.shape, like=spec.stride))
        if not is_dtensor:
            return local
        placements, shape = placements_of(self.stages.axes[ref]), torch.Size(spec.shape)
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=spec.stride)


def _plain_outputs(graph: Graph, dtensors: Collection[int]) -> list[int]:
    """The outputs that depend on no DTensor, not even for its shape as in `zeros_like`."""
    reached = set(dtensors)
    for index, node in enumerate(graph.tape.nodes, len(graph.inputs)):
        reached.update([index] * any(ref.index in reached for ref in node.refs()))
    return [
        position
        for position, ref in enumerate(graph.tape.outputs)
        if ref.index not in reached
        and all(
            each.index not in dtensors for each in ancestors(graph, [graph.outputs[position]], ())
        )
    ]
