"""Turn a loop into a Scan: a body with no writes and no views, as in `lax.scan`.

    for n in range(count):                    def body(u, old, s):
        old[1:-1] = f(u, old) + source[n]  →      new = slice_scatter(old, f(u, old) + s)
        u, old = old, u                           return (new, u), new[5]
        traces.append(u[5].clone())

Here (u, old) is the *state*, `s` is a *sliced* input, and `new[5]` is a *row*. Such a body can be
differentiated step by step.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autofuse._gradients.adjoint import differentiably
from autofuse._graph.builder import Builder
from autofuse._graph.graph import Graph, Node, Ref
from autofuse._graph.loops import upstream, viewed
from autofuse._graph.memory import contiguous, dense_like
from autofuse._graph.rewrite import with_all_results
from autofuse._graph.slices import with_input_specs


class BodyValue(NamedTuple):
    """An output of a loop's body, or an input after the body's writes, or a view of either."""

    position: int
    is_output: bool
    views: tuple[Node, ...] = ()

    def among(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        return viewed((outputs if self.is_output else inputs)[self.position], self.views)


@dataclass(frozen=True, eq=False)
class Scan:
    """A Scan takes each sliced tensor as one block of rows, and each sliced number as a list."""

    #: Its outputs are the next state, the rows, the `lasts`, and the condition if there is one.
    body: Graph
    #: The positions of the inputs that the body's first outputs become in the next step.
    state: tuple[int, ...]
    sliced: tuple[int, ...]
    #: The positions of the outputs that are kept from every step, and from the last.
    rows: range
    lasts: range
    #: The rows whose gradients arrive for all steps at once. A run returns each as one tensor.
    blocks: frozenset[int]

    @property
    def condition(self) -> int | None:
        return self.lasts.stop if len(self.body.outputs) > self.lasts.stop else None

    @functools.cached_property
    def constants(self) -> list[int]:
        changing = {*self.state, *self.sliced}
        return [n for n in range(len(self.body.inputs)) if n not in changing]

    def step(self, inputs: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        """Run one step with ATen's operators, which autograd can record."""
        values = list(inputs)
        for node in self.body.nodes:
            values.append(differentiably(node, values, device))
        return [values[ref.index] for ref in self.body.outputs]

    def advanced(self, inputs: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        """The inputs with their state replaced."""
        new = dict(zip(self.state, state, strict=False))
        return [new.get(position, each) for position, each in enumerate(inputs)]

    def at_step(self, inputs: Sequence[Any], step: int) -> list[Any]:
        """The body's inputs in one step, from the inputs of a whole run."""
        return [each[step] if n in self.sliced else each for n, each in enumerate(inputs)]


def scan_of(
    graph: Graph, rows: Sequence[BodyValue], are_stacked: bool
) -> tuple[Scan, list[BodyValue]]:
    """The Scan of a loop's Graph, and the value of the loop that each of its outputs stands for.

    Its rows are the given ones, followed by the sliced inputs that the loop writes to.
    """
    loop, written = graph.loop, graph.written_inputs
    assert loop is not None
    state = {n: BodyValue(n, False) for n in written if n not in loop.sliced}
    state |= {each.input: BodyValue(*each[1:]) for each in loop.carried}
    state = dict(sorted(state.items()))
    first_block = len(state) + len(rows) * (not are_stacked)
    rows = [*rows, *(BodyValue(n, False) for n in written if n in loop.sliced)]
    changed = [n for n in state if not set(upstream(loop, n)[0]).isdisjoint(written)]
    kept = [BodyValue(n, False) for n in (*loop.kept_inputs, *changed)]
    kept += [BodyValue(n, True) for n in loop.kept_outputs]
    lasts = [each for each in dict.fromkeys(kept) if each not in (*state.values(), *rows)]
    values = [*state.values(), *rows, *lasts]
    values += [] if loop.condition is None else [BodyValue(loop.condition, True)]

    specs = {
        n: contiguous(spec) if n in loop.sliced else dense_like(spec)
        for n, spec in enumerate(graph.inputs)
        if spec
    }
    graph = with_input_specs(graph, specs)
    builder = Builder(graph.inputs, graph.nodes)
    inputs = [builder.after_writes(graph, n) for n in range(len(graph.inputs))]
    refs = [builder.viewed((graph.outputs if v[1] else inputs)[v[0]], v.views) for v in values]
    layouts = [specs[n] for n in state] + [dense_like(builder.spec(r)) for r in refs[len(state) :]]
    everything = [Ref(n) for n in range(len(graph.inputs))]
    body = builder.part(everything, list(map(builder.laid_out, refs, layouts)), everything).graph
    stops = len(state) + len(rows), len(state) + len(rows) + len(lasts)
    scan = Scan(
        with_all_results(body),
        tuple(state),
        tuple(sorted(loop.sliced)),
        range(len(state), stops[0]),
        range(*stops),
        frozenset(range(first_block, stops[0])),
    )
    return scan, values
