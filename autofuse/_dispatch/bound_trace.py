"""A Trace, together with the values that it has read from one call."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._capture.constants import describe_constant
from autofuse._capture.trace import Trace
from autofuse._dispatch.graphs import signature
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._dispatch.overlap_check import OverlapCheck
from autofuse._report import fallback


class BoundTrace(NamedTuple):
    trace: Trace
    #: The result of each of the trace's steps. The first three are the roots.
    values: Sequence[Any]

    @property
    def is_resumed(self) -> bool:
        """Whether the trace begins after a split, and not at the start of the function."""
        return self.values[0] is None

    @property
    def is_part(self) -> bool:
        """Whether it covers only a part of the call."""
        return self.is_resumed or bool(self.trace.split_point)

    @property
    def inputs(self) -> list[Any]:
        """The user's own tensors and numbers that the Graph takes."""
        return [self.values[ref.index] for ref in self.trace.inputs]

    def has_forbidden_write(self) -> bool:
        """Whether it writes to a tensor that overlaps another, or that autograd protects."""
        tensors, written = list(filter(torch.is_tensor, self.inputs)), self.trace.written
        if torch.is_grad_enabled() and any(_torch.is_leaf_or_its_view(tensors[n]) for n in written):
            return True
        return OverlapCheck.of(tensors, frozenset(written)).finds_overlap(tensors)

    def describe(self, name: str) -> str:
        """Such as "step(float64[64, 64] on cpu)". A part of a call also gives its first line."""
        trace, values = self
        call = signature.describe_call(name, [values[guard.ref.index] for guard in trace.tensors])
        if self.is_part and trace.graph_text and (place := trace.location(values, 0)):
            call += f" in {place.function}, {os.path.basename(place.file)}:{place.line}"
        return call

    def request(self, name: str, budget: float) -> GraphRequest:
        """A request to compile its Graph. One part of a call gets at most half of the budget."""
        trace, values = self
        with _torch.tuning_state():
            inputs = trace.graph_inputs(values)
        labels = {guard.ref: guard.label for guard in trace.tensors}
        symbols = {label: describe_constant(values[ref.index]) for label, ref in trace.symbols}
        request = GraphRequest(
            self.describe(name),
            trace.graph_digest,
            lambda: trace.graph,
            inputs,
            trace.device(),
            budget / 2 if self.is_part else budget,
            labels=[labels[ref] for ref in trace.inputs if ref in labels],
            numbers=trace.constants | {k: v for k, v in symbols.items() if k in trace.pinned},
            symbols=symbols,
        )
        if not self.is_part:
            request.is_whole_call = True
            request.time_call = functools.partial(_time_call, self)
        return request


def _time_call(bound: BoundTrace, runner: Runner, rough: bool = False) -> Any:
    from autofuse._dispatch import call_timing

    compiled = CompiledGraph(runner, fallback("", ""), bound.trace.graph)
    return call_timing.time_against_eager(*bound, compiled, rough)
