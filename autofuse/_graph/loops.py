"""Run a loop's body many times. `repeat_in_python` is the reference for faster loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from autofuse._graph.graph import Graph, Loop, Node
from autofuse._graph.operators import evaluate

#: The most iterations in one call of a Repeat.
MAX_COUNT = 4096
#: The value of each sliced input in each iteration, by position. A missing input stays constant.
Sliced = Mapping[int, Sequence[Any]]


class LoopResult(NamedTuple):
    """The result of running a loop. It may lack the values that the Loop does not keep."""

    #: The number of iterations that ran, and the inputs and outputs of the last one.
    done: int
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    #: For each stacked output, its value in each iteration.
    stacked: Mapping[int, Sequence[torch.Tensor]] = {}
    #: The exception that the next iteration raised, if any. That iteration has changed nothing.
    error: Exception | None = None


class Repeat(Protocol):
    def __call__(
        self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool = True
    ) -> LoopResult:
        """Run up to `count` iterations. With `stops=False`, ignore the loop's condition."""


def repeater(graph: Graph, runner: Callable[..., Sequence[torch.Tensor]]) -> Repeat:
    """The runner's own `repeat` method, or else a loop in Python that calls the runner."""
    return getattr(runner, "repeat", None) or functools.partial(repeat_in_python, graph, runner)


def steps_a_pass(runner: Callable[..., Sequence[torch.Tensor]]) -> int:
    """The iterations that the runner fuses into one pass. Multiples of this count run fastest."""
    return getattr(runner, "steps_a_pass", 1)


def repeat_in_python(
    graph: Graph,
    runner: Callable[..., Sequence[torch.Tensor]],
    count: int,
    inputs: Sequence[Any],
    sliced: Sliced,
    stops: bool = True,
) -> LoopResult:
    loop = graph.loop
    assert loop is not None
    stacked: dict[int, list[torch.Tensor]] = {position: [] for position in loop.stacked}
    undone = graph.writes if loop.condition is not None else ()
    last, following = LoopResult(0), inputs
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
            LoopResult(iteration + 1, given, outputs, stacked),
            carry(loop, given, outputs),
        )
    return last


def with_slices(inputs: Sequence[Any], sliced: Sliced, iteration: int) -> Sequence[Any]:
    if not sliced:
        return inputs
    return [sliced[n][iteration] if n in sliced else each for n, each in enumerate(inputs)]


def carry(loop: Loop, inputs: Sequence[Any], outputs: Any) -> list[Any]:
    """The inputs of the next iteration, except that the sliced ones are not yet replaced."""
    following = list(inputs)
    for position, source, is_output, views in loop.carried:
        following[position] = viewed((outputs if is_output else inputs)[source], views)
    return following


def viewed(tensor: Any, views: Sequence[Node]) -> Any:
    for view in views if tensor is not None else ():
        tensor = evaluate(view, [tensor], tensor.device)
    return tensor


def inputs_of_each(
    graph: Graph, first: Sequence[Any], sliced: Sliced, finished: LoopResult
) -> Iterator[Sequence[Any]]:
    """The inputs of each iteration that ran. One that came from an unstacked output is None."""
    assert graph.loop is not None
    for iteration in range(finished.done):
        yield (given := with_slices(first, sliced, iteration))
        rows = (finished.stacked.get(position) for position in range(len(graph.outputs)))
        first = carry(graph.loop, given, [row and row[iteration] for row in rows])


class InputOrigin(NamedTuple):
    """An output or an input of some iteration, and the views to take of it."""

    position: int
    is_output: bool
    iteration: int
    views: Sequence[Node]


def origin(loop: Loop, position: int, iteration: int) -> InputOrigin:
    """Where an input of this iteration came from: an earlier output, or an input of the loop."""
    sources, views = {each.input: each for each in loop.carried}, list[Node]()
    ring, output = upstream(loop, position)
    if output is None and ring[-1] in sources and sources[ring[-1]].source == position:
        iteration %= len(ring)  # these inputs only rotate among themselves
    while iteration and (each := sources.get(position)):
        views, position, iteration = [*each.views, *views], each.source, iteration - 1
        if each.is_output:
            return InputOrigin(position, True, iteration, views)
    return InputOrigin(position, False, iteration, views)


def upstream(loop: Loop, position: int) -> tuple[list[int], int | None]:
    """Follow a carried input back through earlier iterations.

    Returns the inputs on the way, this one first, and the output at which the chain ends, if any.
    """
    sources, found = {each.input: each for each in loop.carried}, [position]
    while (each := sources.get(found[-1])) and not each.is_output and each.source not in found:
        found.append(each.source)
    return found, each.source if each and each.is_output else None
