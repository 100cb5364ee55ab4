"""The Graphs of a call with gradients, each built when it is first needed.

The code around them is generated, since a GPU often takes less time for a pass than the host does.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._dispatch import signature
from autofuse._dispatch.chunks import Chunks, estimated_seconds
from autofuse._dispatch.graphs import Graphs
from autofuse._dispatch.winners import Compiled, Request
from autofuse._gradients import stages
from autofuse._graph.cuts import Subgraph
from autofuse._graph.graph import TensorSpec
from autofuse._graph.loops import LoopResult, Sliced, with_slices
from autofuse._graph.memory import restrided
from autofuse._graph.operators import place
from autofuse._graph.replay import replay_with_strides
from autofuse._graph.rewrite import without_detach
from autofuse._graph.source import Source, tuple_of
from autofuse._report import Report, fallback

#: A backward pass is not built while one for the same shapes has run this many times as often.
#: The first steps of a simulation need fewer gradients than the rest, and so have their own.
_RARE = 8


class Passes:
    """Makes the passes of one trace, and keeps their races and reports."""

    def __init__(
        self, name: str, request: Request, graphs: Graphs, explain: Callable[[Exception], str]
    ) -> None:
        self._name, self._graphs, self._explain = name, graphs, explain
        self.device = request.device
        self._request = Request(
            request.call, "", request.graph, (), self.device, request.budget / 2
        )
        shapes = tuple(each.shape for each in request.inputs if torch.is_tensor(each))
        self._siblings = graphs.backward_passes[shapes]
        #: Those that have been built. Both lists grow.
        self.built: list[Pass] = []
        self.races: list[Any] = []

    def new(self, role: str, part: Subgraph) -> Pass:
        made = Pass(self, role, part)
        if role == "backward":
            self._siblings.add(made)
        return made

    def compile(self, owner: Pass, inputs: Sequence[Any], may_build: bool) -> Compiled | None:
        call = signature.describe_call(f"{self._name}.{owner.role}", inputs)
        request = self._request.for_graph(owner.graph, inputs, call=call, role=owner.role)
        start = time.perf_counter()
        try:
            with _torch.safe_after_fork(), _torch.without_transforms(), torch.no_grad():
                find: Any = self._graphs.compile if may_build else self._graphs.cached
                compiled = _torch.quietly(find, request)
        except Exception as error:
            compiled = Compiled(None, fallback(self._explain(error), call), owner.graph)
        self._graphs.loop_building_seconds += (time.perf_counter() - start) * bool(owner.graph.loop)
        if compiled:
            self.built += [owner] * (owner not in self.built)
            self.races += [race for race in compiled.races if race not in self.races]
        return compiled

    def is_rare(self, owner: Pass) -> bool:
        return owner.runs * _RARE <= max(each.runs for each in list(self._siblings))

    def reports(self) -> list[Report]:
        return [each.report() for each in self.built]


class Pass:
    """It takes tensors that need no gradients, with gradients and autocast off."""

    def __init__(self, passes: Passes, role: str, part: Subgraph) -> None:
        self._passes, self.role, self._part = passes, role, part
        self.graph = without_detach(part.graph)
        self._replay = replay_with_strides(self.graph, passes.device)
        self.compiled: Compiled | None = None
        self._runner: Runner = self._replay
        self.runs, self._race = 0, None

    def prepare(self, inputs: Sequence[Any], may_build: bool = True) -> None:
        if compiled := self._passes.compile(self, inputs, may_build):
            self.compiled, self._runner = compiled, compiled.runner or self._replay
            self._race = race = next(iter(compiled.races), None)
            self._served = race and race.served
            if self.graph.loop:
                largest = max(spec.numel for spec in self.graph.inputs if spec)
                seconds = compiled.report._seconds or estimated_seconds(
                    len(self.graph.nodes), largest
                )
                self._chunks = Chunks(self.graph, self._runner, seconds, self._passes.device)

    def _before(self, calls: int, inputs: Sequence[Any]) -> None:
        """A new winner takes over here, so that what the call saves never changes."""
        race: Any = self._race
        if self.compiled is None:
            if self.graph.loop or self.role != "backward" or not self._passes.is_rare(self):
                self.prepare(inputs)
        elif race:
            race.calls_left -= calls
            if race.calls_left <= 0:
                race.check_in()
            if (race.has_news or race.served is not self._served) and not _torch.is_capturing():
                self.prepare(inputs)

    def run(self, *inputs: Any) -> Sequence[torch.Tensor]:
        self.runs += 1
        if self._race or not self.compiled:
            self._before(1, inputs)
        return self._runner(*inputs)

    def longest_chunk(self, inputs: Sequence[Any]) -> int:
        """Of a loop. These inputs are those of an iteration."""
        self._before(0, inputs)
        return self._chunks.longest()

    def repeat(self, count: int, inputs: Sequence[Any], sliced: Sliced, stops: bool) -> LoopResult:
        if self._race or not self.compiled:
            self._before(count, with_slices(inputs, sliced, 0))
        return self._chunks.run(count, inputs, sliced, stops)

    def zeros(self, spec: TensorSpec) -> torch.Tensor:
        where = place(spec.device, self._passes.device)
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=where).zero_()

    def report(self) -> Report:
        assert self.compiled is not None
        race: Any = self._race
        return race.report() if race and race.was_asked else self.compiled.report

    def taken(self, offered: Sequence[Any]) -> list[Any]:
        return [offered[index] for index in self._part.takes]

    def replay(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Without a race."""
        return self._replay(*self.taken(offered))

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
        part: Subgraph,
        new_pass: Callable[[Subgraph], Pass],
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

    def prepare(self, offered: Sequence[Any], may_build: bool) -> None:
        """Takes its passes from the cache, or builds them now."""
        values = [offered[index] for index in self.part.takes]
        for each in self.passes:
            each.prepare(each.taken(values), may_build)
            if each is not self.passes[-1]:
                values += each.replay(
                    [x.clone() if n in self._overwritten else x for n, x in enumerate(values)]
                )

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
        if spec is None:
            return value
        if position in self._overwritten:
            return source.assign(f"{value}.detach() if is_last else {value}.clone()")
        if index in self._own:
            return value
        if index >= self._first_tangent:
            value += ".resolve_conj()" * spec.dtype.is_complex
            value = f"{source.name(restrided)}({value}, {source.name(spec.stride)})"
        return source.assign(f"{value}.detach()")
