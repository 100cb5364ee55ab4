"""Derive the backward Graph of a forward Graph, by recording the operators that autograd runs.

    y = exp(x) * w    →    a = exp(x); y = a * w; grad_w = tangent * a; grad_x = tangent * w * a

The result is one joint Graph. saving.py then chooses which forward values the backward pass is
given.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.recorder import Recorder
from autofuse._capture.refusal import Refusal
from autofuse._gradients.decompositions import DECOMPOSITIONS
from autofuse._gradients.simplify import simplified
from autofuse._graph.cuts import Subgraph, ancestors, part_of
from autofuse._graph.graph import CONSTANT, SCALAR, Graph, Node, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, storage_id
from autofuse._graph.operators import base_name, evaluate, is_view, place
from autofuse._graph.replay import last_uses, replay_tape


@dataclass(frozen=True)
class EagerAutograd:
    """What autograd records when eager runs a Graph's operators."""

    #: For each output, the values that its gradient flows to next. Inputs are numbered first, and
    #: then outputs.
    reaches: list[tuple[int, ...]]
    #: The inputs and outputs that autograd saves. Changing one before the backward pass is an
    #: error.
    saved_as_is: set[Ref]
    saved_bytes: int


@dataclass(frozen=True)
class Adjoint:
    """The joint Graph: a forward Graph's nodes, followed by those of one backward pass."""

    graph: Graph
    #: Maps the forward Graph's values, except views and constants, to those of the joint Graph.
    forward: dict[Ref, Ref]
    tangents: list[Ref]
    gradients: tuple[Ref, ...]

    def reads(self) -> list[Ref]:
        """The forward values that the backward pass reads."""
        read = set(ancestors(self.graph, self.gradients, set(self.forward.values())))
        return [ref for ref, here in self.forward.items() if here in read]

    def new_work(self, given: Collection[Ref]) -> float:
        """The share of the backward pass's nodes that do not recompute a forward value."""
        stops, repeatable = {self.forward[ref] for ref in given}, set(self.forward.values())
        run = set(ancestors(self.graph, self.gradients, stops)) - stops
        computed = [
            ref for ref, n in self.graph.numbered_nodes() if ref in run and not is_view(n.op)
        ]
        return sum(ref not in repeatable for ref in computed) / len(computed)

    def backward(self, given: Mapping[Ref, TensorSpec | None]) -> Subgraph:
        """The backward pass alone. It is offered the given forward values, then the tangents."""
        layouts = {self.forward[ref]: spec for ref, spec in given.items() if spec}
        offered = [*(self.forward[ref] for ref in given), *self.tangents]
        return simplified(part_of(self.graph, offered, self.gradients, layouts=layouts))


def leaves(inputs: Sequence[Any], differentiable: Collection[int]) -> list[Any]:
    """Copies of the inputs as autograd leaves. The `differentiable` ones need gradients."""
    with _torch.tuning_state():
        copies = copy_inputs([x.detach() if torch.is_tensor(x) else x for x in inputs])
    for index in differentiable:
        copies[index].requires_grad_()
    return copies


def random_like(specs: Sequence[TensorSpec], device: torch.device) -> list[torch.Tensor]:
    """Random tangents, which are the same in every run."""
    tangents = []
    for seed, spec in enumerate(specs):
        where = place(spec.device, device)
        empty = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where)
        tangents.append(empty.uniform_(-1, 1, generator=torch.Generator(where).manual_seed(seed)))
    return tangents


def differentiably(node: Node, values: Sequence[Any], device: torch.device) -> Any:
    """Like `evaluate`. It splits a complex `slice_scatter` in two real ones, for autograd."""
    is_write = base_name(node.op) in ("slice_scatter", "select_scatter", "diagonal_scatter")
    if not is_write or not values[node.args[0].index].is_complex():
        return evaluate(node, values, device)
    whole, piece = (values[ref.index] for ref in node.args[:2])
    on_parts = replace(node, args=(Ref(0), Ref(1), *node.args[2:]))
    parts = [whole.real, piece.real], [whole.imag, piece.imag]
    return torch.complex(*(evaluate(on_parts, part, device) for part in parts))


def writes_history(
    graph: Graph, inputs: Sequence[Any], differentiable: Collection[int], device: torch.device
) -> bool:
    """Whether an input that the Graph writes to needs a gradient, before the write or after it."""
    if not set(differentiable).isdisjoint(graph.written_inputs):
        return True
    with _torch.plain_operators():
        replay_tape(graph, device)(*(copies := leaves(inputs, differentiable)))
    return any(copies[index].requires_grad for index in graph.written_inputs)


def with_writes_as_outputs(
    graph: Graph, positions: Sequence[int], inputs: Sequence[Any], device: torch.device
) -> Graph:
    """A Graph that leaves these inputs unchanged, and returns their new values as extra outputs.

    u += d    →    return u + d
    """
    tape, values = replace(graph, nodes=graph.tape.nodes), leaves(inputs, ())
    recorder, scalar_tensors = recording_of(tape, values, (), device)
    recorder.keep_dependences()
    with _torch.tuning_state(), _torch.dispatch_mode(recorder.run):
        for position in positions:
            values[position] = values[position].clone()
        for ref, node in tape.numbered_nodes():
            values.append(
                scalar_tensors[ref] if ref in scalar_tensors else evaluate(node, values, device)
            )
    results = (values[index] for index in (*(ref.index for ref in graph.tape.outputs), *positions))
    return recorder.finish([recorder.view(each).buffer for each in results])


