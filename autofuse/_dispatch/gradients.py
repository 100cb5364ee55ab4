"""Calls that need gradients: a forward and a backward Graph, each raced and cached as usual."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import graphlib
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job, Runner
from autofuse._capture import adjoint, history
from autofuse._capture.refusal import Refusal
from autofuse._capture.saving import values_to_save
from autofuse._dispatch import signature
from autofuse._dispatch.graphs import Graphs
from autofuse._dispatch.passes import Backward, Pass
from autofuse._dispatch.winners import Compiled, Request
from autofuse._graph import codec, effects
from autofuse._graph.cuts import Part, behind, part_of
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs
from autofuse._graph.operators import place
from autofuse._graph.replay import replay_tape
from autofuse._graph.rewrite import with_all_results, with_inputs
from autofuse._graph.source import Source, tuple_of
from autofuse._options import mode
from autofuse._report import Report, combined, fallback
from autofuse._tuning import probes
from autofuse._tuning.verify import Verifier, Wrong

#: What an `autograd.Function` written in Python adds to a forward and a backward pass.
FUNCTION_SECONDS = 40e-6


class Differentiable:
    """Makes a Runner whose outputs take part in autograd. It refuses where eager is better.

    A call's values are its inputs, its outputs, and then what else the forward pass saves.
    """

    def __init__(
        self,
        job: Job,
        differentiable: Sequence[int],
        compile: Callable[[str, Graph, Sequence[Any]], Compiled],
    ) -> None:
        graph = with_all_results(job.graph)
        if not set(differentiable).isdisjoint(graph.written_inputs):
            raise Refusal("it writes to an argument that needs gradients")
        self.graph, self.device = graph, job.device
        self.differentiable, self._compile = differentiable, compile
        #: The Graph's name for each input and output.
        self.ends = [*map(Ref, range(len(graph.inputs))), *graph.outputs]
        with _torch.plain_operators():
            eager = adjoint.observe_eager(graph, job.inputs, differentiable, job.device)
        if eager.writes_history:
            raise Refusal("it writes a value that needs gradients to an argument")
        # Outputs that depend on different inputs must stay apart in autograd's graph: a backward
        # pass from one would otherwise free what the other's history has saved.
        reaches = eager.reaches
        predecessors = {
            own: [reaches[i - len(graph.inputs)] for i in own if i >= len(graph.inputs)]
            for own in reaches
        }
        self._groups = [
            _Group(self, job.inputs, [o for o, reach in enumerate(reaches) if reach == own], own)
            for own in graphlib.TopologicalSorter(predecessors).static_order()
            if own
        ]
        self._plan_saving(eager)
        self._race(job)

    def _plan_saving(self, eager: adjoint.EagerAutograd) -> None:
        """Eager lets the user change what it has not saved, so the forward pass copies that."""
        graph = self.graph
        needed = {ref for group in self._groups for ref in group.adjoint.reads()}
        saved = values_to_save(graph, needed, eager.saved_as_is)
        sizes = (spec.numel * _torch.itemsize(spec.dtype) for spec in map(graph.spec, saved))
        if sum(sizes) > eager.saved_bytes:
            raise Refusal("a fused backward pass would keep more memory than eager's")
        own = [ref for ref in saved if ref not in eager.saved_as_is]
        forward = _forward_part(graph, own)
        self._forward = self.new_pass("forward", forward)
        specs = [*graph.inputs, *map(forward.graph.spec, forward.graph.outputs)]
        places = {ref: self.ends.index(ref) for ref in saved if ref not in own}
        places |= {ref: position for position, ref in enumerate(own, len(self.ends))}
        for group in self._groups:
            group.plan(places, specs, may_overwrite=len(self._groups) == 1)

    def _race(self, job: Job) -> None:
        count, shares = len(self.graph.outputs), [(self._forward, 1.0)]
        with _torch.tuning_state():  # the race's reference is no longer eager's own operators
            Verifier(job, None).check(
                lambda *inputs: self._forward.replay(inputs)[:count],
                [probes.REAL, probes.PERTURBED],
            )
            with effects.generators_kept(self.graph, self.device):
                values = [*job.inputs, *self._forward.replay(copy_inputs(job.inputs))]
            for group in self._groups:
                group.check(values)
        with torch.no_grad(), _torch.without_autocast():
            values = [*job.inputs, *self._forward.call(copy_inputs(job.inputs))]
            for group in self._groups:
                shares += group.tune(values)
        self._shares = [(each.compiled, share) for each, share in shares]
        self.races = tuple(race for compiled, _ in self._shares for race in compiled.races)

    def report(self, call: str, is_current: bool) -> Report:
        """A fallback, unless the passes save time. They are judged as they serve, or as they stand.

        From the races' figures and not a new timing, so that every run decides alike.
        """
        fused, eager, reports = FUNCTION_SECONDS * len(self._groups), 0.0, []
        for compiled, share in self._shares:
            reports.append(report := compiled.current_report() if is_current else compiled.report)
            if report.source == "fallback":
                return fallback(report.reason or "", call)
            seconds = {trial.name: trial.seconds or 0.0 for trial in report.trials}
            fused += seconds[report.winner]
            eager += seconds["eager"] * share
        if fused < eager:
            return combined(reports, call)
        reason = "with gradients, eager is faster than the fused passes together"
        finished = all(report.finished for report in reports)
        return dataclasses.replace(fallback(reason, call), finished=finished)

    def new_pass(self, role: str, part: Part) -> Pass:
        return Pass(part, self.device, functools.partial(self._compile, role))

    def runner(self) -> Runner:
        source, inputs = Source(), [f"x{index}" for index in range(len(self.graph.inputs))]
        unversioned = effects.unversioned_inputs(self.graph)
        plain = [
            name if spec is None else f"{name}.data" if index in unversioned else f"{name}.detach()"
            for index, (name, spec) in enumerate(zip(inputs, self.graph.inputs, strict=True))
        ]
        values = [*inputs, *self._forward.emit(source, plain)]
        modes = f"{source.name(torch.no_grad)}(), {source.name(_torch.without_autocast)}()"
        source.indent_from(0, f"with {modes}:")
        for group in self._groups:
            group.emit_attaching(source, values)
        source.lines.append(f"return {tuple_of(values[len(inputs) : len(self.ends)])}")
        return source.function(", ".join(inputs))


def _forward_part(graph: Graph, saved: list[Ref]) -> Part:
    if not saved and not graph.writes:
        order = sorted(range(len(graph.inputs)), key=lambda index: graph.inputs[index] is None)
        return Part(with_inputs(graph, order), order)
    inputs = [Ref(index) for index in range(len(graph.inputs))]
    drawing = [ref for ref, node in graph.numbered_nodes() if effects.draws(node)]
    part = part_of(graph, inputs, [*graph.outputs, *saved], graph.writes, drawing)
    return Part(dataclasses.replace(part.graph, saved_outputs=len(saved)), part.takes)


class _Group:
    """Outputs whose gradients flow next to the same inputs and other outputs."""

    def __init__(
        self,
        owner: Differentiable,
        inputs: Sequence[Any],
        outputs: list[int],
        sources: tuple[int, ...],
    ) -> None:
        self._owner, self.outputs, self.sources = owner, outputs, sources
        graph = owner.graph
        self._specs = [graph.spec(graph.outputs[position]) for position in outputs]
        self._scalars = [index for index, spec in enumerate(graph.inputs) if spec is None]
        self.adjoint = self._traced(inputs, self._random_tangents())

    def plan(
        self, places: dict[Ref, int], specs: Sequence[TensorSpec | None], may_overwrite: bool
    ) -> None:
        """`places` says where each saved value is among the call's values, which have `specs`."""
        owner, graph = self._owner, self._owner.graph
        saved = [ref for ref in behind(graph, self.adjoint.reads(), places) if ref in places]
        self._places = [places[ref] for ref in saved]
        #: What a backward pass is given, before the tangents.
        self._given = {ref: specs[places[ref]] for ref in saved}
        self._given |= dict.fromkeys(map(Ref, self._scalars))
        self._whole = self._backward(self.adjoint, may_overwrite)
        self._partials: dict[tuple[bool, ...], Backward | None] = {}
        # An input that is saved as it is keeps its own history.
        derived = [ref for ref in saved if places[ref] >= len(graph.inputs)]
        upstream = set(behind(graph, derived, ()))
        self._linked = [
            index
            for index in self.sources
            if index >= len(graph.inputs) or (Ref(index) in upstream and index not in self._places)
        ]
        self._links = history.Links([graph.spec(owner.ends[i]) for i in self._linked], owner.device)

    def _backward(self, traced: adjoint.Adjoint, may_overwrite: bool) -> Backward:
        own = [i for i, place in enumerate(self._places) if place >= len(self._owner.ends)]
        new_pass = functools.partial(self._owner.new_pass, "backward")
        return Backward(
            traced.backward(self._given), new_pass, len(self._given), own, may_overwrite
        )

    def emit_attaching(self, source: Source, values: Sequence[str]) -> None:
        def some(places: Iterable[int]) -> str:
            return tuple_of(values[place] for place in places)

        count = len(self._owner.graph.inputs)
        outputs = range(count, len(self._owner.ends))
        kept = [values[place] + ".detach()" * (place in outputs) for place in self._places]
        if self._linked:
            kept.append(f"*{source.name(self._links.to)}{some(self._linked)}")
        results = some(count + position for position in self.outputs)
        arguments = f"({source.name(self)}, {tuple_of(kept)}, {some(self._scalars)}, {results})"
        attach = source.name(_torch.bare_apply(_Attach))
        source.lines.append(f"{results} = {attach}({arguments}, *{some(self.sources)})")

    def _random_tangents(self) -> list[torch.Tensor]:
        tangents = []
        for seed, spec in enumerate(self._specs):
            device = place(spec.device, self._owner.device)
            empty = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
            tangents.append(
                empty.uniform_(-1, 1, generator=torch.Generator(device).manual_seed(seed))
            )
        return tangents

    def _present(self, tangents: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        return {o: t for o, t in zip(self.outputs, tangents, strict=True) if t is not None}

    def _traced(
        self, inputs: Sequence[Any], tangents: Sequence[torch.Tensor | None]
    ) -> adjoint.Adjoint:
        owner, present = self._owner, self._present(tangents)
        return adjoint.trace_backward(
            owner.graph, inputs, present, owner.differentiable, self.sources, owner.device
        )

    def _offered(self, values: Sequence[Any]) -> list[Any]:
        return [*(values[i] for i in (*self._places, *self._scalars)), *self._random_tangents()]

    def check(self, values: Sequence[Any]) -> None:
        """Compare the backward Graph with autograd on eager's operators."""
        owner, offered, part = self._owner, self._offered(values), self._whole.part
        count, tangents = len(owner.graph.inputs), self._present(offered[len(self._given) :])
        with torch.enable_grad(), _torch.plain_operators(), _torch.backward_on_this_thread():
            inputs = adjoint.leaves(values[:count], owner.differentiable)
            with effects.generators_kept(owner.graph, owner.device):
                ends = [*inputs, *replay_tape(owner.graph, owner.device)(*inputs)]
            expected = adjoint.gradients(ends, count, tangents, self.sources)
        with _torch.tuning_state():
            actual = self._whole.replay(*offered)
            verifier = Verifier(
                Job(part.graph, [offered[i] for i in part.takes], owner.device), None
            )
            try:
                for position, pair in enumerate(zip(actual, expected, strict=True)):
                    verifier.compare(*pair, probes.REAL, position)
            except Wrong as error:
                raise Refusal(f"its traced gradient is not eager's: {error}") from None

    def tune(self, values: Sequence[Any]) -> list[tuple[Pass, float]]:
        """The passes, each with the share of its work that eager does too."""
        self._whole.run(*self._offered(values))
        share = self.adjoint.new_work(self._given)
        return [(each, share) for each in self._whole.passes]

    def backward(
        self,
        kept: Sequence[torch.Tensor],
        scalars: Sequence[float],
        tangents: Sequence[torch.Tensor | None],
        present: Sequence[torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        """An output without a tangent is left out. A tangent of zeros could turn inf into NaN."""
        if not present:
            return [None] * len(self.sources)
        given, is_whole = (*kept[: len(self._places)], *scalars), len(present) == len(tangents)
        is_ordinary = not (torch.is_grad_enabled() or _torch.active_transform())
        if is_ordinary and all(map(_is_plain, present)):
            if is_whole:
                return self._whole.run(*given, *present)
            # A pass from only some outputs is first met here, so no recording holds it.
            if mode() == "tune" and (partial := self._partial(given, tangents)):
                return partial.run(*given, *present)
        return self._by_autograd(given, kept[len(self._places) :], tangents)

    def _partial(
        self, given: Sequence[Any], tangents: Sequence[torch.Tensor | None]
    ) -> Backward | None:
        pattern, owner = tuple(tangent is None for tangent in tangents), self._owner
        if pattern in self._partials:
            return self._partials[pattern]
        self._partials[pattern] = None
        with contextlib.suppress(Refusal):
            known = dict(zip(self._given, given, strict=True))
            pairs = zip(pattern, self._random_tangents(), strict=True)
            traced = self._traced(
                history.completed(owner.graph, known, owner.device),
                [None if is_absent else tangent for is_absent, tangent in pairs],
            )
            self._partials[pattern] = self._backward(traced, may_overwrite=False)
        return self._partials[pattern]

    def _by_autograd(
        self,
        given: Sequence[Any],
        links: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor | None],
    ) -> list[torch.Tensor]:
        """Eager's own backward pass, which can be differentiated again."""
        owner, create_graph = self._owner, torch.is_grad_enabled()
        known = dict(zip(self._given, given, strict=True))
        with torch.enable_grad(), _torch.without_autocast():
            linked = dict(zip(self._linked, self._links.apart(links), strict=True))
            histories = {
                owner.ends[index]: linked.get(index, known.get(owner.ends[index]))
                if create_graph
                else None
                for index in self.sources
            }
            ends = history.replayed(owner.graph, known, histories, owner.device)
            count, present = len(owner.graph.inputs), self._present(tangents)
            return adjoint.gradients(ends, count, present, self.sources, create_graph)


class _Attach(torch.autograd.Function):
    """Gives results that are already computed their place in autograd's graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], *_: Any) -> tuple[torch.Tensor, ...]:
        context.group, kept, context.scalars, results = call
        context.left_over = None
        context.save_for_backward(*kept)
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        kept = context.left_over or context.saved_tensors
        present = [tangent for tangent in tangents if tangent is not None]
        # Eager may allow a later pass from the other outputs, after this one has freed its own.
        context.left_over = kept if len(present) < len(tangents) else None
        return (None, *context.group.backward(kept, context.scalars, tangents, present))


def compile_with_gradients(
    name: str, request: Request, differentiable: Sequence[int], graphs: Graphs
) -> Compiled:
    request.check()
    job = Job(request.graph(), request.inputs, request.device)
    compile = functools.partial(_compile_pass, name, request.budget / 2, job.device, graphs)
    try:
        with (
            torch.autograd.set_detect_anomaly(False),  # our tangents are made up
            effects.generators_kept(job.graph, job.device),
        ):
            passes = Differentiable(job, differentiable, compile)
    except Wrong as error:
        raise Refusal(f"its trace does not reproduce it: {error}") from None
    report = passes.report(request.call, is_current=False)
    return Compiled(
        None if report.source == "fallback" else passes.runner(),
        report,
        job.graph,
        manages_modes=True,
        races=passes.races,
        redescribe=functools.partial(passes.report, request.call, is_current=True),
    )


def _compile_pass(
    name: str,
    budget: float,
    device: torch.device,
    graphs: Graphs,
    role: str,
    graph: Graph,
    inputs: Sequence[Any],
) -> Compiled:
    call = signature.describe_call(f"{name}.{role}", inputs)
    digest = hashlib.sha256(json.dumps(codec.encode_graph(graph)).encode()).hexdigest()
    request = Request(call, digest, lambda: graph, inputs, device, budget, role)
    try:
        with _torch.safe_after_fork():
            return graphs.compile(request)
    except Refusal as refusal:
        return Compiled(None, fallback(str(refusal), call), graph)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and _torch.has_storage(tensor)
