"""The loop that runs a Scan forwards, and the loop that runs its gradient backwards.

    forwards     state, slices, constants                      →  state, rows, history
    backwards    state's gradient, rows' gradients, history,   →  state's gradient,
                 slices, constants, constants' gradients          slices' and constants' gradients

The *history* holds the values that each step saves. Both loops are ordinary Graphs with a Loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autofuse._gradients import adjoint
from autofuse._gradients.dependence import Dependence, members
from autofuse._gradients.saving import values_to_save
from autofuse._gradients.scan import Scan
from autofuse._gradients.simplify import simplified
from autofuse._graph.builder import CLONE, Builder
from autofuse._graph.cuts import Subgraph, producer
from autofuse._graph.graph import Carry, Graph, Loop, Ref, TensorSpec
from autofuse._graph.loops import upstream
from autofuse._graph.memory import contiguous
from autofuse._graph.replay import replay_tape


class Saved(NamedTuple):
    """Where the history holds a value: in this output, `len(firsts)` steps earlier."""

    output: int
    #: The inputs that hold the value in the first steps, before any output does.
    firsts: Sequence[int]
    spec: TensorSpec


class ForwardLoop:
    """It takes the body's inputs. Saved state is computed straight into the history, without a
    copy.
    """

    def __init__(self, scan: Scan, to_save: Sequence[Ref] = ()) -> None:
        body = scan.body
        passed_on = {n: source for n in range(len(scan.state)) if (source := _passed_on(scan, n))}
        outputs = [ref for n, ref in enumerate(body.outputs) if n not in passed_on]
        #: For each output of the body: whether an output or an input of the loop holds it, and
        #: which.
        self.places = [
            (False, passed_on[n].index) if n in passed_on else (True, outputs.index(ref))
            for n, ref in enumerate(body.outputs)
        ]
        carried = (Carry(n, *self.places[k][::-1]) for k, n in enumerate(scan.state))
        loop = Loop(
            tuple(carried),
            scan.sliced,
            stacked=tuple(self.places[n][1] for n in scan.rows),
            kept_outputs=tuple(sorted({n for is_output, n in self.places if is_output})),
            kept_inputs=tuple(sorted({ref.index for ref in passed_on.values()})),
            condition=None if scan.condition is None else self.places[scan.condition][1],
        )
        state = {outputs[c.source]: c.source for c in loop.carried if c.is_output}
        found: dict[Ref, tuple[int, Sequence[int]]] = {}
        for ref in to_save:
            firsts, output = upstream(loop, ref.index) if ref.index in scan.state else ((), None)
            if output is None and (output := state.get(ref)) is None:
                output, firsts = len(outputs), ()
                outputs.append(ref)
            found[ref] = output, firsts
        history = tuple(sorted({output for output, _ in found.values()}))
        blocks = (*history, *(self.places[n][1] for n in sorted(scan.blocks)))
        loop = dataclasses.replace(loop, stacked=(*loop.stacked, *history), history=blocks)
        inputs = [Ref(n) for n in range(len(body.inputs))]
        graph = Builder(body.inputs, body.nodes).part(inputs, outputs, inputs).graph
        self.graph = dataclasses.replace(graph, loop=loop)
        self.saved = {r: Saved(n, f, graph.spec(graph.outputs[n])) for r, (n, f) in found.items()}


def _passed_on(scan: Scan, output: int) -> Ref | None:
    """The input of the state that this output merely copies, as in `old = u`, or None."""
    node = producer(scan.body, scan.body.outputs[output])
    source = node.args[0] if node and node.op == CLONE else None
    is_state = source is not None and source.index in scan.state
    return source if source and node and is_state and scan.body.spec(source) == node.spec else None


def tangent_spec(scan: Scan, output: int) -> TensorSpec:
    spec = scan.body.spec(scan.body.outputs[output])
    return spec if output < len(scan.state) else contiguous(spec)


class StepGradient:
    """The backward Graph of one step, for the tangents of the outputs in the bit mask `outputs`."""

    def __init__(
        self,
        scan: Scan,
        dependence: Dependence,
        outputs: int,
        inputs: Sequence[Any],
        device: torch.device,
    ) -> None:
        self._scan, self.outputs = scan, members(outputs)
        #: The inputs that it gives gradients for.
        self.inputs = members(dependence.reached(outputs)[0])
        specs = [tangent_spec(scan, n) for n in self.outputs]
        self.tangents = dict(zip(self.outputs, adjoint.random_like(specs, device), strict=True))
        self._adjoint = adjoint.trace_backward(
            scan.body, inputs, self.tangents, members(dependence.inputs), self.inputs, device
        )

    def to_save(self) -> list[Ref]:
        """The values for the history. Functions of slices and constants are recomputed."""
        body = self._scan.body
        varying = set(map(Ref, self._scan.state))
        for ref, node in body.numbered_nodes():
            varying.update([] if varying.isdisjoint(node.refs()) else [ref])
        needed = [ref for ref in self._adjoint.reads() if ref in varying]
        return values_to_save(body, needed, set(map(Ref, self._scan.state)), varying)

    def part(self, saved: Mapping[Ref, Saved]) -> Subgraph:
        """The backward step. It is offered the body's inputs, other saved values, then the
        tangents.
        """
        given: dict[Ref, Any] = dict(enumerate_inputs(self._scan.body))
        given |= {ref: each.spec for ref, each in saved.items()}
        return self._adjoint.backward(given)

    def replay(self, inputs: Sequence[Any], device: torch.device) -> Sequence[torch.Tensor]:
        """The gradients for the random `tangents`, computed by ATen with nothing saved."""
        part, offered = self.part({}), [*inputs, *self.tangents.values()]
        return replay_tape(part.graph, device)(*(offered[index] for index in part.takes))


def enumerate_inputs(graph: Graph) -> list[tuple[Ref, TensorSpec | None]]:
    return [(Ref(position), spec) for position, spec in enumerate(graph.inputs)]


class BackwardLoop:
    """Runs the steps from last to first. It sums the gradients of the constants."""

    def __init__(self, scan: Scan, step: StepGradient, saved: Mapping[Ref, Saved]) -> None:
        part, body = step.part(saved), scan.body
        values = dict.fromkeys([*(ref for ref, _ in enumerate_inputs(body)), *saved])
        names: list[tuple[str, Any]] = [
            ("saved", ref) if ref in saved else ("input", ref.index) for ref in values
        ]
        names += [("tangent", output) for output in step.outputs]
        builder = Builder(part.graph.inputs, part.graph.nodes)
        offered = {names[index]: Ref(position) for position, index in enumerate(part.takes)}
        gradients = dict(zip(step.inputs, part.graph.outputs, strict=True))

        #: For each output, the body's input whose gradient it is.
        self.gives: list[int] = []
        outputs: list[Ref] = []
        carried: dict[tuple[str, Any], int] = {}
        for position, spec in enumerate(body.inputs):
            own = scan.state.index(position) if position in scan.state else None
            if spec is None or (position not in gradients and own not in step.outputs):
                continue
            value = gradients.get(position) or builder.zeros(spec)
            if own in step.outputs:
                carried["tangent", own] = len(outputs)
                offered.setdefault(("tangent", own), builder.placeholder(spec))
            elif position in scan.constants:
                carried["total", position] = len(outputs)
                total = offered["total", position] = builder.placeholder(spec)
                value = builder.add("aten.add.Tensor", (total, value), spec)
            outputs.append(builder.laid_out(value, spec))
            self.gives.append(position)

        whole = simplified(builder.part(list(offered.values()), outputs))
        #: For each input of the Graph: its kind, and the value or position that it is for. The
        #: kinds are "input", "saved", "tangent", and "total" for a constant's gradient so far.
        self.takes = [list(offered)[index] for index in whole.takes]
        stacked = tuple(n for n, position in enumerate(self.gives) if position in scan.sliced)
        loop = Loop(
            tuple(Carry(n, carried[x], True) for n, x in enumerate(self.takes) if x in carried),
            sliced=tuple(
                n
                for n, (kind, key) in enumerate(self.takes)
                if (kind, key) not in carried and (kind != "input" or key in scan.sliced)
            ),
            stacked=stacked,
            kept_outputs=tuple(range(len(outputs))),
            kept_inputs=(),
            condition=None,
            history=stacked,
        )
        self.graph = dataclasses.replace(whole.graph, loop=loop)
