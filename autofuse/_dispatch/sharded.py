"""A Graph on DTensors. Each rank builds, races and caches its own local Graphs by itself."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.advice import PASS_IN
from autofuse._capture.refusal import UNSETTLED, Refusal
from autofuse._capture.trace import Trace
from autofuse._dispatch.autograd.calls import compile_with_gradients
from autofuse._dispatch.autograd.lazy_graphs import LazyGraphs
from autofuse._dispatch.autograd.memory_budget import free_bytes
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._graph import effects
from autofuse._graph.cuts import Subgraph
from autofuse._graph.graph import Graph, TensorSpec
from autofuse._graph.memory import byte_span
from autofuse._graph.operators import base_name
from autofuse._graph.replay import replay_with_strides
from autofuse._options import mode
from autofuse._report import TOO_SMALL, Report, combined, fallback
from autofuse._sharding.exchange import can_connect
from autofuse._sharding.loops import PlacementsChange, ShardedLoop
from autofuse._sharding.runner import ShardedGraph, axes_of

#: A local Graph with fewer nodes is replayed, and not built.
_FEWEST_NODES = 3
#: Checking a kernel holds up to 25 copies of its fields, and timing a depth holds a few more.
_COPIES_FOR_A_RACE = 32
_STENCILS = ("roll", "slice_scatter", "select_scatter", "slice", "convolution", "index_put")


def compile_sharded(
    trace: Trace,
    given: Sequence[Any],
    request: GraphRequest,
    needing: Sequence[int],
    graphs: GraphCompiler,
) -> CompiledGraph:
    graph, dtensors = trace.graph, {n: x for n, x in enumerate(given) if _torch.is_dtensor(x)}
    mesh, *others = (each.device_mesh for each in dtensors.values())
    if any(each != mesh for each in others):
        raise Refusal("its DTensors are on different meshes", "Distribute all on one mesh")
    if not can_connect(mesh):
        raise Refusal(
            "its mesh has several dimensions, and only some of NCCL's ranks",
            "Use a mesh of one dimension, or one of all ranks",
        )
    if trace.draws or effects.has_draws(graph) or effects.unversioned_inputs(graph):
        raise Refusal("it draws random numbers or keeps running statistics, with DTensors", PASS_IN)
    if needing and _torch.saves_through_hooks():
        raise Refusal(
            "it has DTensors, under hooks on saved tensors", "Call it without `checkpoint`"
        )
    if any(
        p.is_partial() for n in graph.written_inputs if n in dtensors for p in given[n].placements
    ):
        raise Refusal("it writes to a DTensor of partial sums", "Call `redistribute` on it first")
    passes = LazyGraphs(request, graphs)
    inputs = {n: axes_of(each) for n, each in dtensors.items()}

    def compile_local(local: Graph, role: str, differentiable: Sequence[int]) -> Callable[..., Any]:
        if len(local.nodes) < _FEWEST_NODES:
            return replay_with_strides(local, request.device)
        if differentiable:
            return _WithGradients(local, differentiable, request, passes)
        return passes.new(role, Subgraph(local, list(range(len(local.inputs))))).run

    shards = [TensorSpec.of(_torch.memory_of(each)) for each in dtensors.values()]
    runner: Any
    if graph.loop is None:
        runner = ShardedGraph(graph, mesh, inputs, compile_local, differentiable=needing)
    elif needing or trace.has_condition:
        raise Refusal("it has DTensors, and needs gradients or branches on data")
    else:
        try:
            runner = ShardedLoop(graph, mesh, inputs, compile_local, lambda: _may_race(shards))
        except PlacementsChange:
            raise Refusal(UNSETTLED) from None
    if runner.stages.gathered and not any(base_name(n.op) in _STENCILS for n in graph.nodes):
        # As in a tensor-parallel network, for whose products DTensor has better rules.
        raise Refusal(f"it has no stencil, and `{runner.stages.gathered[0][0]}` has no local form")
    gathers = [
        f"`{op}` has no local form, and gathers a {list(shape)} on every rank"
        for op, shape in runner.stages.gathered
    ]

    def report() -> Report:
        raced = [each for each in passes.reports() if each.trials]
        unraced = next(iter(passes.reports()), fallback(TOO_SMALL, request.call))
        local = combined(raced, request.call) if raced else unraced
        steps = runner.depth if graph.loop else 1
        note = "each rank computes its own shard" + f", {steps} steps for each exchange" * (
            steps > 1
        )
        return dataclasses.replace(local, notes=(note, *gathers))

    # An error leaves the ranks at different places, from which eager could not go on.
    return CompiledGraph(
        runner,
        report(),
        graph,
        writes_early=True,
        races=passes.races,
        redescribe=report,
        has_lazy_graphs=True,
    )


def _may_race(shards: Sequence[TensorSpec]) -> bool:
    """Whether this rank may time a loop's halo depths, which builds and checks further kernels."""
    device = torch.device(shards[0].device)
    needed = _COPIES_FOR_A_RACE * sum(map(byte_span, shards))
    return mode() == "tune" and needed < free_bytes(device)


class _WithGradients:
    """A local Graph with gradients, which is built on the first inputs that it is given."""

    def __init__(
        self, graph: Graph, differentiable: Sequence[int], request: GraphRequest, passes: LazyGraphs
    ) -> None:
        self._graph, self._differentiable, self._passes = graph, differentiable, passes
        self._request = GraphRequest(
            request.call, "", request.graph, (), request.device, request.budget
        )
        self._runner: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._runner is None:
            self._runner = replay_with_strides(self._graph, self._request.device)
            plain = [each.detach() if torch.is_tensor(each) else each for each in inputs]
            request = self._request.for_graph(self._graph, plain)
            with contextlib.suppress(Refusal):
                compiled = compile_with_gradients(request, self._differentiable, self._passes)
                self._runner = compiled.runner or self._runner
        return self._runner(*inputs)
