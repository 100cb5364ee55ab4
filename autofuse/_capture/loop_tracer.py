"""Trace one iteration of a loop, as a Graph that can be repeated without Python."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autofuse._capture import advice, escape_analysis, iterators
from autofuse._capture.call_tracer import CallTracer
from autofuse._capture.containers import ListProxy
from autofuse._capture.interpreter import Frame
from autofuse._capture.proxies import TensorProxy, real
from autofuse._capture.recurrence import Recurrence
from autofuse._capture.refusal import KEEPS_A_VIEW, LOOP, Refusal, Split
from autofuse._capture.state import Hints
from autofuse._capture.steps import ROOTS
from autofuse._capture.trace import SplitPoint, Trace
from autofuse._graph import codec, effects


class LoopTracer(CallTracer):
    """Traces from the start of an iteration to the start of the next.

    It never splits. An instruction that cannot be traced gives a refusal, and the iteration runs as
    an ordinary part of the split call.
    """

    def __init__(self, roots: Sequence[Any], hints: Hints, perturbs: bool = False) -> None:
        super().__init__(roots, hints, perturbs)
        #: For each inner loop, the iteration's condition when that loop was entered.
        self._conditions: dict[tuple[Frame, int], Any] = {}

    def _trace(self, stop: Split | None) -> Trace:
        try:
            self._run_once()
            self._forget_unchanged_variables()
            self._check_iterator()
            trace = self._finish(SplitPoint(LOOP, runs_instruction=False), self._suspended_frames)
        except Split as split:
            if split.cause != LOOP:
                raise Refusal(split.reason) from None
            self.has_branched = False  # the inner loop is there whichever way the branches go
            remedy = "Only the innermost loop is compiled, so give that one the most steps"
            raise Refusal("it holds another loop", remedy) from None
        return trace if trace.refusal else self._with_loop(trace)

    def refused(self, reason: str, split: Split | None = None) -> Trace:
        return dataclasses.replace(super().refused(reason, split), has_condition=self.has_branched)

    def _run_once(self) -> None:
        self._resume_frames()
        main, frame, self.is_near_loop = self._main, self._main.frames[-1], True
        self.instruction_count += 1
        self.activate(frame)
        self._unread = list(frame.variables)
        begin, depth = frame.position, len(main.frames)
        start = frame.code.iteration_starts[begin]
        self.iterator = frame.stack[-2] if frame.code.is_for_loop(start) else None
        self._own_iterator = self.iterator
        self._first_place = self._stack()
        while True:
            current, position = main.frames[-1], main.frames[-1].position
            self._count_instruction()
            main.advance()
            self.instruction_count += 1
            if len(main.frames) < depth or not start <= frame.position <= frame.code.loops[start]:
                raise Split("it leaves the loop", "That is usual for the last iteration")
            if main.frames[-1] is frame and frame.position == begin:
                return
            is_at_loop = main.frames[-1] is current and current.position in current.code.loops
            if is_at_loop and (current is not frame or current.position != start):
                self._check_inner_loop(current, position)

    def _check_iterator(self) -> None:
        """A compiled loop takes its items in advance, so the body must not change them."""
        if self._own_iterator is None:
            return
        changed = [each.ref for each in self.changed() if isinstance(each, ListProxy)]
        if any(type(each) is np.ndarray for each in iterators.sequences(real(self._own_iterator))):
            changed += [e.ref for e in self.tensors.inputs.values() if e.written_at is not None]
        if changed and self.program.check("goes_through", self._own_iterator.ref, *changed):
            raise Split(
                "it changes the sequence that the loop iterates over", "Iterate over a copy"
            )

    def _forget_unchanged_variables(self) -> None:
        """Mark the tensor variables that the iteration did not assign as unread again.

        Otherwise a table that it only slices would become an input, with a guard on its length.
        """
        frame = self._main.frames[-1]
        for index, unread in enumerate(self._unread):
            if type(value := frame.variables[index]) is TensorProxy and value.ref:
                step = self.program.steps[value.ref.index - len(ROOTS)]
                if (step.op, step.args) == ("item", (unread.holder, index)):
                    frame.variables[index] = unread

    def _check_inner_loop(self, frame: Frame, came_from: int) -> None:
        if frame.position > came_from:
            self._conditions[frame, frame.position] = self.tensors.condition
        elif self._conditions.get((frame, frame.position)) is not self.tensors.condition:
            raise Split(LOOP)  # its trip count depends on data
        if split := self._reach_loop(frame, frame.position < came_from):
            raise split

    def _with_loop(self, trace: Trace) -> Trace:
        """The trace, with a Loop on its Graph. Raises Refusal if the Graph cannot be repeated."""
        if not trace.graph_text or not trace.tensors:
            raise Refusal("it computes nothing from tensors", advice.MOVE_OUT)
        if self.tensors.recorder.is_differentiable and self.tensors.has_asked_for_gradients:
            raise Refusal("it reads `requires_grad`", "Read that before the loop")
        if trace.draws or effects.has_draws(trace.graph):
            raise Refusal(
                "it draws random numbers", "Draw them before the loop, a row for each step"
            )
        if self.tensors.grad_enabled != torch.is_grad_enabled():
            raise Refusal("it switches gradients on or off", "Do that outside the loop")
        recurrence = Recurrence(trace, self.program.values, trace.graph)
        self.updated.update(k for k, ref in self.changing.items() if ref in recurrence.carried)
        self._note_new_gradients(recurrence)
        keeps_a_view = not recurrence.repeated.keys().isdisjoint(self.outputs.views_computed_from())
        if keeps_a_view and not escape_analysis.are_only_joined(recurrence, self._main.frames[-1]):
            raise Refusal(KEEPS_A_VIEW)
        graph = dataclasses.replace(trace.graph, loop=recurrence.loop)
        repeated = dataclasses.replace(trace, graph_text=json.dumps(codec.encode_graph(graph)))
        vars(repeated)["graph"] = graph
        return repeated

    def _note_new_gradients(self, recurrence: Recurrence) -> None:
        """Note the inputs that need no gradients now, and will in the next iteration.

        A field often starts as zeros, and needs gradients only once a coefficient has reached it.
        """
        inputs = self.tensors.inputs.values()
        examples: dict[Any, Any] = {ref: example for example, ref in self.outputs.tensors}
        examples |= {each.ref: each.proxy.example for each in inputs}
        for each in inputs if torch.is_grad_enabled() else ():
            following = examples.get(recurrence.following.get(each.ref), examples[each.ref])
            if following.requires_grad or examples[each.ref].requires_grad:
                self.differentiable.update([each.proxy.label] * (not each.is_differentiable))
