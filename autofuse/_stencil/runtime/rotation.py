"""Assigns a loop's values to buffers, iteration by iteration, until the assignment repeats.

For `u, old = step(u, old), u`, with the output in the buffers A, B and C:

    iteration    0        1        2    3    4    5
    u            input 0  A        B    C    A    B
    old          input 1  input 0  A    B    C    A
    output       A        B        C    A    B    C
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch

from autofuse._graph.graph import Carry, Graph, Ref
from autofuse._graph.loops import viewed


class ArgumentSource(NamedTuple):
    """Where a kernel argument comes from in one iteration.

    kind     key                   the argument is
    input    a position            the tensor or number that `repeat` was given
    buffer   a name and a number   memory that `repeat` allocates
    sliced   a position            that sliced input, from `age` iterations ago
    stacked  a position            that stacked output, from `age` iterations ago
    table    a name                a constant table
    flag     None                  the loop's condition, from `age` iterations ago
    number   "threads", 0 or 1     the number of threads, or that constant
    """

    kind: str
    key: Any
    age: int = 0
    #: In bytes, for a view.
    offset: int = 0


#: Keyed by the variables of the host plan.
ArgumentSources = dict[str, ArgumentSource]


def rotation(
    graph: Graph, plan: dict[str, Any], may_stop: bool
) -> tuple[list[ArgumentSources], int]:
    """Returns the sources of the first iterations, and the iteration from which they repeat.

    If the loop `may_stop` early, no iteration overwrites a result of the iteration before it.
    """
    loop, outputs = graph.loop, plan["outputs"]
    assert loop is not None
    names = [action[1] for action in plan["actions"] if action[0] == "allocate"]
    rows = {
        outputs[n]: ArgumentSource("stacked", n)
        for n in (*loop.stacked, loop.condition)
        if n is not None
    }
    moves = [
        (f"x{c.input}", outputs[c.source] if c.is_output else f"x{c.source}", _offset(graph, c))
        for c in loop.carried
    ]
    moves += [(f"x{position}", name, 0) for position, name in plan["replaced"].items()]
    kept = [*(outputs[n] for n in loop.kept_outputs), *(f"x{n}" for n in loop.kept_inputs)]

    kinds = ("sliced" if n in loop.sliced else "input" for n in range(len(graph.inputs)))
    places = {f"x{n}": ArgumentSource(kind, n) for n, kind in enumerate(kinds)}
    history: list[ArgumentSources] = []
    held: set[Any] = set()
    states: list[Any] = []
    while (state := (places, held, len(history) % 2)) not in states:  # block order has period 2
        states.append(state)
        taken = held | {place.key for place in places.values() if place.kind == "buffer"}
        now = places | rows
        for name in (name for name in names if name not in rows):
            keys = ((name, number) for number in itertools.count())
            now[name] = ArgumentSource("buffer", next(key for key in keys if key not in taken))
        history.append(now)
        held = {now[name].key for name in kept if may_stop and now[name].kind == "buffer"}
        places = places | {to: _moved(now[source], offset) for to, source, offset in moves}
    return history, states.index(state)


def _moved(place: ArgumentSource, offset: int) -> ArgumentSource:
    age = place.age + (place.kind in ("sliced", "stacked"))
    return place._replace(age=age, offset=place.offset + offset)


def _offset(graph: Graph, carry: Carry) -> int:
    if not carry.views:
        return 0
    spec = graph.spec(graph.outputs[carry.source] if carry.is_output else Ref(carry.source))
    shadow = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device="meta")
    view = viewed(shadow, carry.views)
    return view.storage_offset() * view.element_size()
