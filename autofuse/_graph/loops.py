"""Runs a Graph that is a loop's body many times. This is what every faster way must match."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from autofuse._graph.graph import Graph, Loop, Node
from autofuse._graph.operators import evaluate

#: The most iterations of one run.
MAX_COUNT = 4096
#: For sliced inputs, by position, the value in each iteration. One that is missing never changes.
Sliced = Mapping[int, Sequence[Any]]


class Finished(NamedTuple):
    """What is left of a run. Of its last iteration, only what the Loop keeps is there."""

    done: int
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    #: For each stacked output, its value in each iteration.
    stacked: Mapping[int, Sequence[torch.Tensor]] = {}
    #: What the next iteration raised, without having changed anything.
    error: Exception | None = None


class Repeat(Protocol):
    def __call__(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> Finished:
        """Up to `count` iterations. Unless it `stops`, the loop's condition is not acted on."""


def repeater(graph: Graph, runner: Callable[..., Sequence[torch.Tensor]]) -> Repeat:
    """The runner's own way to loop, if it has one."""
    return getattr(runner, "repeat", None) or functools.partial(repeat_in_python, graph, runner)


def steps_a_pass(runner: Callable[..., Sequence[torch.Tensor]]) -> int:
    """Its loop is fastest for a multiple of this many iterations."""
    return getattr(runner, "steps_a_pass", 1)


def repeat_in_python(
    graph: Graph,
    runner: Callable[..., Sequence[torch.Tensor]],
    count: int,
    inputs: Sequence[Any],
    sliced: Sliced,
    stops: bool = True,
) -> Finished:
    loop = graph.loop
    assert loop is not None
    stacked: dict[int, list[torch.Tensor]] = {position: [] for position in loop.stacked}
    undone = graph.writes if loop.condition is not None else ()
    last, following = Finished(0), inputs
    for iteration in range(count):
        given = with_slices(following, sliced, iteration)
        try:
            before = [given[write.input][write.slices].clone() for write in undone]
            outputs = runner(*given)
        except Exception as error:
            return last._replace(error=error)
        if loop.condition is not None and not outputs[loop.condition] and stops:
            for write, values in zip(undone, before, strict=True):
                given[write.input][write.slices] = values
            break
        for position, rows in stacked.items():
            rows.append(outputs[position])
        last, following = (
            Finished(iteration + 1, given, outputs, stacked),
            carry(loop, given, outputs),
        )
    return last


def with_slices(inputs: Sequence[Any], sliced: Sliced, iteration: int) -> Sequence[Any]:
    if not sliced:
        return inputs
    return [sliced[n][iteration] if n in sliced else each for n, each in enumerate(inputs)]


def carry(loop: Loop, inputs: Sequence[Any], outputs: Any) -> list[Any]:
    """The inputs of the next iteration, but for the sliced ones."""
    following = list(inputs)
    for position, source, is_output, views in loop.carried:
        following[position] = viewed((outputs if is_output else inputs)[source], views)
    return following


def viewed(tensor: Any, views: Sequence[Node]) -> Any:
    for view in views if tensor is not None else ():
        tensor = evaluate(view, [tensor], tensor.device)
    return tensor


def inputs_of_each(
    graph: Graph, first: Sequence[Any], sliced: Sliced, finished: Finished
) -> Iterator[Sequence[Any]]:
    """Of every iteration of a run. One that came from an output which is not stacked is None."""
    assert graph.loop is not None
    for iteration in range(finished.done):
        yield (given := with_slices(first, sliced, iteration))
        rows = (finished.stacked.get(position) for position in range(len(graph.outputs)))
        first = carry(graph.loop, given, [row and row[iteration] for row in rows])


class Origin(NamedTuple):
    """An output or an input of some iteration, and the views that are taken of it."""

    position: int
    is_output: bool
    iteration: int
    views: Sequence[Node]


def origin(loop: Loop, position: int, iteration: int) -> Origin:
    """Where an input of that iteration came from: an earlier output, or an input of the run."""
    sources, views = {each.input: each for each in loop.carried}, list[Node]()
    ring, output = upstream(loop, position)
    if output is None and ring[-1] in sources and sources[ring[-1]].source == position:
        iteration %= len(ring)  # they only change places
    while iteration and (each := sources.get(position)):
        views, position, iteration = [*each.views, *views], each.source, iteration - 1
        if each.is_output:
            return Origin(position, True, iteration, views)
    return Origin(position, False, iteration, views)


def upstream(loop: Loop, position: int) -> tuple[list[int], int | None]:
    """The inputs through which values reach this one, itself first, and their output."""
    sources, found = {each.input: each for each in loop.carried}, [position]
    while (each := sources.get(found[-1])) and not each.is_output and each.source not in found:
        found.append(each.source)
    return found, each.source if each and each.is_output else None
