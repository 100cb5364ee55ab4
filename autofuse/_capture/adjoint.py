"""The backward Graph of a forward one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.recorder import Recorder
from autofuse._graph.graph import SCALAR, Graph
from autofuse._graph.memory import copy_inputs, storage_id
from autofuse._graph.operators import evaluate, place
from autofuse._graph.replay import last_uses, replay_tape


@dataclass(frozen=True)
class EagerAutograd:
    """What autograd records when eager runs a Graph's operators."""

    #: For each output, where its gradient flows next: inputs, and outputs numbered after them.
    reaches: list[tuple[int, ...]]
    #: The inputs that it saves as they are. Changing one before the backward pass is an error.
    saved_inputs: set[int]
    saved_bytes: int


def leaves(inputs: Sequence[Any], differentiable: Collection[int]) -> list[Any]:
    with _torch.tuning_state():
        copies = copy_inputs(inputs)
    for index in differentiable:
        copies[index].requires_grad_()
    return copies


def observe_eager(
    graph: Graph, inputs: Sequence[Any], differentiable: Collection[int], device: torch.device
) -> EagerAutograd:
    copies = leaves(inputs, differentiable)
    saved: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        saved[storage_id(tensor)] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):  # type: ignore[arg-type]
        outputs = replay_tape(graph, device)(*copies)
    storages = [storage_id(c) if isinstance(c, torch.Tensor) else None for c in copies]
    values = [*copies, *outputs]
    sources = {
        _torch.gradient_edge(value): index
        for index, value in enumerate(values)
        if isinstance(value, torch.Tensor) and value.requires_grad
    }
    return EagerAutograd(
        reaches=[_nearest(output.grad_fn, sources) for output in outputs],
        saved_inputs={i for i, s in enumerate(storages) if s in saved and storages.count(s) == 1},
        saved_bytes=sum(_torch.storage_of(tensor).nbytes() for tensor in saved.values()),
    )


def _nearest(start: Any, sources: dict[tuple[Any, int], int]) -> tuple[int, ...]:
    """The sources that a gradient reaches from this node without passing another."""
    found, seen = set(), {None}
    pending = [start]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            for edge in node.next_functions:
                if edge in sources:
                    found.add(sources[edge])
                else:
                    pending.append(edge[0])
    return tuple(sorted(found))


def gradients(
    values: Sequence[Any],
    input_count: int,
    tangents: dict[int, torch.Tensor],
    wanted: Sequence[int],
    create_graph: bool = False,
) -> list[torch.Tensor]:
    """From some outputs to the `wanted` values, with zeros where nothing flows.

    `values` are the inputs and then the outputs. A gradient stops at a wanted output, because
    autograd will carry it on from there.
    """
    ends = {o: values[input_count + o] for o in tangents if values[input_count + o].requires_grad}
    starts = [index for index in wanted if values[index].requires_grad]
    found: dict[int, torch.Tensor | None] = dict.fromkeys(wanted)
    with contextlib.ExitStack() as hooks:
        for value in (values[index] for index in starts if index >= input_count):
            block = functools.partial(_blocked, value.output_nr)
            hooks.callback(value.grad_fn.register_prehook(block).remove)
        if ends and starts:
            results = torch.autograd.grad(
                list(ends.values()),
                [values[index] for index in starts],
                [tangents[position] for position in ends],
                create_graph=create_graph,
                allow_unused=True,
            )
            found.update(zip(starts, results, strict=True))
    return [torch.zeros_like(values[i]) if grad is None else grad for i, grad in found.items()]


def _blocked(position: int, incoming: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*incoming[:position], None, *incoming[position + 1 :])


def trace_backward(
    graph: Graph,
    inputs: Sequence[Any],
    tangents: dict[int, torch.Tensor],
    differentiable: Collection[int],
    wanted: Sequence[int],
    device: torch.device,
) -> Graph:
    """From the forward's tensors, the tangents of these outputs and then the forward's scalars,
    to the gradients of the `wanted` values. It computes again what it needs of the forward pass,
    which for a stencil is cheaper than storing it.
    """
    values = leaves([*inputs, *tangents.values()], differentiable)
    values, seeds = values[: len(inputs)], values[len(inputs) :]
    recorder = Recorder([*(v for v in values if isinstance(v, torch.Tensor)), *seeds])
    scalars = [index for index, spec in enumerate(graph.inputs) if spec is None]
    for position in range(len(scalars)):
        recorder.declare_scalar(position)
    lifted = {
        ref: recorder.scalar(scalars.index(i), values[i], graph.spec(ref).dtype, on)
        for ref, node in graph.numbered_nodes()
        if node.op == SCALAR
        for i, on in [(node.args[0].index, place(graph.spec(ref).device, device))]
    }
    dying = last_uses(graph.nodes, len(inputs), graph.outputs)
    with (
        _torch.plain_operators(),
        torch.enable_grad(),
        _torch.backward_on_this_thread(),
        _torch.dispatch_mode(recorder.run),
    ):
        for (ref, node), dead in zip(graph.numbered_nodes(), dying, strict=True):
            values.append(lifted[ref] if ref in lifted else evaluate(node, values, device))
            for unneeded in dead:
                values[unneeded.index] = None
        ends = [*values[: len(inputs)], *(values[ref.index] for ref in graph.outputs)]
        found = gradients(ends, len(inputs), dict(zip(tangents, seeds, strict=True)), wanted)
        # Each gradient gets memory of its own, as the outputs of a Graph must.
        results = [gradient.detach().clone() for gradient in found]
    return recorder.finish([recorder.view(result).buffer for result in results])
