"""What happens to a call that no segment serves: find or take its trace, and compile the graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._backends.outside import PureFunction
from autofuse._backends.protocol import Job, Runner
from autofuse._cache.keys import Key
from autofuse._capture.constants import describe_constant
from autofuse._capture.refusal import Refusal
from autofuse._capture.trace import Trace
from autofuse._dispatch import signature
from autofuse._dispatch.graphs import Graphs, Outdated
from autofuse._dispatch.hazards import Hazards
from autofuse._dispatch.segment import Segment
from autofuse._dispatch.site import ERRORS_BEFORE_A_SPLIT, MAX_GRAPHS_FOR_ONE_SIGNATURE, Site
from autofuse._dispatch.winners import Compiled, Request
from autofuse._errors import Fatal, WarnOnce, summarise
from autofuse._graph.analysis import checks_values
from autofuse._graph.graph import Ref, TensorSpec
from autofuse._graph.memory import contiguous
from autofuse._graph.operators import LIBRARY_FUNCTIONS, base_name, is_mutating
from autofuse._graph.replay import replay, replay_tape
from autofuse._graph.slices import with_input_specs
from autofuse._options import Options, strict
from autofuse._report import NOT_RUN, Report, fallback

#: In a split call, a smaller graph is replayed without a race, unless its tensors are large.
FEWEST_OPERATORS = 4
LARGE_TENSOR = 1 << 16
TOO_SMALL = "the graph is too small to gain from fusing"
IN_PYTHON = "iterations of the loop stay in Python, round the graphs of its body"


class Preparer:
    def __init__(
        self,
        function: Any,
        name: str,
        options: Options,
        warnings: WarnOnce,
        on_result: Callable[[Any], None],
        is_repeatable: bool,
    ) -> None:
        self._is_repeatable = is_repeatable
        self._name, self._options, self._warnings = name, options, warnings
        self._code = signature.code_digest(function)
        self.graphs = Graphs(
            self._code, signature.source_file(function), options, warnings, on_result
        )

    def segment(
        self, site: Site, roots: Sequence[Any], owner: Any, varying: Collection[int], may_race: bool
    ) -> Segment:
        """One that serves this call. It is added to the site, unless it suits this call alone."""
        key, is_resumed = signature.trace_key(self._code, roots, site.is_loop), roots[0] is None
        with _torch.safe_after_fork(), _torch.without_saved_tensor_hooks():
            while True:
                with contextlib.suppress(Outdated):
                    trace, values, compiled = self._trace_and_compile(
                        site, key, roots, varying, may_race
                    )
                    break
        is_new = trace not in site.recent(key)
        segment = _assemble(
            trace, values, compiled, self._call(trace, values, is_resumed), is_resumed
        )
        segment.generate(values, owner, pins_functions=not site.has_served(trace))
        if not trace.is_data_dependent_refusal and (
            not trace.is_error or site.errors >= ERRORS_BEFORE_A_SPLIT
        ):
            site.recent(key).extend([trace] * (is_new and not trace.is_error))
            site.add(segment, comes_last=self._is_repeatable)
        return segment

    def _trace_and_compile(
        self, site: Site, key: Key, roots: Sequence[Any], varying: Collection[int], may_race: bool
    ) -> tuple[Trace, Sequence[Any], Compiled | None]:
        recent, stored, is_resumed = site.recent(key), site.stored(key), roots[0] is None
        # A loop's trace that serves here already has just been seen to branch another way.
        untried = (t for t in (*recent, *stored) if not (t.has_condition and site.has_served(t)))
        if found := self._find(dict.fromkeys(untried), roots):
            (trace, values), traced = found, None
        else:
            from autofuse._capture import tracer
            from autofuse._dispatch import checking

            traced = tracer.trace(roots, stored, recent, varying, site.is_loop)
            trace, values = traced.trace, traced.values
        site.errors += trace.is_error
        if trace.split_point and trace.is_error and site.errors < ERRORS_BEFORE_A_SPLIT:
            return dataclasses.replace(trace, refusal=trace.split_point.reason), values, None
        if not trace.graph_text:
            site.publish(key, trace, self._name)
            return trace, values, None
        request = self._request(trace, values, is_resumed)
        request.budget *= may_race
        request.publish = functools.partial(site.publish, key, trace, self._name)
        try:
            if site.has_too_many_graphs(key, trace):
                raise Refusal(
                    f"its numbers have led to {MAX_GRAPHS_FOR_ONE_SIGNATURE} different graphs"
                )
            if self._options.tolerance == 0 and _calls_math_on_data(trace):
                raise Refusal("a kernel would not give the bits of Python's `math` functions")
            if traced and not trace.has_dtensors:  # those have no data to check with
                checking.check_tape(traced)
                traced.results.clear()
                request.check = functools.cache(lambda: checking.check_on_other_data(roots, traced))
                request.is_outdated = lambda: len(site.stored(key)) > len(stored)
            compiled = self._compile(trace, values, request, is_resumed)
        except Outdated:
            raise
        except Exception as error:
            return dataclasses.replace(trace, refusal=self.explain(error)), values, None
        request.publish()
        return trace, values, compiled

    def _find(
        self, traces: Iterable[Trace], roots: Sequence[Any]
    ) -> tuple[Trace, Sequence[Any]] | None:
        """Of those that hold for this call the most specific, unless only another has a winner."""
        ordered = sorted(traces, key=lambda trace: len(trace.symbols))
        linked = [(t, v) for t in ordered if (v := t.link(roots)) and not _has_bad_write(t, v)]
        is_resumed = roots[0] is None
        ready = (
            p
            for p in linked
            if len(linked) > 1
            and not p[0].has_dtensors
            and self.graphs.cached(self._request(*p, is_resumed))
        )
        return next(ready, linked[0] if linked else None)

    def _call(self, trace: Trace, values: Sequence[Any], is_resumed: bool) -> str:
        call = signature.describe_call(
            self._name, [values[guard.ref.index] for guard in trace.tensors]
        )
        if (
            (is_resumed or trace.split_point)
            and trace.graph_text
            and (place := trace.location(values, 0))
        ):
            call += f" in {place.function}, {os.path.basename(place.file)}:{place.line}"
        return call

    def _request(self, trace: Trace, values: Sequence[Any], is_resumed: bool) -> Request:
        call, is_whole = (
            self._call(trace, values, is_resumed),
            not is_resumed and not trace.split_point,
        )
        with _torch.tuning_state():
            inputs = trace.graph_inputs(values)
        labels = {guard.ref: guard.label for guard in trace.tensors}
        request = Request(call, trace.graph_digest, lambda: trace.graph, inputs, trace.device())
        request.budget = self._options.budget / (1 if is_whole else 2)
        request.labels = [labels[ref] for ref in trace.inputs if ref in labels]
        symbols = {label: describe_constant(values[ref.index]) for label, ref in trace.symbols}
        request.numbers = trace.constants | {k: v for k, v in symbols.items() if k in trace.pinned}
        request.symbols = symbols
        if is_whole:
            request.is_whole_call = True
            request.duel = functools.partial(_duel, trace, values)
        return request

    def _compile(
        self, trace: Trace, values: Sequence[Any], request: Request, is_resumed: bool
    ) -> Compiled:
        given = [values[ref.index] for ref in trace.inputs]
        needs = [n for n, x in enumerate(given) if torch.is_tensor(x) and _torch.needs_gradient(x)]
        differentiable, is_transformed = (
            needs * torch.is_grad_enabled(),
            _torch.are_transforms_active(),
        )
        if any(map(_torch.is_dtensor, given)):
            from autofuse._dispatch.sharded import compile_sharded

            return compile_sharded(trace, given, request, differentiable, self._passes(request))
        is_part = is_resumed or bool(trace.split_point)
        largest = max((guard.spec.numel for guard in trace.tensors), default=0)
        if trace.is_iteration and (differentiable or is_transformed):
            if trace.has_condition and self._is_repeatable:
                raise Refusal("it branches on data under checkpointing")
            return self._compile_scan(trace, values, request, differentiable)
        try:
            fewest = 1 if trace.is_iteration else 2 if largest >= LARGE_TENSOR else FEWEST_OPERATORS
            if is_part and trace.operators < fewest:
                raise Refusal(TOO_SMALL)
            if is_transformed:
                compiled = self._compile_scan(trace, values, request, differentiable)
            elif differentiable:
                from autofuse._dispatch.gradients import compile_with_gradients

                compiled = compile_with_gradients(request, differentiable, self._passes(request))
            elif trace.is_iteration:
                compiled = self._compile_loop(request, given)
            else:
                compiled = self.graphs.compile(request)
        except Refusal as refusal:
            compiled = Compiled(None, fallback(str(refusal), request.call), trace.graph)
        if compiled.runner is None and is_part and not is_transformed:
            request.check()
            return _replaying(compiled, request, bool(differentiable))
        return compiled

    def _passes(self, request: Request) -> Any:
        from autofuse._dispatch.passes import Passes

        return Passes(self._name, request, self.graphs, self.explain)

    def _compile_scan(
        self, trace: Trace, values: Sequence[Any], request: Request, differentiable: Sequence[int]
    ) -> Compiled:
        from autofuse._dispatch.loop_gradients import compile_as_scan

        return compile_as_scan(trace, values, request, differentiable, self._passes(request))

    def _compile_loop(self, request: Request, given: Sequence[Any]) -> Compiled:
        from autofuse._dispatch import packing

        if not (positions := packing.worth_packing(graph := request.graph(), given)):
            return self.graphs.compile(request)
        body = with_input_specs(graph, {n: contiguous(graph.spec(Ref(n))) for n in positions})
        with _torch.tuning_state():
            inputs = [
                each.clone(memory_format=torch.contiguous_format) if n in positions else each
                for n, each in enumerate(request.inputs)
            ]
        compiled = self.graphs.compile(request.for_graph(body, inputs))
        runner: Any = compiled.runner and packing.PackedLoop(body, compiled.runner, positions)
        return compiled._replace(runner=runner, graph=graph)

    def explain(self, error: Exception, outcome: str = "runs eagerly") -> str:
        if isinstance(error, Refusal):
            return str(error)
        if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
            reason = "there was not enough memory to tune it"
        elif strict() or isinstance(error, (Fatal, Warning)):
            raise error
        else:
            reason = f"autofuse met an internal error, {summarise(error)}"
        self._warnings.warn("error", f"{self._name} {outcome}: {reason}")
        return reason


def _assemble(
    trace: Trace,
    values: Sequence[Any],
    compiled: Compiled | None,
    call: str,
    is_resumed: bool,
) -> Segment:
    is_split = is_resumed or bool(trace.split_point)
    if not is_split and not trace.graph_text and not trace.refusal:
        trace = dataclasses.replace(trace, refusal="it runs no operator on tensors")

    is_eager = bool(trace.refusal) or (compiled is not None and compiled.runner is None)
    places = trace.location(values, 0), trace.location(values, -1)
    describe = functools.partial(_describe, trace, call, is_split, places)
    if trace.is_iteration:
        from autofuse._dispatch.rolled import RolledLoop

        return RolledLoop(trace, compiled, True, describe)
    return Segment(trace, compiled, is_resumed or (is_split and not is_eager), describe)


def _describe(
    trace: Trace, call: str, is_split: bool, places: Sequence[Any], graph: Report | None
) -> tuple[Report, list[str]]:
    """A segment's report and its notes, from its graph's report."""

    def located(reason: str, which: int) -> str:
        return f"{reason} ({places[which]})" if places[which] else reason

    report, notes = graph or fallback(TOO_SMALL, call), []
    if trace.refusal:
        report = fallback(located(trace.refusal, -1), call)
    elif not is_split:
        report = report._of_whole_call(call, trace.operators, is_stateful=bool(trace.changed))
        if report.reason and "AUTOFUSE_MODE" not in report.reason:
            report = dataclasses.replace(report, reason=located(report.reason, 0))
    if trace.is_iteration and trace.refusal:
        return report, [f"{IN_PYTHON}: {report.reason}"]
    if trace.refusal or (report.reason and report.reason not in (TOO_SMALL, NOT_RUN)):
        reason = report.reason if trace.refusal else located(str(report.reason), 0)
        notes.append(f"a graph runs eagerly: {reason}")
    if trace.is_iteration:
        notes += [located("the loop is compiled", 0), *report.notes]
    elif trace.split_point and not trace.refusal:
        notes += report.notes
        notes.append(located(trace.split_point.reason, -1))
    return report, notes


def _calls_math_on_data(trace: Trace) -> bool:
    """Whether a loop may pass a number that it reads from a tensor to a library function."""
    if not any(step.op == "data" for step in trace.steps):
        return False
    scalars = (n for n in trace.graph.nodes if isinstance(n.spec, TensorSpec) and not n.spec.shape)
    return any(base_name(node.op) in LIBRARY_FUNCTIONS for node in scalars)


def _has_bad_write(trace: Trace, values: Sequence[Any]) -> bool:
    """To a tensor that overlaps another, or that autograd protects."""
    tensors = [each for ref in trace.inputs if isinstance(each := values[ref.index], torch.Tensor)]
    if torch.is_grad_enabled() and any(
        _torch.is_leaf_or_its_view(tensors[n]) for n in trace.written
    ):
        return True
    return Hazards.of(tensors, frozenset(trace.written)).occur_in(tensors)


def _duel(trace: Trace, values: Sequence[Any], runner: Runner, rough: bool = False) -> Any:
    from autofuse._dispatch import baseline

    return baseline.duel(trace, values, Compiled(runner, fallback("", ""), trace.graph), rough)


def _replaying(compiled: Compiled, request: Request, is_differentiable: bool) -> Compiled:
    """A part of a call has no function to stand for eager, so its operators are replayed."""
    graph = compiled.graph
    writes = [i for i, node in enumerate(graph.tape.nodes) if graph.writes and is_mutating(node.op)]
    runner: Callable[..., Any] | None = replay_tape(graph, request.device)
    # If an index is bad, the part is run again in Python, so by then it must have changed nothing.
    if writes and (graph.loop or any(map(checks_values, graph.tape.nodes[writes[0] :]))):
        pure = PureFunction(Job(graph, request.inputs, request.device))
        nodes = replay(pure.nodes, len(pure.parameters), pure.results, request.device)
        return compiled._replace(runner=None if is_differentiable else pure.runner(nodes, False))
    return compiled._replace(runner=runner, writes_early=bool(writes))
