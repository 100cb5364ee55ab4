"""Calls that need gradients: a forward and a backward Graph, each raced and cached as usual."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from autofuse import _torch
from autofuse._backends.protocol import Job
from autofuse._capture import adjoint
from autofuse._capture.ready import Ready
from autofuse._capture.refusal import Refusal
from autofuse._capture.survey import Survey
from autofuse._capture.tracer import trace
from autofuse._dispatch.limits import changing_numbers
from autofuse._dispatch.plan import Plan, Route
from autofuse._dispatch.rehearsal import Rehearsal
from autofuse._dispatch.winners import job_for
from autofuse._graph.graph import Graph, TensorSpec
from autofuse._graph.memory import device_of, restrided
from autofuse._graph.operators import is_view, place
from autofuse._graph.replay import replay_tape
from autofuse._graph.rewrite import used_inputs, with_inputs, without_detach
from autofuse._options import mode
from autofuse._report import Report, combined
from autofuse._tuning import probes
from autofuse._tuning.verify import Verifier, Wrong

#: What an `autograd.Function` written in Python adds to a forward and a backward pass.
FUNCTION_SECONDS = 40e-6


class Part(Protocol):
    """A dispatcher for one Graph."""

    latest: Report

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Pass:
    """A Graph behind a dispatcher of its own, which takes tensors before scalars."""

    def __init__(self, owner: Differentiable, name: str, graph: Graph, keep_tape: bool) -> None:
        needed = range(len(graph.inputs)) if keep_tape else used_inputs(graph)
        self.order = sorted(needed, key=lambda index: graph.inputs[index] is None)
        self.graph = without_detach(with_inputs(graph, self.order, keep_tape))
        self.part = owner.dispatcher_for(Ready(f"{owner.name}.{name}", self.graph, owner.device))

    def __call__(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        # Detached, so that one tensor in two roles is still two objects, as when it was traced.
        arguments = tuple(_detached(inputs[index]) for index in self.order)
        with torch.no_grad(), _torch.without_autocast():
            return self.part.call(arguments, {})


class Differentiable:
    """A Runner whose outputs take part in autograd. It refuses where eager is better."""

    def __init__(
        self,
        name: str,
        job: Job,
        differentiable: Sequence[int],
        dispatcher_for: Callable[[Ready], Part],
    ) -> None:
        graph = job.graph
        if graph.writes:
            raise Refusal("it needs gradients and writes to an argument")
        self.name, self.graph, self.device = name, graph, job.device
        self.differentiable, self.dispatcher_for = differentiable, dispatcher_for
        with _torch.plain_operators():
            self.eager = adjoint.observe_eager(graph, job.inputs, differentiable, job.device)
        self._forward = _Pass(self, "forward", graph, keep_tape=True)
        # Outputs that depend on different inputs must stay apart in autograd's graph: a backward
        # pass from one would otherwise free what the other's history has saved.
        reaches = self.eager.reaches
        predecessors = {
            own: [reaches[i - len(graph.inputs)] for i in own if i >= len(graph.inputs)]
            for own in reaches
        }
        self._groups = [
            _Group(self, job.inputs, [o for o, reach in enumerate(reaches) if reach == own], own)
            for own in graphlib.TopologicalSorter(predecessors).static_order()
            if own
        ]
        self._cloned = sorted({i for g in self._groups for i in g.saved} - self.eager.saved_inputs)
        saved = {i for group in self._groups for i in group.saved}
        if sum(_torch.nbytes(job.inputs[index]) for index in saved) > self.eager.saved_bytes:
            raise Refusal("a fused backward pass would keep more memory than eager's")
        self._race(job.inputs)

    def _race(self, inputs: Sequence[Any]) -> None:
        self._forward(inputs)
        passes = [self._forward, *(group.rehearse(inputs) for group in self._groups)]
        self.reports = [each.part.latest for each in passes]
        fused = FUNCTION_SECONDS * len(self._groups)
        eager = 0.0
        for each, report in zip(passes, self.reports, strict=True):
            if report.source == "fallback":
                raise Refusal(report.reason or "")
            seconds = {trial.name: trial.seconds or 0.0 for trial in report.trials}
            fused += seconds[report.winner]
            eager += seconds["eager"] * (
                1 if each is self._forward else _new_work(each, self.graph)
            )
        # From the races' figures and not a new timing, so that every run decides alike.
        if fused >= eager:
            raise Refusal("with gradients, eager is faster than the fused passes together")

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        values = [*inputs, *self._forward(inputs)]
        kept = list(inputs)
        for index in self._cloned:  # eager would let the user change these before the backward pass
            kept[index] = inputs[index].clone()
        for group in self._groups:
            places = [len(inputs) + position for position in group.outputs]
            results, sources = ([values[i] for i in part] for part in (places, group.sources))
            for index, result in zip(
                places, _Attach.apply(group, kept, results, *sources), strict=True
            ):
                values[index] = result
        return values[len(inputs) :]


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
        self._tensors = [index for index, spec in enumerate(graph.inputs) if spec]
        self.scalars = [index for index, spec in enumerate(graph.inputs) if spec is None]
        self._passes: dict[tuple[bool, ...], _Pass] = {}
        everything = self._pass_for(self._as_saved(inputs), self._random_tangents())
        #: The forward's tensors that the backward pass reads.
        self.saved = [self._tensors[i] for i in everything.order if i < len(self._tensors)]

    def _as_saved(self, inputs: Sequence[Any]) -> list[Any]:
        as_is = self._owner.eager.saved_inputs
        return [v if i in as_is or i in self.scalars else v.clone() for i, v in enumerate(inputs)]

    def _empty(self, spec: TensorSpec) -> torch.Tensor:
        device = place(spec.device, self._owner.device)
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)

    def _random_tangents(self) -> list[torch.Tensor]:
        tangents = [self._empty(spec) for spec in self._specs]
        for seed, tangent in enumerate(tangents):
            tangent.uniform_(-1, 1, generator=torch.Generator(tangent.device).manual_seed(seed))
        return tangents

    def _given(self, tangents: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        return {o: t for o, t in zip(self.outputs, tangents, strict=True) if t is not None}

    def _complete(self, inputs: Sequence[Any]) -> list[Any]:
        """With ones for the tensors that were not saved, since no gradient depends on them."""
        pairs = zip(inputs, self._owner.graph.inputs, strict=True)
        return [
            self._empty(spec).new_ones(spec.shape) if value is None and spec else value
            for value, spec in pairs
        ]

    def _pass_for(self, inputs: Sequence[Any], tangents: Sequence[torch.Tensor | None]) -> _Pass:
        """An output without a tangent is left out. A tangent of zeros could turn inf into NaN."""
        present = tuple(tangent is not None for tangent in tangents)
        if present not in self._passes:
            owner, given = self._owner, self._given(tangents)
            traced = adjoint.trace_backward(
                owner.graph,
                self._complete(inputs),
                given,
                owner.differentiable,
                self.sources,
                owner.device,
            )
            self._passes[present] = _Pass(owner, "backward", traced, keep_tape=False)
        return self._passes[present]

    def _arguments(self, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        tensors, scalars = ([inputs[i] for i in part] for part in (self._tensors, self.scalars))
        return [*tensors, *self._given(tangents).values(), *scalars]

    def rehearse(self, inputs: Sequence[Any]) -> _Pass:
        """Tune the backward pass, and check its Graph against autograd on eager's operators."""
        inputs, tangents = self._as_saved(inputs), self._random_tangents()
        backward = self._pass_for(inputs, tangents)
        arguments = self._arguments(inputs, tangents)
        expected = self._by_autograd(inputs, tangents, create_graph=False)
        with _torch.tuning_state():
            job = Job(backward.graph, [arguments[i] for i in backward.order], self._owner.device)
            actual, verifier = replay_tape(job.graph, job.device)(*job.inputs), Verifier(job, None)
            try:
                for position, pair in enumerate(zip(actual, expected, strict=True)):
                    verifier.compare(*pair, probes.REAL, position)
            except Wrong as error:
                raise Refusal(f"its traced gradient is not eager's: {error}") from None
        backward(arguments)
        return backward

    def backward(
        self, inputs: Sequence[Any], tangents: Sequence[torch.Tensor | None]
    ) -> Sequence[torch.Tensor | None]:
        given = self._given(tangents).values()
        if not given:
            return [None] * len(self.sources)
        # A pass from only some outputs is first met here, so no recording holds it.
        is_unrecorded = len(given) < len(tangents) and mode() != "tune"
        is_unusual = _torch.active_transform() or not all(map(_is_plain, given))
        if torch.is_grad_enabled() or is_unrecorded or is_unusual:
            return self._by_autograd(inputs, tangents, torch.is_grad_enabled())
        pairs = zip(tangents, self._specs, strict=True)
        tangents = [
            t if t is None else restrided(t.resolve_conj(), spec.stride) for t, spec in pairs
        ]
        return self._pass_for(inputs, tangents)(self._arguments(inputs, tangents))

    def _by_autograd(
        self, inputs: Sequence[Any], tangents: Sequence[torch.Tensor | None], create_graph: bool
    ) -> list[torch.Tensor]:
        """Eager's own backward pass, which can be differentiated again."""
        owner, given = self._owner, self._given(tangents)
        with torch.enable_grad(), _torch.without_autocast():
            values = self._complete(inputs)
            for index in owner.differentiable:
                # A view of its own, or the gradient would also follow one input's use of another.
                value = values[index]
                values[index] = value.view_as(value) if value.requires_grad else _leaf(value)
            outputs = replay_tape(owner.graph, owner.device)(*values)
            ends = [*values, *outputs]
            return adjoint.gradients(ends, len(values), given, self.sources, create_graph)


