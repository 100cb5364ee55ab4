"""Decide, the first time that a path comes to an operator, whether and how it waits."""

from __future__ import annotations

from typing import Any

import torch

from autofuse import _torch
from autofuse._capture.aten import tensors_in
from autofuse._capture.refusal import Location, Refusal
from autofuse._deferral import sharing
from autofuse._deferral.arguments import Value
from autofuse._deferral.frames import Frames
from autofuse._deferral.functions import Function
from autofuse._deferral.probe import Effect, Outcome, overlap, probe
from autofuse._deferral.segment import Segment, quick_view
from autofuse._deferral.steps import Site, Step, Tree
from autofuse._errors import summarise
from autofuse._graph.memory import storage_id
from autofuse._options import strict

#: Operators, views included, after which a segment ends where its loop comes round, or anywhere.
LOOP_OPERATORS = 256
MAX_OPERATORS = 2048

# What may follow a Step, besides another Step and the reason why an operator cannot wait.
RUN_AHEAD, START_ANEW = object(), object()
_FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_MAX_OBSTACLES = 2048


class Memory:
    """What the calls of one function have learnt."""

    def __init__(self) -> None:
        self.tree = Tree()
        self.verdicts = sharing.Verdicts()
        self.has_met_gradients = False
        #: What split a call, in the order in which it was met.
        self.obstacles: dict[tuple[str, Location | None], None] = {}

    def note(self, cause: str, location: Location | None) -> None:
        if len(self.obstacles) < _MAX_OBSTACLES:
            self.obstacles[cause, location] = None


class Learner:
    """For one call."""

    def __init__(self, memory: Memory, frames: Frames) -> None:
        self._memory, self._frames = memory, frames
        #: The operators that it had to try out, and the bytes of their operands.
        self.probes = self.probed_bytes = 0

    def learn(
        self,
        segment: Segment,
        site: Site,
        function: Function,
        func: Any,
        args: Any,
        kwargs: Any,
        arguments: tuple[Any, ...],
    ) -> Any:
        before = segment.step
        self._memory.tree.size += 1
        # A loop over parts of the state, unlike one over time, brings in new tensors.
        comes_round = site == before.first_site and before.function is not None
        limit = LOOP_OPERATORS if comes_round else MAX_OPERATORS
        tensors = list(tensors_in((args, kwargs)))
        # Operators that run ahead are not counted, but the segment holds what they read.
        if before.operators >= limit or len(segment.inputs) - len(tensors) >= MAX_OPERATORS:
            return START_ANEW
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._memory.has_met_gradients = True
            return f"`{function.name}` needs gradients"
        self.probes += 1
        self.probed_bytes += sum(_torch.nbytes(tensor) for tensor in tensors if tensor.is_cpu)
        unset = {storage_id(tensor) for tensor in tensors if segment.is_unset(tensor)}
        try:
            outcome = probe(func, function.name, args, kwargs, unset)
        except Refusal as refusal:
            return refusal.reason
        except Exception as error:
            if strict():
                raise
            return f"autofuse met an internal error, {summarise(error)}"
        if not unset and _is_better_run_ahead(function, outcome, tensors):
            return RUN_AHEAD
        step = Step(before, (), function, arguments, tuple(kwargs), outcome)
        operands = step.operands()
        if outcome.effect is Effect.WRITES:
            step.target = operands[outcome.operand].root
        elif outcome.effect is Effect.VIEWS:
            base = operands[outcome.operand]
            step.values = tuple(Value(base.root, origin=base.origin) for _ in outcome.results)
            step.make = quick_view(function, args, func(*args, **kwargs))
        else:
            step.values = tuple(Value(is_fresh=True) for _ in outcome.results)
            step.make = [_torch.allocator(*result) for result in outcome.results]
        step.operators = before.operators + 1
        step.uses = _uses(before.uses, operands, outcome)
        if step.uses is not before.uses and _writes_an_overlap(step.uses, segment):
            # No graph takes such inputs, so they go to separate ones.
            cause = "a view and its base are both used, and one is written: take the view here"
            self._memory.note(cause, self._frames.line())
            if before.uses:
                return START_ANEW
            step.operators = MAX_OPERATORS
        step.first_site = before.first_site or site
        step.location = before.location or self._frames.line()
        return step


def _uses(before: dict[Value, bool], operands: list[Value], outcome: Outcome) -> dict[Value, bool]:
    """The same object if nothing is new."""
    if outcome.effect is Effect.VIEWS:
        return before
    uses = {value.origin: False for value in operands if not value.root.is_fresh} | before
    if outcome.effect is Effect.WRITES and not operands[outcome.operand].root.is_fresh:
        uses[operands[outcome.operand].origin] = True
    return before if uses == before else uses


def _writes_an_overlap(uses: dict[Value, bool], segment: Segment) -> bool:
    written = [value for value, is_written in uses.items() if is_written]
    pairs = [(a, b) for a in written for b in uses if a is not b and a.root is b.root]
    if not pairs:
        return False
    entered = (step.values[0] for step in segment.step.path() if not step.function)
    tensors = dict(zip(entered, segment.inputs, strict=True))
    return any(overlap(tensors[a], tensors[b]) for a, b in pairs)


def _is_better_run_ahead(function: Function, outcome: Outcome, tensors: list[torch.Tensor]) -> bool:
    """Python is likely to ask for a single number, and a list of numbers is no work to fuse."""
    sizes = [*(result[0] for result in outcome.results), *(tensor.shape for tensor in tensors)]
    is_one_number = all(size.numel() <= 1 for size in sizes)
    is_table = function.name in _FROM_DATA and outcome.results[0][2] != torch.int64
    return outcome.effect is Effect.COMPUTES and (is_one_number or is_table)
