"""The hot path: for each trace, one generated function that checks a call and serves it.

def serve(args, kwargs):
    u = args[0]; dt = args[1]                  # the trace's reads
    if not tensor_guard(u): return MISS        # its guards
    (v,) = runner(u, dt)                       # its Graph
    solver.u = v                               # its effects
    return v
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from autofuse import _torch
from autofuse._capture.codegen import MISS, Emitter
from autofuse._capture.trace import Trace
from autofuse._dispatch import dtensors
from autofuse._dispatch.graphs import signature
from autofuse._dispatch.graphs.request import CompiledGraph
from autofuse._dispatch.loops import interrupts
from autofuse._dispatch.overlap_check import OverlapCheck
from autofuse._graph import effects, settings
from autofuse._graph.effects import draw, rewind
from autofuse._graph.source import Source, tuple_of
from autofuse._options import RAW_ENVIRONMENT
from autofuse._report import Report

_MODE_VARIABLE = os.environ.encodekey("AUTOFUSE_MODE")
#: While `is_set`, a decorated helper that a timed function calls must not start a race of its own.
timing_now = threading.local()


def mode_variable() -> Any:
    return RAW_ENVIRONMENT.get(_MODE_VARIABLE)


class SpecializationOwner(Protocol):
    """The part of the Dispatcher that generated code calls."""

    latest: Any
    is_repeatable: bool

    def call_after_miss(self, args: Any, kwargs: Any) -> Any: ...

    def run_eagerly(self, why: Specialization, args: Any, kwargs: Any) -> Any: ...

    def retire(self, specialization: Specialization) -> bool: ...

    def recover(
        self, failed: Specialization, error: Exception, inputs: Any, args: Any, kwargs: Any
    ) -> Any: ...


class Specialization:
    """A trace that is ready to run. It keeps none of a call's values alive.

    For a whole call, `serve(args, kwargs)` returns the result. For a part of a split call,
    `serve(args, kwargs, interpreter)` moves the interpreter to the part's end, and returns this
    object. Both return MISS if a guard fails.
    """

    serve: Callable[..., Any]
    #: What each part adds to the time of a split call, beyond what eager's Python takes.
    split_seconds = 6e-6

    def __init__(
        self,
        trace: Trace,
        compiled: CompiledGraph | None,
        is_part: bool,
        describe: Callable[[Any], tuple[Report, list[str]]] = lambda report: (report, []),
    ) -> None:
        """`describe` turns the Graph's report into this object's `report` and `notes`."""
        self.trace, self.compiled, self.is_part, self._describe = trace, compiled, is_part, describe
        #: Whether the user's own Python has to do the work.
        self.is_eager = bool(trace.refusal) or (compiled is not None and compiled.runner is None)
        self.is_scan = bool(compiled and compiled.is_scan)
        self.has_dtensors = trace.has_dtensors
        self.races = compiled.races if compiled and not trace.refusal else ()
        #: Whether one of the races has news. The next call then makes a new specialization.
        self.is_stale = False
        #: The notes say what ended the trace or kept its graph from being fused, with the line.
        self.report, self.notes = describe(compiled and compiled.report)
        self.seconds_saved = compiled.report._seconds_saved if compiled else 0.0

    def parts(self) -> list[Specialization]:
        return [self]

    def describe(self, name: str) -> Report:
        """Its report, with any Graphs that its runner has built since the last one."""
        if self.compiled and self.compiled.has_lazy_graphs and not self.is_eager:
            self.update_report()
        return self.report

    def update_report(self) -> None:
        """Describe the races as they now stand, and so what will serve the next call."""
        compiled = self.compiled
        if compiled and (self.races or compiled.has_lazy_graphs) and not self.trace.refusal:
            self.compiled = compiled._replace(report=compiled.current_report())
            self.report, self.notes = self._describe(self.compiled.report)
            self.seconds_saved = self.compiled.report._seconds_saved

    def generate(
        self, values: Sequence[Any], owner: SpecializationOwner, pins_functions: bool = True
    ) -> None:
        """Make `serve`, with guards that hold for these values of the trace's steps.

        With `pins_functions`, the user's functions are guarded by identity, and not by their code.
        """
        trace, source = self.trace, Source()
        guarded = [guard.ref for guard in trace.tensors]
        named = [*guarded, *trace.inputs, trace.result, *self._named_steps()]
        emitter = Emitter(source, trace.steps, values, named, pins_functions)
        self.mesh = _torch.mesh_of(values[ref.index] for ref in guarded)
        inputs = self._emit_guards(source, emitter, values)
        self._emit_races(source, owner)
        if not self.is_eager:
            self._emit_run(source, emitter, inputs, owner)
        elif self.is_part:
            if self.has_dtensors and not trace.is_iteration:
                announce = source.name(dtensors.announce_eager)
                source.lines.append(f"{announce}({source.name(self.mesh)})")
            source.lines.append(f"return {source.name(self)}")
        else:
            run = f"{source.name(owner.run_eagerly)}({source.name(self)}, args, kwargs)"
            source.lines.append(f"return {run}")
        self.serve = source.function("args, kwargs" + ", interpreter" * self.is_part)

    def _emit_guards(self, source: Source, emitter: Emitter, values: Sequence[Any]) -> list[str]:
        """Returns the variables that hold the Graph's inputs."""
        trace, compiled, miss = self.trace, self.compiled, source.name(MISS)

        def miss_if(condition: str) -> None:
            source.lines.append(f"if {condition}: return {miss}")

        if values[0] is not None:  # once for each call, and not after each split
            mode = f"{source.name(RAW_ENVIRONMENT.get)}({source.name(_MODE_VARIABLE)})"
            miss_if(f"{mode} != {source.name(mode_variable())}")
        emitter.emit_guards()
        tensors = [values[guard.ref.index] for guard in trace.tensors]
        variables = [emitter.text(guard.ref) for guard in trace.tensors]
        for condition in signature.conditions(source, tensors, variables):
            miss_if(f"not ({condition})")
        inputs = list(map(emitter.text, trace.inputs))
        if compiled and not self.is_eager:
            given = [each for ref in trace.inputs if torch.is_tensor(each := values[ref.index])]
            self._overlap = overlap = OverlapCheck.of(given, self._written())
            if overlap.is_needed:
                miss_if(overlap.condition(source, inputs))
            for position in sorted(overlap.written) if compiled.has_lazy_graphs else ():
                is_leaf = f"{source.name(_torch.is_leaf_or_its_view)}({inputs[position]})"
                miss_if(f"{is_leaf} and {torch.is_grad_enabled()}")  # autograd forbids the write
            graph = compiled.graph
            if graph.device == "cuda" and any("convolution" in node.op for node in graph.nodes):
                miss_if(f"{source.name(settings.of_cudnn)}() != {source.name(settings.of_cudnn())}")
        source.indent_from(0, "try:")
        source.lines.append(f"except Exception: return {miss}")  # such as a global that is gone
        return inputs

    def _emit_races(self, source: Source, owner: SpecializationOwner) -> None:
        """Make way for a new winner, and count the call towards the races that are still open."""
        if not self.races:
            return
        me, again = source.name(self), f"{source.name(owner.call_after_miss)}(args, kwargs)"
        is_retired = f"{me}.is_stale and {source.name(owner.retire)}({me})"
        source.lines.append(
            f"if {is_retired}: return {source.name(MISS) if self.is_part else again}"
        )
        if self.compiled and self.compiled.has_lazy_graphs and not self.is_eager:
            return  # its runner counts the calls of each Graph
        for race in map(source.name, self.races):
            source.lines += [
                f"{race}.calls_left -= 1",
                f"if {race}.calls_left <= 0: {race}.check_in()",
            ]

    def _named_steps(self) -> list[Any]:
        """The steps that need a variable, beside the inputs and the result."""
        return []

    def _written(self) -> frozenset[int]:
        return frozenset(self.trace.written)

    def _emit_run(
        self, source: Source, emitter: Emitter, inputs: list[str], owner: SpecializationOwner
    ) -> None:
        """The call of the runner, then the effects, and what to do if the runner raises."""
        trace, compiled, outputs = self.trace, self.compiled, []
        if not self.is_part:
            source.lines.append(f"{source.name(owner)}.latest = {source.name(self)}")
        first = len(source.lines)
        if compiled:
            # If the runner raises, Python does the work again, and must draw the same numbers.
            is_random = trace.draws or effects.has_draws(compiled.graph)
            generators = effects.generators_on(trace.device()) if is_random else []
            states = [source.assign(f"{source.name(each)}.get_state()") for each in generators]
            start, device = len(source.lines), source.name(trace.device())
            for method, spec in trace.draws:
                inputs.append(
                    source.assign(
                        f"{source.name(draw)}({source.name(method)}, {source.name(spec)}, {device})"
                    )
                )
            outputs = [source.variable() for _ in compiled.graph.outputs]
            call = f"{source.name(compiled.runner)}({', '.join(inputs)})"
            source.lines.append(f"{tuple_of(outputs)} = {call}")
            # The Graph already holds what autocast and the default device do.
            if (
                _torch.autocast_dtypes() or _torch.function_mode_count()
            ) and not compiled.manages_modes:
                switches = _torch.without_function_modes, _torch.without_autocast
                source.indent_from(start, f"with {'(), '.join(map(source.name, switches))}():")
            source.indent_from(start, "try:")
            source.lines.append("except Exception as error: failure = [error]")
        start = len(source.lines)
        emitter.emit_effects(outputs)
        result = emitter.text(trace.result)
        if trace.has_dtensors and not self.is_part:  # DTensor's own rules take the views
            result = f"{source.name(dtensors.sharded_like_arguments)}({result}, args, kwargs)"
        if self.is_part:
            ending = f"{result}, None" if trace.split_point else f"[], {result}"
            source.lines.append(f"interpreter.frames, interpreter.result = {ending}")
        source.lines.append(f"return {source.name(self) if self.is_part else result}")
        if compiled:
            source.indent_from(start, "else:")
            if compiled.graph.writes and trace.changed:
                source.indent_from(first, "try:")
                source.lines.insert(first, f"handler = {source.name(interrupts.hold)}()")
                source.lines.append(f"finally: {source.name(interrupts.release)}(handler)")
            if states:
                arguments = f"{source.name(trace.draws)}, {device}, {tuple_of(states)}"
                source.lines.append(f"{source.name(rewind)}({arguments})")
            # Outside the handler, so that eager's exception is not chained to ours.
            given = tuple_of(inputs[: len(trace.inputs)])
            recover = f"{source.name(owner.recover)}({source.name(self)}, failure.pop()"
            source.lines.append(f"return {recover}, {given}, args, kwargs)")