class _Attach(torch.autograd.Function):
    """Gives results that are already computed their place in autograd's graph."""

    @staticmethod
    def forward(
        context: Any, group: _Group, inputs: list[Any], results: list[torch.Tensor], *_: Any
    ) -> tuple[torch.Tensor, ...]:
        context.group, context.left_over = group, None
        context.scalars = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        context.save_for_backward(*(inputs[index] for index in group.saved))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_torch.hide_from_dynamo
    def backward(context: Any, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        saved = context.left_over or context.saved_tensors
        # Eager may allow a later pass from the other outputs, after this one has freed its own.
        context.left_over = saved if any(tangent is None for tangent in tangents) else None
        inputs = list(context.scalars)
        for index, tensor in zip(context.group.saved, saved, strict=True):
            inputs[index] = tensor
        return (None, None, None, *context.group.backward(inputs, tangents))


def route_with_gradients(
    plan: Plan, survey: Survey, dispatcher_for: Callable[[Ready], Part]
) -> Route:
    tensors, numbers = survey.tensors.values, survey.numbers.values
    changing = changing_numbers(numbers, [route.scalars for route in plan.routes])
    graph, binding = trace(survey, changing, device_of(tensors))
    try:
        with _torch.tuning_state():
            job = job_for(graph, binding, survey, lossy=False)
        with torch.no_grad():
            Rehearsal(survey, binding, job).check_trace()
        with torch.autograd.set_detect_anomaly(False):  # our tangents are made up
            runner = Differentiable(
                plan.call.partition("(")[0], job, survey.differentiable, dispatcher_for
            )
    except Wrong as error:
        raise Refusal(f"its trace does not reproduce it: {error}") from None
    except Refusal as refusal:
        refusal.scalars = binding.scalars
        raise
    report = combined(runner.reports, plan.call)
    return Route(binding.scalars, report, runner, binding, len(graph.outputs), manages_modes=True)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_()


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and _torch.has_storage(tensor)


def _new_work(backward: _Pass, forward: Graph) -> float:
    """The share of a backward pass that follows from the tangents. Eager has the rest stored."""
    graph, first_tangent = backward.graph, sum(spec is not None for spec in forward.inputs)
    new = {
        position
        for position, index in enumerate(backward.order)
        if index >= first_tangent and graph.inputs[position]
    }
    for ref, node in graph.numbered_nodes():
        if any(operand.index in new for operand in node.refs()):
            new.add(ref.index)
    computed = [ref.index for ref, node in graph.numbered_nodes() if not is_view(node.op)]
    return sum(index in new for index in computed) / len(computed)
