"""The tracer's entry points. They repeat a trace until its end and its constants are settled.

A trace restarts for two reasons. It may have run past the last point at which the call can be
split. Or it may have shown that a number which it took as a constant changes between calls.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any, NamedTuple

import torch

from autofuse._capture.call_tracer import CallTracer
from autofuse._capture.loop_tracer import LoopTracer
from autofuse._capture.refusal import Refusal, Split
from autofuse._capture.state import Hints
from autofuse._capture.trace import Trace
from autofuse._graph.graph import Graph, Ref

#: An operation that needs a constant gets a graph for each of this many values of it. Beyond that,
#: the operation runs in Python.
MAX_PINNED_VALUES = 3


class Traced(NamedTuple):
    """A new Trace, with what the caller needs to check it against eager."""

    trace: Trace
    #: The value of each step in this call.
    values: list[Any]
    #: The tensors that tracing computed, and then the inputs as it left them, each with its step.
    results: list[tuple[torch.Tensor, Ref]]
    hints: Hints
    stop: Split | None


class _Observations(NamedTuple):
    """What one run of the tracer has found out. The fields are those of CallTracer."""

    updated: Set[str] = frozenset()
    from_data: Set[tuple[str, str]] = frozenset()
    scalar_labels: Set[str] = frozenset()
    trip_counts: frozenset[str] = frozenset()
    is_near_loop: bool = False
    differentiable: Set[str] = frozenset()
    indexed_fields: Sequence[tuple[str, frozenset[str]]] = ()


def trace_with(
    roots: Sequence[Any], hints: Hints, stop: Split | None, perturbs: bool = False
) -> tuple[Traced, _Observations]:
    """Trace with fixed hints, restarting with an earlier `stop` until the trace can end there.

    With `perturbs`, the operators run on other values than the call's own.
    """
    while True:
        tracer = (LoopTracer if hints.is_iteration else CallTracer)(roots, hints, perturbs)
        try:
            trace = tracer.run(stop)
            inputs = [(each.proxy.example, each.ref) for each in tracer.tensors.inputs.values()]
            results: Any = [*tracer.outputs.tensors, *inputs]
            return Traced(trace, tracer.program.values, results, hints, stop), _Observations(
                tracer.updated,
                tracer.from_data,
                tracer.tensors.scalar_labels,
                tracer.trip_counts,
                tracer.is_near_loop,
                tracer.differentiable,
                tracer.tensors.indexed_fields(),
            )
        except Split as split:
            if not split.at:  # the call cannot be split anywhere
                refused = tracer.refused(split.reason, split)
                return Traced(refused, tracer.program.values, [], hints, None), _Observations()
            assert stop is None or split.at < (stop.at or 0), "each restart must stop earlier"
            stop = split.with_traceback(None)
        finally:
            tracer.close()


def trace(
    roots: Sequence[Any],
    stored: Sequence[Trace] = (),
    recent: Sequence[Trace] = (),
    varying: Collection[int] = (),
    is_iteration: bool = False,
) -> Traced:
    """Trace the call `roots = (function, args, kwargs)`, or `(None, frames, None)` to resume one.

    A number is a constant until the call updates it, or an earlier trace saw another value.
    `recent` are the earlier traces of this process, and `stored` are those in the cache.
    """
    hints, stop, has_probed = Hints(varying=varying, is_iteration=is_iteration), None, False
    while True:
        traced, observed = trace_with(roots, hints, stop)
        new, stop, updated = traced.trace, traced.stop, observed.updated
        changing, values = set(updated), dict[str, set[str]]()
        for old in filter(new.has_tensors_like, (*stored, *recent)):
            changing.update(old.changing)
            changing.update(k for k, v in old.constants.items() if new.constants.get(k, v) != v)
            for label, value in (old.constants | old.pinned).items() if old in recent else ():
                values.setdefault(label, set()).add(value)
        unpinnable = updated | {
            label
            for label, value in new.pinned.items()
            if len(values.get(label, set()) | {value}) > MAX_PINNED_VALUES
        }
        wider = dataclasses.replace(
            hints,
            from_data=hints.from_data | observed.from_data,
            differentiable=hints.differentiable | observed.differentiable,
        )
        if is_iteration and new.refusal:
            fields = (label for label, _ in observed.indexed_fields)
            wider = dataclasses.replace(wider, gathered=wider.gathered.union(fields))
        if observed.is_near_loop and not has_probed:
            wider, has_probed = _for_any_trip_count(roots, wider, stop), True
        if (
            wider == hints
            and changing.isdisjoint(new.constants)
            and unpinnable.isdisjoint(new.pinned)
        ):
            return traced
        wider = dataclasses.replace(
            wider, changing=wider.changing | changing, unpinnable=wider.unpinnable | unpinnable
        )
        if wider == hints:
            return traced
        hints = wider


def _for_any_trip_count(roots: Sequence[Any], hints: Hints, stop: Split | None) -> Hints:
    """Hints under which one trace serves every trip count of a nearby loop.

    A probe with every number as a symbol shows which numbers no operator needs. Those stay symbols.
    """
    probe, observed = trace_with(roots, dataclasses.replace(hints, all_change=True), stop)
    needed = {
        label.removesuffix(" % ...") for label in (*probe.trace.pinned, *observed.scalar_labels)
    }
    # At a constant position, a source or a probe needs no gather.
    needed.update(*(labels for _, labels in observed.indexed_fields))
    free = probe.trace.changing - needed | observed.trip_counts | observed.updated
    return dataclasses.replace(
        hints, changing=hints.changing | free, trip_counts=hints.trip_counts | observed.trip_counts
    )


def trace_graph(
    function: Callable[..., Any], *args: Any, runtime_floats: bool = False
) -> tuple[Graph, list[Any]]:
    """The Graph of one call and its inputs, for working on a backend without the decorator."""
    roots: Sequence[Any] = (function, args, {})
    traced, _ = trace_with(roots, Hints(is_one_graph=True), None)
    if runtime_floats:
        floats = (
            label
            for label, text in traced.trace.constants.items()
            if not text.lstrip("-").isdigit()
        )
        traced, _ = trace_with(roots, Hints(frozenset(floats), is_one_graph=True), None)
    new = traced.trace
    if new.refusal or new.split_point or not new.graph_text:
        raise Refusal(
            new.refusal or (new.split_point.reason if new.split_point else "it computes nothing")
        )
    return new.graph, new.graph_inputs(traced.values)
