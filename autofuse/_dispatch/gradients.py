"""Calls that need gradients: a forward and a backward Graph, each raced and cached as usual."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._capture import adjoint, history, stages
from autofuse._capture.ready import Ready
from autofuse._capture.refusal import Refusal
from autofuse._capture.saving import values_to_save
from autofuse._capture.survey import Survey
from autofuse._capture.tracer import trace
from autofuse._dispatch.hazards import Hazards
from autofuse._dispatch.limits import changing_numbers
from autofuse._dispatch.plan import Plan, Route
from autofuse._dispatch.rehearsal import Rehearsal
from autofuse._dispatch.winners import job_for
from autofuse._graph import effects
from autofuse._graph.cuts import Part, behind, part_of
from autofuse._graph.graph import Graph, Ref, TensorSpec
from autofuse._graph.memory import copy_inputs, device_of, restrided
from autofuse._graph.operators import place
from autofuse._graph.replay import replay_tape
from autofuse._graph.rewrite import with_all_results, with_inputs, without_detach
from autofuse._options import mode
from autofuse._report import Report, combined
from autofuse._tuning import probes
from autofuse._tuning.verify import Verifier, Wrong

#: What an `autograd.Function` written in Python adds to a forward and a backward pass.
FUNCTION_SECONDS = 40e-6


class GraphDispatcher(Protocol):
    latest: Report

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Pass:
    """A Graph behind a dispatcher of its own."""

    def __init__(self, owner: Differentiable, name: str, part: Part) -> None:
        count = len(part.takes) - part.graph.inputs.count(None)
        self._tensors, self._scalars = part.takes[:count], part.takes[count:]
        self._ready = Ready(f"{owner.name}.{name}", without_detach(part.graph), owner.device)
        self._dispatcher = owner.dispatcher_for(self._ready)

    def __call__(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        """With gradients off."""
        tensors = [offered[index] for index in self._tensors]
        # One tensor in two roles must still be two objects, as when it was traced.
        repeats = len(set(map(id, tensors))) < len(tensors)
        plain = [
            t.detach() if repeats or t.requires_grad or type(t) is not torch.Tensor else t
            for t in tensors
        ]
        with _torch.without_autocast():
            return self._dispatcher.call((*plain, *[offered[index] for index in self._scalars]), {})

    def replay(self, offered: Sequence[Any]) -> Sequence[torch.Tensor]:
        with _torch.tuning_state():
            return self._ready(*(offered[index] for index in (*self._tensors, *self._scalars)))

    @property
    def report(self) -> Report:
        return self._dispatcher.latest


class Differentiable:
    """A Runner whose outputs take part in autograd. It refuses where eager is better.

    A call's values are its inputs, its outputs, and then what else the forward pass saves.
    """

    def __init__(
        self,
        name: str,
        job: Job,
        differentiable: Sequence[int],
        dispatcher_for: Callable[[Ready], GraphDispatcher],
    ) -> None:
        graph = with_all_results(job.graph)
        if not set(differentiable).isdisjoint(graph.written_inputs):
            raise Refusal("it writes to an argument that needs gradients")
        self.name, self.graph, self.device = name, graph, job.device
        self.differentiable, self.dispatcher_for = differentiable, dispatcher_for
        #: The Graph's name for each input and output.
        self.ends = [*map(Ref, range(len(graph.inputs))), *graph.outputs]
        self._unversioned = effects.unversioned_inputs(graph)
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
        self._forward = _Pass(self, "forward", forward)
        specs = [*graph.inputs, *map(forward.graph.spec, forward.graph.outputs)]
        places = {ref: self.ends.index(ref) for ref in saved if ref not in own}
        places |= {ref: position for position, ref in enumerate(own, len(self.ends))}
        for group in self._groups:
            group.plan(places, specs, may_overwrite=len(self._groups) == 1)

    def _race(self, job: Job) -> None:
        count = len(self.graph.outputs)
        with _torch.tuning_state():  # the race's reference is no longer eager's own operators
            Verifier(job, None).check(
                lambda *inputs: self._forward.replay(inputs)[:count],
                [probes.REAL, probes.PERTURBED],
            )
        for group in self._groups:
            with effects.generators_kept(self.graph, self.device):
                values = [*job.inputs, *self._forward.replay(copy_inputs(job.inputs))]
            group.check(values)
        shares = [(self._forward, 1.0)]
        with torch.no_grad():
            values = [*job.inputs, *self._forward(copy_inputs(job.inputs))]
            for group in self._groups:
                shares += group.tune(values)
        self.reports = [each.report for each, _ in shares]
        fused = FUNCTION_SECONDS * len(self._groups)
        eager = 0.0
        for report, (_, share) in zip(self.reports, shares, strict=True):
            if report.source == "fallback":
                raise Refusal(report.reason or "")
            seconds = {trial.name: trial.seconds or 0.0 for trial in report.trials}
            fused += seconds[report.winner]
            eager += seconds["eager"] * share
        # From the races' figures and not a new timing, so that every run decides alike.
        if fused >= eager:
            raise Refusal("with gradients, eager is faster than the fused passes together")

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        values = list(inputs)
        for index in self._unversioned:
            values[index] = values[index].data
        with torch.no_grad():
            values += self._forward(values)
        for group in self._groups:
            places = [len(inputs) + position for position in group.outputs]
            results, sources = ([values[i] for i in part] for part in (places, group.sources))
            attached = _Attach.apply(group, *group.to_keep(values), results, *sources)
            for index, result in zip(places, attached, strict=True):
                values[index] = result
        return values[len(inputs) : len(self.ends)]


def _forward_part(graph: Graph, saved: list[Ref]) -> Part:
    if not saved and not graph.writes:
        order = sorted(range(len(graph.inputs)), key=lambda index: graph.inputs[index] is None)
        return Part(with_inputs(graph, order), order)
    inputs = [Ref(index) for index in range(len(graph.inputs))]
    drawing = [ref for ref, node in graph.numbered_nodes() if effects.draws(node)]
    part = part_of(graph, inputs, [*graph.outputs, *saved], graph.writes, drawing)
    return Part(dataclasses.replace(part.graph, saved_outputs=len(saved)), part.takes)


class _Backward:
    """One backward pass, in one or more stages."""

    def __init__(self, owner: Differentiable, part: Part, spent: Sequence[int]) -> None:
        self.part = part
        own = [position for position, index in enumerate(part.takes) if index in spent]
        parts, self._results = stages.in_stages(part.graph, own)
        self.passes = [_Pass(owner, "backward", each) for each in parts]
        self._overwritten = {each.takes[i] for each in parts for i in each.graph.written_inputs}

    def run(
        self, offered: Sequence[Any], is_last: bool, call: Callable[..., Any] = _Pass.__call__
    ) -> list[torch.Tensor]:
        values = [offered[index] for index in self.part.takes]
        for index in self._overwritten:
            values[index] = values[index].detach() if is_last else values[index].clone()
        for each in self.passes:
            values += call(each, values)
        return [values[index] for index in self._results]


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
        spent = [i for i, at in enumerate(self._places) if may_overwrite and at >= len(owner.ends)]
        self._whole = _Backward(owner, self.adjoint.backward(self._given), spent)
        self._passes = {(True,) * len(self.outputs): self._whole}
        # An input that is saved as it is keeps its own history.
        derived = [ref for ref in saved if places[ref] >= len(graph.inputs)]
        upstream = set(behind(graph, derived, ()))
        self._linked = [
            index
            for index in self.sources
            if index >= len(graph.inputs) or (Ref(index) in upstream and index not in self._places)
        ]
        self._links = history.Links([graph.spec(owner.ends[i]) for i in self._linked], owner.device)

    def to_keep(self, values: Sequence[Any]) -> tuple[list[torch.Tensor], list[float]]:
        """The tensors and the scalars that a backward pass needs."""
        outputs = range(len(self._owner.graph.inputs), len(self._owner.ends))
        tensors = [values[i].detach() if i in outputs else values[i] for i in self._places]
        tensors += self._links.to([values[index] for index in self._linked])
        return tensors, [values[index] for index in self._scalars]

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
            actual = self._whole.run(offered, is_last=False, call=_Pass.replay)
            verifier = Verifier(
                Job(part.graph, [offered[i] for i in part.takes], owner.device), None
            )
            try:
                for position, pair in enumerate(zip(actual, expected, strict=True)):
                    verifier.compare(*pair, probes.REAL, position)
            except Wrong as error:
                raise Refusal(f"its traced gradient is not eager's: {error}") from None

    def tune(self, values: Sequence[Any]) -> list[tuple[_Pass, float]]:
        """The passes, each with the share of its work that eager does too."""
        self._whole.run(self._offered(values), is_last=False)
        share = self.adjoint.new_work(self._given)
        return [(each, share) for each in self._whole.passes]

    def backward(
        self,
        kept: Sequence[torch.Tensor],
        scalars: Sequence[float],
        tangents: Sequence[torch.Tensor | None],
    ) -> Sequence[torch.Tensor | None]:
        """An output without a tangent is left out. A tangent of zeros could turn inf into NaN."""
        present = self._present(tangents).values()
        if not present:
            return [None] * len(self.sources)
        given, links = [*kept[: len(self._places)], *scalars], kept[len(self._places) :]
        # A pass from only some outputs is first met here, so no recording holds it.
        is_unrecorded = len(present) < len(tangents) and mode() != "tune"
        is_unusual = _torch.active_transform() or not all(map(_is_plain, present))
        if torch.is_grad_enabled() or is_unrecorded or is_unusual:
            return self._by_autograd(given, links, tangents)
        pairs = zip(tangents, self._specs, strict=True)
        tangents = [
            t if t is None else restrided(t.resolve_conj(), spec.stride) for t, spec in pairs
        ]
        pattern, owner = tuple(tangent is not None for tangent in tangents), self._owner
        if pattern not in self._passes:
            known = dict(zip(self._given, given, strict=True))
            traced = self._traced(history.completed(owner.graph, known, owner.device), tangents)
            self._passes[pattern] = _Backward(owner, traced.backward(self._given), ())
        offered = [*given, *self._present(tangents).values()]
        return self._passes[pattern].run(offered, is_last=not _torch.graph_is_kept())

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
    def forward(
        context: Any,
        group: _Group,
        kept: list[torch.Tensor],
        scalars: list[float],
        results: list[torch.Tensor],
        *_: Any,
    ) -> tuple[torch.Tensor, ...]:
        context.group, context.scalars, context.left_over = group, scalars, None
        context.save_for_backward(*kept)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        kept = context.left_over or context.saved_tensors
        # Eager may allow a later pass from the other outputs, after this one has freed its own.
        context.left_over = kept if any(tangent is None for tangent in tangents) else None
        return (None, None, None, None, *context.group.backward(kept, context.scalars, tangents))


def route_with_gradients(
    plan: Plan, survey: Survey, dispatcher_for: Callable[[Ready], GraphDispatcher]
) -> Route:
    tensors, numbers = survey.tensors.values, survey.numbers.values
    changing = changing_numbers(numbers, [route.scalars for route in plan.routes])
    graph, binding = trace(survey, changing, device_of(tensors))
    hazards = Hazards.of(graph, len(tensors))
    try:
        if hazards.occur_in(tensors):
            raise Refusal("an argument that it writes to overlaps another")
        with _torch.tuning_state():
            job = job_for(graph, binding, survey, lossy=False)
        with torch.no_grad():
            Rehearsal(survey, binding, job).check_trace()
        with (
            torch.autograd.set_detect_anomaly(False),  # our tangents are made up
            effects.generators_kept(graph, job.device),
        ):
            runner = Differentiable(
                plan.call.partition("(")[0], job, survey.differentiable, dispatcher_for
            )
    except Wrong as error:
        raise Refusal(f"its trace does not reproduce it: {error}") from None
    except Refusal as refusal:
        refusal.scalars = binding.scalars
        raise
    report, count = combined(runner.reports, plan.call), len(graph.outputs)
    return Route(binding.scalars, report, runner, binding, count, hazards, manages_modes=True)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and _torch.has_storage(tensor)