def observe_eager(
    graph: Graph, inputs: Sequence[Any], differentiable: Collection[int], device: torch.device
) -> EagerAutograd:
    """Run the tape under autograd, to see what it saves and how its nodes are connected."""
    copies = leaves(inputs, differentiable)
    saved: dict[int, torch.Tensor] = {}

    def note(tensor: torch.Tensor) -> None:
        saved[storage_id(tensor)] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):  # type: ignore[arg-type]
        outputs = replay_tape(graph, device)(*copies)
    values, refs = [*copies, *outputs], [*map(Ref, range(len(copies))), *graph.outputs]
    storages = [storage_id(v) if isinstance(v, torch.Tensor) else None for v in values]
    sources = {
        _torch.gradient_edge(value): index
        for index, value in enumerate(values)
        if isinstance(value, torch.Tensor) and value.requires_grad
    }
    return EagerAutograd(
        reaches=[nearest(output.grad_fn, sources) for output in outputs],
        saved_as_is={
            ref
            for ref, storage in zip(refs, storages, strict=True)
            if storage in saved and storages.count(storage) == 1
        }.difference(map(Ref, graph.written_inputs)),
        saved_bytes=sum(_torch.storage_of(tensor).nbytes() for tensor in saved.values()),
    )


def nearest(start: Any, sources: dict[tuple[Any, int], int]) -> tuple[int, ...]:
    """The sources that a gradient reaches from an autograd node without passing another source."""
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
) -> list[Any]:
    """The gradients of the `wanted` values for these outputs' tangents, or None where none flows.

    `values` are the inputs and then the outputs. A gradient stops at a wanted output, because the
    caller's autograd will carry it on from there.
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
    return list(found.values())


def _blocked(position: int, incoming: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*incoming[:position], None, *incoming[position + 1 :])


def recording_of(
    graph: Graph, inputs: Sequence[Any], others: Sequence[torch.Tensor], device: torch.device
) -> tuple[Recorder, dict[Ref, torch.Tensor]]:
    """A Recorder for running the Graph again, and the 0-d tensors of its run-time scalars."""
    recorder = Recorder([*filter(torch.is_tensor, inputs), *others])
    scalars = [index for index, spec in enumerate(graph.inputs) if spec is None]
    for position in range(len(scalars)):
        recorder.declare_scalar(position)
    scalar_tensors = {
        ref: recorder.scalar(scalars.index(i), inputs[i], graph.spec(ref).dtype, on)
        for ref, node in graph.numbered_nodes()
        if node.op == SCALAR
        for i, on in [(node.args[0].index, place(graph.spec(ref).device, device))]
    }
    return recorder, scalar_tensors


def trace_backward(
    graph: Graph,
    inputs: Sequence[Any],
    tangents: dict[int, torch.Tensor],
    differentiable: Collection[int],
    wanted: Sequence[int],
    device: torch.device,
) -> Adjoint:
    """The joint Graph, from some outputs' tangents to the gradients of the `wanted` values."""
    values = leaves([*inputs, *tangents.values()], differentiable)
    values, seeds = values[: len(inputs)], values[len(inputs) :]
    tensors = [index for index, spec in enumerate(graph.inputs) if spec]
    scalars = [index for index, spec in enumerate(graph.inputs) if spec is None]
    recorder, scalar_tensors = recording_of(graph, values, seeds, device)
    dying = last_uses(graph.nodes, len(inputs), graph.outputs)
    buffers = {}

    def decomposing(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = None if kwargs else DECOMPOSITIONS.get(base_name(str(operator)))
        with _torch.dispatch_mode(in_primitives) if rule else contextlib.nullcontext():
            result = rule and rule(*args)
        return recorder.run(operator, args, kwargs) if result is None else result

    def in_primitives(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Decompose `pad`, `reshape` and the like, which torch skips inside a mode's handler."""
        with _torch.dispatch_mode(in_primitives):
            result = operator.decompose(*args, **kwargs)
        return recorder.run(operator, args, kwargs) if result is NotImplemented else result

    with (
        _torch.plain_operators(),
        _torch.without_saved_tensor_hooks(),
        torch.enable_grad(),
        _torch.backward_on_this_thread(),
        _torch.dispatch_mode(decomposing),
    ):
        for (ref, node), dead in zip(graph.numbered_nodes(), dying, strict=True):
            values.append(
                scalar_tensors[ref]
                if ref in scalar_tensors
                else differentiably(node, values, device)
            )
            if (
                torch.is_tensor(values[-1])
                and node.op not in (CONSTANT, SCALAR)
                and not is_view(node.op)
            ):
                buffers[ref] = recorder.view(values[-1]).buffer
            for unneeded in dead:
                values[unneeded.index] = None
        ends = [*values[: len(inputs)], *(values[ref.index] for ref in graph.outputs)]
        found = gradients(ends, len(inputs), dict(zip(tangents, seeds, strict=True)), wanted)
        if any(gradient is None for gradient in found):
            cause = "autograd gives None for one of its gradients, as for `norm(p=0)`"
            raise Refusal(cause, "Call `.detach()` on the input of that operator")
        # Each gradient gets memory of its own, as the outputs of a Graph must.
        results = [gradient.detach().clone() for gradient in found]
    both = recorder.finish([*buffers.values(), *(recorder.view(each).buffer for each in results)])
    order = [*tensors, *[None] * len(seeds), *scalars]
    forward = {Ref(index): Ref(here) for here, index in enumerate(order) if index is not None}
    return Adjoint(
        both,
        forward | dict(zip(buffers, both.outputs, strict=False)),
        [Ref(here) for here, index in enumerate(order) if index is None],
        both.outputs[len(buffers) :],
    )
