"""Calls that need gradients: a forward and a backward Graph, each raced and cached as usual."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job, Runner
from autofuse._capture.advice import SMALLER
from autofuse._capture.refusal import Refusal
from autofuse._dispatch.autograd.lazy_graphs import BackwardPass, LazyGraph, LazyGraphs
from autofuse._dispatch.graphs.compiler import races_at_once
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._errors import UsersError, summarise
from autofuse._gradients import adjoint, history
from autofuse._gradients.saving import values_to_save
from autofuse._graph import effects
from autofuse._graph.cuts import Subgraph, ancestors, part_of
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, restrided
from autofuse._graph.replay import replay_tape
from autofuse._graph.rewrite import with_all_results, with_inputs
from autofuse._graph.source import Source, tuple_of
from autofuse._options import mode
from autofuse._report import GRADIENTS_DO_NOT_GAIN, Report, combined, fallback
from autofuse._tuning import probes
from autofuse._tuning.verify import Verifier, Wrong

#: What an `autograd.Function` written in Python adds to a forward and a backward pass.
FUNCTION_SECONDS = 40e-6


class DifferentiableCall:
    """Makes a Runner whose outputs take part in autograd. It raises Refusal where eager is better.

    A call's *values* are numbered: its inputs, its outputs, then whatever else is saved.
    """

    def __init__(self, job: Job, differentiable: Sequence[int], passes: LazyGraphs) -> None:
        graph, self._passes = job.graph, passes
        #: Writes that autograd has to see: from the output with the new value to the written input.
        self._written_back: dict[int, int] = {}
        if graph.writes and adjoint.writes_history(graph, job.inputs, differentiable, job.device):
            written = sorted(set(graph.written_inputs) - effects.unversioned_inputs(graph))
            self._written_back = dict(enumerate(written, len(graph.outputs)))
            with _torch.tuning_state():
                inputs = [x.clone() if n in written else x for n, x in enumerate(job.inputs)]
            graph = adjoint.with_writes_as_outputs(graph, written, inputs, job.device)
            job = Job(graph, inputs, job.device)
        graph = with_all_results(job.graph)
        self.graph, self.device = graph, job.device
        self.differentiable = differentiable
        #: The Graph's Ref for each input, and then for each output.
        self.ends = [*map(Ref, range(len(graph.inputs))), *graph.outputs]
        with _torch.plain_operators():
            eager = adjoint.observe_eager(graph, job.inputs, differentiable, job.device)
        # Outputs that depend on different inputs must stay apart in autograd's graph: a backward
        # pass from one would otherwise free what the other's history has saved.
        reaches = eager.reaches
        predecessors = {
            own: [reaches[i - len(graph.inputs)] for i in own if i >= len(graph.inputs)]
            for own in reaches
        }
        self._groups = [
            _OutputGroup(
                self, job.inputs, [o for o, reach in enumerate(reaches) if reach == own], own
            )
            for own in graphlib.TopologicalSorter(predecessors).static_order()
            if own
        ]
        self._plan_saving(eager)
        self._check_and_build(job)

    def _plan_saving(self, eager: adjoint.EagerAutograd) -> None:
        """Choose what the forward pass saves.

        The user may change any tensor that eager does not save, so such a one is saved as a copy.
        """
        graph = self.graph
        needed = {ref for group in self._groups for ref in group.adjoint.reads()}
        saved = values_to_save(graph, needed, eager.saved_as_is)
        sizes = (spec.numel * _torch.itemsize(spec.dtype) for spec in map(graph.spec, saved))
        if sum(sizes) > eager.saved_bytes:
            raise Refusal("a fused backward pass would keep more memory than eager's", SMALLER)
        own = [ref for ref in saved if ref not in eager.saved_as_is]
        forward = _forward_part(graph, own)
        self._forward = self._passes.new("forward", forward)
        specs = [*graph.inputs, *map(forward.graph.spec, forward.graph.outputs)]
        places = {ref: self.ends.index(ref) for ref in saved if ref not in own}
        places |= {ref: position for position, ref in enumerate(own, len(self.ends))}
        for group in self._groups:
            group.plan(self._passes, places, specs, may_overwrite=len(self._groups) == 1)

    def _check_and_build(self, job: Job) -> None:
        count, shares = len(self.graph.outputs), [(self._forward, 1.0)]
        with (
            _torch.tuning_state()
        ):  # its kernels are checked against it, and so it must match eager
            Verifier(job, None).check(
                lambda *inputs: self._forward.replay(inputs)[:count],
                [probes.REAL, probes.PERTURBED],
            )
            with effects.generators_kept(self.graph, self.device):
                values = [*job.inputs, *self._forward.replay(copy_inputs(job.inputs))]
            for group in self._groups:
                group.check(values)
            self._forward.prepare(self._forward.taken(job.inputs))
            for group in self._groups:
                shares += group.tune(values)
        self._shares = shares

    def report(self, call: str) -> Report:
        """The passes' reports, or a fallback if together they save no time.

        That is judged from the races' figures, so that every run decides alike. A pass that is not
        built yet is assumed to gain as much for each operator as the forward pass.
        """
        fused, eager, forward = FUNCTION_SECONDS * len(self._groups), 0.0, self._forward
        for each, share in self._shares:
            timed = each if each.compiled else forward
            if (report := timed.report()).source == "fallback":
                return fallback(report.reason or "", call)
            seconds = {trial.name: trial.seconds or 0.0 for trial in report.trials}
            scale = len(each.graph.nodes) / max(len(timed.graph.nodes), 1)
            fused += seconds[report.winner] * scale
            eager += seconds["eager"] * scale * share
        reports = [each for each in self._passes.reports() if each.trials]
        if fused < eager:
            return combined(reports, call)
        finished = all(report.finished for report in reports)
        return dataclasses.replace(fallback(GRADIENTS_DO_NOT_GAIN, call), finished=finished)

    def runner(self) -> Runner:
        source, inputs = Source(), [f"x{index}" for index in range(len(self.graph.inputs))]
        # The old values, with their place in autograd's graph, outlive the write.
        olds = {n: source.assign(f"{inputs[n]}.clone()") for n in self._written_back.values()}
        given = [olds.get(index, name) for index, name in enumerate(inputs)]
        unversioned, start = effects.unversioned_inputs(self.graph), len(source.lines)
        plain = [
            name if spec is None else f"{name}.data" if index in unversioned else f"{name}.detach()"
            for index, (name, spec) in enumerate(zip(given, self.graph.inputs, strict=True))
        ]
        values = [*given, *self._forward.emit(source, plain)]
        modes = f"{source.name(torch.no_grad)}(), {source.name(_torch.without_autocast)}()"
        source.indent_from(start, f"with {modes}:")

        # As in eager, the gradients of later outputs flow through the tensor that was written.
        sources, waiting, start = list(values), dict(self._written_back), len(source.lines)
        for group in (*self._groups, None):
            if group:
                group.emit_attaching(source, values, sources)
            for output in [n for n in waiting if not group or n in group.outputs]:
                target = sources[len(inputs) + output] = inputs[waiting.pop(output)]
                source.lines.append(f"{target}.copy_({values[len(inputs) + output]})")
        source.lines.append(f"return {tuple_of(values[len(inputs) : len(self.ends) - len(olds)])}")
        source.indent_from(start, "try:")
        source.lines.append(
            f"except Exception as error: raise {source.name(UsersError)} from error"
        )
        return source.function(", ".join(inputs))


def _forward_part(graph: Graph, saved: list[Ref]) -> Subgraph:
    if not saved and not graph.writes:
        order = sorted(range(len(graph.inputs)), key=lambda index: graph.inputs[index] is None)
        return Subgraph(with_inputs(graph, order), order)
    inputs = [Ref(index) for index in range(len(graph.inputs))]
    drawing = [ref for ref, node in graph.numbered_nodes() if effects.draws(node)]
    part = part_of(graph, inputs, [*graph.outputs, *saved], graph.writes, drawing)
    return Subgraph(dataclasses.replace(part.graph, saved_outputs=len(saved)), part.takes)


class _OutputGroup:
    """Outputs that share one autograd node, since their gradients flow to the same `sources`.

    A source is an input of the call, or an output of an earlier group.
    """

    def __init__(
        self,
        owner: DifferentiableCall,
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
        self,
        passes: LazyGraphs,
        places: dict[Ref, int],
        specs: Sequence[TensorSpec | None],
        may_overwrite: bool,
    ) -> None:
        """`places` says where each saved value is among the call's values, which have `specs`."""
        owner, graph = self._owner, self._owner.graph
        saved = [ref for ref in ancestors(graph, self.adjoint.reads(), places) if ref in places]
        self._passes, self._places = passes, [places[ref] for ref in saved]
        #: What a backward pass is given, before the tangents.
        self._given = {ref: specs[places[ref]] for ref in saved}
        self._given |= dict.fromkeys(map(Ref, self._scalars))
        self._whole = self._backward(self.adjoint, may_overwrite)
        self._partials: dict[tuple[bool, ...], BackwardPass | None] = {}
        # An input that is saved as it is keeps its own history.
        derived = [ref for ref in saved if places[ref] >= len(graph.inputs)]
        upstream = set(ancestors(graph, derived, ()))
        self._linked = [
            index
            for index in self.sources
            if index >= len(graph.inputs) or (Ref(index) in upstream and index not in self._places)
        ]
        self._links = history.Links([graph.spec(owner.ends[i]) for i in self._linked], owner.device)

    def _backward(self, traced: adjoint.Adjoint, may_overwrite: bool) -> BackwardPass:
        own = [i for i, place in enumerate(self._places) if place >= len(self._owner.ends)]
        new_pass = functools.partial(self._passes.new, "backward")
        return BackwardPass(
            traced.backward(self._given), new_pass, len(self._given), own, may_overwrite
        )

    def emit_attaching(self, source: Source, values: Sequence[str], sources: Sequence[str]) -> None:
        """Generate code that gives the group's outputs their `grad_fn`.

        `values` are the variables of the call's values, and `sources` those that get the gradients.
        """

        def some(names: Sequence[str], places: Iterable[int]) -> str:
            return tuple_of(names[place] for place in places)

        count = len(self._owner.graph.inputs)
        outputs = range(count, len(self._owner.ends))
        kept = tuple_of(values[place] + ".detach()" * (place in outputs) for place in self._places)
        links = (
            f"{source.name(self._links.to)}{some(sources, self._linked)}" if self._linked else "()"
        )
        results = some(values, (count + position for position in self.outputs))
        arguments = (
            f"{source.name(self)}, {kept}, {links}, {some(values, self._scalars)}, {results}"
        )
        attach = source.name(_torch.bare_apply(_AttachCall))
        source.lines.append(f"{results} = {attach}(({arguments}), *{some(sources, self.sources)})")

    def laid_out(self, kept: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A hook may give a saved tensor back with other strides."""
        specs: Any = self._given.values()
        return [restrided(tensor, spec.stride) for tensor, spec in zip(kept, specs, strict=False)]

    def _random_tangents(self) -> list[torch.Tensor]:
        return adjoint.random_like(self._specs, self._owner.device)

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
            try:
                expected = adjoint.gradients(ends, count, tangents, self.sources)
            except RuntimeError as error:
                raise Refusal(f"eager's backward pass would raise {summarise(error)}") from None
            if any(each is None for each in expected):
                raise Refusal("autograd gives None for one of its gradients")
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

    def tune(self, values: Sequence[Any]) -> list[tuple[LazyGraph, float]]:
        """Prepare the backward passes. Returns each with the share of its work that eager does."""
        # Usually the first backward pass builds them, but a recording or a sweep may never run one.
        self._whole.prepare(self._offered(values), mode() == "record" or races_at_once.get())
        share = self.adjoint.new_work(self._given)
        return [(each, share) for each in self._whole.passes]

    def backward(
        self,
        given: Sequence[Any],
        links: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor | None],
        present: Sequence[torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        """An output without a tangent is left out. A tangent of zeros could turn inf into NaN."""
        if not present:
            return [None] * len(self.sources)
        is_whole = len(present) == len(tangents)
        is_ordinary = not (torch.is_grad_enabled() or _torch.active_transform())
        if is_ordinary and all(map(_torch.is_plain, present)):
            if is_whole:
                return self._whole.run(*given, *present)
            # A pass from only some outputs is first met here, so no recording holds it.
            if mode() == "tune" and (partial := self._partial(given, tangents)):
                return partial.run(*given, *present)
        return self._by_autograd(given, links, tangents)

    def _partial(
        self, given: Sequence[Any], tangents: Sequence[torch.Tensor | None]
    ) -> BackwardPass | None:
        """The pass for only those outputs that have a tangent."""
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


class _AttachCall(torch.autograd.Function):
    """Gives results that are already computed their place in autograd's graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, ...], *_: Any) -> tuple[torch.Tensor, ...]:
        context.group, kept, context.links, context.scalars, results = call
        context.left_over, context.has_hooks = None, _torch.saves_through_hooks()
        context.save_for_backward(*kept)
        context.set_materialize_grads(False)
        return results

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        kept = context.left_over or context.saved_tensors
        if context.has_hooks:
            kept = context.group.laid_out(kept)
        present = [tangent for tangent in tangents if tangent is not None]
        # Eager may allow a later pass from the other outputs, after this one has freed its own.
        context.left_over = kept if len(present) < len(tangents) else None
        return (
            None,
            *context.group.backward((*kept, *context.scalars), context.links, tangents, present),
        )


def compile_with_gradients(
    request: GraphRequest, differentiable: Sequence[int], passes: LazyGraphs
) -> CompiledGraph:
    request.check_trace()
    job = Job(request.graph(), request.inputs, request.device)
    try:
        with (
            torch.autograd.set_detect_anomaly(False),  # our tangents are made up
            effects.generators_kept(job.graph, job.device),
        ):
            call = DifferentiableCall(job, differentiable, passes)
    except Wrong as error:
        raise Refusal(f"its trace does not reproduce it: {error}") from None
    report = call.report(request.call)
    return CompiledGraph(
        None if report.source == "fallback" else call.runner(),
        report,
        job.graph,
        manages_modes=True,
        races=passes.races,
        redescribe=functools.partial(call.report, request.call),
        has_lazy_graphs=True,
    )
