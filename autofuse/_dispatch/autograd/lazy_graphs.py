"""Graphs that are derived from a trace's own, each built when it is first needed.

They are the forward and backward passes of a call with gradients, and a rank's local Graphs. The
code that calls them is generated, since a GPU often takes less time for a pass than the host does.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Runner
from autofuse._dispatch.graphs import signature
from autofuse._dispatch.graphs.compiler import GraphCompiler
from autofuse._dispatch.graphs.fallback_errors import raise_if_forbidden
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._dispatch.loops.chunks import ChunkRunner, estimated_seconds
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


class LazyGraphs:
    """Makes the LazyGraphs of one trace, and collects their races and reports."""

    def __init__(self, request: GraphRequest, graphs: GraphCompiler) -> None:
        self._graphs = graphs
        self.device = request.device
        self._request = GraphRequest(
            request.call, "", request.graph, (), self.device, request.budget / 2
        )
        shapes = tuple(each.shape for each in request.inputs if torch.is_tensor(each))
        self._siblings = graphs.backward_passes[shapes]
        #: The LazyGraphs that have been built so far, and their races.
        self.built: list[LazyGraph] = []
        self.races: list[Any] = []

    def new(self, role: str, part: Subgraph) -> LazyGraph:
        made = LazyGraph(self, role, part)
        if role == "backward":
            self._siblings.add(made)
        return made

    def compile(
        self, owner: LazyGraph, inputs: Sequence[Any], may_build: bool
    ) -> CompiledGraph | None:
        call = signature.describe_call(f"{self._graphs.name}.{owner.role}", inputs)
        request = self._request.for_graph(owner.graph, inputs, call=call, role=owner.role)
        start = time.perf_counter()
        try:
            with _torch.safe_after_fork(), _torch.without_transforms(), torch.no_grad():
                find: Any = self._graphs.compile if may_build else self._graphs.cached
                compiled = _torch.quietly(find, request)
        except Exception as error:
            compiled = CompiledGraph(None, fallback(self._graphs.explain(error), call), owner.graph)
        self._graphs.loop_building_seconds += (time.perf_counter() - start) * bool(owner.graph.loop)
        if compiled:
            raise_if_forbidden(compiled.report)
            self.built += [owner] * (owner not in self.built)
            self.races += [race for race in compiled.races if race not in self.races]
        return compiled

    def is_rare(self, owner: LazyGraph) -> bool:
        return owner.runs * _RARE <= max(each.runs for each in list(self._siblings))

    def reports(self) -> list[Report]:
        return [each.report() for each in self.built]


class LazyGraph:
    """One such Graph. Run it on detached tensors, with gradients and autocast off."""

    def __init__(self, passes: LazyGraphs, role: str, part: Subgraph) -> None:
        self._passes, self.role, self._part = passes, role, part
        self.graph = without_detach(part.graph)
        self._replay = replay_with_strides(self.graph, passes.device)
        self.compiled: CompiledGraph | None = None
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
                self._chunks = ChunkRunner(self.graph, self._runner, seconds, self._passes.device)

    def _before(self, calls: int, inputs: Sequence[Any]) -> None:
        """Build the Graph, or take up its race's new winner.

        That happens here, and not by a new specialization, so that what a call saves never changes.
        """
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
        """For a loop: the most iterations to run at once, given the inputs of the first."""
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
        """Its inputs, from among the values that it was cut out with."""
        return [offered[index] for index in self._part.takes]

    def replay(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Run its operators one by one, without building it."""
        return self._replay(*self.taken(offered))

    def emit(self, source: Source, offered: Sequence[str], replays: bool = False) -> list[str]:
        """Generate a call of it. Returns the variables of its outputs."""
        arguments = tuple_of(offered[index] for index in self._part.takes)
        function = source.name(self._replay) if replays else f"{source.name(self)}.run"
        outputs = [source.variable() for _ in self._part.graph.outputs]
        source.lines.append(f"{tuple_of(outputs)} = {function}{arguments}")
        return outputs


class BackwardPass:
    """One backward pass, in one or more stages.

    `run` and `replay` take the saved values, and then the tangents.
    """

    def __init__(
        self,
        part: Subgraph,
        new_pass: Callable[[Subgraph], LazyGraph],
        first_tangent: int,
        own: Collection[int],
        may_overwrite: bool,
    ) -> None:
        """The saved tensors at the positions `own` are this pass's alone, to overwrite."""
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
