"""Handles a miss: from a call that no specialization serves to a new specialization."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from autofuse import _torch
from autofuse._cache.keys import Key
from autofuse._capture.refusal import Refusal
from autofuse._capture.trace import Trace
from autofuse._dispatch import notes
from autofuse._dispatch.bound_trace import BoundTrace
from autofuse._dispatch.compile_trace import compile_trace
from autofuse._dispatch.entry_point import ERRORS_BEFORE_A_SPLIT, MAX_GRAPHS, EntryPoint
from autofuse._dispatch.graphs import signature
from autofuse._dispatch.graphs.compiler import GraphCompiler, TraceOutdated
from autofuse._dispatch.graphs.request import CompiledGraph, GraphRequest
from autofuse._dispatch.specialization import Specialization, SpecializationOwner
from autofuse._graph.graph import TensorSpec
from autofuse._graph.operators import LIBRARY_FUNCTIONS, base_name
from autofuse._options import Options
from autofuse._report import NO_OPERATORS

if TYPE_CHECKING:
    from autofuse._capture.tracer import Traced
    from autofuse._dispatch.graphs.pending import PendingRace


class Specializer:
    """The tracer and the verifier are imported late, since a warm start needs neither."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: Options,
        owner: SpecializationOwner,
        on_result: Callable[[PendingRace], None],
    ) -> None:
        """`on_result` is called whenever the race for one of the function's Graphs has news."""
        self._name, self._options, self._owner = name, options, owner
        self._code = signature.code_digest(function)
        file = signature.source_file(function)
        self.graphs = GraphCompiler(name, self._code, file, options, on_result)

    def specialize(
        self, entry: EntryPoint, roots: Sequence[Any], varying: Collection[int], may_race: bool
    ) -> Specialization:
        """A specialization that serves this call. It is also added to the entry point.

        `varying` has the `id` of each value whose size depends on data, and so gets no guard.
        """
        key = signature.trace_key(self._code, roots, entry.is_loop)
        with _torch.safe_after_fork(), _torch.without_saved_tensor_hooks():
            # 1. Guard: look for a trace, in this process or on disk, whose guards hold.
            stored, traced = entry.stored_traces(key), None
            bound = self._find_trace(entry, [*entry.used_traces(key), *stored], roots)

            # 2. Trace: if there is none, run the function on proxies.
            if bound is None:
                from autofuse._capture import tracer

                traced = tracer.trace(roots, stored, entry.used_traces(key), varying, entry.is_loop)
                bound = BoundTrace(traced.trace, traced.values)

            trace, compiled, refusal = bound.trace, None, ""
            publish_trace = functools.partial(entry.publish, key, trace, self._name)
            entry.errors += trace.is_error
            if trace.is_error and trace.split_point and entry.errors < ERRORS_BEFORE_A_SPLIT:
                refusal = trace.split_point.reason  # eager will raise the error
            elif trace.graph_text:
                request = bound.request(self._name, self._options.budget * may_race)
                request.publish_trace = publish_trace
                try:
                    self._check_limits(entry, key, trace)
                    if traced:
                        _check_new_trace(traced, roots, request)
                        request.is_outdated = lambda: len(entry.stored_traces(key)) > len(stored)
                    # This picks the plain, loop, gradient or sharded form of the Graph, and then
                    # calls GraphCompiler.compile:
                    # 3. Cache: load an earlier run's winner         (GraphCompiler.cached)
                    # 4. Build: or else compile one kernel           (GraphCompiler._build)
                    # 5. Verify: check it against eager, and time it (graphs/first_kernel.py)
                    compiled = compile_trace(bound, request, self.graphs, self._owner.is_repeatable)
                except TraceOutdated:  # another process has stored a trace meanwhile
                    return self.specialize(entry, roots, varying, may_race)
                except Exception as error:
                    refusal = self.graphs.explain(error)
            if not refusal:
                publish_trace()

        # 6. Serve: generate the function that checks the guards and runs the Graph.
        specialization = self._specialization(bound, compiled, refusal)
        specialization.generate(bound.values, self._owner, not entry.has_served(trace))
        entry.add(key, trace, specialization, comes_last=self._owner.is_repeatable)
        return specialization

    def _find_trace(
        self, entry: EntryPoint, traces: Sequence[Trace], roots: Sequence[Any]
    ) -> BoundTrace | None:
        """The most specific trace that holds for this call, unless only another has a winner."""
        holding = []
        for trace in sorted(dict.fromkeys(traces), key=lambda t: (t.ends_at_loop, len(t.symbols))):
            if trace.has_condition and entry.has_served(trace):
                continue  # this loop has just been seen to branch another way
            values = trace.link(roots)
            if values and not (bound := BoundTrace(trace, values)).has_forbidden_write():
                holding.append(bound)
        for bound in holding if len(holding) > 1 else ():
            # All ranks must choose alike, whatever each one's cache holds.
            if not bound.trace.has_dtensors and self.graphs.cached(
                bound.request(self._name, self._options.budget)
            ):
                return bound
        return holding[0] if holding else None

    def _check_limits(self, entry: EntryPoint, key: Key, trace: Trace) -> None:
        if entry.has_too_many_graphs(key, trace):
            raise Refusal(
                f"its numbers have led to {MAX_GRAPHS} different graphs",
                "Pass a number that selects a size or a branch with fewer distinct values",
            )
        if self._options.tolerance == 0 and _calls_math_on_data(trace):
            raise Refusal(
                "a kernel would not give the bits of Python's `math` functions",
                "Use torch's function on the tensor, or leave out `tolerance=0`",
            )

    def _specialization(
        self, bound: BoundTrace, compiled: CompiledGraph | None, refusal: str
    ) -> Specialization:
        trace = bound.trace
        if not (refusal or bound.is_part or trace.graph_text or trace.refusal):
            refusal = NO_OPERATORS
        if refusal:
            trace = dataclasses.replace(trace, refusal=refusal)
        places = trace.location(bound.values, 0), trace.location(bound.values, -1)
        call = bound.describe(self._name)
        describe = functools.partial(notes.report_and_notes, trace, call, bound.is_part, places)
        if trace.is_iteration:
            from autofuse._dispatch.loop_specialization import LoopSpecialization

            return LoopSpecialization(trace, compiled, True, describe)
        # If the first part of a call cannot be compiled, the function itself runs the whole call.
        is_eager = trace.refusal or (compiled and compiled.runner is None)
        is_part = bound.is_resumed or (bound.is_part and not is_eager)
        return Specialization(trace, compiled, is_part, describe)


def _check_new_trace(traced: Traced, roots: Sequence[Any], request: GraphRequest) -> None:
    """The cheap check runs now. The other one is left to whoever builds the Graph."""
    if traced.trace.has_dtensors:  # they were traced without data
        return
    from autofuse._dispatch import trace_check

    trace_check.check_tape(traced)
    traced.results.clear()
    request.check_trace = functools.cache(lambda: trace_check.check_on_other_data(roots, traced))


def _calls_math_on_data(trace: Trace) -> bool:
    """Whether a loop may pass a number that it reads from a tensor to a library function."""
    if not any(step.op == "data" for step in trace.steps):
        return False
    scalars = (n for n in trace.graph.nodes if isinstance(n.spec, TensorSpec) and not n.spec.shape)
    return any(base_name(node.op) in LIBRARY_FUNCTIONS for node in scalars)
