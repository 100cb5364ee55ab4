"""Chooses how a trace's Graph is run: plainly, as a loop, with gradients, or on shards.

Each way ends in `GraphCompiler.compile`, for the Graph itself or for Graphs derived from it. The
modules for gradients and shards are imported only when a call needs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._backends.pure_function import PureFunction
from autofuse._capture.refusal import Refusal
from autofuse._capture.trace import Trace
from autofuse._dispatch.bound_trace import BoundTrace
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._graph.analysis import checks_values
from autofuse._graph.graph import Ref
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import base_name, is_mutating
from autofuse._graph.replay import replay, replay_tape
from autofuse._graph.slices import with_input_specs
from autofuse._report import TOO_SMALL, fallback

#: In a split call, a graph with fewer operators is not raced, unless its tensors are large.
FEWEST_OPERATORS = 4
LARGE_TENSOR = 1 << 16
#: More fills and copies than this gain from sharing one launch.
_MOST_NEW_FIELDS = 16


def compile_trace(
    bound: BoundTrace, request: GraphRequest, graphs: GraphCompiler, is_under_hooks: bool
) -> CompiledGraph:
    """It raises Refusal if the Graph cannot be run in place of the user's code."""
    trace, inputs = bound.trace, bound.inputs
    is_transformed = _torch.are_transforms_active()
    differentiable = [
        position
        for position, value in enumerate(inputs)
        if torch.is_grad_enabled() and torch.is_tensor(value) and _torch.needs_gradient(value)
    ]
    if any(map(_torch.is_dtensor, inputs)):
        from autofuse._dispatch.sharded import compile_sharded

        return compile_sharded(trace, inputs, request, differentiable, graphs)
    if trace.is_iteration and (differentiable or is_transformed):
        if trace.has_condition and is_under_hooks:
            raise Refusal(
                "it branches on data under checkpointing",
                "Take `checkpoint` away, since a compiled loop keeps checkpoints by itself",
            )
        return _compile_scan(bound, request, differentiable, graphs)
    try:
        if bound.is_part and _is_too_small(bound):
            raise Refusal(TOO_SMALL)
        if is_transformed:
            compiled = _compile_scan(bound, request, differentiable, graphs)
        elif differentiable:
            from autofuse._dispatch.autograd.calls import compile_with_gradients
            from autofuse._dispatch.autograd.lazy_graphs import LazyGraphs

            compiled = compile_with_gradients(request, differentiable, LazyGraphs(request, graphs))
        elif trace.is_iteration:
            compiled = _compile_loop(request, inputs, graphs)
        else:
            compiled = graphs.compile(request)
    except Refusal as refusal:
        compiled = CompiledGraph(None, fallback(str(refusal), request.call), trace.graph)
    if compiled.runner is None and bound.is_part and not is_transformed:
        request.check_trace()
        return _with_replay(compiled, request, bool(differentiable))
    return compiled


def _is_too_small(bound: BoundTrace) -> bool:
    trace = bound.trace
    largest = max((guard.spec.numel for guard in trace.tensors), default=0)
    fewest = 1 if trace.is_iteration else 2 if largest >= LARGE_TENSOR else FEWEST_OPERATORS
    return trace.operators < fewest or (not trace.is_iteration and _only_makes_fields(trace))


def _only_makes_fields(trace: Trace) -> bool:
    """As `u, previous = zeros_like(c), zeros_like(c)` does before a loop."""
    return (
        trace.operators <= _MOST_NEW_FIELDS
        and not trace.written
        and all(base_name(node.op) in ("full", "clone") for node in trace.graph.nodes)
    )


def _compile_scan(
    bound: BoundTrace, request: GraphRequest, differentiable: Sequence[int], graphs: GraphCompiler
) -> CompiledGraph:
    from autofuse._dispatch.autograd.lazy_graphs import LazyGraphs
    from autofuse._dispatch.autograd.loop_calls import compile_as_scan

    return compile_as_scan(*bound, request, differentiable, LazyGraphs(request, graphs))


def _compile_loop(
    request: GraphRequest, inputs: Sequence[Any], graphs: GraphCompiler
) -> CompiledGraph:
    from autofuse._dispatch.loops import packing

    graph = request.graph()
    if not (packed := packing.worth_packing(graph, inputs)):
        return graphs.compile(request)
    body = with_input_specs(graph, {n: contiguous(graph.spec(Ref(n))) for n in packed})
    with _torch.tuning_state():
        dense = [
            each.clone(memory_format=torch.contiguous_format) if n in packed else each
            for n, each in enumerate(request.inputs)
        ]
    compiled = graphs.compile(request.for_graph(body, dense))
    if compiled.runner is None:
        return compiled._replace(graph=graph)
    runner: Any = packing.PackedLoop(body, compiled.runner, packed)
    return compiled._replace(runner=runner, graph=graph, packed_inputs=packed)


def _with_replay(
    compiled: CompiledGraph, request: GraphRequest, is_differentiable: bool
) -> CompiledGraph:
    """A part of a call has no function for eager to call, so its operators are replayed."""
    graph, device = compiled.graph, request.device
    writes = [i for i, node in enumerate(graph.tape.nodes) if graph.writes and is_mutating(node.op)]
    # If an index is bad, Python runs this part again, so by then nothing may have been written.
    if writes and (graph.loop or any(map(checks_values, graph.tape.nodes[writes[0] :]))):
        pure = PureFunction(Job(graph, request.inputs, device))
        nodes = replay(pure.nodes, len(pure.parameters), pure.results, device)
        return compiled._replace(runner=None if is_differentiable else pure.runner(nodes, False))
    return compiled._replace(runner=replay_tape(graph, device), writes_early=bool(writes))
