"""Which loops are unrolled into one Graph. The others are rolled, or else stay in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autofuse._graph.graph import Node, Ref, TensorSpec
from autofuse._graph.operators import base_name

#: Up to this many iterations are unrolled even if they are alike, as a few sweeps or stages are.
MAX_ALIKE = 16
#: Any loop is unrolled until it has come to this many operators, instructions or steps.
MAX_UNROLLED = (2048, 200_000, 8192)
_TAKE_NUMBERS = ("add", "sub", "rsub", "mul", "div", "fill", "constant", "scalar_tensor")


class Progress(NamedTuple):
    """How far a trace has come."""

    operators: int
    clock: int
    steps: int
    inputs: int
    tape: int


@dataclass
class Unrolling:
    """One run of a loop, as far as it has been traced."""

    start: Progress
    iterations: int = 0
    _latest: Progress | None = None
    _outline: Any = None

    def is_too_long(
        self, now: Progress, tape: Sequence[Node], remaining: int | None, may_roll: bool
    ) -> bool:
        """It is asked after each iteration."""
        before, self._latest = self._latest or self.start, now
        self.iterations += 1
        sizes = zip(now, self.start, MAX_UNROLLED, strict=False)
        if any(new - old > limit for new, old, limit in sizes):
            return True
        total, operators = self.iterations + (remaining or 0), now.operators - before.operators
        # An iteration that brings in tensors of its own is like a layer of a network.
        outline = now.inputs == before.inputs and _outline(tape[before.tape :])
        is_alike, self._outline = outline == self._outline, outline
        if total <= MAX_ALIKE or not operators or self.iterations == 1:
            return False
        return operators * total > MAX_UNROLLED[0] or bool(may_roll and outline and is_alike)


def _reads_neighbours(node: Node) -> bool:
    name = base_name(node.op)
    is_shifted = name == "slice" and len(node.args) > 2 and node.args[2] not in (0, None)
    return is_shifted or name in ("roll", "convolution") or "fft" in name


def _outline(nodes: Sequence[Node]) -> list[Any]:
    """Without what a time loop changes: numbers in arithmetic, and its place in a table.

    A solver that walks a column also takes a slice each time, but reads no neighbours in it.
    """
    sizes = [node.spec.numel if isinstance(node.spec, TensorSpec) else 0 for node in nodes]
    largest = max(sizes, default=0) if not any(map(_reads_neighbours, nodes)) else math.inf

    def is_free(node: Node, size: int) -> bool:
        name = base_name(node.op).rstrip("_")
        return name in _TAKE_NUMBERS or (name == "select" and 4 * size < largest)

    return [
        (node.op, node.spec, is_free(node, size) or _masked(node.args))
        for node, size in zip(nodes, sizes, strict=True)
    ]


def _masked(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_masked, argument))
    return None if isinstance(argument, (Ref, float, complex)) else argument
