"""The Graphs of a call with gradients, each raced when it is first needed.

The code around them is generated, since a GPU often takes less time for a pass than the host does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture import stages
from autofuse._dispatch.winners import Compiled
from autofuse._graph.cuts import Part
from autofuse._graph.graph import Graph
from autofuse._graph.memory import restrided
from autofuse._graph.replay import replay_with_strides
from autofuse._graph.rewrite import without_detach
from autofuse._graph.source import Source, tuple_of

Compile = Callable[[Graph, Sequence[Any]], Compiled]


class Pass:
    """It takes tensors that need no gradients, with gradients and autocast off."""

    def __init__(self, part: Part, device: torch.device, compile: Compile) -> None:
        self._part, self._compile = part, compile
        self._graph = without_detach(part.graph)
        self._replay = replay_with_strides(self._graph, device)
        #: The first call replaces it with the winner.
        self.run: Callable[..., Sequence[torch.Tensor]] = self._compile_and_run
        self.compiled: Compiled

    def _compile_and_run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        self.compiled = self._compile(self._graph, inputs)
        self.run = self.compiled.runner or self._replay
        return self.run(*inputs)

    def call(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self.run(*(offered[index] for index in self._part.takes))

    def replay(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Without a race."""
        return self._replay(*(offered[index] for index in self._part.takes))

    def emit(self, source: Source, offered: Sequence[str], replays: bool = False) -> list[str]:
        """The variables of its outputs."""
        arguments = tuple_of(offered[index] for index in self._part.takes)
        function = source.name(self._replay) if replays else f"{source.name(self)}.run"
        outputs = [source.variable() for _ in self._part.graph.outputs]
        source.lines.append(f"{tuple_of(outputs)} = {function}{arguments}")
        return outputs


class Backward:
    """One backward pass, in one or more stages.

    `run` and `replay` take what the part is offered: saved values, and then tangents.
    """

    def __init__(
        self,
        part: Part,
        new_pass: Callable[[Part], Pass],
        first_tangent: int,
        own: Collection[int],
        may_overwrite: bool,
    ) -> None:
        """The `own` tensors were made only to be saved."""
        self.part, self._first_tangent, self._own = part, first_tangent, own
        may_overwrite &= _torch.graph_is_kept is not None
        spent = [at for at, index in enumerate(part.takes) if may_overwrite and index in own]
        parts, self._results = stages.in_stages(part.graph, spent)
        self.passes = list(map(new_pass, parts))
        self._overwritten = {each.takes[i] for each in parts for i in each.graph.written_inputs}
        self.run, self.replay = self._generated(replays=False), self._generated(replays=True)

    def _generated(self, replays: bool) -> Callable[..., Sequence[torch.Tensor]]:
        source = Source()
        if self._overwritten:
            source.lines.append(
                f"is_last = {not replays} and not {source.name(_torch.graph_is_kept)}()"
            )
        values = [self._argument(source, position) for position in range(len(self.part.takes))]
        start = len(source.lines)
        for each in self.passes:
            values += each.emit(source, values, replays)
        source.indent_from(start, f"with {source.name(_torch.without_autocast)}():")
        source.lines.append(f"return {tuple_of(values[index] for index in self._results)}")
        return source.function("*offered")

    def _argument(self, source: Source, position: int) -> str:
        index, spec = self.part.takes[position], self.part.graph.inputs[position]
        value = f"offered[{index}]"
        if position in self._overwritten:
            return source.assign(f"{value}.detach() if is_last else {value}.clone()")
        if spec is None or index in self._own:
            return value
        if index >= self._first_tangent:
            value += ".resolve_conj()" * spec.dtype.is_complex
            value = f"{source.name(restrided)}({value}, {source.name(spec.stride)})"
        return source.assign(f"{value}.detach()")
