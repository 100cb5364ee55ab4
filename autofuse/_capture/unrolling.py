"""Decide whether a loop is unrolled into one Graph. Any other is compiled, or stays in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autofuse._graph.graph import Node, Ref, TensorSpec
from autofuse._graph.operators import base_name

#: A loop of up to this many iterations is always unrolled, as for the stages of Runge-Kutta.
MAX_ALIKE = 16
#: Unrolling stops beyond this many operators, instructions or steps.
MAX_OPERATORS, _MAX_INSTRUCTIONS, _MAX_STEPS = 2048, 200_000, 8192
_TAKE_NUMBERS = ("add", "sub", "rsub", "mul", "div", "fill", "constant", "scalar_tensor")


class TraceSize(NamedTuple):
    """The size of a trace so far."""

    operators: int
    instruction_count: int
    steps: int
    inputs: int
    tape: int


@dataclass
class Unrolling:
    """Watches one loop while the tracer unrolls it."""

    start: TraceSize
    iterations: int = 0
    _latest: TraceSize | None = None
    _structure: Any = None

    def is_too_long(self, now: TraceSize, tape: Sequence[Node], remaining: int | None) -> bool:
        """Whether to stop unrolling. The tracer asks after each iteration."""
        before, self._latest = self._latest or self.start, now
        self.iterations += 1
        if (
            now.operators - self.start.operators > MAX_OPERATORS
            or now.instruction_count - self.start.instruction_count > _MAX_INSTRUCTIONS
            or now.steps - self.start.steps > _MAX_STEPS
        ):
            return True
        total, operators = self.iterations + (remaining or 0), now.operators - before.operators
        # An iteration that reads new tensors is more like a network's layer than a time step.
        structure = now.inputs == before.inputs and _structure(tape[before.tape :])
        is_alike, self._structure = structure == self._structure, structure
        if total <= MAX_ALIKE or not operators or self.iterations == 1:
            return False
        return operators * total > MAX_OPERATORS or bool(structure and is_alike)


def _reads_neighbours(node: Node) -> bool:
    name = base_name(node.op)
    is_shifted = name == "slice" and len(node.args) > 2 and node.args[2] not in (0, None)
    return is_shifted or name in ("roll", "convolution") or "fft" in name


def _structure(nodes: Sequence[Node]) -> list[Any]:
    """What to compare iterations by. It omits what a time loop changes: scalars and table rows.

    A solver that walks along the columns of a field also selects a new slice each time. Its slices
    are large and it reads no neighbours in them, so their positions are kept, and its iterations
    differ.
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
