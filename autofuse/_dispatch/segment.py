"""The hot path: for each trace, one generated function that checks a call and serves it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.codegen import MISS, Emitter
from autofuse._capture.trace import Trace
from autofuse._dispatch import interrupts, signature
from autofuse._dispatch.hazards import Hazards
from autofuse._dispatch.winners import Compiled
from autofuse._graph import effects, settings
from autofuse._graph.effects import draw, rewind
from autofuse._graph.source import Source, tuple_of
from autofuse._report import Report

# `os.environ.get` costs a microsecond, which is too much for every call.
_ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_MODE_VARIABLE = os.environ.encodekey("AUTOFUSE_MODE")
#: While `is_set`, a decorated helper that a timed function calls must not start a race of its own.
timing_now = threading.local()


def mode_variable() -> Any:
    return _ENVIRONMENT.get(_MODE_VARIABLE)


class Segment:
    """A trace that is ready to run. It keeps none of a call's values alive.

    For a whole call, `serve(args, kwargs)` gives the result. For a part of one,
    `serve(args, kwargs, interpreter)` moves the interpreter on and gives the segment. Either gives
    MISS if a guard fails.
    """

    serve: Callable[..., Any]
    #: What going on to it costs in a split call, beyond what eager's Python does.
    split_seconds = 6e-6

    def __init__(
        self,
        trace: Trace,
        compiled: Compiled | None,
        is_part: bool,
        describe: Callable[[Any], tuple[Report, list[str]]] = lambda report: (report, []),
    ) -> None:
        """From its graph's report, `describe` gives its own, and its notes."""
        self.trace, self.compiled, self.is_part, self._describe = trace, compiled, is_part, describe
        #: Whether the user's own Python has to do the work.
        self.is_eager = bool(trace.refusal) or (compiled is not None and compiled.runner is None)
        self.races = compiled.races if compiled and not trace.refusal else ()
        self.has_dtensors = trace.has_dtensors
        #: Whether one of those has a result, which the next call is to take up.
        self.is_stale = False
        #: The notes say what ended the trace or kept its graph from being fused, with the line.
        self.report, self.notes = describe(compiled and compiled.report)
        self.seconds_saved = compiled.report._seconds_saved if compiled else 0.0

    @property
    def is_scan(self) -> bool:
        """Whether it bounds the memory of a loop's gradient, or runs under a transform."""
        return hasattr(self.compiled and self.compiled.runner, "scan")

    def follow_passes(self) -> None:
        if self.compiled and self.compiled.has_passes and not self.is_eager:
            self.follow_races()

    def follow_races(self) -> None:
        """Describe what will serve the next call, now that the user has asked for that."""
        if self.compiled and (self.races or self.compiled.has_passes) and not self.trace.refusal:
            self.compiled = self.compiled._replace(report=self.compiled.current_report())
            self.report, self.notes = self._describe(self.compiled.report)
            self.seconds_saved = self.compiled.report._seconds_saved

    def generate(self, values: Sequence[Any], owner: Any, pins_functions: bool = True) -> None:
        """The owner is the Dispatcher, or has the part of it that this segment needs."""
        trace, source = self.trace, Source()
        miss, guarded = source.name(MISS), [guard.ref for guard in trace.tensors]
        named = [*guarded, *trace.inputs, trace.result, *self._named_steps()]
        emitter = Emitter(source, trace.steps, values, named, pins_functions)
        if values[0] is not None:
            mode = f"{source.name(_ENVIRONMENT.get)}({source.name(_MODE_VARIABLE)})"
            source.lines.append(f"if {mode} != {source.name(mode_variable())}: return {miss}")
        emitter.emit_guards()
        tensors = [values[ref.index] for ref in guarded]
        for condition in signature.conditions(source, tensors, list(map(emitter.text, guarded))):
            source.lines.append(f"if not ({condition}): return {miss}")
        inputs = list(map(emitter.text, trace.inputs))
        if self.compiled and not self.is_eager:
            graph = self.compiled.graph
            given = [each for ref in trace.inputs if torch.is_tensor(each := values[ref.index])]
            self._hazards = hazards = Hazards.of(given, self._written())
            if hazards.are_possible:
                source.lines.append(f"if {hazards.condition(source, inputs)}: return {miss}")
            for position in sorted(hazards.written) if self.compiled.has_passes else ():
                forbidden = f"{source.name(_torch.is_leaf_or_its_view)}({inputs[position]})"
                source.lines.append(f"if {forbidden} and {torch.is_grad_enabled()}: return {miss}")
            if graph.device == "cuda" and any("convolution" in node.op for node in graph.nodes):
                now = f"{source.name(settings.of_cudnn)}() != {source.name(settings.of_cudnn())}"
                source.lines.append(f"if {now}: return {miss}")
        source.indent_from(0, "try:")
        source.lines.append(f"except Exception: return {miss}")  # such as a global that is gone
        if self.races:
            renewed = miss if self.is_part else f"{source.name(owner.serve_anew)}(args, kwargs)"
            is_retired = (
                f"{source.name(self)}.is_stale and {source.name(owner.retire)}({source.name(self)})"
            )
            source.lines.append(f"if {is_retired}: return {renewed}")
        counts_itself = self.compiled and self.compiled.has_passes and not self.is_eager
        for race in map(source.name, () if counts_itself else self.races):
            source.lines += [
                f"{race}.calls_left -= 1",
                f"if {race}.calls_left <= 0: {race}.check_in()",
            ]
        self.mesh = _torch.mesh_of(tensors)
        if self.is_eager and self.has_dtensors and self.is_part and not trace.is_iteration:
            source.lines.append(f"{source.name(owner.announce_eager)}({source.name(self.mesh)})")
        if self.is_eager:
            run = f"{source.name(owner.run_eagerly)}({source.name(self)}, args, kwargs)"
            source.lines.append(f"return {source.name(self) if self.is_part else run}")
        else:
            self._emit_run(source, emitter, inputs, owner)
        self.serve = source.function("args, kwargs" + ", interpreter" * self.is_part)

    def _named_steps(self) -> list[Any]:
        """Those that need a variable, beside the inputs and the result."""
        return []

    def _written(self) -> frozenset[int]:
        return frozenset(self.trace.written)

    def _emit_run(self, source: Source, emitter: Emitter, inputs: list[str], owner: Any) -> None:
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
        if trace.has_dtensors and not self.is_part:  # for views, which DTensor's own rules take
            result = f"{source.name(owner.placed)}({result}, args, kwargs)"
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
