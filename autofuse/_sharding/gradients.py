"""A sharded Graph as one node of autograd's graph, so that all ranks communicate in one order.

During the backward pass, each rank holds only a part of a replicated value's gradient, and the
parts add up to the whole. So only the first replica starts from a result's gradient, and the parts
of an input's gradient are all-reduced at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from autofuse import _torch
from autofuse._graph.cuts import ancestors
from autofuse._graph.graph import Ref
from autofuse._graph.replay import replay_tape
from autofuse._sharding.communication import summed


def with_gradients(sharded: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Runs a ShardedGraph (`runner.py`, which imports this module), and records it for autograd."""
    given = [x.clone() if n in sharded.graph.written_inputs else x for n, x in enumerate(inputs)]
    return list(_ShardedFunction.apply(sharded, *given))


class _ShardedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sharded: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        needing = {ref.index for ref in sharded.stages.differentiable}

        def run_stage(stage: Any, shards: dict[int, Any]) -> list[torch.Tensor]:
            # Copies, since autograd would not see a DTensor's shard being changed in place.
            leaves = [
                x.clone().requires_grad_(piece.value in needing) if torch.is_tensor(x) else x
                for x, piece in zip(stage.exchange.start(shards)(), stage.pieces, strict=True)
            ]
            with torch.enable_grad():
                found = stage.run_local(*leaves)
            context.local_runs.append((leaves, found))
            return [each.detach().clone() for each in found]

        context.sharded, values = sharded, sharded.shards(inputs)
        context.local_runs = []  # each stage's inputs and results, with their autograd graph
        results = sharded.results(values, run_stage)
        context.shapes = {n: (values[n].shape, values[n].dtype) for n in needing & values.keys()}
        context.inputs, context.versions = inputs, [getattr(x, "_version", 0) for x in inputs]
        ends = zip(sharded.stages.graph.outputs, results, strict=True)
        context.mark_non_differentiable(*(x for ref, x in ends if ref.index not in needing))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *tangents: Any) -> tuple[Any, ...]:
        sharded = context.sharded
        stages = sharded.stages
        given = {r: x for r, x in zip(stages.graph.outputs, tangents, strict=True) if x is not None}
        constant = {ref for ref, _ in stages.graph.numbered_nodes()} - stages.differentiable
        reached = stages.differentiable.intersection(ancestors(stages.graph, given, constant))
        if torch.is_grad_enabled():
            return None, *_by_autograd(context, tangents, reached)
        device = torch.device(sharded.mesh.device_type)
        totals = {
            n: torch.zeros(shape, dtype=dtype, device=device)
            for n, (shape, dtype) in context.shapes.items()
            if Ref(n) in reached
        }
        for ref, tangent in given.items():
            shard, places = (
                sharded.shard(tangent, ref),
                zip(stages.axes[ref], sharded.rank.coordinate, strict=True),
            )
            if all(axis is not None or place == 0 for axis, place in places):
                totals[ref.index] += shard
        for number in reversed(range(len(stages.results))):
            leaves, results = context.local_runs[number]
            _through_stage(sharded, number, leaves, results, totals)
        found: list[Any] = [None] * len(context.inputs)
        for n in (n for n in range(len(found)) if n in totals):
            replicas = [
                dimension for dimension, axis in enumerate(stages.axes[Ref(n)]) if axis is None
            ]
            found[n] = sharded.whole(
                summed(totals[n], sharded.mesh, replicas), Ref(n), n in sharded.inputs
            )
        return None, *found


def _through_stage(
    sharded: Any,
    number: int,
    leaves: Sequence[Any],
    found: Sequence[torch.Tensor],
    totals: dict[int, torch.Tensor],
) -> None:
    """Take the gradients in `totals` from one stage's results back to its inputs."""
    results = zip(sharded.stages.results[number], found, strict=True)
    pairs = [
        (x, sharded.total(ref, totals[ref.index])) for ref, x in results if ref.index in totals
    ]
    pairs = [(result, tangent) for result, tangent in pairs if result.requires_grad]
    stage = sharded.runners[number]
    wanted = [n for n, piece in enumerate(stage.pieces) if piece.value in totals]
    gradients: Any = [None] * len(wanted)
    if pairs and wanted:
        ends, tangents = zip(*pairs, strict=True)
        is_kept = _torch.graph_is_kept is None or _torch.graph_is_kept()
        gradients = torch.autograd.grad(
            ends, [leaves[n] for n in wanted], tangents, is_kept, allow_unused=True
        )
    of_pieces: list[Any] = [None] * len(leaves)
    for n, gradient in zip(wanted, gradients, strict=True):
        of_pieces[n] = torch.zeros_like(leaves[n]) if gradient is None else gradient
    stage.exchange.add_gradients(of_pieces, totals)


def _by_autograd(context: Any, tangents: Sequence[Any], reached: set[Ref]) -> list[Any]:
    """For a second derivative: on gathered fields, with operators that can be differentiated."""
    sharded, inputs = context.sharded, context.inputs
    if context.versions != [getattr(each, "_version", 0) for each in inputs]:
        raise RuntimeError(
            "a second derivative needs a DTensor that has been modified by an inplace operation"
        )

    def gathered(value: Any) -> Any:
        return value.full_tensor() if _torch.is_dtensor(value) else value

    graph, full = sharded.graph, list(map(gathered, inputs))
    copies = [x.clone() if n in graph.written_inputs else x for n, x in enumerate(full)]
    ends = replay_tape(graph, torch.device(sharded.mesh.device_type))(*copies)
    ends += tuple(copies[n] for n in graph.written_inputs)
    pairs = [(end, gathered(x)) for end, x in zip(ends, tangents, strict=True) if x is not None]
    wanted = [n for n in range(len(inputs)) if Ref(n) in reached]
    found: list[Any] = [None] * len(inputs)
    results, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(results, [full[n] for n in wanted], seeds, create_graph=True)
    for n, gradient in zip(wanted, gradients, strict=True):
        if _torch.is_dtensor(inputs[n]):
            gradient = DTensor.from_local(gradient, sharded.mesh, [Replicate()] * sharded.mesh.ndim)
        found[n] = gradient
    return found
