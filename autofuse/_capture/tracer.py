"""Take a trace: repeat it until it ends where the call can pause, with the right constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any, NamedTuple

import torch

from autofuse._capture.attempt import Attempt
from autofuse._capture.iteration import IterationAttempt
from autofuse._capture.refusal import Refusal, Split
from autofuse._capture.state import Hints
from autofuse._capture.trace import Trace
from autofuse._graph.graph import Graph, Ref

#: A value that must be constant gets this many graphs. After that its instruction runs in Python.
MAX_PINNED_VALUES = 3


class Traced(NamedTuple):
    trace: Trace
    #: The value of each step in this call.
    values: list[Any]
    #: The tensors that the trace gave, each with its step, and then its inputs as it left them.
    results: list[tuple[torch.Tensor, Ref]]
    hints: Hints
    stop: Split | None


class _Lessons(NamedTuple):
    """What an attempt has shown of the numbers, by their labels."""

    advanced: Set[str] = frozenset()
    from_data: Set[tuple[str, str]] = frozenset()
    lifted: Set[str] = frozenset()
    counts: frozenset[str] = frozenset()
    is_near_loop: bool = False
    differentiable: Set[str] = frozenset()


def trace_with(
    roots: Sequence[Any], hints: Hints, stop: Split | None, perturbs: bool = False
) -> tuple[Traced, _Lessons]:
    while True:
        attempt = (IterationAttempt if hints.is_iteration else Attempt)(roots, hints, perturbs)
        try:
            trace = attempt.run(stop)
            inputs = [(each.stand_in.example, each.ref) for each in attempt.tensors.inputs.values()]
            results: Any = [*attempt.outputs.tensors, *inputs]
            return Traced(trace, attempt.program.values, results, hints, stop), _Lessons(
                attempt.advanced,
                attempt.from_data,
                attempt.tensors.lifted,
                attempt.counts,
                attempt.is_near_loop,
                attempt.differentiable,
            )
        except Split as split:
            if not split.at:  # there is no place to pause
                refused = attempt.refused(split.reason, split)
                return Traced(refused, attempt.program.values, [], hints, None), _Lessons()
            assert stop is None or split.at < (stop.at or 0), "the attempts must come to an end"
            stop = split.with_traceback(None)
        finally:
            attempt.close()


def trace(
    roots: Sequence[Any],
    stored: Sequence[Trace] = (),
    recent: Sequence[Trace] = (),
    varying: Collection[int] = (),
    is_iteration: bool = False,
) -> Traced:
    """A number is a constant until the call advances it, or an earlier trace had another value.

    `recent` are the earlier traces of this process, and `stored` those of others.
    """
    hints, stop, has_probed = Hints(varying=varying, is_iteration=is_iteration), None, False
    while True:
        traced, lessons = trace_with(roots, hints, stop)
        new, stop, advanced = traced.trace, traced.stop, lessons.advanced
        changing, values = set(advanced), dict[str, set[str]]()
        for old in filter(new.has_tensors_like, (*stored, *recent)):
            changing.update(old.changing)
            changing.update(k for k, v in old.constants.items() if new.constants.get(k, v) != v)
            for label, value in (old.constants | old.pinned).items() if old in recent else ():
                values.setdefault(label, set()).add(value)
        unpinnable = advanced | {
            label
            for label, value in new.pinned.items()
            if len(values.get(label, set()) | {value}) > MAX_PINNED_VALUES
        }
        wider = dataclasses.replace(
            hints,
            from_data=hints.from_data | lessons.from_data,
            differentiable=hints.differentiable | lessons.differentiable,
        )
        if lessons.is_near_loop and not has_probed:
            wider, has_probed = _for_any_count(roots, wider, stop), True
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


def _for_any_count(roots: Sequence[Any], hints: Hints, stop: Split | None) -> Hints:
    """Near a loop, the numbers that no operator needs are symbols, so any count fits the trace."""
    probe, lessons = trace_with(roots, dataclasses.replace(hints, all_change=True), stop)
    needed = {label.removesuffix(" % ...") for label in (*probe.trace.pinned, *lessons.lifted)}
    free = probe.trace.changing - needed | lessons.counts | lessons.advanced
    return dataclasses.replace(
        hints, changing=hints.changing | free, counts=hints.counts | lessons.counts
    )


def trace_graph(
    function: Callable[..., Any], *args: Any, runtime_floats: bool = False
) -> tuple[Graph, list[Any]]:
    """The Graph of one call and its inputs, for working on a backend without the decorator."""
    roots: Sequence[Any] = (function, args, {})
    traced, _ = trace_with(roots, Hints(takes_all_arguments=True), None)
    if runtime_floats:
        floats = (
            label
            for label, text in traced.trace.constants.items()
            if not text.lstrip("-").isdigit()
        )
        traced, _ = trace_with(roots, Hints(frozenset(floats), takes_all_arguments=True), None)
    new = traced.trace
    if new.refusal or new.pause or not new.graph_text:
        raise Refusal(new.refusal or (new.pause.reason if new.pause else "it computes nothing"))
    return new.graph, new.graph_inputs(traced.values)
