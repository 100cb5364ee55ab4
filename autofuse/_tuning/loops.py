"""Runs a few iterations of a Graph that is a loop's body, to verify and time the loop.

A long run would prove nothing, because a chaotic system amplifies rounding differences.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from autofuse._backends.protocol import Runner
from autofuse._graph.analysis import checked_inputs, have_same_bits, is_inexact
from autofuse._graph.graph import Graph
from autofuse._graph.loops import Repeat, carry, repeat_in_python
from autofuse._graph.memory import copy_inputs, device_of
from autofuse._graph.operators import UNCHECKED_PUT
from autofuse._graph.replay import replay_tape
from autofuse._tuning.validity import are_surely_valid

#: If indices change from one iteration to the next, at most this many iterations are run.
_LOOK_AHEAD = 12


def safe_count(graph: Graph, inputs: Sequence[Any], wanted: int) -> int:
    """How many iterations, from 1 to `wanted`, can run before an index may go out of range."""
    loop = graph.loop
    assert loop is not None
    changing = {*graph.written_inputs, *(each.input for each in loop.carried)}
    if changing.isdisjoint(checked_inputs(graph)):
        return wanted
    given, tape = copy_inputs(inputs), replay_tape(graph, device_of(inputs))
    for count in range(1, min(wanted, _LOOK_AHEAD)):
        given = carry(loop, given, tape(*given))
        if not are_surely_valid(graph, given):
            return count
    return min(wanted, _LOOK_AHEAD)


def difference_when_repeated(graph: Graph, runner: Runner, inputs: Sequence[Any]) -> str | None:
    """How a runner's `repeat` differs from calling the runner once per iteration, if it does."""
    own: Any = runner
    if graph.loop is None or not hasattr(own, "repeat"):
        return None
    count = safe_count(graph, inputs, own.depth)
    one_by_one = functools.partial(repeat_in_python, graph, runner)
    # The two must agree bit for bit, except where a GPU's atomic additions change their order.
    is_atomic = graph.device == "cuda" and any(
        "_add." in n.op or n.op == UNCHECKED_PUT for n in graph.nodes
    )
    for stops in (False, True)[: 1 + (graph.loop.condition is not None)]:
        ours, theirs = (_results(graph, f, count, inputs, stops) for f in (own.repeat, one_by_one))
        if len(ours) != len(theirs):
            return "its loop stops at another iteration"
        for got, expected in zip(ours, theirs, strict=True):
            if have_same_bits(got, expected):
                continue
            limit = 0.0
            if is_atomic and is_inexact(expected.dtype):
                scale = expected.abs().nan_to_num(0, 0, 0).max().item()
                limit = torch.finfo(expected.dtype).eps ** 0.5 * scale
            if not torch.isclose(got, expected, rtol=0, atol=limit, equal_nan=True).all():
                return f"{count} iterations of its loop differ from {count} calls"
    return None


def _results(
    graph: Graph, repeat: Repeat, count: int, inputs: Sequence[Any], stops: bool
) -> list[torch.Tensor]:
    """Every tensor that the loop produces or changes, after a placeholder for each iteration."""
    loop, given, fixed = graph.loop, copy_inputs(inputs), checked_inputs(graph)
    assert loop is not None
    sliced = {
        n: [_varied(given[n], 0 if n in fixed else k / 16) for k in range(count)]
        for n in loop.sliced
    }
    finished = repeat(count, given, sliced, stops)
    if finished.error:
        raise finished.error
    found = [*given, *(each for values in sliced.values() for each in values)]
    if finished.done:
        found += [finished.inputs[n] for n in loop.kept_inputs]
        found += [finished.outputs[n] for n in loop.kept_outputs]
        found += [row for n in loop.stacked for row in finished.stacked[n]]
    return [torch.zeros(())] * finished.done + list(filter(torch.is_tensor, found))


def _varied(value: Any, share: float) -> Any:
    """A slightly scaled copy, so that a loop that reads the wrong iteration's slice is noticed."""
    if not torch.is_tensor(value):
        return value * (1 - share / 4)
    (copy,) = copy_inputs([value])
    if is_inexact(copy.dtype) and 0 not in copy.stride():
        copy.mul_(1 - share / 4)
    return copy
